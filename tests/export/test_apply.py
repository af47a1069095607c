"""Real models of transformers on the exported library, with the kernels under the interpreter."""

from export.made_up import run_without_kernelmill

START = """
    import copy, io, pytest, torch, transformers, winners, torch.nn.functional as F
    from torch import nn
    torch.manual_seed(0)
    winners.use("kernels")
    SIZES = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2, vocab_size=40)
    words = torch.randint(3, 40, (2, 3))

    def made(name, **changes):
        config = getattr(transformers, f"{name}Config")(**SIZES | {"num_key_value_heads": 1, "head_dim": 16} | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():  # as after training: a norm's weight is neither 0 nor 1
            parameter.data.normal_(0, 0.3)
        return model

    def step(model, **more):
        model.zero_grad()
        outputs = model(words, labels=words, **more)
        outputs.loss.backward()
        return [outputs.loss, outputs.logits + 0, *(own.grad for own in model.parameters() if own.requires_grad)]

    def same(found, wanted, slack=1e-4):
        torch.testing.assert_close(found, wanted, rtol=slack, atol=slack)

    def ran():
        return {op: counts["kernel"] for op, counts in winners.stats(reset=True).items() if counts["kernel"]}
"""


def run(library, script):
    return run_without_kernelmill(library, START + script, TRITON_INTERPRET="1")


def test_each_family_gets_its_ops_and_keeps_its_results(library):
    script = """
    gated = {"rms_norm", "rotary", "swiglu", "linear_cross_entropy"}
    families = {
        "Llama": gated, "Mistral": gated, "Qwen2": gated, "Qwen3": gated,
        "Gemma": {"gelu", "rotary", "linear_cross_entropy"},
        "Gemma2": {"gelu", "rotary"},  # it caps its logits, so they have to be computed
        "GPT2": {"gelu", "layer_norm", "linear_cross_entropy"},
    }
    for name, ops in families.items():
        model = made(name).eval()
        wanted, report = step(model), winners.apply(model)
        same(step(model), wanted)
        assert ran().keys() == ops, (name, report)
        if "Gemma" in name:
            assert report.left["model.norm"] == "no exported op computes the same"
        report.undo()
        same(step(model), wanted, 0)
        assert not ran()

    vit = transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=8, patch_size=4)).eval()
    assert set(winners.apply(vit).replaced.values()) == {"gelu", "layer_norm"}
    proof = winners.prove(made("Llama").bfloat16(), words, labels=words)
    assert proof.passed and proof.kernel_calls
    assert set(proof.errors) == {"loss", "logits", "gradients"} and proof.errors["logits"][0] > 1e-3
    """
    run(library, script)


def test_a_pretrained_model_gives_the_same_logits_and_a_wrong_kernel_fails_the_proof(library):
    script = """
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokens = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokens("Fast and right.", return_tensors="pt")
    with torch.no_grad():
        wanted, report = model(**inputs).last_hidden_state, winners.apply(model)
        same(model(**inputs).last_hidden_state, wanted)
        assert ran() == {"layer_norm": 13, "gelu": 6} and "13 x LayerNorm" in str(report)

    small = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    assert winners.prove(small, torch.randn(2, 8)).passed
    kernel = next(module for name, module in sys.modules.items() if name.startswith("winners._ops.gelu.v"))
    kernel.solve = lambda x, approximate, solve=kernel.solve: solve(x, "tanh")
    winners.use("kernels")
    proof = winners.prove(small, torch.randn(2, 8) * 3)
    assert "output" in proof.worse and proof.kernel_calls == 1 and "FAILED" in str(proof)
    small.register_forward_hook(lambda _, __, y: {"accuracy": (y > 0).float().mean(), "total": y.clamp(max=0).sum()})
    assert set(winners.prove(small, torch.randn(2, 8) * 3).worse) == {"loss", "gradients"}
    """
    run(library, script)


def test_a_module_that_only_looks_like_an_op_is_left(library):
    script = """
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    def norm(change):
        class RMSNorm(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight, self.gain, self.seen = nn.Parameter(torch.ones(16)), 1, []
            def forward(self, x):
                return change(self, x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-4))
        return RMSNorm()

    def plain(function):
        class Plain(nn.Module):
            def forward(self, x):
                return function(x)
        return Plain()

    class Own(LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x)

    others = [
        Own(16),
        norm(lambda m, y: y * (1 + m.weight)),
        norm(lambda m, y: y * m.weight if y.shape[0] < 100 else y),
        norm(lambda m, y: (y.clamp(-9, 9) if y.dtype in [torch.int8, torch.half] else y) * m.weight),
        norm(lambda m, y: (y.float() if m.weight.dtype == torch.half else y) * m.weight),
        norm(lambda m, y: (y.to(torch.int8) if m.weight.dtype == torch.half else y) * m.weight),
        norm(lambda m, y: y * m.weight.detach()),
        norm(lambda m, y: (y * m.weight).float()),
        norm(lambda m, y: (y * m.weight).clamp(-1, 1)),
        norm(lambda m, y: m.seen.append(1) or y * m.weight),
        norm(lambda m, y: (y * m.weight)[:, :50]),
        plain(lambda x: torch.cat([F.gelu(x[..., :32]), x[..., 32:]], -1)),
        plain(lambda x: x[..., :50257].softmax(-1)),
        plain(lambda x: x[..., : x.shape[-1] // 8 * 8].softmax(-1)),
        plain(lambda x: x[-100:].relu()),
        plain(lambda x: x.clamp(min=0)),  # its slope at 0 is 1
        nn.LazyLinear(4), torch.jit.script(nn.Sequential(nn.GELU())),
        nn.ReLU(inplace=True), nn.Softmax(1), nn.Softmax(2), nn.LayerNorm([4, 16]), nn.SiLU(), nn.ReLU6(),
    ]
    report = winners.apply(nn.ModuleList(others))
    assert not report.replaced and all(str(at) in report.left for at in range(len(others))), report
    alike = [norm(lambda m, y: (y.half() if y.dtype == torch.half else y) * m.weight * m.gain), T5LayerNorm(16)]
    alike += [nn.RMSNorm(16), nn.LayerNorm(16, 1e-12), nn.GELU("tanh"), nn.Softmax(-1)]
    x = torch.randn(2, 3, 16) / 100
    wanted, state = [module(x) for module in alike], torch.get_rng_state()
    winners.apply(nn.ModuleList(alike))
    same([module(x) for module in alike], wanted)
    assert ran() == {"rms_norm": 3, "layer_norm": 1, "gelu": 1, "softmax": 1} and state.equal(torch.get_rng_state())
    alike[0].gain = 2
    same(alike[0](x), 2 * wanted[0])
    prefix = norm(lambda m, y: y * m.weight[: y.shape[-1]])
    wanted, _ = prefix(x[..., :8]), winners.apply(prefix)
    same(prefix(x[..., :8]), wanted)
    """
    run(library, script)


def test_the_model_works_as_before(library, tmp_path):
    script = f"""
    from torch.distributed.fsdp import fully_shard
    model = made("Llama")
    plain, keys = copy.deepcopy(model), list(model.state_dict())
    wanted = step(plain)
    winners.apply(model)

    # The state dict, copies and files
    assert list(model.state_dict()) == keys and type(model).__name__ == "LlamaForCausalLM"
    torch.save(model, file := io.BytesIO())
    for other in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        other.model.norm.weight.data.mul_(2)
        same(step(other)[1], 2 * wanted[1])
        assert len(ran()) == 4
    model.save_pretrained({str(tmp_path)!r})
    same(step(transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})), wanted)

    # generate
    options = dict(max_new_tokens=3, do_sample=False)
    assert model.generate(words, **options).equal(plain.generate(words, **options)) and ran()["rotary"] == 3

    # Hooks, and wrappers such as LoRA's
    mlp, seen = model.model.layers[0].mlp, []
    for module, op in (mlp.act_fn, "swiglu"), (model.lm_head, "linear_cross_entropy"), (model.model.norm, None):
        with module.register_forward_hook(lambda _, given, result: seen.append(type(result))):
            same(step(model), wanted)
        assert seen.pop() is torch.Tensor and op not in (found := ran()) and len(found) >= 3
    both = [copy.deepcopy(each) for each in (model, plain)]
    for each in both:
        each.model.layers[0].mlp.gate_proj = nn.Sequential(each.model.layers[0].mlp.gate_proj, nn.Tanh())
        each.lm_head = nn.Sequential(each.lm_head, nn.Tanh())
    same(*map(step, both))

    # The logits are those of the call, even after a step, and a loss on them has its gradients
    outputs = (other := copy.deepcopy(model))(words, labels=words)
    other.lm_head.weight.data.zero_()
    assert outputs.logits.computed is None
    same(torch.tensor(outputs.logits.tolist()), wanted[1])
    def with_own_loss(model):
        outputs = model(words, labels=words, num_items_in_batch=torch.tensor(7))
        loss = outputs.loss + outputs.logits.logsumexp(-1).square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))
    same(with_own_loss(model), with_own_loss(plain))

    def gradient_of_logits(model):
        outputs, seen = model(words, labels=words), []
        alone = torch.autograd.grad(outputs.loss, [outputs.logits, model.lm_head.weight])
        (slope,) = torch.autograd.grad((outputs := model(words, labels=words)).loss, outputs.logits, create_graph=True)
        alone += torch.autograd.grad(100 * slope.square().sum(), model.lm_head.weight)  # a gradient penalty
        (named := model(words, labels=words)).loss.backward(inputs=[named.logits])
        outputs = model(words, labels=(labels := words.clone()))
        outputs.logits.retain_grad()
        outputs.logits.register_hook(lambda grad: seen.append(grad) or 2 * grad)
        outputs.logits.detach().mul_(3), labels.fill_(1)  # neither reaches the loss
        model.zero_grad()
        outputs.loss.backward()
        turned = named.logits.transpose_(1, 2)
        grads = named.logits.grad, outputs.logits.grad, [own.grad for own in model.parameters()]
        return alone, seen, grads, turned.shape, turned + 0
    same(gradient_of_logits(model), gradient_of_logits(plain))

    # A batch with no label has a loss of 0 / 0, and gradients of zero
    model.zero_grad()
    model(words, labels=torch.full_like(words, -100), num_items_in_batch=torch.tensor(0)).loss.backward()
    assert not any(own.grad.any() for own in model.parameters())

    # Checkpointing
    for reentrant in False, True:
        (other := copy.deepcopy(model)).gradient_checkpointing_enable({{"use_reentrant": reentrant}})
        ran()
        same(step(other), wanted)
        assert ran()["rotary"] == 2
        winners.use("fastest")  # the first call with a signature and its recomputation both go to torch
        same(step(other), wanted)
        winners.use("kernels")

    # Autocast
    for mode, dtype in ("kernels", torch.float16), ("fastest", torch.bfloat16):  # the interpreter has no bfloat16
        winners.use(mode)
        ran()
        with torch.autocast("cpu", dtype):
            same(step(model), step(plain), 0.02)
        assert len(ran()) == 4 * (mode == "kernels")

    # DDP
    winners.use("kernels")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    for finds_unused in False, True:
        parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=finds_unused)
        for _ in range(2):
            same(step(parallel), wanted)

    # FSDP hooks the logits, which must not turn the fusion off
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    (sharded := fully_shard(copy.deepcopy(model), mesh=mesh)).zero_grad()
    outputs = sharded(words, labels=words)
    outputs.loss.backward()
    assert not outputs.logits.watched and outputs.logits.computed is None
    same([own.grad.full_tensor() for own in sharded.parameters()], wanted[2:])

    # torch.compile
    same(step(torch.compile(model, fullgraph=True, backend="aot_eager")), wanted)
    """
    run(library, script)


def test_many_rows_take_the_projections_into_the_op_unless_one_is_watched_or_wrapped(library):
    script = """
    mlp = made("Llama").model.layers[0].mlp.half()
    both, x = (mlp, copy.deepcopy(mlp)), torch.randn(2, 128, 32).half().div(3).requires_grad_()
    assert winners.apply(mlp).replaced == {"": "linear_swiglu or swiglu"}

    def served(x):
        same(*([y := m(x), *torch.autograd.grad(y.mean(1).sum(), [x, *m.parameters()])] for m in both), 0.005)
        return list(ran())

    assert served(x) == ["linear_swiglu"] and served(x[:1]) == ["swiglu"]
    seen = []
    with mlp.up_proj.register_forward_hook(lambda *_: seen.append(1)):
        assert served(x) == ["swiglu"] and seen
    halved = lambda self, x: x @ self.weight.T / 2
    patches = (nn.Linear, "forward", halved), (nn.Linear, "__call__", halved)
    for change in *patches, (F, "linear", lambda x, w, _: x @ w.T / 2):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*change)
            assert served(x) == ["swiglu"]
    with torch.overrides.BaseTorchFunctionMode():
        assert served(x) == ["swiglu"]
    for each in both:
        each.float()
    assert served(x.float()) == ["swiglu"]  # which the larger op does not take
    with torch.autocast("cpu", torch.float16):
        assert served(x.float()) == ["linear_swiglu"]
    for each in both:
        each.gate_proj.bias = nn.Parameter(torch.ones(48))
        each.half()
    assert served(x) == ["swiglu"]
    """
    run(library, script)


def test_what_changes_after_apply_counts_and_apply_itself_changes_nothing(library):
    script = """
    from transformers.models.llama import modeling_llama as llama
    model = made("Llama", attn_implementation="eager")
    both = copy.deepcopy(model), model
    winners.apply(model)
    attend, turn = llama.eager_attention_forward, llama.apply_rotary_pos_emb
    smooth = lambda x, y, own=F.cross_entropy, **_: own(x, y, label_smoothing=0.2)
    changes = [
        (llama, "eager_attention_forward", lambda module, q, *rest, **named: attend(module, q * 3, *rest, **named)),
        (llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: turn(q, k, sin, cos)),
        (llama.LlamaRMSNorm, "forward", lambda self, x: x * self.weight),
        (type(model.model.layers[0].mlp.act_fn), "forward", lambda self, x: x.relu()),
        (transformers.loss.loss_utils, "fixed_cross_entropy", lambda x, y, *_, **__: smooth(x, y)),
        (F, "cross_entropy", smooth),
    ]
    for change in changes:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*change)
            same(*map(step, both))
            same(step(copy.deepcopy(model)), step(both[0]))
            assert ("" in winners.apply(made("Llama")).left) == ("cross_entropy" in change[1])
    for kind in "ForMaskedLM", "ForCausalLM":
        model.loss_type = both[0].loss_type = kind
        ran()
        same(*map(step, both))
        assert ("linear_cross_entropy" in ran()) == (kind == "ForCausalLM")
    (resized := copy.deepcopy(model)).resize_token_embeddings(48, mean_resizing=False)
    assert winners.apply(resized).replaced[""] == "linear_cross_entropy" and step(resized)
    assert "linear_cross_entropy" in ran()
    for each in both:
        each.lm_head.bias = nn.Parameter(torch.arange(40.0))
    same(*map(step, both))

    class Gated(nn.Module):
        def __init__(self, layer, keeps=False):
            super().__init__()
            self.gate, self.up, self.down = layer(), layer(), layer()
            self.act, self.keeps, self.log = F.silu, keeps, {"inputs": []}
        def forward(self, x):
            if self.keeps:
                self.log["inputs"].append(x)
            return self.down(self.act(self.gate(x)) * self.up(x))

    x, seen = torch.randn(2, 4, 3, 4), []
    for keeps in True, False:
        mlp = Gated(lambda: nn.Linear(4, 4), keeps)
        with mlp.gate.register_forward_hook(lambda *given: seen.append(given)):
            assert bool(winners.apply(mlp).replaced) != keeps and not seen and not mlp.log["inputs"]
    mlp.act = F.relu
    same(mlp(x), mlp.down(mlp.gate(x).relu() * mlp.up(x)))

    class FeedForward(nn.Module):
        def __init__(self):
            super().__init__()
            self.w1, self.w2, self.w3, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh()
        def forward(self, x):
            return self.last(self.w2(F.silu(self.w1(x)) * self.w3(x)))

    wanted, _, _ = (mlp := FeedForward())(x), winners.apply(mlp), ran()
    same(mlp(x), wanted)
    assert ran() == {"swiglu": 1} and torch.fx.symbolic_trace(mlp)(x).equal(wanted)

    # Channels last stays so, and torch.jit.script gets the modules' own code.
    convolution = lambda: nn.Conv2d(4, 4, 1)
    net = nn.Sequential(convolution(), nn.ReLU(), Gated(convolution)).to(memory_format=torch.channels_last)
    net[2].down = nn.Identity()
    wanted = net(x)
    assert len(winners.apply(net).replaced) == 2 and net[:2](x).stride() == net(x).stride() == wanted.stride()
    same(net(x), wanted)
    net = nn.Sequential(nn.LayerNorm(4), nn.GELU())
    wanted, report = net(x), winners.apply(net)
    same(torch.jit.script(net)(x), wanted)
    with pytest.raises(NotImplementedError, match="batch of gradients"):
        torch.autograd.functional.jacobian(net, x, vectorize=True)
    nn.utils.parametrize.register_parametrization(net[0], "weight", nn.Identity())  # a subclass of ours
    report.undo()
    ran()
    assert net(x).equal(wanted) and not ran()

    # Autocast on a GPU computes a power in float32, and so the rest of this module.
    gelu = transformers.activations.NewGELUActivation()
    aten = torch.library.Library("aten", "IMPL")
    aten.impl("pow.Tensor_Scalar", lambda x, n: x.float() ** torch.tensor(n), "AutocastCPU")
    with torch.autocast("cpu", torch.float16):
        wanted, report = gelu(x.half()), winners.apply(gelu)
        same(gelu(x.half()), wanted, 2e-3)
    assert wanted.dtype == torch.float32 and ran() == {"gelu": 1}
    assert dict(gelu._swap.effects)["cuda"] == "widens" and dict(model.model.norm._swap.effects)["cuda"] == "none"

    winners.use("fastest")
    model = made("Olmo2").bfloat16()  # its angles are float32, and it casts the results back
    wanted, report = step(model), winners.apply(model)
    assert "rotary" in report.replaced.values()
    same(step(model), wanted, 0.05)
    """
    run(library, script)


def test_a_proof_gives_each_run_the_same_inputs_and_random_numbers(library):
    script = """
    class Noisy(nn.Module):
        def __init__(self, draw):
            super().__init__()
            self.linear, self.act, self.draw = nn.Linear(8, 8), nn.GELU(), draw
        def forward(self, x):
            y = self.act(self.linear(x)) * self.draw()
            return {"states": [y, y.masked_fill(x > 0, -torch.inf)]}

    x = nn.Linear(8, 8)(torch.randn(2, 8))
    proof = winners.prove(Noisy(lambda: torch.randn(8)), x)
    assert proof.passed and set(proof.errors) == {"states.0", "states.1", "gradients"}, proof
    assert max(max(pair) for pair in proof.errors.values()) < 1e-5
    winners.use("fastest")
    own = torch.Generator()
    proof = winners.prove(Noisy(lambda: torch.randn(8, generator=own)), x)
    assert not proof.passed and "even without the ops" in str(proof)
    net = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    net.register_forward_hook(lambda own, _, y: (own[0].bias[0].exp(), y, y.mean()))  # the last is nearly zero
    net[1].register_full_backward_hook(lambda *_: reached.append(1))
    reached = []
    winners.use("kernels")
    assert winners.prove(net, x).passed and reached
    winners.use("fastest")
    assert winners.prove(made("Llama"), words, past_key_values=transformers.DynamicCache()).passed

    import dataclasses, torch.nn.utils.prune
    net, kept = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(8, 8), nn.GELU()), (x := x.detach()).clone()
    nn.utils.prune.l1_unstructured(net[1], "weight", 0.2)
    Outputs = dataclasses.make_dataclass("Outputs", ["y"], slots=True)
    net.register_forward_hook(lambda _, __, y: Outputs(y))
    assert winners.prove(net, x).errors["y"][0] == 0 and x.equal(kept)
    assert "gradients" in winners.prove(nn.Embedding(40, 8, sparse=True), words).errors
    net.forward = lambda x, own=net.forward: own(x)
    with pytest.raises(ValueError, match="would go on calling the original"):
        winners.prove(net, x)
    """
    run(library, script)
