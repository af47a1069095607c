"""The model of rounding: the errors that a right kernel may make, put into one float64 run of the reference."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from kernelmill.verify.oracle.operators import Call, tensors_in
from kernelmill.verify.oracle.sums import LANES, as_chain, chain, finite_sizes, growth, is_large_and_finite, on_floats

_TF32_BITS = ~(2**42 - 1)  # of a float64; tensor cores cut the others off
_FP8_CORES = 2.0**-10.5  # what Hopper's 13-bit running sum loses, as a share of the root of its terms' squares
_SAMPLE = 4096
_NEARLY_ALL = 1 - 2.0**-7  # 16 roundings of a float16
_SOFTMAXES = ("_softmax", "_safe_softmax")
_EXPONENTIALS, _FAR = ("cosh", "exp", "exp2", "expm1", "sinh"), 1e100  # its square is finite too
_LEAST_COMPLEMENT = 2.0**-17  # of a beta of 0.99999
_NORMS = ("native_layer_norm", "native_group_norm")
_MEANS = {"mean": 0} | dict.fromkeys([*_NORMS, "std_mean", "var_mean"], 1)  # the mean's place among the results
_SCORE_ERROR, _LARGEST_EXPONENT = 2.0**-20, 80  # 16 roundings of a score of 10^7 multiply its weight by 14,000


@dataclass(frozen=True)
class Hardware:
    """What a kernel may do to a matmul in one case."""

    operands: torch.dtype | None = None  # computed operands are rounded to it
    tf32: bool = False
    tf32_anywhere: bool = False  # the reference spells its matmuls out, so any operand may be a matmul's
    fp8_cores: bool = False

    @property
    def uses_tensor_cores(self) -> bool:
        return bool(self.operands or self.tf32)


@dataclass
class Disturbance:
    """By default, none.

    Each step of arithmetic is off at random by `noise` times its size, as it is by 2^-24 in float32. Where a value is
    held in 16 bits, or the hardware needs it so, it is really rounded, and that error is multiplied by `gain`.
    A `dither` scales the value while it is rounded: the errors are then others, yet equal values still share theirs.
    With `apart` a matmul's operands do not, as when a kernel has scaled each of their rows in its own way.
    With `on_edge` a tensor's typical value becomes a tie, so that values near it are rounded by their side of it.
    A matmul's operand that nearly overflows then does, as it may after a kernel's earlier roundings.
    With `blurs`, a value among float16's subnormals is off at random, by as much as its rounding could be. Otherwise
    the least of them become 0 in every run, which hides the errors of a kernel that rounds them up, or only later.
    With `flushes`, a step's result that is too small for a normal float32 becomes 0, as from a GPU's exponential.
    With `saturates`, an exponential stays finite even where it overflows float64.
    With `complements`, a constant that Python has computed as `1 - beta` comes from a float32 beta.
    With `reciprocals`, a division by a constant is a product with its rounded reciprocal, which errs one way for all.
    With `chains`, long sums are off by the roundings that do not average out. The sign turns after so many sums.
    """

    noise: float = 0.0
    gain: float = 0.0
    dither: float = 1.0
    hardware: Hardware = Hardware()
    seed: int = 0
    apart: bool = False
    on_edge: bool = False
    blurs: bool = False
    flushes: bool = False
    saturates: bool = False
    complements: bool = False
    reciprocals: bool = False
    chains: int = 0
    row_sums: Sequence[torch.Tensor] = ()  # the oracle's
    regrouped: Collection[int] = ()  # the oracle's too
    has_backward: bool = False
    _sums: int = 0
    _matmuls: dict[int, Sequence[torch.Tensor]] = field(default_factory=dict)  # by size: the last one's operands
    _generators: dict[torch.device, torch.Generator] = field(default_factory=dict)

    @property
    def rounds_scalars(self) -> bool:
        return self.gain > 0

    def operand(
        self, held: torch.Tensor, dtype: torch.dtype, *, is_computed: bool, is_matmul: bool, is_exact: bool
    ) -> torch.Tensor:
        """An input is exact, but a kernel may scale it before it uses it, as `exp2(x * log2(e))` does."""
        if self.noise and not (is_computed or is_exact):
            held = torch.addcmul(held, finite_sizes(held), self._normal(held), value=self.noise)
        if not self.gain:
            return held
        hardware = self.hardware
        narrow = dtype if dtype.itemsize == 2 else hardware.operands if is_matmul else None
        if narrow and is_computed:
            held = _over_the_edge(held, narrow) if self.on_edge and is_matmul else held
            return self._rounded(held, narrow, self._dither_for(held, narrow, is_matmul=is_matmul))
        if hardware.tf32 and (is_matmul or (hardware.tf32_anywhere and not is_exact)):
            cut = ((held * self.dither).view(torch.int64) & _TF32_BITS).view(torch.float64)
            return self._towards(held, cut, self.dither)
        return held

    def saved(self, held: torch.Tensor) -> torch.Tensor:
        """What does not fit 16 bits has to be saved in more."""
        if not (self.gain and self.hardware.operands):
            return held
        rounded = self._rounded(held, self.hardware.operands, self.dither)
        return rounded if is_large_and_finite(rounded) else rounded.where(rounded.isfinite(), held)

    def rounded_once(self, result: torch.Tensor) -> torch.Tensor:
        return result.addcmul_(finite_sizes(result), self._normal(result), value=self.noise) if self.noise else result

    def result_of(self, call: Call) -> object:
        is_on_fp8_cores = self.gain and self.hardware.fp8_cores and call.role == "matmul"
        if self.has_backward and call.name in ("mm", "bmm") and (self.noise or self.gain):
            self._note_matmul(call)
        if self.chains and call.role in ("matmul", "sum"):
            self._sums += 1
            return as_chain(call, (-1) ** (self._sums // self.chains), is_cut=self.hardware.uses_tensor_cores)
        if self.saturates and call.name in _EXPONENTIALS:
            return result if (result := call()).is_complex() else result.clamp_(-_FAR, _FAR)
        if self.complements:
            return call.with_each(_from_narrow_beta)()
        if not (self.noise or is_on_fp8_cores):
            return _flushed(call()) if self.flushes else _by_reciprocal(call) if self.reciprocals else call()
        extra = _extra_sizes(call) if self.noise else []
        if self.has_backward and call.name in _SOFTMAXES:  # a kernel may make it again from a saved logarithm
            sizes = self._sizes_of_scores(call.args[0])
            exponent = (sizes * _SCORE_ERROR).clamp_(max=_LARGEST_EXPONENT)
            extra = [finite_sizes(call() * sizes) * (exponent.expm1() / exponent).nan_to_num_(nan=1.0)]
        squares = on_floats(call, torch.square)[0] if is_on_fp8_cores else None
        result = call()
        for at, tensor in enumerate(tensors_in(result)):
            parts = torch.view_as_real(tensor) if tensor.is_complex() and not tensor.is_conj() else tensor
            if parts.dtype == torch.float64 and parts.layout == torch.strided:
                size = finite_sizes(parts).mul_(growth(call, tensor)).clamp_(min=extra[at] if extra[at:] else 0)
                size *= self.noise
                if squares is not None:
                    size.add_(squares.sqrt(), alpha=self.gain * _FP8_CORES)
                parts.add_(size.mul_(self._normal(parts)))
        return result

    def error_of_row_sums(self, slopes: torch.Tensor, weights: torch.Tensor, dim: int) -> torch.Tensor | float:
        """In the gradient of a softmax whose weights go into a matmul, as attention's do.

        A kernel takes each row's sum of weights times slopes from the saved result of that matmul instead, so the
        errors of the slopes do not cancel with those of the sum. And the rounding of that result does not average out
        over a long row, as theirs do.
        """
        if slopes.numel() not in self._matmuls:
            return 0.0
        upstream, values = self._matmuls[slopes.numel()]
        sizes, terms = finite_sizes(finite_sizes(upstream) @ finite_sizes(values)), max(upstream.shape[-1], 1)
        rounding = torch.finfo(self.hardware.operands).eps / 2 / math.sqrt(terms) if self.hardware.operands else 0.0
        errors = (self.noise + self.gain * rounding) * sizes.reshape(slopes.shape) * self._normal(slopes)
        errors = (weights * errors).sum(dim, keepdim=True)
        if self.gain and dim in (-1, slopes.ndim - 1) and slopes.shape[-1:] == sizes.shape[-1:]:
            result = weights.reshape(sizes.shape) @ values.mT
            errors += (upstream * (self.saved(result) - result)).nan_to_num_(0, 0, 0).sum(-1).reshape(errors.shape)
        return errors

    def stale_part_of(self, row_sums: Sequence[torch.Tensor]) -> torch.Tensor | float:
        """What turns the last of them into the oracle's.

        A kernel may know that sum without adding up its slopes: after a router's renormalising it is 0. The errors of
        the slopes then do not cancel with those of the sum.
        """
        exact = self.row_sums[len(row_sums) - 1 : len(row_sums)]
        return (exact[0] - row_sums[-1]).nan_to_num_(0, 0, 0) if exact and exact[0].shape == row_sums[-1].shape else 0.0

    def _sizes_of_scores(self, scores: torch.Tensor) -> torch.Tensor:
        """Or of their matmul's terms, where those cancel: a backward pass may add them up in another order."""
        if scores.numel() not in self._matmuls:
            return finite_sizes(scores)
        left, right = (finite_sizes(operand).square_() for operand in self._matmuls[scores.numel()])
        return finite_sizes(scores).maximum(finite_sizes(left @ right).sqrt_().reshape(scores.shape))

    def _note_matmul(self, call: Call) -> None:
        left, right = call.args[:2]
        size = math.prod(left.shape[:-1]) * right.shape[-1]
        self._matmuls = dict(list(self._matmuls.items())[-1:]) | {size: (left, right)}

    def _dither_for(self, held: torch.Tensor, dtype: torch.dtype, *, is_matmul: bool) -> torch.Tensor | float:
        if is_matmul and self.apart:
            return self._normal(held).remainder_(1).neg_().exp2_()
        return _to_a_tie(held, dtype) if self.on_edge and held.numel() else self.dither

    def _rounded(self, held: torch.Tensor, dtype: torch.dtype, dither: torch.Tensor | float) -> torch.Tensor:
        rounded = self._towards(held, (held * dither).to(dtype), dither)
        if not (self.blurs and dtype == torch.float16):
            return rounded
        limits, size = torch.finfo(dtype), held.abs()
        is_subnormal, shares = size < limits.tiny, self._normal(held).remainder_(1).mul_(2).sub_(1)
        return size.clamp_(max=limits.tiny * limits.eps / 2).mul_(shares).add_(held).where(is_subnormal, rounded)

    def _towards(self, held: torch.Tensor, rounded: torch.Tensor, dither: torch.Tensor | float) -> torch.Tensor:
        unscaled = rounded.double().div_(dither)
        if self.gain == 1:
            return unscaled
        return unscaled.sub_(held).mul_(self.gain).add_(held).where(held.isfinite(), held)

    def _normal(self, like: torch.Tensor) -> torch.Tensor:
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(self.seed)
        return torch.randn(like.shape, generator=self._generators[like.device], dtype=torch.float32, device=like.device)


def _to_a_tie(held: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The factor that puts their median size halfway between a power of two and the next value of the dtype."""
    mantissa, _ = finite_sizes(held.flatten()[:: held.numel() // _SAMPLE + 1]).median().frexp()
    return ((1 + torch.finfo(dtype).eps / 2) / (2 * mantissa)).nan_to_num(posinf=1.0)


def _over_the_edge(held: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A value that is exactly the largest has been clamped to it, and stays."""
    largest, size = torch.finfo(dtype).max, held.abs()
    return held.where((size <= _NEARLY_ALL * largest) | (size == largest), held * math.inf)


def _from_narrow_beta(value: object) -> object:
    """The low bits of such a difference are 0, which those of a literal such as 0.001 are not."""
    if type(value) is float and _LEAST_COMPLEMENT < abs(value) < 0.5 and 1 - (beta := 1 - abs(value)) == abs(value):
        return math.copysign(1 - float(np.float32(beta)), value)
    return value


def _flushed(result: object) -> object:
    for tensor in tensors_in(result):
        if tensor.dtype == torch.float64 and tensor.layout == torch.strided:
            tensor.masked_fill_(tensor.abs() < torch.finfo(torch.float32).tiny, 0)
    return result


def _by_reciprocal(call: Call) -> object:
    results, error = list(tensors_in(result := call())), torch.finfo(torch.float32).eps
    is_constant = call.name == "div" and not getattr(call.args[1], "ndim", 0)
    at = 0 if is_constant else _MEANS.get(call.name)
    if at is not None and results[at].dtype == torch.float64:
        results[at].mul_(1 + error)
        if call.name in _NORMS:
            results[0].sub_(_error_of_mean(call), alpha=error)
    return result


def _extra_sizes(call: Call) -> Sequence[torch.Tensor | float]:
    """Of the terms inside an operator, which may cancel in its first results."""
    if call.role in ("matmul", "sum"):
        return on_floats(call, finite_sizes)[: None if call.name == "convolution_backward" else 1]
    if call.name == "gelu":  # x (1 + erf(x))
        return [finite_sizes(call.args[0])]
    if call.name in _NORMS:
        return [_error_of_mean(call)]
    if call.name == "_log_softmax":  # x less the logarithm of a sum
        terms = call.args[0].shape[call.args[1]] / LANES if call.args[0].ndim else 1
        return [finite_sizes(call.args[0]) + chain(terms)]
    return [1.0] if call.name == "logsumexp" else []


def _error_of_mean(call: Call) -> torch.Tensor:
    """A norm's mean is rounded by itself. No change of the inputs shows that where a result is at its extreme."""
    x, weight, (_, mean, scale) = call.args[0], call.get("weight"), call()
    size = finite_sizes(mean * scale)
    if call.name == "native_group_norm":
        size = size.repeat_interleave(x.shape[1] // call.get("group"), 1).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
        weight = weight if weight is None else weight.reshape(size.shape[1:])
    return size if weight is None else size * finite_sizes(weight)
