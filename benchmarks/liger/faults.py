"""Shows, without kernelmill, where Liger-Kernel differs from torch. It needs a GPU."""

import torch
from liger_kernel.transformers import functional as liger

x = torch.tensor([[1.0, torch.nan, -2.0, 0.5]], device="cuda")
print("relu_squared of a NaN:", liger.liger_relu_squared(x).tolist(), "torch:", x.relu().square().tolist())
print("sparsemax of a row with a NaN, which has no sparsemax:", liger.liger_sparsemax(x, -1).tolist())

logits, ignored = torch.randn(4, 10, device="cuda"), torch.full([4], -100, device="cuda")
torchs = torch.nn.functional.cross_entropy(logits, ignored)
print("mean cross entropy of no target:", liger.liger_cross_entropy(logits, ignored).item(), "torch:", torchs.item())
