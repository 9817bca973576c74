"""Gets one plan from the model, starts its calls as they stream in, and fills in their results."""

from __future__ import annotations

import io
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio

from langcode._support.loops import call_user
from langcode._support.streams import Emit
from langcode._support.telemetry import log
from langcode._support.text import clip
from langcode.coa._arguments import show_arguments
from langcode.coa._execution import CallGraph, CallRunner, PlanLimits
from langcode.coa._parser import Parser, Scanner, Step, parse_plan
from langcode.coa._placeholders import MENTION_CHARS, RESULT_CHARS, as_literal, as_text, fill, mentions
from langcode.coa._records import Call, CoAEvent, Repair
from langcode.errors import PlanError, UsageError
from langcode.models import Message, Model, ModelReply, ModelRequest, OnText

Write = Callable[[OnText], Awaitable[ModelReply]]
"""A function that streams a plan's text to its argument, and returns the complete reply."""

MAX_PLAN_CHARS = 1_000_000
_WAS_THINKING = (
    "This was thinking with no opening tag, and its calls were made. Set thinks_first on the model."
)


@dataclass(frozen=True)
class Plan:
    """A plan whose calls have all ended."""

    reply: ModelReply
    graph: CallGraph
    unreadable: str | None
    """The error of the user's own parser, if it could not parse the plan."""
    thinking: Repair | None
    """Calls that were made by mistake from the model's thinking, before the real plan began.

    Some models send no opening tag, so their thinking looks like a plan until its closing tag arrives.
    """

    @property
    def calls(self) -> list[Call]:
        return [call for _, call in self.graph.steps]

    @property
    def carried_over(self) -> list[Call]:
        """The calls of earlier plans that the reply should still list, marked as reused.

        A call is left out if this plan redefines its placeholder, or repeats the call under another
        placeholder and does not use the old one.
        """
        repeated = {(call.tool, id(call.result)) for call in self.calls if call.reused}
        used = {name for call in self.calls for name in call.needs}
        return [
            replace(call, reused=True)
            for name, call in self.graph.known.items()
            if name not in self.graph.defined
            and (name in used or (call.tool, id(call.result)) not in repeated)
        ]

    def problems(self) -> list[str]:
        """Return what is wrong with the plan or its calls, as sentences to send to the model."""
        if whole := self.graph.refusal or self.unreadable:
            return [whole]
        failed = [f"{clip(call.source, 200)}: {call.error}" for call in self.calls if call.status == "failed"]
        if self.reply.finish == "length" and not self.reply.ran_out_thinking:
            return [*failed, "The plan was cut off at the model's token limit. Write a shorter one."]
        if self.reply.problem:
            return [*failed, self.reply.problem]
        if not self.reply.text.strip():
            return ["The plan is empty."]
        return failed

    def undefined_mentions(self) -> list[str]:
        """Return a problem for each placeholder that the prose uses and that no call defines."""
        prose = self._join(lambda text: text, lambda step, call: " ")
        names = dict.fromkeys(name for name in mentions(prose, ()) if name not in self.graph.known)
        return [f"The text uses {name}, but no call defines it." for name in names]

    def filled(self) -> str:
        """Return the plan with values in place of placeholders, such as `[FUNC multiply(5, 3) = 15]`."""
        values = self.graph.values

        def show_call(step: Step, call: Call) -> str:
            if call.status != "ok":
                return call.source
            arguments = show_arguments(step.arguments, {n: values[n] for n in call.needs}, MENTION_CHARS)
            return f"[FUNC {call.tool}({arguments}) = {as_literal(call.result, RESULT_CHARS)}]"

        def show_mention(value: Any) -> str:
            return clip(as_text(value), MENTION_CHARS)

        return self._join(lambda text: fill(text, values, show_mention), show_call)

    def as_prose(self) -> str:
        """Return the plan with each call and placeholder replaced by its result."""
        values = self.graph.values
        return self._join(lambda text: fill(text, values, as_text), lambda _, call: as_text(call.result))

    def _join(self, show_prose: Callable[[str], str], show_call: Callable[[Step, Call], str]) -> str:
        """Rebuild the plan's text, passing each call through `show_call` and the rest through `show_prose`."""
        parts: list[str] = []
        position = 0
        for step, call in sorted(self.graph.steps, key=lambda pair: pair[0].start):
            parts += show_prose(self.reply.text[position : step.start]), show_call(step, call)
            position = step.end
        return "".join([*parts, show_prose(self.reply.text[position:])])


@dataclass(frozen=True)
class Planner:
    """Gets plans for one question from the model, and runs them."""

    model: Model
    parser: Parser
    runner: CallRunner
    limits: PlanLimits
    emit: Emit[CoAEvent]

    async def plan(self, messages: Sequence[Message], earlier: Mapping[str, Call]) -> Plan:
        """Ask the model for a plan, and run its calls. The plan may use the `earlier` calls' results."""
        plan, reply = await self._run(partial(self.model.generate, ModelRequest(list(messages))), earlier)
        if reply.text == plan.reply.text or not reply.thinking:
            return plan

        async def repeat(on_text: OnText) -> ModelReply:
            return reply

        # What was streamed turned out to be thinking, and the real plan came after it.
        made = [call for call in plan.calls if call.status == "ok" or call.exception]
        if made:
            log.warning(
                "%d calls were made from a model's thinking. Set thinks_first on the model.", len(made)
            )
        thinking = Repair(plan.reply.text, made, [_WAS_THINKING]) if made else None
        await self.emit(CoAEvent("repair", "That was the model's thinking. Its plan follows."))
        return replace((await self._run(repeat, earlier))[0], thinking=thinking)

    async def _run(self, write: Write, earlier: Mapping[str, Call]) -> tuple[Plan, ModelReply]:
        """Run the plan that `write` streams. Return it with the final reply, whose text may differ from it."""
        self.runner.next_plan()
        try:
            async with anyio.create_task_group() as tasks:
                graph = CallGraph(self.runner, self.limits, earlier, tasks, self.emit)
                reader = _PlanReader(graph, self.parser, self.emit)
                reply = await reader.read(write)
                unreadable = await reader.finish(reply)
                graph.close()
        except ExceptionGroup as group:
            failure = group.exceptions[0]
        else:
            return Plan(replace(reply, text=reader.text), graph, unreadable, None), reply
        # Raised outside the `except` block, so that the exception group does not become its context.
        raise failure


class _PlanReader:
    """Parses the model's text as it arrives, and adds each call to the graph."""

    def __init__(self, graph: CallGraph, parser: Parser, emit: Emit[CoAEvent]) -> None:
        self._graph = graph
        self._parser = parser
        self._emit = emit
        self._scanner = Scanner() if parser is parse_plan else None
        self._text = io.StringIO(newline="")
        self._writing = anyio.CancelScope()

    @property
    def text(self) -> str:
        return self._text.getvalue()

    async def read(self, write: Write) -> ModelReply:
        """Read the model's reply. If the plan is refused on the way, stop the model and return an empty reply."""
        reply = ModelReply()
        with self._writing:
            reply = await write(self._take)
            if reply.thinking and not reply.text.startswith(self.text):
                self._graph.refuse("it was the model's thinking.")
            elif rest := reply.text[self._text.tell() :]:  # The part that the model did not stream.
                await self._take(rest)
        return reply

    async def finish(self, reply: ModelReply) -> str | None:
        """Add the calls that remain at the end. Return the error of a user's parser that raised `PlanError`."""
        if self._scanner is not None:
            self._add(self._scanner.close())
        # A reply that was cut off is not given to a user's parser, which might accept half a call.
        elif reply.is_whole and not self._graph.refusal:
            try:
                steps = await call_user(lambda: list(self._parser(self.text)))
            except PlanError as error:
                return str(error)
            if not all(isinstance(step, Step) for step in steps):
                raise UsageError(f"A parser must give Step objects, not {clip(repr(steps), 200)}.")
            self._add(steps)
        return None

    async def _take(self, text: str) -> None:
        await self._emit(CoAEvent("plan_text", text))
        self._text.write(text)
        if self._text.tell() > MAX_PLAN_CHARS:
            self._graph.refuse(f"it is longer than {MAX_PLAN_CHARS:,} characters.")
        elif self._scanner is not None:
            self._add(self._scanner.feed(text))
        if self._graph.refusal:
            self._writing.cancel()

    def _add(self, steps: Iterable[Step]) -> None:
        end = self._text.tell()
        for step in steps:
            self._text.seek(step.start)
            self._graph.add(step, self._text.read(step.end - step.start))
        self._text.seek(end)
