"""The decode example on the exported library, with the kernels under the interpreter."""

from export.made_up import run_without_kernelmill
from support import CHECKOUT


def test_the_example_follows_torchs_logits_over_a_pages_end_and_notices_a_wrong_op(library):
    script = f"""
    import pytest, runpy, torch, transformers, winners
    winners.use("kernels")
    example = runpy.run_path({str(CHECKOUT / "examples/decode.py")!r})
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=2, num_key_value_heads=1, head_dim=64)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=200)).half()
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)
    decoder, tokens = example["Decoder"](model, winners, 32), [5, 7]
    assert example["generate"](decoder, decoder.step, tokens, 17) < 2 and len(tokens) == 19
    ran = {{op: counts["kernel"] for op, counts in winners.stats().items() if counts["kernel"]}}
    assert ran == dict(norm_linear=36, kv_append=18, decode_attention=18, linear_add=36, norm_swiglu=18), ran
    decoder.angles[1].neg_()
    with pytest.raises(SystemExit, match="At position 1 the logits"):
        example["generate"](decoder, decoder.step, [5, 7], 3)
    """
    run_without_kernelmill(library, script, TRITON_INTERPRET="1")
