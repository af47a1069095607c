"""Attention of one new token in each sequence over its first `lengths` tokens, which lie in the `pages` of a cache.

What lies past a length may be anything, even NaN.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention


def gathered(k_cache, v_cache, pages, lengths):
    """Keys and values as [B, G, S, D], and which of them count as [B, 1, 1, S]."""
    seen = torch.arange(pages.shape[1] * k_cache.shape[1], device=pages.device) < lengths[:, None]
    k, v = (torch.where(seen[:, :, None, None], cache[pages].flatten(1, 2), 0) for cache in (k_cache, v_cache))
    return k.transpose(1, 2), v.transpose(1, 2), seen[:, None, None]


def attend(q, k, v, seen):
    """A group's heads go as the queries of one head, since not all of torch's kernels take both groups and a mask."""
    return scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v, seen).flatten(1, 2)


def reference(q, k_cache, v_cache, pages, lengths):
    return attend(q, *gathered(k_cache, v_cache, pages, lengths))


def prepare_dense(q, k_cache, v_cache, pages, lengths):
    k, v, seen = gathered(k_cache, v_cache, pages, lengths)
    return q, k.contiguous(), v.contiguous(), None if seen.all() else seen


def dense(q, k, v, seen):
    """With no pages to look up, and with no mask if every sequence is full."""
    if seen is None:
        return scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]
    return attend(q, k, v, seen)
