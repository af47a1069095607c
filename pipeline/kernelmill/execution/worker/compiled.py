"""The torch.compile baseline."""

import os
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from triton import knobs


def ready_inductor() -> None:
    """Takes seconds, and needs no device."""
    # Its own default is in the temporary folder, which a reboot or another node does not have.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Path(knobs.cache.dir, "inductor")))
    import torch._inductor.compile_fx  # noqa: F401


def compiled_afresh(function: Callable[..., Any]) -> Callable[..., Any]:
    """With static shapes, and sharing no graph or guard with an earlier one: Dynamo keeps those by code object."""
    own = types.FunctionType(_apply.__code__.replace(), globals())
    compiled = torch.compile(own, dynamic=False)
    return lambda *args, **kwargs: compiled(function, *args, **kwargs)


def _apply(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives torch.compile a Python frame to trace, which a builtin such as torch.add lacks."""
    return function(*args, **kwargs)
