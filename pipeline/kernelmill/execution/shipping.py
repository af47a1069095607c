"""Sends a callable from the user's process to a judge or a worker: one from a test file or a notebook too.

What another process can import is sent by name. The rest is sent by value, with its source, and its Triton kernels are
made anew where they arrive, since that process may be the interpreter's.
"""

import ast
import contextlib
import copyreg
import fnmatch
import importlib
import inspect
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
import triton
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITCallable, JITFunction

from kernelmill.execution.process.imports import install_folder, is_built_in

_TEST_FILES = ("test_*.py", "*_test.py", "conftest.py")  # importing one again would run all its set-up
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")
_TUNED = ("do_bench", "best_config", "nargs", "configs_timings")  # what an autotuner gets by being used


@dataclass(frozen=True)
class Adapted:
    """Calls a function with a spec's inputs, which are tensors and JSON, and with the arguments that are neither."""

    function: Callable[..., Any]
    positional: list[str]  # the names of all its positional arguments
    fixed: Mapping[str, Any]  # by name, those that are no inputs of the spec
    tuples: frozenset[str]  # the inputs that JSON has made lists of

    def __call__(self, *args: Any, **named: Any) -> Any:
        inputs = dict(zip((name for name in self.positional if name not in self.fixed), args, strict=False)) | named
        values = {name: tuple(value) if name in self.tuples else value for name, value in inputs.items()}
        values |= self.fixed
        return self.function(*[values.pop(name) for name in self.positional if name in values], **values)


def as_source(name: str, value: Any, device: str) -> str:
    """Python that sets `name` to the value. Tensors that it holds arrive on `device`."""
    packer = _Packer(device)
    try:
        packed = packer.pack(value)
        # A call through torch.ops names its operator, and holds no reference to it.
        homes = {op: _home_of(op) for op in OPDEFS.values() if op._name.encode() in packed}
        operators = [op if _is_local(home) else sys.modules.get(home) for op, home in homes.items()]
        packed = packer.pack((operators, value))
    finally:
        for module in packer.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    path = [str(Path.cwd() / folder) for folder in sys.path]
    return f"from {__name__} import unpack\n\n{name} = unpack({path!r}, {packer.sources!r}, {packed!r})\n"


def unpack(path: list[str], sources: dict[str, list[str]], packed: bytes) -> Any:
    sys.path[:] = path
    linecache.cache.update({file: (0, None, lines, file) for file, lines in sources.items()})
    return pickle.loads(packed)[1]


class _Packer:
    def __init__(self, device: str) -> None:
        self.by_value: set[ModuleType] = set()
        self.sources: dict[str, list[str]] = {}  # Triton reads a kernel's, and a notebook's are in no file
        self._device = device

    def pack(self, value: Any) -> bytes:
        reduce = self._reduce

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, obj: Any) -> Any:
                return reduce(obj) or super().reducer_override(obj)

        Pickler(packed := io.BytesIO()).dump(value)
        return packed.getvalue()

    def _reduce(self, obj: Any) -> tuple[Any, ...] | None:
        if isinstance(obj, OpOverloadPacket | OpOverload):
            return _named, ("torch", f"ops.{obj}")
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:  # such as torch.ops
            return (
                (_named, ("torch", obj.__name__.removeprefix("torch.")))
                if obj.__name__.startswith("torch.")
                else (importlib.import_module, (obj.__name__,))
            )
        if isinstance(obj, FunctionType | type | ModuleType):
            home = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
            if home in sys.modules and sys.modules[home] not in self.by_value and _is_local(home):
                cloudpickle.register_pickle_by_value(sys.modules[home])
                self.by_value.add(sys.modules[home])
        elif isinstance(obj, CodeType):  # cloudpickle would drop the file's name
            if not is_built_in(obj.co_filename):
                self.sources[obj.co_filename] = linecache.getlines(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)
        elif isinstance(obj, torch.Tensor):
            torch.save(obj.detach().cpu(), saved := io.BytesIO())
            return _tensor, (saved.getvalue(), self._device, isinstance(obj, torch.nn.Parameter))
        elif isinstance(obj, Autotuner):
            state: dict[str, Any] = {name: value for name, value in vars(obj).items() if name not in _TUNED} | {
                "cache": {}
            }
            return copyreg.__newobj__, (type(obj),), state  # type: ignore[attr-defined]
        elif isinstance(obj, JITCallable) or type(obj).__name__ == "InterpretedFunction":
            return self._reduce_kernel(obj)
        elif isinstance(obj, CustomOpDef):
            return _operator, (obj._qualname, obj._schema, obj._init_fn)
        return None

    def _reduce_kernel(self, kernel: Any) -> tuple[Any, ...]:
        if is_built_in(kernel.fn.__code__.co_filename):  # such as `from triton.language import cdiv`
            return _named, (kernel.fn.__module__, kernel.fn.__name__)
        given = getattr(kernel, "kwargs", None) or vars(kernel)
        is_plain = type(kernel) is JITFunction or not isinstance(kernel, JITCallable)
        options = {name: given[name] for name in _JIT_OPTIONS if name in given}
        # Triton works out defaults and annotations again, whereas cloudpickle sends only the globals of the body.
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kernel.fn))))
        header = ast.walk(next(node for node in nodes if isinstance(node, ast.arguments)))
        names = {node.id for node in header if isinstance(node, ast.Name)} & kernel.fn.__globals__.keys()
        named = {name: kernel.fn.__globals__[name] for name in sorted(names)}
        return _kernel, (triton.jit if is_plain else type(kernel), kernel.fn, options, named)


def _home_of(operator: CustomOpDef) -> str:
    """That of a triton_op's own function, which torch has wrapped."""
    is_wrapped = operator._init_fn.__module__.startswith("torch.")
    return ((is_wrapped and operator._abstract_fn) or operator._init_fn).__module__


def _is_local(name: str) -> bool:
    """Whether it is a module that another process could not import, or should not."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if not file or is_built_in(file) or install_folder(file):
        return name == "__main__"
    if name == "__main__" or any(fnmatch.fnmatch(Path(file).name, pattern) for pattern in _TEST_FILES):
        return True
    for finder in sys.meta_path:
        with contextlib.suppress(AttributeError, ImportError):
            if found := finder.find_spec(name.partition(".")[0], None):
                return not any(map(Path(file).is_relative_to, found.submodule_search_locations or [found.origin or ""]))
    return True


def _tensor(saved: bytes, device: str, is_parameter: bool) -> torch.Tensor:
    tensor: torch.Tensor = torch.load(io.BytesIO(saved)).to(device)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def _named(module: str, name: str) -> Any:
    return pkgutil.resolve_name(f"{module}:{name}")


def _kernel(make: Callable[..., Any], function: FunctionType, options: dict[str, Any], named: dict[str, Any]) -> Any:
    function.__globals__.update(named)
    return make(function, **options)


def _operator(name: str, schema: str, function: Callable[..., Any]) -> Any:
    given = torch._C.parse_schema(f"{name}{schema}").arguments
    mutated = [argument.name for argument in given if argument.alias_info and argument.alias_info.is_write]
    return torch.library.custom_op(name, function, mutates_args=mutated, schema=schema)
