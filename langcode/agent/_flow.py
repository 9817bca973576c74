"""The loops of one question: generate, check and retry for a run; look, then answer, for a chat."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import anyio

from langcode._loop import call_user
from langcode._streams import Emit, discard
from langcode.agent._bench import Bench
from langcode.agent._checks import Check, suite_check
from langcode.agent._events import (
    AgentEvent,
    AttemptFinished,
    AttemptStarted,
    CheckFinished,
    ModelText,
    SolutionWritten,
)
from langcode.agent._history import History, for_request, recent
from langcode.agent._prompts import REPEAT_NOTICE, Brief, Prompts, clip
from langcode.agent._records import MODEL_TESTS, Attempt, Solution, StopReason, Verdict, merit
from langcode.agent._replies import SOLUTION_TOOL, BadReply, NoCode, read_solution, without_thoughts
from langcode.agent._source import fingerprint
from langcode.agent._suite import Case, split_tests
from langcode.agent._surroundings import describe_tables, describe_variables
from langcode.agent._trial import examine, examine_or_undo
from langcode.agent._turns import together
from langcode.errors import CheckpointError, UsageError
from langcode.jupyter import AsyncJupyter
from langcode.models import Model, ModelReply, ModelRequest, Usage
from langcode.models._protocol import ForcedTool, Message, ToolRefusedError
from langcode.tools import Tool

if TYPE_CHECKING:
    from langcode.context import Docs

Approve = Callable[[Solution], bool | Awaitable[bool]]

_CHARS_PER_TOKEN = 4


@dataclass
class Conversation:
    """An agent's options, and what it remembers from one question to the next."""

    model: Model
    prompts: Prompts
    checks: list[Check]
    docs: str | Docs | None
    tools: list[Tool]
    approve: Approve | None
    seconds: float
    max_attempts: int
    max_cells: int
    candidates: int
    token_budget: int | None
    write_tests: bool
    show_images: bool
    reply_format: Literal["tool", "fenced"]
    history: History
    kept_code: list[str] = field(default_factory=list)


class Ended(Exception):
    """The flow may go no further, for a reason that is not a failure of the code."""

    def __init__(self, reason: StopReason) -> None:
        self.reason: StopReason = reason


class _Flow:
    def __init__(self, conversation: Conversation, question: str, emit: Emit[AgentEvent]) -> None:
        self.conversation = conversation
        self.question = question
        self.emit = emit
        self.attempts: list[Attempt] = []
        self.usage = Usage(0, 0)
        self.reason: StopReason = "stopped"
        self._undecided: list[Attempt] = []
        self._tokens = 0

    async def carry_out(self, jupyter: AsyncJupyter) -> None:
        try:
            self.reason = await self._loop(jupyter)
        except Ended as end:
            self.reason = end.reason
        finally:
            for attempt in self._undecided:
                attempt.verdicts.append(
                    Verdict(False, "The run ended before the checks did.", check="stopped")
                )

    async def _loop(self, jupyter: AsyncJupyter) -> StopReason:
        raise NotImplementedError

    async def _brief(
        self, jupyter: AsyncJupyter, tests: str, form: Literal["tool", "fenced", "chat"]
    ) -> Brief:
        talk = self.conversation
        failure = self.attempts[-1].failure if self.attempts else None
        docs = talk.docs or ""
        if not isinstance(docs, str):
            docs = await docs.acontext(self.question, clip(failure.feedback, 1_000) if failure else None)
        bench = Bench(jupyter, talk.seconds, discard)
        return Brief(
            question=self.question,
            tests=tests,
            docs=docs,
            variables=await describe_variables(bench, {tool.name for tool in talk.tools}),
            tables=await describe_tables(bench, self.question),
            tools="\n\n".join(tool.stub for tool in talk.tools),
            history=recent(talk.history),
            reply_format=form,
            show_images=talk.show_images,
        )

    def _mind_budget(self) -> None:
        if self.conversation.token_budget is not None and self._tokens >= self.conversation.token_budget:
            raise Ended("budget")

    async def _ask(
        self, messages: Sequence[Message], emit: Emit[AgentEvent], tool: ForcedTool | None = None
    ) -> ModelReply:
        async def on_text(text: str) -> None:
            await emit(ModelText(text=text))

        request = ModelRequest(for_request(messages), tool)
        reply = await self.conversation.model.generate(request, None if emit is discard else on_text)
        self.usage += reply.usage
        # A budget must hold with a server that reports no usage, too.
        texts = [reply.text, reply.tool_arguments or "", *(message["content"] for message in messages)]
        self._tokens += reply.usage.total_tokens or sum(map(len, texts)) // _CHARS_PER_TOKEN + 1
        return reply

    def _record(self, number: int, candidate: int, reply: ModelReply, found: Solution | BadReply) -> Attempt:
        attempt = Attempt(number, candidate, reply.tool_arguments or reply.text, usage=reply.usage)
        if isinstance(found, BadReply):
            attempt.verdicts.append(Verdict(False, str(found), check="reply"))
        else:
            attempt.solution = found
            failed = [each for each in self.attempts if each.number < number and not each.passed]
            attempt.repeated = any(_is_same(found, each.solution) for each in failed)
            self._undecided.append(attempt)
        self.attempts.append(attempt)
        return attempt

    def _decide(self, attempt: Attempt, verdict: Verdict | None = None) -> None:
        self._undecided = [each for each in self._undecided if each is not attempt]
        attempt.verdicts += [verdict] if verdict else []

    async def _is_approved(self, solution: Solution) -> bool:
        approve = self.conversation.approve
        return approve is None or bool(await call_user(approve, solution))

    async def _admit(self, attempt: Attempt, emit: Emit[AgentEvent]) -> None:
        """Announce what the reply held. End the flow unless that may be run."""
        if attempt.solution is None:
            await emit(CheckFinished(verdict=attempt.verdicts[0]))
            return
        await emit(SolutionWritten(solution=attempt.solution))
        if not await self._is_approved(attempt.solution):
            self._decide(
                attempt, Verdict(False, "The code was not approved, and did not run.", check="approve")
            )
            await emit(CheckFinished(verdict=attempt.verdicts[0]))
            await emit(_finished(attempt))
            raise Ended("rejected")

    async def _try(
        self,
        attempt: Attempt,
        checks: Sequence[Check],
        held: AsyncJupyter,
        emit: Emit[AgentEvent],
        should_stay: Callable[[Attempt], bool],
    ) -> None:
        bench = Bench(held, self.conversation.seconds, emit)
        stays = await examine_or_undo(attempt, checks, bench, should_stay)
        self._decide(attempt)
        if stays:
            self._keep(attempt)

    def _keep(self, attempt: Attempt) -> None:
        """Called as soon as an attempt is in the kernel for good, before a stop can come between."""
        assert attempt.solution is not None
        self.conversation.kept_code.append(attempt.solution.source)

    def _is_going_round(self) -> bool:
        """The model repeated failed code, was told so, and did it again."""
        number = self.attempts[-1].number
        return all(each.repeated for each in self.attempts if each.number >= number - 1)

    def _plain_brief(self) -> Brief:
        return Brief(self.question, show_images=self.conversation.show_images)


class RunFlow(_Flow):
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
        return self._winner or max(reversed(self.attempts), key=merit, default=None)

    async def carry_out(self, jupyter: AsyncJupyter) -> None:
        self.earlier_code = tuple(self.conversation.kept_code)
        await super().carry_out(jupyter)
        if self._winner is None and self._doubted is not None and self.reason != "rejected":
            async with jupyter._hold() as held:
                await self._try(self._doubted, self._checks, held, discard, lambda attempt: attempt.passed)

    def remember(self) -> None:
        if self._winner is not None:
            self.reason = "passed"
        if (best := self.best) is not None:
            outcome = self.conversation.prompts.outcome(self._plain_brief(), best)
            self.conversation.history.extend([{"role": "user", "content": self.question}, *outcome])

    def _keep(self, attempt: Attempt) -> None:
        super()._keep(attempt)
        self._winner = attempt

    async def _loop(self, jupyter: AsyncJupyter) -> StopReason:
        talk = self.conversation
        for number in range(1, talk.max_attempts + 1):
            if self.attempts and self._is_going_round():
                return "repeated"
            self._mind_budget()
            latest = await (self._one if talk.candidates == 1 else self._several)(number, jupyter)
            if self._winner is not None:
                return "passed"
            if doubted := [each for each in [self._doubted, *latest] if each is not None and each.passed]:
                self._doubted = max(doubted, key=merit)
        return "max_attempts"

    async def _one(self, number: int, jupyter: AsyncJupyter) -> list[Attempt]:
        await self.emit(AttemptStarted(attempt=number))
        brief = await self._brief(jupyter, self._tests, self.conversation.reply_format)
        attempt = await self._generate(brief, number, 1, self.emit)
        await self._admit(attempt, self.emit)
        if attempt.solution is not None:
            await self._add_model_tests(brief, attempt.solution)
            async with jupyter._hold() as held:
                await self._try(attempt, self._checks, held, self.emit, self._should_stay)
        await self.emit(_finished(attempt))
        return [attempt]

    async def _several(self, number: int, jupyter: AsyncJupyter) -> list[Attempt]:
        """Candidates work at once, so their events are sent afterwards, one candidate at a time."""
        brief = await self._brief(jupyter, self._tests, self.conversation.reply_format)
        start, count = len(self.attempts), self.conversation.candidates
        await together(functools.partial(self._generate, brief, number, n + 1, discard) for n in range(count))
        latest = self.attempts[start:] = sorted(self.attempts[start:], key=lambda each: each.candidate)
        for attempt in latest:
            await self._admit(attempt, discard)
            if attempt.solution is not None:
                await self._add_model_tests(brief, attempt.solution)
        async with jupyter._hold() as held:
            await self._compete([attempt for attempt in latest if attempt.solution is not None], held)
        for attempt in latest:
            await _retell(attempt, self.emit)
        return latest

    async def _compete(self, rivals: list[Attempt], held: AsyncJupyter) -> None:
        async def check_on(branch: AsyncJupyter, attempt: Attempt) -> None:
            attempt.rolled_back = True
            await examine(attempt, self._checks, Bench(branch, self.conversation.seconds, discard))
            attempt.state_lost = False
            self._decide(attempt)

        async with contextlib.AsyncExitStack() as forks:
            # Where the state cannot go to a fork, or come back from one, rivals take turns in the session.
            with contextlib.suppress(CheckpointError):
                pairs = [(await forks.enter_async_context(await held.fork()), each) for each in rivals]
                await together(functools.partial(check_on, *pair) for pair in pairs)
                pairs = [pair for pair in pairs if self._should_stay(pair[1])]
                rivals = [attempt for _, attempt in pairs]
                if pairs:
                    branch, winner = max(pairs, key=lambda pair: merit(pair[1]))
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
            (each for each in self.attempts if each.number < number), key=lambda a: (a.number, merit(a))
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
        return self._record(number, candidate, reply, _read(reply))

    async def _add_model_tests(self, brief: Brief, solution: Solution) -> None:
        if not self._wants_tests:
            return
        self._wants_tests = False
        try:
            self._mind_budget()
            tests = read_solution(await self._ask(self.conversation.prompts.tests(brief, solution), discard))
            check = suite_check(MODEL_TESTS, split_tests(tests.source))
        except (Ended, BadReply, UsageError):  # They are only advice, so the run goes on without them.
            return
        if not await self._is_approved(tests):
            raise Ended("rejected")
        self._checks.append(check)

    def _should_stay(self, attempt: Attempt) -> bool:
        """The model's own tests may be wrong, so they can ask for a second opinion but never fail a run."""
        if not attempt.passed or attempt.failure is None:
            return attempt.passed
        if self._doubted is None:
            return attempt.number == self.conversation.max_attempts
        return merit(attempt) >= merit(self._doubted)


class ChatFlow(_Flow):
    answer = ""

    def remember(self) -> None:
        if self.attempts or self.answer:
            said: list[Message] = [{"role": "assistant", "content": self.answer}] if self.answer else []
            self.conversation.history.extend(
                [{"role": "user", "content": self.question}, *self._cells(), *said]
            )

    def _cells(self) -> list[Message]:
        prompts, brief = self.conversation.prompts, self._plain_brief()
        return [message for attempt in self.attempts for message in prompts.outcome(brief, attempt)]

    async def _loop(self, jupyter: AsyncJupyter) -> StopReason:
        talk = self.conversation
        brief = await self._brief(jupyter, "", "chat")
        while True:
            self._mind_budget()
            number, limit = len(self.attempts) + 1, self._limit_reached()
            await self.emit(AttemptStarted(attempt=number))
            steps = self._cells()
            if self.attempts and self.attempts[-1].repeated:
                steps.append({"role": "user", "content": REPEAT_NOTICE})
            ending = talk.prompts.conclude(brief) if limit else []
            reply = await self._ask(
                [*talk.prompts.opening(brief), *recent(steps, "assistant"), *ending], self.emit
            )
            found = _read(reply, labelled_only=True)
            if limit or isinstance(found, NoCode) or self._restates(found):
                self.answer = without_thoughts(reply.text)
                return limit or "passed"
            attempt = self._record(number, 1, reply, found)
            await self._admit(attempt, self.emit)
            if attempt.solution is not None:
                async with jupyter._hold() as held:
                    await self._try(attempt, talk.checks, held, self.emit, lambda attempt: attempt.passed)
            await self.emit(_finished(attempt))
            if attempt.failure and (talk.docs or attempt.state_lost):
                brief = await self._brief(jupyter, "", "chat")

    def _limit_reached(self) -> StopReason | None:
        talk = self.conversation
        last = self.attempts[-talk.max_attempts :]
        is_failing = len(last) == talk.max_attempts and not any(attempt.passed for attempt in last)
        if is_failing or len(self.attempts) == talk.max_cells:
            return "max_attempts"
        return "repeated" if self.attempts and self._is_going_round() else None

    def _restates(self, found: Solution | BadReply) -> bool:
        """An answer may quote the cell that has just worked, and that is no request to run it again."""
        last = self.attempts[-1] if self.attempts else None
        return (
            isinstance(found, Solution)
            and last is not None
            and last.passed
            and _is_same(found, last.solution)
        )


def _read(reply: ModelReply, *, labelled_only: bool = False) -> Solution | BadReply:
    try:
        return read_solution(reply, labelled_only=labelled_only)
    except BadReply as problem:
        return problem


def _is_same(first: Solution, second: Solution | None) -> bool:
    return second is not None and fingerprint(first.source) == fingerprint(second.source)


def _finished(attempt: Attempt) -> AttemptFinished:
    return AttemptFinished(
        attempt=attempt.number,
        candidate=attempt.candidate,
        passed=attempt.passed,
        rolled_back=attempt.rolled_back,
        rollback_error=attempt.rollback_error,
    )


async def _retell(attempt: Attempt, emit: Emit[AgentEvent]) -> None:
    await emit(AttemptStarted(attempt=attempt.number, candidate=attempt.candidate))
    if attempt.solution is not None:
        await emit(SolutionWritten(solution=attempt.solution))
    for verdict in attempt.verdicts:
        for event in attempt.result.events if attempt.result and verdict.check == "execution" else ():
            await emit(event)
        await emit(CheckFinished(verdict=verdict))
    await emit(_finished(attempt))
