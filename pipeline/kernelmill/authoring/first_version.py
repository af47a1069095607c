"""What a spec's keys mean for the first version of its op."""

from collections.abc import Iterator

from kernelmill.bundle import KNOWLEDGE
from kernelmill.spec.inputs import Index, Range, TensorInput
from kernelmill.spec.model import Spec
from kernelmill.templating import templates_in


def remarks_on(spec: Spec) -> list[str]:
    """A line for each input of which a kernel has to know more than its shape."""
    traits = {name: list(_traits(tensor, name in spec.mutates)) for name, tensor in spec.tensors.items()}
    return [f"{name}: {'; '.join(found)}." for name, found in traits.items() if found]


def indexing_kernel(spec: Spec) -> tuple[str, str] | None:
    """The template's name and its text, if the op's one input of indices picks rows of others."""
    bounded = [(name, tensor.values) for name, tensor in spec.tensors.items() if not isinstance(tensor.values, str)]
    if len(bounded) != 1 or not isinstance(values := bounded[0][1], Index):
        return None
    shapes = {name: tensor.shape for name, tensor in spec.tensors.items() if not tensor.optional}
    index = bounded[0][0]
    lead = shapes.pop(index, None)
    tables = [name for name, shape in shapes.items() if shape[:1] == [values.index]]
    changed = [name for name in tables if name in spec.mutates]
    if lead is None or not tables or changed != spec.mutates:
        return None
    row = shapes[(changed or tables)[0]][1:]
    sources = [name for name, shape in shapes.items() if name not in changed and shape == lead + row]
    if changed and (len(sources) < len(changed) or any(shapes[name][1:] != row for name in changed)):
        return None
    pattern = "scatter" if changed else "gather"
    return pattern, templates_in(KNOWLEDGE / "templates").get_template(f"{pattern}.py.j2").render(
        op=spec.op,
        inputs=list(spec.inputs),
        remarks=remarks_on(spec),
        index=index,
        values=values,
        table=tables[0],
        changed=changed,
        sources=sources[: len(changed)],
    )


def _traits(tensor: TensorInput, is_changed: bool) -> Iterator[str]:
    values = tensor.values
    if isinstance(values, Index):
        yield f"indices below {values.index}" + "".join(f" or {marker}" for marker in values.also)
        yield from ["none occurs twice"] * values.unique
    elif isinstance(values, Range):
        yield "from {} to {}".format(*values.range)
    yield from ["ascending"] * (not isinstance(values, str) and values.sorted)
    yield from ["its last stride is 1, and the others vary"] * (tensor.layout == "rows")
    yield from ["may be None"] * tensor.optional
    yield from ["is changed in place"] * is_changed
