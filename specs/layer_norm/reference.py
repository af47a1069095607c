"""(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis."""

import torch.nn.functional as F


def reference(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, weight.shape, weight, bias, eps)
