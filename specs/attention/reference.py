"""Self-attention: softmax(q @ k.T / sqrt(D)) @ v for each head. If `causal`, a query sees no later key."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

SCORES_AT_ONCE = 2**26


def reference(q, k, v, causal):
    return scaled_dot_product_attention(q, k, v, is_causal=causal)


def weights_of(q, k, causal):
    """Some queries at a time: in float64 on a GPU torch would hold all S x S scores, 128 GiB for the longest head."""
    B, H, S, D = q.shape
    places, step = torch.arange(S, device=q.device), max(SCORES_AT_ONCE // (B * H * S), 1)
    for start in range(0, S, step):
        rows = slice(start, start + step)
        scores = (q[:, :, rows] * D**-0.5) @ k.mT
        if causal:
            scores.masked_fill_(places > places[rows, None], -torch.inf)
        yield scores.softmax(-1)


def oracle(q, k, v, causal):
    return torch.cat([weights @ v for weights in weights_of(q, k, causal)], 2)


def cudnn(q, k, v, causal):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return reference(q, k, v, causal)


def flash(q, k, v, causal):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return reference(q, k, v, causal)
