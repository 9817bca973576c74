"""The loop of `run`: generate, check, and retry with what went wrong."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace

import anyio

from langcode._concurrency import Emit, discard
from langcode.agent._events import (
    AgentEvent,
    AttemptStarted,
    CheckFinished,
    SolutionWritten,
)
from langcode.agent._flow import Conversation, Flow, Rejected, finished, solution_or_problem
from langcode.agent._records import MODEL_TESTS, Attempt, Solution, StopReason, Verdict, progress
from langcode.agent._suite import Case, split_tests
from langcode.agent._turns import together
from langcode.agent.checks._attempt import run_checks
from langcode.agent.checks._context import CheckContext
from langcode.agent.checks._kinds import suite_check
from langcode.agent.prompting._prompts import Brief
from langcode.agent.prompting._replies import SOLUTION_TOOL, BadReply, read_solution
from langcode.errors import CheckpointError, UsageError
from langcode.jupyter.adapter import ExecutorAdapter
from langcode.models import Message, ToolRefusedError


class RunFlow(Flow):
    def __init__(
        self, conversation: Conversation, question: str, tests: str, cases: list[Case], emit: Emit[AgentEvent]
    ) -> None:
        super().__init__(conversation, question, emit)
        self.earlier_code: tuple[str, ...] = ()
        self._tests = tests
        self._checks = conversation.checks + ([suite_check("tests", cases)] if cases else [])
        self._wants_tests = conversation.write_tests
        self._winner: Attempt | None = None
        self._doubted: Attempt | None = None
        """The best attempt that failed only the model's own tests."""

    @property
    def best(self) -> Attempt | None:
        return self._winner or max(reversed(self.attempts), key=progress, default=None)

    def conclude(self) -> None:
        if self._winner is not None:
            self.reason = "passed"
        if (best := self.best) is not None:
            outcome = self.conversation.prompts.outcome(self._plain_brief(), best)
            self.conversation.history.extend([{"role": "user", "content": self.question}, *outcome])

    def _keep(self, attempt: Attempt) -> None:
        super()._keep(attempt)
        self._winner = attempt

    async def _loop(self, executor: ExecutorAdapter) -> StopReason:
        self.earlier_code = tuple(self.conversation.kept_code)
        reason = await self._rounds(executor)
        if self._winner is None and self._doubted is not None:
            async with executor.hold(self.conversation.seconds) as held:
                await self._try(self._doubted, self._checks, held, discard, lambda attempt: attempt.passed)
        return reason

    async def _rounds(self, executor: ExecutorAdapter) -> StopReason:
        talk = self.conversation
        for number in range(1, talk.max_attempts + 1):
            if self.attempts and self._keeps_repeating():
                return "repeated"
            if self._is_over_budget():
                return "budget"
            latest = await (self._one if talk.candidates == 1 else self._several)(number, executor)
            if self._winner is not None:
                return "passed"
            if doubted := [each for each in [self._doubted, *latest] if each is not None and each.passed]:
                self._doubted = max(doubted, key=progress)
        return "max_attempts"

    async def _one(self, number: int, executor: ExecutorAdapter) -> list[Attempt]:
        await self.emit(AttemptStarted(attempt=number))
        brief = await self._brief(executor, self._tests, self.conversation.reply_format)
        attempt = await self._generate(brief, number, 1, self.emit)
        await self._admit(attempt, self.emit)
        if attempt.solution is not None:
            await self._add_model_tests(brief, attempt.solution)
            async with executor.hold(self.conversation.seconds) as held:
                await self._try(attempt, self._checks, held, self.emit, self._should_stay)
        await self.emit(finished(attempt))
        return [attempt]

    async def _several(self, number: int, executor: ExecutorAdapter) -> list[Attempt]:
        """Candidates work at once, so their events are sent afterwards, one candidate at a time."""
        brief = await self._brief(executor, self._tests, self.conversation.reply_format)
        start, count = len(self.attempts), self.conversation.candidates
        await together(functools.partial(self._generate, brief, number, n + 1, discard) for n in range(count))
        latest = self.attempts[start:] = sorted(self.attempts[start:], key=lambda each: each.candidate)
        for attempt in latest:
            await self._admit(attempt, discard)
            if attempt.solution is not None:
                await self._add_model_tests(brief, attempt.solution)
        async with executor.hold(self.conversation.seconds) as held:
            await self._compete([attempt for attempt in latest if attempt.solution is not None], held)
        for attempt in latest:
            await _emit_events(attempt, self.emit)
        return latest

    async def _compete(self, rivals: list[Attempt], held: ExecutorAdapter) -> None:
        async def check_on(branch: ExecutorAdapter, attempt: Attempt) -> None:
            attempt.rolled_back = True
            await run_checks(attempt, self._checks, CheckContext(branch, self.conversation.seconds, discard))
            attempt.state_lost = False
            self._decide(attempt)

        async with contextlib.AsyncExitStack() as forks:
            # Where the state cannot go to a fork, or come back from one, rivals take turns in the session.
            with contextlib.suppress(CheckpointError):
                pairs = []
                for each in rivals:
                    pairs.append((await held.fork(), each))
                    forks.push_async_callback(pairs[-1][0].aclose)
                await together(functools.partial(check_on, *pair) for pair in pairs)
                pairs = [pair for pair in pairs if self._should_stay(pair[1])]
                rivals = [attempt for _, attempt in pairs]
                if pairs:
                    branch, winner = max(pairs, key=lambda pair: progress(pair[1]))
                    with await branch.checkpoint() as point, anyio.CancelScope(shield=True):
                        await held.restore(point)
                        winner.rolled_back = False
                        self._keep(winner)
        for attempt in rivals:
            if self._winner is None:
                await self._try(attempt, self._checks, held, discard, self._should_stay)
            elif not attempt.verdicts:
                self._decide(attempt, Verdict(False, "Another candidate passed first.", check="stopped"))

    async def _generate(self, brief: Brief, number: int, candidate: int, emit: Emit[AgentEvent]) -> Attempt:
        talk = self.conversation
        # Of each round's candidates, the best is the one to repair.
        failed = sorted(
            (each for each in self.attempts if each.number < number), key=lambda a: (a.number, progress(a))
        )

        def messages(brief: Brief) -> list[Message]:
            return [*talk.prompts.opening(brief), *(talk.prompts.retry(brief, failed) if failed else ())]

        try:
            reply = await self._ask(
                messages(brief), emit, SOLUTION_TOOL if brief.reply_format == "tool" else None
            )
        except ToolRefusedError:
            reply = await self._ask(messages(replace(brief, reply_format="fenced")), emit)
        if reply.tool_arguments is None and reply.text and reply.finish == "stop":
            talk.reply_format = "fenced"
        return self._record(number, candidate, reply, solution_or_problem(reply))

    async def _add_model_tests(self, brief: Brief, solution: Solution) -> None:
        if not self._wants_tests or self._is_over_budget():
            return
        self._wants_tests = False
        try:
            tests = read_solution(await self._ask(self.conversation.prompts.tests(brief, solution), discard))
            check = suite_check(MODEL_TESTS, split_tests(tests.source))
        except (BadReply, UsageError):  # They are only advice, so the run goes on without them.
            return
        if not await self._is_approved(tests):
            raise Rejected
        self._checks.append(check)

    def _should_stay(self, attempt: Attempt) -> bool:
        """The model's own tests may be wrong, so they can ask for a second opinion but never fail a run."""
        if not attempt.passed or attempt.failure is None:
            return attempt.passed
        if self._doubted is None:
            return attempt.number == self.conversation.max_attempts
        return progress(attempt) >= progress(self._doubted)


async def _emit_events(attempt: Attempt, emit: Emit[AgentEvent]) -> None:
    await emit(AttemptStarted(attempt=attempt.number, candidate=attempt.candidate))
    if attempt.solution is not None:
        await emit(SolutionWritten(solution=attempt.solution))
    for verdict in attempt.verdicts:
        for event in attempt.result.events if attempt.result and verdict.check == "execution" else ():
            await emit(event)
        await emit(CheckFinished(verdict=verdict))
    await emit(finished(attempt))
