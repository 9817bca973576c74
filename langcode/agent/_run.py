"""The loop of `run`: generate, check, and retry with what went wrong."""

from __future__ import annotations

import functools
import secrets
from dataclasses import dataclass, replace
from typing import Any

import anyio

from langcode._support.streams import Emit, discard
from langcode.agent._checks.kinds import Check, search_check, suite_check
from langcode.agent._checks.value import Returns
from langcode.agent._conversation import Conversation
from langcode.agent._events import AgentEvent, AttemptStarted, CheckFinished, SolutionWritten
from langcode.agent._flow import Flow, Rejected, finished
from langcode.agent._prompts.prompts import Brief
from langcode.agent._prompts.replies import SOLUTION_TOOL, BadReply, read_solution, solution_or_problem
from langcode.agent._records import MODEL_TESTS, Attempt, Run, Solution, StopReason, Verdict, progress
from langcode.agent._rollback import Rollback, leaves_same_start, prepare_rollback
from langcode.agent._source import without_rivals
from langcode.agent._turns import together
from langcode.errors import CheckpointError, UsageError
from langcode.jupyter._adapter import ExecutorAdapter, release
from langcode.models import Message, ToolRefusedError
from langcode.tools import Catalog


@dataclass
class _Doubted:
    """An attempt that failed only advice. It is rolled back, and comes back if no later one does better.

    Attributes:
        attempt: The attempt.
        point: A checkpoint of the state that it left.
        undone: A snapshot from just after its rollback.
    """

    attempt: Attempt
    point: Any
    undone: Any = None


class RunFlow(Flow):
    """The work on one question."""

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
        self._tests = tests
        self._checks = (
            conversation.checks + ([returns.check(is_required=True)] if returns else []) + test_checks
        )
        self._wants_tests = conversation.write_tests
        self._earlier_code: tuple[str, ...] = ()
        self._winner: Attempt | None = None
        self._doubted: _Doubted | None = None

    @property
    def _best(self) -> Attempt | None:
        return self._winner or max(reversed(self.attempts), key=progress, default=None)

    def conclude(self) -> None:
        if self._winner is not None:
            self.reason = "passed"
        if (best := self._best) is not None:
            self.conversation.history.extend(
                [{"role": "user", "content": self.question}, *self._outcome(best)]
            )

    def run(self) -> Run:
        """What the caller gets, once the flow has ended."""
        winner, warnings = self._winner, self._rollback_warnings()
        if winner is not None:
            failed_own = any(each.check == MODEL_TESTS and not each.passed for each in winner.verdicts)
            warnings += [
                *winner.warnings,
                *["It fails tests that the model wrote, which may be wrong."] * failed_own,
            ]
        return Run(
            self.question,
            self.reason,
            self._best,
            self.attempts,
            self.usage,
            self._earlier_code,
            winner.value if winner else None,
            list(dict.fromkeys(warnings)),
        )

    def _keep(self, attempt: Attempt) -> None:
        super()._keep(attempt)
        self._winner = attempt

    async def _loop(self, executor: ExecutorAdapter) -> StopReason:
        tools = self.conversation.tools.callable_in(executor)
        if Catalog(tools).is_large:
            self._checks.insert(len(self.conversation.checks), search_check(tools))
        try:
            reason = await self._rounds(executor)
            if self._winner is None and self._doubted is not None:
                async with executor.hold(self.conversation.seconds) as held:
                    await self._bring_back(self._doubted, held)
            return reason
        finally:
            await release(self._doubted and self._doubted.point)

    async def _rounds(self, executor: ExecutorAdapter) -> StopReason:
        talk = self.conversation
        for number in range(1, talk.max_attempts + 1):
            if self.attempts and self._keeps_repeating():
                return "repeated"
            if self._is_over_budget():
                return "budget"
            with self._tracing(number):
                await (self._one if talk.candidates == 1 else self._several)(number, executor)
            self._end_if_rejected()
            if self._winner is not None:
                return "passed"
            if self._left_changed:
                return "not_undone"
        return "max_attempts"

    async def _run_brief(self, executor: ExecutorAdapter) -> Brief:
        brief = await self._brief(executor, self._tests, self.conversation.reply_format)
        if not self.attempts and self._survey is not None:
            kept, marks = self.conversation.kept_code, self._survey.marks
            self._earlier_code = tuple(
                kept[mark] for mark in (kept if marks is None else marks) if mark in kept
            )
        return brief

    async def _one(self, number: int, executor: ExecutorAdapter) -> None:
        await self.emit(AttemptStarted(attempt=number))
        brief = await self._run_brief(executor)
        attempt = await self._generate(brief, number, 1, self.emit)
        await self._admit(attempt, self.emit)
        if attempt.solution is not None:
            await self._add_model_tests(brief, attempt.solution)
            async with executor.hold(self.conversation.seconds) as held:
                await self._try(attempt, self._checks, held, self.emit)
                await self._note_undone(held)
        await self.emit(finished(attempt))

    async def _several(self, number: int, executor: ExecutorAdapter) -> None:
        """Candidates are written at once, so their events are sent afterwards, one candidate at a time."""
        brief = await self._run_brief(executor)
        start, count = len(self.attempts), self.conversation.candidates
        await together(functools.partial(self._generate, brief, number, n + 1, discard) for n in range(count))
        latest = self.attempts[start:] = sorted(self.attempts[start:], key=lambda each: each.candidate)
        for attempt in latest:
            await self._admit(attempt, discard)
            if attempt.solution is not None:
                await self._add_model_tests(brief, attempt.solution)
        async with executor.hold(self.conversation.seconds) as held:
            await self._take_turns([attempt for attempt in latest if attempt.solution is not None], held)
        for attempt in latest:
            await _emit_events(attempt, self.emit)

    async def _take_turns(self, candidates: list[Attempt], held: ExecutorAdapter) -> None:
        """Try each from the same variables and files, until one stays. Side by side, they would share a folder."""
        obstacle = ""
        for attempt in candidates:
            if obstacle:
                self._decide(attempt, Verdict(False, obstacle, check="stopped"))
                continue
            # A rollback also takes back the random numbers that were drawn.
            seed = None if attempt is candidates[0] else secrets.randbits(32)
            rollback = await self._try(attempt, self._checks, held, discard, seed=seed)
            await self._note_undone(held)
            if attempt is self._winner or any(each.check == "review" for each in attempt.verdicts):
                obstacle = "Another candidate passed first."
                continue
            if not rollback.covers_files:
                self.notes.append("Files that other candidates wrote may remain: no checkpoint covered them.")
            if not leaves_same_start(attempt, rollback):
                obstacle = "An earlier candidate could not be fully undone."

    async def _generate(self, brief: Brief, number: int, candidate: int, emit: Emit[AgentEvent]) -> Attempt:
        talk = self.conversation
        # Of each round's candidates, the best is the one to repair.
        earlier = [
            self._for_prompt(each) for each in self.attempts if each.number < number and _was_judged(each)
        ]
        failed = sorted(earlier, key=lambda each: (each.number, progress(each)))

        def messages(brief: Brief) -> list[Message]:
            return [*talk.prompts.opening(brief), *(talk.prompts.retry(brief, failed) if failed else ())]

        try:
            reply = await self._ask(
                messages(brief), emit, SOLUTION_TOOL if brief.reply_format == "tool" else None
            )
        except ToolRefusedError:
            reply = await self._ask(messages(replace(brief, reply_format="fenced")), emit)
        if reply.tool_arguments is None and reply.text and reply.is_whole:
            talk.reply_format = "fenced"
        return self._record(number, candidate, reply, solution_or_problem(reply))

    async def _add_model_tests(self, brief: Brief, solution: Solution) -> None:
        if not self._wants_tests or self._is_over_budget():
            return
        self._wants_tests = False
        try:
            tests = read_solution(await self._ask(self.conversation.prompts.tests(brief, solution), discard))
            tests = Solution.from_source(without_rivals(tests.source, solution.source))
            check = suite_check(MODEL_TESTS, tests.source)
        except (BadReply, UsageError) as error:  # They are only advice, so the run goes on without them.
            self.notes.append(f"The model wrote no tests that could be run. {error}")
            return
        if not await self._is_approved(tests):
            raise Rejected
        self._checks.append(check)

    async def _should_stay(self, attempt: Attempt, held: ExecutorAdapter, rollback: Rollback) -> bool:
        """Advice, such as the model's own tests, may be wrong. It asks for a second opinion, and fails no run."""
        if not attempt.passed or attempt.failure is None:
            return attempt.passed
        talk, doubted = self.conversation, self._doubted
        if doubted is not None and doubted.attempt.number < attempt.number:
            return progress(attempt) >= progress(doubted.attempt)
        if doubted is not None and progress(attempt) <= progress(doubted.attempt):
            return False
        if (attempt.number, attempt.candidate) == (talk.max_attempts, talk.candidates):
            return True
        way_back = await prepare_rollback(held, files=rollback.covers_files)
        obstacle = rollback.obstacle or way_back.obstacle or way_back.files_obstacle
        if obstacle or getattr(way_back.point, "uncopied", None):
            await release(way_back.point)
            return True  # Once undone, it could be had again only by running it twice.
        self._doubted = _Doubted(attempt, way_back.point)
        await release(doubted and doubted.point)
        return False

    async def _note_undone(self, held: ExecutorAdapter) -> None:
        if self._doubted is not None and self._doubted.undone is None:
            self._doubted.undone = await held.snapshot()

    async def _bring_back(self, doubted: _Doubted, held: ExecutorAdapter) -> None:
        attempt = doubted.attempt
        if not await self._passes_review(attempt, held, self.emit):
            raise Rejected
        try:
            if (await held.changes(doubted.undone)).variables:
                raise CheckpointError("Its variables have changed since, and those changes would be lost.")
            with anyio.CancelScope(shield=True):
                if report := str(await held.restore(doubted.point) or ""):
                    self.notes.append(report)
                attempt.rolled_back = attempt.files_rolled_back = False
                attempt.rollback_error = attempt.report = None
                self._keep(attempt)
        except CheckpointError as error:
            self.notes.append(f"The solution passed, but was rolled back and is not in the kernel. {error}")
            self._winner = attempt


def _was_judged(attempt: Attempt) -> bool:
    return attempt.failure is None or attempt.failure.check != "stopped"


async def _emit_events(attempt: Attempt, emit: Emit[AgentEvent]) -> None:
    await emit(AttemptStarted(attempt=attempt.number, candidate=attempt.candidate))
    if attempt.solution is not None:
        await emit(SolutionWritten(solution=attempt.solution))
    for verdict in attempt.verdicts:
        for event in attempt.result.events if attempt.result and verdict.check == "execution" else ():
            await emit(event)
        await emit(CheckFinished(verdict=verdict))
    await emit(finished(attempt))
