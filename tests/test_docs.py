"""The manual's links lead somewhere, its commands and settings exist, and its specs load.

test_install.py runs its examples. Those that need Docker, a GPU cluster or an agent's client are only parsed.
"""

import json
import re
import shlex

import pytest

from kernelmill.cli.parser import make_parser
from kernelmill.failures import KINDS
from kernelmill.spec.loader import load_spec
from kernelmill.workspace.settings import Options
from manual import FENCED, PAGES, examples
from support import CHECKOUT


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_its_links_commands_and_settings_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{file}#{anchor}"
    scripts = "\n".join(examples(page, "sh"))
    for line in re.findall(r"^kernelmill (?:(?!&&).)*", scripts, re.MULTILINE):
        args, rest = make_parser().parse_known_args(shlex.split(line, comments=True)[1:])
        assert not rest or args.command == "run", line
    assert set(re.findall(r"--config ([a-z]+)=", page.read_text())) <= set(Options.model_fields)


def test_the_example_spec_loads_and_its_sweep_is_six_workloads(tmp_path):
    spec, sweep, entry = examples("docs/specs.md", "yaml")
    folder = tmp_path / "softmax"
    folder.mkdir()
    (folder / "v1.py").touch()
    for text, workloads in (spec, 1), (re.sub(r"workloads:.*\n.*\n", sweep, spec), 6):
        (folder / "spec.yaml").write_text(text)
        assert len(load_spec(folder).workloads) == workloads
    (folder / "spec.yaml").write_text(spec.partition("versions:")[0] + entry)
    assert load_spec(folder).versions[0].name == "ours"


def test_every_code_of_a_failure_is_listed_under_its_verdict():
    rows = re.findall(
        r"^\| (`.*)", prose_of(CHECKOUT / "docs/results.md").partition("| verdict | codes |")[2], re.MULTILINE
    )
    listed = {code: codes[0] for codes in (re.findall("`(.*?)`", row) for row in rows) for code in codes}
    assert listed == {code: kind.verdict for code, kind in KINDS.items()}


def test_the_editors_entry_for_the_server_is_a_command():
    (entry,) = json.loads(*examples("docs/mcp.md", "json"))["mcpServers"].values()
    assert (entry["command"], make_parser().parse_args(entry["args"]).command) == ("kernelmill", "mcp")


def test_the_readmes_examples_are_from_the_guides_which_are_run():
    guides = "".join(page.read_text() for page in CHECKOUT.glob("docs/guides/*.md"))
    lines = [line for kind in ("python", "console", "") for line in "".join(examples("README.md", kind)).splitlines()]
    assert len(lines) > 6 and [line for line in lines if line.strip() not in guides] == []


def test_the_readme_lists_every_page_and_running_every_setting():
    assert all(f"(docs/{page.name})" in prose_of(PAGES[0]) for page in CHECKOUT.glob("docs/*.md"))
    assert all(f"`{name}`" in prose_of(CHECKOUT / "docs/running.md") for name in Options.model_fields)
