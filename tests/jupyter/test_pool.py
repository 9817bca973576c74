import asyncio
from pathlib import Path

import anyio
import pytest

from langcode._support.loops import core
from langcode.errors import KernelError, SessionClosedError, UsageError
from langcode.jupyter import KernelPool
from tests.support.processes import is_running, pid_of


def test_each_kernel_is_fresh_and_has_a_private_folder():
    with KernelPool(1, environ={"COLOUR": "red"}) as pool:
        for _ in range(3):
            with pool.acquire() as jupyter:
                probe = "import os; print('x' in dir(), os.listdir(), os.environ['COLOUR'])"
                assert jupyter.run_cell(probe).text == "False [] red"
                folder = Path(jupyter.run_cell("x = open('f', 'w').close(); print(os.getcwd())").text)
                pid = pid_of(jupyter)
            assert not folder.exists()
            assert not is_running(pid)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_acquire_waits_past_max_active_and_a_cancelled_wait_takes_no_place():
    active, most = set(), []

    async def use(number):
        async with pool.acquire() as jupyter:
            active.add(number)
            await jupyter.run_cell("import time; time.sleep(0.05)")
            most.append(len(active))
            active.remove(number)

    async with KernelPool(2, max_active=2) as pool:
        for delay in range(6):
            with anyio.move_on_after(delay / 1000):
                async with pool.acquire():
                    pass
        async with pool.acquire(), pool.acquire():
            with anyio.move_on_after(0.1) as waited:
                await use(0)
        assert waited.cancelled_caught
        async with anyio.create_task_group() as tasks:
            for number in range(6):
                tasks.start_soon(use, number)
    assert (len(most), max(most)) == (6, 2)


def test_closing_the_pool_closes_kernels_in_use():
    pool = KernelPool(0)
    with pool.acquire() as jupyter:
        pool.close()
        with pytest.raises(SessionClosedError):
            jupyter.run_cell("1")
    with pytest.raises(SessionClosedError), pool.acquire():
        pass


def test_bad_options_fail_at_once():
    with pytest.raises(UsageError, match="size"):
        KernelPool(-1)
    with pytest.raises(UsageError, match="timeout"):
        KernelPool(timeout=-1)
    with pytest.raises(KernelError, match="no_such_module"), KernelPool(preload=["no_such_module"]):
        pass


def test_a_failure_that_has_passed_is_not_raised_later(tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "fussy.py").write_text("raise OSError('not yet')")
    pool = KernelPool(size=2, cwd=folder, preload=["fussy"])
    try:
        with pytest.raises(KernelError, match="not yet"):
            core.run(lambda: asyncio.gather(*(started for _, started in pool._spares)))
        core.run(lambda: asyncio.wait([started for _, started in pool._spares]))
        (folder / "fussy.py").write_text("ready = 'at last'")
        with pool.acquire() as jupyter:
            assert jupyter.run_cell("import fussy; print(fussy.ready)").stdout == "at last\n"
    finally:
        pool.close()
