"""softmax(q @ k.T / sqrt(D)) @ v for each head. If `causal`, query i sees the keys up to i, as in torch."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

SCORES_AT_ONCE = 2**26


def reference(q, k, v, causal=False):
    return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def attend(q, k, v, first, causal):
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    if causal:
        queries, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        scores = scores.masked_fill(keys > first + queries[:, None], -torch.inf)
    return scores.softmax(-1) @ v


def oracle(q, k, v, causal):
    """Some queries at a time: in float64 on a GPU torch would hold all T x S scores, 128 GiB for the longest head."""
    (B, H, T, _), S = q.shape, k.shape[2]
    k, v = (x.repeat_interleave(H // x.shape[1], 1) for x in (k, v))
    if (step := max(SCORES_AT_ONCE // (B * H * S), 1)) >= T:
        return attend(q, k, v, 0, causal)
    pieces = [(q[:, :, first : first + step], k, v, first, causal) for first in range(0, T, step)]
    return torch.cat([checkpoint(attend, *piece, use_reentrant=False) for piece in pieces], 2)


def cudnn(q, k, v, causal):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return reference(q, k, v, causal)


def flash(q, k, v, causal):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return reference(q, k, v, causal)
