"""The loop of `chat`: run the cells that the model asks for, until it answers in prose or with a value."""

from __future__ import annotations

from langcode.agent._checks.numbers import unsupported
from langcode.agent._checks.value import as_text
from langcode.agent._events import AttemptStarted
from langcode.agent._flow import Flow, finished, is_same
from langcode.agent._history import recent
from langcode.agent._prompts.blocks import without_code
from langcode.agent._prompts.prompts import Brief
from langcode.agent._prompts.replies import BadReply, NoCode, Uncomputed, quotes_example, solution_or_problem
from langcode.agent._records import Attempt, ChatReply, Solution, StopReason, has_value
from langcode.agent._source import names
from langcode.jupyter._adapter import ExecutorAdapter
from langcode.models import Message, ModelReply


class ChatFlow(Flow):
    """The work on one chat message."""

    _prose = ""
    _valued: Attempt | None = None
    """The last cell that gave a value of the right type."""
    _unsupported: list[str] | None = None

    def conclude(self) -> None:
        self._unsupported = self._find_unsupported()
        if self.attempts or self._answer:
            said: list[Message] = [{"role": "assistant", "content": self._answer}] if self._answer else []
            cells = [message for attempt in self._cells for message in self._outcome(attempt)]
            self.conversation.history.extend(
                [{"role": "user", "content": self.question}, *cells, *self._masked(said)]
            )

    def reply(self) -> ChatReply:
        """What the caller gets, once the flow has ended."""
        value = self._valued.value if self._valued and self.reason == "passed" else None
        warnings = [
            *(text for each in self._cells_behind_answer() for text in each.warnings),
            *self._rollback_warnings(),
        ]
        return ChatReply(
            self._answer,
            self.reason,
            self._cells,
            self.usage,
            value,
            self._unsupported or [],
            list(dict.fromkeys(warnings)),
        )

    @property
    def _answer(self) -> str:
        return as_text(self._valued.value) if self._valued and self.reason == "passed" else self._prose

    @property
    def _cells(self) -> list[Attempt]:
        """The attempts, without an answer that was sent back to be computed."""
        return [each for each in self.attempts if not each.failure or each.failure.check != Uncomputed.check]

    async def _loop(self, executor: ExecutorAdapter) -> StopReason:
        talk = self.conversation
        brief = await self._brief(executor, "", "chat")
        while not self._is_over_budget():
            limit = self._limit_reached()
            if limit and self.returns is not None:
                return "passed" if self._valued else limit
            with self._tracing(len(self.attempts) + 1):
                if await self._step(executor, brief, is_last=limit is not None):
                    return limit or "passed"
            self._end_if_rejected()
            last = self.attempts[-1]
            if not last.passed and (talk.docs or last.state_lost):
                brief = await self._brief(executor, "", "chat")
        return "passed" if self._valued else "budget"

    async def _step(self, executor: ExecutorAdapter, brief: Brief, *, is_last: bool) -> bool:
        """Ask the model once, and run its cell. Return whether the message has its answer."""
        talk, number = self.conversation, len(self.attempts) + 1
        await self.emit(AttemptStarted(attempt=number))
        steps = [message for attempt in self.attempts for message in self._outcome(attempt)]
        if is_last:
            steps += talk.prompts.conclude(brief)
        elif self.attempts:
            steps += talk.prompts.follow_up(brief, self._for_prompt(self.attempts[-1]))
        reply = await self._ask([*talk.prompts.opening(brief), *recent(steps, "assistant")], self.emit)
        found = solution_or_problem(reply, labelled_only=self.returns is None, until_output=True)
        if is_last or self._is_prose(reply, found):
            objection = None if is_last else self._objection(brief, reply.text)
            if objection is None:
                self._take_prose(brief, reply)
                return True
            found = objection
        attempt = self._record(number, 1, reply, found)
        await self._admit(attempt, self.emit)
        if attempt.solution is not None:
            checks = talk.checks + ([self.returns.check(is_required=False)] if self.returns else [])
            async with executor.hold(talk.seconds) as held:
                await self._try(attempt, checks, held, self.emit)
        await self.emit(finished(attempt))
        return attempt is self._valued and attempt.failure is None

    def _keep(self, attempt: Attempt) -> None:
        super()._keep(attempt)
        if has_value(attempt):
            self._valued = attempt

    def _limit_reached(self) -> StopReason | None:
        if self._left_changed:
            return "not_undone"
        talk, cells = self.conversation, self._cells
        last = cells[-talk.max_attempts :]
        is_failing = len(last) == talk.max_attempts and not any(attempt.passed for attempt in last)
        if is_failing or len(cells) == talk.max_cells:
            return "max_attempts"
        return "repeated" if self.attempts and self._keeps_repeating() else None

    def _is_prose(self, reply: ModelReply, found: Solution | BadReply) -> bool:
        """An answer may quote an example, or the cell that has just worked. Neither is a request to run it."""
        if not isinstance(found, Solution):
            return isinstance(found, NoCode)
        last = self.attempts[-1] if self.attempts else None
        if last is not None and not last.passed:
            return False
        if last is not None and is_same(found, last.solution):
            return True
        return self.returns is None and quotes_example(
            reply.text, last.result.text if last and last.result else ""
        )

    def _objection(self, brief: Brief, prose: str) -> BadReply | None:
        """Why this prose cannot end the turn."""
        if self.returns is not None:
            return None if self._valued else BadReply(f"That set no `{self.returns.name}`. Reply with code.")
        if not without_code(prose):
            return BadReply("That code has just run. Answer in prose, or give other code.")
        if len(self._cells) < len(self.attempts) or self._is_over_budget():
            return None
        if self._is_about_unread_file(brief):
            return Uncomputed("You have run no code, and have seen only the start of the file.")
        if numbers := unsupported(prose, self._sources()):
            return Uncomputed(f"No output shows {', '.join(numbers[:10])}.")
        return None

    def _take_prose(self, brief: Brief, reply: ModelReply) -> None:
        if self.returns is None:
            self._prose = reply.text.strip()
            self.notes += filter(None, [reply.problem])
            if self._is_about_unread_file(brief):
                self.notes.append("The question names a file, but no code ran to answer it.")

    def _is_about_unread_file(self, brief: Brief) -> bool:
        return bool(brief.tables) and not any(each.passed for each in self.attempts)

    def _sources(self) -> list[str]:
        """The texts whose numbers an answer may repeat: questions and outputs, of earlier turns too."""
        outputs = [
            each.result.text if each.passed else each.result.stdout for each in self.attempts if each.result
        ]
        earlier = [message["content"] for message in self.conversation.history if message["role"] == "user"]
        return [self.question, *outputs, *earlier]

    def _find_unsupported(self) -> list[str]:
        if self.returns is None or self._valued is None or self._valued.solution is None:
            return unsupported(self._prose, self._sources())
        typed = self.returns.typed_in(self._valued.solution.source)
        # The cell may have printed what it typed in, and that supports nothing.
        own = self._valued.result.text if self._valued.result else None
        return unsupported(" ".join(map(str, typed)), [text for text in self._sources() if text is not own])

    def _cells_behind_answer(self) -> list[Attempt]:
        """The kept cells, without those whose variables a value's own cell made again, as after a repair."""
        kept = [each for each in self.attempts if each.passed]
        if self._valued is None or self._valued.solution is None:
            return kept
        behind, needed = [self._valued], names(self._valued.solution.source)[1]
        for attempt in reversed([each for each in kept if each.number < self._valued.number]):
            assert attempt.solution is not None
            bound, read = names(attempt.solution.source)
            if needed & {change.name for change in (attempt.changes.variables if attempt.changes else ())}:
                behind.insert(0, attempt)
                needed = (needed - bound) | read
        return behind
