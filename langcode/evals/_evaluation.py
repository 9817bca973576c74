"""Running one trial, from its fresh kernel to its scores. It is the same here and on a Dask worker."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from langcode._support.arguments import from_seconds
from langcode._support.loops import call_user
from langcode._support.text import clip
from langcode.agent import Attempt, ChatReply, Run, Solution, agrade
from langcode.context import Docs
from langcode.errors import ModelError, UsageTypeError
from langcode.evals._dataset import Question, scoring_digest
from langcode.evals._kernels import ExecutorFactory, fresh_kernel
from langcode.evals._sharing import SharedModel
from langcode.evals._strategies import Strategy, Task
from langcode.evals._trial import CODE_SCORES, VALUE_SCORES, AttemptRecord, ReplyRecord, Trial
from langcode.evals._values import as_data, matches, type_of
from langcode.jupyter._adapter import ExecutorAdapter
from langcode.models import Model, Usage

Scorer = Callable[..., Any]
"""Sync or async: `(question, solution, result, jupyter)` to a bool, a number, or `None` for no score."""

_KEPT_CHARS = 8000


@dataclass(frozen=True)
class TrialRequest:
    """A trial to run.

    Attributes:
        question: What is asked.
        trial: The record to fill in.
        is_answered: Whether the record holds an answer already, which only has to be scored again.
        shared_replies: The replies that each strategy has had on this question and trial.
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
        """Answer and score. An exception is recorded as the trial's `error`."""
        question, trial = request.question, self.unscored(request)
        try:
            if not request.is_answered:
                await self._answer(factory, request, trial)
            trial.scores, trial.scoring = await self._score(factory, question, trial)
        except Exception as error:
            trial.error = describe_failure(error)
            if isinstance(error, ModelError):
                trial.attempts = list(map(_record, error.attempts))
        return trial

    def unscored(self, request: TrialRequest) -> Trial:
        """The request's record, with the question's present reference and 0 for each score that applies."""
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
        """A value is scored as it was read, so its code runs again only for tests or scorers."""
        return bool(not question.has_value or question.hidden_tests or self.scorers)

    async def _answer(self, factory: ExecutorFactory, request: TrialRequest, trial: Trial) -> None:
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
            trial.attempts, trial.success = list(map(_record, answer.attempts)), answer.success
            if returns is not None:
                trial.value, trial.warnings = as_data(answer.value), _warnings(answer)
        if (solution := _solution(answer)) is not None:
            trial.code, trial.explanation = solution.source, solution.prefix

    async def _score(
        self, factory: ExecutorFactory, question: Question, trial: Trial
    ) -> tuple[dict[str, float], str]:
        """The scores, and what went wrong with the code in the scoring kernel."""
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
                    scores[name] = _number(name, score)
        return scores, clip(graded.failure.feedback, _KEPT_CHARS) if graded.failure else ""

    async def _grade(self, code: Solution | str, tests: str, kernel: ExecutorAdapter) -> Attempt:
        timeout = from_seconds(self.seconds)
        return await agrade(code, tests or None, kernel.executor, timeout=timeout, roll_back=False)


def describe_failure(error: BaseException) -> str:
    """An exception as a trial's `error`."""
    return clip(f"{type(error).__name__}: {error}", 1000)


def _solution(answer: object) -> Solution | None:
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


def _warnings(answer: Run | ChatReply) -> list[str]:
    """Every reason to doubt the answer that the agent gave its caller."""
    unsupported = answer.unsupported if isinstance(answer, ChatReply) else ()
    return [*answer.warnings, *(f"Nothing computed the number {number}." for number in unsupported)]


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
