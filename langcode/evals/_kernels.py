"""A fresh kernel for a question, with the question's files in its folder and its setup run."""

import base64
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import anyio

from langcode._support.loops import call_user
from langcode.errors import DataError
from langcode.evals._dataset import Question
from langcode.jupyter import KernelPool
from langcode.jupyter._adapter import ExecutorAdapter, release

ExecutorFactory = Callable[[], Any]
"""Sync or async. It returns a new `Executor`, which is closed after use, or a context manager that gives one."""

_CHUNK_BYTES = 2**19


@asynccontextmanager
async def executor_factory(
    given: ExecutorFactory | None, size: int, options: dict[str, Any]
) -> AsyncIterator[ExecutorFactory]:
    """Give the caller's factory, or else one that draws on a pool of `size` kernels with these options."""
    if given is not None:
        yield given
    else:
        async with KernelPool(size=size, **options) as pool:
            yield pool.acquire


@asynccontextmanager
async def fresh_kernel(
    factory: ExecutorFactory, question: Question, seconds: float
) -> AsyncIterator[ExecutorAdapter]:
    """Raises `DataError` if a file cannot be copied or the setup fails."""
    async with AsyncExitStack() as stack:
        executor = await call_user(factory)
        if hasattr(executor, "__aenter__"):
            executor = await stack.enter_async_context(executor)
        elif hasattr(executor, "__enter__"):
            manager, executor = executor, await call_user(executor.__enter__)
            stack.push_async_callback(_exit, manager)
        else:
            stack.push_async_callback(release, executor)
        kernel = ExecutorAdapter(executor)
        for path in map(Path, question.input_files):
            await _copy(path, kernel, seconds)
        if question.setup:
            await _run(question.setup, kernel, seconds, f"The setup of question {question.id}")
        yield kernel


async def _exit(manager: Any) -> None:
    with anyio.CancelScope(shield=True):
        await call_user(manager.__exit__, None, None, None)


async def _copy(path: Path, kernel: ExecutorAdapter, seconds: float) -> None:
    if write := getattr(getattr(kernel.executor, "files", None), "write", None):
        await call_user(write, path.name, path)
        return
    content = await anyio.Path(path).read_bytes()
    for start in range(0, len(content) or 1, _CHUNK_BYTES):
        chunk = base64.b64encode(content[start : start + _CHUNK_BYTES])
        file = f"open({path.name!r}, {'ab' if start else 'wb'!r})"
        code = f"with {file} as _file: _file.write(__import__('base64').b64decode({chunk!r}))\ndel _file"
        await _run(code, kernel, seconds, f"Copying {path.name} to the kernel")


async def _run(code: str, kernel: ExecutorAdapter, seconds: float, purpose: str) -> None:
    if (result := await kernel.run_cell(code, seconds)).error:
        cause = result.text.strip().rpartition("\n")[2]
        raise DataError(f"{purpose} failed: {cause}")
