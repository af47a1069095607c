"""Specs to test with: one that has every key, and Hypothesis's."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

EVERY_KEY = """\
op: add
reference: torch.add
inputs:
  x: {shape: ["...", M, 2*N], values: logits, layout: contiguous}
  w: {shape: [M, N, 3], dtype: float32, layout: {order: [0, 2, 1]}}
  rows: {shape: [M], values: {index: N}}
  slots: {shape: [M], dtype: int32, values: {index: 8*N, also: [-100], unique: true, sorted: true}}
  lengths: {shape: [M], dtype: int32, values: {range: [1, N]}}
  bias: {shape: [M, N], values: {range: [-0.5, 1e-3]}, layout: rows, finite: true, optional: true}
  gain: {float: [1.0e-12, 1]}
  dim: -1
  eps: {choice: [1e-5, 0.01], keyword: true}
  P: {int: [0, 3]}
  mode: {value: tanh, keyword: true}
dtypes: [float16, bfloat16]
axes:
  M: {min: 0, max: 64, multiple_of: 4}
  N: {choice: [8, 16]}
where: ["M + 2*P >= 0"]
batch_axes: [M]
precision: tf32
mutates: [w]
flops: 2*M*N
bytes: 4*M*N
baselines: {other: torch.sub}
allow_torch: [conv2d]
workloads:
  - {M: 8, N: 16, dtype: bfloat16, weight: 2, eps: 0.01, "...": [2]}
  - {M: 4, N: 8}
versions:
  - {file: v1.py, note: first}
"""


def seeded(examples):
    """The same examples in every run, with nothing stored and no clock."""
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


TRAPS = ["no", "On", "null", "None", "1e-5", "4_096", "010", " 1", "inf", "", "a: b", "<<", "2026-01-01", "1:30"]
LEAVES = st.none() | st.booleans() | st.integers(-(2**63), 2**64) | st.floats() | st.sampled_from(TRAPS) | st.text()
VALUES = LEAVES | st.lists(LEAVES | st.lists(LEAVES, max_size=2), max_size=3)
_DTYPES = ["float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "int32"]


@st.composite
def _axes(draw):
    """Its limits, and sizes that keep them."""
    step = draw(st.sampled_from([1, 1, 2, 3, 16]))
    sizes = [step * count for count in draw(st.lists(st.integers(1, 300), min_size=1, max_size=2, unique=True))]
    optional = {
        "min": st.integers(0, min(sizes)),
        "max": st.integers(max(sizes), 2**20),
        "choice": st.just(sizes),
    }
    return draw(st.fixed_dictionaries({"multiple_of": st.just(step)}, optional=optional)), sizes


@st.composite
def specs(draw):
    """The content of a sound spec for the op `add`, with sweeps."""
    axes = draw(st.dictionaries(st.sampled_from(["M", "N", "no", "y", "größe"]), _axes(), min_size=1, max_size=3))
    names = st.sampled_from(list(axes))
    extents = (
        names | st.integers(1, 4) | st.builds(str.format, st.sampled_from(["2*{}", "{} + P", "({} + 1)//2"]), names)
    )
    batch = draw(st.sampled_from([[], ["..."]]))
    kinds = {
        "values": st.sampled_from(["real", "logits", "positive", "probabilities"]),
        "layout": st.sampled_from(["any", "contiguous"]),
        "keyword": st.booleans(),
    }
    low = draw(st.integers(0, 3))
    inputs = {
        "x": draw(st.fixed_dictionaries({"shape": st.just([*batch, *axes])}, optional=kinds)),
        "w": draw(st.fixed_dictionaries({"shape": st.lists(extents, max_size=2)}, optional=kinds)),
        "P": {"int": [low, low + draw(st.integers(0, 5))]},
        "mode": {"choice": draw(st.lists(VALUES, min_size=1, max_size=3))},
        "fixed": draw(VALUES),
    }
    dtypes = draw(st.lists(st.sampled_from(_DTYPES), min_size=1, max_size=2, unique=True))
    a, b = draw(names), draw(names)
    gap = max(axes[b][1]) - min(axes[a][1])
    relations = [f"{a} + P + {gap} >= {b}", f"{a} * {b} <= {max(axes[a][1]) * max(axes[b][1])}"]
    workload = {name: sizes for name, (_, sizes) in axes.items()} | {"dtype": dtypes}
    return {
        "op": "add",
        "reference": "torch.add",
        "inputs": inputs,
        "dtypes": dtypes,
        "axes": {name: limits for name, (limits, _) in axes.items()},
        "where": draw(st.lists(st.sampled_from(relations), unique=True)),
        "workloads": [workload | ({"...": draw(st.lists(st.integers(1, 4), max_size=2))} if batch else {})],
    }
