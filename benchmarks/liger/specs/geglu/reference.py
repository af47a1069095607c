import torch.nn.functional as F


def reference(gate, up):
    return F.gelu(gate, approximate="tanh") * up
