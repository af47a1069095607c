"""One whole validation of one kernel file."""

import contextlib
import gc
import math
import statistics
import traceback
from collections.abc import Iterator, Sequence

from kernelmill.candidate.handle import Candidate
from kernelmill.errors import KernelFault, OutOfTime, SpecError
from kernelmill.judge.cases import INT32_ELEMENTS, other_paths, schedule, small_case
from kernelmill.judge.chunks import usable_batch_axes
from kernelmill.judge.compare import biased
from kernelmill.judge.compile_ahead import compiling_ahead, spare_cores
from kernelmill.judge.rig import Rig, Subject
from kernelmill.judge.sizes import cost, fits, resized
from kernelmill.judge.trial import Examiner, Question, Trial
from kernelmill.records.version import Coverage
from kernelmill.spec.case import Case
from kernelmill.workspace.plan import spec_path

_STRESS_EVERY = 10
_FEWEST_FOR_A_BIAS = 8
_SANITIZED_CASES, _SANITIZED_ELEMENTS = 16, 2**18
_COMPILED_ELEMENTS = 2**27  # a launcher may fill or copy tensors of this size on the CPU


class Examination:
    def __init__(self, rig: Rig, subject: Subject, seed: int, kept: Sequence[Case] = ()) -> None:
        self._rig, self._subject = rig, subject
        self._plan = schedule(rig.spec, rig.device.budget, seed)
        self._small = small_case(rig.spec, rig.device.budget)
        self._kept = [case for case in kept if fits(rig.spec, case, rig.device.budget)]
        self._trials: list[Trial] = []
        self._checks: list[str] = []
        self._not_covered = [*self._plan.not_covered, *rig.device.blind_spots]
        self._too_slow: list[str] = []
        self.failing_case: Case | None = None  # None also if it failed in a way that judging a case would not show

    def run(self) -> Coverage:
        """Raises KernelFault unless the kernel is right on everything that could be tried."""
        rig, plan = self._rig, self._plan
        cases = self._compilable([*plan.generated, *plan.workloads.values(), *plan.extremes])
        helpers = spare_cores() if rig.device.compiles else 0
        with compiling_ahead(rig, self._subject, cases, helpers), contextlib.ExitStack() as stack:
            sanitized = None
            if helpers and not rig.environment.without_sanitizer:  # it is no fork, and takes seconds to import torch
                sanitized = stack.enter_context(contextlib.closing(rig.kernel(self._subject, "sanitize")))
            workloads = self._judge_all()
            if plan.tall:
                self._judge_tall(plan.tall)
            self.failing_case = None
            self._check_bias()
            if rig.device.has_clock:
                self._sanitize(sanitized)
            else:
                self._compile()
                self._try_far_ends()
        return self._coverage(workloads)

    def _judge_all(self) -> dict[int, Trial | None]:
        """Returns the workloads' trials."""
        rig, plan = self._rig, self._plan
        with contextlib.ExitStack() as candidate_scope:
            candidate = candidate_scope.enter_context(rig.kernel(self._subject))
            examiner = Examiner(rig, candidate)
            for case in *self._kept, self._small:
                self._judge(examiner, case, stressed=True)
            for at, case in enumerate(plan.generated, 1 - len(plan.generated)):
                self._judge(examiner, case, stressed=at % _STRESS_EVERY == 0)
            workloads = {index: self._judge(examiner, case, stressed=True) for index, case in plan.workloads.items()}
            if plan.extremes:
                with rig.device.lock.roomy(), self._releasing(), candidate_scope:
                    self._judge_extremes(examiner)
                    rig.note_scratch(candidate)
            else:
                rig.note_scratch(candidate)
        return workloads

    def _judge(self, examiner: Examiner, case: Case, *, stressed: bool) -> Trial | None:
        return self._put(examiner, Question(self._rig, case), repeated=True, stressed=stressed)

    def _put(self, examiner: Examiner, question: Question, **depth: bool) -> Trial | None:
        self.failing_case = question.case
        try:
            self._trials.append(examiner.judge(question, **depth))
        except OutOfTime as error:
            self._too_slow.append(f"{self._rig.describe(question.case)}: {error}")
            examiner.start_over()
            return None
        return self._trials[-1]

    def _judge_extremes(self, examiner: Examiner) -> None:
        rig, budget = self._rig, self._rig.device.budget
        for case in self._plan.extremes:
            batch_axes = [
                axis
                for axis in usable_batch_axes(rig.spec, rig.separable_axes(case))
                if cost(rig.spec, resized(case, {axis: rig.spec.limits[axis].multiple_of})).elements <= budget.elements
            ]  # one row can be too large by itself
            if fits(rig.spec, case, budget):
                self._put(examiner, Question(rig, case))
            elif batch_axes and not rig.reference.has_check and self._chunked_bytes(case) <= budget.chunked_bytes:
                self._put(examiner, Question(rig, case, batch_axes))
            else:
                self._not_covered.append(f"{rig.describe(case)}, for want of room or time")

    def _judge_tall(self, case: Case) -> None:
        """With each choice of scalars. Few kernels get through it, and one that does not is not at fault."""
        rig, variants = self._rig, [variant for variant in other_paths(self._rig.spec, case) if not variant.layouts]
        try:
            with rig.kernel(self._subject) as candidate:
                for case in variants:
                    self.failing_case = case
                    self._trials.append(Examiner(rig, candidate).judge(Question(rig, case)))
        except (OutOfTime, KernelFault) as error:
            if isinstance(error, KernelFault) and error.verdict != "timeout":
                raise
            self._not_covered.append(f"{rig.describe(case)}, for want of time")

    def _chunked_bytes(self, case: Case) -> float:
        """Two copies of each input, four of an output like the largest input, and that one drawn in float32."""
        sizes = [
            math.prod(shape) * self._rig.dtype_of(n, case).itemsize for n, shape in self._rig.spec.shapes(case).items()
        ]
        return 2 * sum(sizes) + 4 * max(sizes) + 4 * cost(self._rig.spec, case).elements

    @contextlib.contextmanager
    def _releasing(self) -> Iterator[None]:
        """The next job to take its turn at the device's memory must find it free."""
        try:
            yield
        except BaseException as error:
            link: BaseException | None = error
            while link:  # its frames hold the inputs
                traceback.clear_frames(link.__traceback__)
                link = link.__context__
            raise
        finally:
            gc.collect()
            self._rig.exchange.release()
            self._rig.device.release_memory()

    def _check_bias(self) -> None:
        """A result of a few values cannot show a bias, but many such results can."""
        pooled: dict[tuple[str, int], list[float]] = {}
        for trial in self._trials:
            for output, bias in enumerate([] if trial.zeros_would_pass else trial.biases):
                pooled.setdefault((trial.case.dtype, output), []).append(bias)
        for (dtype, _), biases in pooled.items():
            if len(biases) >= _FEWEST_FOR_A_BIAS and abs(bias := statistics.fmean(biases)) > 1:
                raise KernelFault("wrong", f"over {len(biases)} cases in {dtype}: {biased(bias)}", symptom="values")

    def _sanitize(self, started: Candidate | None) -> None:
        rig = self._rig
        if why := rig.environment.without_sanitizer:
            self._not_covered.append(f"a run under compute-sanitizer ({why})")
            return
        small = [case for case in self._plan.generated if cost(rig.spec, case).elements <= _SANITIZED_ELEMENTS]
        cases = small[:: max(len(small) // _SANITIZED_CASES, 1)]
        with started or rig.kernel(self._subject, "sanitize") as candidate:
            for case in cases:
                rig.launch(candidate, case, "exact")
        self._checks.append(f"{len(cases)} cases under compute-sanitizer")

    def _compile(self) -> None:
        """The interpreter accepts code that the compiler refuses, and grids that a GPU would not launch."""
        rig, generated = self._rig, self._plan.generated
        cases = [self._small.model_copy(update={"dtype": dtype}) for dtype in rig.spec.dtypes]
        cases += generated[:1]  # a size of 1 is compiled as a constant
        cases += self._compilable(self._plan.extremes)
        with rig.kernel(self._subject, "compile") as candidate:
            for case in cases:
                rig.compile(candidate, case)
            rig.note_scratch(candidate)
        self._checks.append(f"the bounds of every load and store; {len(cases)} cases compiled for sm_90")

    def _compilable(self, cases: Sequence[Case]) -> list[Case]:
        return [case for case in cases if cost(self._rig.spec, case).elements <= _COMPILED_ELEMENTS]

    def _try_far_ends(self) -> None:
        rig = self._rig
        for case in self._plan.extremes:
            if cost(rig.spec, case).elements > INT32_ELEMENTS:
                with rig.kernel(self._subject, "far_end") as candidate:
                    for variant in other_paths(rig.spec, case):
                        try:
                            rig.try_far_end(candidate, variant)
                        except OutOfTime:
                            candidate.reload()
                        else:
                            self._checks.append(f"the last offsets of {rig.describe(variant)}")

    def _coverage(self, workloads: dict[int, Trial | None]) -> Coverage:
        if not self._trials:
            raise KernelFault("unsupported", f"needs a GPU: every case is too slow here, such as {self._too_slow[0]}")
        cases = [trial.case for trial in self._trials if not trial.zeros_would_pass]
        if not cases:
            op = self._rig.spec.op
            raise SpecError(f"{spec_path(op)}: zeros would pass every case, so the reference proves nothing")
        hollow = [
            f"workload {at + 1}, which zeros would pass" for at, t in workloads.items() if t and t.zeros_would_pass
        ]
        slow = [f"{len(self._too_slow)} cases that are too slow here, such as {first}" for first in self._too_slow[:1]]
        return Coverage(
            cases=len(cases),
            dtypes=sorted({case.dtype for case in cases}),
            sizes={axis: sorted({case.axes[axis] for case in cases}) for axis in cases[0].axes},
            ranges=sorted({within for case in cases for within in case.ranges.values()}),
            layouts=sorted({layout for case in cases for layout in case.layouts.values()}),
            most_elements=int(max(cost(self._rig.spec, case).elements for case in cases)),
            checks=self._checks,
            workloads=[index for index, trial in workloads.items() if trial and not trial.zeros_would_pass],
            not_covered=self._not_covered + hollow + slow,
            tolerance_used=round(max(trial.tolerance_used for trial in self._trials), 3),
        )
