"""The workspace's own modules that an op's code imports. An export copies them, and rewrites the imports."""

import ast
import importlib.metadata
import json
from collections.abc import Collection, Iterable
from importlib.util import decode_source
from pathlib import Path
from urllib.parse import unquote, urlparse

from kernelmill.execution.dependencies import Surroundings
from kernelmill.export.destination import Files
from kernelmill.records.dependencies import Dependencies, Dependency, dependencies_of

FOLDER = "_helpers"


def helpers_of(records: Iterable[Path], installed: Collection[str]) -> Files:
    """What those records' jobs loaded from the workspace, by its path as a module. Not the `installed` ones."""
    lists = filter(None, (Dependencies.read_if_present(dependencies_of(record)) for record in records))
    loaded = [entry for listed in lists for entry in listed.entries]
    own = [Path(entry.name) for entry in loaded if entry.kind == "file" and not Path(entry.name).is_absolute()]
    found: Files = {}
    for module in loaded:
        if module.kind == "module" and module.state and "." not in module.name and module.name not in installed:
            origin = Path(module.state)
            top = origin.parent if origin.name == "__init__.py" else origin
            if files := [file for file in own if file.is_relative_to(top)]:
                files += top.rglob("*.py") if origin != top else []  # a package may import more on another path
                found |= {str(file.relative_to(top.parent)): file.read_bytes() for file in files}
    folders = {folder for name in found for folder in Path(name).parents}
    return {str(folder / "__init__.py"): b"" for folder in sorted(folders)} | dict(sorted(found.items()))


def names_of(helpers: Files) -> set[str]:
    return {Path(name).parts[0].removesuffix(".py") for name in helpers} - {"__init__"}


def relocated(source: bytes, names: Collection[str], package: str) -> bytes:
    """With its imports of those top-level modules taken from `package`. Every line keeps its number."""
    lines = decode_source(source).removeprefix("\ufeff").encode().split(b"\n") if names else []
    imports = (
        [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)] if names else []
    )
    changed = [(node, text) for node in imports if (text := _from_package(node, names, package))]
    for node, text in sorted(changed, key=lambda entry: (entry[0].lineno, entry[0].col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        whole = lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = [whole, *[b""] * (last - first)]
    return b"\n".join(lines) if changed else source


def _from_package(node: ast.Import | ast.ImportFrom, names: Collection[str], package: str) -> str | None:
    if isinstance(node, ast.ImportFrom):
        is_helper = not node.level and str(node.module).partition(".")[0] in names
        return ast.unparse(ast.ImportFrom(f"{package}.{node.module}", node.names, 0)) if is_helper else None
    if not any(alias.name.partition(".")[0] in names for alias in node.names):
        return None
    statements = []
    for alias in node.names:
        top = alias.name.partition(".")[0]
        if top not in names:
            statements.append(ast.unparse(ast.Import([alias])))
        elif alias.asname:
            statements.append(f"import {package}.{alias.name} as {alias.asname}")
        else:
            statements += [f"import {package}.{alias.name} as {top}"] * (top != alias.name)
            statements.append(f"from {package} import {top}")
    return "; ".join(statements)


def requirement_for(module: str) -> str | None:
    """The installed distribution that has this top-level module, in the version that was judged."""
    for name in importlib.metadata.packages_distributions().get(module, ()):
        return f"{name}=={importlib.metadata.version(name)}"
    origin = Path(Surroundings().state_of(Dependency(kind="module", name=module)) or "/").absolute()
    for distribution in importlib.metadata.distributions():  # an editable one need not list its modules
        source = json.loads(distribution.read_text("direct_url.json") or "{}")
        if source.get("dir_info", {}).get("editable") and origin.is_relative_to(unquote(urlparse(source["url"]).path)):
            return f"{distribution.name}=={distribution.version}"
    return None
