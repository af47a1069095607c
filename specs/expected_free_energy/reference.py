"""G[b, k] = sum over s of q log((q + eps) / (pi[k] + eps)) - q o pi[k], for beliefs q and each policy pi[k]."""

import torch

EPS = 1e-8


def reference(observations, beliefs, policies):
    q, o = beliefs[..., None, :], observations[..., None, :]
    return (q * torch.log((q + EPS) / (policies + EPS)) - q * o * policies).sum(-1)


def by_products(observations, beliefs, policies):
    """What a torch user would turn to for speed: it makes no [B, P, S] tensor."""
    own = (beliefs * torch.log(beliefs + EPS)).sum(-1, keepdim=True)
    return own - beliefs @ torch.log(policies + EPS).T - (beliefs * observations) @ policies.T
