"""The first half of a gated feed-forward layer: silu(x @ gate.T) * (x @ up.T)."""

import torch.nn.functional as F


def reference(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)
