"""A spec from a KernelBench problem, and a version from its solution."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernelmill.authoring.derive.calls import Call, blaming
from kernelmill.authoring.derive.draft import Draft, agree, outputs_of
from kernelmill.authoring.derive.messages import Derived, FromProblem
from kernelmill.authoring.derive.naming import free_name, positional_names
from kernelmill.authoring.derive.program import Program
from kernelmill.authoring.derive.sources import render
from kernelmill.errors import UsageError

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # a norm that is training only writes them


def from_problem(job: FromProblem) -> Derived:
    program = Program(job.source, job.file, ["Model", "get_inputs", "get_init_inputs"], {"get_init_inputs": "list"})
    with blaming(job.file):
        problem = _Problem(job, program)
        draft = Draft({"op": job.op}, program, problem.build, lambda draft: problem.render("problem.py.j2", draft))
        draft.layout = "contiguous"
        draft.refine()
        _compare_with_the_model(draft)
    kernel = problem.render("solution.py.j2", draft) if job.solution else None
    return Derived(spec=draft.content, reference=draft.reference_source, kernel=kernel, notes=draft.notes)


class _Problem:
    def __init__(self, job: FromProblem, program: Program) -> None:
        self._job, self._function = job, program.compiled()
        self._state: dict[str, str] = {}  # the path in the model of each input that belongs to it
        self._unused: list[str] = []
        self.build([knob.value for knob in program.knobs], "meta")

    def build(self, values: Sequence[int], device: str) -> Call:
        with torch.device(device):
            model_class, get_inputs, get_init_inputs = self._function(device, *values)
            model, args = model_class(*get_init_inputs()).train(not self._job.in_eval_mode), list(get_inputs())
        names = positional_names(model.forward, args)
        paths, tensors, unused = dict[str, str](), dict[str, torch.Tensor](), list[str]()
        for path, tensor, is_unused in _state_of(model):
            if is_unused:
                unused.append(path)
            else:
                name = free_name(path, [*names, *paths])
                paths[name], tensors[name] = path, tensor
        if not self._state and not self._unused:
            self._state, self._unused = paths, unused

        def run(inputs: dict[str, Any]) -> Any:
            state = {path: inputs[name] for name, path in paths.items()}
            with torch.device(device):
                return torch.func.functional_call(model, state, tuple(inputs[name] for name in names))

        parameters = [name for name, tensor in tensors.items() if isinstance(tensor, torch.nn.Parameter)]
        inputs = dict(zip(names, args, strict=True)) | tensors
        return Call(inputs, run, parameters=parameters, buffers=[name for name in paths if name not in parameters])

    def render(self, template: str, draft: Draft) -> str:
        places = {name: f"args[{at}]" for at, name in enumerate(draft.call.inputs)}
        places |= {name: f'operator.attrgetter("{path}")(model).detach()' for name, path in self._state.items()}
        return render(
            template,
            draft,
            state=self._state,
            unused=self._unused,
            places=places,
            parameters=[(name, self._state[name]) for name in draft.call.parameters],
            in_eval_mode=self._job.in_eval_mode,
            solution=self._job.solution,
        )


def _state_of(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Each tensor that it holds, and whether the result is the same without it."""
    yield from ((path, parameter, False) for path, parameter in model.named_parameters())
    for prefix, module in model.named_modules():
        attributes = [(name, value) for name, value in vars(module).items() if isinstance(value, torch.Tensor)]
        for name, tensor in *module.named_buffers(recurse=False), *attributes:
            is_unused = name == "num_batches_tracked" or (name in _STATISTICS and module.training)
            is_norm = isinstance(module, torch.nn.modules.batchnorm._NormBase)
            yield f"{prefix}.{name}".lstrip("."), tensor, is_norm and is_unused


def _compare_with_the_model(draft: Draft) -> None:
    if small := draft.small_case():
        call = draft.call_at(small)
        inputs = call.inputs | {name: tensor.detach().clone() for name, tensor in call.tensors.items()}
        found = draft.reference().returned(inputs)
        if not all(map(agree, outputs_of(call.run(call.inputs)), found)):
            raise UsageError("its Model holds state that is no parameter, buffer or tensor, so a spec cannot pass it")
