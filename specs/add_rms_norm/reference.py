"""The step between two blocks of a transformer: adds to the residual stream, and returns its RMS norm and the sum."""

import torch.nn.functional as F


def reference(x, residual, weight, eps=2**-23):
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total
