"""Shows that a forward takes the same steps on all inputs. Values could not tell what it does on another branch."""

import operator
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

_MOST_QUESTIONS = 4
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")


class Unlike(Exception):
    """A module cannot be shown to compute an op. The message says why."""


class OneThread(fx.Tracer):
    """A trace patches nn.Module for the whole process. Other threads' calls pass through, and traces take turns."""

    turn = threading.Lock()

    def trace(self, *args: Any, **kwargs: Any) -> fx.Graph:
        self._thread = threading.current_thread()
        with self.turn:
            return super().trace(*args, **kwargs)

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        return super().call_module(m, forward, args, kwargs) if self.is_own_thread() else forward(*args, **kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        return super().getattr(attr, attr_val, parameter_proxy_cache) if self.is_own_thread() else attr_val


class _OneLevel(OneThread):
    """It answers a forward's questions about dtypes as it is told to, and then with no."""

    def __init__(self, *answers: bool) -> None:
        super().__init__()
        self.answers, self._given = list[bool](), iter(answers)

    def is_leaf_module(self, *_: Any) -> bool:
        return True

    def to_bool(self, obj: fx.Proxy) -> bool:
        if not _is_of_dtypes(obj.node) or len(self.answers) == _MOST_QUESTIONS:
            raise fx.proxy.TraceError("a branch")
        self.answers.append(next(self._given, False))
        return self.answers[-1]


class _Declining(fx.proxy.GraphAppendingTracer):
    def to_bool(self, obj: fx.Proxy) -> bool:
        return False


def any_input() -> fx.Proxy:
    """To call a forward with, outside a trace."""
    return fx.Proxy((graph := fx.Graph()).placeholder("x"), _Declining(graph))


def trace(root: nn.Module | Callable[..., Any]) -> fx.Graph:
    """Raises Unlike. It may branch on a dtype, as T5's norm does, if the branches differ only in their casts."""
    graphs, paths = [], [list[bool]()]
    for path in paths:
        try:
            with warnings.catch_warnings(action="ignore"):
                graphs.append((tracer := _OneLevel(*path)).trace(root))
        except Unlike:
            raise
        except Exception:
            raise Unlike("its forward branches on its input, or cannot be traced") from None
        paths += [[*tracer.answers[:at], True] for at in range(len(path), len(tracer.answers))]
    if any(_without_casts(graph) != _without_casts(graphs[0]) for graph in graphs[1:]):
        raise Unlike("its arithmetic depends on a dtype")
    return graphs[0]


def _is_of_dtypes(node: fx.Node) -> bool:
    if node.target in (operator.eq, operator.ne):
        return all(map(_is_of_dtypes, node.all_input_nodes))
    return node.target is getattr and node.args[1] == "dtype"


def _without_casts(graph: fx.Graph) -> list[Any]:
    steps: list[Any] = []
    names: dict[fx.Node, str] = {}
    for node in (node for node in graph.nodes if not _is_of_dtypes(node)):
        kinds = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, torch.dtype)]
        if node.op == "call_method" and node.target in _CASTS and all(kind.is_floating_point for kind in kinds):
            names[node] = names[node.args[0]]
        elif node.op == "get_attr":
            names[node] = node.target
        else:
            names[node] = f"step {len(steps)}"
            steps.append((node.op, node.target, fx.map_arg((node.args, node.kwargs), names.get)))
    return steps
