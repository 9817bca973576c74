"""`CoAAgent`, which asks for a plan, has it repaired if it fails, and turns the results into an answer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import partial

from langcode._support.arguments import Duration, check_count, to_seconds
from langcode._support.loops import callers
from langcode._support.streams import AsyncStream, Emit, Stream, discard
from langcode._support.telemetry import trace_attempt, trace_run
from langcode._support.text import printable
from langcode.coa._execution import CallRunner, PlanLimits
from langcode.coa._parser import Parser, parse_plan
from langcode.coa._placeholders import as_arguments, as_literal
from langcode.coa._plan import Plan, Planner
from langcode.coa._prompts import (
    PLAN_PROMPT,
    REFINE_PROMPT,
    check_template,
    describe_tools,
    found_prompt,
    list_problems,
    list_results,
    repair_prompt,
)
from langcode.coa._records import Call, CoAEvent, CoAReply, Repair
from langcode.errors import UsageError, UsageTypeError
from langcode.models import Message, ModelLike, ModelRequest, Usage, as_model
from langcode.tools import Catalog, Tool, as_tool

_MAX_SEARCHES = 3

_VALUE_CHARS = 200
_HEADINGS = {"plan_text": "Plan", "repair": "Repair", "filled_plan": "Filled plan", "answer_text": "Answer"}


class CoAAgent:
    """Has a model plan all of its tool calls at once, runs them in parallel, and answers from the results.

    Args:
        model: The model that writes the plans and the answers.
        tools: Functions, `Tool`s, or tools of LangChain, smolagents or pydantic-ai. If there are more than
            30, the model is shown those that suit the question, and can search for the others.
        refine: Whether the model turns the filled plan into an answer. If not, the filled plan is the answer.
        max_repairs: How many times the model is asked to correct a plan that failed.
        max_concurrency: The most calls that run at once, for one question.
        timeout: The time limit for each call, in milliseconds or as a `timedelta`. None means no limit.
        max_calls: The most calls in a plan.
        max_depth: The longest chain of calls in which each call needs the result of the one before.
        plan_prompt: A template with the slots `{functions}` and `{question}`.
        refine_prompt: A template with the slots `{question}` and `{prev_reasoning}`.
        parser: A function from a plan's text to its `Step`s.
        history: An earlier agent's `history`, to go on with its chat.
        verbose: Whether to print the plan, the calls and the answer as they come.

    Raises:
        UsageError: An option has an invalid value, or two tools have the same name.
        ToolError: A function cannot serve as a tool.
    """

    def __init__(
        self,
        model: ModelLike | None = None,
        tools: Iterable[object] = (),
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
        self._tools = _tools_by_name(tools)
        self._catalog = Catalog(self._tools)
        self._search = None
        if self._catalog.is_large:
            self._search = self._catalog.search_tool
            self._tools = _tools_by_name([*self._tools.values(), self._search])
        self._refine = refine
        self._max_repairs = check_count("max_repairs", max_repairs, 0)
        self._max_concurrency = check_count("max_concurrency", max_concurrency, 1)
        self._timeout = to_seconds(timeout) or math.inf
        self._limits = PlanLimits(
            check_count("max_calls", max_calls, 1), check_count("max_depth", max_depth, 1)
        )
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
        self.history: list[Message] = _checked_history(history)
        """Each question and answer of the chat, as plain dicts."""

    def run(self, question: str) -> CoAReply:
        """Answer a question, without reading or changing `history`.

        Returns:
            The answer and how it was reached. If no plan worked, the reply's `success` is false.

        Raises:
            ModelError: The model could not be reached.
        """
        return callers.run(self.arun, question)

    async def arun(self, question: str) -> CoAReply:
        """The async form of `run`."""
        return await self._answer(question, False, discard)

    def chat(self, message: str) -> CoAReply:
        """Answer as `run` does, but show the model `history` first, and add this exchange to it."""
        return callers.run(self.achat, message)

    async def achat(self, message: str) -> CoAReply:
        """The async form of `chat`."""
        return await self._answer(message, True, discard)

    def stream(self, question: str, *, chat: bool = False) -> Stream[CoAEvent, CoAReply]:
        """Return the events of a `run`, or of a `chat`, as a stream whose `result` is the reply."""
        return Stream(partial(self._answer, question, chat))

    def astream(self, question: str, *, chat: bool = False) -> AsyncStream[CoAEvent, CoAReply]:
        """The async form of `stream`, for use in `async with`."""
        return AsyncStream(partial(self._answer, question, chat))

    def reset(self) -> None:
        """Forget the chat."""
        self.history = []

    async def _answer(self, question: str, chat: bool, emit: Emit[CoAEvent]) -> CoAReply:
        if not isinstance(question, str):
            raise UsageTypeError(f"The question must be a string, not {type(question).__name__}.")
        if not question.strip():
            raise UsageError("The question is empty.")
        printer = _VerbosePrinter()

        async def report(event: CoAEvent) -> None:
            if self._verbose:
                printer.show(event)
            await emit(event)

        history = list(self.history) if chat else []
        try:
            with trace_run("CoAAgent") as span:
                plan, reply = await self._plan(question, history, report)
                await self._conclude(question, history, plan, reply, report)
                span.usage(reply.usage.input_tokens, reply.usage.output_tokens)
                if not reply.success:
                    span.fail("failed")
        finally:
            printer.end_line()
        if chat:
            self.history += [_user(question), _assistant(reply.answer)]
        return reply

    async def _plan(
        self, question: str, history: list[Message], emit: Emit[CoAEvent]
    ) -> tuple[Plan, CoAReply]:
        """Ask for plans until one works or `max_repairs` is used up.

        Returns the last plan, and a reply whose `answer` is still empty. `_conclude` fills that in.
        """
        runner = CallRunner(self._tools, self._max_concurrency, self._timeout)
        planner = Planner(self._model, self._parser, runner, self._limits, emit)
        functions = describe_tools(self._catalog, self._tools.values(), question)
        messages = [*history, _user(self._plan_prompt.format(functions=functions, question=question))]
        repairs: list[Repair] = []
        earlier: dict[str, Call] = {}
        usage = Usage(0, 0)
        thinking: list[Repair] = []
        searches_left = _MAX_SEARCHES
        for number in itertools.count(1):
            with trace_attempt(number):
                plan = await planner.plan(messages, earlier)
            text, calls = plan.reply.text, plan.calls
            usage += plan.reply.usage
            thinking += filter(None, [plan.thinking])
            problems = plan.problems() or (plan.undefined_mentions() if calls or repairs else [])
            if plan.reply.finish == "refusal" or plan.reply.ran_out_thinking:  # Asking again would not help.
                problems = [str(plan.reply.problem)]
                break
            search = self._search and self._search.name
            earlier = {n: it for n, it in plan.graph.known.items() if it.status == "ok" and it.tool != search}
            if searches := [call for call in calls if call.tool == search and call.status == "ok"]:
                if searches_left:
                    searches_left -= 1
                    await emit(CoAEvent("repair", "The plan searched for functions, so a new one follows."))
                    messages += [_assistant(text), _user(found_prompt(searches))]
                    continue
                problems = ["No more searches are allowed. Call the functions that were found."]
            if not problems and not calls and runner.a_tool_failed and repairs:
                # A tool failed, and the new plan has no calls. The model is answering without the result that
                # it had asked for, so the earlier problems still stand.
                problems = repairs[-1].problems
                break
            if not problems or len(repairs) == self._max_repairs:
                break
            repairs.append(Repair(text, calls, problems))
            await emit(CoAEvent("repair", list_problems(problems)))
            messages += [_assistant(text or "(empty)"), _user(repair_prompt(problems, earlier.values()))]
        calls = plan.carried_over + calls
        return plan, CoAReply("", text, plan.filled(), calls, problems, thinking + repairs, usage)

    async def _conclude(
        self, question: str, history: list[Message], plan: Plan, reply: CoAReply, emit: Emit[CoAEvent]
    ) -> None:
        """Set `reply.answer`: the model's refined answer, the plan with its results, or why no plan worked."""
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
            reply.problems = list(filter(None, [refined.problem]))
        if not streamed:
            await on_text(reply.answer)


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


def _assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _tools_by_name(functions: Iterable[object]) -> dict[str, Tool]:
    if isinstance(functions, str | dict) or not isinstance(functions, Iterable):
        raise UsageTypeError(f"tools must be a list of functions, not a {type(functions).__name__}.")
    tools: dict[str, Tool] = {}
    for tool in map(as_tool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise UsageError(f'Two tools are called {tool.name}. Rename one: as_tool(function, name="...").')
    return tools


def _checked_history(history: Iterable[Message]) -> list[Message]:
    messages = list(history)
    for message in messages:
        if not (isinstance(message, dict) and {"role", "content"} <= message.keys()):
            raise UsageTypeError(
                f'history must be a list of {{"role", "content"}} dicts, and has {message!r}.'
            )
    return messages


class _VerbosePrinter:
    """Prints a run for `verbose=True`: text as it arrives, and a line for the start and end of each call."""

    def __init__(self) -> None:
        self._section = ""
        self._in_line = False

    def show(self, event: CoAEvent) -> None:
        if event.call is not None:
            self.end_line()
            self._write(f"    {_describe_call(event.call)}\n")
            return
        if event.type != self._section:
            self._section = event.type
            self.end_line()
            self._write(f"== {_HEADINGS[event.type]} ==\n")
        self._write(event.text)

    def end_line(self) -> None:
        if self._in_line:
            self._write("\n")

    def _write(self, text: str) -> None:
        if text := printable(text):
            print(text, end="", flush=True)
            self._in_line = not text.endswith("\n")


def _describe_call(call: Call) -> str:
    name = call.placeholder or call.tool or "A call"
    if call.status == "running":
        return f"{name}: calling {call.tool}({as_arguments(call.args, call.kwargs, _VALUE_CHARS)})"
    if call.status == "ok":
        took = "reused" if call.reused else f"{call.duration.total_seconds():.2f} s"
        return f"{name} = {as_literal(call.result, _VALUE_CHARS)} ({took})"
    return f"{name} {call.status}: {call.error}"
