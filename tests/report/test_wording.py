from kernelmill.failures import Failure
from kernelmill.report import wording
from kernelmill.spec.model import Spec


def test_a_signature_shows_a_range_as_one_and_not_as_the_values_that_are_tried():
    inputs = {"x": {"shape": ["N"]}, "p": {"choice": [0.1, 0.5]}, "seed": {"int": [0, 99]}}
    spec = Spec(op="op", inputs=inputs, dtypes=["float32"], workloads=[{"N": 8}])
    assert wording.signature(spec) == "solve(x: [N], p=0.1 | 0.5, seed=0..99), with N up to 8"


def test_two_numbers_are_given_with_digits_enough_to_differ():
    assert "got 13.49, expected 13.51" in str(Failure("wrong-values", got=13.4901, expected=13.5101))


def test_a_list_of_names_reads_as_a_sentence():
    assert [wording.all_of("qkv"[:count]) for count in range(4)] == ["", "q", "q and k", "q, k and v"]
