"""One plan's life: written by the model, run as it is written, and filled in."""

from __future__ import annotations

import io
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio

from langcode._support.log import log
from langcode._support.loops import call_user
from langcode._support.streams import Emit
from langcode._support.text import clip
from langcode.coa._arguments import show_arguments
from langcode.coa._graph import Bounds, Graph
from langcode.coa._parser import Parser, Scanner, Step, parse_plan
from langcode.coa._placeholders import MENTION_CHARS, RESULT_CHARS, as_literal, as_text, fill, mentions
from langcode.coa._records import Call, CoAEvent, Repair
from langcode.coa._runner import CallRunner
from langcode.errors import PlanError, UsageError
from langcode.models import Message, Model, ModelReply, ModelRequest, OnText

Write = Callable[[OnText], Awaitable[ModelReply]]

MAX_PLAN_CHARS = 1_000_000
_WAS_THINKING = (
    "This was thinking with no opening tag, and its calls were made. Set thinks_first on the model."
)


@dataclass(frozen=True)
class Plan:
    """A plan whose calls have all ended."""

    reply: ModelReply
    graph: Graph
    unreadable: str | None
    thinking: Repair | None
    """Thinking that was taken for a plan until its closing tag came, if any of its calls were made."""

    @property
    def calls(self) -> list[Call]:
        return [call for _, call in self.graph.steps]

    @property
    def carried_over(self) -> list[Call]:
        """Results of earlier plans that this one neither redefines nor asks for again."""
        repeated = {(call.tool, id(call.result)) for call in self.calls if call.reused}
        used = {name for call in self.calls for name in call.needs}
        return [
            replace(call, reused=True)
            for name, call in self.graph.known.items()
            if name not in self.graph.defined
            and (name in used or (call.tool, id(call.result)) not in repeated)
        ]

    def problems(self) -> list[str]:
        """What is wrong with the plan or its calls, in words for the model."""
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
        """Problems with the prose: placeholders that it uses and that nothing defines."""
        prose = self._join(lambda text: text, lambda step, call: " ")
        names = dict.fromkeys(name for name in mentions(prose, ()) if name not in self.graph.known)
        return [f"The text uses {name}, but no call defines it." for name in names]

    def filled(self) -> str:
        """The plan with values for placeholders: `[FUNC multiply(5, 3) = 15]`."""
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
        """The plan with each call replaced by its result."""
        values = self.graph.values
        return self._join(lambda text: fill(text, values, as_text), lambda _, call: as_text(call.result))

    def _join(self, show_prose: Callable[[str], str], show_call: Callable[[Step, Call], str]) -> str:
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
    bounds: Bounds
    emit: Emit[CoAEvent]

    async def plan(self, messages: Sequence[Message], earlier: Mapping[str, Call]) -> Plan:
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
        """Return the plan that was streamed, and the model's reply."""
        self.runner.next_plan()
        try:
            async with anyio.create_task_group() as tasks:
                graph = Graph(self.runner, self.bounds, earlier, tasks, self.emit)
                reader = _PlanReader(graph, self.parser, self.emit)
                reply = await reader.read(write)
                unreadable = await reader.finish(reply)
                graph.close()
        except ExceptionGroup as group:
            failure = group.exceptions[0]
        else:
            return Plan(replace(reply, text=reader.text), graph, unreadable, None), reply
        raise failure  # As itself, and outside the handler, which would chain the group to it.


class _PlanReader:
    """Hands a model's text to the graph, step by step."""

    def __init__(self, graph: Graph, parser: Parser, emit: Emit[CoAEvent]) -> None:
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
        reply = ModelReply()
        with self._writing:
            reply = await write(self._take)
            if reply.thinking and not reply.text.startswith(self.text):
                self._graph.refuse("it was the model's thinking.")
            elif rest := reply.text[self._text.tell() :]:  # A model need not stream.
                await self._take(rest)
        return reply

    async def finish(self, reply: ModelReply) -> str | None:
        """Add the last steps. Returns the complaint of a parser that could not read the plan."""
        if self._scanner is not None:
            self._add(self._scanner.close())
        elif reply.is_whole and not self._graph.refusal:  # A user's parser might take half a call for one.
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
