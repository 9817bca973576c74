"""Runs the calls of a plan, in parallel, while the model is still writing it.

`CallGraph` decides when each call of one plan can start. `CallRunner` calls the tool, and remembers results
so that a repaired plan does not repeat calls that have worked.
"""

from __future__ import annotations

import asyncio
import contextvars
import difflib
import time
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from langcode._support.arguments import describe
from langcode._support.streams import Emit
from langcode._support.text import clip
from langcode.coa._arguments import Arguments, read_arguments
from langcode.coa._parser import Step
from langcode.coa._placeholders import as_text
from langcode.coa._python_tool import KernelCode
from langcode.coa._records import Call, CoAEvent
from langcode.errors import PlanError, ToolError
from langcode.tools import Tool

_ERROR_CHARS = 2000


class CallRunner:
    """Calls the tools for one question, and reuses their results in later plans for that question."""

    def __init__(self, tools: Mapping[str, Tool], max_concurrency: int, timeout: float) -> None:
        self.slots = anyio.Semaphore(max_concurrency)
        self.a_tool_failed = False
        self._tools = tools
        self._timeout = timeout
        self._succeeded: defaultdict[Hashable, list[Call]] = defaultdict(list)
        self._reusable: dict[Hashable, list[Call]] = {}

    def next_plan(self) -> None:
        """Make each successful call so far available for reuse, once, in the plan that starts now.

        A result is reused only once, so a plan that rolls a die twice gets two separate rolls.
        """
        self._reusable = {key: calls[::-1] for key, calls in self._succeeded.items()}

    def check_name(self, name: str) -> None:
        if name not in self._tools:
            close = "".join(f" Did you mean {it}?" for it in difflib.get_close_matches(name, self._tools, 1))
            names = clip(", ".join(self._tools), _ERROR_CHARS) or "none"
            raise PlanError(f"There is no function {clip(name, 80)}.{close} The functions are: {names}.")

    async def run(
        self, call: Call, arguments: Arguments, values: Mapping[str, Any], emit: Emit[CoAEvent]
    ) -> None:
        """Work out the arguments, call the tool or reuse an earlier result, and record the outcome on `call`."""
        tool = self._tools[call.tool]
        # The Python tool gets results as variables. If they were pasted into the code, another tool's output
        # could run as Python.
        is_code = isinstance(tool.function, KernelCode)
        try:
            call.args, call.kwargs = arguments.evaluate(values, tool.signature, fill_strings=not is_code)
            if is_code:
                call.kwargs = {name: values[name] for name in values if arguments.needs[name]} | call.kwargs
            key = _reuse_key(tool, call)
        except Exception as error:
            return _fail(call, error)
        if earlier := self._reusable.get(key):
            call.status, call.result, call.reused = "ok", earlier.pop().result, True
            return None
        await emit(CoAEvent("call_started", call=replace(call)))
        await self._call(tool, call)
        if call.status == "ok":
            self._succeeded[key].append(call)
        else:
            self.a_tool_failed = True
        return None

    async def _call(self, tool: Tool, call: Call) -> None:
        started = time.perf_counter()
        with anyio.move_on_after(self._timeout) as clock:
            try:
                call.result = await tool.call(call.args, call.kwargs)
                call.status = "ok"
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                # A tool raises CancelledError if something that it awaited was cancelled, which fails only
                # this call. If our own task is being cancelled, the next line raises instead.
                await anyio.lowlevel.checkpoint_if_cancelled()
                _fail(call, error)
        if clock.cancelled_caught:
            call.status, call.error = "failed", f"It did not finish within {describe(self._timeout)}."
        call.duration = timedelta(seconds=time.perf_counter() - started)


def _reuse_key(tool: Tool, call: Call) -> Hashable:
    """Return a key that is equal for calls of one tool with the same values, by position or by keyword."""
    try:
        bound = tool.signature.bind(*call.args, **call.kwargs)
    except TypeError:
        return None  # Calling the tool will fail, with a clearer message.
    bound.apply_defaults()
    try:
        return tool.name, _freeze(bound.arguments)
    except RecursionError:  # A result that contains itself.
        return tool.name, tuple(map(id, bound.arguments.values()))


def _freeze(value: Any) -> Hashable:
    """Return a hashable form of the value. An unhashable object of another type is compared by identity."""
    if isinstance(value, dict):
        return dict, frozenset((key, _freeze(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list, tuple(map(_freeze, value))
    if isinstance(value, set):
        return set, frozenset(value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value).__name__, value


def _fail(call: Call, error: BaseException) -> None:
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    message = as_text(error)
    if not isinstance(error, PlanError | ToolError):
        message = f"{type(error).__name__}: {message}".removesuffix(": ")
    call.status, call.error, call.exception = "failed", clip(message, _ERROR_CHARS), error


@dataclass(frozen=True)
class PlanLimits:
    """The agent's `max_calls` and `max_depth`."""

    calls: int
    depth: int


class CallGraph:
    """The calls of one plan. Each call is a task that waits for the calls whose results it needs.

    Args:
        earlier: The successful calls of earlier plans, by placeholder. This plan may use their results.
        tasks: The task group in which the calls run.

    Attributes:
        steps: Each call as it was parsed, with the record of its outcome.
        refusal: Why the plan as a whole was refused, if it was.
        defined: This plan's calls, by placeholder.
        known: The calls in `defined`, and those in `earlier` whose placeholders were not defined again.
    """

    def __init__(
        self,
        runner: CallRunner,
        limits: PlanLimits,
        earlier: Mapping[str, Call],
        tasks: TaskGroup,
        emit: Emit[CoAEvent],
    ) -> None:
        self.steps: list[tuple[Step, Call]] = []
        self.refusal: str | None = None
        self.defined: dict[str, Call] = {}
        self.known = ChainMap(self.defined, dict(earlier))
        self._runner = runner
        self._limits = limits
        self._tasks = tasks
        # Calls are added from inside the model's request. Starting them in this context keeps their tracing
        # spans from becoming children of that request's span.
        self._context = contextvars.copy_context()
        self._emit = emit
        self._ended: defaultdict[str, anyio.Event] = defaultdict(anyio.Event)
        self._depths: dict[str, int] = {}

    @property
    def values(self) -> dict[str, Any]:
        return {name: call.result for name, call in self.known.items() if call.status == "ok"}

    def refuse(self, reason: str) -> None:
        """Refuse the plan, and start no more calls. Running calls finish, so that their results can be reused."""
        self.refusal = self.refusal or f"The plan is refused: {reason}"

    def add(self, step: Step, source: str) -> None:
        """Add a call that was just parsed, and start its task. `source` is the call as the plan wrote it."""
        if len(self.steps) == self._limits.calls:
            self.refuse(f"it has more than {self._limits.calls:,} calls.")
        if self.refusal:
            return
        call = Call(step.placeholder, step.tool, source)
        self.steps.append((step, call))
        arguments = None
        try:
            arguments = self._read(step)
            call.needs = tuple(arguments.needs)
            self._check_depth(call)
        except PlanError as error:
            _end_call(call, "failed", str(error))
        if step.placeholder:
            self.defined.setdefault(step.placeholder, call)
        self._context.run(self._tasks.start_soon, self._run, call, arguments)

    def close(self) -> None:
        """Note that the plan has ended, and wake the calls that wait for an undefined placeholder or a cycle."""
        for name in {name for _, call in self.steps for name in call.needs} - self.defined.keys():
            self._ended[name].set()
        inputs = {
            name: [need for need in call.needs if need in self.defined] for name, call in self.defined.items()
        }
        sorter = TopologicalSorter(inputs)
        with suppress(CycleError):
            sorter.prepare()
        while ready := sorter.get_ready():
            sorter.done(*ready)
            for name in ready:
                self._check_depth(self.defined[name])
                del inputs[name]
        self._break_cycles(inputs)

    def _read(self, step: Step) -> Arguments:
        if step.problem:
            raise PlanError(step.problem)
        if step.placeholder in self.defined:
            raise PlanError(f"{step.placeholder} is already defined. Give each call its own placeholder.")
        self._runner.check_name(step.tool)
        return read_arguments(step.arguments, self.known)

    def _check_depth(self, call: Call) -> None:
        """Record the length of the chain of calls that ends in this call, and refuse the plan if it is too long."""
        depth = 1 + max((self._depths.get(name, 0) for name in call.needs), default=0)
        self._depths[call.placeholder] = depth
        if depth > self._limits.depth:
            self.refuse(
                f"it has a chain of more than {self._limits.depth:,} calls that depend on each other."
            )

    def _break_cycles(self, stuck: dict[str, list[str]]) -> None:
        """Fail one call of each cycle, and skip the other calls that can never start.

        `stuck` maps those calls to their inputs. Each has an input that is also stuck, so following inputs
        always leads to a cycle.
        """
        seen = set()
        for name in stuck:
            path = []
            while name not in seen:
                seen.add(name)
                path.append(name)
                name = next(need for need in stuck[name] if need in stuck)
            if name in path:
                cycle = clip(" needs ".join([*path[path.index(name) :], name]), 200)
                _end_call(self.defined[name], "failed", f"It is part of a cycle: {cycle}.")
        for name in stuck:
            _end_call(self.defined[name], "skipped", "It waits for a cycle.")
            self._ended[name].set()

    async def _run(self, call: Call, arguments: Arguments | None) -> None:
        if arguments is not None:
            for name in call.needs:
                await self._ended[name].wait()
            self._check_inputs(call, arguments)
            if call.status == "running":
                await self._start(call, arguments)
        await self._emit(CoAEvent("call_finished", call=call))
        if self.defined.get(call.placeholder) is call:
            self._ended[call.placeholder].set()

    def _check_inputs(self, call: Call, arguments: Arguments) -> None:
        for name, in_string in arguments.needs.items():
            if name not in self.known and not self.refusal:
                advice = 'use a raw string, r"..."' if in_string else "put it in quotes"
                _end_call(call, "failed", f"No call defines {name}. If it is meant as text, {advice}.")
        for name in call.needs:
            if name not in self.known or self.known[name].status != "ok":
                _end_call(call, "skipped", f"It needs {name}, which has no value.")

    async def _start(self, call: Call, arguments: Arguments) -> None:
        async with self._runner.slots:
            if self.refusal:
                _end_call(call, "skipped", self.refusal)
            else:
                values = {name: self.known[name].result for name in call.needs}
                await self._runner.run(call, arguments, values, self._emit)


def _end_call(call: Call, status: Literal["failed", "skipped"], error: str) -> None:
    """Mark a call as failed or skipped, unless it has ended already."""
    if call.status == "running":
        call.status, call.error = status, error
