"""Calls as models make them, and the direct launch of a signature that has been seen before."""

import pytest

from export.made_up import run_without_kernelmill

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
START = """
    import pytest, torch, types, winners, torch.nn.functional as F
    device = sys.argv[1]
    torch.manual_seed(0)
    winners.use("kernels")

    def normal(*shape, dtype=torch.float32):
        return torch.randn(shape, device=device).to(dtype)

    def served(op, reference, *args, by="kernel", times=3, **named):
        "The first call goes through the operator, the second is recorded, and the third is replayed."
        winners.stats(reset=True)
        for _ in range(times):
            found, wanted = op(*args, **named), reference(*args, **named)
            slack = {"rtol": 1e-4, "atol": 1e-4} if found.dtype == torch.float32 else {"rtol": 0.01, "atol": 0.01}
            torch.testing.assert_close(found, wanted, **slack)
        assert winners.stats()[op.__name__] == {"kernel": 0, "torch": 0, by: times}
        return found

    def rms_norm(x, weight, eps=None):
        return F.rms_norm(x, weight.shape, weight, eps)

    def launcher_calls(op):
        "A list that grows whenever a launcher of the op runs."
        calls = []
        for name, module in list(sys.modules.items()):
            if name.startswith(f"winners._ops.{op.__name__}.v"):
                module.solve = lambda *a, solve=module.solve, **k: calls.append(1) or solve(*a, **k)
        winners.use("kernels")
        return calls
"""


def run(library, device, script):
    return run_without_kernelmill(library, START + script, device, TRITON_INTERPRET=str(int(device == "cpu")))


@DEVICES
def test_the_calls_of_llama_gpt2_and_bert_run_kernels(library, device):
    script = """
    x, weight = normal(2, 3, 48), torch.nn.Parameter(normal(48))
    def layer_norm(x, weight, bias, eps=1e-5):
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    def attention(q, k, v, causal=False):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    with torch.no_grad():
        served(winners.rms_norm, rms_norm, x, weight, 1e-5)
        served(winners.rms_norm, rms_norm, x[0, 0] * 1e-4, weight)
        served(winners.layer_norm, layer_norm, x[:, 1:], weight, weight, 1e-12)
        served(winners.layer_norm, layer_norm, x, weight, weight)
    served(winners.rms_norm, rms_norm, x, weight, 1e-5).sum().backward()
    torch.testing.assert_close(weight.grad, rms_norm(x, torch.ones_like(weight), 1e-5).sum((0, 1)))
    served(winners.gelu, F.gelu, x)
    served(winners.matmul, torch.matmul, *normal(2, 16, 16, dtype=torch.bfloat16))
    served(winners.softmax, torch.softmax, normal(2, 2, 3, 5), 3)
    served(winners.swiglu, lambda gate, up: F.silu(gate) * up, *x.chunk(2, -1))
    served(winners.vector_add, torch.add, x, x)
    if device == "cuda":  # Triton's own interpreter cannot run it
        served(winners.sum, torch.sum, x)
    served(winners.matmul, torch.matmul, x.half(), normal(16, 48).half().t())
    target = torch.tensor([[1, -100, 47], [0, 5, 5]], device=device)
    served(winners.cross_entropy, F.cross_entropy, x[0], target[0])
    served(winners.cross_entropy, lambda x, t, **k: F.cross_entropy(x.mT, t, **k), x, target, reduction="none")
    head = 80 if device == "cuda" else 144  # up to 128 the kernel is in Gluon, which has no interpreter
    k, v = normal(2, 1, 9, 2, head, dtype=torch.float16).transpose(2, 3)
    served(winners.attention, attention, normal(1, 4, 1, head, dtype=torch.float16), k, v)
    for dtype in torch.float16, torch.bfloat16 if device == "cuda" else torch.float16:
        with torch.autocast(device, dtype):
            assert served(winners.matmul, torch.matmul, x, normal(48, 16) / 7).dtype == dtype
    """
    run(library, device, script)


def test_dimensions_and_arguments_that_mean_something_else_keep_torchs_meaning(library):
    script = """
    winners.use("fastest")
    x = normal(2, 4, 4)
    served(winners.cross_entropy, F.cross_entropy, x, torch.tensor([[0, 1, 2, 3], [3, 3, 0, 1]]), by="torch")
    served(winners.cross_entropy, F.cross_entropy, x[0], torch.arange(4), label_smoothing=0.1, by="torch")
    served(winners.matmul, torch.matmul, x, normal(2, 4, 3), by="torch")
    served(winners.sum, torch.sum, x, 0, by="torch")
    served(winners.softmax, torch.softmax, x, 1, by="torch")
    served(winners.vector_add, torch.add, x, x[:1], by="torch")
    served(winners.conv2d, F.conv2d, x[None], normal(3, 2, 1, 1), normal(3), 2, by="torch")
    assert served(winners.relu, torch.relu, x.mT, by="torch").is_contiguous()
    assert "an argument that the spec does not" in winners.explain(winners.softmax, x, -1, torch.float64)
    with pytest.raises(RuntimeError):
        winners.rms_norm(x, normal(5))

    # Leading dimensions are rows with other arguments too, and where a size happens to equal another.
    target, weight = torch.tensor([[0, 1, 2, 3], [3, 3, 0, 1]]), normal(4, 4)
    by_rows = lambda x, target, **named: F.cross_entropy(x.mT, target, **named)
    for named in {"ignore_index": 3, "reduction": "none"}, {"label_smoothing": 0.1}:
        served(winners.cross_entropy, by_rows, x[:, :3], target[:, :3], **named, by="torch")
    served(winners.linear_cross_entropy, lambda x, w, t: by_rows(x @ w.T, t), x, weight, target, by="torch")
    one_by_one = lambda o, q, pi: torch.stack([winners.expected_free_energy(*each, pi) for each in zip(o, q)])
    positive = x.abs(), x.exp(), weight.abs()
    torch.testing.assert_close(winners.expected_free_energy(*positive), one_by_one(*positive))
    compiled = torch.compile(winners.cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in 3, 4:
        given = x[:, :count].clone(), target[:, :count].clone()
        torch.testing.assert_close(compiled(*given), winners.cross_entropy(*given))

    def with_more(x, ops):
        loss = ops.cross_entropy(x[0], target[0], label_smoothing=0.1)
        return loss, ops.softmax(x, -1, dtype=torch.float64)
    compiled = torch.compile(with_more, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, winners), with_more(x, F))
    assert winners.vector_add(x, 2.0, alpha=3).equal(x + 6)

    q, k, v = normal(3, 2, 4, 5, 64)
    compiled = torch.compile(winners.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    both = compiled, F.scaled_dot_product_attention
    torch.testing.assert_close(*(torch.autograd.grad(f(q.requires_grad_(), k, v).square().sum(), q) for f in both))

    # Caches that are halves of one tensor are written to as well.
    (q, k, v), angles, places = normal(3, 3, 2, 8).half(), normal(9, 4).half(), torch.tensor([1, 6, 3])
    joint, apart = torch.zeros(3, 2, 4, 2, 8).half(), torch.zeros(2, 3, 4, 2, 8).half()
    for caches in joint.unbind(1), apart:
        winners.kv_append(q, k, v, angles, angles, places, *caches, places)
    assert apart.any() and joint.transpose(0, 1).equal(apart)
    """
    run(library, "cpu", script)


@DEVICES
def test_a_known_signature_skips_the_launcher_and_every_change_between_calls_is_noticed(library, device):
    script = """
    x, weight, wide = normal(4, 32), normal(32), normal(4, 72)
    winners.rms_norm(x, weight, 1e-3)
    calls = launcher_calls(winners.rms_norm)
    served(winners.rms_norm, rms_norm, x, weight, 1e-3)
    before = len(calls)
    served(winners.rms_norm, rms_norm, x * 2, weight + 1, 1e-3)
    with torch.device(device):
        served(winners.rms_norm, rms_norm, x, weight, 1e-3)
    assert len(calls) == before
    changes = [
        (wide.flatten()[1:129].view(4, 32), weight, 1e-3),
        (x, wide[0, 3:35], 1e-3),
        (wide[:, :32], weight, 1e-3),
        (wide[:, :64:2], weight, 1e-3),
        (x.t().contiguous().t(), weight, 1e-3),
        (x[:1].expand(4, 32), weight, 1e-3),
        (x[:1], weight, 1e-3),
        (x[:, :1], weight[:1], 1e-3),
        (x.half(), weight.half(), 1e-3),
        (x, weight, 0.5),
        (x, x[2], 1e-3),
        (x, torch.nn.Parameter(weight), 1e-3),
    ]
    for changed in changes:
        served(winners.rms_norm, rms_norm, *changed)
        served(winners.rms_norm, rms_norm, x, weight, 1e-3, times=1)
    assert winners.rms_norm(*changes[-1]).requires_grad
    with torch.inference_mode():
        assert served(winners.rms_norm, rms_norm, x.clone(), weight, 1e-3).is_inference()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        assert torch.autograd.forward_ad.unpack_dual(winners.rms_norm(dual, weight, 1e-3)).tangent is not None
    from torch.utils.flop_counter import FlopCounterMode
    with FlopCounterMode(display=False):
        before = len(calls)
        served(winners.rms_norm, rms_norm, x, weight, 1e-3)
        assert len(calls) == before + 3
    winners.use("torch")
    served(winners.rms_norm, rms_norm, x, weight, 1e-3, by="torch")
    """
    run(library, device, script)


@DEVICES
def test_a_launcher_that_depends_on_more_than_the_signature_is_called_every_time(library, device):
    script = """
    import itertools
    x = normal(64)
    winners.relu(x)
    module = next(module for name, module in sys.modules.items() if name.startswith("winners._ops.relu.v"))
    solve, counter, kept = module.solve, itertools.count(), []
    launchers = {
        "counts": lambda x: solve(x) if next(counter) % 2 else solve(x.clone()),
        "keeps": lambda x: solve((kept or kept.append(x.clone()) or kept)[0].copy_(x)),
        "reads a value": lambda x: solve(x if x[0].item() else x),
        "reads an address": lambda x: solve(x if x.data_ptr() % 256 else x),
        "reads an offset": lambda x: solve(x if x.storage_offset() else x),
        "tests the alignment": lambda x: solve(x if x.data_ptr() % 16 else x.clone()),
    }
    for name, launcher in launchers.items():
        module.solve = launcher
        calls = launcher_calls(winners.relu)
        served(winners.relu, torch.relu, x)
        calls.clear()
        served(winners.relu, torch.relu, -x)
        assert len(calls) == (0 if name == "tests the alignment" else 3), name
    """
    run(library, device, script)


TRAINING = """
    from torch.utils.checkpoint import checkpoint

    def gradients(function, inputs, loss=lambda y: (y * y.detach().cos()).sum(), **named):
        own = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in inputs]
        trained = [x for x in own if torch.is_tensor(x) and x.requires_grad]
        return torch.autograd.grad(loss(function(*own)), trained, materialize_grads=True, **named)

    def trains(op, reference, *inputs, times=3, **named):
        for _ in range(times):
            found, wanted = (gradients(each, inputs, **named) for each in (op, reference))
            torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)

    def trained(*shape):
        return normal(*shape).requires_grad_()
"""


@DEVICES
def test_a_known_call_with_gradients_skips_both_launchers_and_every_change_is_noticed(library, device):
    script = """
    import gc, weakref
    x, weight = trained(2, 3, 16), trained(16)
    winners.rms_norm(x, weight, 1e-3)
    calls = launcher_calls(winners.rms_norm)
    function = next(m for name, m in sys.modules.items() if name.startswith("winners._ops.rms_norm.v")).RMSNorm
    function.backward = staticmethod(lambda *a, backward=function.backward: calls.append(1) or backward(*a))
    trains(winners.rms_norm, rms_norm, x, weight, 1e-3)
    calls.clear()
    trains(winners.rms_norm, rms_norm, trained(2, 3, 16), trained(16), 1e-3, times=1)
    assert not calls

    upstream = normal(200)
    losses = [
        torch.sum,
        lambda y: y.permute(2, 0, 1).flatten() @ upstream[:96],
        lambda y: torch.cat([upstream[:1], y.flatten()]) @ upstream[:97],
        lambda y: y.mul_(2).relu_().sum(),
    ]
    for loss in losses:
        trains(winners.rms_norm, rms_norm, x, weight, 1e-3, loss=loss, times=2)
    for inputs in (x.detach(), weight), (x, weight.detach()), (x.mT.contiguous().mT, weight), (x[:1], weight):
        trains(winners.rms_norm, rms_norm, *inputs, 1e-3)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.t().contiguous(), torch.t):
        trains(winners.rms_norm, rms_norm, x[0], weight, 1e-3)
    for reentrant in False, True:  # the first forward pass is no replay, and its recomputation may be one
        winners.use("kernels")
        twice = lambda x, weight, norm=rms_norm: norm(norm(x, weight, 1e-3), weight, 1e-3)
        checkpoint(twice, x, weight, winners.rms_norm, use_reentrant=reentrant).sum().backward()
        torch.testing.assert_close(weight.grad, gradients(twice, [x, weight], torch.sum)[1], rtol=1e-3, atol=1e-3)
        weight.grad = None

    changed = x * 1
    y = winners.rms_norm(changed, weight, 1e-3)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for _ in range(2)))
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
    changed.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()

    trains(winners.softmax, torch.softmax, x, -1)
    y = winners.softmax(x, -1)  # which saves its result
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.mul_(2).sum().backward()
    y = weakref.ref(winners.softmax(x, -1).untyped_storage())
    gc.collect()
    assert y() is None

    add_rms_norm = lambda x, residual, weight, eps: (rms_norm(x + residual, weight, eps), x + residual)
    for loss in (lambda y: (y[0] * y[1]).sum()), (lambda y: y[1].sin().sum()):
        trains(winners.add_rms_norm, add_rms_norm, x, trained(2, 3, 16), weight, 1e-3, loss=loss)
    with torch.autocast(device, torch.float16):
        trains(winners.gelu, F.gelu, x)
    """
    run(library, device, TRAINING + script)


@DEVICES
def test_an_autograd_function_with_state_of_its_own_is_called_every_time(library, device):
    script = """
    x = trained(64)
    winners.gelu(x)
    module = next(module for name, module in sys.modules.items() if name.startswith("winners._ops.gelu.v"))
    plain = module.GELU

    def slope(x, dy):
        return plain.backward(types.SimpleNamespace(saved_tensors=[x], is_tanh=False), dy)

    class HoldsItsInput(plain):
        forward = staticmethod(lambda ctx, x, how: setattr(ctx, "x", x) or module.forward(x, how))
        backward = staticmethod(lambda ctx, dy: slope(ctx.x, dy))

    class Remembers(plain):
        @staticmethod
        def backward(ctx, dy):
            if not hasattr(ctx, "x"):
                ctx.x = ctx.saved_tensors[0].clone()
            return slope(ctx.x, dy)

    class ReadsAnAddress(plain):
        backward = staticmethod(lambda ctx, dy: plain.backward(ctx, dy if dy.data_ptr() % 256 else dy))

    class UsesTorch(plain):
        backward = staticmethod(lambda ctx, dy: plain.backward(ctx, dy * 1))

    for module.GELU in HoldsItsInput, Remembers, ReadsAnAddress, UsesTorch, plain:
        calls = launcher_calls(winners.gelu)
        trains(winners.gelu, F.gelu, x)
        calls.clear()
        trains(winners.gelu, F.gelu, trained(64))
        assert len(calls) == (0 if module.GELU is plain else 3), module.GELU
    """
    run(library, device, TRAINING + script)


@pytest.mark.gpu
def test_a_training_step_can_be_captured_after_it_has_run_on_other_streams(library):
    script = """
    x, weight, side, graph = trained(64, 512), trained(512), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    trains(winners.rms_norm, rms_norm, x, weight, 1e-3)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        trains(winners.rms_norm, rms_norm, x, weight, 1e-3)
    with torch.cuda.graph(graph):
        found = gradients(winners.rms_norm, [x, weight, 1e-3])
    x.data.normal_()
    graph.replay()
    torch.testing.assert_close(found, gradients(rms_norm, [x, weight, 1e-3]), rtol=1e-3, atol=1e-3)
    """
    run(library, "cuda", TRAINING + script)


@pytest.mark.gpu
def test_a_replay_follows_the_stream_and_the_device_and_can_be_captured(library):
    script = """
    x, weight, side = normal(64, 512), normal(512), torch.cuda.Stream()
    served(winners.rms_norm, rms_norm, x, weight, 1e-3)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        found = winners.rms_norm(x.neg_(), weight, 1e-3)
    torch.cuda.synchronize()
    torch.testing.assert_close(found, rms_norm(x, weight, 1e-3))
    for other in range(torch.cuda.device_count()):
        served(winners.rms_norm, rms_norm, x.cuda(other), weight.cuda(other), 1e-3)

    winners.use("fastest")
    regions = sys.modules["winners._runtime.regions"]
    sys.modules["winners._ops.softmax"]._OPERATOR.regions[False, False] = regions.Regions(regions.Leaf())
    served(winners.softmax, torch.softmax, x, -1, by="torch")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the host's time no longer counts
        results = [winners.softmax(winners.rms_norm(x, weight, 1e-3)) for _ in range(3)]
    assert winners.stats()["softmax"] == {"kernel": 3, "torch": 3}
    x.normal_()
    graph.replay()
    torch.testing.assert_close(results, [rms_norm(x, weight, 1e-3).softmax(-1)] * 3)
    served(winners.softmax, torch.softmax, x, -1, by="torch")
    """
    run(library, "cuda", script)


@DEVICES
def test_every_operator_passes_opcheck(library, device):
    script = """
    winners.use("fastest")
    for name, (inputs, _) in torch.load(sys.path[0] + "/calls.pt").items():
        values = [x.to(device) if torch.is_tensor(x) else x for x in inputs.values()]
        # The check of the schema compares the inputs with allclose, which float8 lacks.
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        checks += ["test_schema"] * (values[0].itemsize > 1)
        torch.library.opcheck(getattr(torch.ops.winners, name).default, values, test_utils=checks)
    """
    run(library, device, script)
