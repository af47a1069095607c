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


def test_the_llama_block_is_right(library):
    script = "import runpy\nsys.argv.pop(0)\nrunpy.run_path(sys.argv[0], run_name='__main__')"
    sizes = ["--tokens=48", "--heads=2", "--kv-heads=1", "--head=64", "--hidden=96"]
    example = CHECKOUT / "examples" / "llama_block.py"
    printed = run_without_kernelmill(library, script, example, "winners", "--check-only", *sizes)
    assert "attention [1, 2, 48, 64] [1, 1, 48, 64]: " in printed and "Relative error" in printed


def test_the_training_example_runs(library):
    script = (
        f"import runpy\nsys.path.append({str(CHECKOUT / 'examples')!r})\nrunpy.run_module('train', run_name='__main__')"
    )
    assert "exported ops" in run_without_kernelmill(library, script, "winners", "--steps=2", "--tokens=8")


def test_the_readme_names_the_workloads_as_the_specs_do(library):
    assert "...=1 " not in (library / "README.md").read_text()


ONE_MASK = """
    import torch, winners
    from torch.autograd import forward_ad
    from torch.utils.checkpoint import checkpoint
    device, mode = sys.argv[1:]
    winners.use(mode)
    backend = "inductor" if device == "cuda" else "aot_eager"
    def drop(x):
        return winners.dropout(x, 0.1, 7)
    def dual(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(drop(forward_ad.make_dual(x, x))).tangent
    ways = [
        drop,
        torch.compile(drop, fullgraph=True, backend=backend),
        lambda x: checkpoint(drop, x, use_reentrant=True),
        lambda x: checkpoint(drop, x, use_reentrant=False),
        torch.autocast(device)(drop),
    ]
    for dtype in torch.float32, torch.bfloat16:
        x = (torch.rand(64, 64, device=device) + 1).to(dtype)
        assert ("torch" in winners.explain(winners.dropout, x, 0.1, 7)) == (mode == "torch")
        wanted, factors = drop(x), drop(torch.ones_like(x))
        assert 300 < (wanted == 0).sum() < 520
        for way in ways:
            for given in x.clone(), x.t().contiguous().t():
                torch.manual_seed(len(given.stride()) + given.stride(0))
                found = way(given.requires_grad_())
                found.sum().backward()
                assert found.equal(wanted) and given.grad.equal(factors), way
        assert torch.func.grad(lambda x: drop(x).sum())(x).equal(factors)
        assert dual(x).ne(0).equal(wanted != 0)
"""


@pytest.mark.parametrize("mode", ["kernels", "torch"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_seed_gives_one_mask_with_gradients_compiled_or_checkpointed(library, device, mode):
    run_without_kernelmill(library, ONE_MASK, device, mode, TRITON_INTERPRET=str(int(device == "cpu")))


def test_a_target_out_of_range_raises_and_an_ignored_one_does_not(library):
    script = """
        import pytest, torch, winners
        winners.use("kernels")
        logits = torch.randn(4, 10)
        def loss(last, ignore_index=-100):
            target = torch.tensor([0, 9, 3, last])
            return winners.cross_entropy(logits, target, ignore_index=ignore_index, reduction="sum")
        torch.testing.assert_close(loss(-100), loss(-1, -1))
        torch.testing.assert_close(loss(-100), -logits.log_softmax(1)[[0, 1, 2], [0, 9, 3]].sum())
        for target in 10, -1, 2**32:
            with pytest.raises(IndexError, match="target holds a value that is out of bounds"):
                loss(target)
    """
    run_without_kernelmill(library, script, TRITON_INTERPRET="1")


@pytest.mark.gpu
def test_on_a_gpu_a_target_out_of_range_asserts_there_and_the_host_does_not_wait(library):
    script = """
        import os, pytest, torch, winners
        winners.use("kernels")
        logits, good = torch.randn(4, 10, device="cuda"), torch.tensor([0, 9, 3, -100], device="cuda")
        bad = good.where(good != 3, 10)
        assert winners.cross_entropy(logits, good, ignore_index=-100, reduction="mean").isfinite()
        torch.cuda._sleep(10**9)
        torch.cuda.set_sync_debug_mode("error")
        winners.cross_entropy(logits, bad, ignore_index=-100, reduction="mean")
        assert not torch.cuda.current_stream().query()
        torch.cuda.set_sync_debug_mode("default")
        with pytest.raises(RuntimeError, match="device-side assert"):
            torch.cuda.synchronize()
        os._exit(0)
    """
    run_without_kernelmill(library, script)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_grouped_matmul_compiles_in_every_dtype_and_at_any_size(library, device):
    script = """
        import torch, winners
        device = sys.argv[1]
        backend = "inductor" if device == "cuda" else "aot_eager"
        for dtype in torch.float16, torch.float32:
            torch.compiler.reset()
            compiled = torch.compile(winners.grouped_matmul, fullgraph=True, dynamic=True, backend=backend)
            for rows in range(4, 24, 2):  # more sizes than it would compile for
                x, weights = torch.randn(rows, 16).to(device, dtype), torch.randn(2, 16, 24).to(device, dtype)
                ends = torch.tensor([3, rows], dtype=torch.int32, device=device)
                assert compiled(x, weights, ends).equal(winners.grouped_matmul(x, weights, ends))
            compiled(x, weights.requires_grad_(), ends).backward(torch.ones_like(x[:, :1]).repeat(1, 24))
            torch.testing.assert_close(weights.grad[0, :, 0], x[:3].sum(0), rtol=0.01, atol=0.01)
    """
    run_without_kernelmill(library, script, device)


TRAINING = """
    import collections, functools, pytest, torch, triton, types, winners
    from torch.utils.checkpoint import checkpoint
    device = sys.argv[1]
    launched, kind = collections.Counter(), type(triton.jit(torch.utils.checkpoint.noop_context_fn))
    run = kind.run
    kind.run = lambda kernel, *args, **kwargs: launched.update([kernel.__name__]) or run(kernel, *args, **kwargs)
    if device == "cpu":  # torch has these only for a GPU
        torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(multi_processor_count=2)
        aten = torch.library.Library("aten", "IMPL")
        aten.impl("mm.dtype_out", lambda a, b, dtype, out: out.copy_(a.to(dtype) @ b.to(dtype)), "CPU")
    def block(x, weight, head, target):
        hidden = winners.swiglu(winners.rms_norm(x, weight, 1e-6), winners.softmax(x * 2, -1))
        return winners.linear_cross_entropy(hidden, head, target, reduction="mean")
    def gradients(function, mode="kernels", times=1):
        winners.use(mode)
        launched.clear()
        torch.manual_seed(0)
        leaves = [torch.randn(shape).to(device).requires_grad_() for shape in ([6, 32], [32], [40, 32])]
        loss = function(*leaves, torch.tensor([3, 0, -100, 39, 7, 7], device=device))
        for left in reversed(range(times)):
            found = torch.autograd.grad(3 * loss, leaves, retain_graph=left > 0)
        return [loss, *found]
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_come_from_the_kernels_also_when_compiled_or_checkpointed(library, device):
    script = """
    wanted = gradients(block, "torch")
    assert not launched
    compiled = torch.compile(block, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    ways = {
        (1, 1): [block, compiled],
        (2, 1): [functools.partial(checkpoint, way, use_reentrant=False) for way in (block, compiled)],
    }
    for counts, functions in ways.items():
        for function in functions:
            torch.testing.assert_close(gradients(function), wanted, rtol=1e-4, atol=1e-5)
            assert (launched["norm_on_chip"], launched["gradients_on_chip"]) == counts, launched
            assert launched["scale"] == 2 and launched["gradients"] == launched["gradient_on_chip"] == 1
    torch.testing.assert_close(gradients(block, times=2), wanted, rtol=1e-4, atol=1e-5)

    x = torch.randn(4, 8, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(winners.softmax(x, -1).square().sum(), x, create_graph=True)
    with torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: pytest.fail("saved"), lambda _: None):
        assert not winners.softmax(x, -1).requires_grad
    angles = torch.randn(1, 2, device=device, requires_grad=True)
    heads = torch.randn(1, 1, 1, 4, device=device)
    assert "gradient of cos is needed" in winners.explain(winners.rope, heads, heads, angles, angles)
    """
    run_without_kernelmill(library, TRAINING + script, device, TRITON_INTERPRET=str(int(device == "cpu")))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_autocast_the_kernels_give_what_torch_does(library, device):
    script = """
    for function in block, torch.compile(block, fullgraph=True, backend="aot_eager"):
        cast = torch.autocast(device, torch.float16)
        wanted, found = gradients(cast(block), "torch"), gradients(cast(function))
        torch.testing.assert_close(found, wanted, rtol=0.02, atol=0.02)
        assert launched["row_loss"] == launched["gradients_on_chip"] == 1 and launched["scale"] == 2, launched
        torch.compiler.reset()
    """
    run_without_kernelmill(library, TRAINING + script, device, TRITON_INTERPRET=str(int(device == "cpu")))
