"""Generates text with a Llama of transformers on the library's decode ops, and checks the logits at every step.

    kernelmill run --config ops=norm_linear,kv_append,decode_attention,linear_add,norm_swiglu
    kernelmill export build/winners && pip install build/winners
    python decode.py HuggingFaceTB/SmolLM2-135M --prompt "The capital of France is"
    python decode.py --time    # a Llama of 1B parameters with random weights, beside torch.compile

A layer is six ops, and on a GPU the whole step is one CUDA graph.
"""

import argparse
import copy
import importlib
from collections.abc import Callable
from typing import Any

import torch
import transformers
import triton.testing

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B |= {"num_hidden_layers": 16, "vocab_size": 128256}
PAGE = 16


class Decoder:
    """One sequence. Set `token` and `position`, and `step` gives the logits of the next token."""

    def __init__(self, model: Any, ops: Any, most_tokens: int) -> None:
        config = model.config
        if config.model_type != "llama" or config.attention_bias or config.mlp_bias or config.hidden_act != "silu":
            raise SystemExit("This example takes a Llama with SiLU and no biases.")
        self.model, self.ops, self.eps = model, ops, config.rms_norm_eps
        self.heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        like, count = model.lm_head.weight, triton.cdiv(most_tokens, PAGE)
        self.token, self.position = (like.new_zeros(1, dtype=torch.int64) for _ in range(2))
        self.pages = torch.randperm(count, device=like.device, dtype=torch.int32)[None]  # as a server would find them
        self.slots = (self.pages.T * PAGE + torch.arange(PAGE, device=like.device)).flatten()
        tables = model.model.rotary_emb(like, torch.arange(most_tokens, device=like.device)[None])
        self.angles = [table[0, :, : config.head_dim // 2].contiguous() for table in tables]
        attentions = [layer.self_attn for layer in model.model.layers]
        self.qkv = [torch.cat([own.q_proj.weight, own.k_proj.weight, own.v_proj.weight]) for own in attentions]
        shape = count, PAGE, config.num_key_value_heads, config.head_dim
        self.caches = [(like.new_zeros(shape), like.new_zeros(shape)) for _ in attentions]

    def step(self) -> torch.Tensor:
        body, ops, eps = self.model.model, self.ops, self.eps
        x, slot, length = body.embed_tokens(self.token), self.slots[self.position], self.position.int() + 1
        for layer, qkv, cache in zip(body.layers, self.qkv, self.caches, strict=True):
            heads = ops.norm_linear(x, layer.input_layernorm.weight, qkv, eps).view(1, sum(self.heads), -1)
            q = ops.kv_append(*heads.split(self.heads, 1), *self.angles, self.position, *cache, slot)
            attended = ops.decode_attention(q, *cache, self.pages, length)
            x = ops.linear_add(attended.flatten(1), layer.self_attn.o_proj.weight, x)
            mlp, norm = layer.mlp, layer.post_attention_layernorm.weight
            hidden = ops.norm_swiglu(x, norm, mlp.gate_proj.weight, mlp.up_proj.weight, eps)
            x = ops.linear_add(hidden, mlp.down_proj.weight, x)
        logits: torch.Tensor = ops.norm_linear(x, body.norm.weight, self.model.lm_head.weight, eps)
        return logits[0]


def captured(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """On a GPU, a replay of `step` as a CUDA graph."""
    if not step().is_cuda:
        return step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return logits

    return replay


def generate(decoder: Decoder, step: Callable[[], torch.Tensor], tokens: list[int], count: int) -> float:
    """Appends to `tokens`. Returns the worst step's error against float32, as a multiple of torch's worst."""
    models = decoder.model, copy.deepcopy(decoder.model).float()
    caches, errors, torchs = [transformers.DynamicCache() for _ in models], [], []
    for position in range(len(tokens) + count - 1):
        decoder.token.fill_(tokens[position])
        decoder.position.fill_(position)
        ours = step()
        theirs, truth = (
            model(decoder.token[None], past_key_values=cache).logits[0, 0]
            for model, cache in zip(models, caches, strict=True)
        )
        errors.append(float((ours - truth).norm() / truth.norm()))
        torchs.append(float((theirs - truth).norm() / truth.norm()))
        if position == len(tokens) - 1:
            tokens.append(int(ours.argmax()))
    for position, error in enumerate(errors):
        if not error <= 3 * max(torchs):
            raise SystemExit(f"At position {position} the logits are {error:.1%} off, and torch's {max(torchs):.1%}.")
    return max(errors) / max(torchs)


def compare_times(decoder: Decoder, step: Callable[[], torch.Tensor], context: int) -> None:
    """Each is one CUDA graph, at the end of a cache of `context` tokens."""
    model, cache = decoder.model, transformers.StaticCache(decoder.model.config, max_cache_len=context)
    decoder.position.fill_(context - 1)
    model(decoder.token.expand(1, context - 1), past_key_values=cache)

    @torch.compile(fullgraph=True)
    def compiled() -> Any:
        for layer in cache.layers:  # or each step would move it on
            layer.cumulative_length.fill_(context - 1)
        return model(decoder.token[None], position_ids=decoder.position[None], past_key_values=cache).logits

    weights = [*model.model.layers.parameters(), model.lm_head.weight]
    buffer = torch.zeros(sum(weight.nbytes for weight in weights) // 4, device=model.device)
    contenders = {"the kernels": step, "torch.compile": captured(compiled), "one read of the weights": buffer.sum}
    for name, call in contenders.items():
        print(f"{name}: {1e3 * triton.testing.do_bench(call, rep=300, return_mode='median'):.0f} us")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--prompt", default="Once upon a time")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--package", default="winners")
    parser.add_argument("--time", type=int, nargs="?", const=1024, default=0, metavar="CONTEXT")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.time and device == "cpu":
        parser.error("--time needs a GPU")
    if args.model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model, tokens = transformers.AutoModelForCausalLM.from_pretrained(args.model), tokenizer.encode(args.prompt)
    else:
        with torch.device(device):
            model, tokens = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_1B)), [1]
    model = model.to(device, getattr(torch, args.dtype)).eval()

    ops = importlib.import_module(args.package)
    if device == "cuda":
        ops.use("kernels")  # or a call that the export has not timed would go to torch
    else:
        print("There is no GPU, so the ops run their torch references.")
    decoder = Decoder(model, ops, max(len(tokens) + args.tokens, args.time))
    step = captured(decoder.step)
    worst = generate(decoder, step, tokens, args.tokens)
    print(tokenizer.decode(tokens) if args.model else tokens)
    print(f"Against float32, the worst logits were {worst:.2f} times as far off as torch's worst.")
    if args.time:
        compare_times(decoder, step, args.time)


if __name__ == "__main__":
    main()
