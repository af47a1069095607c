"""Runs one Llama-style block on exported ops, checks it against torch, and times both beside torch.compile.

    kernelmill export build/winners --config ops=rms_norm,matmul,rope,attention,swiglu,vector_add
    pip install build/winners
    python examples/llama_block.py winners

The default sizes are those of Llama 3 8B, on one sequence of 4096 tokens in bfloat16.
"""

import argparse
import importlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.benchmark import Timer

EPS = 1e-6
ERROR_ALLOWED = 2  # times that of torch in the same dtype


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos[:, None] - b * sin[:, None], b * cos[:, None] + a * sin[:, None]], -1)


TORCH = SimpleNamespace(
    rms_norm=lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
    matmul=torch.matmul,
    rope=lambda q, k, cos, sin: (turn(q, cos, sin), turn(k, cos, sin)),
    attention=lambda q, k, v, causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True),
    swiglu=lambda gate, up: F.silu(gate) * up,
    vector_add=torch.add,
)


def block(ops: Any, x: Tensor, w: dict[str, Tensor]) -> Tensor:
    """x is [batch, tokens, width]. Each matrix in `w` is [inputs, outputs]."""
    batch, tokens, width = x.shape
    rows, head = x.view(-1, width), 2 * w["cos"].shape[1]

    def added(update: Tensor) -> Any:
        return ops.vector_add(rows.view(-1), update.view(-1)).view_as(rows)

    normed = ops.rms_norm(rows, w["attention_norm"], EPS)
    q, k, v = (ops.matmul(normed, w[name]).view(batch, tokens, -1, head) for name in "qkv")
    q, k = ops.rope(q, k, w["cos"], w["sin"])
    mixed = ops.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), True)
    rows = added(ops.matmul(mixed.transpose(1, 2).reshape(-1, width), w["out"]))
    normed = ops.rms_norm(rows, w["mlp_norm"], EPS)
    hidden = ops.swiglu(ops.matmul(normed, w["gate"]), ops.matmul(normed, w["up"]))
    out: Tensor = added(ops.matmul(hidden, w["down"]))
    return out.view_as(x)


def random_weights(args: argparse.Namespace) -> dict[str, Tensor]:
    width, shared = args.heads * args.head, args.kv_heads * args.head
    shapes = {"q": (width, width), "k": (width, shared), "v": (width, shared), "out": (width, width)}
    shapes |= {"gate": (width, args.hidden), "up": (width, args.hidden), "down": (args.hidden, width)}
    w = {name: torch.randn(shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    w |= {name: 1 + 0.1 * torch.randn(width) for name in ("attention_norm", "mlp_norm")}
    angles = torch.outer(torch.arange(args.tokens), 500_000 ** (-torch.arange(0, args.head, 2) / args.head))
    return w | {"cos": angles.cos(), "sin": angles.sin()}


def telling(package: Any, told: dict[str, None]) -> SimpleNamespace:
    """The package's ops, each of which notes what it runs."""

    def noted(name: str) -> Callable[..., Any]:
        def call(*inputs: Any) -> Any:
            op, shapes = getattr(package, name), [list(x.shape) for x in inputs[:2]]
            told[f"{name} {shapes[0]} {shapes[1]}: {package.explain(op, *inputs)}"] = None
            return op(*inputs)

        return call

    return SimpleNamespace(**{name: noted(name) for name in vars(TORCH)})


def milliseconds(call: Callable[[], Tensor]) -> float:
    """Of calls back to back, by the host's clock and with the device waited for: launches count."""
    call()
    return (
        Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
        .blocked_autorange(min_run_time=1)
        .median
        * 1e3
    )


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", help="the name that it is imported by")
    sizes = {"batch": 1, "tokens": 4096, "heads": 32, "kv-heads": 8, "head": 128, "hidden": 14336}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=size, help=f"default: {size}")
    parser.add_argument("--check-only", action="store_true", help="time nothing")
    args = parser.parse_args()
    package = importlib.import_module(args.package)
    if missing := [name for name in vars(TORCH) if not hasattr(package, name)]:
        parser.error(f"{args.package} lacks {', '.join(missing)}")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(args.batch, args.tokens, args.heads * args.head).to(device, torch.bfloat16)
    w = {name: weight.to(x) for name, weight in random_weights(args).items()}

    told: dict[str, None] = {}
    truth = block(TORCH, x.float(), {name: weight.float() for name, weight in w.items()})
    ours, torchs = (float((block(ops, x, w) - truth).norm() / truth.norm()) for ops in (telling(package, told), TORCH))
    print(*told, f"Relative error against float32: {ours:.2e}; torch's own is {torchs:.2e}.", sep="\n")
    if not ours <= ERROR_ALLOWED * torchs:
        print("That is too far off.", file=sys.stderr)
        return 1
    if not args.check_only:
        compiled = torch.compile(block, fullgraph=True)
        ways = {
            "eager torch": lambda: block(TORCH, x, w),
            "torch.compile": lambda: compiled(TORCH, x, w),
            "exported ops": lambda: block(package, x, w),
            "exported ops under torch.compile": lambda: compiled(package, x, w),
        }
        print(f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}:")
        for name, call in ways.items():
            print(f"{milliseconds(call):9.3f} ms  {name}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
