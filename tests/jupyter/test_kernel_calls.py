"""The host's calls of kernel-side functions."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest

from langcode._support.kernel_calls import KernelCall, KernelCallError, QuickCalls, kernel_side
from langcode.errors import KernelError
from langcode.jupyter import AsyncJupyter

pytestmark = pytest.mark.anyio

MISTAKES = """
from langcode._support.kernel_calls import KernelCall, kernel_side

KernelCall(kernel_side.shell.seeding.reseed, seed=1)
KernelCall(kernel_side.shell.seeding.renamed, seed=1)
KernelCall(kernel_side.shell.seeding.reseed, renamed=1)
KernelCall(kernel_side.shell.seeding.reseed, seed="1")
"""


async def test_a_function_gets_the_namespace_and_its_error_comes_back(tmp_path):
    async with AsyncJupyter.local(cwd=tmp_path) as jupyter:
        await jupyter.run_cell("total = 7")
        rows = await KernelCall(kernel_side.transfer.summaries.describe).run(jupyter.evaluate)
        assert [row[:2] for row in rows] == [["total", "int"]]
        with pytest.raises(KernelCallError) as caught:
            await KernelCall(kernel_side.shell.stock.set_up, folder=str(tmp_path / "missing")).run(
                jupyter.evaluate
            )
        assert (caught.value.name, caught.value.errno) == ("FileNotFoundError", errno.ENOENT)


@pytest.mark.parametrize(("version", "kind"), [("", "bytes"), ("b'other'", "str")])
async def test_only_a_kernel_of_the_hosts_python_is_sent_bytecode(tmp_path, version, kind):
    async with AsyncJupyter.local(cwd=tmp_path) as jupyter:
        await jupyter.run_cell(
            f"import importlib.util as util, sys; {version and 'util.MAGIC_NUMBER ='} {version}"
        )
        assert (
            await KernelCall(kernel_side.inspecting.imports.check, "import os", ["os"]).run(jupyter.evaluate)
            is None
        )
        sent = "[s for f in sys.meta_path for n, s in getattr(f, 'sources', {}).items() if n.endswith('.imports')]"
        assert await jupyter.evaluate(f"type({sent}[0]).__name__") == kind


class BareKernel:
    """Evaluates in this process, where the modules that it is sent go at the test's end."""

    def __init__(self):
        self.names, self.sizes = {"total": 7}, []

    async def evaluate(self, expression):
        self.sizes.append(len(expression))
        return eval(expression, self.names)

    async def call(self, call):
        return await call.run(self.evaluate)

    def restart(self):
        for name in [name for name in sys.modules if name.startswith("_langcode_")]:
            if (module := sys.modules.pop(name)) in sys.meta_path:
                sys.meta_path.remove(module)


@pytest.fixture
def kernel():
    bare = BareKernel()
    bare.restart()
    yield bare
    bare.restart()


async def test_quick_calls_share_a_request_and_fail_one_by_one(kernel, tmp_path):
    failing = KernelCall(kernel_side.transfer.file_access.list_folder, str(tmp_path / "missing"))
    listing = KernelCall(kernel_side.transfer.summaries.describe)
    importing = KernelCall(kernel_side.inspecting.imports.check, "import absent", ["absent"])
    quick = QuickCalls([failing, listing, importing])
    assert await quick.call(kernel.call, KernelCall(kernel_side.inspecting.cell.nan_variables, [])) == []
    kernel.sizes.clear()
    with pytest.raises(KernelCallError, match="FileNotFoundError"):
        await quick.call(kernel.call, failing)
    assert await quick.call(kernel.call, listing) == [["total", "int", "7"]] and kernel.sizes == []
    assert "No module named 'absent'" in await quick.call(kernel.call, importing) and len(kernel.sizes) == 1


async def test_only_the_modules_that_a_kernel_lacks_are_sent(kernel):
    await kernel.call(KernelCall(kernel_side.inspecting.cell.findings))
    first = kernel.sizes[-1]
    await kernel.call(KernelCall(kernel_side.inspecting.losses.measure, 1))  # `cell` imports this module.
    assert kernel.sizes[-1] < first / 20


async def test_a_kernel_that_is_replaced_between_two_requests_gets_all_modules(kernel):
    async def evaluate(expression):
        answer = await kernel.evaluate(expression)
        if isinstance(answer, str):
            kernel.restart()
        return answer

    await kernel.call(KernelCall(kernel_side.transfer.summaries.describe))
    assert await KernelCall(kernel_side.inspecting.cell.nan_variables, ["total"]).run(evaluate) == []


@pytest.mark.parametrize("answer", [None, 7, "", {}, [], [7], [{"error": "no"}], [{"error": {"name": 1}}]])
async def test_an_answer_of_the_wrong_shape_is_refused(answer):
    async def evaluate(expression):
        return answer

    with pytest.raises(KernelError, match="malformed"):
        await KernelCall(kernel_side.shell.seeding.reseed, 1).run(evaluate)


@pytest.mark.slow
def test_mypy_sees_a_renamed_function_or_argument(tmp_path):
    (path := tmp_path / "mistakes.py").write_text(MISTAKES)
    command = [sys.executable, "-m", "mypy", path]
    found = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert {line.split(":")[1] for line in found.stdout.splitlines() if ": error:" in line} == {"5", "6", "7"}
