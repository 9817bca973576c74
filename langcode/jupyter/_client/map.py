"""`map`: many cells, each on a fork of one checkpoint."""

from __future__ import annotations

import os
import random
from collections.abc import Iterable

import anyio

from langcode._support.arguments import Duration, check_count
from langcode._support.loops import core
from langcode._support.progress import progress_bar
from langcode.errors import LangcodeError, UsageTypeError
from langcode.jupyter._client.checkpoint import Checkpoint, state_of, take_checkpoint
from langcode.jupyter._client.handle import MAX_SEED, Handle
from langcode.jupyter._output.events import ExecutionResult
from langcode.jupyter._session.cell import Cell
from langcode.jupyter._session.session import Session

MAX_CELLS = 100_000


async def map_cells(
    jupyter: Handle,
    sources: Iterable[str],
    max_active: int | None,
    timeout: Duration | None,
    seed: int | None,
    progress: bool | None,
) -> list[ExecutionResult]:
    """Do the work of `Jupyter.map`. It runs in the caller's loop, which draws the progress bar."""
    if isinstance(sources, str) or not isinstance(sources, Iterable):
        raise UsageTypeError(f"map takes a list of cells, not {sources!r:.60}.")
    workers = (os.cpu_count() or 1) if max_active is None else check_count("max_active", max_active)
    seeds = random.Random(None if seed is None else check_count("seed", seed, 0, MAX_SEED))
    cells = []
    for source in sources:
        cells.append(jupyter._cell(source, timeout, None, streamed=False))
        check_count("The number of cells", len(cells), 0, MAX_CELLS)
    if not cells:
        return []
    pending = zip(cells, seeds.sample(range(MAX_SEED), len(cells)), strict=True)
    session, results, errors = jupyter._session, dict[Cell, ExecutionResult](), list[LangcodeError]()

    async def work() -> None:
        try:
            for cell, own_seed in pending:
                results[cell] = await core.arun(_run_on_fork, session, point, cell, own_seed)
                advance(len(results), len(cells))
        except LangcodeError as error:
            errors.append(error)
            group.cancel_scope.cancel()

    session.side_cells.update(cells)
    try:
        with await jupyter._arun(_branching_point) as point, progress_bar("Cells", progress) as advance:
            async with anyio.create_task_group() as group:
                for _ in range(min(workers, len(cells))):
                    group.start_soon(work)
    finally:
        session.side_cells.difference_update(cells)
    if errors:
        raise errors[0]
    return [results[cell] for cell in cells]


async def _branching_point(session: Session) -> Checkpoint:
    return await take_checkpoint(session, files=None)


async def _run_on_fork(session: Session, point: Checkpoint, cell: Cell, seed: int) -> ExecutionResult:
    if cell.stopping:
        return cell.conclude(["The cell was stopped before it began."], state_lost=False)
    with session.finishing_before_close(cell):
        branch = await session.branch(state_of(point), seed, recover=False)
        try:
            with branch.recovery.deferred():
                return await branch.run_now(cell)
        finally:
            await branch.close()
