"""One whole validation of one kernel file: of its forward pass, or on a harness `with_backward`, of both passes."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from kernelmill.errors import KernelFault, NothingToDifferentiate, OutOfTime, RefusedCase, SpecError
from kernelmill.execution.worker.backward import RECIPE, UPSTREAM, forward_only
from kernelmill.execution.worker.handle import Worker
from kernelmill.records.version import Coverage
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.loader import spec_path
from kernelmill.verify.cases.backward import with_backward
from kernelmill.verify.cases.paths import on_rare_paths
from kernelmill.verify.cases.scans import with_slow_decays
from kernelmill.verify.cases.schedule import (
    ORDINARY_ELEMENTS,
    SMALL,
    other_paths,
    schedule,
    small_case,
    still_allowed,
)
from kernelmill.verify.cases.sizes import cost, fits, scaled_down
from kernelmill.verify.cases.values import NAN, UNUSED_NAN
from kernelmill.verify.compile_ahead import compiling_ahead, spare_cores
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.huge import in_chunks, releasing, try_far_ends
from kernelmill.verify.leniency import Axes, excuses, narrower_spec, plainer
from kernelmill.verify.sanitizing import sample_to_sanitize, sanitizing_ahead
from kernelmill.verify.tolerance.bias import bias_over
from kernelmill.verify.validator import PassedCall, Validator

Refusals = list[tuple[Case, KernelFault | SpecError]]

_STRESS_EVERY = 10
_COMPILED_ELEMENTS = 2**27  # a launcher may fill or copy tensors of this size on the CPU


class Validation:
    def __init__(self, harness: Harness, kernel: Kernel, seed: int, kept: Sequence[Case] = ()) -> None:
        self._harness, self._kernel, self._seed = harness, kernel, seed
        self._plan = schedule(harness.spec, harness.budget, seed)
        self._small = small_case(harness.spec, harness.budget)
        if self._small.backward:
            with harness.working(self._small):
                outputs = harness.reference.inputs(self._small)[RECIPE]["used"]
            self._plan = with_backward(self._plan, harness.spec, harness.budget, outputs, seed)
        self._kept = still_allowed(harness.spec, kept, harness.budget)
        self._passed: list[PassedCall] = []
        self._may_sanitize = threading.Event()
        self._checks: list[str] = []
        self._not_covered = [*self._plan.not_covered, *harness.device.blind_spots]
        self._too_large: list[Case] = []
        self._too_slow: list[str] = []
        self._unsuitable: list[str] = []  # the cases that the reference does not take
        self._refused: Refusals = []
        self._picky: list[Axes] = []  # with other sizes along these, the launcher has taken a case that it refused
        self.failing_case: Case | None = None  # None also if it failed in a way that judging a case would not show

    @property
    def passed_cases(self) -> list[Case]:
        return [call.case for call in self._passed]

    def run(self) -> Coverage:
        """Raises KernelFault unless the kernel is right on everything that could be tried."""
        harness, plan = self._harness, self._plan
        cases = self._compilable(
            [*plan.steps, *plan.generated, *plan.special, *plan.workloads.values(), *plan.extremes]
        )
        # A second try wants a quiet host, and the sanitizer's thread would wait for the device for ever.
        is_alone = harness.device.lock.is_held
        helpers = spare_cores() if harness.device.compiles and not is_alone else 0
        with compiling_ahead(harness, self._kernel, cases, helpers), contextlib.ExitStack() as stack:
            sanitized = None
            if not harness.device.has_clock:  # compiling needs no oracle, so another core can do it meanwhile
                thread, compiler = stack.enter_context(ThreadPoolExecutor(1)), harness.kernel(self._kernel, "compile")
                stack.callback(compiler.kill)
                compiled = None if is_alone else thread.submit(self._compile, compiler)
            elif helpers and not harness.environment.without_sanitizer:
                sample = sample_to_sanitize(harness, plan.generated)
                ahead = sanitizing_ahead(harness, self._kernel, sample, self._may_sanitize)
                sanitized = sample, stack.enter_context(ahead)
            workloads = self._judge_all()
            if plan.tall:
                self._judge_tall(plan.tall)
            self.failing_case = None
            if fault := bias_over((call.case.dtype, call.biases) for call in self._passed if not call.zeros_would_pass):
                raise fault
            if harness.device.has_clock:
                self._sanitize(sanitized)
            else:
                count, refused = compiled.result() if compiled else self._compile(compiler)
                self._refused += refused
                self._checks.append(f"the bounds of every load and store; {count} cases compiled for sm_90")
            self._checks += try_far_ends(harness, self._kernel, self._too_large)
        return self._coverage(workloads)

    def run_quickly(self) -> Coverage:
        """Only the small cases, each called once."""
        spec = self._harness.spec
        with self._harness.kernel(self._kernel) as worker:
            validator = Validator(self._harness, worker)
            small = [case for case in (*self._plan.generated, *self._plan.special) if fits(spec, case, SMALL)]
            for case in *self._kept, self._small, *small:
                self._put(validator, case)
        return self._coverage({})

    def _judge_all(self) -> dict[int, PassedCall | None]:
        """Returns the workloads' calls."""
        harness, plan = self._harness, self._plan
        with contextlib.ExitStack() as worker_scope:
            worker = worker_scope.enter_context(harness.kernel(self._kernel))
            validator = Validator(harness, worker)
            if harness.example:
                self._judge_example(validator, harness.example.case)
            for at, case in enumerate(plan.steps):  # any config that has won for the short one may serve the long one
                self._judge(validator, case, repeated=False, each_config=at % 2 == 1)
            for case in *self._kept, self._small:
                self._judge(validator, case, stressed=True)
            for at, case in enumerate(plan.generated, 1 - len(plan.generated)):
                self._judge(validator, case, stressed=at % _STRESS_EVERY == 0)
            small = self._drawn(self._small)
            decaying = with_slow_decays(
                harness.spec, plan.steps[1::2], small.outline.operators if small else (), self._seed
            )
            for case in *plan.special, *decaying:
                self._judge(validator, case, repeated=False)
            # The largest comes first: shared memory that has been outgrown stays until the worker ends.
            order = sorted(plan.workloads, key=lambda at: -harness.blank_staging(plan.workloads[at]).size)
            workloads = {at: self._judge(validator, plan.workloads[at], stressed=True) for at in order}
            reached = [(call.case, call.kernels) for call in self._passed]
            ordinary = replace(harness.budget, elements=min(harness.budget.elements, ORDINARY_ELEMENTS))
            for case in on_rare_paths(harness.spec, reached, ordinary, self._seed):
                self._judge(validator, case, repeated=False)
            if plan.extremes:
                with harness.device.lock.roomy(), releasing(harness), worker_scope:
                    self._judge_extremes(validator)
                    harness.note_scratch(worker)
            else:
                harness.note_scratch(worker)
        return dict(sorted(workloads.items()))

    def _judge_example(self, validator: Validator, whole: Case) -> None:
        """Where the device is too slow for all of it, the launcher at least has to take it."""
        harness = self._harness
        small = scaled_down(harness.spec, whole, harness.budget)
        if small != whole and not harness.device.has_clock:
            with harness.kernel(self._kernel, "compile") as compiler, harness.naming(whole):
                compiler.ask(harness.stage(whole).request("compile"))
        if not (small and self._put(validator, small)) and small != whole:
            self._put(validator, whole)

    def _judge(self, validator: Validator, case: Case, *, repeated: bool = True, **depth: bool) -> PassedCall | None:
        harness = self._harness
        others = plainer(case, harness.example.case, self._picky) if harness.example else ()
        for other, axes in itertools.chain([(case, ())], others):
            if other is not case and (harness.spec.objection(other) or not fits(harness.spec, other, harness.budget)):
                continue
            refusals, each = len(self._refused), other
            passed = self._put(validator, each, None, repeated=repeated, **depth)
            if len(self._refused) == refusals:
                self._picky += [axes] * (axes not in self._picky)
                break
        else:
            self._insist_on_upstream_layout(validator, each)
        return passed if each.axes == case.axes else None

    def _insist_on_upstream_layout(self, validator: Validator, refused: Case) -> None:
        """The caller has no say in it, so no spec could leave it out."""
        error, dense = self._refused[-1][1], refused.model_copy(update={"layouts": forward_only(refused.layouts)})
        if UPSTREAM in refused.layouts and isinstance(error, KernelFault) and self._put(validator, dense):
            self.failing_case = refused
            raise error

    def _put(
        self, validator: Validator, case: Case, batch_axes: Sequence[str] | None = None, **depth: bool
    ) -> PassedCall | None:
        with self._excusing(case, self._refused):
            if not (drawn := self._drawn(case, batch_axes)):
                return None
            self.failing_case = drawn.case
            try:
                self._passed.append(validator.judge(drawn, **depth))
                self._may_sanitize.set()
                return self._passed[-1]
            except OutOfTime as error:
                self._too_slow.append(f"{self._harness.describe(drawn.case)}: {error}")
                validator.start_over()
        return None

    def _drawn(self, case: Case, batch_axes: Sequence[str] | None = None) -> DrawnCase | None:
        """None if it was there for a NaN that it cannot have, or if the reference does not take it."""
        has_nan = not {NAN, UNUSED_NAN}.isdisjoint(case.ranges.values())
        if has_nan and self._harness.reference.has_check:
            return None
        try:
            drawn = DrawnCase(self._harness, case, batch_axes)
        except NothingToDifferentiate:
            return None
        except RefusedCase as error:
            if case in (self._small, *self._plan.workloads.values()):
                raise
            self._unsuitable.append(f"{self._harness.describe(case)}: {error}")
            return None
        return None if has_nan and {NAN, UNUSED_NAN}.isdisjoint(drawn.case.ranges.values()) else drawn

    @contextlib.contextmanager
    def _excusing(self, case: Case, refused: Refusals) -> Iterator[None]:
        try:
            yield
        except (KernelFault, SpecError) as error:
            if not excuses(self._harness.example, case, error):
                raise
            refused.append((case, error.with_traceback(None)))

    def _refusals(self) -> list[str]:
        """One for each line of the launcher that has refused cases."""
        by_line: dict[str | None, list[KernelFault]] = {}
        for fault in (error for _, error in self._refused if isinstance(error, KernelFault)):
            by_line.setdefault(fault.failure.source, []).append(fault)
        return [f"{len(faults)} cases that it refuses, such as {faults[0].reason}" for faults in by_line.values()]

    def _judge_extremes(self, validator: Validator) -> None:
        harness, huge = self._harness, []
        for case in self._plan.extremes:
            if fits(harness.spec, case, harness.budget):
                self._put(validator, case)
            else:
                huge.append(case)
        for case in sorted(huge, key=lambda case: -harness.blank_staging(case).size):
            if chunked := in_chunks(harness, case):
                self._put(validator, chunked.judged, chunked.batch_axes)
                for other in chunked.only_launched:
                    self.failing_case = other
                    with self._excusing(other, self._refused):
                        validator.launch(other)
            else:
                self._too_large.append(case)
                self._not_covered.append(f"{harness.describe(case)}, for want of room or time")

    def _judge_tall(self, case: Case) -> None:
        """With each choice of scalars. Few kernels get through it, and one that does not is not at fault."""
        harness = self._harness
        variants = [variant for variant in other_paths(harness.spec, case) if not variant.layouts]
        try:
            with harness.kernel(self._kernel) as worker:
                for case in variants:
                    self.failing_case = case
                    with self._excusing(case, self._refused):
                        if drawn := self._drawn(case):
                            self._passed.append(Validator(harness, worker).judge(drawn))
        except (OutOfTime, KernelFault) as error:
            if isinstance(error, KernelFault) and error.verdict != "timeout":
                raise
            self._not_covered.append(f"{harness.describe(case)}, for want of time")

    def _sanitize(self, ahead: tuple[list[Case], Callable[[], bool]] | None) -> None:
        harness = self._harness
        if why := harness.environment.without_sanitizer:
            self._not_covered.append(f"a run under compute-sanitizer ({why})")
            return
        is_picky = self._refused or self._unsuitable  # and a refusal ends the tool
        cases = sample_to_sanitize(harness, self.passed_cases if is_picky else self._plan.generated)
        if not (ahead and ahead[0] == cases and ahead[1]()):
            with harness.kernel(self._kernel, "sanitize", patient=True) as worker:
                for case in cases:
                    with self._excusing(case, self._refused), contextlib.suppress(RefusedCase):
                        harness.launch(worker, case, "exact")
        self._checks.append(f"{len(cases)} cases under compute-sanitizer")

    def _compile(self, compiler: Worker) -> tuple[int, Refusals]:
        """The interpreter accepts code that the compiler refuses, and grids that a GPU would not launch."""
        harness, generated = self._harness, self._plan.generated
        cases = [self._small.model_copy(update={"dtype": dtype}) for dtype in harness.spec.dtypes]
        cases += generated[:1]  # a size of 1 is compiled as a constant
        cases += self._compilable(self._plan.extremes)
        refused: Refusals = []
        with compiler:
            for case in cases:
                with self._excusing(case, refused):
                    harness.compile(compiler, case)
            harness.note_scratch(compiler)
        return len(cases), refused

    def _compilable(self, cases: Sequence[Case]) -> list[Case]:
        return [case for case in cases if cost(self._harness.spec, case).elements <= _COMPILED_ELEMENTS]

    def _coverage(self, workloads: dict[int, PassedCall | None]) -> Coverage:
        if not self._passed and not self._too_slow:
            raise self._refused[0][1]
        if not self._passed:
            raise KernelFault("needs-gpu", f"every case is too slow here, such as {self._too_slow[0]}")
        cases = [passed.case for passed in self._passed if not passed.zeros_would_pass]
        if not cases:
            op = self._harness.spec.op
            raise SpecError(f"{spec_path(op)}: zeros would pass every case, so the reference proves nothing")
        hollow = [
            f"workload {at + 1}, which zeros would pass"
            for at, call in workloads.items()
            if call and call.zeros_would_pass
        ]
        slow = [f"{len(self._too_slow)} cases that are too slow here, such as {first}" for first in self._too_slow[:1]]
        unsuitable = [
            f"{len(self._unsuitable)} cases that the reference refuses, such as {first}"
            for first in self._unsuitable[:1]
        ]
        arithmetic = sorted({name for call in self._passed for name in call.arithmetic})
        return Coverage(
            cases=len(cases),
            dtypes=sorted({case.dtype for case in cases}),
            sizes={axis: sorted({case.axes[axis] for case in cases}) for axis in cases[0].axes},
            ranges=sorted({within for case in cases for within in case.ranges.values()}),
            layouts=sorted({layout for case in cases for layout in case.layouts.values()}),
            most_elements=int(max(cost(self._harness.spec, case).elements for case in cases)),
            checks=self._checks,
            workloads=[index for index, passed in workloads.items() if passed and not passed.zeros_would_pass],
            refusals=self._refusals(),
            arithmetic=arithmetic,
            narrower_spec=narrower_spec(
                [case for case, error in self._refused if isinstance(error, KernelFault)],
                self.passed_cases,
                arithmetic,
            ),
            not_covered=self._not_covered + hollow + slow + unsuitable,
            tolerance_used=round(max(passed.tolerance_used for passed in self._passed), 3),
        )
