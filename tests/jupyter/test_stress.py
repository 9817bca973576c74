"""What servers put a session through: cancellations, and a lack of descriptors or disk."""

import asyncio
import contextlib
import errno
import json
import logging
import random
import subprocess
import sys
import tempfile

import pytest

from langcode.jupyter import AsyncJupyter, Jupyter, KernelPool
from tests.support.processes import KERNEL_ENV, eventually, is_running


def test_deadlines_lose_no_slot_of_a_pool():
    chance = random.Random(0)

    async def request(pool):
        for _ in range(15):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(chance.random() * 0.15), pool.acquire() as jupyter:
                    await jupyter.run_cell("1")

    async def main():
        async with KernelPool(size=2, max_active=3, env=KERNEL_ENV) as pool:
            await asyncio.gather(*(request(pool) for _ in range(4)))
            async with asyncio.timeout(60), pool.acquire() as a, pool.acquire() as b, pool.acquire() as c:
                return [(await each.run_cell("2")).text for each in (a, b, c)]

    assert asyncio.run(main()) == ["2"] * 3


def test_a_task_that_is_cancelled_as_it_leaves_still_closes_its_kernel_and_frees_its_slot():
    kept, pids = [], []

    async def use(manager):
        async with manager as jupyter:
            kept.append(jupyter)
            pids.append(await jupyter.evaluate("__import__('os').getpid()"))
            asyncio.current_task().cancel()

    async def main():
        async with KernelPool(size=0, max_active=1, env=KERNEL_ENV) as pool, asyncio.timeout(60):
            for manager in (AsyncJupyter.local(KERNEL_ENV), pool.acquire(), pool.acquire()):
                with pytest.raises(asyncio.CancelledError):
                    await asyncio.create_task(use(manager))
            assert eventually(lambda: not any(map(is_running, pids)))

    asyncio.run(main())


def test_a_full_temporary_folder_leaves_a_marked_gap_in_the_notebook(jupyter, tmp_path, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    jupyter.run_cell("'first'")
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", full)
        jupyter.run_cell("print('x' * 100_000)")
        jupyter.variables()  # Waits for the session to have noted that cell.
    jupyter.run_cell("print('y' * 100_000)")
    jupyter.run_cell("'last'")
    cells = json.loads(jupyter.to_notebook(tmp_path / "out.ipynb").read_text())["cells"]
    assert [cell["source"][0][:19] for cell in cells] == [
        "'first'",
        "One cell is missing",
        "print('y' * 100_000",
        "'last'",
    ]


OUT_OF_DESCRIPTORS = """
import contextlib, os, resource
from langcode.errors import LangcodeError
from langcode.jupyter import Jupyter

with Jupyter.local() as jupyter:
    jupyter.run_cell("x = 1")
    point = jupyter.checkpoint()
    jupyter.to_notebook("first.ipynb")
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(1))
    for call in (Jupyter.local, jupyter.fork, lambda: jupyter.restore(point), lambda: jupyter.to_notebook("a.ipynb")):
        try:
            call()
        except OSError as error:
            print(isinstance(error, LangcodeError), "run out of file descriptors" in str(error))
    list(map(os.close, taken))
    print(jupyter.run_cell("x").text)
"""


def test_a_host_without_descriptors_says_so_and_carries_on(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", OUT_OF_DESCRIPTORS], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["True True"] * 4 + ["1"], done.stderr


def test_the_log_has_ids_and_neither_code_nor_output(caplog):
    caplog.set_level(logging.DEBUG, "langcode")
    with Jupyter.local(KERNEL_ENV, recover=True) as jupyter:
        jupyter.restore(jupyter.checkpoint())
        result = jupyter.run_cell("print('hunter2'); import os; os._exit(1)")
    told = [
        (record.levelname, record.getMessage())
        for record in caplog.records
        if jupyter.id in record.getMessage()
    ]
    (death,) = [message for level, message in told if level == "WARNING"]
    assert result.events[0].cell_id in death
    assert result.events[0].time <= result.time
    for word in ("started", "restored", "recovered", "closed"):
        assert any(word in message for _, message in told)
    assert "hunter2" not in caplog.text
