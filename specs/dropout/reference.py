"""Zeroes each element with probability p, and divides the others by 1 - p.

Any generator will do, so `check` tests the law. Each of its bounds fails a right kernel less than once in 10^12.
"""

import math

import torch
import torch.nn.functional as F

SURPRISE = 45  # what is less likely than exp(-45) is no chance; that leaves room for trying millions of lags
MOST_CORRELATED = 2**20


def reference(x, p, seed):
    torch.manual_seed(seed)
    return F.dropout(x, p)


def check(inputs, output, rerun):
    x, p, seed = inputs
    if reason := scaling(x, p, output) or kept_share(x, p, output):
        return reason
    if p in (0, 1) or not x.numel():
        return None
    # A rerun's input is dense, and the mask may depend on the layout, as torch's does.
    again = rerun(x, p, seed)
    if not again.equal(output) and not again.equal(rerun(x, p, seed)):
        return "the same seed gives another result"
    if (lag := dependence(x, p, output, output)) is not None:
        return f"whether an element is kept depends on the one {lag} places away"
    other = seed ^ (1 if x.numel() % 2 else 2**40)  # in turn the next seed, and one with the same low 32 bits
    if (lag := dependence(x, p, again, rerun(x, p, other))) is not None:
        return f"the masks of seeds {seed} and {other} are related, at a shift of {lag} places"
    return None


def check_gradients(inputs, output, upstream, gradients):
    """The same mask as the output's. A zero in x does not tell whether it was kept."""
    x, p, _ = inputs
    found = gradients["x"]
    if reason := scaling(upstream, p, found):
        return f"gradient of x, taking the upstream gradient for x: {reason}"
    if count := int((((found != 0) != (output != 0)) & (x != 0) & (upstream != 0)).sum()):
        return f"gradient of x: {count} values are kept or dropped by another mask than the output's"
    return None


def scaling(x, p, output):
    """Two roundings are allowed, since torch rounds the factor too."""
    limits = torch.finfo(x.dtype)
    wanted = x.float() * (1 / (1 - p) if p < 1 else 0)
    slack = (limits.eps + 4 * torch.finfo(torch.float32).eps) * wanted.abs().clamp_(min=limits.tiny)
    found, reachable = output.float().clamp(-limits.max, limits.max), wanted.clamp(-limits.max, limits.max)
    off = (output != 0) & ~((found - reachable).abs_() <= slack)
    if not off.any():
        return None
    at = tuple(int(index) for index in off.nonzero()[0])
    first = f"first at {list(at)}: {output[at]:.6g} for {wanted[at]:.6g}"
    return f"{int(off.sum())} values are neither 0 nor x / (1 - p), {first}"


def kept_share(x, p, output):
    """By Chernoff's bound. A zero in x does not tell whether it was kept."""
    count, kept = int(x.count_nonzero()), int(output.count_nonzero())
    sides = [(seen, count * chance) for seen, chance in ((kept, 1 - p), (count - kept, p)) if seen]
    if sum(seen * math.log(seen / due) if due else math.inf for seen, due in sides) > SURPRISE:
        return f"keeps {kept} of {count} elements, where 1 - p is {1 - p:g}"
    return None


def dependence(x, p, first, second):
    """The lag at which the two masks are most correlated, if that is beyond Freedman's bound.

    Of a large tensor it takes the beginning, and an even sample with a step of 2^n, which shows a counter that wraps.
    """
    step = 2 ** max(math.ceil(math.log2(x.numel() / MOST_CORRELATED)), 0)
    for stride in sorted({1, step}):
        known, a, b = (tensor.reshape(-1)[::stride][:MOST_CORRELATED] != 0 for tensor in (x, first, second))
        a, b = ((kept.float() - (1 - p)) * known for kept in (a, b))
        size = 2 ** math.ceil(math.log2(2 * len(a)))
        sums = torch.fft.irfft(torch.fft.rfft(a, size) * torch.fft.rfft(b, size).conj(), size).abs_()
        if first is second:
            sums[0] = 0
        variance = p * (1 - p) * float(a.square().sum())
        if sums.max() > math.sqrt(2 * variance * SURPRISE) + 2 * SURPRISE / 3:
            lag = int(sums.argmax())
            return stride * min(lag, size - lag)
    return None
