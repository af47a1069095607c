import ast

import pytest

from kernelmill.engine.structure import structure_of
from support import ADD, edited

TUNED = edited(ADD, "@triton.jit", '@triton.autotune([triton.Config({"BLOCK": 64})], key=["n"])\n@triton.jit')


def structure(source):
    return structure_of(ast.parse(source))


@pytest.mark.parametrize(
    "replacements",
    [
        ("import torch", '"""A docstring."""\n# a comment\nimport torch'),
        ("    n = x.numel()", '    """Another."""\n\n    n = (x\n        .numel())'),
        ("offs", "places"),
        ("kernel", "add"),
        ("BLOCK", "TILE"),
        ("out = torch", "z = torch", "out, n", "z, n", "return out", "return z"),
        ("as tl", "as lang", "tl.", "lang."),
    ],
)
def test_cosmetic_changes_make_no_new_version(replacements):
    assert structure(edited(TUNED, *replacements)) == structure(TUNED)


@pytest.mark.parametrize(
    "replacements", [("x + y", "x + x"), ("1024", "512"), ("empty_like", "zeros_like"), ("< n", "<= n")]
)
def test_other_changes_do(replacements):
    assert structure(edited(TUNED, *replacements)) != structure(TUNED)
