"""What users write stays text in the CSV and in the Markdown."""

import csv
import io
import itertools
import json

import pytest
from markdown_it import MarkdownIt

from kernelmill.records.version import RunRecord
from kernelmill.report.render import render_reports
from kernelmill.workspace.plan import plan_workspace
from report.timed import make_up
from support import ADD, ADD_SPEC


@pytest.fixture
def render(workspace, monkeypatch):
    """With a version for each text, which is its note and the reason for its crash."""

    def rendered(texts):
        entries = [{"file": f"v{at}.py", "note": text} for at, text in enumerate(texts)]
        workspace.add("add", f"{ADD_SPEC}versions: {json.dumps(entries)}", {f"v{at}": ADD for at in range(len(texts))})
        monkeypatch.chdir(workspace.root)
        plan = plan_workspace(workspace.device, "e")
        make_up(plan, "add")
        for version, text in zip(plan.ops["add"].versions, texts, strict=True):
            RunRecord(op="add", version=version.name, outcome="crashed", reason=text).write(version.records["run"])
        render_reports(plan, draw=False)
        return plan.layout

    return rendered


def test_no_cell_of_the_csv_is_a_formula_or_ends_its_row(render):
    cells = {"=1+1": "'=1+1", " @A1": "' @A1", "a\r=1+1": "a\n=1+1", 'a, "b" | <i>': 'a, "b" | <i>'}
    content = render(list(cells)).results_csv.read_bytes().decode()
    rows = csv.DictReader(io.StringIO(content, newline=""))
    assert [row["note"] for row in rows if row["kind"] != "baseline"] == list(cells.values())


def test_markdown_shows_notes_and_reasons_as_written(render):
    texts = ["a | b <script>c</script>", "![a](b.png) *c* `d` &amp; ~~e~~", "a \\| b"]
    texts += ["# a", "> a", "- a", "1. a", "---", "[a]: b"]
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(render(texts).op_log("add").read_text())
    plain = [
        (opening.tag, token.children[0].content)
        for opening, token in itertools.pairwise(tokens)
        if [child.type for child in token.children or ()] == ["text"] and not opening.hidden
    ]
    assert {(tag, text) for text in texts for tag in ("p", "td")} <= set(plain)
