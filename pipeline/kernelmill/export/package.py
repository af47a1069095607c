"""The files of an exported package."""

import ast
import base64
import hashlib
import json
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelmill.bundle import PACKAGE
from kernelmill.execution.process.imports import FOLDERS
from kernelmill.export.destination import Files
from kernelmill.export.helpers import FOLDER, helpers_of, names_of, relocated, requirement_for
from kernelmill.export.interface import Parameter, identifier, key_of, parameters_of, result_of, schema_of, signature_of
from kernelmill.export.retired import KERNELS_BUILD, Retired
from kernelmill.export.selection import Selection
from kernelmill.files import digest
from kernelmill.records.environment import Platform
from kernelmill.records.op import Behaviour
from kernelmill.records.version import SNAPSHOT
from kernelmill.report import wording
from kernelmill.spec.inputs import FloatRange, Index, IntRange, Order, Range, TensorInput
from kernelmill.spec.model import REFERENCE_FILE, Spec
from kernelmill.templating import templates_in

_HERE = Path(__file__).parent
_BORROWED = (  # beside runtime/, in one folder
    "spec/binding",
    "spec/expression",
    "execution/devices/patching",
    *(f"execution/devices/interpreter/{name}" for name in ("gpu_only", "language", "masks", "numerics")),
)
_OWN_IMPORT = re.compile(rb"from kernelmill[.\w]*\.(?:interpreter\b|(\w+))(?= import)")
_OWN_NAMES = ("apply", "explain", "prove", "stats", "use")
_INTERPRETED = "sm_90"  # what versions are compiled for where there is no GPU


class Package:
    """`ops` is by the ops' own names, of which Python may not accept all. `earlier` are those of the last export."""

    def __init__(
        self, name: str, ops: Mapping[str, Selection], platform: Platform | None, earlier: Mapping[str, Retired] = {}
    ) -> None:
        self.name, self.ops, self._platform = name, dict(ops), platform
        self.retired = {op: retired for op, retired in earlier.items() if op not in ops}
        self.functions = {op: retired.function for op, retired in earlier.items()}
        for op in (op for op in ops if op not in earlier):
            self.functions[op] = identifier(op, [*_OWN_NAMES, *self.functions.values()])
        self._templates = templates_in(_HERE / "templates")
        self._templates.filters.update(repr=repr, text=wording.text)
        self._templates.globals.update(package=self, platform=platform, say=wording)

    @cached_property
    def requirements(self) -> dict[str, str]:
        """By top-level module, the distributions that the exported entries come from."""
        entries = [version.plan.entry for op in self.ops.values() for version in op.kernels.values()]
        modules = sorted({entry.partition(":")[0].partition(".")[0] for entry in entries if entry})
        return {module: found for module in modules if (found := requirement_for(module))}

    def only(self, op: str) -> "Package":
        return Package(self.name, {op: self.ops[op]}, self._platform, {op: Retired(self.functions[op], {})})

    def code(self) -> Files:
        code = self._runtime() | {
            "__init__.py": self._render("init.py", own_names=list(_OWN_NAMES)),
            "_ops/__init__.py": b"",
        }
        for op in self.ops:
            code |= self._op_files(op)
        for retired in self.retired.values():
            code |= {f"_ops/{retired.function}/{name}": content for name, content in retired.files.items()}
        return {f"{self.name}/{path}": content for path, content in code.items()}

    def files(self) -> Files:
        code = self.code()
        project = self._render("pyproject.toml", stamp=digest(*code, *code.values()))
        return code | {"pyproject.toml": project, "README.md": self._render("README.md", for_kernels=False)}

    def files_for_kernels(self) -> Files:
        """For Hugging Face's `kernels`, which imports the package under its `id`, so the code is the same."""
        code = self.code()
        hashes = {path: base64.b64encode(hashlib.sha256(content).digest()).decode() for path, content in code.items()}
        metadata = {
            "name": self.name.lower().replace("_", "-").ljust(2, "0"),
            "id": self.name,
            "version": 1,
            "license": "unknown",
            "python-depends": [],
            "backend": {"type": "cuda"},
            "digest": {"algorithm": "sha256", "files": {path.partition("/")[2]: own for path, own in hashes.items()}},
        }
        files = {f"{KERNELS_BUILD}/{path.partition('/')[2]}": content for path, content in code.items()}
        files[f"{KERNELS_BUILD}/metadata.json"] = json.dumps(metadata, indent=1).encode()
        return files | {"README.md": self._render("README.md", for_kernels=True)}

    def as_version(self, op: str, folder: Path, contenders: Sequence[Mapping[str, Any]] = ()) -> bytes:
        """A kernel file that calls the op of the package in `folder`: to be judged, or with `contenders` timed."""
        return self._render("version.py", op=op, folder=str(folder), folders=FOLDERS, contenders=list(contenders))

    def signature(self, op: str) -> str:
        return f"{self.functions[op]}({signature_of(self._parameters(op))})"

    def by_name(self, op: str) -> dict[str, str]:
        """The function's parameter for each of the spec's inputs."""
        spec = self.ops[op].results.plan.spec
        return {name: parameter.name for name, parameter in zip(spec.inputs, parameters_of(spec), strict=True)}

    def other_imports(self, op: str) -> list[str]:
        """What the op imports at once, beyond torch, Triton and the standard library."""
        trees = [ast.parse(source) for name, source in self._op_files(op).items() if name.endswith(".py")]
        nodes = [node for tree in trees for node in tree.body]
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        if not (reference := self.ops[op].results.plan.spec.reference).startswith(REFERENCE_FILE):
            names.append(reference)
        copied = names_of(
            {name.partition(f"/{FOLDER}/")[2]: b"" for name in self._op_files(op) if f"/{FOLDER}/" in name}
        )
        known = {"torch", "triton", self.name, *copied, *self.requirements, *sys.stdlib_module_names}
        return sorted({name.partition(".")[0] for name in names} - known)

    def _parameters(self, op: str) -> list[Parameter]:
        return parameters_of(self.ops[op].results.plan.spec, self.ops[op].behaviour.defaults)

    def _runtime(self) -> Files:
        sources = [*sorted((_HERE / "runtime").glob("*.py")), *(PACKAGE / f"{name}.py" for name in _BORROWED)]
        return {f"_runtime/{path.name}": _OWN_IMPORT.sub(rb"from .\1", path.read_bytes()) for path in sources}

    def _op_files(self, op: str) -> Files:
        selection, function = self.ops[op], self.functions[op]
        snapshot = selection.results.plan.snapshot
        spec, parameters = snapshot.spec, self._parameters(op)
        file, _, attribute = spec.reference.rpartition(":")
        assert self._platform
        capability = int((self._platform.capability or _INTERPRETED).removeprefix("sm_"))
        files = {
            f"{module}.py": version.plan.records["write"].with_name(SNAPSHOT).read_bytes()
            for module, version in selection.kernels.items()
        }
        files |= {REFERENCE_FILE: (snapshot.reference_source or "").encode()} if file else {}
        records = [path for version in selection.kernels.values() for path in version.plan.records.values()]
        helpers = helpers_of([selection.results.plan.records["spec"], *records], self.requirements)
        files |= {f"{FOLDER}/{name}": content for name, content in helpers.items()}
        names, home = names_of(helpers), f"{self.name}._ops.{function}.{FOLDER}"
        files |= {name: relocated(content, names, home) for name, content in files.items() if name.endswith(".py")}
        returned = {at: self.by_name(op)[name] for at, name in selection.behaviour.returned_inputs.items()}
        files["__init__.py"] = self._render(
            "op.py",
            op=op,
            spec=spec,
            selection=selection,
            parameters=parameters,
            schema=schema_of(parameters, selection.returns, returned),
            result=result_of(selection.returns, returned) if returned else "_new",
            signature=signature_of(parameters, takes_more=True),
            key=key_of(spec, parameters),
            tensors=[own for name, own in self.by_name(op).items() if name in spec.tensors],
            leading=_leading(spec) if selection.behaviour.foldings else None,
            rules=[_rule(spec, name, selection.behaviour) for name in spec.inputs],
            axes={axis: _sizes(spec, axis) for axis in spec.limits},
            dotted_reference=f"{home}.{spec.reference}"
            if spec.reference.partition(".")[0] in names
            else spec.reference,
            own_reference=attribute if file else None,
            gradients=list(map(list(spec.inputs).index, spec.gradients)),
            capability=divmod(capability, 10),
        )
        return {f"_ops/{function}/{name}": content for name, content in files.items()}

    def _render(self, template: str, **values: Any) -> bytes:
        return self._templates.get_template(f"{template}.j2").render(**values).encode()


def _rule(spec: Spec, name: str, behaviour: Behaviour) -> str:
    given = spec.inputs[name]
    if isinstance(given, FloatRange):
        return f"_limits.ScalarRule({name!r}, _limits.Interval{given.bounds!r})"
    if not isinstance(given, TensorInput):
        allowed = range(given.bounds[0], given.bounds[1] + 1) if isinstance(given, IntRange) else given.levels
        return f"_limits.ScalarRule({name!r}, {allowed!r})"
    traits: dict[str, Any] = {
        "dtype": given.fixed_dtype,
        "dense": given.layout not in ("any", "rows"),
        "rows": given.layout == "rows",
        "order": given.layout.order if isinstance(given.layout, Order) else None,
        "mutated": name in spec.mutates,
        "markers": behaviour.indices.get(name),
    }
    if name in behaviour.indices and isinstance(given.values, Index):
        traits["bound"] = given.values.index
    elif name in behaviour.indices and isinstance(given.values, Range):
        traits |= {"least": given.values.range[0], "bound": f"({given.values.range[1]}) + 1"}
    unusual = "".join(f", {trait}={value!r}" for trait, value in traits.items() if value)
    return f"_limits.TensorRule({name!r}, {given.shape!r}{unusual})"


def _leading(spec: Spec) -> dict[str, Any]:
    tensors = {at: given for at, given in enumerate(spec.inputs.values()) if isinstance(given, TensorInput)}
    rows = next(iter(tensors.values())).shape[0]
    return {
        "ranks": {at: len(given.shape) for at, given in tensors.items()},
        "places": [at for at, given in tensors.items() if rows in given.shape],
        "changed": list(map(list(spec.inputs).index, spec.mutates)),
    }


def _sizes(spec: Spec, axis: str) -> list[int] | range:
    limits = spec.limits[axis]
    least = limits.min + -limits.min % limits.multiple_of
    return sorted(limits.choice) if limits.choice else range(least, spec.largest(axis) + 1, limits.multiple_of)
