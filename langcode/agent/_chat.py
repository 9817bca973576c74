"""The loop of `chat`: run the cells that the model asks for, until it answers in prose."""

from __future__ import annotations

from langcode.agent._events import (
    AttemptStarted,
)
from langcode.agent._flow import Flow, finished, is_same, solution_or_problem
from langcode.agent._history import recent
from langcode.agent._records import Solution, StopReason
from langcode.agent.prompting._prompts import REPEAT_NOTICE
from langcode.agent.prompting._replies import BadReply, NoCode, without_thoughts
from langcode.jupyter.adapter import ExecutorAdapter
from langcode.models import Message


class ChatFlow(Flow):
    answer = ""

    def conclude(self) -> None:
        if self.attempts or self.answer:
            said: list[Message] = [{"role": "assistant", "content": self.answer}] if self.answer else []
            self.conversation.history.extend(
                [{"role": "user", "content": self.question}, *self._cells(), *said]
            )

    def _cells(self) -> list[Message]:
        prompts, brief = self.conversation.prompts, self._plain_brief()
        return [message for attempt in self.attempts for message in prompts.outcome(brief, attempt)]

    async def _loop(self, executor: ExecutorAdapter) -> StopReason:
        talk = self.conversation
        brief = await self._brief(executor, "", "chat")
        while not self._is_over_budget():
            number, limit = len(self.attempts) + 1, self._limit_reached()
            await self.emit(AttemptStarted(attempt=number))
            steps = self._cells()
            if self.attempts and self.attempts[-1].repeated and not self.attempts[-1].passed:
                steps.append({"role": "user", "content": REPEAT_NOTICE})
            ending = talk.prompts.conclude(brief) if limit else []
            reply = await self._ask(
                [*talk.prompts.opening(brief), *recent(steps, "assistant"), *ending], self.emit
            )
            found = solution_or_problem(reply, labelled_only=True)
            if limit or isinstance(found, NoCode) or self._restates(found):
                self.answer = without_thoughts(reply.text)
                return limit or "passed"
            attempt = self._record(number, 1, reply, found)
            await self._admit(attempt, self.emit)
            if attempt.solution is not None:
                async with executor.hold(self.conversation.seconds) as held:
                    await self._try(attempt, talk.checks, held, self.emit, lambda attempt: attempt.passed)
            await self.emit(finished(attempt))
            if attempt.failure and (talk.docs or attempt.state_lost):
                brief = await self._brief(executor, "", "chat")
        return "budget"

    def _limit_reached(self) -> StopReason | None:
        talk = self.conversation
        last = self.attempts[-talk.max_attempts :]
        is_failing = len(last) == talk.max_attempts and not any(attempt.passed for attempt in last)
        if is_failing or len(self.attempts) == talk.max_cells:
            return "max_attempts"
        return "repeated" if self.attempts and self._keeps_repeating() else None

    def _restates(self, found: Solution | BadReply) -> bool:
        """An answer may quote the cell that has just worked, and that is no request to run it again."""
        last = self.attempts[-1] if self.attempts else None
        return (
            isinstance(found, Solution) and last is not None and last.passed and is_same(found, last.solution)
        )
