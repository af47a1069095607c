"""What made an op's versions better, kept for the work on other ops."""

from kernelmill.model import Model
from kernelmill.records.base import Record
from kernelmill.records.op import Basis


class Step(Model):
    """A version that beat the best of those before it."""

    version: str
    over: str
    gain: float  # as a factor, in the weighted mean of the workloads
    basis: Basis
    idea: str  # its note, or the first line of its docstring
    fixed: list[str] = []  # the kinds of findings that it no longer has
    diff: str


class Lessons(Record):
    op: str
    notes: dict[str, str] = {}  # as the agent gave them; nothing has checked them
    steps: list[Step] = []
