"""report.html, from records written here. Some tests open it in Chromium."""

import os
import re
import shutil
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from kernelmill.files import write_atomically
from kernelmill.records.listing import Listing
from kernelmill.records.measurement import CompiledKernel
from kernelmill.records.summary import Finding
from kernelmill.records.version import BenchmarkRecord, RunRecord
from kernelmill.report.gather import gather
from kernelmill.report.html.code import MOST_LINES
from kernelmill.report.html.page import report_html
from kernelmill.report.html.paths import path_remover
from kernelmill.report.render import render_reports, reports_are_current
from kernelmill.workspace.plan import plan_workspace
from report.timed import make_up
from support import ADD, ADD_SPEC, THREE_ADDS, line_of

NOTE = "a | b </script><script>document.title = 'ran'</script> <img src=beside.png>"
SOURCE = f"\n# {NOTE}\n" + "# far down\n" * 200 + ADD
LOAD, STORE = line_of(SOURCE, "x = tl.load"), line_of(SOURCE, "tl.store")
FILLER = [("constant", None)] * 200
STAGES = {
    "ttir": [("tt.load", LOAD), ('tt.assert "/data/someone/kernel.py"', STORE)],
    "ttgir": [("tt.load <x>", LOAD), *FILLER, ("arith.addf", STORE), *FILLER, ("tt.store", STORE)],
    "ptx": [("ld.global", LOAD)] * (MOST_LINES + 1),
}


@pytest.fixture
def plan(workspace, monkeypatch):
    spec = ADD_SPEC + f'versions:\n  - {{file: v1.py, note: "{NOTE}"}}\n'
    workspace.add("add", spec, THREE_ADDS | {"v1": SOURCE}).add("empty", ADD_SPEC).add("failing", ADD_SPEC, {"v1": ADD})
    workspace.add("fast", ADD_SPEC, THREE_ADDS).add("slow", ADD_SPEC, THREE_ADDS)
    monkeypatch.chdir(workspace.root)
    workspace.device = "nvidia-card"
    plan = plan_workspace(workspace.device, "e")
    for op, eager_us in {"add": 900, "fast": 1200, "slow": 50, "failing": 1}.items():
        make_up(plan, op, {"eager": [eager_us]})

    timed = plan.ops["add"].versions[0].records["benchmark"]
    kernel = CompiledKernel(name="kernel", registers=37, spilled_bytes=0, shared_bytes=0, key="k")
    BenchmarkRecord.read(timed).model_copy(update={"compiled": {0: [kernel]}}).write(timed)
    for name, content in Listing(stages=STAGES).as_file("k").items():
        write_atomically(timed.parent / name, content)
    RunRecord(
        op="failing",
        version="v1",
        outcome="crashed",
        reason=f"<b>no file</b> {workspace.root}/specs/failing/table.bin",
        detail=f'File "{sys.prefix}/lib/triton/jit.py", line 3',
    ).write(plan.ops["failing"].versions[0].records["run"])
    return plan


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs Chromium: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, plan):
    """With a finding in its report. At the end, it must have asked for nothing but that file, and shown no error."""
    summary = render_reports(plan, draw=False)
    summary.ops["add"].versions["v1"].findings.append(Finding(kind="narrow", evidence=NOTE, topic="loads", line=LOAD))
    file = plan.layout.report_html.absolute()
    file.write_text(report_html(summary, {name: gather(op) for name, op in plan.ops.items()}))
    with browser.new_context(offline=True, viewport={"width": 1200, "height": 1500}) as context:
        page, requests, errors = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))  # whatever the page's policy has blocked
        page.goto(file.as_uri())
        yield page
        assert (requests, errors) == ([file.as_uri()], [])


@pytest.mark.browser
def test_a_reader_sorts_the_leaderboard_and_follows_lines_by_mouse_and_by_keys(page):
    ops, by_eager = page.locator("#leaderboard tbody th"), page.locator("#leaderboard button", has_text="vs eager")
    by_eager.click()
    assert ops.all_inner_texts() == ["slow", "add", "fast", "empty", "failing"]  # 0.5, 9 and 12; then no figure
    by_eager.press("Enter")
    assert ops.all_inner_texts() == ["fast", "add", "slow", "empty", "failing"]
    assert page.locator("#leaderboard .loss").all_inner_texts() == ["loss 0.50x"]

    version = page.locator("#op-add .version").first
    version.locator("summary").press("Enter")
    source, ir = (version.locator(f"{pane} [aria-selected=true]") for pane in (".source", ".ir"))
    version.locator(".source .linked", has_text="tl.store").click()
    assert ir.all_inner_texts() == ["arith.addf", "tt.store"]
    expect(ir.first).to_be_in_viewport()
    expect(ir.last).not_to_be_in_viewport()
    page.keyboard.press("Enter")
    expect(ir.last).to_be_in_viewport()

    version.locator(".source").evaluate("pane => pane.scrollTop = 0")
    version.locator(".ir .linked", has_text="tt.load <x>").click()
    expect(source).to_contain_text("x = tl.load")
    expect(source).to_be_in_viewport()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("ArrowDown")
    expect(source).to_contain_text("tl.store")

    assert version.locator(".stage option").all_inner_texts() == ["TTIR", "TTGIR"]
    version.locator(".stage").select_option("ttir")
    assert ir.all_inner_texts() == ['tt.assert "…/kernel.py"']
    version.get_by_role("button", name=f"line {LOAD}").click()
    assert ir.all_inner_texts() == ["tt.load"]

    assert version.locator(".note").inner_text() == NOTE
    assert NOTE in version.locator(".findings").inner_text()
    assert version.locator(".source .line").all_text_contents() == SOURCE.splitlines()
    assert (page.title(), page.locator("img, b").count()) == ("Best kernels on nvidia-card", 0)

    for scheme, background in {"dark": "rgb(17, 21, 26)", "light": "rgb(255, 255, 255)"}.items():
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)


@pytest.mark.browser
def test_it_opens_on_wins_losses_and_faults_each_a_click_from_its_source_and_log(page, plan):
    overview = page.locator("#overview")
    expect(overview).to_be_in_viewport(ratio=1)
    expect(overview).to_contain_text("Faster than torch: fast 12.00x, add 9.00x. Slower than torch: slow 0.50x.")
    expect(overview.locator("li")).to_contain_text(["failing v1 crashed <b>no file</b>"])
    assert (plan.layout.reports / overview.get_by_role("link", name="log").get_attribute("href")).exists()
    overview.get_by_role("link", name="failing v1").click()
    expect(page.locator("#op-failing .source")).to_be_in_viewport()


def test_the_page_has_facts_and_failures_but_no_path_of_the_machine(plan, workspace):
    render_reports(plan, draw=False)
    page = workspace.report("report.html")
    assert "<td>37</td>" in page and "the PTX of kernel" in page
    assert "&lt;b&gt;no file&lt;/b&gt; specs/failing/table.bin" in page and "…/jit.py" in page
    assert workspace.root.parent.name not in page and sys.prefix not in page


def test_the_page_is_the_same_from_kept_or_damaged_packed_ir_and_is_missed_when_deleted(plan, workspace):
    render_reports(plan, draw=False)
    first = workspace.report("report.html")
    assert re.search(r'data-packed="\w', first)
    for kept in plan.layout.packed_ir.read_text(), "{":
        plan.layout.packed_ir.write_text(kept)
        render_reports(plan, draw=False)
        assert workspace.report("report.html") == first
    render_reports(plan)
    assert reports_are_current(plan)
    plan.layout.report_html.unlink()
    assert not reports_are_current(plan)


def test_paths_are_shortened_and_other_slashes_stay(monkeypatch):
    monkeypatch.setenv("HOME", "/home/some one")
    without_paths = path_remover()
    assert without_paths("in /home/some one/a/b.py, not /home/some one") == "in …/b.py, not …"
    assert without_paths("PATH=/a/b/c:/d/e 'file:///f/g'") == "PATH=…/c:…/e '…/g'"
    plain = "4295 GB/s, n // 2, (a+b)/c/d, results/card/repro.py, </i>, https://example.org/a/b"
    assert without_paths(plain) == plain
