"""How kernelmill hooks into Triton."""

import functools
from collections.abc import Callable
from typing import Any

Hook = Callable[..., Any]


def around(owner: Any, *names: str) -> Callable[[Hook], Hook]:
    """Decorates `hook(original, *args)`, which is then called in place of each named attribute of `owner`.

    A hook that passes a launch's arguments on takes its own by position only, since a kernel's may have any name.
    """

    def install(hook: Hook) -> Hook:
        for name in names:
            setattr(owner, name, _bound(hook, getattr(owner, name)))
        return hook

    return install


def _bound(hook: Hook, original: Hook) -> Hook:
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return replacement
