"""kernelmill judges Triton kernels right or wrong, times the right ones and names the best.

Importing it is cheap: the names below, and with them torch, are imported at their first use.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelmill.api import Failure, Result, assert_correct, bench, check

__all__ = ["Failure", "Result", "assert_correct", "bench", "check"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kernelmill' has no attribute {name!r}")
    import kernelmill.api

    return getattr(kernelmill.api, name)
