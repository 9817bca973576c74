"""Runs one trial: a strategy answers in a fresh kernel, and then the answer is scored in another.

`Evaluation` holds the steps. The same code runs in the caller's process and on a Dask worker.
"""

from __future__ import annotations

import base64
import hashlib
import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from langcode._support.arguments import from_seconds
from langcode._support.loops import call_user
from langcode._support.text import clip
from langcode.agent import Attempt, ChatReply, Run, Solution, agrade
from langcode.context import Docs
from langcode.errors import DataError, ModelError, UsageTypeError
from langcode.evals._dataset import Question, scoring_digest
from langcode.evals._expected_values import as_data, matches, type_of
from langcode.evals._results_file import CODE_SCORES, VALUE_SCORES, AttemptRecord, ReplyRecord, Trial
from langcode.evals._strategies import Strategy, Task
from langcode.jupyter import KernelPool
from langcode.jupyter._adapter import ExecutorAdapter, release
from langcode.models import Model, ModelReply, ModelRequest, OnText, Usage

ExecutorFactory = Callable[[], Any]
"""A function, sync or async, that returns a new `Executor` or a context manager that gives one.

The executor is closed after use.
"""

_CHUNK_BYTES = 2**19

Scorer = Callable[..., Any]
"""A function, sync or async, of `(question, solution, result, jupyter)`.

It returns a bool, a number, or None if the score does not apply.
"""
_KEPT_CHARS = 8000
_CONCURRENCY = 4
_STOPS = {
    "max_attempts": "ran out of attempts",
    "repeated": "kept repeating itself",
    "rejected": "was not approved",
    "budget": "ran out of tokens",
    "stopped": "was stopped",
    "not_undone": "could not undo an attempt",
}


@asynccontextmanager
async def executor_factory(
    given: ExecutorFactory | None, size: int, options: dict[str, Any]
) -> AsyncIterator[ExecutorFactory]:
    """Yield the caller's factory if there is one, or else a factory that takes kernels from a new pool."""
    if given is not None:
        yield given
    else:
        async with KernelPool(size=size, **options) as pool:
            yield pool.acquire


@asynccontextmanager
async def fresh_kernel(
    factory: ExecutorFactory, question: Question, seconds: float
) -> AsyncIterator[ExecutorAdapter]:
    """Yield a new kernel that has the question's input files, and has run its setup. Close it afterwards.

    Raises:
        DataError: A file cannot be copied, or the setup fails.
    """
    async with AsyncExitStack() as stack:
        executor = await call_user(factory)
        if hasattr(executor, "__aenter__"):
            executor = await stack.enter_async_context(executor)
        elif hasattr(executor, "__enter__"):
            manager, executor = executor, await call_user(executor.__enter__)
            stack.push_async_callback(_exit_context, manager)
        else:
            stack.push_async_callback(release, executor)
        kernel = ExecutorAdapter(executor)
        for path in map(Path, question.input_files):
            await _copy_input_file(path, kernel, seconds)
        if question.setup:
            await _run_preparation(question.setup, kernel, seconds, f"The setup of question {question.id}")
        yield kernel


async def _exit_context(manager: Any) -> None:
    with anyio.CancelScope(shield=True):
        await call_user(manager.__exit__, None, None, None)


async def _copy_input_file(path: Path, kernel: ExecutorAdapter, seconds: float) -> None:
    """Copy a file into the kernel's working folder. An executor without `files.write` gets it through cells."""
    if write := getattr(getattr(kernel.executor, "files", None), "write", None):
        await call_user(write, path.name, path)
        return
    content = await anyio.Path(path).read_bytes()
    for start in range(0, len(content) or 1, _CHUNK_BYTES):
        chunk = base64.b64encode(content[start : start + _CHUNK_BYTES])
        file = f"open({path.name!r}, {'ab' if start else 'wb'!r})"
        code = f"with {file} as _file: _file.write(__import__('base64').b64decode({chunk!r}))\ndel _file"
        await _run_preparation(code, kernel, seconds, f"Copying {path.name} to the kernel")


async def _run_preparation(code: str, kernel: ExecutorAdapter, seconds: float, purpose: str) -> None:
    """Run a cell that prepares the kernel. If it fails, raise a `DataError` that starts with `purpose`."""
    if (result := await kernel.run_cell(code, seconds)).error:
        cause = result.text.strip().rpartition("\n")[2]
        raise DataError(f"{purpose} failed: {cause}")


class SharedModel:
    """The model as one strategy sees it. It records each reply, and reuses the replies of other strategies.

    The nth time that a strategy sends a request, it gets the nth reply that another strategy got to the same
    request, if there is one. A strategy never gets one reply twice, so its samples stay independent and its
    expected score is unchanged. Two strategies then differ only from the point where their requests differ,
    which saves calls and makes the comparison less noisy.

    Args:
        model: The real model.
        earlier: For each strategy that has tried this question in this trial, the replies that it got.

    Attributes:
        replies: The replies that this strategy has got, shared or new.
        saved_seconds: How long the shared replies took when they were first generated.
    """

    def __init__(self, model: Model, earlier: Sequence[Sequence[ReplyRecord]]) -> None:
        self._model = model
        self._unused: dict[str, list[ReplyRecord]] = {}
        for replies in earlier:
            for digest in {record.request for record in replies}:
                own = [record for record in replies if record.request == digest]
                self._unused[digest] = max(self._unused.get(digest, []), own, key=len)
        self.replies: list[ReplyRecord] = []
        self.saved_seconds = 0.0

    @property
    def prefers_tool(self) -> bool:
        return bool(getattr(self._model, "prefers_tool", False))

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        parts: list[object] = [list(request.messages), request.tool and vars(request.tool)]
        if request.variation:  # Without one, the digest is the same as in results that are already stored.
            parts.append(request.variation)
        text = json.dumps(parts)
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        if self._unused.get(digest):
            record = self._unused[digest].pop(0)
            self.saved_seconds += record.seconds
        else:
            started = time.monotonic()
            # The reply is not streamed, because some servers report no token counts for a stream.
            reply = await self._model.generate(request)
            record = ReplyRecord(request=digest, reply=reply, seconds=time.monotonic() - started)
        self.replies.append(record)
        if on_text is not None and record.reply.text:
            await on_text(record.reply.text)
        return record.reply


@dataclass(frozen=True)
class TrialRequest:
    """A trial to run.

    Attributes:
        question: The question to answer.
        trial: The record to fill in.
        is_answered: Whether the record already holds an answer, which only has to be scored again.
        shared_replies: For each strategy, the replies that it got for this question and trial number.
    """

    question: Question
    trial: Trial
    is_answered: bool = False
    shared_replies: Sequence[Sequence[ReplyRecord]] = ()


@dataclass(frozen=True)
class Evaluation:
    """The settings that all of an evaluation's trials have in common, and the steps of one trial."""

    model: Model
    strategies: dict[str, Strategy]
    scorers: dict[str, Scorer]
    docs: Docs | None
    max_attempts: int
    seconds: float
    agent_options: dict[str, Any]
    executor: ExecutorFactory | None
    pool_options: dict[str, Any]

    async def run(self, factory: ExecutorFactory, request: TrialRequest) -> Trial:
        """Answer the question and score the answer. An exception is not raised, but becomes the trial's `error`."""
        question, trial = request.question, self.unscored(request)
        try:
            if not request.is_answered:
                await self._answer(factory, request, trial)
            trial.scores, trial.scoring = await self._score(factory, question, trial)
        except Exception as error:
            trial.error = describe_failure(error)
            if isinstance(error, ModelError):
                trial.attempts = list(map(_attempt_record, error.attempts))
        return trial

    def unscored(self, request: TrialRequest) -> Trial:
        """Return a copy of the request's trial, with the question's current reference and every score at 0."""
        question = request.question
        current = {
            "reference": question.reference,
            "expected_value": question.expected_value,
            "scoring_digest": scoring_digest(question),
            "scores": dict.fromkeys(self._score_names(question), 0.0),
        }
        return request.trial.model_copy(update=current)

    async def verify(self, factory: ExecutorFactory, question: Question) -> bool:
        """Whether the question has public tests, and a reference answer that passes them."""
        if not (question.tests and question.reference):
            return False
        async with fresh_kernel(factory, question, self.seconds) as kernel:
            return (await self._grade(question.reference, question.tests, kernel)).passed

    def _score_names(self, question: Question) -> list[str]:
        names = list(VALUE_SCORES) if question.has_value else []
        if self._scores_code(question):
            names += [name for name in CODE_SCORES if question.hidden_tests or name != "hidden_tests"]
        return [*names, *self.scorers]

    def _scores_code(self, question: Question) -> bool:
        """Whether the answer's code is run again for scoring.

        For a question with an expected value, the value is already known. So its code runs again only for
        hidden tests or the caller's scorers.
        """
        return bool(not question.has_value or question.hidden_tests or self.scorers)

    async def _answer(self, factory: ExecutorFactory, request: TrialRequest, trial: Trial) -> None:
        """Have the strategy answer in a fresh kernel, and record its answer and its costs on `trial`."""
        question, strategy = request.question, self.strategies[trial.strategy]
        model, returns = SharedModel(self.model, request.shared_replies), question.returns
        if returns is None and question.has_value:
            returns = type_of(question.expected_value)
        async with fresh_kernel(factory, question, self.seconds) as kernel:
            task = Task(
                question.question,
                question.tests or None,
                model,
                kernel.for_function(strategy),
                self.docs,
                self.max_attempts,
                self.agent_options,
                returns,
            )
            started = time.monotonic()
            try:
                answer: object = await call_user(strategy, task)
            finally:
                usage = sum((record.reply.usage for record in model.replies), Usage(0, 0))
                trial.seconds = time.monotonic() - started + model.saved_seconds
                trial.replies, trial.calls = model.replies, len(model.replies)
                trial.input_tokens, trial.output_tokens = usage.input_tokens, usage.output_tokens
        if isinstance(answer, Run | ChatReply):
            trial.attempts, trial.success = list(map(_attempt_record, answer.attempts)), answer.success
            trial.why_stopped = _why_stopped(answer)
            if returns is not None:
                trial.value, trial.warnings = as_data(answer.value), _warnings(answer)
        if (solution := _solution(answer)) is not None:
            trial.code, trial.explanation = solution.source, solution.prefix

    async def _score(
        self, factory: ExecutorFactory, question: Question, trial: Trial
    ) -> tuple[dict[str, float], str]:
        """Return the scores, and the failure of the answer's code in the scoring kernel ("" if it passed)."""
        scores = dict(trial.scores)
        if question.has_value:
            is_right = trial.success and matches(trial.value, question.expected_value)
            scores["succeeded"], scores["right_value"] = float(trial.success), float(is_right)
            scores["silently_wrong"] = float(trial.success and not is_right and not trial.warnings)
        if not (trial.code.strip() and self._scores_code(question)):
            return scores, ""
        solution = Solution.from_source(trial.code, trial.explanation)
        async with fresh_kernel(factory, question, self.seconds) as kernel:
            graded = await self._grade(solution, question.hidden_tests, kernel)
            passed = {verdict.check for verdict in graded.verdicts if verdict.passed}
            scores["imports"], scores["executes"] = float("imports" in passed), float("execution" in passed)
            if question.hidden_tests:
                scores["hidden_tests"] = float("tests" in passed)
            for name, scorer in self.scorers.items():
                del scores[name]
                jupyter = kernel.for_function(scorer)
                if (score := await call_user(scorer, question, solution, graded.result, jupyter)) is not None:
                    scores[name] = _checked_score(name, score)
        return scores, clip(graded.failure.feedback, _KEPT_CHARS) if graded.failure else ""

    async def _grade(self, code: Solution | str, tests: str, kernel: ExecutorAdapter) -> Attempt:
        timeout = from_seconds(self.seconds)
        return await agrade(code, tests or None, kernel.executor, timeout=timeout, roll_back=False)


def describe_failure(error: BaseException) -> str:
    """Return the text to store as a trial's `error`."""
    return clip(f"{type(error).__name__}: {error}", 1000)


def _solution(answer: object) -> Solution | None:
    """Return the code in what a strategy returned. For a chat, that is all the cells that passed."""
    match answer:
        case Run():
            return answer.solution
        case ChatReply():
            cells = [each.solution.source for each in answer.attempts if each.solution and each.passed]
            return Solution.from_source("\n\n".join(cells), answer.answer)
        case str():
            return Solution.from_source(answer)
        case Solution() | None:
            return answer
    raise UsageTypeError(
        f"A strategy returns a run, a chat's reply, a Solution or code, not {type(answer).__name__}."
    )


def _why_stopped(answer: Run | ChatReply) -> str:
    if answer.stop_reason == "max_attempts" and answer.attempts and answer.attempts[-1].passed:
        return "ran out of cells"  # Only a chat goes on after a cell has passed.
    return _STOPS.get(answer.stop_reason, "")


def _warnings(answer: Run | ChatReply) -> list[str]:
    """Return the agent's warnings about its answer, including numbers in a chat's prose that no code computed."""
    unsupported = answer.unsupported if isinstance(answer, ChatReply) else ()
    return [*answer.warnings, *(f"Nothing computed the number {number}." for number in unsupported)]


def _checked_score(name: str, score: Any) -> float:
    if isinstance(score, str) or not hasattr(score, "__float__") or not math.isfinite(score):
        raise UsageTypeError(f"The scorer {name} must return a bool, a number or None, not {score!r:.60}.")
    return float(score)


def _attempt_record(attempt: Attempt) -> AttemptRecord:
    failure, solution = attempt.failure, attempt.solution
    feedback = f"{failure.feedback}\n\n{failure.hints}".strip() if failure else ""
    output = attempt.result.text.strip() if attempt.result else ""
    return AttemptRecord(
        prefix=solution.prefix if solution else attempt.reply,
        code=solution.source if solution else "",
        passed=attempt.passed,
        feedback=clip(feedback, _KEPT_CHARS),
        output="" if output in feedback else clip(output, _KEPT_CHARS),
    )


@dataclass(frozen=True)
class Workers:
    """Where trials run: in this process, or on a Dask cluster.

    Attributes:
        concurrency: How many calls of `run` or `verify` to make at once.
        run: Calls `Evaluation.run` there.
        verify: Calls `Evaluation.verify` there.
    """

    concurrency: int
    run: Callable[[TrialRequest], Awaitable[Trial]]
    verify: Callable[[Question], Awaitable[bool]]


@asynccontextmanager
async def this_machine(evaluation: Evaluation, concurrency: int | None) -> AsyncIterator[Workers]:
    """Run trials as tasks of the caller's event loop."""
    concurrency = concurrency or _CONCURRENCY
    async with executor_factory(evaluation.executor, concurrency + 1, evaluation.pool_options) as factory:
        yield Workers(concurrency, partial(evaluation.run, factory), partial(evaluation.verify, factory))
