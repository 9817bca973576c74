"""Where trials run: what the runner needs of such a place, and this machine as one."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from langcode.evals._dataset import Question
from langcode.evals._evaluation import Evaluation, TrialRequest
from langcode.evals._kernels import executor_factory
from langcode.evals._trial import Trial

_CONCURRENCY = 4


@dataclass(frozen=True)
class Workers:
    """`Evaluation.run` and `Evaluation.verify`, and how many calls of them to make at once."""

    concurrency: int
    run: Callable[[TrialRequest], Awaitable[Trial]]
    verify: Callable[[Question], Awaitable[bool]]


@asynccontextmanager
async def this_machine(evaluation: Evaluation, concurrency: int | None) -> AsyncIterator[Workers]:
    """Run trials as tasks of the caller's event loop."""
    concurrency = concurrency or _CONCURRENCY
    async with executor_factory(evaluation.executor, concurrency + 1, evaluation.pool_options) as factory:
        yield Workers(concurrency, partial(evaluation.run, factory), partial(evaluation.verify, factory))
