"""The life of an attempt: ask the model, get approval, check the program, and keep it or roll it back.

`run` and `chat` share these steps. Their own modules decide only what to ask next, and when to stop. What counts
as a failure or a doubt is decided by the checks, and what the model is told is decided by `Prompts`.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from langcode._kernel.inspecting.secrets import mask, passwords_in, with_url_forms
from langcode._support.loops import call_user
from langcode._support.streams import Emit, discard
from langcode._support.telemetry import trace_attempt
from langcode._support.text import clip
from langcode.agent._checks.checklist import Check, importing_call, run_checks
from langcode.agent._checks.context import CheckContext
from langcode.agent._checks.returns import Returns, as_text
from langcode.agent._conversation import Conversation, for_request, recent, with_origin
from langcode.agent._events import (
    AgentEvent,
    AttemptFinished,
    CheckFinished,
    ModelText,
    ReviewStarted,
    SolutionWritten,
)
from langcode.agent._prompts.live_reply import LiveReply
from langcode.agent._prompts.prompts import Brief
from langcode.agent._prompts.reference import more_for_error
from langcode.agent._prompts.replies import BadReply
from langcode.agent._prompts.survey import Survey, survey
from langcode.agent._provenance import Provenance
from langcode.agent._records import (
    DOUBTS,
    NOT_RUN,
    Attempt,
    Solution,
    StopReason,
    Verdict,
    has_value,
    progress,
    was_judged,
)
from langcode.agent._repeats import fails_alike, is_same_code
from langcode.agent._rollback import Rollback, data_left_changed, rolled_back
from langcode.jupyter import RestoreReport
from langcode.jupyter._adapter import ExecutorAdapter
from langcode.models import ForcedTool, Message, ModelReply, ModelRequest, Usage
from langcode.tools import Catalog

_CHARS_PER_TOKEN = 4


class Rejected(Exception):
    """The caller's `approve` or `review` function said no, which ends the loop."""


class AttemptLoop(ABC):
    """Makes attempts at one question or chat message. `RunLoop` and `ChatLoop` are its two kinds.

    Attributes:
        checks: What each program goes through: the agent's checks, then those for `returns=` and for tests.
        searchable_tools: The names of the tools, if there are so many that the model has to search them.
        attempts: The attempts so far, in order.
        usage: The tokens of all the model's replies.
        reason: Why the loop ended.
        notes: Warnings for the caller that belong to no single attempt.
    """

    def __init__(
        self, conversation: Conversation, question: str, returns: Returns | None, emit: Emit[AgentEvent]
    ) -> None:
        self.conversation = conversation
        self.question = question
        self.returns = returns
        self.emit = emit
        self.checks: list[Check] = list(conversation.checks)
        self.searchable_tools: Collection[str] = ()
        self.attempts: list[Attempt] = []
        self.usage = Usage(0, 0)
        self.reason: StopReason = "stopped"
        self.notes: list[str] = []
        self._survey: Survey | None = None
        self._secrets: set[str] = set()
        self._unchecked: list[Attempt] = []
        """The attempts that have a program whose checks have not finished."""
        self._left_changed: list[str] = []
        """Variables and files that a rollback failed to restore. A retry could change them twice, so none runs."""
        self._unannounced: Attempt | None = None
        """The attempt whose events have begun, and have not ended with `AttemptFinished`."""
        self._budget_used = 0
        self._provenance = Provenance(conversation, self._secrets)

    async def execute(self, executor: ExecutorAdapter) -> None:
        """Run the loop to its end, and set `reason`."""
        try:
            # Tools are exposed anew for each question: an async tool must run in this caller's event loop,
            # and an earlier cell may have assigned something else to a tool's name.
            await self.conversation.tools.expose(executor, again=True)
            self.reason = await self._loop(executor)
        except Rejected:
            self.reason = "rejected"
        finally:
            # An attempt with no failed verdict would count as passed.
            for attempt in self._unchecked:
                attempt.verdicts.append(Verdict(False, "The run ended before the checks did.", check=NOT_RUN))

    async def announce_end(self) -> None:
        """Send `AttemptFinished` for the attempt in progress, if any. After a stop, it says whether that was undone."""
        if self._unannounced is not None:
            await self.emit(self._finished_event(self._unannounced))
            self._unannounced = None

    @abstractmethod
    async def _loop(self, executor: ExecutorAdapter) -> StopReason:
        """Make attempts, and return why there are no more."""

    @abstractmethod
    def conclude(self) -> None:
        """Add the question and its outcome to the history. This is called even after an error or a stop."""

    # Step 1: ask the model.

    async def _brief(
        self, executor: ExecutorAdapter, tests: str, reply_format: Literal["tool", "fenced", "chat"]
    ) -> Brief:
        """Gather what the model should know: documentation, variables, files, tools and the history."""
        conversation = self.conversation
        failure = self._steps[-1].failure if self.attempts else None
        error = clip(mask(failure.feedback, self._secrets), 1_000) if failure else None
        docs = conversation.docs or ""
        if not isinstance(docs, str):
            docs = await docs.acontext(self.question)
        importing = importing_call(self.checks, lists_changes=True)
        found = await survey(CheckContext(executor, conversation.seconds), self.question, importing)
        if self.returns is not None and self._survey is None:
            # The value must not overwrite a variable of the user's that is also called `answer`.
            while self.returns.name in found.variables and self.returns.name != conversation.value_name:
                self.returns.name = f"final_{self.returns.name}"
        await self._provenance.look(executor, found.cell_ids, is_first=self._survey is None)
        self._survey = found
        self._secrets.update(found.secrets)
        tools = conversation.tools.callable_in(executor)
        stubs = Catalog(tools).describe(self.question)
        wants_definition = conversation.prompts.asks_for_definition(self.question, tests)
        return Brief(
            question=self.question,
            tests=tests,
            docs=docs,
            variables=found.describe_variables({"search_tools", *(name.partition(".")[0] for name in tools)}),
            tables="\n\n".join(found.data_files),
            tools=stubs,
            history=recent(conversation.history),
            undone=self._provenance.describe_undone(),
            damaged=self._provenance.describe_damage(),
            reply_format=reply_format,
            show_images=conversation.show_images,
            files="" if wants_definition else found.listing,
            libraries=found.libraries if not wants_definition or found.data_files or found.frames else "",
            returns=self.returns.request if self.returns else "",
            reference=await more_for_error(error, conversation.docs, tools, shown=docs + stubs)
            if error
            else "",
        )

    @property
    def _steps(self) -> list[Attempt]:
        """One attempt for each number: of several candidates, the one that was chosen or got furthest."""
        ranked = sorted(
            self.attempts, key=lambda each: (each.number, was_judged(each), progress(each), -each.candidate)
        )
        return list({each.number: each for each in ranked}.values())

    def _variation(self, number: int, candidate: int, *, is_new_try: bool) -> int:
        """The `ModelRequest.variation` for an attempt, which is 0 if the model should sample as it was set to.

        At temperature 0, a model that starts afresh or has just repeated itself would write the same again. All
        the candidates of an attempt would be alike too.
        """
        position = (number - 1) * self.conversation.candidates + candidate - 1
        return position if is_new_try or candidate > 1 else 0

    async def _ask(
        self,
        messages: Sequence[Message],
        emit: Emit[AgentEvent],
        tool: ForcedTool | None = None,
        variation: int = 0,
        *,
        may_be_bare: bool = True,
    ) -> ModelReply:
        """Send the messages to the model, stream the text of its reply, and count the tokens.

        `may_be_bare` says whether code without a fence would be taken for the program.
        """
        live = LiveReply(may_be_bare=may_be_bare)

        async def on_text(text: str) -> None:
            prose, code = live.feed(text)
            await emit(ModelText(text=text, prose=prose, code=code))

        request = ModelRequest(for_request(self._masked(messages)), tool, variation)
        reply = await self.conversation.model.generate(request, None if emit is discard else on_text)
        self.usage += reply.usage
        # Some servers report no usage. The budget then counts an estimate from the length of the texts.
        texts = [
            reply.text,
            reply.thinking,
            reply.tool_arguments or "",
            *(each["content"] for each in messages),
        ]
        self._budget_used += reply.usage.total_tokens or sum(map(len, texts)) // _CHARS_PER_TOKEN + 1
        return reply

    def _add_attempt(
        self, number: int, candidate: int, reply: ModelReply, found: Solution | BadReply
    ) -> Attempt:
        """Make an attempt of a reply. If the reply holds no program, the attempt has already failed."""
        attempt = Attempt(number, candidate, reply.tool_arguments or reply.text, usage=reply.usage)
        if isinstance(found, BadReply):
            attempt.verdicts.append(Verdict(False, str(found), check=found.check))
        else:
            attempt.solution = found
            self._unchecked.append(attempt)
        self.attempts.append(attempt)
        self.attempts.sort(key=lambda each: (each.number, each.candidate))
        self._note_repeat(attempt)
        return attempt

    def _note_repeat(self, attempt: Attempt) -> None:
        attempt.repeated = self._has_failed_code(attempt) or any(
            fails_alike(attempt, each) for each in self._failures_before(attempt)
        )

    def _has_failed_code(self, attempt: Attempt) -> bool:
        return any(is_same_code(attempt.solution, each.solution) for each in self._failures_before(attempt))

    def _failures_before(self, attempt: Attempt) -> list[Attempt]:
        earlier = (each for each in self.attempts if each.number < attempt.number)
        return [each for each in earlier if was_judged(each) and not each.passed]

    # Steps 2 to 5: approve, take a checkpoint, check, and keep or roll back.

    async def _carry_out(self, attempt: Attempt, brief: Brief, executor: ExecutorAdapter) -> None:
        """Take an attempt from the model's reply to its end."""
        self._unannounced = attempt
        await self._get_approval(attempt, self.emit)
        if attempt.solution is not None:
            await self._before_checks(brief, attempt.solution)
            async with (
                executor.hold(self.conversation.seconds) as held,
                self._undoable(attempt, held) as rollback,
            ):
                await self._check(attempt, held, self.emit, rollback)
                await self._keep_if_good(attempt, held, self.emit, rollback)
        await self.announce_end()

    async def _get_approval(self, attempt: Attempt, emit: Emit[AgentEvent]) -> None:
        """Announce the attempt's program, or why it has none. Raise `Rejected` if `approve` refuses the program."""
        if attempt.solution is None:
            await emit(CheckFinished(verdict=attempt.verdicts[0]))
            return
        await emit(SolutionWritten(solution=attempt.solution))
        if not await self._is_approved(attempt.solution):
            self._mark_checked(attempt)
            await _fail(attempt, "approve", "The code was not approved, and did not run.", emit)
            raise Rejected

    async def _is_approved(self, solution: Solution) -> bool:
        approve = self.conversation.approve
        return approve is None or bool(await call_user(approve, solution))

    async def _before_checks(self, brief: Brief, solution: Solution) -> None:  # noqa: B027
        """A subclass may add to `checks` here, once a program is approved and before the session is held."""

    @contextlib.asynccontextmanager
    async def _undoable(self, attempt: Attempt, held: ExecutorAdapter) -> AsyncIterator[Rollback]:
        """Take a checkpoint, and restore it after the block unless `_keep_if_good` has kept the attempt.

        `held` is the executor, which the caller holds so that nobody else's cell runs meanwhile.
        """
        conversation = self.conversation
        await conversation.tools.expose(held)
        # A caller who reviews attempts expects a rejection to undo files, even with `track_files=False`.
        cover_files = None if conversation.review is None else True
        entries = conversation.kernel.entries
        async with rolled_back(attempt, held, files=cover_files) as rollback:
            yield rollback
            self._mark_checked(attempt)
        if attempt.rolled_back or attempt.report is not None:
            conversation.kernel.entries = entries
        if rollback.is_wanted and rollback.files_obstacle is not None:
            self.notes.append(f"Files that a failed attempt wrote may remain. {rollback.files_obstacle}")
        # With an executor that has no checkpoints, the caller expects no rollback.
        if held.has("checkpoint"):
            context = CheckContext(held, conversation.seconds)
            self._left_changed += await context.without_library_objects(data_left_changed(attempt, rollback))

    async def _check(
        self,
        attempt: Attempt,
        held: ExecutorAdapter,
        emit: Emit[AgentEvent],
        rollback: Rollback,
        seed: int | None = None,
    ) -> None:
        """Put an approved program through its checks. A `seed` is first given to the kernel's random generators."""
        context = CheckContext(
            held,
            self.conversation.seconds,
            emit,
            returns=self.returns,
            searchable_tools=self.searchable_tools,
            question=self.question,
            data_files=self._survey.data_files if self._survey else (),
        )
        if seed is not None:
            await held.reseed(seed)
        await self.conversation.kernel.before_checks(context)
        await run_checks(attempt, self.checks, context, rollback.point, lists_changes=True)
        await self._provenance.place(attempt, held)
        self._note_passwords(attempt)
        self._note_repeat(attempt)

    async def _keep_if_good(
        self,
        attempt: Attempt,
        held: ExecutorAdapter,
        emit: Emit[AgentEvent],
        rollback: Rollback,
        vote_warnings: Sequence[str] = (),
    ) -> None:
        """Keep a checked attempt in the kernel, unless it failed, may yet be bettered, or is rejected in review."""
        await self._question_doubtful_value(attempt, emit)
        # The model was told of inherited warnings before it wrote, so they earn it no second chance.
        inherited = self._provenance.as_inherited(self._provenance.placement(attempt).inherited)
        attempt.warnings += [*vote_warnings, *inherited]
        if await self._should_stay(attempt, held, rollback) and await self._passes_review(
            attempt, held, emit
        ):
            rollback.is_wanted = False
            self._keep(attempt)

    async def _question_doubtful_value(self, attempt: Attempt, emit: Emit[AgentEvent]) -> None:
        """If a check warned about a value for `returns=`, give the model one chance to do better.

        A value ends the loop at once, so the model would otherwise never read the warnings.
        """
        if self.returns is None or not has_value(attempt) or not attempt.warnings or attempt.failure:
            return
        earlier = [each for each in self.attempts if each.number < attempt.number]
        if not any(verdict.check == DOUBTS for each in earlier for verdict in each.verdicts):
            feedback = "\n".join([f"`{self.returns.name}` is {as_text(attempt.value)}", *attempt.warnings])
            await _fail(attempt, DOUBTS, feedback, emit)

    async def _should_stay(self, attempt: Attempt, held: ExecutorAdapter, rollback: Rollback) -> bool:
        """Whether to keep the attempt in the kernel, if `review` agrees."""
        return attempt.passed

    async def _passes_review(self, attempt: Attempt, held: ExecutorAdapter, emit: Emit[AgentEvent]) -> bool:
        review = self.conversation.review
        if review is None:
            return True
        await self.emit(ReviewStarted(attempt=attempt.number, candidate=attempt.candidate, usage=self.usage))
        if await held.call_while_held(review, attempt):
            return True
        await _fail(attempt, "review", "The result was rejected in review.", emit)
        return False

    def _keep(self, attempt: Attempt) -> None:
        """Record that the attempt stays in the kernel. This is not async, so that a stop cannot interrupt it."""
        self.conversation.kernel.entries = self._provenance.placement(attempt).after
        if self.returns is not None:
            self.conversation.value_name = self.returns.name

    def _finished_event(self, attempt: Attempt) -> AttemptFinished:
        return AttemptFinished(
            attempt=attempt.number,
            candidate=attempt.candidate,
            passed=attempt.passed,
            rolled_back=attempt.rolled_back,
            rollback_error=attempt.rollback_error,
            changes=attempt.changes,
            warnings=tuple(attempt.warnings),
            usage=self.usage,
        )

    def _mark_checked(self, attempt: Attempt) -> None:
        self._unchecked = [each for each in self._unchecked if each is not attempt]

    # After an attempt: whether to go on, and what to tell the model and the caller.

    def _end_if_rejected(self) -> None:
        verdicts = (verdict for attempt in self.attempts for verdict in attempt.verdicts)
        if any(verdict.check == "review" and not verdict.passed for verdict in verdicts):
            raise Rejected

    def _is_over_budget(self) -> bool:
        budget = self.conversation.token_budget
        return budget is not None and self._budget_used >= budget

    def _keeps_repeating(self) -> bool:
        """Whether the model repeated code that had failed, and then did it again when asked for something new."""
        latest = [each for each in self.attempts if each.number >= self.attempts[-1].number - 1]
        return all(self._has_failed_code(each) and not each.passed for each in latest)

    def _outcome(self, attempt: Attempt) -> list[Message]:
        """The attempt as messages for the model: what it wrote, and what came of that."""
        brief = Brief(self.question, show_images=self.conversation.show_images)
        return self._masked(self.conversation.prompts.outcome(brief, self._without_secrets(attempt)))

    def _outcome_for_history(self, attempt: Attempt) -> list[Message]:
        """Like `_outcome`, with a note of where the output came from, since that may be undone later."""
        origin = self._provenance.origin(attempt)
        return [
            with_origin(each, origin) if each["role"] == "user" else each for each in self._outcome(attempt)
        ]

    def _note_passwords(self, attempt: Attempt) -> None:
        """Mask from now on any password in the attempt's output, such as one that it read from a file.

        No survey finds it once the attempt is rolled back. What the model was asked or wrote is no secret from it.
        """
        shown = [attempt.result.text if attempt.result else "", *(each.feedback for each in attempt.verdicts)]
        known = f"{self.question}\n{attempt.reply}"
        self._secrets.update(
            with_url_forms(each for each in passwords_in("\n".join(shown)) if each not in known)
        )

    def _masked(self, messages: Sequence[Message]) -> list[Message]:
        return [{**message, "content": mask(message["content"], self._secrets)} for message in messages]

    def _without_secrets(self, attempt: Attempt) -> Attempt:
        """A copy of the attempt for `Prompts`, which shortens texts. A secret cut in two could not be masked."""
        if not self._secrets:
            return attempt
        result = attempt.result and replace(attempt.result, text=mask(attempt.result.text, self._secrets))
        verdicts = [replace(each, feedback=mask(each.feedback, self._secrets)) for each in attempt.verdicts]
        return replace(attempt, result=result, verdicts=verdicts)

    def _loop_warnings(self) -> list[str]:
        """The loop's `notes`, and a warning for whatever a rollback failed to undo or moved aside."""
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

    @contextlib.contextmanager
    def _tracing(self, number: int) -> Iterator[None]:
        """Trace the block as one span, which covers all the candidates of the attempt with this number."""
        with trace_attempt(number) as span:
            yield
            made = [each for each in self.attempts if each.number == number]
            if made and not any(each.passed for each in made):
                span.fail(made[0].verdicts[-1].check)


async def _fail(attempt: Attempt, check: str, feedback: str, emit: Emit[AgentEvent]) -> None:
    attempt.verdicts.append(Verdict(False, feedback, check=check))
    await emit(CheckFinished(verdict=attempt.verdicts[-1]))
