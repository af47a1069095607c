"""Turns new queries and keys as `rope` does, writes the keys and values into a paged cache, and returns the queries."""

import torch


def reference(q, k, v, cos, sin, positions, k_cache, v_cache, slots):
    cos, sin = cos[positions, None], sin[positions, None]

    def turn(x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    k_cache.flatten(0, 1)[slots] = turn(k)
    v_cache.flatten(0, 1)[slots] = v
    return turn(q)
