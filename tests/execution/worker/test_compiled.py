import functools

import torch

from kernelmill.execution.worker.compiled import compiled_afresh


def test_each_workload_gets_a_static_graph_however_many_there_are(monkeypatch):
    shapes = []

    def backend(graph, inputs):
        shapes.append([tuple(value.shape) for value in inputs])
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    sizes = range(2, torch._dynamo.config.recompile_limit + 4)
    for size in sizes:
        compiled = compiled_afresh(torch.softmax)
        for x in torch.randn(2, size):
            assert torch.equal(compiled(x, dim=-1), x.softmax(-1))
    assert shapes == [[(size,)] for size in sizes]
