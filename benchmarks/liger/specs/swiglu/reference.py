import torch.nn.functional as F


def reference(gate, up):
    return F.silu(gate) * up
