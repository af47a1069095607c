"""The manual's pages and the examples in them."""

import re

from support import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")), *sorted(CHECKOUT.glob("knowledge/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page, language):
    return [text for marked, text in FENCED.findall((CHECKOUT / page).read_text()) if marked == language]
