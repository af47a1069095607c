"""Uses of torch that a recorder could disturb. Each prints what it got, and has a number of rows of its own."""

import multiprocessing
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return x + self.linear(self.norm(x))


class Noisy(nn.Module):
    def forward(self, x):
        return x * random.random() * np.random.rand() * torch.rand(16)


class WrittenOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


class GatedWithDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(16, 16, bias=False) for _ in range(3))
        self.dropout = nn.Dropout(0.25)

    def forward(self, x):
        return self.dropout(self.down(F.silu(self.gate(x)) * self.up(x)))


def transformed(x):
    model = nn.Sequential(WrittenOut(), Block())
    loss = torch.func.grad(lambda weights, x: torch.func.functional_call(model, weights, x).square().sum())
    return torch.vmap(loss, (None, 0))(dict(model.named_parameters()), x[None])["0.weight"]


def compiled(x):
    whole, in_place = torch.compile(Block(), backend="eager", fullgraph=True), Block()
    in_place.compile(backend="eager", fullgraph=True)
    function = torch.compile(lambda x: whole(in_place(x)), backend="eager", fullgraph=True)
    print(list(whole.state_dict()))
    with torch.compiler.set_stance("default"):
        return function(x) + flex_attention(*[x[None, None]] * 3)


def hooked(x):
    model, seen = Block(), []
    model.linear.register_forward_hook(lambda _, inputs, output: seen.append(output))
    with nn.modules.module.register_module_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        model(x)
    return torch.cat(seen)


def drawing(x):
    return Noisy()(x)


def lazy(x):
    model = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), Block())
    return model(model(x)).square()


def scripted(x):
    return torch.jit.script(Block())(x)


def traced(x):
    return torch.jit.trace(Block(), x)(x)


def with_other_numbers(x):
    return F.dropout(x, np.float32(0.25)) + nn.Dropout(torch.tensor(0.25))(x)


def forked(x):
    (model := Block())(x)
    child = multiprocessing.get_context("fork").Process(target=lambda: model(model(x)))
    child.start()
    child.join()
    return torch.tensor(child.exitcode)


def gated(x):
    return GatedWithDropout()(x)


def threaded(x):
    """The recorder traces each new class of module, while the other threads go on."""
    models = [type(f"Block{at}", (Block,), {})() for at in range(12)]
    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(lambda model: model(model(x)), models))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(0)
    uses = transformed, compiled, hooked, drawing, lazy, scripted, traced, with_other_numbers, forked, gated
    for rows, use in enumerate((*uses, threaded), start=2):
        print(use.__name__, f"{use(torch.randn(rows, 16)).sum().item():.3f}", flush=True)
