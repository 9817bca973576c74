"""`evaluate`, which runs every strategy on every question, and skips trials that the results file already has."""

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

from langcode._support.arguments import Duration, check_count, describe, from_seconds, to_seconds
from langcode._support.clear_errors import needs_extra
from langcode._support.loops import callers
from langcode._support.progress import progress_bar
from langcode.context import Docs
from langcode.errors import DataError, UsageError, UsageTypeError
from langcode.evals._dataset import Dataset, Question, answer_digests, read_dataset, scoring_digest
from langcode.evals._results import Results
from langcode.evals._results_file import CODE_SCORES, VALUE_FIELDS, VALUE_SCORES, ResultsFile, Trial, TrialKey
from langcode.evals._strategies import BUILT_IN, Strategy
from langcode.evals._trials import Evaluation, ExecutorFactory, Scorer, TrialRequest, Workers, this_machine
from langcode.models import ModelLike, OpenAIModel, ProviderModel, as_model

T = TypeVar("T")

logger = logging.getLogger("langcode.evals")


def evaluate(dataset: Dataset, model: ModelLike | None = None, **options: Any) -> Results:
    """Compare strategies on a dataset. See `aevaluate` for the options, the result and the errors."""
    return callers.run(functools.partial(aevaluate, dataset, model, **options))


async def aevaluate(
    dataset: Dataset,
    model: ModelLike | None = None,
    *,
    strategies: Sequence[str | Strategy] | Mapping[str, str | Strategy] = (
        "single",
        "retry",
        "full",
        "resample",
    ),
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
    executor: ExecutorFactory | None = None,
    max_cells: int | None = None,
) -> Results:
    """Run each strategy on each question, and score its answers.

    Args:
        dataset: The questions, as `read_dataset` takes them.
        model: The model that answers. The default is the one that `LANGCODE_MODEL` names.
        strategies: Functions of a `Task`, or the names `single`, `retry`, `feedback`, `full`, `resample` and
            `chat`. A dict gives them names of your own.
        scorers: Further scores, as a list of functions or a dict that names them.
        trials: How many times each question is asked.
        out: The results file. Each trial is appended as it ends. Trials already in it are not run again.
            The default is a temporary file.
        docs: Documentation for the agents.
        max_attempts: How many model calls a strategy other than `chat` may make.
        timeout: The time limit for each cell and each test, in milliseconds or as a `timedelta`.
        reply_format: Whether the model gives its code in a tool call or in a fenced block.
        share: Whether strategies that send the same request get the same reply, which saves model calls.
        only_verified: Whether to keep only the questions whose reference passes their public tests.
        concurrency: How many trials run at once. The default is 4, or twice a cluster's threads.
        scheduler: A Dask scheduler's address, a cluster or a client, to run the trials there.
        progress: Whether to show a progress bar. None shows it in a terminal or a notebook.
        kernel: Options for the `KernelPool` that kernels are drawn from.
        executor: A function that makes an executor, to use in place of that pool. It is called for each
            answer and for each scoring, and each executor must start with an empty namespace.
        max_cells: How many cells `chat` may run. The default is that of `CodeAgent`.

    Returns:
        All the trials of these questions in the results file. A trial that failed to run is included, with its
        error. The trials of any other question stay in the file, and count again in a run that has that question.

    Raises:
        UsageError: If an option has an invalid value.
        DataError: If the dataset is faulty, or `out` holds trials with other settings or other questions.
        KernelError: If the pool cannot start a kernel.
    """
    check_count("trials", trials)
    check_count("max_attempts", max_attempts)
    if concurrency is not None:
        check_count("concurrency", concurrency)
    if max_cells is not None:
        check_count("max_cells", max_cells)
    if executor is not None and not callable(executor):
        raise UsageTypeError(f"executor must be a function that makes a new executor, not {executor!r:.80}.")
    if executor is not None and any((kernel or {}).values()):
        raise UsageError("Give either executor, or options for langcode's own kernels, but not both.")
    if reply_format not in ("auto", "tool", "fenced"):
        raise UsageError(f"reply_format must be 'auto', 'tool' or 'fenced', not {reply_format!r}.")
    if not isinstance(docs, Docs | None):
        raise UsageTypeError(f"docs must come from Docs.load(...). It cannot be a {type(docs).__name__}.")
    seconds = to_seconds(timeout) or float("inf")
    questions = read_dataset(dataset)
    agent_options: dict[str, Any] = {"timeout": from_seconds(seconds), "reply_format": reply_format}
    evaluation = Evaluation(
        model=as_model(model),
        strategies=_by_name("strategy", strategies, BUILT_IN),
        scorers=_by_name("scorer", scorers, {}),
        docs=docs,
        max_attempts=max_attempts,
        seconds=seconds,
        agent_options=agent_options | ({"max_cells": max_cells} if max_cells else {}),
        executor=executor,
        pool_options=dict(kernel or {}),
    )
    if not evaluation.strategies:
        raise UsageError("An evaluation needs at least one strategy.")
    columns = {*CODE_SCORES, *VALUE_SCORES, *Trial.model_fields} - {"position"}
    if not any(question.has_value for question in questions):
        columns -= {*VALUE_SCORES, *VALUE_FIELDS}
    if taken := evaluation.scorers.keys() & columns:
        raise UsageError(f"A scorer cannot be named {taken.pop()!r}, which is a column of the results.")
    settings = {
        "model": str(getattr(evaluation.model, "name", None) or _name_of(model)),
        "model_settings": evaluation.model.settings
        if isinstance(evaluation.model, OpenAIModel | ProviderModel)
        else {},
        "max_attempts": max_attempts,
        "max_cells": max_cells,
        "timeout": describe(seconds),
        "reply_format": reply_format,
        "docs": docs and _describe_docs(docs),
        "scorers": [*CODE_SCORES, *evaluation.scorers],
    }

    results_file = _temporary_results_file() if out is None else ResultsFile(Path(out))
    with results_file.appending(settings):
        digests = answer_digests(questions)
        _refuse_changed(digests, results_file)
        async with _workers(evaluation, concurrency, scheduler) as workers:
            if only_verified:
                questions = await _verified(questions, workers)
            results_file.count_only(question.id for question in questions)
            with progress_bar("Evaluating", progress) as on_progress:
                runner = _TrialScheduler(evaluation, workers, results_file, digests, share)
                await runner.run(questions, trials, on_progress)
    return Results(results_file, list(evaluation.strategies), [question.id for question in questions])


class _TrialScheduler:
    """Finds the trials that have to be run or scored again, and appends them to the results file."""

    def __init__(
        self,
        evaluation: Evaluation,
        workers: Workers,
        results_file: ResultsFile,
        digests: dict[str, str],
        share: bool,
    ) -> None:
        self._evaluation, self._workers, self._results_file = evaluation, workers, results_file
        self._digests, self._share = digests, share
        self._all_strategies = list(
            dict.fromkeys([*(key[2] for key in results_file.summaries), *evaluation.strategies])
        )

    async def run(
        self, questions: list[Question], trials: int, on_progress: Callable[[int, int], None]
    ) -> None:
        keys = product(self._digests, range(1, trials + 1), self._evaluation.strategies)
        by_id = {question.id: (position, question) for position, question in enumerate(questions)}
        wanted = [key for key in keys if key[0] in by_id]
        # `Results` shows every trial of these questions. So outdated scores are also renewed for strategies and
        # trial numbers that this call did not ask for.
        stored = [
            key for key in self._results_file.summaries if key[0] in by_id and self._results_file.has_run(key)
        ]
        everything = dict.fromkeys([*wanted, *stored])
        pending: dict[tuple[str, int], list[TrialKey]] = {}
        for key in everything:
            if not self._results_file.has_run(key) or self._is_stale(key, by_id[key[0]][1]):
                pending.setdefault(key[:2], []).append(key)
        done = len(everything) - sum(map(len, pending.values()))
        on_progress(done, len(everything))

        async def run_strategies(keys: list[TrialKey]) -> None:
            nonlocal done
            for key in keys:  # One at a time, so that each strategy can share the replies of those before it.
                self._results_file.append(await self._workers.run(self._request(key, *by_id[key[0]])))
                done += 1
                on_progress(done, len(everything))

        # Trials of one question run close together, while the model server still has the prompt cached.
        await _for_each(pending.values(), run_strategies, self._workers.concurrency)

    def _is_stale(self, key: TrialKey, question: Question) -> bool:
        """Whether the question's reference, expected value or metadata may have changed since it was scored."""
        if (digest := self._results_file.summaries[key].scoring_digest) is not None:
            return digest != scoring_digest(question)
        # Older files have no scoring digest. They hold the reference, but not the metadata that scorers may
        # read, so with scorers the trial is always scored again.
        (trial,) = self._results_file.trials([key])
        return trial.reference != question.reference or bool(self._evaluation.scorers)

    def _request(self, key: TrialKey, position: int, question: Question) -> TrialRequest:
        id, number, strategy = key
        if self._results_file.has_run(key):
            return TrialRequest(question, next(self._results_file.trials([key])), is_answered=True)
        trial = Trial(
            id=id,
            strategy=strategy,
            trial=number,
            position=position,
            digest=self._digests[id],
            question=question.question,
        )
        others = [(id, number, name) for name in self._all_strategies if self._share]
        earlier = self._results_file.trials(
            [other for other in others if other in self._results_file.summaries]
        )
        return TrialRequest(question, trial, shared_replies=[each.replies for each in earlier])


async def _verified(questions: list[Question], workers: Workers) -> list[Question]:
    """Return the questions whose reference answer passes their public tests."""
    verified_ids = set()

    async def verify(question: Question) -> None:
        if await workers.verify(question):
            verified_ids.add(question.id)

    await _for_each(questions, verify, workers.concurrency)
    if not verified_ids:
        raise DataError("No question has public tests and a reference answer that passes them.")
    if len(verified_ids) < len(questions):
        logger.warning(
            "Kept the %d of %d questions whose reference passes public tests.",
            len(verified_ids),
            len(questions),
        )
    return [question for question in questions if question.id in verified_ids]


async def _for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int) -> None:
    """Call `work` on each item, `concurrency` at a time. The first error cancels the rest, and is raised."""
    remaining = iter(items)

    async def work_through() -> None:
        for item in remaining:
            await work(item)

    try:
        async with anyio.create_task_group() as group:
            for _ in range(concurrency):
                group.start_soon(work_through)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


def _workers(
    evaluation: Evaluation, concurrency: int | None, scheduler: Any
) -> AbstractAsyncContextManager[Workers]:
    if scheduler is None:
        return this_machine(evaluation, concurrency)
    with needs_extra("dask", "Evaluation on Dask"):
        from langcode.evals._dask import cluster

    return cluster(evaluation, concurrency, scheduler)


def _temporary_results_file() -> ResultsFile:
    """Return a results file in a temporary folder, which is deleted when the object is garbage collected."""
    folder = tempfile.mkdtemp(prefix="langcode-eval-")
    results_file = ResultsFile(Path(folder, "results.jsonl"))
    weakref.finalize(results_file, shutil.rmtree, folder, ignore_errors=True)
    return results_file


def _refuse_changed(digests: dict[str, str], results_file: ResultsFile) -> None:
    """Raise `DataError` if a question has changed in a way that makes its stored answers unusable."""
    for (id, _, _), summary in results_file.summaries.items():
        if summary.error is None and digests.get(id, summary.digest) != summary.digest:
            raise DataError(
                f"Question {id} or its tests have changed since {results_file.path} was written (or its setup, "
                "input files or type of answer have). Name another results file, or delete that question's "
                "lines from this one."
            )


def _by_name(kind: str, given: Any, built_in: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    """Return the strategies or scorers as a dict of functions by name. `kind` is the noun for error messages."""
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
    """Describe the docs for the file's settings, so that an evaluation cannot resume with different docs."""
    # Page names are left out of the hash. They change with the folder or the port that the docs came from.
    texts = "".join(sorted(docs.pages.values())).encode(errors="replace")
    name = hashlib.sha256(texts).hexdigest()[:8]
    return f"pages={len(docs.pages)} ({name}), max_chars={docs.max_chars}, top_k={docs.top_k}"
