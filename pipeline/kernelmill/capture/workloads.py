"""A recorded call as a workload of a spec."""

import math
from typing import Any

from kernelmill.capture.found import Scalar, Tensor, Unit
from kernelmill.export.runtime.regions import layout_of
from kernelmill.spec.binding import BATCH
from kernelmill.spec.case import Case
from kernelmill.spec.inputs import Order, TensorInput
from kernelmill.spec.model import LAYOUTS, Spec


def case_of(spec: Spec, unit: Unit) -> Case:
    """Raises ValueError, with the cause, if the call lies outside the spec."""
    if unit.values.keys() != spec.inputs.keys() or unit.tensors.keys() != spec.tensors.keys():
        raise ValueError(f"it takes {', '.join(unit.values)}, and the spec {', '.join(spec.inputs)}")
    tensors = {name: _folded(spec.tensors[name], tensor) for name, tensor in unit.tensors.items()}
    scalars = {name: given.value for name, given in unit.values.items() if isinstance(given, Scalar)}
    axes, batch = spec.sizes_in({name: tensor.shape for name, tensor in tensors.items()}, scalars)
    for name in (name for name in scalars if not spec.scalars[name].allows(scalars[name])):
        raise ValueError(f"it has {name} = {scalars[name]!r}, which the input does not allow")
    for axis in spec.limits.keys() - axes.keys():
        raise ValueError(f"no shape tells {axis}")
    dtype = next((tensor.dtype for name, tensor in tensors.items() if not spec.tensors[name].fixed_dtype), None)
    if dtype and dtype not in spec.dtypes:
        raise ValueError(f"it has dtype {dtype}")
    for name, tensor in tensors.items():
        if tensor.dtype != (wanted := spec.tensors[name].fixed_dtype or dtype):
            raise ValueError(f"{name} is {tensor.dtype}, not {wanted}")
    case = Case(
        axes={axis: axes[axis] for axis in spec.limits},
        dtype=dtype or spec.dtypes[0],
        scalars={name: scalars[name] for name in spec.varying},
        batch=batch,
        layouts={name: layout for name, tensor in tensors.items() if (layout := _layout(spec, name, tensor))},
    )
    if objection := spec.objection(case):
        raise ValueError(f"it {objection}")
    return case


def as_workload(case: Case, weight: float) -> dict[str, Any]:
    return {**case.sizes, "dtype": case.dtype, **({LAYOUTS: case.layouts} if case.layouts else {}), "weight": weight}


def _folded(declared: TensorInput, tensor: Tensor) -> Tensor:
    """Leading dimensions become rows, as in an exported op."""
    extra = len(tensor.shape) - len(declared.shape)
    if BATCH in declared.shape or not extra or extra < -1 or not declared.shape:
        return tensor
    leading, rest = tensor.shape[: extra + 1], tensor.shape[extra + 1 :]
    step = tensor.strides[extra] if leading else math.prod(rest)
    shape, strides = [math.prod(leading), *rest], [step, *tensor.strides[extra + 1 :]]
    return tensor.model_copy(update={"shape": shape, "strides": strides})


def _layout(spec: Spec, name: str, tensor: Tensor) -> str | None:
    """The nearest that a workload can have. None: dense."""
    order = sorted(range(len(tensor.shape)), key=lambda at: -tensor.strides[at])
    wanted = spec.tensors[name].layout
    if isinstance(wanted, Order):
        if layout_of(*([each[at] for at in wanted.order] for each in (tensor.shape, tensor.strides))) != "contiguous":
            raise ValueError(f"{name} does not lie in the order {wanted.order}")
        return None
    layout = layout_of(tensor.shape, tensor.strides)
    if layout == "rows":
        layout = "sliced" if order == sorted(order) else "permuted"
    return layout if layout in ("permuted", "sliced", "transposed") and spec.takes_layout(name, layout) else None
