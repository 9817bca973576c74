"""Where trials run: what the runner needs of a place, and this machine as one."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from langcode.evals._bench import Bench, Order
from langcode.evals._dataset import Question
from langcode.evals._trial import Trial
from langcode.jupyter import KernelPool

_CONCURRENCY = 4


@dataclass(frozen=True)
class Workers:
    concurrency: int
    run: Callable[[Order], Awaitable[Trial]]
    verify: Callable[[Question], Awaitable[bool]]


@asynccontextmanager
async def this_machine(bench: Bench, concurrency: int | None) -> AsyncIterator[Workers]:
    concurrency = concurrency or _CONCURRENCY
    async with KernelPool(size=concurrency + 1, **bench.kernel) as pool:
        yield Workers(concurrency, functools.partial(bench.run, pool), functools.partial(bench.verify, pool))
