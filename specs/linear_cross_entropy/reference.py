"""The cross entropy of the logits x @ weight.T, in float32. A row whose target is -100 has no loss and no weight."""

import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

LOGITS_AT_ONCE = 2**27


def reference(x, weight, target, *, reduction="mean"):
    """The classes come last, whatever leads: torch would read them from the second dimension."""
    loss = F.cross_entropy(F.linear(x, weight).float().flatten(0, -2), target.flatten(), reduction=reduction)
    return loss.view_as(target) if reduction == "none" else loss


def in_pieces(x, weight, target, *, reduction):
    if (rows := max(LOGITS_AT_ONCE // len(weight), 1)) >= len(x):
        return reference(x, weight, target, reduction=reduction)
    wide, pieces = weight.float(), zip(x.split(rows), target.split(rows), strict=True)  # its gradient is their sum

    def loss(some, wide, own):
        return reference(some, wide.to(x.dtype), own, reduction="sum")

    total = sum(checkpoint(loss, some, wide, own, use_reentrant=False) for some, own in pieces)
    return total / (target != -100).sum() if reduction == "mean" else total


def liger(x, weight, target, *, reduction):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(x, weight, target, reduction=reduction)
