"""Which calls of an operator are timed. The tensors only claim to be on a GPU."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from kernelmill.capture.inside import costs

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("operator", "arguments", "warm_ups"),
    [
        (aten.add.Tensor, lambda x, row: (x, row), 1),
        (aten.add_.Tensor, lambda x, row: (x, row), 0),
        (aten.native_dropout.default, lambda x, _: (x, 0.5, True), 0),
        (aten.native_batch_norm.default, lambda x, row: (x, None, None, row, row, False, 0.1, 1e-5), 0),
    ],
)
def test_a_first_call_is_not_timed_and_only_a_harmless_one_is_repeated(monkeypatch, operator, arguments, warm_ups):
    events, own = [], costs.Costs()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            events.extend(["call"] * (func is operator))
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(costs, "_timed", lambda call, _: (events.append("timer") or call(), "lap"))
    with FakeTensorMode():
        given = arguments(torch.ones(4, 3, device="cuda"), torch.ones(3, device="cuda"))
        with Noting():
            for _ in range(5):
                own.run(operator, given, {})
    assert events == ["call", *["timer", "call"] * 3, *["call"] * (1 + warm_ups)]
