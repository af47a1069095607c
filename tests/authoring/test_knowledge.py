import subprocess
import sys

import pytest

from kernelmill.authoring import knowledge
from kernelmill.authoring.scaffold import from_catalogue, new_op
from kernelmill.bundle import LIBRARY
from kernelmill.failures import KINDS, Failure
from kernelmill.workspace.plan import plan_workspace
from manual import examples

COMPILE = """
import runpy, sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

for file in sys.argv[1:]:
    for name, found in runpy.run_path(file).items():
        kernel = found.fn if isinstance(found, triton.runtime.Autotuner) else found
        if isinstance(kernel, triton.runtime.JITFunction) and "out_ptr" in kernel.arg_names:
            blocks = {p.name: 32 for p in kernel.params if p.is_constexpr}
            types = {n: "*fp16" if n.endswith("_ptr") else "i32" for n in kernel.arg_names}
            types |= dict.fromkeys(blocks, "constexpr")
            assert triton.compile(ASTSource(kernel, types, blocks), target=GPUTarget("cuda", 90, 32)).asm["cubin"]
            print(file)
"""


def test_every_snippet_compiles(tmp_path):
    snippets = [code for page in knowledge.PAGES for code in examples(f"knowledge/{page}.md", "python")]
    files = [tmp_path / f"snippet{at}.py" for at in range(len(snippets))]
    for file, code in zip(files, snippets, strict=True):
        file.write_text(f"import triton\nimport triton.language as tl\n{code}")
    done = subprocess.run([sys.executable, "-c", COMPILE, *files], capture_output=True, text=True)
    assert len(files) >= 5 and done.stdout.split() == list(map(str, files)), done.stderr


@pytest.mark.slow
def test_every_template_passes(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    for pattern, op in knowledge.EXAMPLES.items():
        assert new_op(op).kernel.read_text() == knowledge.template(pattern)
    workspace.judge()
    assert [workspace.verdicts(op) for op in knowledge.EXAMPLES.values()] == [{"v1": "passed"}] * 4


def test_the_catalogue_covers_the_library_and_can_start_each_op(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    library = {folder.name for folder in LIBRARY.iterdir()}
    assert {name for name, entry in knowledge.catalogue().items() if not entry.spec} == library
    for name in [*knowledge.catalogue(), "swish"]:
        assert "TODO" not in new_op(name).kernel.read_text()
    assert not plan_workspace("any", "any").broken


def test_each_topic_that_a_failure_can_name_has_an_entry():
    assert {kind.topic for kind in KINDS.values()} | {
        "large-offsets",
        "strides",
        "autotune",
        "masked-lanes",
    } == knowledge.error_entries().keys()


@pytest.mark.parametrize("verdict", ["invalid", "crashed", "timeout", "wrong", "disqualified", "unsupported"])
def test_every_rejection_names_a_topic(verdict):
    assert Failure(verdict, "for a reason that is new").topic() in knowledge.error_entries()


def test_new_writes_a_backward_pass_only_when_asked(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    for name in knowledge.catalogue():
        for gradients in False, True:
            files, kernel = from_catalogue(name, gradients=gradients)
            compile(kernel, name, "exec")
            assert ("\ngradients:" in files["spec.yaml"], "def backward" in kernel) == (gradients, gradients), name
    new_op("silu", gradients=True)
    assert workspace.check("silu", "v1", "--quick")["reason"] is None
