"""An op's spec as a Python function's parameters and a torch operator's schema."""

import keyword
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kernelmill.errors import UsageError
from kernelmill.records.op import Returns
from kernelmill.spec.inputs import Constant, FloatRange, Scalar, TensorInput
from kernelmill.spec.model import Spec

_SCHEMA_TYPES = {
    frozenset({bool}): "bool",
    frozenset({int}): "SymInt",
    frozenset({float}): "float",
    frozenset({int, float}): "float",
    frozenset({str}): "str",
    frozenset({list}): "SymInt[]",
    frozenset(): "Tensor",  # always None, such as a bias that the spec leaves out
}
_TESTS = {
    "Tensor": "isinstance({0}, _torch.Tensor)",
    "bool": "isinstance({0}, bool)",
    "SymInt": "isinstance({0}, int)",
    "float": "isinstance({0}, (int, float))",
    "Scalar": "isinstance({0}, (int, float))",
    "str": "isinstance({0}, str)",
    "SymInt[]": "isinstance({0}, (list, tuple))",
}
_BUILT_INS = ("bool", "float", "int", "isinstance", "list", "str", "tuple")  # those that the tests need


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # in the schema
    by_name: bool
    default: str | None  # as Python
    is_always_none: bool = False

    @property
    def test(self) -> str:
        """Python that says whether the operator can take the argument."""
        if self.is_always_none:
            return f"{self.name} is None"
        test = _TESTS[re.sub(r"\(.*\)|\?", "", self.type)].format(self.name)
        return f"({self.name} is None or {test})" if self.type.endswith("?") else test


def identifier(name: str, taken: Collection[str] = ()) -> str:
    """A name that Python accepts, that is not private and that is not taken."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", name)
    name = name if name[0].isalpha() else f"x{name}"
    while keyword.iskeyword(name) or name in (*taken, *_BUILT_INS):
        name += "_"
    return name


def parameters_of(spec: Spec, defaults: Mapping[str, Any] = {}) -> list[Parameter]:
    """In the spec's order. Raises UsageError if a torch operator cannot take one."""
    found: list[Parameter] = []
    written = {name: _default(given) for name, given in spec.inputs.items()}
    written |= {name: repr(value) for name, value in defaults.items() if not written[name]}
    for at, (name, given) in enumerate(spec.inputs.items()):
        if isinstance(given, TensorInput):
            kind = f"Tensor(a{at}!)" if name in spec.mutates else "Tensor" + "?" * given.optional
        else:
            kind = _schema_type(name, given)
        later = [written[other] for other in list(spec.inputs)[at:] if not spec.inputs[other].keyword]
        is_last = given.keyword or all(later)
        own_name, default = identifier(name, [each.name for each in found]), written[name] if is_last else None
        found.append(Parameter(own_name, kind, given.keyword, default, kind == "Tensor?" and name in spec.scalars))
    return found


def signature_of(parameters: list[Parameter], *, takes_more: bool = False) -> str:
    def listed(*, by_name: bool) -> list[str]:
        return [f"{p.name}={p.default}" if p.default else p.name for p in parameters if p.by_name == by_name]

    named = listed(by_name=True)
    rest = ["*_more", *named, "**_others"] if takes_more else ["*", *named] if named else []
    return ", ".join(listed(by_name=False) + rest)


def key_of(spec: Spec, parameters: list[Parameter]) -> str:
    """Python for the scalars, and for as many of the shapes as tell all the sizes."""
    parts, told = [], set[str]()
    for given, parameter in zip(spec.inputs.values(), parameters, strict=True):
        name = parameter.name
        if not isinstance(given, TensorInput):
            parts.append(f"{name} and tuple({name})" if "[]" in parameter.type else name)
        elif not (parts and told >= set(given.shape)):
            parts.append(f"{name} is None or {name}.shape" if given.optional else f"{name}.shape")
            told |= set() if given.optional else set(given.shape)
    return ", ".join(parts)


def schema_of(parameters: list[Parameter], returns: Returns, returned_inputs: Collection[int] = ()) -> str:
    """It returns only the new tensors."""
    if returns.is_sequence and returns.tensors == 1 and not returned_inputs:
        result = "Tensor[]"  # a schema has no tuple of one
    else:
        result = f"({', '.join(['Tensor'] * (returns.tensors - len(returned_inputs)))})"
    return f"({', '.join(f'{p.type} {p.name}' for p in parameters)}) -> {result}"


def result_of(returns: Returns, returned_inputs: Mapping[int, str]) -> str:
    """Python for what the reference returns, from the operator's result `_new` and the parameters at those places."""
    count = returns.tensors - len(returned_inputs)
    new = (f"_new[{at}]" if count > 1 else "_new" for at in range(count))
    parts = [returned_inputs.get(at) or next(new) for at in range(returns.tensors)]
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})" if returns.is_sequence else parts[0]


def _default(given: TensorInput | Scalar) -> str | None:
    if isinstance(given, TensorInput):
        return "None" if given.optional else None
    return repr(given.value) if isinstance(given, Constant) else None


def _schema_type(name: str, given: Scalar) -> str:
    if isinstance(given, FloatRange):
        return "Scalar"  # as a `float`, its value would become a constant of a compiled graph
    levels: list[Any] = given.levels
    kind = _SCHEMA_TYPES.get(frozenset(type(level) for level in levels if level is not None))
    if not kind or any(type(item) is not int for level in levels if isinstance(level, list) for item in level):
        raise UsageError(f"a torch operator has no type for the values of its input {name}")
    return kind + "?" * (None in levels)
