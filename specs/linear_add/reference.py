"""residual + x @ weight.T for the few rows of a decode step: the output of attention, and of the feed-forward layer."""

import torch


def reference(x, weight, residual):
    return torch.addmm(residual, x, weight.T)
