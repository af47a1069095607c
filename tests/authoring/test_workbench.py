from pathlib import Path

import pytest

from kernelmill.authoring.workbench import Workbench
from kernelmill.errors import KernelmillError
from kernelmill.report.render import render_reports
from support import ADD, ADD_SPEC, INTERPRETER


@pytest.fixture
def profile(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    Path("profiles/default").mkdir(parents=True)
    return Path("profiles/default/config.yaml")


def test_a_failed_run_is_not_blamed_on_what_an_earlier_one_reported(workspace, profile):
    workspace.add("add", "- not a spec", {"v1": ADD})
    bench = Workbench([f"device={INTERPRETER}", "container=off"])
    render_reports(bench.plan(), draw=False)
    workspace.add("add", ADD_SPEC)
    workspace.file("add", "reference.py").write_text("raise ValueError('the new cause')")
    with pytest.raises(KernelmillError, match="the new cause"):
        bench.judge("add")


@pytest.mark.parametrize("ops", ["add,1.10", "[add, '1.10']"])
def test_ops_may_be_a_list_as_for_snakemake(profile, ops):
    assert Workbench([f"ops={ops}", "container=off"]).options.ops == ["add", "1.10"]
    profile.write_text(f"config:\n  container: off\n  ops: {ops}\n")
    assert Workbench().options.ops == ["add", "1.10"]
