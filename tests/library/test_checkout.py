import json
import shutil
import subprocess
import sys

from support import CHECKOUT, INTERPRETER, edited

OPS = ["relu"]  # test_kernels.py has the others


def test_plain_snakemake_in_a_checkout_brings_its_ops_to_their_end(tmp_path):
    for folder in "pipeline", "profiles", "specs":
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    shutil.copy(CHECKOUT / "Snakefile", tmp_path)
    spec = tmp_path / "specs/relu/spec.yaml"
    spec.write_text(edited(spec.read_text(), "gradients: [x]\n", ""))  # test_kernels.py has its backward pass
    command = [sys.executable, "-m", "snakemake", "--cores", "all", "--config", f"device={INTERPRETER}", "strict=true"]
    command.append(f"ops={','.join(OPS)}")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ops = json.loads((tmp_path / "reports" / INTERPRETER / "summary.json").read_text())["ops"]
    outcomes = {(version["verdict"], version["same_as"]) for op in OPS for version in ops[op]["versions"].values()}
    assert outcomes == {("passed", None), ("unsupported", None)} and ops["relu"]["state"] == "end"
    assert ops["relu"]["versions"]["cuda_cpp"]["reason"] == "needs a GPU: CUDA C++ cannot be interpreted"
    assert [version["verdict"] for version in ops["relu"]["versions"].values()].count("passed") == 3
