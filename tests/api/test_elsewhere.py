"""From a notebook, and under the pytest plugin."""

import subprocess
import sys

from support import ADD, edited

CELL = """
import linecache, sys
source = sys.argv[1]
linecache.cache["<cell 1>"] = (len(source), None, source.splitlines(True), "<cell 1>")
exec(compile(source, "<cell 1>", "exec"))
import kernelmill
print(kernelmill.check(solve, torch.add, (torch.ones(20), torch.ones(20))))
"""


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=300)


def test_a_kernel_whose_source_is_in_no_file():
    done = python("-c", CELL, edited(ADD, "x + y, offs < n", "x + y, offs <= n"))
    assert done.stdout.startswith("solve: wrong.") and "(<cell 1>:11)" in done.stdout, done.stdout + done.stderr


def test_neither_the_package_nor_its_plugin_imports_anything_heavy(tmp_path):
    loaded = "{name for name in sys.modules if name.startswith(('kernelmill', 'torch', 'pydantic'))}"
    test = f"import sys\ndef test():\n    assert {loaded} == {{'kernelmill', 'kernelmill.pytest_plugin'}}\n"
    (tmp_path / "test_other.py").write_text(test)
    done = python("-m", "pytest", "-p", "no:hypothesispytest", "-p", "no:anyio", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
