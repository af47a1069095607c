import torch


def reference(x, dim):
    ordered = x.float().sort(dim, descending=True).values
    ranks = torch.arange(1, x.shape[dim] + 1, device=x.device)
    threshold = ((ordered.cumsum(dim) - 1) / ranks).amax(dim, keepdim=True)
    return (x.float() - threshold).relu().to(x.dtype)
