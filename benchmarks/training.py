"""Trains a small language model three times: in eager torch, under torch.compile, and on exported ops.

    kernelmill export build/winners --config ops=rms_norm,rope,attention,swiglu,linear_cross_entropy
    pip install build/winners
    python benchmarks/training.py winners

All three start from the same weights and see the same batches. It fails if the exported ops' loss strays further from
eager torch's than twice as far as that of torch.compile.
"""

import argparse
import importlib
import sys
from collections import Counter
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

HEAD, HEADS, KV_HEADS, WORDS, LAYERS = 64, 4, 2, 4096, 2
WIDTH, EPS = HEAD * HEADS, 1e-6


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos[:, None] - b * sin[:, None], b * cos[:, None] + a * sin[:, None]], -1)


TORCH = SimpleNamespace(
    rms_norm=lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
    rope=lambda q, k, cos, sin: (turn(q, cos, sin), turn(k, cos, sin)),
    attention=lambda q, k, v, causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True),
    swiglu=lambda gate, up: F.silu(gate) * up,
    linear_cross_entropy=lambda x, weight, target, reduction: F.cross_entropy(F.linear(x, weight).float(), target),
)


def new_weights(device: str) -> dict[str, Tensor]:
    torch.manual_seed(0)
    shapes = {"q": WIDTH, "k": KV_HEADS * HEAD, "v": KV_HEADS * HEAD, "out": WIDTH, "gate": 3 * WIDTH, "up": 3 * WIDTH}
    weights = {
        "embedding": torch.randn(WORDS, WIDTH),
        "head": torch.randn(WORDS, WIDTH) / WIDTH,
        "norm": torch.ones(WIDTH),
    }
    for layer in range(LAYERS):
        weights |= {f"{layer}.{name}": torch.randn(WIDTH, width) * WIDTH**-0.5 for name, width in shapes.items()}
        weights[f"{layer}.down"] = torch.randn(3 * WIDTH, WIDTH) / WIDTH
        weights |= {f"{layer}.{name}": torch.ones(WIDTH) for name in ("attention_norm", "mlp_norm")}
    return {name: weight.to(device).requires_grad_() for name, weight in weights.items()}


def loss_of(ops: Any, weights: dict[str, Tensor], words: Tensor) -> Any:
    """The weights stay in float32, and the model runs on copies in bfloat16."""
    w, (batch, tokens) = {name: weight.bfloat16() for name, weight in weights.items()}, words[:, 1:].shape
    speeds = 10000 ** -torch.linspace(0, 1, HEAD // 2, device=words.device)
    angles = torch.arange(tokens, device=words.device)[:, None] * speeds
    rows = F.embedding(words[:, :-1].flatten(), w["embedding"])
    for layer in range(LAYERS):
        normed = ops.rms_norm(rows, w[f"{layer}.attention_norm"], EPS)
        q, k, v = ((normed @ w[f"{layer}.{name}"]).view(batch, tokens, -1, HEAD) for name in "qkv")
        q, k = ops.rope(q, k, angles.cos().bfloat16(), angles.sin().bfloat16())
        mixed = ops.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), True)
        rows = rows + mixed.transpose(1, 2).reshape(-1, WIDTH) @ w[f"{layer}.out"]
        normed = ops.rms_norm(rows, w[f"{layer}.mlp_norm"], EPS)
        rows = rows + ops.swiglu(normed @ w[f"{layer}.gate"], normed @ w[f"{layer}.up"]) @ w[f"{layer}.down"]
    return ops.linear_cross_entropy(
        ops.rms_norm(rows, w["norm"], EPS), w["head"], words[:, 1:].flatten(), reduction="mean"
    )


def train(loss: Any, ops: Any, batches: Tensor) -> Tensor:
    weights, losses = new_weights(batches.device.type), []
    optimiser = torch.optim.AdamW(weights.values(), lr=1e-3)
    for words in batches:
        optimiser.zero_grad()
        (found := loss(ops, weights, words)).backward()
        optimiser.step()
        losses.append(found.detach())
    return torch.stack(losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()
    device, package = "cuda" if torch.cuda.is_available() else "cpu", importlib.import_module(args.package)
    package.use("kernels" if device == "cuda" else "torch")
    # Each word is a few places after the one before, so there is something to learn.
    strides = torch.randint(1, 5, (args.steps, 4, args.tokens + 1), generator=torch.Generator().manual_seed(1))
    batches = ((strides.cumsum(-1) + 97 * strides[..., :8].prod(-1, keepdim=True)) % WORDS).to(device)

    eager = train(loss_of, TORCH, batches)
    compiled = train(torch.compile(loss_of, backend="inductor" if device == "cuda" else "aot_eager"), TORCH, batches)
    with profile(activities=[ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU]) as profiler:
        exported = train(loss_of, package, batches)
    launches = Counter(event.name() for event in profiler.profiler.kineto_results.events())

    print(f"Eager torch's loss falls from {eager[0]:.3f} to {eager[-1]:.3f}. The mean distance from it:")
    distances = [float((losses - eager).abs().mean()) for losses in (compiled, exported)]
    print(f"  torch.compile {distances[0]:.2e}, exported ops {distances[1]:.2e}")
    for name, module in sorted(sys.modules.items()):
        members = vars(module) if name.startswith(f"{args.package}._ops.") else {}
        if own := [kernel for kernel, value in members.items() if kernel in launches and hasattr(value, "warmup")]:
            print(f"{name.partition('._ops.')[2]}: {', '.join(f'{kernel} x {launches[kernel]}' for kernel in own)}")
    return int(not distances[1] <= 2 * distances[0])


if __name__ == "__main__":
    sys.exit(main())
