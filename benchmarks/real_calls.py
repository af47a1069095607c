"""An exported library on a GPU, at calls and shapes that no spec has.

    python benchmarks/real_calls.py PACKAGE [calls] [host] [shapes] [--count 120] [--seed 0]

`calls` says what serves the calls of Llama, GPT-2 and BERT. `host` times the host's share of small ops: for a
kernel, for a fallback, and for a kernel with its backward pass. `shapes` draws sizes from published models and from the
seed, and times each in wall time, back to back, beside eager torch and torch.compile. Ops that the package lacks are
left out.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate

# Hidden size, intermediate size, heads, heads of keys, head size and vocabulary, from each model's config.json.
MODELS = {
    "GPT-2": (768, 3072, 12, 12, 64, 50257),
    "GPT-2 XL": (1600, 6400, 25, 25, 64, 50257),
    "BERT large": (1024, 4096, 16, 16, 64, 30522),
    "Llama 3.2 1B": (2048, 8192, 32, 8, 64, 128256),
    "Llama 2 13B": (5120, 13824, 40, 40, 128, 32000),
    "Llama 3 70B": (8192, 28672, 64, 8, 128, 128256),
    "Qwen2.5 0.5B": (896, 4864, 14, 2, 64, 151936),
    "Qwen2.5 7B": (3584, 18944, 28, 4, 128, 152064),
    "Phi-3 mini": (3072, 8192, 32, 32, 96, 32064),
    "Gemma 3 4B": (2560, 10240, 8, 4, 256, 262208),
}
TORCH: dict[str, Callable[..., Any]] = {
    "rms_norm": lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
    "layer_norm": lambda x, weight, bias, eps: F.layer_norm(x, weight.shape, weight, bias, eps),
    "softmax": torch.softmax,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "gelu": F.gelu,
    "cross_entropy": F.cross_entropy,
    "matmul": torch.matmul,
    "attention": lambda q, k, v, causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True),
}
ON_TENSOR_CORES = ("matmul", "attention")


class Shape(NamedTuple):
    op: str
    model: str
    batch: int
    tokens: int
    dtype: torch.dtype = torch.bfloat16

    def arguments(self) -> list[Any]:
        hidden, inner, heads, groups, head, words = MODELS[self.model]
        rows, normal = (self.batch, self.tokens), functools.partial(torch.randn, device="cuda", dtype=self.dtype)
        count = min(self.batch * self.tokens, 2**28 // words)
        makers: dict[str, Callable[[], list[Any]]] = {
            "rms_norm": lambda: [normal(*rows, hidden), torch.nn.Parameter(normal(hidden)), 1e-5],
            "layer_norm": lambda: [normal(*rows, hidden), *map(torch.nn.Parameter, normal(2, hidden)), 1e-12],
            "softmax": lambda: [
                normal(count, words) if self.batch % 2 else normal(heads, self.tokens, self.tokens),
                -1,
            ],
            "swiglu": lambda: [normal(*rows, inner), normal(*rows, inner)],
            "gelu": lambda: [normal(*rows, inner)],
            "cross_entropy": lambda: [normal(count, words), torch.randint(words, [count], device="cuda")],
            "matmul": lambda: [normal(*rows, hidden), normal(inner, hidden).t()],
            "attention": lambda: [
                normal(self.batch, heads, self.tokens, head),
                *normal(2, self.batch, groups, self.tokens if self.tokens > 1 else 2000, head),
                self.tokens > 1,
            ],
        }
        return makers[self.op]()


def times_us(functions: list[Callable[[], Any]], *, waits: bool = True) -> list[float]:
    """The median of rounds that are taken in turns. Unless it `waits`, the GPU's time does not count."""

    def each_of(function: Callable[[], Any], count: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            function()
        if waits:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / count * 1e6

    count = max(min(int(3000 / max(min(each_of(function, 3) for _ in range(2)) for function in functions)), 200), 4)
    rounds = [[each_of(function, count) for function in functions] for _ in range(7)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def calls(package: Any, ops: list[str]) -> Iterator[list[Any]]:
    kinds = [("Llama 3.2 1B", op) for op in ("rms_norm", "swiglu", "attention", "matmul", "cross_entropy")]
    kinds += [("GPT-2", op) for op in ("layer_norm", "gelu", "softmax", "cross_entropy")] + [
        ("BERT large", "layer_norm")
    ]
    shapes = [Shape(op, model, 3, 1024) for model, op in kinds] + [Shape("attention", "Llama 3.2 1B", 3, 1)]
    shapes += [Shape(op, "BERT large", 3, 1024, torch.float32) for op in ("layer_norm", "matmul")]
    for shape in (shape for shape in shapes if shape.op in ops):
        op, arguments, told = getattr(package, shape.op), shape.arguments(), []
        with torch.autocast("cuda", torch.bfloat16, enabled=shape.dtype == torch.float32):
            for mode in "kernels", "fastest":
                package.use(mode)
                told.append(package.explain(op, *arguments)[:60])
                found = times_us([functools.partial(each, *arguments) for each in (op, TORCH[shape.op])])
                told.append(f"{found[1] / found[0]:.2f}x")
        yield [shape.model, shape.op + ", autocast" * (shape.dtype == torch.float32), shape.tokens, *told]


def both_passes(function: Callable[..., Any], arguments: list[Any]) -> Callable[[], Any]:
    trained = [each.requires_grad_() for each in arguments if torch.is_tensor(each) and each.is_floating_point()]
    upstream = torch.ones_like(function(*arguments))
    return lambda: torch.autograd.grad(function(*arguments), trained, upstream)


def host(package: Any, ops: list[str]) -> Iterator[list[Any]]:
    for name in (op for op in ops if op not in ON_TENSOR_CORES):
        arguments, row = Shape(name, "GPT-2", 2, 4).arguments(), list[Any]([name])
        functions = getattr(package, name), TORCH[name]
        for mode in "kernels", "torch":
            package.use(mode)
            row += times_us([functools.partial(each, *arguments) for each in functions], waits=False)
        package.use("kernels")
        with torch.enable_grad():
            row += times_us([both_passes(each, arguments) for each in functions], waits=False)
        yield row
    package.use("fastest")


def compiled(shape: Shape, arguments: list[Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    function = torch.compile(lambda *given: TORCH[shape.op](*given), dynamic=False)
    function(*arguments)
    return function


def fill_cache(shape: Shape) -> None:
    with torch.no_grad():
        compiled(shape, shape.arguments())
    torch.cuda.empty_cache()


def shapes(package: Any, ops: list[str], count: int, seed: int) -> Iterator[list[Any]]:
    rng = random.Random(seed)
    lengths = [1, 1, 128, 197, 512, 577, 1024, 2048, *(rng.randint(16, 3000) for _ in range(8))]
    drawn = [
        Shape(ops[at % len(ops)], rng.choice(list(MODELS)), rng.choice([1, 2, 3, 4, 8]), rng.choice(lengths))
        for at in range(count)
    ]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)) // 2 + 1, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(fill_cache, [shape for shape in drawn if shape.op not in ON_TENSOR_CORES]))
    for shape in drawn:
        op, arguments = getattr(package, shape.op), shape.arguments()
        peers = [TORCH[shape.op], *([] if shape.op in ON_TENSOR_CORES else [compiled(shape, arguments)])]
        found = times_us([functools.partial(each, *arguments) for each in (op, *peers)])
        yield [shape.op, list(arguments[0].shape), package.explain(op, *arguments).split()[0].rstrip(":"), *found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package")
    parser.add_argument("parts", nargs="*", default=["calls", "host", "shapes"])
    parser.add_argument("--count", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    package = importlib.import_module(args.package)
    ops = [op for op in TORCH if hasattr(package, op)]
    torch.set_grad_enabled(False)
    print(torch.cuda.get_device_name())
    if "calls" in args.parts:
        print(tabulate(calls(package, ops), ["model", "op", "tokens", "can run", "over eager", "runs", "over eager"]))
    if "host" in args.parts:
        titles = ["host, us", "kernel", "eager", "fallback", "eager", "both passes", "eager"]
        print(tabulate(host(package, ops), titles, floatfmt=".1f"))
    if "shapes" in args.parts:
        rows = list(shapes(package, ops, args.count, args.seed))
        print(tabulate(rows, ["op", "first input", "runs", "us", "eager", "compile"], floatfmt=".1f"))
        losses = [row for row in rows if row[3] > max(1.05 * row[4], row[4] + 3)]
        gains = [min(row[4:]) / row[3] for row in rows if row[0] not in ON_TENSOR_CORES]
        print(f"{len(losses)} of {len(rows)} are slower than eager by more than 5% and 3 us: {losses}")
        print(
            f"{len(gains)} are bound by memory: {statistics.geometric_mean(gains):.2f}x the faster of eager and compile"
        )


if __name__ == "__main__":
    main()
