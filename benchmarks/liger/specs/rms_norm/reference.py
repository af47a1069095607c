"""Llama's RMS norm, which rounds before it applies the weight."""


def reference(x, weight, eps):
    wide = x.float()
    normed = (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)
    return normed if weight is None else weight * normed
