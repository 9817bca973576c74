"""The steps that `run` and `chat` share: brief the model, ask it, get approval, and try its code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from langcode._concurrency import Emit, call_user, discard
from langcode._text import clip
from langcode.agent._events import (
    AgentEvent,
    AttemptFinished,
    CheckFinished,
    ModelText,
    SolutionWritten,
)
from langcode.agent._history import History, for_request, recent
from langcode.agent._records import Attempt, Solution, StopReason, Verdict
from langcode.agent._source import fingerprint
from langcode.agent.checks._attempt import check_or_undo
from langcode.agent.checks._context import CheckContext
from langcode.agent.checks._kinds import Check
from langcode.agent.prompting._prompts import Brief, Prompts
from langcode.agent.prompting._replies import BadReply, read_solution
from langcode.agent.prompting._workspace import describe_tables, describe_variables
from langcode.jupyter.adapter import ExecutorAdapter
from langcode.models import ForcedTool, Message, Model, ModelReply, ModelRequest, Usage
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


class Rejected(Exception):
    """`approve` said no, which ends the flow."""


class Flow(ABC):
    def __init__(self, conversation: Conversation, question: str, emit: Emit[AgentEvent]) -> None:
        self.conversation = conversation
        self.question = question
        self.emit = emit
        self.attempts: list[Attempt] = []
        self.usage = Usage(0, 0)
        self.reason: StopReason = "stopped"
        self._undecided: list[Attempt] = []
        self._tokens = 0

    async def execute(self, executor: ExecutorAdapter) -> None:
        try:
            self.reason = await self._loop(executor)
        except Rejected:
            self.reason = "rejected"
        finally:
            for attempt in self._undecided:
                attempt.verdicts.append(
                    Verdict(False, "The run ended before the checks did.", check="stopped")
                )

    @abstractmethod
    def conclude(self) -> None:
        """Add what was done to the history. This is called however the flow ended."""

    @abstractmethod
    async def _loop(self, executor: ExecutorAdapter) -> StopReason: ...

    async def _brief(
        self, executor: ExecutorAdapter, tests: str, form: Literal["tool", "fenced", "chat"]
    ) -> Brief:
        talk = self.conversation
        failure = self.attempts[-1].failure if self.attempts else None
        docs = talk.docs or ""
        if not isinstance(docs, str):
            docs = await docs.acontext(self.question, clip(failure.feedback, 1_000) if failure else None)
        context = CheckContext(executor, talk.seconds, discard)
        return Brief(
            question=self.question,
            tests=tests,
            docs=docs,
            variables=await describe_variables(context, {tool.name for tool in talk.tools}),
            tables=await describe_tables(context, self.question),
            tools="\n\n".join(tool.stub for tool in talk.tools),
            history=recent(talk.history),
            reply_format=form,
            show_images=talk.show_images,
        )

    def _is_over_budget(self) -> bool:
        return self.conversation.token_budget is not None and self._tokens >= self.conversation.token_budget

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
            attempt.repeated = any(is_same(found, each.solution) for each in failed)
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
            await emit(finished(attempt))
            raise Rejected

    async def _try(
        self,
        attempt: Attempt,
        checks: Sequence[Check],
        held: ExecutorAdapter,
        emit: Emit[AgentEvent],
        should_stay: Callable[[Attempt], bool],
    ) -> None:
        if not any(each is attempt for each in self._undecided):  # It is being run a second time.
            self._undecided.append(attempt)
        context = CheckContext(held, self.conversation.seconds, emit)
        stays = await check_or_undo(attempt, checks, context, should_stay)
        self._decide(attempt)
        if stays:
            self._keep(attempt)

    def _keep(self, attempt: Attempt) -> None:
        """Called as soon as an attempt is in the kernel for good, before a stop can come between."""
        assert attempt.solution is not None
        self.conversation.kept_code.append(attempt.solution.source)

    def _keeps_repeating(self) -> bool:
        """The model repeated failed code, was told so, and did it again."""
        number = self.attempts[-1].number
        return all(each.repeated and not each.passed for each in self.attempts if each.number >= number - 1)

    def _plain_brief(self) -> Brief:
        return Brief(self.question, show_images=self.conversation.show_images)


def solution_or_problem(reply: ModelReply, *, labelled_only: bool = False) -> Solution | BadReply:
    try:
        return read_solution(reply, labelled_only=labelled_only)
    except BadReply as problem:
        return problem


def is_same(first: Solution, second: Solution | None) -> bool:
    return second is not None and fingerprint(first.source) == fingerprint(second.source)


def finished(attempt: Attempt) -> AttemptFinished:
    return AttemptFinished(
        attempt=attempt.number,
        candidate=attempt.candidate,
        passed=attempt.passed,
        rolled_back=attempt.rolled_back,
        rollback_error=attempt.rollback_error,
    )
