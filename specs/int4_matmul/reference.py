"""x @ weight.T, where a weight is (nibble - 8) * scale + zero, with a scale and a zero for every 128 along K.

A byte holds two weights, the first in its high nibble. That is the form which torch packs for its own int4 kernel.
"""

import torch
import torch.nn.functional as F

GROUP = 128


def unpacked(packed, scales, zeros):
    levels = torch.stack([packed >> 4, packed & 15], -1).view(*scales.shape, GROUP).to(scales.dtype) - 8
    return torch.addcmul(zeros[..., None], levels, scales[..., None]).flatten(1)


def reference(x, packed, scales, zeros):
    return F.linear(x, unpacked(packed, scales, zeros))


def prepare_int4pack(x, packed, scales, zeros):
    return x, torch._convert_weight_to_int4pack(packed, 8), torch.stack([scales.T, zeros.T], -1).contiguous()


def int4pack(x, tiles, scales_and_zeros):
    return torch._weight_int4pack_mm(x, tiles, GROUP, scales_and_zeros)


def prepare_unquantised(x, packed, scales, zeros):
    return x, unpacked(packed, scales, zeros)


def unquantised(x, weight):
    return F.linear(x, weight)
