"""How long a kernel took to compile. It is kept in Triton's cache, since later processes only load the kernel."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from triton.runtime.cache import get_cache_manager

_FILE = "kernelmill_compile_s"


def noting(compile_kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    began = time.time()
    kernel = compile_kernel(*args, **kwargs)
    with contextlib.suppress(OSError, AttributeError):  # a remote cache has no folder
        cache = get_cache_manager(kernel.hash)
        if Path(cache.cache_dir).stat().st_mtime > began and not cache.get_file(_FILE):
            cache.put(f"{time.time() - began:.2f}", _FILE)
    return kernel


def seconds_for(kernel: Any) -> float | None:
    with contextlib.suppress(OSError, AttributeError, TypeError, ValueError):
        return float(Path(get_cache_manager(kernel.hash).get_file(_FILE)).read_text())
    return None
