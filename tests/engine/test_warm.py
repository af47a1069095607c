"""Which processes serve a second request."""

import os
import re
import time

import psutil
import pytest

from support import ADD_SPEC, DEVICES, WRONG, Workspace, edited

TELLS = "import os, psutil\nprint('{} is', os.getpid(), psutil.Process().create_time())\n".format


@pytest.mark.parametrize("device", DEVICES)
def test_a_judge_serves_again_and_a_worker_never_does(tmp_path, device, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)  # so that no other test shares its server
    reference = f"{TELLS('judge')}def reference(x, y):\n    return x + y\n"
    spec, kernel = edited(ADD_SPEC, "reference: torch.add\n", ""), TELLS("worker") + WRONG
    workspace = Workspace(tmp_path, device).add("add", spec, dict.fromkeys(["v1", "v2", "v3"], kernel), reference)
    served = []
    for version in "v1", "v2", "v3":
        time.sleep(1)
        with psutil.Popen(["true"]) as marker:
            asked = marker.create_time()
        assert workspace.check("add", version)["verdict"] == "wrong"
        (log,) = tmp_path.glob(f"results/*/add/{version}/*/validate.log")
        served.append({role: set(re.findall(rf"{role} is (.*)", log.read_text())) for role in ("judge", "worker")})
    assert 0 < len(set().union(*(each["judge"] for each in served))) < 3  # `run` has one too
    assert min(float(worker.split()[1]) for worker in served[2]["worker"]) < asked  # a spare
    assert served[1]["worker"] and served[1]["worker"].isdisjoint(served[2]["worker"])
