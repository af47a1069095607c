"""The library's ops, exported from records that are made up, in a process without kernelmill."""

import pytest
import torch

from export.made_up import run_without_kernelmill
from library.harnesses import SPECS
from support import CHECKOUT

CHECK = """
    import functools, torch, winners
    device = sys.argv[2]
    for name, (inputs, wanted) in torch.load(sys.argv[1]).items():
        op, state = getattr(winners, name), torch.get_rng_state()
        inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
        runs, found = winners.explain(op, **inputs), op(**inputs)
        print(name, runs, flush=True)
        same = functools.partial(torch.testing.assert_close, equal_nan=True, check_device=False)
        if device == "cpu":
            same(found, wanted)
        elif name == "moe_route":  # experts that tie may come in any order
            same(found[0], wanted[0])
            same(*(inputs["logits"].gather(1, experts.to(device)) for _, experts in (found, wanted)))
        elif name == "fp8_quantize":  # a value between two others may round to either
            same(found[0].float(), wanted[0].float(), rtol=1 / 8, atol=2**-9)
            same(found[1], wanted[1])
        elif name != "dropout":
            # This is torch in a half dtype. The judge, with its oracle, is the one to say whether a kernel is right.
            largest = max(float(x.abs().max()) for x in (wanted if isinstance(wanted, tuple) else [wanted]))
            same(found, wanted, rtol=0, atol=0.03 * largest)
        torch.compiler.reset()
        for _ in range(2):  # the last is replayed
            same(op(**inputs), found)
        same(torch.compile(op, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")(**inputs), found)
        assert torch.equal(state, torch.get_rng_state())
        if device == "cuda" and not runs.startswith("torch"):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                replayed = op(**inputs)
            graph.replay()
            same(replayed, found)
    dropout = torch.compile(winners.dropout, fullgraph=True, backend="eager")
    for seed in range(12):  # more than torch.compile would compile for
        same(dropout(torch.ones(64), 0.5, seed), winners.dropout(torch.ones(64), 0.5, seed))
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_op_matches_torch_also_when_compiled(library, device):
    lines = run_without_kernelmill(library, CHECK, library / "calls.pt", device).splitlines()
    assert [line.split()[0] for line in lines] == sorted(path.name for path in SPECS.iterdir())
    if device == "cpu" or torch.cuda.get_device_capability() == (9, 0):
        assert {"torch:" in line for line in lines} == {device == "cpu"}


def test_the_training_benchmark_runs(library):
    script = f"import runpy\nrunpy.run_path({str(CHECKOUT / 'benchmarks/training.py')!r}, run_name='__main__')"
    assert "exported ops" in run_without_kernelmill(library, script, "winners", "--steps=2", "--tokens=8")
