"""The spec that is derived from an example."""

import pytest
import torch
import torch.nn.functional as F

from kernelmill.api.call import UsersCall
from kernelmill.api.derive import Derivation
from kernelmill.errors import UsageError
from kernelmill.verify.cases.sizes import resized
from kernelmill.verify.leniency import plainer
from library.harnesses import harness_of

r = torch.randn


def derived(reference, **inputs):
    return Derivation(lambda values: reference(*values.values()), inputs, ())


def shapes(derivation):
    return [" ".join(map(str, given["shape"])) for given in derivation.content["inputs"].values() if "shape" in given]


@pytest.mark.parametrize(
    ("reference", "inputs", "expected"),
    [
        (torch.softmax, {"x": r(64, 64), "dim": -1}, ["M N"]),
        (torch.matmul, {"a": r(64, 64), "b": r(64, 64)}, ["M N", "N K"]),
        (F.linear, {"x": r(8, 32), "w": r(16, 32), "b": r(16)}, ["M N", "K N", "K"]),
        (F.scaled_dot_product_attention, dict.fromkeys("qkv", r(2, 4, 64, 64)), ["B H M N"] * 3),
        (lambda x, c: x.chunk(2, -1)[0] * c, {"x": r(5, 64), "c": r(32)}, ["M 2*N", "N"]),
        (lambda x: x.view(-1, 96).sum(1), {"x": r(96 * 7)}, ["672"]),
        (lambda x, n: x + 1, {"x": r(5, 64), "n": 64}, ["N 64"]),
        (lambda x, w: x * w[:, None], {"x": r(1, 6, 9), "w": r(6)}, ["M N K", "N"]),
        (torch.bmm, {"a": r(1, 6, 9), "b": r(1, 9, 5)}, ["B H M", "B M N"]),
        (torch.add, {"x": r(1, 6, 9), "table": r(1, 6, 9)}, ["1 M N"] * 2),
        (lambda x: x.squeeze(0), {"x": r(1, 6, 9)}, ["1 M N"]),
    ],
)
def test_sizes_vary_together_only_where_they_have_to(reference, inputs, expected):
    assert shapes(derived(reference, **inputs)) == expected


def test_a_size_that_could_vary_and_stays_is_named():
    assert "stays 64, since n has" in derived(lambda x, n: x + 1, x=r(5, 64), n=64).notes[0]
    assert "0 of x stays 1" in derived(F.linear, x=r(1, 64), weight=r(8, 64)).notes[0]
    assert not derived(torch.mul, x=r(5, 64), scales=r(5, 1)).notes


def test_a_scalar_follows_the_size_that_the_reference_ties_it_to():
    found = derived(F.layer_norm, x=r(5, 64), shape=[64], weight=r(64))
    assert shapes(found) == ["M N", "N"] and found.following == [("shape", 0, "N")]


def test_limits_values_and_changed_inputs_come_from_the_reference():
    assert derived(lambda x: x.view(-1, 32).amax(1), x=r(256)).content["axes"]["N"]["multiple_of"] == 32
    assert derived(lambda x: x.topk(3)[0], x=r(256)).content["axes"]["N"]["min"] == 3
    logs = derived(lambda x, y: x.log() + y, x=torch.rand(9), y=torch.rand(9)).content["inputs"]
    assert (logs["x"]["values"], logs["y"].get("values")) == ("positive", None)
    assert derived(torch.Tensor.add_, x=r(9), y=r(9)).content["mutates"] == ["x"]
    assert derived(lambda x, y: torch._foreach_lerp_([y], [x], 0.1) and x, x=r(9), y=r(9)).content["mutates"] == ["y"]
    for norm in lambda x, m, v: F.batch_norm(x, m, v, training=True), lambda x, m, v: F.instance_norm(x, m, v):
        assert derived(norm, x=r(2, 4, 9), m=r(4), v=r(4).exp()).content["mutates"] == ["m", "v"]


def pooled(x, lengths):
    return (x * (torch.arange(x.shape[1], device=x.device) < lengths[:, None])).sum(1) / lengths


def paged(cache, table, lengths):
    return torch.stack([cache[pages].flatten()[:n].sum() for pages, n in zip(table, lengths.tolist(), strict=True)])


def append(cache, slots, new):
    used = slots >= 0
    cache[slots[used] // 16, slots[used] % 16] = new[used]


def segments(x, offsets, longest=None):
    return torch.stack([part.sum() for part in x.tensor_split(offsets[1:-1].tolist())])


@pytest.mark.parametrize(
    ("reference", "inputs", "expected"),
    [
        (F.cross_entropy, [r(6, 10), [9, 0, 3, 3, 1, 7]], [{"index": "N"}]),
        (F.cross_entropy, [r(4, 10), [9, -100, 3, 3]], [{"index": "N", "also": [-100]}]),
        (torch.nn.Embedding(50, 8), [[40, 3, 49]], [{"index": 50}]),
        (lambda ids: F.one_hot(ids, 50), [[40, 3, 49]], [{"index": 50}]),
        (torch.bincount, [[40, 3, 49]], [None]),
        (pooled, [r(4, 16), [16, 3, 9, 12]], [{"range": [1, "N"]}]),
        (lambda x, n: pooled(x, n + 1), [r(4, 16), [15, 3, 9, 12]], [{"index": "N"}]),
        (paged, [r(9, 8), [[4, 0, 7], [1, 8, 2]], [20, 3]], [{"index": "B"}, {"range": [1, "H*N"]}]),
        (append, [r(9, 16), [70, -1, 3], r(3)], [{"index": "16*M", "also": [-1], "unique": True}]),
        (lambda x, at, y: x.index_add_(0, at, y), [r(9), [7, 1, 3], r(3)], [{"index": "M"}]),
        (lambda x, at, y: x.index_add(0, at, y), [r(9), [1, 1, 3], r(3)], [{"index": "M", "sorted": True}]),
        (lambda x, at: x.scatter(1, at[:, None], 0.0), [r(3, 9), [7, 1, 3]], [{"index": "N"}]),
        (segments, [r(20), [0, 2, 5, 20]], [{"range": [0, "M"], "sorted": True}]),
        # Drawn freely, these could break what the kernel relies on.
        (segments, [r(20), [0, 9, 15, 20], 9], [None]),
        (paged, [r(9, 8), [[4, 0, 7], [1, -1, -1]], [20, 3]], [None, None]),
        (append, [r(9, 16), [70, 3, 3], r(3)], [None]),
        (lambda x, a, b: pooled(x, b) - pooled(x, a), [r(3, 16), [4, 1, 2], [9, 16, 3]], [None, None]),
        (lambda x, counts: x.repeat_interleave(counts), [r(3), [4, 1, 2]], [None]),
    ],
)
def test_integers_are_drawn_as_far_as_the_example_shows_their_rules(reference, inputs, expected):
    given = {f"x{at}": torch.tensor(value) if isinstance(value, list) else value for at, value in enumerate(inputs)}
    found = derived(reference, **given)
    integers = [name for name, value in zip(given, inputs, strict=True) if isinstance(value, list)]
    assert [found.content["inputs"][name].get("values") for name in integers] == expected
    assert (found.kept == integers and not found.axes) if None in expected else not found.kept


def scaled(x, gain, bias):
    return x * gain if bias is None else x * gain + bias


def op_of(*args, spec=None):
    return UsersCall(scaled, scaled, args, {}, spec).for_engine(harness_of("relu").environment)[0]


@pytest.mark.parametrize(
    ("x", "layout"), [(r(6, 3, 4, 8)[:, 1], "sliced in dimension -2"), (r(6, 4, 24)[..., :8], "sliced")]
)
def test_a_slice_of_a_fused_tensor_is_judged_with_its_gaps(x, layout):
    op = op_of(x, 2.0, None)
    assert (op.snapshot.spec.tensors["x"].layout, op.example.case.layouts["x"]) == ("rows", layout)


def test_a_spec_can_vary_a_float_and_give_a_shape_to_what_the_example_leaves_out():
    op = op_of(
        r(6, 8), 2, None, spec={"inputs": {"gain": {"float": [0, 4]}, "bias": {"shape": ["N"], "optional": True}}}
    )
    assert repr(op.example.case.scalars) == "{'gain': 2.0}" and op.example.case.ranges["bias"] == "absent"
    with pytest.raises(UsageError, match="add `optional: true`"):
        op_of(r(6, 8), 2, None, spec={"inputs": {"bias": {"shape": ["N"]}}})


def test_derived_sizes_pass_2_to_the_31_elements_only_where_the_spec_asks_for_that():
    huge = {"M": 4097, "N": 4097, "K": 4097}
    for spec, is_allowed in (None, False), ({"axes": {axis: {"max": size} for axis, size in huge.items()}}, True):
        op = op_of(r(2, 5, 300), 2.0, None, spec=spec)
        assert (not op.snapshot.spec.objection(resized(op.example.case, huge))) == is_allowed


def test_in_place_of_a_refused_case_one_axis_changes_at_a_time():
    example = op_of(r(2, 60, 32), 2.0, None).example.case
    refused = resized(example, {"M": 3, "N": 100, "K": 20})
    taken = (case.axes for case, _ in plainer(refused, example, []) if case.axes["K"] in (16, 32))
    assert next(taken) == {"M": 3, "N": 100, "K": 16} == next(plainer(refused, example, [("K",)]))[0].axes
