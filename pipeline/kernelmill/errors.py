"""Whose fault it is decides what happens: a kernel's fault is a result, any other fails the job."""

from typing import Literal

Rejection = Literal["invalid", "crashed", "timeout", "wrong", "disqualified", "unsupported"]
Symptom = Literal["values", "memory", "stream", "other"]


class KernelmillError(Exception):
    """An error whose message is written for the user and needs no traceback."""


class UsageError(KernelmillError):
    """The command line, the settings or the workspace cannot be used as given."""


class SpecError(KernelmillError):
    """A spec or its reference is at fault. It stops that op alone."""


class MachineFault(KernelmillError):
    """The machine is at fault. The job fails and is tried again; this never becomes a verdict."""


class DamagedRecord(KernelmillError):
    """A stored file is not what was written."""


class OutOfTime(KernelmillError):
    """The device is too slow for a case. That is nobody's fault: the case is listed as not covered."""


class KernelFault(Exception):
    """The kernel is at fault, or cannot run here: its verdict."""

    def __init__(
        self, verdict: Rejection, reason: str, detail: str = "", *, symptom: Symptom = "other", transient: bool = False
    ) -> None:
        super().__init__(reason)
        self.verdict = verdict
        self.reason = reason
        self.detail = detail
        self.symptom = symptom
        self.transient = transient  # a busy machine could have caused it, so it has to happen twice
        self.in_repeat = False  # the first call of its case was right
