"""What an op's records say that its package should hold."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelmill.benchmark.phrases import workload_in_words
from kernelmill.benchmark.ranking import front_among
from kernelmill.errors import UsageError
from kernelmill.execution.cuda_cpp import needs_more_than_triton
from kernelmill.export.interface import identifier
from kernelmill.export.runtime.regions import Features, Regions, features_of, layout_of
from kernelmill.records.op import Behaviour, Returns, SpecRecord
from kernelmill.records.version import ValidateRecord, WriteRecord
from kernelmill.report.gather import OpResults, VersionResults
from kernelmill.report.summarise import summarise
from kernelmill.spec.binding import BATCH
from kernelmill.spec.case import Case
from kernelmill.spec.expression import names_in
from kernelmill.spec.inputs import Choice, FloatRange
from kernelmill.verify.cases.layouts import DENSE, place

Route = dict[str, Any]  # the fields of runtime.routes.Route


@dataclass(frozen=True)
class Selection:
    results: OpResults
    returns: Returns
    behaviour: Behaviour
    routes: list[Route]  # those of the workloads; then their versions' defaults, where a workload has a config
    training_routes: list[Route]  # for calls that need gradients
    kernels: dict[str, VersionResults]  # by module
    most_elements: int  # in one input
    is_noisy: bool = False  # in any of the op's times: a loser may have lost by one
    regions: Mapping[tuple[bool, bool], Regions] = field(default_factory=dict)  # by training, and in a CUDA graph

    @property
    def needs_torchs_numbers(self) -> bool:
        """Whether it is random, and a kernel's draws could not be repeated for a call that needs gradients."""
        return bool(self.behaviour.random) and self.behaviour.has_many_answers and not self.behaviour.is_mask

    @property
    def is_seeded(self) -> bool:
        return self.behaviour.random == "seeded" or self.behaviour.is_mask

    @property
    def is_autotuned(self) -> bool:
        compiled = [kernels for version in self.kernels.values() for kernels in version.compiled.values()]
        return any(kernel.autotuned for kernels in compiled for kernel in kernels)

    def distinct_routes(self, training: bool) -> list[int]:
        """The places of those that run different code."""
        routes = list(enumerate(self.training_routes if training else self.routes))
        return sorted({_code_of(route): at for at, route in reversed(routes)}.values())

    def features_at(self, case: Case, strides: Mapping[str, Sequence[int]] | None = None) -> Features:
        """As the exported code finds them in a call. Without `strides` the inputs lie as the case says."""
        spec = self.results.plan.spec
        shapes, declared = spec.shapes(case), [tensor.shape for tensor in spec.tensors.values()]
        told = {name for shape in declared for extent in shape if extent != BATCH for name in names_in(extent)}
        sizes = {axis: size for axis, size in case.axes.items() if axis in told}
        sizes |= {BATCH: math.prod(case.batch)} if spec.batched else {}
        choices = [name for name, given in spec.varying.items() if isinstance(given, Choice) and given.levels[1:]]
        if strides is None:
            strides = {
                name: place(tensor, shapes[name], case.layouts.get(name, DENSE)).strides
                for name, tensor in spec.tensors.items()
            }
        layouts = {
            name: layout_of(shapes[name], strides[name]) if name in strides else "absent"
            for name, tensor in spec.tensors.items()
            if tensor.layout in ("any", "rows")
        }
        return features_of(sizes, declared, case.dtype, {name: case.scalars[name] for name in choices}, layouts)

    def table(self) -> dict[str, str]:
        """By workload, what it runs by default."""
        found = {}
        for training, routes in (False, self.routes), (True, self.training_routes):
            for case in self.results.plan.spec.workload_cases if routes else ():
                regions = self.regions.get((training, False))
                at = regions.route_for(self.features_at(case)) if regions else None
                runs = _in_words(routes[at]) if isinstance(at, int) else "torch"
                name = workload_in_words(case) + ", with gradients" * training
                found[name] = "a kernel" if self.is_seeded and not self.needs_torchs_numbers else runs
        return found


def select_from(results: OpResults, study: Callable[[SpecRecord], Behaviour], *, unfinished: bool = False) -> Selection:
    """Raises UsageError if the op has nothing to export."""
    summary, spec = summarise(results), results.plan.spec
    has_winner = summary.state == "write" and bool(results.selection and results.selection.ranking)
    if summary.state != "end" and not (unfinished and has_winner):
        way_out = "; --unfinished exports it anyway" * has_winner
        raise UsageError(f"it is at `{summary.state}`: {summary.error or summary.missing}{way_out}")
    tried = SpecRecord.read(results.plan.records["spec"])
    assert tried.returns
    modules: dict[str, str] = {}
    if not (routes := _routes(results, modules, lambda _: True)):
        raise UsageError("no version that needs only torch and Triton was judged on a workload")
    behaviour = study(tried)
    # A mask's own kernel is its backward pass. Autograd would not see the order in which scratch is used.
    may_train = not (behaviour.random or behaviour.is_mask or spec.mutates)
    training = _routes(results.with_backward, modules, lambda version: may_train and not version.summary.scratch)
    judged = [results.versions[route["version"]] for route in routes]
    judged += [results.with_backward.versions[route["version"]] for route in training]
    kernels = {module: results.versions[name] for name, module in modules.items()}
    sizes = [max(map(math.prod, spec.shapes(case).values())) for case in spec.workload_cases]
    most = max(min(map(_most_judged, judged)), *sizes)
    for own in filter(None, (summary, summary.with_backward if training else None)):
        most = min(
            [most, *(size - 1 for size, entry in zip(sizes, own.workloads, strict=False) if entry in own.unranked)]
        )
    return Selection(results, tried.returns, behaviour, routes, training, kernels, most, summary.has_doubts)


def _routes(results: OpResults, modules: dict[str, str], may_serve: Callable[[VersionResults], bool]) -> list[Route]:
    """Adds to `modules` a name for each version that it picks."""
    if not results.selection:
        return []
    spec, ranked = results.plan.spec, {name: results.versions[name] for name in results.selection.ranking}
    able = {name: version for name, version in ranked.items() if _needs_only_triton(version) and may_serve(version)}
    routes: list[Route] = []
    floats = [name for name, given in spec.scalars.items() if isinstance(given, FloatRange)]  # they choose no route
    for index, case in enumerate(spec.workload_cases):
        if not (costs := {name: version.costs[index] for name, version in able.items() if index in version.costs}):
            continue
        best = front_among(costs, results.selection.leaders)[0]
        benchmark = able[best].benchmark
        assert benchmark
        routes.append(
            {
                "sizes": case.axes | ({BATCH: math.prod(case.batch)} if spec.batched else {}),
                "dtype": case.dtype,
                "scalars": {name: value for name, value in case.scalars.items() if name not in floats},
                "version": best,
                "module": modules.setdefault(best, identifier(best, ["reference", *modules.values()])),
                "config": benchmark.configs.get(index),
                "keeps_scratch": bool(able[best].summary.scratch),
            }
        )
    codes = set(map(_code_of, routes))
    defaults = {route["module"]: route | {"config": None} for route in routes}
    return routes + [route for route in defaults.values() if _code_of(route) not in codes]


def _code_of(route: Route) -> tuple[Any, ...]:
    return (route["module"],) if route["config"] is None else (route["module"], route["config"], route["dtype"])


def _in_words(route: Route) -> str:
    return str(route["version"]) + ("" if route["config"] is None else f", config {route['config']}")


def _needs_only_triton(version: VersionResults) -> bool:
    written, source = version.records["write"], version.source.encode()
    assert isinstance(written, WriteRecord)
    return not needs_more_than_triton(source, written.requires)


def _most_judged(version: VersionResults) -> int:
    judged = version.records["validate"]
    assert isinstance(judged, ValidateRecord) and judged.coverage
    return judged.coverage.most_elements
