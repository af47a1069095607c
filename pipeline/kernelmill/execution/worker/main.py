"""The worker's process: imports one kernel file and calls it as the judge asks. It sees inputs and nothing else."""

import contextlib
import faulthandler
import functools
import importlib.util
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import triton.compiler

from kernelmill.errors import KernelFault
from kernelmill.execution.devices import open_device, tuning
from kernelmill.execution.devices.base import Tensors
from kernelmill.execution.devices.interpreter import far_end
from kernelmill.execution.devices.interpreter.compiler import Compiler
from kernelmill.execution.devices.patching import Hook, around
from kernelmill.execution.devices.storage import any_set
from kernelmill.execution.inspection import compile_times
from kernelmill.execution.inspection.describe import describe
from kernelmill.execution.inspection.tracing import Trace
from kernelmill.execution.process.imports import resolve, watch_imports
from kernelmill.execution.process.server import hash_triton
from kernelmill.execution.process.tree import confine, die_with_parent
from kernelmill.execution.worker import configs
from kernelmill.execution.worker.backward import RECIPE, UPSTREAM, Aside, Caller, forward_only
from kernelmill.execution.worker.compiled import compiled_afresh, ready_inductor
from kernelmill.execution.worker.failures import error_from
from kernelmill.execution.worker.imports import import_ahead
from kernelmill.execution.worker.messages import Argument, Invoke, Load, Reply, Request, Series, Shared, Slot, Values
from kernelmill.execution.worker.notices import Notices
from kernelmill.execution.worker.results import EarlierResults, Taken
from kernelmill.execution.worker.scratch import kept_tensors
from kernelmill.execution.worker.tampering import TamperCheck
from kernelmill.execution.worker.timed_calls import Prepared, TimedCall, TimedCalls
from kernelmill.execution.worker.torch_watch import (
    NoRecordedArithmetic,
    Watch,
    aside,
    torch_namespaces,
    unwrap_launches,
    watch_backward_passes,
)
from kernelmill.records.measurement import Precision

SHOW_STACK = signal.SIGUSR1
_MODULE = "kernel"


def serve(channel: Connection) -> None:
    confine()
    faulthandler.enable()
    faulthandler.register(SHOW_STACK)
    host, reply = None, Reply()
    with contextlib.suppress(EOFError):
        while True:
            channel.send_bytes(reply.model_dump_json().encode())
            request = Request.validate_json(channel.recv_bytes())
            if host is None:
                assert isinstance(request, Load)
                if request.do == "warm_up":
                    open_device(request.device).warm_up()
                    continue
                host = _Host(request, channel)
            try:
                host.config = None if isinstance(request, Load) else request.config
                host.device.let_writes_collide(isinstance(request, Invoke) and request.writes_may_collide)
                reply = getattr(host, request.do)(request)
            except BaseException as error:
                reply = Reply(error=error_from(error, host.file, host.device))


class _Host:
    """Has a method for each kind of request."""

    def __init__(self, load: Load, channel: Connection) -> None:
        self._load, self.device = load, open_device(load.device)
        self._notices = Notices(self.device, channel)
        self.file = Path.cwd() / load.file
        self.config: int | None = None
        self._tracer_fault: Exception | None = None
        self._attached: dict[Shared, torch.Tensor] = {}
        self._launched: Counter[str] = Counter()
        self._watch: Watch | None = None
        self._tampering: TamperCheck | None = None
        self._timed = TimedCalls(self.device, load.timer)
        self._preparation: Callable[..., Any] | None = None
        self._graphs: dict[str, Callable[..., Any]] = {}

    def load(self, load: Load) -> Reply:
        """Asked again, it imports the file again, which then remembers no earlier call."""
        if self._tracer_fault:
            raise self._tracer_fault
        self._earlier, is_first = EarlierResults(), _MODULE not in sys.modules
        tuning.forget_winners()
        # A baseline's imports are trusted to leave the device alone, so they keep no timer waiting.
        with NoRecordedArithmetic(self.device) if self._tampering else self._notices.compiling():
            self._function = resolve(load.function) if load.source is None else self._import(load.source)
            if not self._tampering:
                import_ahead(self._function)
                if load.source is not None and load.function != "reference":
                    self._preparation = getattr(sys.modules[_MODULE], f"prepare_{load.function}", None)
        if self._tampering:
            self._tampering.check_import()
            if is_first and load.mode in ("launch", "time"):  # the modes that give results and times
                self._tampering.check_libraries()
        return Reply()

    def offer(self, _: Load) -> Reply:
        return configs.offered_by(sys.modules[_MODULE])

    def scratch(self, _: Load) -> Reply:
        """Comes after the last call."""
        if self._tampering and self._load.mode == "launch":
            self._tampering.check_patches()
        self._earlier, self._watch = EarlierResults(), None
        self.device.drop_fixtures()
        return Reply(scratch=kept_tensors(self.device.torch_device, self._attached.values()))

    def launch(self, request: Invoke) -> Reply:
        with self.device.under(request.condition, self._inputs(request), 0) as inputs:
            self._bind(request.arguments, inputs)()
        self.device.synchronize()
        return Reply()

    def call(self, request: Invoke) -> Reply:
        if not self._tampering:  # a baseline, for the spec's `check`
            return self._hand_over(request, self._bind(request.arguments, self._inputs(request))())
        assert self._load.allow_torch is not None
        watch = Watch(self.device, self._load.allow_torch, self._watch, lenient=self._load.lenient)
        host_s = self._watch.host_s if self._watch else 0.0
        slots = [self._tensor(slot, request.memory) for slot in request.results]
        self._launched.clear()
        autotuned = tuning.advance() if request.condition == "next_config" else ""
        tuning.begin_call()
        moved_before = self.device.moved_bytes()
        with self.device.under(request.condition, self._inputs(request), host_s) as inputs:
            taken = watch.call(
                self._bind(request.arguments, inputs, aside),
                functools.partial(Taken, slots),
                modes=request.condition != "unwatched",
            )
        self._watch = watch
        self.device.synchronize()
        self._tampering.check_call()
        is_spoilt, is_late, has_changed = any_set(watch.allocations.spoilt(), taken.late(), self._earlier.changed())
        if is_spoilt:
            watch.allocations.check()
        if is_late:
            raise KernelFault("not-ready")
        passed_on = {given.name for given in request.arguments if given.mutated or given.name.startswith(UPSTREAM)}
        self._earlier.admit(taken.results, inputs, passed_on)
        if has_changed:
            raise KernelFault("changes-result")
        if watch.offence and not self._launched:
            raise watch.offence
        self.device.trim_memory()
        return Reply(
            arithmetic=sorted(watch.arithmetic),
            container=taken.container,
            returned=taken.returned,
            moved_bytes=self.device.moved_bytes() - moved_before + watch.moved_bytes,
            launches=self._launched.total() + watch.launches,
            kernels=sorted(self._launched),
            turns=tuning.turns(),
            configs=autotuned,
        )

    def find_backward(self, request: Invoke) -> Reply:
        found = self._caller(request.arguments).has_backward(_given(request.arguments, self._inputs(request)))
        self.device.synchronize()
        return Reply(has_backward=found)

    def warm(self, request: Invoke) -> Reply:
        self.launch(request)
        self.device.instruments.start_up(self._load.timer)
        self.device.release_memory()  # it may now wait long for its turn, beside other jobs
        return Reply(precision=_precision())

    def rehearse(self, request: Invoke) -> Reply:
        self._forget_tuning()  # what was tuned while warming up had to share the GPU
        inputs = self._inputs(request)
        mutated = {given.name: inputs[given.name] for given in request.arguments if given.mutated}
        return Reply(pace=self._timed.rehearse(self._bind(request.arguments, inputs), mutated))

    def glance(self, request: Invoke) -> Reply:
        found = self._timed.glance(self._bind(request.arguments, self._inputs(request)))
        self.device.release_memory()
        return Reply(glance=found)

    def time(self, series: Series) -> Reply:
        calls = [self._timed_call(number, values, series.memory) for number, values in series.calls.items()]
        found = self._timed.time(calls, series.keep)
        if self._tampering:
            self._tampering.check_call()
            self._tampering.check_patches()
        return Reply(round=found)

    def reveal(self, request: Invoke) -> Reply:
        assert request.number is not None
        return self._hand_over(request, self._timed.result_of(request.number, self._inputs(request)))

    def compile(self, request: Invoke) -> Reply:
        call = self._bind(request.arguments, self._inputs(request))
        if not self._load.traced:
            return Reply(compiled=self._compiler.kernels_of(call, has_values=request.memory is not None))
        for launch in self._compiler.launches_of(call):
            self._trace.note_launch(launch.function, launch.kernel, launch.grid, launch.arguments)
        return Reply()

    def describe(self, request: Invoke) -> Reply:
        assert self._load.chip
        call = self._bind(request.arguments, self._inputs(request))
        self._compiler.launches_of(call)  # a first call also tunes, and fills scratch buffers
        tuning.begin_call()
        launches = self._compiler.launches_of(call)
        with self._notices.compiling():
            kernels, listings = describe(launches, self._load.chip, autotuned=tuning.turns() > 1)
        return Reply(compiled=kernels, listings=listings)

    def finish_trace(self, _: Load) -> Reply:
        with self._notices.compiling():
            return Reply(trace=self._trace.finish())

    def far_end(self, request: Invoke) -> Reply:
        inputs = self._inputs(request)
        for given in request.arguments:
            if given.slot and isinstance(given.value, int):
                inputs[given.name].fill_(given.value)
        far_end.probe(self._bind(request.arguments, inputs))
        return Reply()

    def prepare(self, load: Load) -> Reply:
        """Comes first, and runs none of the kernel's code."""
        os.environ.update(load.environment)
        watch_imports()
        watch_backward_passes()  # before the stand-in for a GPU, whose mode then lies under the watch's
        if load.mode == "compile":
            self._compiler = Compiler(load.capability, load.chip)
        else:
            self.device.host_kernels(load.timeout_s)
        if load.traced:
            try:
                self._trace = Trace(Path.cwd() / "trace")
            except Exception as error:  # here it would count as the machine's fault, and fail the job
                self._tracer_fault = error
        if load.mode == "far_end":
            far_end.install()
        if load.mode == "launch":
            self.device.watch_for_races()
        if load.mode == "time":
            self._forget_tuning = tuning.by_the_clock()
        else:
            tuning.install()
        torch.set_float32_matmul_precision("high" if load.tf32 else "highest")
        torch.backends.cudnn.allow_tf32 = load.tf32
        if load.mode != "time":  # by default cuBLAS may add up a split matmul in 16 bits, which is torch's own error
            matmul = torch.backends.cuda.matmul
            matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False

        @around(self.device.kernel_class, "run")
        def _count(original: Hook, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not kwargs.get("warmup"):
                self._launched[kernel.__name__] += 1
            return original(kernel, *args, **kwargs)

        around(triton.compiler, "compile")(compile_times.noting)
        self._notices.install()
        # torch's own folder is by an extension's name, which two versions may share.
        os.environ["TORCH_EXTENSIONS_DIR"] = str(Path.cwd() / "extensions")

        if load.torch_compile:
            with self._notices.compiling():
                ready_inductor()
        torch_namespaces()
        if load.allow_torch is not None:
            unwrap_launches()
        self._tampering = TamperCheck() if load.allow_torch is not None else None
        return Reply()

    def _timed_call(self, number: int, values: Values, memory: Shared) -> TimedCall:
        slots = {given.name: given.slot for given in values.arguments if given.slot}
        inputs = {name: self._tensor(slot, memory) for name, slot in slots.items()}
        waiting = {name: self._tensor(slot.shifted(values.shift), memory) for name, slot in slots.items()}
        mutated = [given.name for given in values.arguments if given.mutated]
        return TimedCall(number, self._bind(values.arguments, inputs), inputs, waiting, mutated)

    def _hand_over(self, request: Invoke, result: Any) -> Reply:
        taken = Taken([self._tensor(slot, request.memory) for slot in request.results], result)
        self.device.synchronize()
        return Reply(container=taken.container, returned=taken.returned)

    def _import(self, source: bytes) -> Any:
        self.file.write_bytes(source)  # Triton reads a kernel's source from its file
        found = importlib.util.spec_from_file_location(_MODULE, self.file)
        assert found and found.loader
        module = sys.modules[_MODULE] = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
        function = getattr(module, self._load.function, None)
        if not callable(function):
            raise KernelFault("invalid", f"`{self._load.function}` is not a function once the file is imported")
        return function

    def _inputs(self, request: Invoke) -> Tensors:
        return {given.name: self._tensor(given.slot, request.memory) for given in request.arguments if given.slot}

    def _bind(self, arguments: list[Argument], inputs: Tensors, aside: Aside | None = None) -> Callable[[], Any]:
        caller, given = self._caller(arguments, aside), _given(arguments, inputs)
        if RECIPE in given:
            if self._preparation:
                raise KernelFault("invalid", "it has a `prepare_` function, through which no gradient is timed")
            return functools.partial(caller, given)
        named = {name: given.pop(name) for name in caller.keywords}  # a timed call's host time is the launcher's alone
        if self._preparation:
            return Prepared(caller.function, functools.partial(self._preparation, *given.values(), **named))
        return functools.partial(caller.function, *given.values(), **named)

    def _caller(self, arguments: list[Argument], aside: Aside | None = None) -> Caller:
        function = self._function
        if self.config is not None:
            function = functools.partial(function, config=sys.modules[_MODULE].CONFIGS[self.config])
        if self._load.torch_compile:
            if (workload := repr(arguments)) not in self._graphs:
                self._graphs[workload] = compiled_afresh(function)
            function = self._graphs[workload]
        keywords = [given.name for given in arguments if given.keyword]
        mutated = forward_only({given.name: given for given in arguments if given.mutated})
        return Caller(function, keywords, mutated, aside)

    def _tensor(self, slot: Slot, shared: Shared | None) -> torch.Tensor:
        if shared is None:
            blank = torch.empty(slot.size, dtype=torch.uint8)
            return slot.model_copy(update={"start": 0}).tensor_in(blank)
        if shared not in self._attached:
            self._attached[shared] = self.device.attach(shared.handle, shared.size)
        return slot.tensor_in(self._attached[shared])


def _given(arguments: list[Argument], inputs: Tensors) -> dict[str, Any]:
    return {given.name: inputs.get(given.name, given.value) for given in arguments}


def _precision() -> Precision:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    return {
        "float32_matmul_precision": torch.get_float32_matmul_precision(),
        "matmul.allow_fp16_reduced_precision_reduction": matmul.allow_fp16_reduced_precision_reduction,
        "matmul.allow_bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
        "cudnn.allow_tf32": cudnn.allow_tf32,
        "cudnn.benchmark": cudnn.benchmark,
    }


if __name__ == "__main__":  # under compute-sanitizer, with the channel as standard input
    die_with_parent()
    hash_triton()
    serve(Connection(os.dup(0)))
    os._exit(0)
