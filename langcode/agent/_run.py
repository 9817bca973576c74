"""The loop of `run`: make attempts, telling the model what went wrong, until a program passes.

A round is one attempt, or with `candidates=` several attempts that share a number.

Some failures are only advice (`ADVICE` in `_records.py`). If a program fails the tests that the model wrote, for
example, the tests may be what is wrong. Such an attempt is rolled back so that the model can try again, but a
checkpoint of it is kept as a fallback, which is restored if no later attempt does as well.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

from langcode._support.streams import Emit, discard
from langcode.agent._attempt import Rejected
from langcode.agent._candidates import CandidateLoop
from langcode.agent._checks.checklist import Check, suite_check, value_check
from langcode.agent._checks.returns import Returns
from langcode.agent._conversation import Conversation
from langcode.agent._events import AgentEvent, AttemptStarted
from langcode.agent._prompts.prompts import Brief
from langcode.agent._prompts.replies import SOLUTION_TOOL, BadReply, read_solution, solution_or_problem
from langcode.agent._records import MODEL_TESTS, Attempt, Solution, StopReason, progress, was_judged
from langcode.agent._results import Run
from langcode.agent._rollback import Rollback, bring_back, set_aside
from langcode.agent._source import without_redefinitions
from langcode.agent._turns import together
from langcode.errors import CheckpointError, UsageError
from langcode.jupyter._adapter import ExecutorAdapter, release
from langcode.models import ModelReply, ToolRefusedError
from langcode.tools import Catalog


@dataclass
class _Fallback:
    """The best attempt so far that failed only advice, and was rolled back.

    Attributes:
        attempt: The attempt.
        point: A checkpoint of the state that the attempt left.
        after_rollback: A snapshot from just after the rollback, which shows if anyone has changed variables since.
    """

    attempt: Attempt
    point: Any
    after_rollback: Any = None


class RunLoop(CandidateLoop):
    """Answers one question with one program. Only the attempt that passes stays in the kernel."""

    def __init__(
        self,
        conversation: Conversation,
        question: str,
        returns: Returns | None,
        emit: Emit[AgentEvent],
        tests: str,
        test_checks: list[Check],
    ) -> None:
        super().__init__(conversation, question, returns, emit)
        if returns is not None:
            self.checks.append(value_check(returns, is_required=True))
        self.checks += test_checks
        self._tests = tests
        self._wants_model_tests = conversation.write_tests
        self.brought_back: tuple[int, int] | None = None
        """The number and the candidate of the fallback, if it was restored."""
        self._winner: Attempt | None = None
        self._fallback: _Fallback | None = None

    @property
    def _best(self) -> Attempt | None:
        return self._winner or max(reversed(self.attempts), key=progress, default=None)

    def conclude(self) -> None:
        if self._winner is not None:
            self.reason = "passed"
        if (best := self._best) is not None:
            self.conversation.history.extend(
                [{"role": "user", "content": self.question}, *self._outcome_for_history(best)]
            )

    def run(self) -> Run:
        """Return what the caller gets, once the loop has ended."""
        winner, best, warnings = self._winner, self._best, self._loop_warnings()
        if winner is not None:
            warnings += winner.warnings
            if any(each.check == MODEL_TESTS and not each.passed for each in winner.verdicts):
                warnings.append("It fails tests that the model wrote, which may be wrong.")
        return Run(
            self.question,
            self.reason,
            best,
            self.attempts,
            self.usage,
            self._provenance.export([best] if best and best.solution else [], self.returns),
            winner.value if winner else None,
            list(dict.fromkeys(warnings)),
        )

    async def _loop(self, executor: ExecutorAdapter) -> StopReason:
        tools = self.conversation.tools.callable_in(executor)
        if Catalog(tools).is_large:
            self.searchable_tools = list(tools)
        try:
            reason = await self._rounds(executor)
            if self._winner is None and self._fallback is not None:
                async with executor.hold(self.conversation.seconds) as held:
                    await self._restore_fallback(self._fallback, held)
            return reason
        finally:
            await release(self._fallback and self._fallback.point)

    async def _rounds(self, executor: ExecutorAdapter) -> StopReason:
        for number in range(1, self.conversation.max_attempts + 1):
            if self.attempts and self._keeps_repeating():
                return "repeated"
            if self._is_over_budget():
                return "budget"
            with self._tracing(number):
                if self.conversation.candidates == 1:
                    await self._single_round(number, executor)
                else:
                    await self._round_of_candidates(number, executor)
            self._end_if_rejected()
            if self._winner is not None:
                return "passed"
            if self._left_changed:
                return "not_undone"
        return "max_attempts"

    async def _single_round(self, number: int, executor: ExecutorAdapter) -> None:
        await self.emit(AttemptStarted(attempt=number))
        brief = await self._brief(executor, self._tests, self.conversation.reply_format)
        attempt = await self._generate(brief, number, 1, self.emit)
        await self._carry_out(attempt, brief, executor)

    async def _round_of_candidates(self, number: int, executor: ExecutorAdapter) -> None:
        brief = await self._brief(executor, self._tests, self.conversation.reply_format)
        start, count = len(self.attempts), self.conversation.candidates
        await together(functools.partial(self._generate, brief, number, n + 1, discard) for n in range(count))
        await self._carry_out_candidates(self.attempts[start:], brief, executor)

    async def _generate(self, brief: Brief, number: int, candidate: int, emit: Emit[AgentEvent]) -> Attempt:
        """Ask the model for a program, after telling it about the earlier rounds."""
        prompts = self.conversation.prompts
        earlier = [each for each in self.attempts if each.number < number and was_judged(each)]
        # The model repairs the last attempt in the list, which should be the last round's best candidate.
        failed = sorted(map(self._without_secrets, earlier), key=lambda each: (each.number, progress(each)))

        async def ask(brief: Brief) -> ModelReply:
            opening, retry = prompts.opening(brief), prompts.retry(brief, failed) if failed else []
            # A retry that adds nothing to the question would be sure to repeat the first attempt.
            is_new_try = bool(failed) and (failed[-1].repeated or not retry)
            variation = self._variation(number, candidate, is_new_try=is_new_try)
            tool = SOLUTION_TOOL if brief.reply_format == "tool" else None
            return await self._ask([*opening, *retry], emit, tool, variation)

        try:
            reply = await ask(brief)
        except ToolRefusedError:
            reply = await ask(replace(brief, reply_format="fenced"))
        if reply.tool_arguments is None and reply.text and reply.is_whole:
            self.conversation.reply_format = (
                "fenced"  # The server ignores or refuses the tool, so stop asking.
            )
        return self._add_attempt(number, candidate, reply, solution_or_problem(reply))

    async def _before_checks(self, brief: Brief, solution: Solution) -> None:
        """With `write_tests=True`, have the model write tests, once, and add them to the checks."""
        if not self._wants_model_tests or self._is_over_budget():
            return
        self._wants_model_tests = False
        try:
            tests = read_solution(await self._ask(self.conversation.prompts.tests(brief, solution), discard))
            tests = Solution.from_source(without_redefinitions(tests.source, solution.source))
            check = suite_check(MODEL_TESTS, tests.source)
        except (
            BadReply,
            UsageError,
        ) as error:  # These tests are only advice, so the run can do without them.
            self.notes.append(f"The model wrote no tests that could be run. {error}")
            return
        if not await self._is_approved(tests):
            raise Rejected
        self.checks.append(check)

    @contextlib.asynccontextmanager
    async def _undoable(self, attempt: Attempt, held: ExecutorAdapter) -> AsyncIterator[Rollback]:
        async with super()._undoable(attempt, held) as rollback:
            yield rollback
        if self._fallback is not None and self._fallback.after_rollback is None:
            self._fallback.after_rollback = await held.snapshot()

    async def _should_stay(self, attempt: Attempt, held: ExecutorAdapter, rollback: Rollback) -> bool:
        """Decide whether to keep the attempt. One that failed only advice may become the fallback instead."""
        if not attempt.passed or attempt.failure is None:
            return attempt.passed
        conversation, fallback = self.conversation, self._fallback
        if fallback is not None and fallback.attempt.number < attempt.number:
            # The model has had its second chance.
            return progress(attempt) >= progress(fallback.attempt)
        if fallback is not None and progress(attempt) <= progress(fallback.attempt):
            return False
        is_last_candidate = self.returns is not None or attempt.candidate == conversation.candidates
        if attempt.number == conversation.max_attempts and is_last_candidate:
            return True
        if (point := await set_aside(held, rollback)) is None:
            return True
        self._fallback = _Fallback(attempt, point)
        await release(fallback and fallback.point)
        return False

    def _keep(self, attempt: Attempt) -> None:
        super()._keep(attempt)
        self._winner = attempt

    async def _restore_fallback(self, fallback: _Fallback, held: ExecutorAdapter) -> None:
        """Make the fallback the run's result, and restore its checkpoint unless that would undo other cells."""
        attempt = fallback.attempt
        if not await self._passes_review(attempt, held, self.emit):
            raise Rejected
        try:
            if (await held.changes(fallback.after_rollback)).variables:
                raise CheckpointError(
                    "The kernel's variables have changed since, and restoring it would lose those changes."
                )
            self.notes += await bring_back(attempt, fallback.point, held)
            self.brought_back = attempt.number, attempt.candidate
            self._keep(attempt)
        except CheckpointError as error:
            self.notes.append(f"The solution passed, but was rolled back and is not in the kernel. {error}")
            self._winner = attempt
