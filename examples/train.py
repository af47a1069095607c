"""An ordinary training script for a model of transformers, with random weights and data. The whole path is:

    kernelmill capture -- python train.py llama --steps 3    # which ops take the time, and at which shapes
    kernelmill run                                           # judges and times their kernels
    kernelmill export build/winners && pip install build/winners
    python train.py llama                                    # the time of a step in eager torch
    python train.py llama --apply winners                    # and with the kernels

`--apply` adds one line to the script. `--small` gives a model that two CPU cores can train.
"""

import argparse
import importlib
import statistics
import time

import torch
import transformers

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS = {  # the class, its config, and the shape of a batch
    "llama": ("LlamaForCausalLM", LLAMA_1B | {"num_hidden_layers": 16, "vocab_size": 128256}, (4, 2048)),
    "gpt2": ("GPT2LMHeadModel", {}, (8, 1024)),
    "vit": ("ViTForImageClassification", {"num_labels": 1000}, (64, 3, 224, 224)),
}
SMALL = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 1000}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--apply", metavar="PACKAGE")
    args = parser.parse_args()
    name, sizes, shape = MODELS[args.model]
    if args.small:
        sizes, shape = sizes | SMALL, (2, *shape[1:]) if args.model == "vit" else (4, 128)
    shape = args.batch or shape[0], *shape[1:]
    torch.manual_seed(0)
    with torch.device(device := "cuda" if torch.cuda.is_available() else "cpu"):
        kind = getattr(transformers, name)
        model = kind(kind.config_class(**sizes)).to(torch.bfloat16 if device == "cuda" else torch.float32)
        labels = torch.randint(1000, shape[:1] if args.model == "vit" else shape)
        batch = torch.randn(shape, dtype=model.dtype) if args.model == "vit" else labels

    if args.apply:
        print(importlib.import_module(args.apply).apply(model))
    if args.compile:
        model.compile()

    optimiser, seconds = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    for _ in range(args.steps):
        began = time.perf_counter()
        (loss := model(batch, labels=labels).loss).backward()
        optimiser.step()
        optimiser.zero_grad()
        last = loss.item()
        seconds.append(time.perf_counter() - began)
    print(f"The last loss is {last:.4f}. A step takes {1e3 * statistics.median(seconds):.1f} ms.")


if __name__ == "__main__":
    main()
