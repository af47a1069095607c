"""One op set up on one device: its reference, the shared memory, and workers to put cases to."""

import contextlib
import copy
import gc
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from kernelmill.errors import KernelFault, MachineFault, OutOfTime
from kernelmill.execution.devices import open_device
from kernelmill.execution.devices.base import Budget, Condition
from kernelmill.execution.process import watchdog
from kernelmill.execution.worker.backward import RECIPE
from kernelmill.execution.worker.handle import Worker
from kernelmill.execution.worker.messages import Load, Mode
from kernelmill.records.environment import DeviceKind, EnvironmentRecord
from kernelmill.records.measurement import Chip, CompiledKernel, Timing
from kernelmill.records.op import SpecRecord
from kernelmill.spec.case import ABSENT, Backward, Case
from kernelmill.spec.example import Example
from kernelmill.spec.inputs import DType
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.model import REFERENCE_FILE, BackwardSpec
from kernelmill.verify.cases.schedule import small_case
from kernelmill.verify.cases.sizes import is_large, is_row_wise, scaled_down
from kernelmill.verify.cases.wording import in_words
from kernelmill.verify.memory import Exchange, Staging, lay_out
from kernelmill.verify.oracle.chunks import separable_axes
from kernelmill.verify.oracle.reference import Inputs, Reference
from kernelmill.verify.oracle.upstream import trained_in

_PATIENCE = 10  # how many times the time limit a call may take under torch.compile or compute-sanitizer
_ROOM = 4  # likewise for memory, and where a launcher that is only compiled makes full-size tensors on the host


class Harness:
    def __init__(
        self,
        environment: EnvironmentRecord,
        snapshot: SpecRecord,
        kind: DeviceKind | None = None,
        example: Example | None = None,
    ) -> None:
        self.environment, self.snapshot, self.spec = environment, snapshot, snapshot.spec
        self.device = open_device(kind or environment.platform.kind)
        if not kind and self.device.model != environment.platform.name:
            raise MachineFault(
                f"this job was given an {self.device.model}, but the run is for an {environment.platform.name}: "
                "ask the scheduler for that model alone, as with `gres: gpu:h200:1` in the Slurm profile"
            )
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        with self.device.lock.shared():
            self.reference = Reference(snapshot, self.device.torch_device, example)
        self.exchange = Exchange(self.device, self.spec)
        self.example = example
        self.files: dict[str, bytes] = {}  # that belong beside the record, by name
        self.failed_cases: list[Case] = []
        self.scratch: set[str] = set()  # what kernels have been seen to keep between calls
        self._separable: dict[str, list[str]] = {}

    @property
    def budget(self) -> Budget:
        """With a backward pass the oracle needs more of a GPU's memory, and the interpreter more time for matmuls."""
        budget = self.device.budget
        if not isinstance(self.spec, BackwardSpec):
            return budget
        if self.device.compiles:
            return replace(budget, elements=budget.elements / 2)
        return budget if is_row_wise(self.spec) else replace(budget, volume=budget.volume / 2, rows=budget.rows / 4)

    def with_backward(self) -> "Harness":
        """The same, where each workload and the example have a backward pass."""
        both = copy.copy(self)
        both.spec = BackwardSpec.of(self.spec)
        if self.example:
            both.example = replace(self.example, case=self.example.case.model_copy(update={"backward": Backward()}))
        return both

    def for_far_ends(self) -> "Harness":
        """The same with Triton's interpreter as its device, which sees every address. It can draw no inputs."""
        other = copy.copy(self)
        other.device = open_device("interpreter")
        return other

    def only_in(self, dtype: DType) -> "Harness":
        """The same for one of its dtypes. Every workload stays, in that dtype, so sizes reach as far as before."""
        whole, narrow = self.spec.model_dump(by_alias=True), copy.copy(self)
        workloads = [workload | {"dtype": dtype} for workload in whole["workloads"]]
        narrow.spec = type(self.spec).model_validate(whole | {"dtypes": [dtype], "workloads": workloads})
        return narrow

    def separable_axes(self, case: Case) -> list[str]:
        """They depend on the case's scalars, such as a `dim`."""
        key = repr(case.scalars)
        if key not in self._separable:
            small = small_case(self.spec, self.budget).model_copy(update={"scalars": case.scalars, "backward": None})
            with self.device.lock.shared():
                self._separable[key] = separable_axes(self.reference, small)
        return self._separable[key]

    def kernel(
        self,
        kernel: Kernel,
        mode: Mode = "launch",
        *,
        chip: Chip | None = None,
        traced: bool = False,
        patient: bool = False,
    ) -> Worker:
        """`chip` is what to compile for, if not this device. A `patient` worker has a longer time limit."""
        worker = self._worker(
            patient,
            file=re.sub(r'["\\\x00-\x1f]', "_", kernel.file),  # Triton copies the name into PTX, between quotes
            source=kernel.source,
            mode=mode,
            allow_torch=self.spec.allow_torch,
            lenient=bool(self.example and self.example.lenient),
            chip=chip,
            traced=traced,
        )
        worker.config = kernel.config
        return worker

    def baseline(self, function: str, *, torch_compile: bool = False) -> Worker:
        source = None
        if function.startswith(f"{REFERENCE_FILE}:"):
            function, source = function.partition(":")[2], (self.snapshot.reference_source or "").encode()
        return self._worker(
            patient=True,
            file=REFERENCE_FILE,
            source=source,
            function=function,
            mode="time",
            torch_compile=torch_compile,
        )

    def launch(self, worker: Worker, case: Case, condition: Condition = "plain") -> None:
        """Calls the kernel and ignores what it returns."""
        staging = self.stage(case)
        with self.naming(case):
            worker.ask(staging.request("launch", condition))

    def has_backward(self, kernel: Kernel) -> bool:
        """On a small case or on the first workload. A kernel that fails here has one, and will be judged on it."""
        spec = BackwardSpec.of(self.spec)
        cases = filter(None, [small_case(spec, self.budget), scaled_down(spec, spec.workload_cases[0], self.budget)])
        try:
            with self.kernel(kernel) as worker:
                return any(worker.ask(self.stage(case).request("find_backward")).has_backward for case in cases)
        except (KernelFault, OutOfTime):
            return True

    def note_scratch(self, worker: Worker) -> None:
        """After the last call that a worker gets."""
        self.scratch.update(worker.scratch())

    def stage(self, case: Case) -> Staging:
        """With no room for results."""
        with self.working(case):
            return self.exchange.stage(self.reference.inputs(case), case.layouts, [])

    def release(self) -> None:
        """Hands the device's memory back. Every worker must have ended."""
        with self.device.lock.shared():
            self.exchange.release()
            self.device.release_memory()

    def close(self) -> None:
        gc.collect()
        self.release()

    def can_compare(self, timing: Timing) -> bool:
        """Whether it may stand beside a time taken here and now."""
        is_alike = (timing.gpu, timing.timer) == (self.device.identity, self.environment.timer)
        return is_alike and not timing.is_disturbed

    def compile(self, worker: Worker, case: Case, target: str = "sm_90") -> list[CompiledKernel]:
        with self.naming(case, "compiled", target):
            return worker.ask(self.blank_staging(case).request("compile")).compiled

    def try_far_end(self, worker: Worker, case: Case) -> None:
        staging = self.blank_staging(case)
        for name, within in case.ranges.items():
            if within == "highest" and (
                bounds := self.spec.tensors[name].bounds_at(self.spec.bindings(case), case.dtype)
            ):
                staging.arguments[name] = staging.arguments[name].model_copy(update={"value": bounds[1]})
        with self.naming(case, "far_end"):
            worker.ask(staging.request("far_end"))

    def blank_staging(self, case: Case) -> Staging:
        """Where the case's arguments would lie, with no memory behind them."""
        blanks: dict[str, torch.Tensor | None] = {
            name: torch.empty(shape, dtype=self.dtype_of(name, case), device="meta")
            for name, shape in self.spec.shapes(case).items()
        }
        blanks |= {name: None for name, within in case.ranges.items() if within == ABSENT}
        inputs: Inputs = {name: (self.spec.bindings(case) | blanks)[name] for name in self.spec.inputs}
        if case.backward:
            inputs[RECIPE] = {"trained": trained_in(self.spec, case), "used": None, "scenario": "plain"}
        return lay_out(self.spec, inputs, case.layouts, [])

    def dtype_of(self, name: str, case: Case) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.spec.tensors[name].dtype_in(case.dtype))
        return dtype

    def describe(self, case: Case) -> str:
        return in_words(self.spec, case)

    @contextlib.contextmanager
    def working(self, case: Case) -> Iterator[None]:
        """Surrounds the judge's own work on the device."""
        if (large := is_large(self.spec, case)) and not self.device.lock.is_held:
            with self.device.lock.shared():  # it may wait long for its turn
                self.device.release_memory()
        with self.device.lock.roomy() if large else self.device.lock.shared():
            yield
            with watchdog.running():  # the reference may have left work on the device that never ends
                self.device.synchronize()
            if large:
                self.device.release_memory()

    @contextlib.contextmanager
    def naming(
        self, case: Case, circumstance: str | None = None, variant: str | None = None, inputs: Inputs | None = None
    ) -> Iterator[None]:
        """Adds the case to a fault. Only `inputs` need the device, for which a helper's thread must not wait."""
        try:
            yield
        except KernelFault as fault:
            if fault.verdict != "unsupported":
                with self.device.lock.shared() if inputs else contextlib.nullcontext():
                    arguments = in_words(self.spec, case, inputs)
                fault.note(case=case.model_dump(), arguments=arguments, circumstance=circumstance, variant=variant)
            raise

    def _worker(self, patient: bool, **what: Any) -> Worker:
        timeout_s, tf32 = self.environment.timeout_s * (_PATIENCE if patient else 1), self.spec.precision == "tf32"
        memory_gb = self.environment.memory_gb * (_ROOM if patient or what["mode"] in ("compile", "sanitize") else 1)
        what |= {"timeout_s": timeout_s, "memory_gb": memory_gb, "tf32": tf32, "timer": self.environment.timer}
        return Worker(self.device, Load(device=self.device.kind, capability=self.device.capability, **what))
