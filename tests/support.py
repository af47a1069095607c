"""Workspaces to run the real workflow in, and small right kernels to derive others from."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pynvml
import pytest

from kernelmill.authoring.workbench import Workbench
from kernelmill.bundle import module_command
from kernelmill.execution.host import INTERPRETER, find_gpu, label_of
from stand_in import stand_in_nvml

CHECKOUT = Path(__file__).parents[1]
GPU = label_of(gpu.name) if (gpu := find_gpu()) else "nvidia-none"
DEVICES = [INTERPRETER, pytest.param(GPU, marks=pytest.mark.gpu)]

SLURM = [
    "--profile",
    "profiles/slurm",
    "--slurm-init-seconds-before-status-checks=1",
    "--seconds-between-status-checks=1",
]

IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"

ADD_SPEC = """\
op: add
reference: torch.add
inputs:
  x: {shape: [N]}
  y: {shape: [N]}
dtypes: [float32, bfloat16]
workloads:
  - {N: 3000, dtype: float32}
"""

ADD = f"""{IMPORTS}

@triton.jit
def kernel(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, offs < n).to(tl.float32)
    y = tl.load(y_ptr + offs, offs < n).to(tl.float32)
    tl.store(out_ptr + offs, x + y, offs < n)


def solve(x, y):
    x, y = x.contiguous(), y.contiguous()
    n = x.numel()
    out = torch.empty_like(x)
    kernel[(triton.cdiv(n, 1024),)](x, y, out, n, BLOCK=1024)
    return out
"""


def edited(source, *replacements):
    """`source` with each text replaced by the one after it."""
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    return source


def line_of(source, text):
    return next(number for number, line in enumerate(source.splitlines(), 1) if text in line)


THREE_ADDS = {"v1": ADD, "v2": edited(ADD, "x + y", "y + x"), "v3": edited(ADD, "x + y", "x - -y")}


WRONG = edited(ADD, "x + y", "x - y")

# Right, as long as no two calls overlap.
KEEPS_SCRATCH = edited(
    ADD,
    "def solve",
    "def add",
    "out = torch.empty_like(x)",
    "out = BUFFERS.setdefault((n, x.dtype), torch.empty_like(x))",
) + ("\n\nBUFFERS = {}\n\n\ndef solve(x, y):\n    return add(x, y).clone()\n")


def gated(gate):
    """A right kernel whose import says that it has begun, in a file beside `gate`, and waits for `gate` to exist."""
    return (
        f"import os, time\nopen({str(gate)!r} + '.reached', 'w').close()\n"
        f"while not os.path.exists({str(gate)!r}):\n    time.sleep(0.1)\n{edited(ADD, 'x + y', 'x + 1 * y')}"
    )


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


class StandIns:
    """Gives this process's children, from now on, GPUs that are stand-ins: see stand_in/stand_in_gpu.py."""

    LABEL = "nvidia-stand-in"

    def __init__(self, folder, patch, count=1, memory_mib=80000):
        self._settings = folder / "stand_in.json"
        self.set()
        gpus = [{"uuid": f"GPU-{at}", "memory_mib": memory_mib} for at in range(count)]
        patch.setenv("STAND_IN_GPUS", json.dumps(gpus))
        stand_in_nvml.install(pynvml, patch.setattr)
        patch.setenv("PYTHONPATH", str(CHECKOUT / "tests" / "stand_in"), prepend=os.pathsep)
        patch.setenv("STAND_IN", str(self._settings))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def set(self, **settings):
        """Also forgets the events so far."""
        self._settings.write_text(json.dumps(settings))
        self._settings.with_suffix(".jsonl").write_text("")

    def events(self, kind):
        events = map(json.loads, self._settings.with_suffix(".jsonl").read_text().splitlines())
        return [event for event in events if kind in event]


class Workspace:
    """Runs on the host unless told otherwise. `prefix` is a command to run kernelmill under."""

    def __init__(self, root, device, *, config=("container=off",), prefix=()):
        self.root, self.device, self.config, self.prefix = root, device, config, prefix
        (root / "specs").mkdir(parents=True, exist_ok=True)
        self._seen = 0

    def add(self, op, spec, versions=(), reference=None):
        self.file(op, "spec.yaml").parent.mkdir(exist_ok=True)
        self.file(op, "spec.yaml").write_text(spec.replace("op: add\n", f"op: {op}\n"))
        for name, source in {**dict(versions), **({"reference": reference} if reference else {})}.items():
            self.file(op, f"{name}.py").write_text(source)
        return self

    def copy_to(self, root):
        """The copy's work so far does not count as new."""
        copy = Workspace(shutil.copytree(self.root, root), self.device)
        copy.new_work()
        return copy

    def file(self, op, name):
        return self.root / "specs" / op / name

    def command(self, *config, flags=()):
        kernelmill = module_command(sys.executable, "kernelmill.__main__")
        device = [f"device={self.device}"] if self.device else []
        return [*self.prefix, *kernelmill, "run", *flags, "--config", *device, *self.config, *config]

    def kernelmill(self, *words, config=()):
        """Another command than `run`, with the same settings."""
        settings = ["--config", f"device={self.device}", *self.config, *config]
        return [*self.prefix, *module_command(sys.executable, "kernelmill.__main__"), *words, *settings]

    def check(self, op, version, *flags, config=()):
        """What `kernelmill check --json` says."""
        name = f"{version}.py" if self.file(op, f"{version}.py").exists() else version
        command = self.kernelmill("check", f"specs/{op}/{name}", "--json", *flags, config=config)
        done = subprocess.run(command, cwd=self.root, capture_output=True, text=True)
        assert done.returncode in (0, 3) and "Traceback" not in done.stderr, done.stdout + done.stderr
        return json.loads(done.stdout)

    def start(self, *config, flags=()):
        """A run in a session of its own. `printed` is a function that gives its output so far."""
        output = self.root / f"{os.urandom(4).hex()}.out"
        with output.open("w") as file:
            run = subprocess.Popen(
                self.command(*config, flags=flags),
                cwd=self.root,
                env=os.environ | {"RUN_OF": str(self.root)},
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        run.printed = output.read_text
        return run

    @property
    def processes(self):
        """All that `start` has led to, wherever they have moved."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("RUN_OF") == str(self.root):
                    found.append(process)
        return found

    def run(self, *config, flags=(), succeeds=True, status=None):
        """Returns what it printed."""
        command = self.command(*config, flags=flags)
        done = subprocess.run(command, cwd=self.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert (done.returncode == 0) == succeeds if status is None else done.returncode == status, done.stdout
        return done.stdout

    def judge(self, *config):
        """Makes the records that `run` would, by calling the engine from this process, which is quicker."""
        with contextlib.chdir(self.root):
            bench = Workbench([f"device={self.device}", *self.config, *config])
            for op in bench.plan().ops:
                bench.judge(op)

    def report(self, name):
        return (self.root / "reports" / self.device / name).read_text()

    @property
    def ops(self):
        return json.loads(self.report("summary.json"))["ops"]

    def verdicts(self, op):
        return {name: version["verdict"] for name, version in self.ops[op]["versions"].items()}

    @property
    def journal(self):
        path = self.root / "results" / self.device / "log.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def new_work(self):
        """The stages that have run since this was last asked, as (stage, version)."""
        lines, self._seen = self.journal[self._seen :], len(self.journal)
        return {(line["stage"], line["version"]) for line in lines}
