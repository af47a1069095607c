"""log(sum(exp(logits))) - logits[target] for each row. A row whose target is ignore_index has no loss and no weight."""

import torch
import torch.nn.functional as F


def reference(logits, target, *, ignore_index=-100, reduction="mean", **others):
    return F.cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction, **others)


def make_inputs(axes, dtype, generator, device):
    """Ignores a quarter of the rows; at the workloads' -100 at most four, so that skipping them saves no time."""
    rows = axes["M"]
    target = torch.randint(axes["N"], [rows], generator=generator, device=device)
    ignored = min(rows // 4, 4) if axes["ignore_index"] == -100 else (rows + 2) // 4
    target[torch.randperm(rows, generator=generator, device=device)[:ignored]] = axes["ignore_index"]
    return {"target": target}
