def reference(x, residual, weight, eps):
    total = x + residual
    wide = total.float()
    return weight * (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype), total
