"""silu(h @ gate.T) * (h @ up.T) with h = rms_norm(x), for the few rows of a decode step."""

import torch.nn.functional as F


def reference(x, norm, gate, up, eps):
    h = F.rms_norm(x, norm.shape, norm, eps)
    return F.silu(F.linear(h, gate)) * F.linear(h, up)
