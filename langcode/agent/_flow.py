"""The steps that `run` and `chat` share: brief the model, ask it, get approval, and try its code."""

from __future__ import annotations

import contextlib
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from langcode._kernel.inspecting.secrets import mask
from langcode._support.kernel_calls import Call, kernel_side
from langcode._support.loops import call_user
from langcode._support.streams import Emit, discard
from langcode._support.text import clip
from langcode._support.tracing import trace_attempt
from langcode.agent._checks.attempt import run_checks
from langcode.agent._checks.context import CheckContext, KernelCallFailed
from langcode.agent._checks.kinds import Check
from langcode.agent._checks.value import Returns, as_text
from langcode.agent._conversation import Conversation
from langcode.agent._events import AgentEvent, AttemptFinished, CheckFinished, ModelText, SolutionWritten
from langcode.agent._history import for_request, recent
from langcode.agent._prompts.prompts import Brief
from langcode.agent._prompts.replies import BadReply
from langcode.agent._prompts.workspace import Survey, survey
from langcode.agent._records import DOUBTS, Attempt, Solution, StopReason, Verdict, has_value
from langcode.agent._rollback import Rollback, data_left_changed, rolled_back
from langcode.agent._source import fingerprint, names, typed_tables
from langcode.jupyter import RestoreReport
from langcode.jupyter._adapter import ExecutorAdapter
from langcode.models import ForcedTool, Message, ModelReply, ModelRequest, Usage
from langcode.tools import Catalog

_CHARS_PER_TOKEN = 4
_ASKS_FOR_DEFINITION = re.compile(r"\b(write|implement|define)\b.{0,40}(\w\(|\bfunction|\bclass\b)", re.I)


class Rejected(Exception):
    """`approve` or `review` said no, which ends the flow."""


class Flow(ABC):
    """The work on one question or message.

    Attributes:
        attempts: Each reply of the model that was checked, in order.
        usage: The tokens of all the replies.
        reason: Why the work ended.
        notes: What the caller must know besides the attempts' own warnings.
    """

    def __init__(
        self, conversation: Conversation, question: str, returns: Returns | None, emit: Emit[AgentEvent]
    ) -> None:
        self.conversation = conversation
        self.question = question
        self.returns = returns
        self.emit = emit
        self.attempts: list[Attempt] = []
        self.usage = Usage(0, 0)
        self.reason: StopReason = "stopped"
        self.notes: list[str] = []
        self._survey: Survey | None = None
        self._secrets: set[str] = set()
        self._undecided: list[Attempt] = []
        self._left_changed: list[str] = []
        """Data that a rollback left changed. No more code runs, since it could make the change a second time."""
        self._tokens = 0
        self._id = uuid.uuid4().hex[:12]

    async def execute(self, executor: ExecutorAdapter) -> None:
        """Do the work, and set `reason`."""
        try:
            # For each question, so that an async tool runs in this caller's loop and no cell has replaced it.
            await self.conversation.tools.expose(executor, again=True)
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
        error = clip(mask(failure.feedback, self._secrets), 1_000) if failure else None
        docs = talk.docs or ""
        if not isinstance(docs, str):
            docs = await docs.acontext(self.question, error)
        found = await survey(CheckContext(executor, talk.seconds), self.question)
        if self.returns is not None and self._survey is None:
            while self.returns.name in found.variables and self.returns.name != talk.value_name:
                self.returns.name = f"final_{self.returns.name}"  # The user's own variable is left alone.
        self._survey = found
        self._secrets.update(found.secrets)
        tools = talk.tools.callable_in(executor)
        # Asked for a function and shown some files, a small model sets about reading them.
        wants_code = bool(tests or _ASKS_FOR_DEFINITION.search(self.question))
        return Brief(
            question=self.question,
            tests=tests,
            docs=docs,
            variables=found.describe_variables({"search_tools", *(name.partition(".")[0] for name in tools)}),
            tables="\n\n".join(found.previews),
            tools=Catalog(tools).describe(f"{self.question}\n{error or ''}"),
            history=recent(talk.history),
            reply_format=form,
            show_images=talk.show_images,
            files="" if wants_code else found.listing,
            libraries=found.libraries if not wants_code or found.previews or found.frames else "",
            returns=self.returns.request if self.returns else "",
        )

    def _is_over_budget(self) -> bool:
        return self.conversation.token_budget is not None and self._tokens >= self.conversation.token_budget

    async def _ask(
        self, messages: Sequence[Message], emit: Emit[AgentEvent], tool: ForcedTool | None = None
    ) -> ModelReply:
        async def on_text(text: str) -> None:
            await emit(ModelText(text=text))

        request = ModelRequest(for_request(self._masked(messages)), tool)
        reply = await self.conversation.model.generate(request, None if emit is discard else on_text)
        self.usage += reply.usage
        # A budget must hold with a server that reports no usage, too.
        texts = [
            reply.text,
            reply.thinking,
            reply.tool_arguments or "",
            *(each["content"] for each in messages),
        ]
        self._tokens += reply.usage.total_tokens or sum(map(len, texts)) // _CHARS_PER_TOKEN + 1
        return reply

    def _masked(self, messages: Sequence[Message]) -> list[Message]:
        return [{**message, "content": mask(message["content"], self._secrets)} for message in messages]

    def _for_prompt(self, attempt: Attempt) -> Attempt:
        """The attempt with its secrets masked, before a prompt clips its texts and may cut one in two."""
        if not self._secrets:
            return attempt
        result = attempt.result and replace(attempt.result, text=mask(attempt.result.text, self._secrets))
        verdicts = [replace(each, feedback=mask(each.feedback, self._secrets)) for each in attempt.verdicts]
        return replace(attempt, result=result, verdicts=verdicts)

    def _outcome(self, attempt: Attempt) -> list[Message]:
        brief = Brief(self.question, show_images=self.conversation.show_images)
        return self._masked(self.conversation.prompts.outcome(brief, self._for_prompt(attempt)))

    def _record(self, number: int, candidate: int, reply: ModelReply, found: Solution | BadReply) -> Attempt:
        attempt = Attempt(number, candidate, reply.tool_arguments or reply.text, usage=reply.usage)
        if isinstance(found, BadReply):
            attempt.verdicts.append(Verdict(False, str(found), check=found.check))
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
        *,
        seed: int | None = None,
    ) -> Rollback:
        """Check an attempt on a held executor, and keep it or undo it."""
        assert attempt.solution is not None
        talk, source = self.conversation, attempt.solution.source
        context = CheckContext(
            held, talk.seconds, emit, stale=self.returns.stale(source) if self.returns else []
        )
        await talk.tools.expose(held)
        # A review is a trial that the caller asked for, so like a preview it covers files in any session.
        async with rolled_back(attempt, held, files=None if talk.review is None else True) as rollback:
            with contextlib.suppress(KernelCallFailed):
                await context.call(Call(kernel_side.inspecting.survey.mark, cell_id=self._mark(attempt)))
            if seed is not None:
                await held.reseed(seed)
            before = await held.snapshot(rollback.point, code=source)
            await run_checks(attempt, checks, context)
            attempt.changes = await held.changes(before)
            if attempt.passed:
                await self._look_for_doubts(attempt, context)
            if await self._should_stay(attempt, held, rollback) and await self._passes_review(
                attempt, held, emit
            ):
                rollback.is_wanted = False
                self._keep(attempt)
            self._decide(attempt)
        if rollback.is_wanted and rollback.files_obstacle is not None:
            self.notes.append(f"Files that a failed attempt wrote may remain. {rollback.files_obstacle}")
        if held.has("checkpoint"):  # With no checkpoints at all, the caller expects changes to stay.
            self._left_changed += await context.without_library_objects(data_left_changed(attempt, rollback))
        return rollback

    async def _look_for_doubts(self, attempt: Attempt, context: CheckContext) -> None:
        """Add the attempt's warnings. The first value that has any goes back to the model, once."""
        assert attempt.solution is not None and attempt.changes is not None
        # A selection that gets a name of its own, or another table under an old name, has lost nothing.
        needed = names(attempt.solution.source)[1]
        shrunk = [each for each in attempt.changes.variables if each.loses_data and each.name in needed]
        attempt.warnings += await context.lost_data() or [f"The cell lost data in {each}." for each in shrunk]
        typed = typed_tables(attempt.solution.source) - needed
        attempt.warnings += [
            f"The code replaced the table `{each.name}` with data that it typed in."
            for each in attempt.changes.variables
            if each.loses_data and each.name in typed
        ]
        attempt.warnings += await context.void_comparisons(attempt.solution.source)
        if self.returns is None or not has_value(attempt):
            return
        attempt.warnings += self.returns.doubts(attempt.solution.source, attempt.value)
        earlier = [each for each in self.attempts if each.number < attempt.number]
        was_told = any(verdict.check == DOUBTS for each in earlier for verdict in each.verdicts)
        if attempt.warnings and not was_told and attempt.failure is None:
            feedback = "\n".join([f"`{self.returns.name}` is {as_text(attempt.value)}", *attempt.warnings])
            attempt.verdicts.append(Verdict(False, feedback, check=DOUBTS))
            await context.emit(CheckFinished(verdict=attempt.verdicts[-1]))

    async def _should_stay(self, attempt: Attempt, held: ExecutorAdapter, rollback: Rollback) -> bool:
        return attempt.passed

    async def _passes_review(self, attempt: Attempt, held: ExecutorAdapter, emit: Emit[AgentEvent]) -> bool:
        review = self.conversation.review
        if review is None or await held.call_while_held(review, attempt):
            return True
        attempt.verdicts.append(Verdict(False, "The result was rejected in review.", check="review"))
        await emit(CheckFinished(verdict=attempt.verdicts[-1]))
        return False

    def _keep(self, attempt: Attempt) -> None:
        """Called as soon as an attempt is in the kernel for good, before a stop can come between."""
        assert attempt.solution is not None
        self.conversation.kept_code[self._mark(attempt)] = attempt.solution.source
        if self.returns is not None:
            self.conversation.value_name = self.returns.name

    def _mark(self, attempt: Attempt) -> str:
        return f"{self._id}-{attempt.number}-{attempt.candidate}"

    def _end_if_rejected(self) -> None:
        if any(
            verdict.check == "review" and not verdict.passed
            for each in self.attempts
            for verdict in each.verdicts
        ):
            raise Rejected

    def _keeps_repeating(self) -> bool:
        """The model repeated failed code, was told so, and did it again."""
        number = self.attempts[-1].number
        return all(each.repeated and not each.passed for each in self.attempts if each.number >= number - 1)

    @contextlib.contextmanager
    def _tracing(self, number: int) -> Iterator[None]:
        """The span of one attempt, with all its candidates."""
        with trace_attempt(number) as span:
            yield
            made = [each for each in self.attempts if each.number == number]
            if made and not any(each.passed for each in made):
                span.fail(made[0].verdicts[-1].check)

    def _rollback_warnings(self) -> list[str]:
        """What the attempts that did not stay have left behind, or set aside."""
        warnings = list(self.notes)
        for attempt in self.attempts:
            if attempt.rollback_error:
                warnings.append(f"A failed attempt was not fully undone. {attempt.rollback_error}")
            if attempt.report is not None and attempt.report.kept:
                warnings.append(str(RestoreReport(kept=attempt.report.kept)))
        if self.reason == "not_undone":
            warnings.append(
                f"No more code was run, since a failed attempt left {clip(', '.join(self._left_changed), 200)} "
                "changed, and a retry could make the change twice. Check that data before you ask again."
            )
        return warnings


def is_same(first: Solution, second: Solution | None) -> bool:
    """Whether two solutions differ only in comments and layout."""
    return second is not None and fingerprint(first.source) == fingerprint(second.source)


def finished(attempt: Attempt) -> AttemptFinished:
    """The event that ends an attempt."""
    return AttemptFinished(
        attempt=attempt.number,
        candidate=attempt.candidate,
        passed=attempt.passed,
        rolled_back=attempt.rolled_back,
        rollback_error=attempt.rollback_error,
        changes=attempt.changes,
        warnings=tuple(attempt.warnings),
    )
