"""The manual's executor passes the conformance suite, and faulty executors fail it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from langcode.jupyter.conformance import CAPABILITIES

PAGE = (Path(__file__).parents[3] / "docs/own-executor.md").read_text("utf-8")

FAULTY = """
import contextlib, io, pytest
from langcode.jupyter import ExecutionResult
from langcode.jupyter.conformance import ExecutorSuite

class Forgetful:
    async def run_cell(self, code, timeout=None):
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(Exception):
            exec(code, {})
        return ExecutionResult(text=printed.getvalue())

@pytest.fixture
async def executor():
    yield Forgetful()

class TestForgetful(ExecutorSuite):
    pass

class TestMisspelt(ExecutorSuite):
    capabilities = {"imagse"}
"""


def run_pytest(folder, source, *arguments):
    """As a user would: outside the checkout, without its settings."""
    (folder / "test_mine.py").write_text(source, "utf-8")
    environment = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(Path(__file__).parents[3]),
    }
    command = [sys.executable, "-m", "pytest", "-p", "anyio.pytest_plugin", "-q", "-rsfE", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8")


@pytest.mark.skipif(os.name == "nt", reason="jupyter_client's interrupt does not end a sleep on Windows")
def test_the_manuals_executor_conforms(tmp_path):
    executor, _, tests = re.findall(r"(?ms)^```python\n(.*?)^```$", PAGE)
    done = run_pytest(tmp_path, executor + tests)
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 13
    assert "needs the capability 'kill'" in done.stdout
    assert "needs the method checkpoint()" in done.stdout


def test_a_faulty_executor_and_a_misspelt_capability_fail(tmp_path):
    report = run_pytest(tmp_path, FAULTY, "-k", "namespace or exception_is_a_result").stdout
    assert "2 failed" in report
    assert "assert ('ok', False, '') == ('ok', False, '[0, 3, 6]')" in report
    assert "No case needs ['imagse']" in report


def test_the_manual_lists_every_capability():
    assert dict(re.findall(r"(?m)^\| `([a-z]+)` \| (.*) \|$", PAGE)) == CAPABILITIES
