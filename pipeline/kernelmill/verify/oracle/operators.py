"""What part each of torch's operators plays in a computation: whether it rounds, jumps, or only moves values."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch._decomp import decomposition_table

# move: each result is one of the operands, but for its sign. make: it reads no values.
# round: a float that jumps. select: gives the places of values in some order. scatter: writes that may collide.
Role = Literal["move", "make", "cast", "round", "select", "scatter", "matmul", "sum", "arithmetic"]

_NAMES: dict[Role, str] = {
    "move": """
        _unsafe_index _unsafe_view abs amax amin aminmax adaptive_max_pool2d cat clamp clamp_max clamp_min clone
        constant_pad_nd copy copysign cummax cummin diag_embed embedding fill flip fmax fmin gather hardtanh im2col
        index index_fill index_select lift_fresh_copy masked_fill masked_scatter masked_select max
        max_pool2d_with_indices max_pool3d_with_indices maximum median min minimum nan_to_num neg pixel_shuffle
        pixel_unshuffle reflection_pad1d reflection_pad2d relu repeat replication_pad1d replication_pad2d roll scatter
        select_scatter slice_scatter stack take tril triu upsample_nearest1d upsample_nearest2d where zero
        diagonal_backward select_backward slice_backward
    """,
    "cast": "_to_copy",
    "round": "ceil eq floor ge gt heaviside histc le lt ne round sgn sign trunc",
    "matmul": "_grouped_mm addbmm addmm addmv baddbmm bmm convolution convolution_backward dot mm mv vdot",
    "sum": """
        _adaptive_avg_pool2d _embedding_bag _embedding_bag_forward_only avg_pool2d avg_pool3d cumsum index_add mean
        nansum nll_loss_forward scatter_add sum trace
        _adaptive_avg_pool2d_backward avg_pool2d_backward avg_pool3d_backward embedding_dense_backward
        max_pool2d_with_indices_backward unfold_backward upsample_nearest1d_backward upsample_nearest2d_backward
    """,
    "arithmetic": "nll_loss_backward",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_SELECTIONS = {"argmax", "argmin", "kthvalue", "max", "median", "min", "mode", "sort", "topk"}

# On narrow floats, some of torch's kernels for these keep a running sum in that dtype.
RUNNING_SUMS = {
    "_embedding_bag", "_embedding_bag_forward_only", "cumsum", "embedding_dense_backward", "index_add", "index_reduce",
    "scatter_add", "scatter_reduce", "index_put",
}  # fmt: skip
# These update the running statistics, although their schemas do not say so.
BATCH_NORMS = {"cudnn_batch_norm", "miopen_batch_norm", "native_batch_norm"}
SCATTERS = {"index_copy", "index_put", "scatter"}
FP8_MATMULS = {"_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"}


@dataclass
class Call:
    """One call of an operator."""

    func: Any
    args: list[Any]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    @property
    def name(self) -> str:
        """The same for its variant that works in place."""
        return _name_of(self.func)

    @property
    def role(self) -> Role:
        role = _role_of(self.func)
        if role == "scatter" and self.get("accumulate"):
            return "sum"
        return role

    @property
    def steps(self) -> Callable[..., Any] | None:
        """A fused backward operator or a batch norm in simpler ones, so that its sums, jumps and writes show."""
        return _steps_of(self.func)

    def get(self, name: str) -> Any:
        """An argument by its name in the schema; None if there is no such argument."""
        at, default = _parameters_of(self.func).get(name, (len(self.args), None))
        return self.args[at] if at < len(self.args) else self.kwargs.get(name, default)

    def tensors(self) -> list[torch.Tensor]:
        return list(tensors_in([*self.args, *self.kwargs.values()]))

    def written(self) -> list[torch.Tensor]:
        return list(tensors_in([self.get(name) for name in _written_by(self.func)]))

    def with_each(self, change: Callable[[Any], Any]) -> "Call":
        named = {name: map_leaves(change, value) for name, value in self.kwargs.items()}
        return Call(self.func, map_leaves(change, self.args), named)

    def with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        return self.with_each(lambda value: change(value) if isinstance(value, torch.Tensor) else value)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Several times as quick as torch's own, which would take most of a small case's time."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map_leaves(change, item) for item in value)
    return change(value)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


@functools.cache
def _name_of(func: Any) -> str:
    return str(func.overloadpacket.__name__).removesuffix("_")


@functools.cache
def _parameters_of(func: Any) -> dict[str, tuple[int, Any]]:
    return {given.name: (at, given.default_value) for at, given in enumerate(func._schema.arguments)}


@functools.cache
def _written_by(func: Any) -> list[str]:
    return [given.name for given in func._schema.arguments if given.alias_info and given.alias_info.is_write]


@functools.cache
def _steps_of(func: Any) -> Callable[..., Any] | None:
    if ("backward" in _name_of(func) and _name_of(func) not in _ROLES) or _name_of(func) in BATCH_NORMS:
        return decomposition_table.get(func)
    return None


@functools.cache
def _role_of(func: Any) -> Role:
    name, schema = _name_of(func), func._schema
    if func is torch.ops.aten.view.dtype:
        return "cast"
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return "move"
    if name.endswith("_like") or name.startswith("new_") or not any("Tensor" in str(a.type) for a in schema.arguments):
        return "make"
    if name in _SELECTIONS and "dim" in _parameters_of(func) and not schema.is_mutable:
        return "select"
    if name in SCATTERS and not {"value", "reduce"} & _parameters_of(func).keys():
        return "scatter"
    return "sum" if name == "scatter" and "reduce" in _parameters_of(func) else _ROLES.get(name, "arithmetic")
