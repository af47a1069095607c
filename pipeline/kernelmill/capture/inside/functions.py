"""The library's op behind each of torch's functions. A reader takes the function's arguments and gives the op's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

Values = dict[str, Any] | None  # None: this call is no case of the op


def _layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Values:
    fits = weight is not None and bias is not None and weight.ndim == 1
    return {"x": input, "weight": weight, "bias": bias, "eps": float(eps)} if fits else None


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Values:
    fits = weight is not None and weight.ndim == 1
    return {"x": input, "weight": weight, "eps": float(eps or 2**-23)} if fits else None


def _softmax(input: Any, dim: int | None = None, *_: Any, **__: Any) -> Values:
    return {"x": input, "dim": -1} if dim in (-1, input.ndim - 1) else None


def _gelu(input: Any, approximate: str = "none") -> Values:
    return {"x": input, "approximate": approximate}


def _relu(input: Any, inplace: bool = False) -> Values:
    return {"x": input}


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Values:
    return {"x": input, "p": float(p), "seed": 0} if training and p else None


def _cross_entropy(
    input: Any, target: Any, weight: Any = None, ignore_index: int = -100, reduction: str = "mean", **others: Any
) -> Values:
    fits = input.ndim == 2 and target.ndim == 1 and weight is None and not any(others.values())
    scalars = {"ignore_index": int(ignore_index), "reduction": reduction}
    return {"logits": input, "target": target, **scalars} if fits else None


def _linear(input: Any, weight: Any, bias: Any = None) -> Values:
    return _matmul(input, weight.t())


def _addmm(input: Any, mat1: Any, mat2: Any, **_: Any) -> Values:
    return _matmul(mat1, mat2)


def _matmul(input: Any, other: Any) -> Values:
    return {"a": input, "b": other} if other.ndim == 2 else None


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Values:
    is_scaled = scale is None or abs(scale**2 * query.shape[-1] - 1) < 1e-6
    fits = attn_mask is None and not dropout_p and is_scaled
    return {"q": query, "k": key, "v": value, "causal": is_causal} if fits else None


def _conv2d(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Values:
    strides, paddings, dilations = (
        {each} if isinstance(each, int | str) else {*each} for each in (stride, padding, dilation)
    )
    fits = len(strides) == len(paddings) == 1 and dilations == {1} and groups == 1
    return {"x": input, "weight": weight, "stride": strides.pop(), "padding": paddings.pop()} if fits else None


_READERS: list[tuple[str, Callable[..., Values], list[Any]]] = [
    ("layer_norm", _layer_norm, [F.layer_norm]),
    ("rms_norm", _rms_norm, [F.rms_norm, torch.rms_norm]),
    ("softmax", _softmax, [F.softmax, torch.softmax, torch.Tensor.softmax]),
    ("gelu", _gelu, [F.gelu]),
    ("relu", _relu, [F.relu, torch.relu, torch.Tensor.relu]),
    ("dropout", _dropout, [F.dropout]),
    ("cross_entropy", _cross_entropy, [F.cross_entropy]),
    ("matmul", _linear, [F.linear]),
    ("matmul", _addmm, [torch.addmm]),
    ("matmul", _matmul, [torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.__matmul__]),
    ("attention", _attention, [F.scaled_dot_product_attention]),
    ("conv2d", _conv2d, [F.conv2d]),
]
READERS = {function: (op, reader) for op, reader, functions in _READERS for function in functions}
UNDER_AUTOCAST = {  # the ops whose inputs it casts, and whether to float32
    **dict.fromkeys(["attention", "conv2d", "linear_cross_entropy", "linear_swiglu", "matmul"], False),
    **dict.fromkeys(["cross_entropy", "layer_norm", "softmax"], True),
}
