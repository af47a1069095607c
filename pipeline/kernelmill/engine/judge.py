"""The judge's process: it answers one request after another, and keeps its CUDA context between them."""

import contextlib
import gc
import os
import pickle
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from kernelmill.engine.tasks import (
    baselines,
    benchmark,
    compare,
    environment,
    run,
    select,
    spec,
    survey,
    targets,
    tune,
    validate,
)
from kernelmill.engine.values import Answer, Request
from kernelmill.errors import KernelmillError, MachineFault
from kernelmill.execution.devices import open_device
from kernelmill.execution.process import client, watchdog
from kernelmill.execution.process.imports import Imports
from kernelmill.execution.worker import spares
from kernelmill.spec.loader import SPECS
from kernelmill.verify.harness import Harness

_TASKS = {
    module.__name__.rpartition(".")[2]: module
    for module in (baselines, benchmark, compare, environment, run, select, spec, survey, targets, tune, validate)
}


def serve(channel: Connection) -> None:
    imports, pristine = Imports(), _state_of_torch()
    while True:
        (folder, variables, log, idle), request = pickle.loads(channel.recv_bytes())
        _move(folder, log)
        client.adopt_environment(variables)
        # A judge uses one stream, and a context with one connection is made in half the time. putenv leaves
        # os.environ, and so the workers, as they are.
        os.putenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        watchdog.enable(request.settings.reference_timeout_s)
        op = request.op
        imports.begin([SPECS / op.snapshot.spec.op, SPECS, Path()] if op and not op.example else [])
        answer: Answer[Any] | KernelmillError
        try:
            answer = perform(request)
            answer.loaded.extend(imports.loaded(in_image=request.settings.in_image))
        except Exception as error:
            traceback.print_exc()
            kind = type(error) if isinstance(error, KernelmillError) else KernelmillError
            if isinstance(error, torch.OutOfMemoryError):  # other jobs may let go of theirs
                kind = MachineFault
            answer = kind(str(error) if kind is type(error) else f"{type(error).__name__}: {error}")
        # The user's modules may change on disk, and a reference may have changed torch. A probe leaves CUPTI attached.
        stays = (
            isinstance(answer, Answer) and request.op and not imports.has_loaded_any and _state_of_torch() == pristine
        )
        with socket.socket(socket.AF_UNIX) as door:
            if stays:
                door.bind(idle)
                door.listen()
            _move("/", os.devnull)
            channel.send_bytes(pickle.dumps((answer, bool(stays))))
            is_needed = threading.Event()
            if stays and op and request.keeps_spares:
                device = open_device(op.environment.platform.kind)
                targets = [spares.PLAIN] * 2 + [spares.SANITIZED] * (not op.environment.without_sanitizer)
                threading.Thread(target=spares.refill, args=[device, targets, is_needed], daemon=True).start()
            del request, answer, op
            if not (stays and (following := client.await_next_client(channel, door, gc.collect))):
                Path(idle).unlink(missing_ok=True)
                return
        channel = following
        is_needed.set()


def perform(request: Request) -> Answer[Any]:
    module, _, name = request.task.partition(":")
    task = getattr(_TASKS[module], name)
    if not request.op:
        return Answer(task(request.settings))
    with contextlib.closing(
        Harness(request.op.environment, request.op.snapshot, example=request.op.example)
    ) as harness:
        return Answer(task(harness, *request.arguments), harness.files, harness.failed_cases)


def _move(folder: str, log: str) -> None:
    sys.stdout.flush()
    os.chdir(folder)
    with Path(log).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)


def _state_of_torch() -> list[Any]:
    """As far as a reference is likely to change it. The harness sets the precision flags itself."""
    backends = torch.backends.cuda
    owners = torch.nn.functional, torch.Tensor, torch
    return [
        [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners],
        {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}
        - {"triton"},  # CUDA's start adds it
        (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
        (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark),
        (backends.flash_sdp_enabled(), backends.mem_efficient_sdp_enabled(), backends.cudnn_sdp_enabled()),
        (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
    ]
