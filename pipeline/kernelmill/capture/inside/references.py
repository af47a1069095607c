"""Between ops and modules: the known ops as `apply` would see them, and a module as an op's reference."""

import contextlib
import copy
import inspect
import pkgutil
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from kernelmill.export.runtime.leaves import Op
from kernelmill.export.runtime.limits import Interval, Limits, ScalarRule, TensorRule
from kernelmill.export.runtime.tracing import OneThread

_MOST_MEMBERS = 8
_HOOKS = re.compile(r"_(for|back)ward_(pre_)?hooks$")  # a copy of one would take along all that it has collected


def ops_from(described: Mapping[str, Any]) -> dict[str, Op]:
    """An op whose reference needs what this Python lacks is left out."""
    ops = {}
    for name, op in described.items():
        with contextlib.suppress(Exception):
            ops[name] = _op_from(op)
    return ops


def _op_from(op: Mapping[str, Any]) -> Op:
    names: dict[str, Any] = {"__name__": "reference"}
    exec(op["source"], names)
    reference = names.get(op["reference"].partition(":")[2]) or pkgutil.resolve_name(op["reference"])
    rules = [_rule(name, given) for name, given in op["inputs"].items()]

    def by_torch(*values: Any) -> Any:
        given = dict(zip(op["inputs"], values, strict=True))
        named = {name: given.pop(name) for name in op["keywords"]}
        return reference(*given.values(), **named)

    limits = Limits(rules, op["dtypes"], {})
    return Op(reference, str, by_torch, limits, list(op["inputs"]), is_random="check" in names)


def _rule(name: str, given: Mapping[str, Any]) -> TensorRule | ScalarRule:
    if "shape" in given:
        return TensorRule(name, given["shape"], given["dtype"], mutated=given["mutated"])
    if "int" in given:
        return ScalarRule(name, range(given["int"][0], given["int"][1] + 1))
    return ScalarRule(name, Interval(*given["float"]) if "float" in given else given["levels"])


class _ThroughChildren(OneThread):
    proxy_buffer_attributes = True

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """Without its hooks or the global ones, which would hand the script a proxy."""
        return (m.forward if self.is_own_thread() else forward)(*args, **kwargs)


def as_reference(module: nn.Module, args: Sequence[Any]) -> tuple[str, dict[str, torch.Tensor]] | str:
    """A function's source and its inputs, which are the call's arguments and then the parameters. Or why not."""
    members = dict(module.named_parameters()) | dict(module.named_buffers())
    if len(members) > _MOST_MEMBERS:
        return f"it has more than {_MOST_MEMBERS} parameters"
    if any("forward" in vars(each) for each in module.modules()):
        return "its forward, or a child's, has been replaced"
    blanks: dict[int, Any] = {id(each): _blank_like(each) for each in members.values()}
    blanks |= {id(hooks): {} for each in module.modules() for name, hooks in vars(each).items() if _HOOKS.match(name)}
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = _ThroughChildren().trace(copy.deepcopy(module, blanks), _left_out(module, args))
    except Exception:
        return "its forward branches on its input, or cannot be traced"
    graph.set_codegen(fx.graph.CodeGen())
    places = graph.find_nodes(op="placeholder")
    inputs = {node.name: value for node, value in zip(places, args, strict=False)}
    for node in reversed(list(graph.nodes)):  # the tracer checks the arguments that were left out
        is_check = node.op == "call_function" and "assert" in node.target.__name__
        if is_check or (node.op != "output" and not node.users and node.name not in inputs and not node.is_impure()):
            graph.erase_node(node)
    for node in places[len(args) :]:
        graph.erase_node(node)
    for node in graph.find_nodes(op="get_attr"):
        if node.target not in members:
            return "its forward uses a tensor that is no parameter or buffer"
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            node.replace_all_uses_with(member := graph.placeholder("member"))
        graph.erase_node(node)
        member.name, inputs[node.name] = node.name, members[node.target]
    return _source_of(graph, type(module).__name__), inputs


def _blank_like(member: torch.Tensor) -> torch.Tensor:
    blank = torch.empty(member.shape, dtype=member.dtype, device="meta")
    return nn.Parameter(blank, member.requires_grad) if isinstance(member, nn.Parameter) else blank


def _left_out(module: nn.Module, args: Sequence[Any]) -> dict[str, Any] | None:
    parameters = list(inspect.signature(module.forward).parameters.values())
    return {each.name: each.default for each in parameters[len(args) :] if each.default is not each.empty} or None


def _source_of(graph: fx.Graph, name: str) -> str:
    for node in graph.nodes:
        node.type, node.target = None, node.name if node.op == "placeholder" else node.target
        node.args = () if node.op == "placeholder" else node.args
    code = graph.python_code("self").src
    code = re.sub(r";  [\w =]+ = None$", "", code[code.index("def forward(") :].rstrip(), flags=re.MULTILINE)
    code = code.replace("def forward(self, ", "def reference(").replace("torch._C._nn.", "torch.nn.functional.")
    code = re.sub(r"\bmath_(\w+)\(", r"math.\1(", re.sub(r"(?<![\w.])(inf|nan)\b", r"math.\1", code))
    imports = "import math\n\n" * ("math." in code)
    return f'"""What the module {name} computes, as traced from its forward."""\n\n{imports}import torch\n\n\n{code}\n'
