"""Each row in float8_e4m3fn, with the float32 scale that takes its largest value to 448."""

import torch

LARGEST = 448.0


def reference(x):
    x = x.float()
    scale = x.abs().amax(-1).clamp(min=1e-12) / LARGEST
    return (x / scale[..., None]).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn), scale
