"""The loop of `chat`: run the cells that the model asks for, until it answers in prose or with a value."""

from __future__ import annotations

import functools
import itertools

from langcode._support.streams import Emit, discard
from langcode.agent._candidates import CandidateLoop
from langcode.agent._checks.checklist import AnswerCheck, value_check
from langcode.agent._checks.doubts import ChatAnswer, Doubt, find_unsupported
from langcode.agent._checks.returns import Returns, as_text
from langcode.agent._conversation import Conversation, origin_of, recent
from langcode.agent._events import AgentEvent, AttemptStarted
from langcode.agent._prompts.blocks import without_code
from langcode.agent._prompts.prompts import Brief
from langcode.agent._prompts.replies import BadReply, NoCode, Uncomputed, solution_or_problem, unclear_request
from langcode.agent._records import Attempt, Solution, StopReason, has_value
from langcode.agent._repeats import is_same_code
from langcode.agent._results import ChatReply
from langcode.agent._source import bound_and_needed_names, needed_names
from langcode.agent._turns import together
from langcode.jupyter._adapter import ExecutorAdapter
from langcode.models import Message, ModelReply


class ChatLoop(CandidateLoop):
    """Answers one chat message. Each cell is an attempt, and every cell that passes stays in the kernel."""

    def __init__(
        self, conversation: Conversation, message: str, returns: Returns | None, emit: Emit[AgentEvent]
    ) -> None:
        super().__init__(conversation, message, returns, emit)
        if returns is not None:
            self.checks.append(value_check(returns, is_required=False))
        self._prose = ""
        self._value_cell: Attempt | None = None
        """The last cell that gave a value of the type in `returns=`."""
        self._unsupported: list[str] = []

    def conclude(self) -> None:
        self._report(self._doubts_about_value())
        if not any(each.passed for each in self.attempts):
            self.notes += self._provenance.as_inherited(self._warnings_of_quoted_outputs())
        if self.attempts or self._answer:
            said: list[Message] = [{"role": "assistant", "content": self._answer}] if self._answer else []
            cells = [message for attempt in self._cells for message in self._outcome_for_history(attempt)]
            self.conversation.history.extend(
                [{"role": "user", "content": self.question}, *cells, *self._masked(said)]
            )

    def reply(self) -> ChatReply:
        """Return what the caller gets, once the loop has ended."""
        value = self._value_cell.value if self._value_cell and self.reason == "passed" else None
        cells = [each for each in self.attempts if each.passed and not each.rolled_back]
        if self._value_cell is not None:
            cells = [each for each in cells if each.number <= self._value_cell.number]
        warnings = [
            *(text for each in self._cells_behind_answer() for text in each.warnings),
            *self._loop_warnings(),
        ]
        return ChatReply(
            self._answer,
            self.reason,
            [each for each in self.attempts if _is_cell(each)],
            self.usage,
            value,
            self._unsupported,
            list(dict.fromkeys(warnings)),
            self.question,
            self._provenance.export(cells, self.returns),
        )

    @property
    def _answer(self) -> str:
        if self._value_cell and self.reason == "passed":
            return as_text(self._value_cell.value)
        return self._prose

    @property
    def _cells(self) -> list[Attempt]:
        return list(filter(_is_cell, self._steps))

    async def _loop(self, executor: ExecutorAdapter) -> StopReason:
        brief = await self._brief(executor, "", "chat")
        while not self._is_over_budget():
            limit = self._limit_reached()
            if limit and self.returns is not None:
                return "passed" if self._value_cell else limit
            with self._tracing(len(self._steps) + 1):
                if await self._step(executor, brief, is_last=limit is not None):
                    return limit or "passed"
            self._end_if_rejected()
            last = self._steps[-1]
            # Other documentation may fit the error, and after a crash the variables are gone.
            if not last.passed and (self.conversation.docs or last.state_lost):
                brief = await self._brief(executor, "", "chat")
        return "passed" if self._value_cell else "budget"

    async def _step(self, executor: ExecutorAdapter, brief: Brief, *, is_last: bool) -> bool:
        """Ask the model once, and run its cell if it gives one. Return whether the message is now answered.

        With `is_last`, the model is told to answer, and no code of its reply runs.
        """
        number = len(self._steps) + 1
        if self.returns is not None and self.conversation.candidates > 1:
            return await self._step_of_candidates(executor, brief, number)
        await self.emit(AttemptStarted(attempt=number))
        reply, found = await self._generate(brief, number, 1, self.emit, is_last=is_last)
        if is_last or self._is_prose(found):
            objection = None if is_last else self._objection(brief, reply.text)
            if objection is None:
                self._accept_prose(brief, reply)
                return True
            found = objection
        elif isinstance(found, Solution) and self.returns is None and self.attempts:
            last = self._steps[-1]
            output = last.result.text if last.passed and last.result else ""
            found = unclear_request(reply.text, found, output) or found
        attempt = self._add_attempt(number, 1, reply, found)
        await self._carry_out(attempt, brief, executor)
        return attempt is self._value_cell and attempt.failure is None

    async def _step_of_candidates(self, executor: ExecutorAdapter, brief: Brief, number: int) -> bool:
        """Like `_step`, with several replies that vote on the value."""
        replies: dict[int, tuple[ModelReply, Solution | BadReply]] = {}

        async def generate(candidate: int) -> None:
            replies[candidate] = await self._generate(brief, number, candidate, discard)

        await together(functools.partial(generate, n + 1) for n in range(self.conversation.candidates))
        prose = [candidate for candidate, each in replies.items() if self._is_prose(each[1])]
        if self._value_cell and 2 * len(prose) >= len(replies):
            return True  # Asked for a second opinion, at least half stand by the value.
        candidates = []
        for candidate, (reply, found) in sorted(replies.items()):
            found = self._no_value() if candidate in prose else found
            candidates.append(self._add_attempt(number, candidate, reply, found))
        await self._carry_out_candidates(candidates, brief, executor)
        return any(each is self._value_cell and each.failure is None for each in candidates)

    async def _generate(
        self, brief: Brief, number: int, candidate: int, emit: Emit[AgentEvent], *, is_last: bool = False
    ) -> tuple[ModelReply, Solution | BadReply]:
        """Ask the model for its next reply, after showing it the cells so far, and find the code in that reply."""
        prompts, shown, ending = self.conversation.prompts, self._steps, []
        is_repeat = bool(shown) and shown[-1].repeated and not shown[-1].passed
        if is_last:
            ending = prompts.conclude(brief)
        elif is_repeat and shown[-1].solution is not None:
            # The failures in a row are told as in `run`, where a model that repeats itself starts afresh.
            failed = list(itertools.takewhile(lambda each: not each.passed, reversed(shown)))[::-1]
            shown = shown[: -len(failed)]
            ending = prompts.retry(brief, list(map(self._without_secrets, failed)))
        elif shown:
            ending = prompts.follow_up(brief, self._without_secrets(shown[-1]))
        steps = recent([message for attempt in shown for message in self._outcome(attempt)], "assistant")
        variation = self._variation(number, candidate, is_new_try=is_repeat and not is_last)
        messages = [*prompts.opening(brief), *steps, *ending]
        reply = await self._ask(messages, emit, variation=variation, may_be_bare=self.returns is not None)
        return reply, solution_or_problem(reply, labelled_only=self.returns is None, until_output=True)

    def _keep(self, attempt: Attempt) -> None:
        super()._keep(attempt)
        if has_value(attempt):
            self._value_cell = attempt

    def _limit_reached(self) -> StopReason | None:
        """Why no more cells may run, or None if they may."""
        if self._left_changed:
            return "not_undone"
        max_attempts, cells = self.conversation.max_attempts, self._cells
        last = cells[-max_attempts:]
        keeps_failing = len(last) == max_attempts and not any(attempt.passed for attempt in last)
        if keeps_failing or len(cells) == self.conversation.max_cells:
            return "max_attempts"
        return "repeated" if self.attempts and self._keeps_repeating() else None

    def _is_prose(self, found: Solution | BadReply) -> bool:
        """Whether the reply is an answer. An answer may quote the cell that has just run."""
        if not isinstance(found, Solution):
            return isinstance(found, NoCode)
        last = self._steps[-1] if self.attempts else None
        return last is not None and last.passed and is_same_code(found, last.solution)

    def _objection(self, brief: Brief, prose: str) -> BadReply | None:
        """Why the model has to reply again after this prose, or None if the prose ends the turn."""
        if self.returns is not None:
            return None if self._value_cell else self._no_value()
        if not without_code(prose):
            return BadReply("That code has just run. Answer in prose, or give other code.")
        has_had_its_chance = len(self._cells) < len(self._steps)
        if has_had_its_chance or self._is_over_budget():
            return None
        doubts = self._doubts_about_prose(brief, prose)
        return Uncomputed(doubts[0].feedback) if doubts else None

    def _no_value(self) -> BadReply:
        assert self.returns is not None
        return BadReply(f"That set no `{self.returns.name}`. Reply with code.")

    def _accept_prose(self, brief: Brief, reply: ModelReply) -> None:
        if self.returns is None:
            self._prose = reply.text.strip()
            if reply.problem:
                self.notes.append(reply.problem)
            self._report(self._doubts_about_prose(brief, self._prose))

    def _doubts_about_prose(self, brief: Brief, prose: str) -> list[Doubt]:
        has_run_code = any(each.passed for each in self.attempts)
        return self._check_answer(ChatAnswer(prose, self._sources(), bool(brief.tables), has_run_code))

    def _doubts_about_value(self) -> list[Doubt]:
        """Judge the constants that the model typed into the value, as if it had stated them in prose."""
        cell = self._value_cell
        if self.returns is None or cell is None or cell.solution is None:
            return []
        typed = " ".join(map(str, self.returns.typed_in(cell.solution.source)))
        # A cell that prints what it typed in does not thereby support it.
        own_output = cell.result.text if cell.result else None
        sources = [text for text in self._sources() if text is not own_output]
        return self._check_answer(ChatAnswer(typed, sources, is_about_file=False, has_run_code=True))

    def _check_answer(self, answer: ChatAnswer) -> list[Doubt]:
        doubts = (check.find_doubt(answer) for check in self.checks if isinstance(check, AnswerCheck))
        return [doubt for doubt in doubts if doubt is not None]

    def _report(self, doubts: list[Doubt]) -> None:
        """Pass the doubts about the final answer on to the caller."""
        for doubt in doubts:
            self._unsupported += doubt.unsupported
            if doubt.warning:
                self.notes.append(doubt.warning)

    def _sources(self) -> list[str]:
        """The texts whose numbers an answer may repeat: the conversation's questions, and its outputs that hold."""
        outputs = [
            each.result.text if each.passed else each.result.stdout for each in self._steps if each.result
        ]
        history = self.conversation.history
        undone = set(self._provenance.undone(history))
        earlier = [
            each["content"] for each in history if each["role"] == "user" and origin_of(each) not in undone
        ]
        return [self.question, *outputs, *earlier]

    def _warnings_of_quoted_outputs(self) -> list[str]:
        """The warnings about lost data in the earlier outputs whose numbers the answer repeats."""
        history = self.conversation.history
        undone = set(self._provenance.undone(history))
        outputs = [(each["content"], origin_of(each)) for each in history if each["role"] == "user"]
        sound = [text for text, origin in outputs if origin is None or not origin.warnings]
        if len(sound) == len(outputs) or not (
            numbers := find_unsupported(self._prose, [self.question, *sound])
        ):
            return []
        return [
            warning
            for text, origin in outputs
            if origin and origin.warnings and origin not in undone
            if not set(numbers) <= set(find_unsupported(self._prose, [text]))
            for warning in origin.warnings
        ]

    def _cells_behind_answer(self) -> list[Attempt]:
        """The cells whose warnings bear on the answer.

        Prose may rest on any cell that passed. A value rests only on its own cell, and on the cells that made the
        variables which it reads. So if a cell lost data in `df`, and a later cell loaded `df` again and computed
        the value, the first cell's warning is dropped.
        """
        kept, last = [each for each in self.attempts if each.passed], self._value_cell
        if last is None or last.solution is None:
            return kept
        behind, needed = [last], needed_names(last.solution.source)
        for attempt in reversed([each for each in kept if each.number < last.number]):
            assert attempt.solution is not None
            bound, read = bound_and_needed_names(attempt.solution.source)
            if needed & {change.name for change in (attempt.changes.variables if attempt.changes else ())}:
                behind.insert(0, attempt)
                needed = (needed - bound) | read
        return behind


def _is_cell(attempt: Attempt) -> bool:
    """False for a prose answer that a check doubted and sent back to the model."""
    return attempt.failure is None or attempt.failure.check != Uncomputed.check
