"""An op as two torch operators, which serve its first calls and all that a compiler or a mode sees.

The public one hands a call that no kernel can serve to the reference, whose steps autograd and torch.compile then
see. A call that needs gradients goes to a kernel with a backward pass, and any other to the private operator, which
torch.compile does not look into, and which picks by the actual sizes.
A seeded op takes other ways, on all of which a seed gives the same result. A custom operator cannot return an input,
so both return only the new tensors, and the op's Python function puts the changed inputs among them.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from kernelmill.export.runtime.arguments import listed, tensors_in
from kernelmill.export.runtime.autocast import Autocast, autocast_dtype
from kernelmill.export.runtime.choice import Choice, Chooser, demands_kernels
from kernelmill.export.runtime.floats import Boxed
from kernelmill.export.runtime.layouts import Layouts
from kernelmill.export.runtime.leading import Folding, Leading
from kernelmill.export.runtime.limits import Limits, ScalarRule, TensorRule
from kernelmill.export.runtime.opaque import Opaque
from kernelmill.export.runtime.regions import Regions
from kernelmill.export.runtime.routes import Route
from kernelmill.export.runtime.seeds import differentiate_mask, keeping_generators
from kernelmill.export.runtime.stats import counts_of
from kernelmill.export.runtime.streams import in_turn
from kernelmill.export.runtime.training import Trained, guard_backward

OTHER_TYPES = "torch: an argument has another type than the spec's"
MORE_ARGUMENTS = "torch: the call has an argument that the spec does not"

_FEWEST_SEEDS = 2**16


@dataclass(frozen=True)
class Plan:
    """What serves the calls of one signature."""

    choice: Choice
    serve: Callable[..., Any]  # the kernel, with all that comes before and after it
    folding: Folding | None
    is_training: bool
    depends_on_capture: bool = False
    shows_steps: bool = False  # only torch can serve it, in any mode, and the result is as torch returns it


@dataclass
class Operator:
    module: str  # PACKAGE._ops.NAME, which holds the kernel files
    schema: str
    reference: Callable[..., Any]
    limits: Limits
    routes: Sequence[Route]  # none: it runs torch, whatever the mode
    capability: tuple[int, int]
    most_elements: int
    training_routes: Sequence[Route] = ()  # for a call that needs gradients
    regions: Mapping[tuple[bool, bool], Regions] = field(default_factory=dict)  # by training, and in a CUDA graph
    leading: Leading | None = None
    last_dimensions: Sequence[int] = ()  # the places of scalars for which the last dimension's number is as -1
    defaults: Mapping[str, Any] = field(default_factory=dict)
    gradients: Sequence[int] = ()  # the places of the inputs whose gradients those were judged on
    keywords: Sequence[str] = ()  # the inputs that are passed by name
    seeds_torch: bool = False  # the reference is random, and its arguments decide the draws
    is_mask: bool = False  # it is seeded, and only scales the elements of its one tensor, as dropout does
    needs_torchs_numbers: bool = False  # it is random in another way, so a kernel's draws would have no gradient
    is_traceable: bool = True
    returned_inputs: Sequence[int] = ()  # the places among the reference's results of the inputs that it changes
    results: Callable[[Sequence[Any]], list[tuple[list[int], torch.dtype]] | None] = lambda _: None

    def __post_init__(self) -> None:
        package, _, name = self.module.split(".")
        self._floats, self.counts = self.limits.floats(), counts_of(name)
        self.is_random = self.seeds_torch or self.needs_torchs_numbers
        self._layouts = Layouts(self.limits.inputs, self.seeds_torch)
        self.chooser = Chooser(
            self.module,
            self.limits,
            self.routes,
            self.training_routes,
            self.regions,
            self.capability,
            self.most_elements,
            self.seeds_torch,
            self.needs_torchs_numbers,
        )
        self._library = torch.library.Library(package, "FRAGMENT")
        for own in name, f"_{name}":
            self._library.define(own + self.schema)
        self._library.impl(name, self._outer, "CompositeImplicitAutograd")
        self._library.impl(f"_{name}", self._inner, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{package}::_{name}", self._outline, lib=self._library)
        self.public, self._private = (getattr(getattr(torch.ops, package), each).default for each in (name, f"_{name}"))
        if self._floats:
            self._boxed = Boxed(self._library, name, self.schema, self._floats, self._inner, self._outline)
        if self.is_mask:
            self._masked = next(at for at, rule in enumerate(self.limits.inputs) if isinstance(rule, TensorRule))
            for each in self._private, *([self._boxed.operator] if self._floats else []):
                differentiate_mask(each, self._masked, self._library)
        else:
            self._opaque = Opaque(self._library, name, self.schema, self._on_copies, self._outline_on_copies)
        if self.training_routes:
            run, outline = (lambda *v: listed(self._with_gradients(v))), (lambda *v: listed(self._outline(*v)))
            self._trained = Trained(self._library, name, self.schema, run, outline, self._layouts.blank_like)
        rules = enumerate(self.limits.inputs)
        following = [at for at, rule in rules if isinstance(rule, TensorRule) and not rule.dtype]
        self._autocast = Autocast(self._by_reference, following)

    def explain(self, *given: Any) -> str:
        return self.plan(given).choice.words

    def plan(self, given: Sequence[Any]) -> Plan:
        values = self._as_meant(given)
        folding, is_training = self._folding(values), _needs_gradients(values) and not self.is_mask
        flat = folding.flat(values) if folding else values
        cast, why = (flat, None) if self.is_mask else self._for_a_kernel(flat)
        if why:
            return Plan(Choice(f"torch: {why}"), self.by_torch, folding, is_training, shows_steps=True)
        cast = self._layouts.for_seed(cast)
        choice = self.chooser.choose(cast, is_training)
        either = {self.chooser.choose(cast, is_training, in_graph).words for in_graph in (False, True)}
        dtypes = [each.dtype if each is not own else None for each, own in zip(cast, flat, strict=True)]
        device = tensors_in(values)[0].device
        serve = functools.partial(self._serve, choice, folding, dtypes if autocast_dtype(device) else None)
        return Plan(choice, serve, folding, is_training, len(either) > 1 or choice.keeps_scratch)

    def allow_torch(self, plan: Plan) -> None:
        """Raises if kernels are demanded, unless only torch can serve the call."""
        if not plan.shows_steps:
            self.chooser.allow_torch(plan.choice.words)

    def serve_by_torch(self, plan: Plan, given: Sequence[Any]) -> tuple[Any, bool]:
        """Also whether the reference alone would have done."""
        values = self._as_meant(given)
        folding = plan.folding if plan.folding and not plan.folding.rule.is_references else None
        found = self.by_torch(*(folding.flat(values) if folding else values))
        result = found if plan.shows_steps else _map(found, functools.partial(self._layouts.as_promised, values))
        is_untouched = all(map(operator.is_, listed(found), listed(result))) and not self.returned_inputs
        return folding.restored(result) if folding else result, is_untouched and not folding

    def by_torch(self, *values: Any) -> Any:
        return self._new_among(self._by_reference(values))

    def with_other_types(self, *values: Any) -> Any:
        """For arguments that the operator's schema would refuse or convert."""
        self.chooser.allow_torch(OTHER_TYPES)
        self._count("torch", values)
        return self._by_reference(values)

    def with_more(self, values: Sequence[Any], more: Sequence[Any], others: Mapping[str, Any]) -> Any:
        """`more` may stand where the reference has the inputs that the spec passes by name."""
        self.chooser.allow_torch(MORE_ARGUMENTS)
        self._count("torch", values)

        def call(own: Sequence[Any]) -> Any:
            given, named = self._as_passed(own)
            named = {name: v for name, v in named.items() if name not in self.defaults or self.defaults[name] != v}
            with keeping_generators() if self.seeds_torch else contextlib.nullcontext():
                return self.reference(*given, *more, **named, **others)

        folding = self._folding(values)
        if folding and not folding.rule.is_references:
            return folding.restored(call(folding.flat(values)))
        return self._layouts.on_dense(call, values)

    def _count(self, kind: str, values: Sequence[Any]) -> None:
        if not (torch.compiler.is_compiling() or any(map(is_fake, tensors_in(values)))):
            self.counts[kind][0] += 1

    def _by_reference(self, values: Sequence[Any]) -> Any:
        with keeping_generators() if self.seeds_torch else contextlib.nullcontext():
            return self._layouts.on_dense(lambda dense: self._apply(self.reference, dense), values)

    def _new_among(self, result: Any) -> Any:
        if not self.returned_inputs:
            return result
        return self._packed([each for at, each in enumerate(listed(result)) if at not in self.returned_inputs])

    def _outer(self, *given: Any) -> Any:
        values = self._as_meant(given)
        if self.is_mask:
            return self._mask(values)
        if not (folding := self._folding(values)):
            return self._on_rows(values)
        may_be_known = _needs_gradients(values) and not (self.is_random or any(map(is_fake, tensors_in(values))))
        if may_be_known and not (plan := self.plan(given)).choice.kernel:
            # As later calls will be served, since a checkpoint compares what two calls save.
            self.allow_torch(plan)
            self._count("torch", values)
            return self.serve_by_torch(plan, given)[0]
        return folding.restored(self._on_rows(folding.flat(values)))

    def _folding(self, values: Sequence[Any]) -> Folding | None:
        return self.leading.folding(values, self._by_reference) if self.leading else None

    def _on_rows(self, values: Sequence[Any]) -> Any:
        cast, why = self._for_a_kernel(values)
        is_traced, is_training = any(map(is_fake, tensors_in(values))), _needs_gradients(values)
        if self.needs_torchs_numbers and why:
            self.chooser.allow_torch(f"it is random, and {why}")
        elif self.needs_torchs_numbers and not self.seeds_torch and not demands_kernels():
            self._count("torch", values)
            return self.by_torch(*values)  # torch.compile has to see that it draws
        if not why and autocast_dtype(device := tensors_in(values)[0].device):
            with torch.autocast(device.type, enabled=False):
                return self._on_rows(cast)
        if not is_traced:
            self._count("kernel" if not why and self.chooser.choose(values, is_training).kernel else "torch", values)
        if not (why or is_traced):
            return self._with_gradients(values) if is_training else self._private(*values)
        if not why and self.chooser.may_run_kernel(values, is_training):
            return self._packed(self._trained(values)) if is_training else self._unseen(values)
        if not (why or is_training):
            return self._traced_torch(values)
        if is_traced and (self.seeds_torch or not self.is_traceable):
            return self._by_opaque_torch(values)
        try:
            return self.by_torch(*self._layouts.for_seed(values))
        except TypeError:  # it may give torch a symbolic size, or a comparison of two, where only a constant will do
            if not is_traced or self.limits.changed(values):
                raise
            return self._by_opaque_torch(values)

    def _traced_torch(self, values: Sequence[Any]) -> Any:
        """The compiler can then fuse its steps. A reference may be stricter without values than with them."""
        if self.is_traceable and not (self.seeds_torch or self.limits.changed(values)):
            with contextlib.suppress(Exception):
                return _map(self.by_torch(*values), lambda result: self._layouts.blank_like(result).copy_(result))
        return self._unseen(values)

    def _serve(
        self, choice: Choice, folding: Folding | None, dtypes: Sequence[torch.dtype | None] | None, *given: Any
    ) -> Any:
        """`dtypes` are autocast's."""
        values = folding.flat(self._as_meant(given)) if folding else self._as_meant(given)
        if dtypes is None:
            result = self._run(choice, values, values)
        else:
            with torch.autocast(tensors_in(values)[0].device.type, enabled=False):
                values = [value.to(dtype) if dtype else value for value, dtype in zip(values, dtypes, strict=True)]
                result = self._run(choice, values, values)
        guard_backward(listed(result))
        return folding.restored(result) if folding else result

    def _for_a_kernel(self, values: Sequence[Any]) -> tuple[Sequence[Any], str | None]:
        """The arguments as autocast would have them, or why only torch can serve the call."""
        tensors, is_training = tensors_in(values), _needs_gradients(values)
        if is_training and not self.training_routes:
            return values, "gradients are needed, and no version has a backward pass"
        if any(map(_has_tangent, tensors)):
            return values, "tangents are needed"
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
            return values, "an input is sparse or nested"
        if any(
            torch._C._dispatch_keys(each).has(torch._C.DispatchKey.Python) and not is_fake(each) for each in tensors
        ):
            return values, "an input is a tensor subclass with operators of its own"
        if is_training:
            if torch._C._are_functorch_transforms_active():
                return values, "gradients are needed under torch.func"
            for at, (rule, value) in enumerate(zip(self.limits.inputs, values, strict=True)):
                if at not in self.gradients and _needs_gradients([value]):
                    return values, f"the gradient of {rule.name} is needed, which was not judged"
        if not autocast_dtype(tensors[0].device):
            return values, None
        cast = (
            None if self.limits.changed(values) or self.seeds_torch else self._autocast.cast(values, tensors[0].device)
        )
        return (cast, None) if cast else (values, "autocast does more to it than to cast its inputs")

    def _with_gradients(self, values: Sequence[Any]) -> Any:
        choice = self.chooser.choose(values, training=True)
        result = self._run(choice, values, values)
        if choice.kernel:
            guard_backward(listed(result))
        return result

    def _as_meant(self, given: Sequence[Any]) -> Sequence[Any]:
        """The schema lets an integer stand for a float that has a range, and a tuple for a list."""
        values = [list(value) if isinstance(value, tuple) else value for value in given]
        for at in self._floats:
            values[at] = torch.sym_float(values[at])
        for at in self.last_dimensions:
            values[at] = -1 if values[at] == tensors_in(values)[0].ndim - 1 else values[at]
        return values

    def _unseen(self, values: Sequence[Any]) -> Any:
        """Where no rule gives the results' shapes, they may depend on a float, which then has to be a constant."""
        if any(isinstance(values[at], torch.SymFloat) for at in self._floats) and self.results(values) is not None:
            return self._boxed(*values)
        return self._private(*values)

    def _mask(self, values: Sequence[Any]) -> Any:
        x = values[self._masked]
        if x.layout != torch.strided or x.is_nested:
            self._count("torch", values)
            return self.by_torch(*values)
        if not (_has_tangent(x) or torch._C._are_functorch_transforms_active()):
            if not is_fake(x):
                self._count("kernel" if self.chooser.choose(self._layouts.for_seed(values)).kernel else "torch", values)
            return self._unseen(values)
        with torch._C._DisableFuncTorch():  # neither can use the operator's own backward
            ones = torch.ones(x.shape, dtype=x.dtype, device=x.device)
            factors = self._private(*values[: self._masked], ones, *values[self._masked + 1 :])
        return x * factors

    def _by_opaque_torch(self, values: Sequence[Any]) -> Any:
        changed = self.limits.changed(values)
        found = self._opaque(*self._copying(values))  # what autograd saves must not be what is changed below
        count = len(found) - len(changed)
        for tensor, new in zip(changed, found[count:], strict=True):
            tensor.copy_(new)
        return self._packed(found[:count])

    def _on_copies(self, *values: Any) -> list[torch.Tensor]:
        """The reference's results, then what it has made of the inputs that it changes."""
        own = self._layouts.for_seed(self._copying(values))
        return [
            self._layouts.blank_like(each).copy_(each)
            for each in (*listed(self.by_torch(*own)), *self.limits.changed(own))
        ]

    def _outline_on_copies(self, *values: Any) -> list[torch.Tensor]:
        return [*listed(self._outline(*values)), *map(self._layouts.blank_like, self.limits.changed(values))]

    def _inner(self, *given: Any) -> Any:
        values = self._layouts.for_seed(given)
        return self._run(self.chooser.choose(values), values, given)

    def _run(self, choice: Choice, values: Sequence[Any], given: Sequence[Any]) -> Any:
        device = tensors_in(values)[0].device
        if not choice.kernel:
            self.chooser.allow_torch(choice.words)
            return _map(self.by_torch(*values), functools.partial(self._layouts.as_promised, given))
        rules = self.limits.inputs
        exact = [(choice.scalars or {}).get(rule.name, value) for rule, value in zip(rules, values, strict=True)]
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            if choice.index_ranges:
                from kernelmill.export.runtime.indices import check_indices  # it needs Triton, which a Mac lacks

                check_indices(choice.index_ranges, [rule.name for rule in rules], values)
            if choice.keeps_scratch:
                with in_turn(device) as results:
                    results += listed(result := self._apply(choice.kernel, exact))
            else:
                result = self._apply(choice.kernel, exact)
            result = _map(self._new_among(result), functools.partial(self._layouts.as_promised, given))
        for tensor in self.limits.changed(values):  # so that autograd refuses to use what it has saved of it
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
        return result

    def _outline(self, *values: Any) -> Any:
        """Blanks like the results. The reference knows best, but it may read values, or be stricter without them."""
        if self.is_traceable:
            try:
                return _map(self.by_torch(*self._with_any_seed(values)), self._layouts.blank_like)
            except Exception:
                if self.results(values) is None:
                    raise
        if (results := self.results(values)) is None:
            return _map(self.by_torch(*values), self._layouts.blank_like)
        first = tensors_in(values)[0]
        return self._packed([self._layouts.blank_like(first.new_empty(shape, dtype=dtype)) for shape, dtype in results])

    def _with_any_seed(self, values: Sequence[Any]) -> Sequence[Any]:
        """Or torch.compile would compile again for each seed. A small range may be a size, and stays."""
        allowed = [rule.allowed if isinstance(rule, ScalarRule) else None for rule in self.limits.inputs]
        ranges = [each if isinstance(each, range) else None for each in allowed]
        is_seed = [self.seeds_torch and each and each[-1] >= _FEWEST_SEEDS for each in ranges]
        return [each[0] if each and seed else value for each, seed, value in zip(ranges, is_seed, values, strict=True)]

    def _copying(self, values: Sequence[Any]) -> list[Any]:
        changed = list(map(id, self.limits.changed(values)))
        return [value.clone() if id(value) in changed else value for value in values]

    def _packed(self, results: list[torch.Tensor]) -> Any:
        """As the schema returns them."""
        return tuple(results) if results[1:] or self.schema.endswith("[]") else next(iter(results), None)

    def _apply(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        given, named = self._as_passed(values)
        return function(*given, **named)

    def _as_passed(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Those that go by position, and those that go by name."""
        given = {rule.name: value for rule, value in zip(self.limits.inputs, values, strict=True)}
        named = {name: given.pop(name) for name in self.keywords}
        return list(given.values()), named


def _needs_gradients(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(values))


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _map(result: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return (
        tuple(map(change, result)) if isinstance(result, tuple | list) else None if result is None else change(result)
    )
