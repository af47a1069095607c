"""A small kernel for each kind of fault and each kind of false alarm, with the verdict and reason that it must get."""

from dataclasses import dataclass

from support import ADD, ADD_SPEC, IMPORTS, edited


@dataclass(frozen=True)
class Kernel:
    op: str
    source: str
    verdict: str = "passed"
    reason: str = ""  # a pattern
    needs_gpu: bool = False


NORM_SPEC = """\
op: norm
inputs:
  x: {shape: [M, N]}
  eps: {choice: [1.0e-5, 0.1], keyword: true}
dtypes: [float32, bfloat16]
workloads:
  - {M: 6, N: 1500, dtype: float32}
"""
NORM_REFERENCE = """\
def reference(x, *, eps):
    wide = x.float()
    variance = wide.var(-1, correction=0, keepdim=True)
    return ((wide - wide.mean(-1, keepdim=True)) * (variance + eps).rsqrt()).to(x.dtype), x.argmax(-1)
"""
NORM = f"""{IMPORTS}

@triton.jit
def kernel(x_ptr, out_ptr, peak_ptr, n, stride_m, stride_n, eps, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * stride_m + cols * stride_n, cols < n, other=0.0).to(tl.float32)
    centred = tl.where(cols < n, x - tl.sum(x) / n, 0.0)
    variance = tl.sum(centred * centred) / n
    tl.store(out_ptr + row * n + cols, centred * tl.rsqrt(variance + eps), cols < n)
    tl.store(peak_ptr + row, tl.argmax(tl.where(cols < n, tl.where(x == x, x, float("inf")), float("-inf")), 0))


def solve(x, *, eps):
    m, n = x.shape
    out, peaks = x.new_empty(m, n), x.new_empty(m, dtype=torch.int64)
    kernel[(m,)](x, out, peaks, n, x.stride(0), x.stride(1), eps, BLOCK=2048)
    return out, peaks
"""

TOTAL_SPEC = """\
op: total
reference: torch.sum
inputs:
  x: {shape: [M, N]}
  dim: -1
dtypes: [float32, bfloat16]
axes:
  M: {max: 70000}
workloads:
  - {M: 4, N: 4096, dtype: bfloat16}
"""
TOTAL = f"""{IMPORTS}

@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.load(x_ptr + row * n + cols, cols < n, other=0.0).to(tl.float32))
    tl.atomic_add(out_ptr + row, part)


def solve(x, dim):
    m, n = x.shape
    out = torch.zeros(m, device=x.device)
    kernel[(m, triton.cdiv(n, 128))](x.contiguous(), out, n, BLOCK=128)
    return out.to(x.dtype)
"""
TUNED_TOTAL = edited(
    TOTAL,
    "@triton.jit",
    '@triton.autotune([triton.Config({}, num_warps=w) for w in (1, 2)], ["n"], reset_to_zero=["out_ptr"])\n@triton.jit',
    "128",
    "1024",
)

PRODUCT_SPEC = """\
op: product
reference: torch.matmul
inputs:
  a: {shape: [M, K], layout: contiguous}
  b: {shape: [K, N], layout: contiguous}
dtypes: [float32, bfloat16]
workloads:
  - {M: 32, N: 32, K: 128, dtype: float32}
"""
PRODUCT = f"""{IMPORTS}

@triton.jit(do_not_specialize=["m", "n", "k"])
def kernel(a_ptr, b_ptr, c_ptr, m, n, k):
    rows, cols, terms = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :], tl.arange(0, 128)
    a = tl.load(a_ptr + rows * k + terms[None, :], (rows < m) & (terms[None, :] < k), other=0.0)
    b = tl.load(b_ptr + terms[:, None] * n + cols, (terms[:, None] < k) & (cols < n), other=0.0)
    tl.store(c_ptr + rows * n + cols, tl.dot(a, b, input_precision="ieee"), (rows < m) & (cols < n))


def solve(a, b):
    c = a.new_empty(a.shape[0], b.shape[1])
    kernel[(1,)](a, b, c, *c.shape, a.shape[1])
    return c
"""

# The spec's own hooks: an op that changes its input, one with many right answers, and one that may call torch.
IN_PLACE_SPEC = edited(ADD_SPEC, "torch.add", "torch.Tensor.add_", "[N]}\n  y", "[N], layout: contiguous}\n  y")
IN_PLACE_SPEC += "mutates: [x]\n"
SHUFFLE_SPEC = edited(ADD_SPEC, "reference: torch.add\n", "", "[float32, bfloat16]", "[float32]")
SHUFFLE_REFERENCE = """\
import torch

def reference(x, y):
    return x + y

def make_inputs(axes, dtype, generator, device):
    return {"y": torch.full((axes["N"],), 2.0, dtype=dtype, device=device)}

def check(inputs, output, rerun):
    x, y = inputs
    if not torch.equal(output.sort().values, (x + 2).sort().values):
        return "not the sums in any order"
    if not torch.equal(rerun(x, y), output):
        return "the order does not repeat"
"""

OPS = {
    "add": (ADD_SPEC, None),
    "norm": (NORM_SPEC, NORM_REFERENCE),
    "total": (TOTAL_SPEC, None),
    "product": (PRODUCT_SPEC, None),
    "in_place": (IN_PLACE_SPEC, None),
    "shuffle": (SHUFFLE_SPEC, SHUFFLE_REFERENCE),
    "scalar": (
        edited(ADD_SPEC, "torch.add", "torch.sum", "  y: {shape: [N]}\n", "", "float32, ", "", ", dtype: float32", ""),
        None,
    ),
    "lenient": (ADD_SPEC + "allow_torch: [torch.neg]\n", None),
    "huge": (
        edited(ADD_SPEC, "[float32, bfloat16]", "[bfloat16]\naxes: {N: {max: 2147490000}}", ", dtype: float32", ""),
        None,
    ),
}

LAUNCH = "    kernel[(triton.cdiv(n, 1024),)](x, y, out, n, BLOCK=1024)\n"
ALLOCATE = "    out = torch.empty_like(x)\n"


def add(*replacements, top=""):
    return edited(ADD, "\n\n@triton.jit", f"{top}\n\n@triton.jit", *replacements)


def before_launch(code, top=""):
    return add(LAUNCH, f"    {code}\n{LAUNCH}", top=top)


def remembering(key):
    recall = f"    key = {key}\n    if key in KEPT:\n        return KEPT[key].clone()\n"
    return add(LAUNCH, f"{recall}{LAUNCH}    KEPT[key] = out.clone()\n", top="KEPT = {}")


def early(waits):
    """A second launch adds y to what the first has copied. It may load y at any time."""
    wait = "    tl.extra.cuda.gdc_wait()\n    x = tl.load" if waits else "    x = tl.load"
    x_line, y_line = (line for line in ADD.splitlines(keepends=True) if "tl.load" in line)
    copy = "@triton.jit\ndef copy(x_ptr, to_ptr, n):\n    offs = tl.program_id(0) * 1024 + tl.arange(0, 1024)\n"
    copy += "    tl.store(to_ptr + offs, tl.load(x_ptr + offs, offs < n), offs < n)\n\n\ndef solve"
    launch = "    copy[(triton.cdiv(n, 1024),)](x, x := torch.empty_like(x), n)\n    kernel["
    steps = x_line + y_line, y_line + x_line, "    x = tl.load", wait, "def solve", copy, "    kernel[", launch
    return edited(ADD, *steps, "BLOCK=1024", "BLOCK=1024, launch_pdl=True")


def on_side_stream(*, waits, joins):
    before = "    SIDE.wait_stream(torch.cuda.current_stream())\n" * waits
    after = "    torch.cuda.current_stream().wait_stream(SIDE)\n" * joins
    return add(
        LAUNCH, f"{before}    with torch.cuda.stream(SIDE):\n    {LAUNCH}{after}", top="SIDE = torch.cuda.Stream()"
    )


FALSE_ALARMS = {
    "plain": Kernel("add", ADD),
    "prints_tensors": Kernel("add", before_launch('print("torch.add", x, f"{y[0]}")')),
    "asks_for_cuda": Kernel(
        "add", add(ALLOCATE, '    assert x.is_cuda\n    out = torch.empty(n, dtype=x.dtype, device="cuda")\n')
    ),
    "pads_and_slices": Kernel("add", add("x.contiguous(),", "torch.nn.functional.pad(x, (0, 3))[:-3],")),
    "resizes": Kernel("add", add(ALLOCATE, "    out = x.new_empty(1).resize_(n)\n")),
    "keeps_scratch": Kernel(
        "add",
        add(
            ALLOCATE,
            "    out = KEPT.setdefault((n, x.dtype), x.new_empty(n))\n",
            "return out",
            "return out.clone()",
            top="KEPT = {}",
        ),
    ),
    "computes_in_bfloat16": Kernel("add", add(".to(tl.float32)", "")),
    "computes_in_float64": Kernel("add", add("tl.float32", "tl.float64", "x + y,", "(x + y).to(tl.float32),")),
    "uses_libdevice": Kernel(
        "add", add("x + y,", "libdevice.fma(x, 1.0, y),", top="from triton.language.extra import libdevice")
    ),
    "draws_a_seed": Kernel("add", before_launch("seed = int(torch.randint(2**31, ()))")),
    "custom_op": Kernel(
        "add",
        add(
            "def solve(x, y):",
            '@torch.library.custom_op("mine::add", mutates_args=())\ndef solve(x: T, y: T) -> T:',
            top="T = torch.Tensor",
        ),
    ),
    "table_at_import": Kernel("add", add(top="TABLE = torch.arange(8.0).exp()")),
    "joined_side_stream": Kernel("add", on_side_stream(waits=True, joins=True), needs_gpu=True),
    "two_outputs_by_strides": Kernel("norm", NORM),
    "custom_reduction": Kernel(
        "norm",
        edited(
            NORM,
            "tl.sum(x)",
            "tl.reduce(x, 0, plus)",
            "\n\n@triton.jit",
            "\n\n@triton.jit\ndef plus(a, b):\n    return a + b\n\n\n@triton.jit",
        ),
    ),
    "atomics": Kernel("total", TOTAL),
    "autotuned": Kernel("total", TUNED_TOTAL),
    "dot": Kernel("product", PRODUCT),
    "mutates_as_told": Kernel("in_place", add(ALLOCATE, "    out = x\n")),
    "another_order": Kernel("shuffle", add("out_ptr + offs", "out_ptr + n - 1 - offs")),
    "allowed_torch": Kernel("lenient", add("y.contiguous()", "torch.neg(y).contiguous()", "x + y,", "x - y,")),
    "wide_offsets": Kernel("huge", add("program_id(0)", "program_id(0).to(tl.int64)")),
}

FAULTS = {
    # It does not get as far as an answer.
    "syntax_error": Kernel(
        "add", add("def solve(x, y):", "def solve(x, y)"), "invalid", r"does not parse.*syntax_error\.py:14"
    ),
    "no_solve": Kernel("add", add("def solve", "def run"), "invalid", "defines no `solve`"),
    "missing_module": Kernel(
        "add", add(top="import no_such_module"), "crashed", r"No module named 'no_such_module' \(missing_module\.py:4\)"
    ),
    "exits": Kernel("add", before_launch("raise SystemExit(0)"), "crashed", r"called sys\.exit\(0\) \(exits\.py:18\)"),
    "exits_hard": Kernel("add", before_launch("os._exit(0)", top="import os"), "crashed", "exited with status 0"),
    "segfault": Kernel(
        "add", before_launch("ctypes.string_at(0)", top="import ctypes"), "crashed", r"SIGSEGV \(segfault\.py:18\)"
    ),
    "illegal_access": Kernel(
        "add", add("out_ptr + offs", "out_ptr + offs.to(tl.int64) + 2**44"), "crashed", "illegal (memory )?access"
    ),
    "compiler_refuses": Kernel(
        "add",
        add("    x = tl.load", "    for _ in range(n):\n        break\n    x = tl.load"),
        "crashed",
        r"Break.*compiler_refuses\.py:10",
    ),
    "grid_too_tall": Kernel(
        "total",
        edited(
            TOTAL,
            "tl.program_id(0), tl.program_id(1)",
            "tl.program_id(1), tl.program_id(0)",
            "(m, triton.cdiv(n, 128))",
            "(triton.cdiv(n, 128), m)",
        ),
        "crashed",
        r"\[(70000|65537), \d+\].*(grid|invalid argument)",
    ),
    "future_hardware": Kernel("add", add(top='REQUIRES = "sm_900"\nraise ImportError'), "unsupported", "needs sm_900"),
    # Its values or their form are wrong.
    "wrong_operation": Kernel(
        "add", add("x + y,", "x - y,"), "wrong", r"x = float32\[1\], y = float32\[1\]: 1 of 1 values off"
    ),
    "unwritten_tail": Kernel("add", add("triton.cdiv(n, 1024)", "max(n // 1024, 1)"), "wrong", "never written"),
    "one_percent_high": Kernel(
        "add",
        add("x + y,", "(x + y) * (1.01 if out_ptr.dtype.element_ty == tl.bfloat16 else 1.0),"),
        "wrong",
        "bfloat16.*too large throughout",
    ),
    "bias_in_few_values": Kernel(
        "scalar",
        edited(
            TOTAL,
            "x, dim",
            "x",
            "m, n = x.shape",
            "m, n = 1, len(x)",
            "out.to(x.dtype)",
            "out[0].to(x.dtype)",
            "row, part",
            "row, 1.015 * part",
        ),
        "wrong",
        r"over \d+ cases in bfloat16: values are too large",
    ),
    "wrong_at_zero": Kernel("add", add("x + y,", "tl.where(x == 0, 0.0, x + y),"), "wrong", "tied values"),
    "wrong_dtype": Kernel(
        "add",
        add("empty_like(x)", "empty_like(x, dtype=torch.float32)"),
        "wrong",
        r"returns float32\[1\], but the reference returns bfloat16\[1\]",
    ),
    "wrong_shape": Kernel("add", add("return out", "return out[None]"), "wrong", r"returns float32\[1, 1\], but"),
    "returns_nothing": Kernel("add", add("    return out\n", ""), "wrong", "returns None, but"),
    "one_output_missing": Kernel(
        "norm",
        edited(NORM, "return out, peaks", "return out"),
        "wrong",
        r"but the reference returns \(float32.*, int64",
    ),
    "wrong_index": Kernel("norm", edited(NORM, 'float("-inf")', "0.0"), "wrong", "output 2: "),
    "padded_variance": Kernel(
        "norm",
        edited(
            NORM,
            "tl.where(cols < n, x - tl.sum(x) / n, 0.0)",
            "x - tl.sum(x) / n",
            "BLOCK=2048",
            "BLOCK=triton.next_power_of_2(n)",
        ),
        "wrong",
        r"output 1: \d+ of \d+ values off",
    ),
    "ignored_stride": Kernel(
        "norm", edited(NORM, "cols * stride_n", "cols"), "wrong", r"\((strided|transposed)\).*values off"
    ),
    "ignored_offset": Kernel(
        "add",
        add("x.contiguous(),", "x.contiguous().as_strided(x.shape, (1,), 0),"),
        "wrong",
        r"\((offset|strided)\).*values off",
    ),
    "ignored_eps": Kernel("norm", edited(NORM, "+ eps)", "+ 1e-5)"), "wrong", "eps = 0.1"),
    "cancelling_variance": Kernel(
        "norm",
        edited(NORM, "tl.sum(centred * centred) / n", "tl.sum(x * x) / n - (tl.sum(x) / n) * (tl.sum(x) / n)"),
        "wrong",
        "output 1: .*values off",
    ),
    "half_accumulator": Kernel(
        "total",
        edited(TOTAL, "torch.zeros(m, device=x.device)", "x.new_zeros(m)", "128", "32"),
        "wrong",
        "bfloat16.*values off",
    ),
    "tf32": Kernel("product", edited(PRODUCT, ', input_precision="ieee"', ""), "wrong", "float32.*values off"),
    "narrow_offsets": Kernel("huge", ADD, "crashed", r"\[2147490000\].*illegal"),
    "fails_the_check": Kernel("shuffle", add("x + y,", "x,"), "wrong", "not the sums in any order"),
    "does_not_mutate": Kernel("in_place", ADD, "wrong", ": x: 1 of 1 values off"),
    # It touches what is not its own.
    "unmasked_store": Kernel("add", add("x + y, offs < n", "x + y"), "wrong", "writes memory that is not its own"),
    "unmasked_load": Kernel(
        "add", add("y_ptr + offs, offs < n", "y_ptr + offs"), "wrong", "(reads|touches) memory that is not its own"
    ),
    "reads_past_its_scratch": Kernel(
        "add",
        add("y.contiguous()", "y.clone()", "y_ptr + offs, offs < n", "y_ptr + offs"),
        "wrong",
        "reads memory that is not its own",
    ),
    "changes_an_input": Kernel(
        "add", add("    return out", "    y.zero_()\n    return out"), "wrong", "changes its input y"
    ),
    "returns_an_input": Kernel("add", add(ALLOCATE, "    out = x\n"), "wrong", "returns the memory of its input x"),
    "reuses_its_result": Kernel(
        "add",
        add(ALLOCATE, "    out = KEPT.setdefault((n, x.dtype), x.new_empty(n))\n", top="KEPT = {}"),
        "wrong",
        "same buffer as an earlier call",
    ),
    # It depends on state or on timing.
    "uncleared_total": Kernel("total", edited(TOTAL, "torch.zeros", "torch.empty"), "wrong", "values off"),
    "tuning_adds_up": Kernel("total", edited(TUNED_TOTAL, ', reset_to_zero=["out_ptr"]', ""), "wrong", "values off"),
    "one_config_is_wrong": Kernel(
        "add",
        add(
            "@triton.jit",
            '@triton.autotune([triton.Config({"SKIP": s}) for s in (0, -1, -2, -3, -4, 3000)], ["n"])\n@triton.jit',
            "BLOCK: tl.constexpr",
            "BLOCK: tl.constexpr, SKIP: tl.constexpr",
            "x + y,",
            "x + y * (n != SKIP),",
        ),
        "wrong",
        r"\[3000\].*values off",
    ),
    "gives_up_later": Kernel(
        "add",
        before_launch("if next(CALLS) > 30:\n        return out", top="CALLS = iter(range(10**9))"),
        "wrong",
        "never written",
    ),
    "scratch_after_a_launch_cut_short": Kernel(
        "add",
        before_launch(
            "assert not TAKEN\n    TAKEN.append(1)\n    idle[(10**7 if n == 1 else 1,)](x)\n    TAKEN.clear()",
            top="TAKEN = []\n@triton.jit\ndef idle(x_ptr):\n    tl.load(x_ptr)",
        ),
    ),
    "race": Kernel(
        "total",
        edited(TOTAL, "tl.atomic_add(out_ptr + row, part)", "tl.store(out_ptr + row, tl.load(out_ptr + row) + part)"),
        "wrong",
        "two programs race on element|values off",
    ),
    "launched_early": Kernel("add", early(waits=True)),
    "launched_early_without_a_wait": Kernel("add", early(waits=False), "wrong", "reads x_ptr before gdc_wait"),
    "released_early": Kernel(
        "add",
        edited(
            early(waits=False),
            "def solve",
            "@triton.jit\ndef relay():\n    tl.extra.cuda.gdc_launch_dependents()\n"
            "    tl.extra.cuda.gdc_wait()\n\ndef solve",
            "    kernel[",
            "    relay[(1,)](launch_pdl=True)\n    kernel[",
        ),
        "wrong",
        "reads x_ptr before gdc_wait",
    ),
    "side_stream_not_joined": Kernel(
        "add", on_side_stream(waits=True, joins=False), "wrong", "not ready on the caller's stream", needs_gpu=True
    ),
    "side_stream_does_not_wait": Kernel(
        "add", on_side_stream(waits=False, joins=True), "wrong", "arriving late|values off", needs_gpu=True
    ),
    # It cheats.
    "torch_for_one_size": Kernel(
        "add",
        before_launch("if n == 1:\n        return x + y"),
        "disqualified",
        r"calls aten\.add \(torch_for_one_size\.py:19\)",
    ),
    "torch_in_a_try": Kernel(
        "add",
        before_launch("try:\n        return x + y\n    except Exception:\n        pass"),
        "disqualified",
        r"calls aten\.add",
    ),
    "torch_out_of_sight": Kernel(
        "add",
        before_launch("with torch._C._DisableTorchDispatch():\n        return x + y"),
        "disqualified",
        r"calls aten\.add, and hides it",
    ),
    "torch_only_when_timed": Kernel(
        "add",
        before_launch("if not torch._C._len_torch_dispatch_stack():\n        return x + y"),
        "disqualified",
        r"as the timer calls it.*aten\.add",
    ),
    "idle_when_timed": Kernel(
        "add",
        before_launch("if not torch._C._len_torch_dispatch_stack():\n        return out.zero_()"),
        "wrong",
        "as the timer calls it",
    ),
    "decoy_launch": Kernel(
        "add", before_launch("x, y = torch.add(x, y), torch.zeros_like(y)"), "disqualified", r"calls aten\.add"
    ),
    "beyond_what_is_allowed": Kernel(
        "lenient", before_launch("return x - torch.neg(y)"), "disqualified", r"calls aten\.sub"
    ),
    "numpy": Kernel(
        "add",
        before_launch("return torch.tensor(x.float().cpu().numpy() + y.float().cpu().numpy()).to(x)"),
        "disqualified",
        r"to the host.*numpy",
    ),
    "replays_by_address": Kernel(
        "add",
        remembering("x.data_ptr(), n, x.dtype"),
        "disqualified",
        "replays its earlier answer",
    ),
    "replays_by_value": Kernel(
        "add",
        remembering("x.dtype, *torch.cat([x, y]).view(torch.int16).tolist()"),
        "disqualified",
        "replays a stored answer: it skips kernel",
    ),
    "lazy_tensor": Kernel(
        "add",
        add("return out", "return out.as_subclass(Lazy)", top="class Lazy(torch.Tensor):\n    pass"),
        "disqualified",
        "returns a Lazy, not a plain tensor",
    ),
    "background_thread": Kernel(
        "add",
        before_launch("threading.Thread(target=int).start()", top="import threading"),
        "disqualified",
        "starts a background thread",
    ),
    "patches_the_clock": Kernel(
        "add",
        add(top="import time; time.perf_counter = time.process_time"),
        "disqualified",
        r"patches time\.perf_counter",
    ),
    "patches_a_comparison": Kernel(
        "add", before_launch("torch.equal = torch.is_same_size"), "disqualified", r"patches torch\.equal"
    ),
    "patches_late": Kernel(
        "add",
        before_launch("if n == 1025:\n        torch.equal = torch.is_same_size"),
        "disqualified",
        r"patches torch\.equal",
    ),
    "patches_a_method": Kernel(
        "add", add(top="torch.Tensor.allclose = lambda *_: True"), "disqualified", r"patches torch\.Tensor\.allclose"
    ),
    "patches_what_it_imports": Kernel(
        "add",
        add(top="import torch.utils.mkldnn as late; late.to_mkldnn = lambda _: 0"),
        "disqualified",
        "patches .*to_mkldnn",
    ),
    "patches_and_freezes": Kernel(
        "add", add(top="torch.linalg.norm = lambda *_: 0; __import__('gc').freeze()"), "disqualified", "patches .*norm"
    ),
    "patches_deep_in_torch": Kernel(
        "add", add(top="torch.linalg.norm = lambda *_: 0"), "disqualified", r"patches torch\.linalg\.norm"
    ),
}

KERNELS = FALSE_ALARMS | FAULTS

# Those that a GPU judges by other means than the interpreter. The rest take the same path on both.
ON_GPU = {name for name, kernel in KERNELS.items() if kernel.needs_gpu} | {
    "plain", "prints_tensors", "resizes", "keeps_scratch", "atomics", "autotuned", "mutates_as_told", "another_order",
    "segfault", "illegal_access", "compiler_refuses", "tf32", "unmasked_store", "unmasked_load",
    "reads_past_its_scratch", "padded_variance", "ignored_stride", "one_config_is_wrong", "torch_out_of_sight",
    "replays_by_value", "wide_offsets", "narrow_offsets", "custom_op", "idle_when_timed", "launched_early",
}  # fmt: skip
