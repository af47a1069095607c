"""A verdict from Python, with no workspace and no YAML."""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernelmill.api.call import SpecLike, UsersCall
from kernelmill.api.result import Result
from kernelmill.api.session import Session
from kernelmill.authoring.figures import figures_from
from kernelmill.engine.retry import retrying
from kernelmill.errors import NothingToDifferentiate, RefusedCase
from kernelmill.failures import Failure

__all__ = ["Failure", "Result", "assert_correct", "bench", "check"]

Function = Callable[..., Any]

unreported: deque[str] = deque(maxlen=64)  # what passing checks have left out, until the pytest plugin takes it

_HOW_TO_DRAW = (
    "It takes the example, but not the inputs that were drawn. If they have a rule that `values` cannot state, give "
    "the path of a spec whose reference.py has a `make_inputs`."
)


def check(
    kernel: Function,
    reference: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    spec: SpecLike | None = None,
    seed: int | None = None,
    timeout: float | None = None,
    device: str | None = None,
) -> Result:
    """Whether `kernel` computes what `reference` does, on the example `args` and on cases derived from it.

    The gradients of the example's tensors that require one are judged too.
    `spec` is the path of a spec, or a mapping of its keys, and refines what was derived. `seed` repeats an earlier
    check's cases, `timeout` limits each call in seconds, and `device="cpu-interpreter"` leaves a GPU unused.
    Raises KernelmillError if the example, the reference or the machine is at fault, and never for the kernel.
    """
    session = Session(seed=seed, timeout=timeout, device=device)
    return _judge(session, UsersCall(kernel, reference, args, kwargs or {}, spec), timed=False)


def bench(
    kernel: Function,
    reference: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    spec: SpecLike | None = None,
    seed: int | None = None,
    timeout: float | None = None,
    device: str | None = None,
) -> Result:
    """As `check`, and a kernel that passes is timed at the example's sizes, beside eager torch and torch.compile."""
    session = Session(seed=seed, timeout=timeout, device=device)
    return _judge(session, UsersCall(kernel, reference, args, kwargs or {}, spec), timed=True)


def assert_correct(
    kernel: Function, reference: Function, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Result:
    """As `check`, but it raises AssertionError unless the kernel passes."""
    __tracebackhide__ = True  # pytest then points at the caller
    result = check(kernel, reference, args, kwargs, **options)
    if not result.passed:
        raise AssertionError(str(result))
    return result


def _judge(session: Session, call: UsersCall, *, timed: bool) -> Result:
    op, kernel = call.for_engine(session.environment)
    with session.seated() as engine:
        try:
            judged = retrying(lambda: engine.validate(op, kernel)).value
        except NothingToDifferentiate:
            raise
        except RefusedCase as error:
            raise RefusedCase(f"{error}\n{_HOW_TO_DRAW}") from None
        result = Result.of(call, judged, os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0])
        if timed and (coverage := judged.coverage):
            own = retrying(lambda: engine.benchmark(op, kernel, coverage)).value
            peers = retrying(lambda: engine.time_baselines(op)).value if own.passed else None
            result = result.with_times(own, peers, figures_from(op.snapshot.spec, own, peers))
    if result.passed and result.spec:
        unreported.append("\n".join(f"  {line}" for line in result.remarks))
    return result
