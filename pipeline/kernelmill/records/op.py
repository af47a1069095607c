"""The records of one op: its spec as judged, its baselines, and the choice of the best version."""

from typing import Any, Literal, Self

from pydantic import BaseModel, JsonValue, model_validator

from kernelmill.failures import Rejection
from kernelmill.files import digest
from kernelmill.model import Model, StoredFailure
from kernelmill.records.base import Record
from kernelmill.records.measurement import Precision, Timing, Work
from kernelmill.spec.inputs import Index, TensorInput
from kernelmill.spec.model import Spec

State = Literal["start", "write", "evaluation", "end"]
Basis = Literal["time", "traffic"]
Randomness = Literal["seeded", "unseeded"]  # by its arguments, or by torch's generator

VERSIONS_NEEDED = 3

# Keys that release 0.1 lacks. A spec that does not use them keeps its key, and with that its tuning and its history.
_ADDED_KEYS: dict[type, tuple[str, ...]] = {
    Spec: ("gradients",),
    TensorInput: ("finite", "optional"),
    Index: ("also", "unique", "sorted"),
}


class Returns(Model):
    """What the reference returns."""

    tensors: int
    is_sequence: bool


class Folding(Model):
    """With these scalars, the op may get other leading dimensions in place of its first input's first axis."""

    scalars: dict[int, JsonValue]  # by their places
    adds_dimensions: bool  # else it has none at all
    results: list[bool]  # for each new one, whether it begins with that axis
    is_references: bool  # the reference itself takes them so; else it refuses them


class Behaviour(Model):
    """What calls of the reference have shown, for an export."""

    random: Randomness | None = None
    has_many_answers: bool = False  # so a kernel's result need not be torch's
    is_mask: bool = False  # it scales each element of its one tensor by a factor that its scalars decide
    is_traceable: bool = True  # it runs on tensors that have no values
    results: dict[str, str] = {}  # their shapes and dtypes by condition, both as Python on the arguments `v`
    indices: dict[str, list[str | int]] = {}  # by input, what it may hold beside its range: a number or a scalar
    returned_inputs: dict[int, str] = {}  # the results that are changed inputs themselves; `results` has the others
    defaults: dict[str, JsonValue] = {}  # of the reference's scalars
    last_dimensions: list[int] = []  # the places of scalars for which the last dimension's number is as -1
    foldings: list[Folding] = []


class SpecRecord(Record):
    """A snapshot, so that an edit during a run cannot change what a result was judged against."""

    spec: Spec
    reference_source: str | None = None
    returns: Returns | None = None  # known once the reference has been tried

    @property
    def key(self) -> str:
        """Depends on what the spec means, not on its comments, its layout or its notes."""
        return digest(self.spec.model_dump_json(exclude=_unused_additions(self.spec)), self.reference_source or "")


def _unused_additions(model: BaseModel | dict[str, Any]) -> dict[str, Any]:
    """The places of the added keys that have their defaults, as pydantic's `exclude` takes them."""
    added = _ADDED_KEYS.get(type(model), ())
    places: dict[str, Any] = {}
    for name, value in dict(model).items():
        if isinstance(model, BaseModel) and name in added and value == type(model).model_fields[name].default:
            places[name] = True
        elif isinstance(value, BaseModel | dict) and (within := _unused_additions(value)):
            places[name] = within
    return places


class BaselinesRecord(Record):
    op: str
    work: dict[int, Work] = {}  # by workload, counted from 0
    timings: dict[str, dict[int, Timing]] = {}
    precision: dict[str, Precision] = {}
    inexact: dict[str, str] = {}  # how a baseline's values fall outside the tolerance that versions must keep
    absent: dict[str, str] = {}  # why a baseline has no times
    backward: "BaselinesRecord | None" = None  # the same for both passes together


class LateFailure(Model):
    verdict: Rejection
    reason: str
    failure: StoredFailure | None = None
    transient: bool = False  # a loaded machine could have caused it
    benchmark: str | None = None  # names the record that it overrules


class SelectRecord(Record):
    op: str
    state: State
    basis: Basis
    best: str | None = None
    ranking: list[str] = []  # the versions that passed, best first
    tied: list[str] = []  # those that cannot be told apart from the first
    missing: str | None = None  # what keeps the op from `end`
    leaders: list[str] = []  # those that were timed in turns
    head_to_head: dict[str, dict[int, Timing]] = {}  # the leaders, and versions whose times could not be compared
    baselines: dict[str, dict[int, Timing]] = {}  # timed in turns with the leaders
    absent: dict[str, str] = {}  # baselines that failed then
    failures: dict[str, LateFailure] = {}  # versions that failed while they were timed again
    contest: str | None = None  # a hash of who took part
    backward: "SelectRecord | None" = None  # the same for both passes together, among the versions that have both

    @model_validator(mode="after")
    def _names_only_what_passed(self) -> Self:
        if (self.state == "end") != (self.best is not None):
            raise ValueError("an op has a best version exactly when it is at its end")
        if self.failures.keys() & {self.best, *self.ranking, *self.head_to_head}:
            raise ValueError("a version that failed cannot hold a time or a rank")
        return self
