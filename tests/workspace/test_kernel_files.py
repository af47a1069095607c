import pytest

from kernelmill.authoring.versions import add_version
from kernelmill.engine.source import inspect_source
from kernelmill.errors import KernelFault, UsageError
from kernelmill.spec.limits import SOURCE_BYTES
from support import ADD, ADD_SPEC

CLEAN = f'"""Größe.\n\nMore.\n"""\n{ADD}'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        *(CLEAN.replace("\n", end).encode() for end in ("\r\n", "\r", " \t\n", "\n\n")),
        CLEAN.rstrip().encode(),
        f"# coding: latin-1\n{CLEAN}".encode("latin-1"),
        CLEAN.encode().ljust(SOURCE_BYTES, b"#"),
    ],
    ids=range(8),
)
def test_a_kernel_as_an_editor_saves_it_is_the_same_version(saved):
    assert inspect_source(saved, "v1.py") == inspect_source(CLEAN.encode(), "v1.py")


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        (CLEAN.encode("utf-16"), "cannot read UTF-16; save the file as UTF-8"),
        (f"{ADD}# größe".encode("cp1252"), "save the file as UTF-8 (v1.py:20)"),
        (CLEAN.encode().ljust(SOURCE_BYTES + 1, b"#"), "larger than the limit of 256 KiB"),
        (f"solve = {'1 + ' * 5000}1".encode(), "nested too deeply"),
    ],
    ids=range(4),
)
def test_one_that_cannot_be_read_is_invalid_with_the_cause(saved, reason):
    with pytest.raises(KernelFault) as fault:
        inspect_source(saved, "v1.py")
    assert fault.value.verdict == "invalid" and reason in fault.value.reason


def test_a_title_that_json_cannot_hold_is_escaped():
    assert inspect_source(rb'"""\ud800"""' + f"\n{ADD}".encode(), "v1.py")["title"] == r"\ud800"


def test_neither_a_copy_from_windows_nor_a_huge_file_is_added(workspace, monkeypatch):
    monkeypatch.chdir(workspace.add("add", ADD_SPEC, {"v1": ADD}).root)
    assert add_version("add", ADD.replace("\n", "\r\n").encode("utf-8-sig")).name == "v1.py"
    with pytest.raises(UsageError, match="larger than the limit"):
        add_version("add", b"#" * (SOURCE_BYTES + 1))
