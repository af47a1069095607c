"""x / sqrt(mean(x^2) + eps) * weight, along the last axis."""

import torch.nn.functional as F


def reference(x, weight, eps=2**-23):
    """The default is what torch takes in each of the spec's dtypes."""
    return F.rms_norm(x, weight.shape, weight, eps)
