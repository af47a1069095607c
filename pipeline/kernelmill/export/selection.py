"""What an op's records say that its package should hold."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelmill.benchmark.ranking import cost_of, front_among
from kernelmill.errors import UsageError
from kernelmill.execution.cuda_cpp import needs_more_than_triton
from kernelmill.export.interface import identifier
from kernelmill.records.op import Behaviour, Returns, SpecRecord
from kernelmill.records.version import ValidateRecord, WriteRecord
from kernelmill.report.gather import OpResults, VersionResults
from kernelmill.report.summarise import summarise
from kernelmill.spec.binding import BATCH
from kernelmill.spec.inputs import FloatRange

Route = dict[str, Any]  # the fields of runtime.routes.Route


@dataclass(frozen=True)
class Selection:
    results: OpResults
    returns: Returns
    behaviour: Behaviour
    routes: list[Route]
    training_routes: list[Route]  # for calls that need gradients
    kernels: dict[str, VersionResults]  # by module
    most_elements: int  # in one input
    has_doubts: bool = False  # in any of the op's times: a loser may have lost by one

    @property
    def needs_torchs_numbers(self) -> bool:
        """Whether it is random, and a kernel's draws could not be repeated for a call that needs gradients."""
        return bool(self.behaviour.random) and self.behaviour.has_many_answers and not self.behaviour.is_mask

    @property
    def is_seeded(self) -> bool:
        return self.behaviour.random == "seeded" or self.behaviour.is_mask


def select_from(results: OpResults, study: Callable[[SpecRecord], Behaviour]) -> Selection:
    """Raises UsageError if the op has nothing to export."""
    summary, spec = summarise(results), results.plan.spec
    if summary.state != "end":
        raise UsageError(f"it is at `{summary.state}`: {summary.error or summary.missing}")
    tried = SpecRecord.read(results.plan.records["spec"])
    assert tried.returns
    modules: dict[str, str] = {}
    if not (routes := _routes(results, modules, lambda _: True)):
        raise UsageError("no version that needs only torch and Triton was judged on a workload")
    behaviour = study(tried)
    # A mask's own kernel is its backward pass. Autograd would not see the order in which scratch is used.
    may_train = not (behaviour.random or behaviour.is_mask or spec.mutates)
    training = _routes(results.with_backward, modules, lambda version: may_train and not version.summary.scratch)
    in_workloads = [math.prod(shape) for case in spec.workload_cases for shape in spec.shapes(case).values()]
    judged = [results.versions[route["version"]] for route in routes]
    judged += [results.with_backward.versions[route["version"]] for route in training]
    kernels = {module: results.versions[name] for name, module in modules.items()}
    most = max(min(map(_most_judged, judged)), *in_workloads)
    return Selection(results, tried.returns, behaviour, routes, training, kernels, most, summary.has_doubts)


def _routes(results: OpResults, modules: dict[str, str], may_serve: Callable[[VersionResults], bool]) -> list[Route]:
    """Adds to `modules` a name for each version that it picks."""
    if not results.selection:
        return []
    spec, ranked = results.plan.spec, {name: results.versions[name] for name in results.selection.ranking}
    field = {name: version for name, version in ranked.items() if _needs_only_triton(version) and may_serve(version)}
    eager = results.baselines.timings.get("eager", {}) if results.baselines else {}
    routes: list[Route] = []
    floats = [name for name, given in spec.scalars.items() if isinstance(given, FloatRange)]  # they choose no route
    for index, case in enumerate(spec.workload_cases):
        if not (costs := {name: version.costs[index] for name, version in field.items() if index in version.costs}):
            continue
        best = front_among(costs, results.selection.leaders)[0]
        benchmark = field[best].benchmark
        assert benchmark
        routes.append(
            {
                "sizes": case.axes | ({BATCH: math.prod(case.batch)} if spec.batched else {}),
                "dtype": case.dtype,
                "scalars": {name: value for name, value in case.scalars.items() if name not in floats},
                "version": best,
                "module": modules.setdefault(best, identifier(best, ["reference", *modules.values()])),
                "config": benchmark.configs.get(index),
                "beats_torch": index not in eager or costs[best].beats(cost_of(eager[index])),
                "keeps_scratch": bool(field[best].summary.scratch),
            }
        )
    return routes


def _needs_only_triton(version: VersionResults) -> bool:
    written, source = version.records["write"], version.source.encode()
    assert isinstance(written, WriteRecord)
    return not needs_more_than_triton(source, written.requires)


def _most_judged(version: VersionResults) -> int:
    judged = version.records["validate"]
    assert isinstance(judged, ValidateRecord) and judged.coverage
    return judged.coverage.most_elements
