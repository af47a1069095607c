"""Notices a kernel file that patches torch, Triton, the clock or kernelmill, or that works on a thread of its own."""

import _thread
import gc
import operator
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.patching import Hook, around
from kernelmill.execution.process.imports import install_folder, is_built_in

# Here any change counts, and is looked for after calls. Elsewhere in torch and Triton, which patch themselves
# as they go, only the kernel file's own functions count, and are looked for after the import.
_GUARDED = (
    "builtins", "statistics", "time", "torch", "torch.autograd.profiler", "torch.cuda", "torch.cuda.streams",
    "torch.nn.functional", "torch.profiler.profiler", "torch.profiler", "torch.testing", "triton", "triton.testing",
    "triton.runtime.autotuner", "triton.runtime.jit",
)  # fmt: skip
_CALLS_APART = 8  # looking takes as long as a small call does, and a patch is still there some calls later
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE. torch.FloatTensor and its like would be most of what is looked at


class TamperCheck:
    """Made before the kernel file is imported."""

    def __init__(self) -> None:
        self._earlier = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
        names = [name for name in sys.modules if name in _GUARDED or name.startswith("kernelmill.")]
        self._members = [
            (name, owner, len(owner), _code_in(name, owner), set(owner)) for name, owner in _namespaces(names)
        ]
        self._last_seen = [list(owner.values()) for _, owner, *_ in self._members]
        self._threads = set(threading.enumerate())
        self._threads_started = self._calls = 0
        around(threading.Thread, "start")(self._count_thread)
        around(_thread, "start_new_thread")(self._count_thread)

    def check_import(self) -> None:
        self._threads_started = 0
        self.check_patches()
        if set(threading.enumerate()) - self._threads:
            raise KernelFault("disqualified", "leaves a background thread running after its import")

    def check_libraries(self) -> None:
        names = [name for name in sys.modules if name.split(".")[0] in ("torch", "triton")]
        for name, owner in _namespaces(self._perhaps_patched(names)):
            for key, value in owner.items():
                if type(value) is type(_is_code) and self._is_users(value.__code__.co_filename):
                    raise KernelFault("patches", f"{name}.{key}")

    def check_call(self) -> None:
        """`check_patches` has to follow the last call."""
        if self._threads_started:
            raise KernelFault("disqualified", "starts a background thread in `solve`")
        self._calls += 1
        if self._calls < _CALLS_APART or self._calls % _CALLS_APART == 0:
            self.check_patches()

    def check_patches(self) -> None:
        for (name, owner, size, members, keys), seen in zip(self._members, self._last_seen, strict=True):
            if len(owner) == len(seen) and all(map(operator.is_, owner.values(), seen)):  # far quicker than by name
                continue
            changed = [key for key, value in members.items() if owner.get(key) is not value]
            if len(owner) != size and not isinstance(owner, dict):  # on a class, a new method hides an inherited one
                changed += [key for key in owner.keys() - keys if _is_code(owner[key])]
            if changed:
                raise KernelFault("patches", f"{name}.{changed[0]}")
            seen[:] = owner.values()

    def _perhaps_patched(self, modules: list[str]) -> list[str]:
        """Looking at all takes 0.3 s in a fork, which has to copy each page that it looks at.

        The collector lists only what was made since the fork. If that accounts for every reference to the user's
        functions, no older module or class holds one.
        """
        young = gc.get_objects()
        places = set(map(id, young))
        if id(self) not in places:  # the file has frozen more, with gc.freeze()
            return modules
        own = [each for each in young if type(each) is type(_is_code) and self._is_users(each.__code__.co_filename)]
        known = Counter(map(id, gc.get_referents(*gc.get_referrers(*own))))
        if any(sys.getrefcount(own[at]) - 1 > known[id(own[at])] for at in range(len(own))):
            return modules
        return [name for name in modules if id(sys.modules[name]) in places]

    def _is_users(self, file: str) -> bool:
        """The kernel file, or a module that it has imported and that no package installed."""
        return file.startswith("/") and not (is_built_in(file) or install_folder(file) or file in self._earlier)

    def _count_thread(self, start: Hook, *args: Any) -> Any:
        self._threads_started += 1
        return start(*args)


def _code_in(name: str, owner: Mapping[str, Any]) -> dict[str, Any]:
    """Dynamo wraps torch.manual_seed when it is imported, which a kernel's first torch op can bring about."""
    return {key: value for key, value in owner.items() if _is_code(value) and (name, key) != ("torch", "manual_seed")}


def _is_code(value: Any) -> bool:
    return callable(value) or type(value) in (property, classmethod)


def _namespaces(modules: list[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Those of the modules, and of the classes that they offer and that can be changed."""
    seen: set[int] = set()
    for name in modules:
        members = getattr(sys.modules[name], "__dict__", {})
        yield name, members
        for key, value in list(members.items()):
            is_new_class = issubclass(type(value), type) and id(value) not in seen and not key.startswith("_")
            if not is_new_class or value.__flags__ & _IMMUTABLE:
                continue
            if (home := str(vars(value).get("__module__"))).split(".")[0] == name.split(".")[0]:
                seen.add(id(value))
                yield f"{home}.{key}", vars(value)
