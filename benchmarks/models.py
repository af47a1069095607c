"""A model's training step, prefill and one token on a GPU: eager, after `apply`, compiled, and with Liger.

    python benchmarks/models.py PACKAGE [--model llama] [--ways eager apply ...] [--layers N] [--profile]

The models have published sizes and random weights in bfloat16. A training step is a forward and a backward pass.
`compile` compiles each layer and the loss. `--profile` lists the GPU's kernels in the steps of `apply` and `compile`.
"""

import argparse
import functools
import gc
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

WAYS = ("eager", "apply", "compile", "apply+compile", "liger")  # Liger patches transformers for good, so it is last
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS: dict[str, tuple[str, dict[str, Any], tuple[int, ...]]] = {  # the class, its config and the input's shape
    "llama": (
        "LlamaForCausalLM",
        LLAMA_1B | {"num_hidden_layers": 16, "vocab_size": 128256, "tie_word_embeddings": True},
        (4, 2048),
    ),
    "gpt2": ("GPT2LMHeadModel", {}, (8, 1024)),
    "vit": ("ViTForImageClassification", {"num_labels": 1000}, (64, 3, 224, 224)),
}


def build(name: str, way: str, package: Any, layers: int | None) -> Any:
    torch.manual_seed(0)
    kind = getattr(transformers, MODELS[name][0])
    config = kind.config_class(**MODELS[name][1] | ({"num_hidden_layers": layers} if layers else {}))
    with torch.device("cuda"):
        model = kind(config).bfloat16()
    if "apply" in way:
        package.apply(model)
    if "compile" in way:
        for layer in next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList)):
            layer.compile()
        if "apply" not in way:
            model.loss_function = torch.compile(model.loss_function)
    if way == "liger":
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
    return model


def steps(name: str, model: Any, way: str) -> Iterator[tuple[str, Callable[[], Any]]]:
    shape, is_text = MODELS[name][2], name != "vit"
    labels = torch.randint(1000, shape if is_text else shape[:1], device="cuda")
    given = labels if is_text else torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    uncached, last = ({"use_cache": False}, {"logits_to_keep": 1}) if is_text else ({}, {})

    def train() -> Any:
        (loss := model(given, labels=labels, **uncached).loss).backward()
        model.zero_grad()
        return loss

    yield "train", train
    model.eval()
    with torch.no_grad():
        yield "prefill", functools.partial(model, given, **uncached, **last)
        if is_text and "compile" not in way:
            cache = model(given[:1, :512], **last).past_key_values

            def one_token() -> None:
                """At one length, since cuDNN plans anew for each."""
                model(given[:1, :1], past_key_values=cache)
                cache.crop(-1)

            yield "one token", one_token


def time_ms(step: Callable[[], Any]) -> float:
    def each_of(count: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - began) / count

    each_of(3)
    torch.cuda.reset_peak_memory_stats()
    return statistics.median(each_of(3) for _ in range(5))


def show_profile(step: Callable[[], Any]) -> None:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    for event in sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)[:30]:
        print(f"    {event.device_time_total / 1e3:7.2f} ms {event.count:4} x {event.key[:150]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package")
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument("--ways", choices=WAYS, nargs="+", default=WAYS)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    package = importlib.import_module(args.package)
    print(torch.cuda.get_device_name())
    for way in (way for way in WAYS if way in args.ways and (way != "liger" or args.model == "llama")):
        for what, step in steps(args.model, build(args.model, way, package, args.layers), way):
            found, peak = time_ms(step), torch.cuda.max_memory_allocated() / 2**30
            print(
                f"{way}, {what}: {found:.2f} ms, {peak:.1f} GiB" + (f", loss {step():.4f}" if what == "train" else "")
            )
            if args.profile and way in ("apply", "compile") and what != "one token":
                show_profile(step)
        del step
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
