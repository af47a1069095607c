"""The shipped profile and the self-submitting script, on a real Slurm whose two GPUs are stand-ins."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from kernelmill.cli import main
from support import ADD, ADD_SPEC, GPU, INTERPRETER, SLURM, WRONG, Workspace, gated, until

pytestmark = pytest.mark.slurm

TELLS = """\
import os
if os.environ["TRITON_INTERPRET"] == "1":  # compiling has another server
    print("job", os.environ["SLURM_JOB_ID"], "card", os.environ["CUDA_VISIBLE_DEVICES"], "server", os.getppid())
"""


@pytest.fixture
def workspace(slurm, tmp_path):
    return Workspace(tmp_path / "Zoë's workspace", INTERPRETER, prefix=slurm.prefix)


def placements(workspace, op):
    lines = [line for log in workspace.root.glob(f"results/*/{op}/*/*/*.log") for line in log.read_text().splitlines()]
    return {tuple(line.split()[1::2]) for line in lines if line.startswith("job ")}


def test_an_op_is_one_job_on_one_gpu_and_a_cancelled_job_is_tried_again(slurm, workspace, tmp_path):
    workspace.add("add", ADD_SPEC, {"v1": TELLS + gated(tmp_path / "gate"), "v2": TELLS + WRONG})
    run = workspace.add("other", ADD_SPEC, {"v1": TELLS + WRONG}).start(flags=SLURM)
    until((tmp_path / "gate.reached").exists)
    until(lambda: any(line["stage"] == "select" for line in workspace.journal))
    until(lambda: len(slurm.jobs(workspace.root, "running")) == 1)
    slurm.ask("scancel", slurm.jobs(workspace.root, "running")[0]["id"])
    until(lambda: slurm.jobs(workspace.root, "cancelled"))
    (tmp_path / "gate").touch()
    assert run.wait(300) == 0, run.printed()

    assert (workspace.verdicts("add"), workspace.verdicts("other")) == (
        {"v1": "passed", "v2": "wrong"},
        {"v1": "wrong"},
    )
    jobs = slurm.jobs(workspace.root)
    assert sorted(job["state"] for job in jobs) == ["CANCELLED", "COMPLETED", "COMPLETED", "COMPLETED"]
    assert all(job["gres"].endswith("gpu:1") and job["memory"] != "0" and ":" in job["minutes"] for job in jobs)
    ((job, card, server),) = placements(workspace, "other")  # one server for all its rules
    assert card in "01" and all(job != other[0] and server != other[2] for other in placements(workspace, "add"))
    assert not workspace.processes  # although KERNELMILL_IDLE_S asks the servers to stay


@pytest.mark.slow
def test_the_next_run_waits_for_the_job_of_a_killed_one_and_keeps_its_work(slurm, workspace, tmp_path):
    killed = workspace.add("add", ADD_SPEC, {"v1": gated(tmp_path / "gate")}).start(flags=SLURM)
    until((tmp_path / "gate.reached").exists)
    psutil.Process(killed.pid).children()[0].kill()
    killed.wait()
    run = workspace.start(flags=SLURM)
    until(lambda: "waiting for the jobs of a run that was killed" in run.printed())
    (tmp_path / "gate").touch()
    assert run.wait(300) == 0, run.printed()
    assert workspace.verdicts("add") == {"v1": "passed"} and len(slurm.jobs(workspace.root)) == 2


@pytest.mark.slow
def test_the_sbatch_example_runs_a_night_and_submits_the_next(slurm, workspace, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    main(["init", "--slurm", str(workspace.add("add", ADD_SPEC, {"v1": ADD}).root)])
    settings = ["--config", f"device={INTERPRETER}", "container=off"]
    slurm.ask("sbatch", "profiles/slurm/nightly.sbatch", *SLURM, *settings, cwd=workspace.root)
    until(lambda: slurm.jobs(workspace.root)[0]["state"] in ("COMPLETED", "FAILED"), 300)
    states = [job["state"] for job in slurm.jobs(workspace.root) if job["name"] == "kernelmill-nightly"]
    slurm.ask("scancel", "--name", "kernelmill-nightly")
    assert states == ["COMPLETED", "PENDING"], (workspace.root / "nightly.out").read_text()
    assert "measured again: add." in workspace.report("nightly.md")


@pytest.mark.slow
def test_a_run_inside_a_job_keeps_the_address_of_a_cluster_that_only_slurm_conf_names(slurm, workspace, tmp_path):
    (tmp_path / "slurm.conf").write_text(slurm.ask("cat", "/etc/slurm/slurm.conf"))
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /etc/slurm && exec "$@"', "sh"]
    workspace.prefix = [*slurm.prefix, *hidden, "env", "SLURM_JOB_ID=999", f"SLURM_CONF={tmp_path / 'slurm.conf'}"]
    workspace.add("add", ADD_SPEC, {"v1": WRONG}).run(flags=SLURM)
    assert workspace.verdicts("add") == {"v1": "wrong"} and len(slurm.jobs(workspace.root)) == 2


@pytest.mark.skipif(GPU != "nvidia-none", reason="needs a host without a GPU")
@pytest.mark.parametrize("device", [None, "h200"])
def test_a_login_node_without_a_gpu_has_to_be_told_the_device(slurm, workspace, device):
    workspace.add("add", ADD_SPEC, {"v1": ADD}).device = device
    assert "--config device=nvidia-h200" in workspace.run(flags=SLURM, status=2)
    assert not slurm.jobs(workspace.root)
