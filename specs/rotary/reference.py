"""Rotary position embedding as transformers has it: the tables are as wide as a head, and may differ by sequence.

Unlike in `rope`, channels i and i + D/2 each have their own entry.
"""

import torch


def reference(q, k, cos, sin):
    def turn(x):
        a, b = x.chunk(2, -1)
        return x * cos[:, :, None] + torch.cat([-b, a], -1) * sin[:, :, None]

    return turn(q), turn(k)
