"""The references that are not torch's own against their formulas, term by term, and the baselines against those."""

import itertools
import math
import runpy

import pytest
import torch

from kernelmill.benchmark.contenders import baseline_contender, time_together
from kernelmill.spec.case import Backward, Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.validator import Validator
from library.harnesses import SPECS, harness_of
from stand_in import stand_in_gpu
from support import StandIns

EPS = 1e-8


def drawn(op, scalars=(), **axes):
    """Inputs and the oracle's first output, as lists."""
    harness = harness_of(op)
    case = harness.spec.workload_cases[0]
    inputs = harness.reference.inputs(case.model_copy(update={"axes": axes, "scalars": case.scalars | dict(scalars)}))
    return harness, inputs, [value.tolist() for value in inputs.values() if torch.is_tensor(value)]


def test_variational_free_energy():
    harness, inputs, (o, q, p, like) = drawn("variational_free_energy", B=2, D=5)
    wanted = [
        sum(q[b][d] * math.log((q[b][d] + EPS) / (p[b][d] + EPS)) - o[b][d] * q[b][d] * like[b][d] for d in range(5))
        for b in range(2)
    ]
    assert harness.reference.oracle(inputs)[0].tolist() == pytest.approx(wanted, rel=1e-12)


def test_expected_free_energy():
    harness, inputs, (o, q, pi) = drawn("expected_free_energy", B=2, S=5, P=3)
    wanted = [
        sum(q[b][s] * math.log((q[b][s] + EPS) / (pi[k][s] + EPS)) - q[b][s] * o[b][s] * pi[k][s] for s in range(5))
        for b, k in itertools.product(range(2), range(3))
    ]
    assert harness.reference.oracle(inputs)[0].flatten().tolist() == pytest.approx(wanted, rel=1e-12)


def test_belief_propagation_with_a_zero_among_the_messages():
    harness, inputs, (m, psi, edge) = drawn("belief_propagation", N=6, S=3)
    sender, node = inputs["adjacency"].nonzero()[0].tolist()
    inputs["messages"][sender, node, 1] = m[sender][node][1] = 0
    wanted = []
    for i, j in itertools.product(range(6), repeat=2):
        others = [k for k in range(6) if edge[i][k] and k != j]
        new = [edge[i][j] * psi[i][s] * math.prod(m[k][i][s] for k in others) for s in range(3)]
        wanted += [value / (sum(new) + EPS) for value in new]
    (found,) = harness.reference.oracle(inputs)
    assert found.flatten().tolist() == pytest.approx(wanted, rel=1e-12, abs=0)
    assert found[node, sender, 1] > 0 and not found.diagonal().any()


def test_rope_turns_each_pair_as_a_complex_number():
    q, k, angles = torch.randn(2, 3, 4, 6), torch.randn(2, 3, 1, 6), torch.randn(3, 3)
    turned = runpy.run_path(str(SPECS / "rope/reference.py"))["reference"](q, k, angles.cos(), angles.sin())
    for before, after in zip((q, k), turned, strict=True):
        wanted = torch.complex(*before.chunk(2, -1)) * torch.exp(1j * angles)[:, None]
        torch.testing.assert_close(torch.complex(*after.chunk(2, -1)), wanted)


@pytest.mark.parametrize(("ignore_index", "fewest", "most"), [(-100, 4, 4), (-1, 100, 100), (0, 100, 110)])
def test_cross_entropy_has_ignored_rows_but_hardly_any_in_a_workload(ignore_index, fewest, most):
    _, inputs, _ = drawn("cross_entropy", {"ignore_index": ignore_index}, M=400, N=300)
    assert fewest <= (inputs["target"] == ignore_index).sum() <= most


def test_decode_attention_reads_its_own_pages_up_to_its_length():
    harness, inputs, _ = drawn("decode_attention", B=2, H=4, G=2, D=64, P=9, Z=16, L=3)
    q, k_cache, v_cache, pages, lengths = inputs.values()
    lengths.copy_(torch.tensor([17, 48]))
    (found,) = harness.reference.oracle(inputs)
    for b, h in itertools.product(range(2), range(4)):
        places = [(pages[b, s // 16], s % 16, h // 2) for s in range(lengths[b])]
        k, v = (torch.stack([cache[place] for place in places]).double() for cache in (k_cache, v_cache))
        torch.testing.assert_close(found[b, h].double(), (k @ q[b, h].double() / 8).softmax(0) @ v)


def test_int4_matmul_takes_the_high_nibble_first():
    harness, inputs, (x, packed, scales, zeros) = drawn("int4_matmul", M=1, K=256, N=2)
    levels = [[nibble - 8 for byte in row for nibble in divmod(byte, 16)] for row in packed]
    wanted = [
        sum(x[0][k] * (levels[n][k] * scales[n][k // 128] + zeros[n][k // 128]) for k in range(256)) for n in range(2)
    ]
    assert harness.reference.oracle(inputs)[0][0].tolist() == pytest.approx(wanted, rel=1e-12)


PAGED = {"B": 2, "H": 4, "G": 2, "D": 64, "P": 8, "Z": 16, "L": 2, "dtype": "float16"}
BASELINES = [
    ("decode_attention", "dense", PAGED),
    ("decode_attention", "dense", PAGED | {"values": {"lengths": "highest"}}),
    ("int4_matmul", "unquantised", {"M": 2, "K": 256, "N": 8, "dtype": "float16"}),
    ("cross_entropy", "liger", {"M": 8, "N": 50}),
    ("expected_free_energy", "products", {"B": 3, "S": 20, "P": 5}),
    ("layer_norm", "liger", {"M": 2, "N": 100}),
    ("rms_norm", "liger", {"M": 2, "N": 100}),
    ("rope", "liger", {"B": 1, "S": 2, "H": 4, "G": 2, "D": 16}),
    ("softmax", "liger", {"M": 2, "N": 100}),
    ("swiglu", "liger", {"M": 2, "N": 100}),
]


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        stand_in_gpu.install(patch.setattr)
        StandIns(tmp_path_factory.mktemp("card"), patch)
        yield stand_in_gpu.StandInGpu()


@pytest.mark.parametrize(("op", "name", "axes"), BASELINES)
def test_a_specs_own_baseline_computes_the_op(card, op, name, axes):
    if name == "liger":
        pytest.importorskip("liger_kernel")
    harness = harness_of(op, card, workloads=[{"dtype": "float32"} | axes])
    baseline = baseline_contender(harness, name, [0])
    time_together(harness, [baseline])
    assert (baseline.fault, baseline.objection, list(baseline.timings)) == (None, None, [0])


def test_a_norms_mean_may_be_off_by_a_rounding_where_the_result_is_at_its_extreme(monkeypatch):
    harness, weight = harness_of("layer_norm"), torch.tensor([0, 1.0, 0])
    monkeypatch.setattr(
        harness.reference, "inputs", lambda case, own=harness.reference.inputs: own(case) | {"weight": weight}
    )
    case = Case(axes={"M": 20000, "N": 3}, dtype="float32", scalars={"eps": 1e-12}, ranges={"x": "shifted"}, seed=3)
    x, _, bias, _ = (drawn := DrawnCase(harness, case)).inputs.values()

    def objection(third):
        centred = x - x.sum(1, keepdim=True) * torch.tensor(third)
        return drawn.tally([centred * centred.square().mean(1, keepdim=True).rsqrt() * weight + bias])[0].objection

    assert objection(1 / 3) is None and objection(0.33333)


def test_the_linear_loss_may_round_each_row_of_its_gradient_at_a_scale_of_its_own():
    harness, ranges = harness_of("linear_cross_entropy").with_backward(), {"x": "tied", "weight": "tied"}
    case = Case(axes={"M": 16, "K": 80, "N": 16}, dtype="bfloat16", scalars={"reduction": "sum"}, ranges=ranges)
    drawn = DrawnCase(harness, case.model_copy(update={"seed": 2234343444052936433, "backward": Backward()}))
    with harness.kernel(Kernel("v4.py", (SPECS / "linear_cross_entropy/v4.py").read_bytes())) as worker:
        assert not Validator(harness, worker).judge(drawn).zeros_would_pass


def test_the_linear_loss_brings_tiles_far_above_their_target_to_one_scale():
    harness = harness_of("linear_cross_entropy").with_backward()
    case = Case(axes={"M": 24, "K": 112, "N": 601}, dtype="bfloat16", scalars={"reduction": "sum"}, backward=Backward())
    x, weight, target, *_ = (drawn := DrawnCase(harness, case)).inputs.values()
    logits = x.float() @ weight.float().T
    assert 4 < (logits.amax(1) - logits[range(24), target] > 32).sum() < 20
    with harness.kernel(Kernel("v4.py", (SPECS / "linear_cross_entropy/v4.py").read_bytes())) as worker:
        assert not Validator(harness, worker).judge(drawn).zeros_would_pass
