"""rms_norm(x) @ weight.T for the few rows of a decode step: the queries, keys and values, and the logits."""

import torch.nn.functional as F


def reference(x, norm, weight, eps):
    return F.linear(F.rms_norm(x, norm.shape, norm, eps), weight)
