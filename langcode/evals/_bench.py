"""One trial, from its fresh kernel to its scores. It runs the same here and on a Dask worker."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from langcode._concurrency import call_user
from langcode._durations import Duration
from langcode.agent import Attempt, Run, Solution, agrade
from langcode.agent._prompts import clip
from langcode.context import Docs
from langcode.errors import DataError, ModelError, UsageTypeError
from langcode.evals._dataset import Question, digest
from langcode.evals._sharing import SharedModel
from langcode.evals._strategies import Strategy, Task
from langcode.evals._trial import AttemptRecord, ReplyRecord, Trial
from langcode.jupyter import AsyncJupyter, KernelPool
from langcode.jupyter.client import as_sync
from langcode.models import Model, Usage

Scorer = Callable[..., Any]
"""Sync or async: `(question, solution, result, jupyter)` to a bool, a number, or `None` for no score."""

SCORES = ("imports", "executes", "hidden_tests")
_KEPT_CHARS = 8000


@dataclass(frozen=True)
class Order:
    """A trial to run. `earlier` has the replies that each strategy has had on this question and trial."""

    question: Question
    trial: int
    strategy: str
    earlier: Sequence[Sequence[ReplyRecord]]


@dataclass(frozen=True)
class Bench:
    model: Model
    strategies: dict[str, Strategy]
    scorers: dict[str, Scorer]
    docs: Docs | None
    max_attempts: int
    timeout: Duration
    reply_format: str
    kernel: dict[str, Any]

    def blank(self, order: Order) -> Trial:
        """A trial before it has earned anything."""
        question = order.question
        names = [name for name in SCORES if question.hidden_tests or name != "hidden_tests"]
        return Trial(
            id=question.id,
            strategy=order.strategy,
            trial=order.trial,
            digest=digest(question),
            question=question.question,
            reference=question.reference,
            scores=dict.fromkeys([*names, *self.scorers], 0.0),
        )

    async def run(self, pool: KernelPool, order: Order) -> Trial:
        trial = self.blank(order)
        model = SharedModel(self.model, order.earlier)
        try:
            solution = await self._answer(pool, order, model, trial)
            if solution is not None:
                trial.code = solution.source
                trial.scores, trial.scoring = await self._score(pool, order.question, solution)
        except Exception as error:
            trial.error = describe_failure(error)
            if isinstance(error, ModelError):
                trial.attempts = list(map(_record, error.attempts))
        usage = sum((record.reply.usage for record in model.replies), Usage(0, 0))
        trial.replies, trial.calls = model.replies, len(model.replies)
        trial.input_tokens, trial.output_tokens = usage.input_tokens, usage.output_tokens
        return trial

    async def verify(self, pool: KernelPool, question: Question) -> bool:
        """Whether the question has public tests, and a reference answer that passes them."""
        if not (question.tests and question.reference):
            return False
        async with self._kernel(pool, question) as jupyter:
            return (await self._grade(question.reference, question.tests, jupyter)).passed

    async def _answer(
        self, pool: KernelPool, order: Order, model: SharedModel, trial: Trial
    ) -> Solution | None:
        question, strategy = order.question, self.strategies[order.strategy]
        options = {"timeout": self.timeout, "reply_format": self.reply_format}
        async with self._kernel(pool, question) as jupyter:
            facade = _facade(jupyter, strategy)
            task = Task(
                question.question,
                question.tests or None,
                model,
                facade,
                self.docs,
                self.max_attempts,
                options,
            )
            started = time.monotonic()
            try:
                answer: object = await call_user(strategy, task)
            finally:
                trial.seconds = time.monotonic() - started + model.saved_seconds
        if isinstance(answer, Run):
            trial.attempts = list(map(_record, answer.attempts))
            answer = answer.solution
        elif isinstance(answer, str):
            answer = Solution.from_source(answer)
        if not isinstance(answer, Solution | None):
            raise UsageTypeError(
                f"A strategy returns a run, a Solution or code, not {type(answer).__name__}."
            )
        return answer if answer is not None and answer.source.strip() else None

    async def _score(
        self, pool: KernelPool, question: Question, solution: Solution
    ) -> tuple[dict[str, float], str]:
        async with self._kernel(pool, question) as jupyter:
            graded = await self._grade(solution, question.hidden_tests, jupyter)
            passed = {verdict.check for verdict in graded.verdicts if verdict.passed}
            scores = {"imports": float("imports" in passed), "executes": float("execution" in passed)}
            if question.hidden_tests:
                scores["hidden_tests"] = float("tests" in passed)
            for name, scorer in self.scorers.items():
                score = await call_user(scorer, question, solution, graded.result, _facade(jupyter, scorer))
                if score is not None:
                    scores[name] = _number(name, score)
        return scores, clip(graded.failure.feedback, _KEPT_CHARS) if graded.failure else ""

    async def _grade(self, code: Solution | str, tests: str, jupyter: AsyncJupyter) -> Attempt:
        return await agrade(code, tests or None, jupyter, timeout=self.timeout, roll_back=False)

    @asynccontextmanager
    async def _kernel(self, pool: KernelPool, question: Question) -> AsyncIterator[AsyncJupyter]:
        async with pool.acquire() as jupyter:
            if question.setup and (result := await jupyter.run_cell(question.setup, self.timeout)).error:
                cause = result.text.strip().rpartition("\n")[2]
                raise DataError(f"The setup of question {question.id} failed: {cause}")
            yield jupyter


def describe_failure(error: BaseException) -> str:
    return clip(f"{type(error).__name__}: {error}", 1000)


def _facade(jupyter: AsyncJupyter, function: Callable[..., Any]) -> object:
    if inspect.iscoroutinefunction(function):
        return jupyter
    return as_sync(jupyter)


def _number(name: str, score: Any) -> float:
    if isinstance(score, str) or not hasattr(score, "__float__") or not math.isfinite(score):
        raise UsageTypeError(f"The scorer {name} must return a bool, a number or None, not {score!r:.60}.")
    return float(score)


def _record(attempt: Attempt) -> AttemptRecord:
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
