"""Plan, run, repair, refine."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from langcode._concurrency import AsyncStream, Emit, Stream, callers, discard
from langcode._durations import Duration, to_seconds
from langcode.coa._graph import Bounds
from langcode.coa._parser import Parser, parse_plan
from langcode.coa._plan import Plan, Planner
from langcode.coa._prompts import (
    PLAN_PROMPT,
    REFINE_PROMPT,
    check_template,
    list_problems,
    list_results,
    repair_prompt,
)
from langcode.coa._records import Call, CoAEvent, CoAReply, Repair
from langcode.coa._toolbox import Toolbox
from langcode.coa._verbose import StepPrinter
from langcode.errors import UsageError, UsageTypeError
from langcode.models import Message, ModelLike, ModelRequest, Usage, as_model
from langcode.tools import Tool, as_tool


class CoAAgent:
    """Has a model plan all of its tool calls at once, runs them in parallel, and answers from the results.

    `timeout` is for each call. `run` answers one question alone; `chat` reads and extends `history`.
    """

    def __init__(
        self,
        model: ModelLike | None = None,
        tools: Iterable[Callable[..., Any] | Tool] = (),
        *,
        refine: bool = True,
        max_repairs: int = 2,
        max_concurrency: int = 16,
        timeout: Duration | None = 60_000,
        max_calls: int = 1000,
        max_depth: int = 100,
        plan_prompt: str = PLAN_PROMPT,
        refine_prompt: str = REFINE_PROMPT,
        parser: Parser = parse_plan,
        history: Iterable[Message] = (),
        verbose: bool = False,
    ) -> None:
        self._tools = _by_name(tools)
        self._refine = refine
        self._max_repairs = _count("max_repairs", max_repairs, 0)
        self._max_concurrency = _count("max_concurrency", max_concurrency, 1)
        self._timeout = to_seconds(timeout) or math.inf
        self._bounds = Bounds(_count("max_calls", max_calls, 1), _count("max_depth", max_depth, 1))
        self._plan_prompt = check_template(
            "plan_prompt", plan_prompt, {"functions", "question"}, {"question"}
        )
        self._refine_prompt = check_template(
            "refine_prompt", refine_prompt, {"question", "prev_reasoning"}, {"prev_reasoning"}
        )
        if not callable(parser):
            raise UsageTypeError(f"parser must be a function from a plan to its steps, not {parser!r}.")
        self._parser = parser
        self._verbose = verbose
        self._model = as_model(model)
        self.history: list[Message] = _messages(history)
        """Each question and answer of the chat, as plain dicts."""

    def run(self, question: str) -> CoAReply:
        """Answer a question by itself, without the history."""
        return callers.run(self.arun, question)

    async def arun(self, question: str) -> CoAReply:
        return await self._answer(question, False, discard)

    def chat(self, message: str) -> CoAReply:
        """Answer in the light of the history, and add the exchange to it."""
        return callers.run(self.achat, message)

    async def achat(self, message: str) -> CoAReply:
        return await self._answer(message, True, discard)

    def stream(self, question: str, *, chat: bool = False) -> Stream[CoAEvent, CoAReply]:
        """The events of a `run`, or of a `chat`. At their end, the stream's `result` is the reply."""
        return Stream(partial(self._answer, question, chat))

    def astream(self, question: str, *, chat: bool = False) -> AsyncStream[CoAEvent, CoAReply]:
        return AsyncStream(partial(self._answer, question, chat))

    def reset(self) -> None:
        """Forget the chat."""
        self.history = []

    async def _answer(self, question: str, chat: bool, emit: Emit[CoAEvent]) -> CoAReply:
        if not isinstance(question, str):
            raise UsageTypeError(f"The question must be a string, not {type(question).__name__}.")
        if not question.strip():
            raise UsageError("The question is empty.")
        printer = StepPrinter()

        async def report(event: CoAEvent) -> None:
            if self._verbose:
                printer.show(event)
            await emit(event)

        history = list(self.history) if chat else []
        try:
            plan, reply = await self._plan(question, history, report)
            await self._conclude(question, history, plan, reply, report)
        finally:
            printer.end_line()
        if chat:
            self.history += [_user(question), _assistant(reply.answer)]
        return reply

    async def _plan(
        self, question: str, history: list[Message], emit: Emit[CoAEvent]
    ) -> tuple[Plan, CoAReply]:
        """Ask for plans until one works or the repairs run out. The reply has no answer yet."""
        toolbox = Toolbox(self._tools, self._max_concurrency, self._timeout)
        planner = Planner(self._model, self._parser, toolbox, self._bounds, emit)
        functions = "\n\n".join(tool.stub for tool in self._tools.values())
        messages = [*history, _user(self._plan_prompt.format(functions=functions, question=question))]
        repairs: list[Repair] = []
        earlier: dict[str, Call] = {}
        usage = Usage(0, 0)
        while True:
            plan = await planner.plan(messages, earlier)
            text, calls = plan.reply.text, plan.calls
            usage += plan.reply.usage
            problems = plan.problems() or (plan.holes() if calls or repairs else [])
            if plan.reply.finish == "refusal":
                problems = [f"The model refused. {text}".strip()]
                break
            if not problems and not calls and toolbox.a_tool_failed:
                # Whatever the model says now, it says without the result that it had asked for.
                problems = repairs[-1].problems
                break
            if not problems or len(repairs) == self._max_repairs:
                break
            repairs.append(Repair(text, calls, problems))
            await emit(CoAEvent("repair", list_problems(problems)))
            earlier = {name: call for name, call in plan.graph.known.items() if call.status == "ok"}
            messages += [_assistant(text or "(empty)"), _user(repair_prompt(problems, earlier.values()))]
        return plan, CoAReply("", text, plan.filled(), plan.carried_over + calls, problems, repairs, usage)

    async def _conclude(
        self, question: str, history: list[Message], plan: Plan, reply: CoAReply, emit: Emit[CoAEvent]
    ) -> None:
        """Give the reply its answer."""
        streamed = False

        async def on_text(text: str) -> None:
            nonlocal streamed
            streamed = True
            await emit(CoAEvent("answer_text", text))

        if reply.problems:
            reply.answer = f"I could not answer, because no plan worked:\n{list_problems(reply.problems)}"
        else:
            reply.answer = plan.as_prose().strip()
        if plan.calls:
            await emit(CoAEvent("filled_plan", reply.filled_plan))
        if plan.calls and reply.success and self._refine:
            notes = list_results(plan.carried_over) + reply.filled_plan
            prompt = self._refine_prompt.format(question=question, prev_reasoning=notes)
            refined = await self._model.generate(ModelRequest([*history, _user(prompt)]), on_text)
            reply.usage += refined.usage
            reply.answer = refined.text.strip() or reply.answer
            if refined.finish != "stop":
                reply.problems = [_UNFINISHED[refined.finish]]
        if not streamed:
            await on_text(reply.answer)


_UNFINISHED = {
    "length": "The answer was cut off at the model's token limit.",
    "refusal": "The model refused to write the answer.",
}


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


def _assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _by_name(functions: Iterable[Callable[..., Any] | Tool]) -> dict[str, Tool]:
    if isinstance(functions, str | dict) or not isinstance(functions, Iterable):
        raise UsageTypeError(f"tools must be a list of functions, not a {type(functions).__name__}.")
    tools: dict[str, Tool] = {}
    for tool in map(as_tool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise UsageError(f'Two tools are called {tool.name}. Rename one: as_tool(function, name="...").')
    return tools


def _messages(history: Iterable[Message]) -> list[Message]:
    messages = list(history)
    for message in messages:
        if not (isinstance(message, dict) and {"role", "content"} <= message.keys()):
            raise UsageTypeError(
                f'history must be a list of {{"role", "content"}} dicts, and has {message!r}.'
            )
    return messages


def _count(name: str, value: int, least: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return value
