"""An evaluation: every strategy on every question, some number of times, less what is already on file."""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import product
from pathlib import Path
from typing import Any, Literal, TypeVar

import anyio

from langcode._concurrency import callers
from langcode._durations import Duration, describe, from_seconds, to_seconds
from langcode._extras import needs_extra
from langcode._progress import progress_bar
from langcode.context import Docs
from langcode.context._loading import check_count
from langcode.errors import DataError, UsageError, UsageTypeError
from langcode.evals._bench import SCORES, Bench, Order, Scorer
from langcode.evals._dataset import Dataset, Question, digest, read_dataset
from langcode.evals._journal import Journal
from langcode.evals._results import Results
from langcode.evals._strategies import BUILT_IN, Strategy
from langcode.evals._trial import Trial
from langcode.evals._workers import Workers, this_machine
from langcode.models import ModelLike, OpenAIModel, as_model

T = TypeVar("T")

logger = logging.getLogger("langcode.evals")


def evaluate(dataset: Dataset, model: ModelLike | None = None, **options: Any) -> Results:
    """Compare strategies on a dataset. The options are those of `aevaluate`."""
    return callers.run(functools.partial(aevaluate, dataset, model, **options))


async def aevaluate(
    dataset: Dataset,
    model: ModelLike | None = None,
    *,
    strategies: Sequence[str | Strategy] | Mapping[str, str | Strategy] = tuple(BUILT_IN),
    scorers: Sequence[Scorer] | Mapping[str, Scorer] = (),
    trials: int = 1,
    out: str | os.PathLike[str] | None = None,
    docs: Docs | None = None,
    max_attempts: int = 3,
    timeout: Duration = 60_000,
    reply_format: Literal["auto", "tool", "fenced"] = "auto",
    share: bool = True,
    only_verified: bool = False,
    concurrency: int | None = None,
    scheduler: Any = None,
    progress: bool | None = None,
    kernel: Mapping[str, Any] | None = None,
) -> Results:
    """Run each strategy `trials` times on each question, and score its answers in fresh kernels.

    Trials are appended to `out` as they end, and those that it holds already are not run again.
    `share` gives strategies the same reply to the same request. `kernel` holds options for `KernelPool`.
    """
    check_count("trials", trials)
    check_count("max_attempts", max_attempts)
    check_count("concurrency", 1 if concurrency is None else concurrency)
    if reply_format not in ("auto", "tool", "fenced"):
        raise UsageError(f"reply_format must be 'auto', 'tool' or 'fenced', not {reply_format!r}.")
    if not isinstance(docs, Docs | None):
        raise UsageTypeError(f"docs must come from Docs.load(...), and not be {type(docs).__name__}.")
    seconds = to_seconds(timeout) or float("inf")
    questions = read_dataset(dataset)
    bench = Bench(
        as_model(model),
        _by_name("strategy", strategies, BUILT_IN),
        _by_name("scorer", scorers, {}),
        docs,
        max_attempts,
        from_seconds(seconds),
        reply_format,
        dict(kernel or {}),
    )
    if not bench.strategies:
        raise UsageError("An evaluation needs at least one strategy.")
    if taken := bench.scorers.keys() & {*SCORES, *Trial.model_fields}:
        raise UsageError(f"A scorer cannot be named {taken.pop()!r}, which is a column of the results.")
    settings = {
        "model": str(getattr(bench.model, "name", None) or _name_of(model)),
        "model_settings": bench.model.settings if isinstance(bench.model, OpenAIModel) else {},
        "max_attempts": max_attempts,
        "timeout": describe(seconds),
        "reply_format": reply_format,
        "docs": docs and _describe_docs(docs),
        "scorers": [*SCORES, *bench.scorers],
    }

    journal = _temporary_journal() if out is None else Journal(Path(out))
    with journal.appending(settings):
        _refuse_changed(questions, journal)
        async with _workers(bench, concurrency, scheduler) as workers:
            if only_verified:
                questions = await _verified(questions, workers)
            with progress_bar("Evaluating", progress) as on_progress:
                await _run(questions, trials, list(bench.strategies), share, workers, journal, on_progress)
    return Results(journal, list(bench.strategies))


async def _run(
    questions: list[Question],
    trials: int,
    strategies: list[str],
    share: bool,
    workers: Workers,
    journal: Journal,
    on_progress: Callable[[int, int], None],
) -> None:
    on_file = list(dict.fromkeys([*(key[2] for key in journal.entries), *strategies]))
    numbers = range(1, trials + 1)
    total = len(questions) * trials * len(strategies)
    done = sum(map(journal.has_run, product((each.id for each in questions), numbers, strategies)))
    on_progress(done, total)

    async def run_strategies(pair: tuple[Question, int]) -> None:
        nonlocal done
        question, number = pair
        # In turn, so that each can share the replies of those before it.
        for strategy in strategies:
            if journal.has_run((question.id, number, strategy)):
                continue
            keys = [(question.id, number, name) for name in on_file if share]
            earlier = [trial.replies for trial in journal.trials([k for k in keys if k in journal.entries])]
            journal.append(await workers.run(Order(question, number, strategy, earlier)))
            done += 1
            on_progress(done, total)

    # A question's trials follow one another, while the server still has its prompt cached.
    await _for_each(product(questions, numbers), run_strategies, workers.concurrency)


async def _verified(questions: list[Question], workers: Workers) -> list[Question]:
    sound = set()

    async def verify(question: Question) -> None:
        if await workers.verify(question):
            sound.add(question.id)

    await _for_each(questions, verify, workers.concurrency)
    if not sound:
        raise DataError("No question has public tests and a reference answer that passes them.")
    if len(sound) < len(questions):
        logger.warning(
            "Kept the %d of %d questions whose reference passes public tests.", len(sound), len(questions)
        )
    return [question for question in questions if question.id in sound]


async def _for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int) -> None:
    remaining = iter(items)

    async def take_turns() -> None:
        for item in remaining:
            await work(item)

    try:
        async with anyio.create_task_group() as group:
            for _ in range(concurrency):
                group.start_soon(take_turns)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


def _workers(bench: Bench, concurrency: int | None, scheduler: Any) -> AbstractAsyncContextManager[Workers]:
    if scheduler is None:
        return this_machine(bench, concurrency)
    with needs_extra("dask", "Evaluation on Dask"):
        from langcode.evals._dask import cluster

    return cluster(bench, concurrency, scheduler)


def _temporary_journal() -> Journal:
    folder = tempfile.mkdtemp(prefix="langcode-eval-")
    journal = Journal(Path(folder, "results.jsonl"))
    weakref.finalize(journal, shutil.rmtree, folder, ignore_errors=True)
    return journal


def _refuse_changed(questions: list[Question], journal: Journal) -> None:
    on_file = {key[0]: entry.digest for key, entry in journal.entries.items() if entry.error is None}
    for question in questions:
        if on_file.get(question.id) not in (None, digest(question)):
            raise DataError(
                f"Question {question.id} or its tests have changed since {journal.path} was written. "
                "Name another file, or delete that question's lines from this one."
            )


def _by_name(kind: str, given: Any, built_in: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    given = [given] if isinstance(given, str) or callable(given) else given
    pairs = given.items() if isinstance(given, Mapping) else [(_name_of(each), each) for each in given]
    functions: dict[str, Any] = {}
    for name, each in pairs:
        function = built_in.get(each) if isinstance(each, str) else each
        if not callable(function):
            choices = f" or one of {', '.join(built_in)}" if built_in else ""
            raise UsageError(f"A {kind} is a function{choices}, not {each!r}.")
        if name in functions:
            raise UsageError(f"More than one {kind} is named {name!r}. A dict can give them other names.")
        functions[str(name)] = function
    return functions


def _name_of(thing: object) -> str:
    return thing if isinstance(thing, str) else getattr(thing, "__name__", type(thing).__name__)


def _describe_docs(docs: Docs) -> str:
    # Without the pages' names, which change with the folder or the port that they were read from.
    texts = "".join(sorted(docs.pages.values())).encode(errors="replace")
    name = hashlib.sha256(texts).hexdigest()[:8]
    return f"pages={len(docs.pages)} ({name}), max_chars={docs.max_chars}, top_k={docs.top_k}"
