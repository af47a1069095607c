"""The spec that is derived from an example."""

import pytest
import torch
import torch.nn.functional as F

from kernelmill.api.derive import Derivation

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
    ],
)
def test_sizes_vary_together_only_where_they_have_to(reference, inputs, expected):
    assert shapes(derived(reference, **inputs)) == expected


def test_a_scalar_follows_the_size_that_the_reference_ties_it_to():
    found = derived(F.layer_norm, x=r(5, 64), shape=[64], weight=r(64))
    assert shapes(found) == ["M N", "N"] and found.following == [("shape", 0, "N")]


def test_limits_values_and_changed_inputs_come_from_the_reference():
    assert derived(lambda x: x.view(-1, 32).amax(1), x=r(256)).content["axes"]["N"]["multiple_of"] == 32
    assert derived(lambda x: x.topk(3)[0], x=r(256)).content["axes"]["N"]["min"] == 3
    logs = derived(lambda x, y: x.log() + y, x=torch.rand(9), y=torch.rand(9)).content["inputs"]
    assert (logs["x"]["values"], logs["y"].get("values")) == ("positive", None)
    assert derived(torch.Tensor.add_, x=r(9), y=r(9)).content["mutates"] == ["x"]


def test_indices_are_drawn_but_offsets_stay_as_they_are():
    loss = derived(F.cross_entropy, logits=r(6, 10), target=torch.tensor([9, 0, 3, 3, 1, 7]))
    assert loss.content["inputs"]["target"]["values"] == {"index": "N"}
    spans = derived(lambda x, ends: x.cumsum(0)[ends - 1], x=r(10), ends=torch.tensor([2, 5, 10]))
    assert spans.kept == ["ends"] and not spans.axes


def test_an_index_is_bound_by_the_axis_that_it_indexes_and_lengths_are_no_indices():
    table = derived(F.embedding, ids=torch.tensor([[40, 3, 49], [0, 7, 7]]), weight=r(1000, 64))
    assert table.content["inputs"]["ids"]["values"] == {"index": table.content["inputs"]["weight"]["shape"][0]}

    def pooled(x, lengths):
        return (x * (torch.arange(x.shape[1], device=x.device) < lengths[:, None])[..., None]).sum(1)

    assert derived(pooled, x=r(4, 16, 64), lengths=torch.tensor([16, 3, 9, 12])).kept == ["lengths"]
    assert derived(torch.nn.Embedding(50, 8), ids=torch.tensor([40, 3, 49])).kept == ["ids"]
