"""Whose fault it is decides what happens: a kernel's fault is a result, any other fails the job."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernelmill.failures import Failure, Rejection, Symptom


class KernelmillError(Exception):
    """An error whose message is written for the user and needs no traceback."""


class UsageError(KernelmillError):
    """The command line, the settings or the workspace cannot be used as given."""


class SpecError(KernelmillError):
    """A spec or its reference is at fault. It stops that op alone."""


class ReferenceTimeout(SpecError):
    """The spec's own code did not return in time."""


class RefusedCase(SpecError):
    """The reference does not take a case's inputs. Unless that is a workload, the case is only left out."""


class NothingToDifferentiate(RefusedCase):
    """No output of a case's loss depends on an input that it trains."""


class MachineFault(KernelmillError):
    """The machine is at fault. The job fails and is tried again; this never becomes a verdict."""


class DamagedRecord(KernelmillError):
    """A stored file is not what was written."""


class OutOfTime(KernelmillError):
    """The device is too slow for a case. That is nobody's fault: the case is listed as not covered."""


class KernelFault(Exception):
    """The kernel is at fault, or cannot run here: its verdict. The arguments are the fields of a `Failure`."""

    def __init__(
        self, code: str, message: str | None = None, detail: str = "", *, transient: bool = False, **fields: Any
    ) -> None:
        super().__init__(code)
        self.failure = Failure(code, message, **fields)
        self.detail = detail
        self.transient = transient  # a busy machine could have caused it, so it has to happen twice
        self.in_repeat = False  # the first call of its case was right
        self.evidence: Callable[[], Any] = lambda: None  # for a repro script: what was expected of wrong values

    def note(self, **fields: Any) -> None:
        self.failure = replace(self.failure, **fields)

    @property
    def verdict(self) -> Rejection:
        return self.failure.verdict

    @property
    def symptom(self) -> Symptom:
        return self.failure.symptom

    @property
    def reason(self) -> str:
        return str(self.failure)

    def __str__(self) -> str:
        return self.reason
