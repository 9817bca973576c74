"""Running one call: bounded, timed, and not a second time for the same question."""

from __future__ import annotations

import asyncio
import difflib
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

import anyio
import anyio.lowlevel

from langcode._support.arguments import describe
from langcode._support.streams import Emit
from langcode._support.text import clip
from langcode.coa._arguments import Arguments
from langcode.coa._placeholders import as_text
from langcode.coa._python import KernelCode
from langcode.coa._records import Call, CoAEvent
from langcode.errors import PlanError, ToolError
from langcode.tools import Tool

_ERROR_CHARS = 2000


class CallRunner:
    """Calls the tools for one question, and keeps their results for its later plans."""

    def __init__(self, tools: Mapping[str, Tool], max_concurrency: int, timeout: float) -> None:
        self.slots = anyio.Semaphore(max_concurrency)
        self.a_tool_failed = False
        self._tools = tools
        self._timeout = timeout
        self._succeeded: defaultdict[Hashable, list[Call]] = defaultdict(list)
        self._reusable: dict[Hashable, list[Call]] = {}

    def next_plan(self) -> None:
        """Each success so far can stand in once, so a plan that rolls a die twice gets two rolls."""
        self._reusable = {key: calls[::-1] for key, calls in self._succeeded.items()}

    def check_name(self, name: str) -> None:
        if name not in self._tools:
            close = "".join(f" Did you mean {it}?" for it in difflib.get_close_matches(name, self._tools, 1))
            names = clip(", ".join(self._tools), _ERROR_CHARS) or "none"
            raise PlanError(f"There is no function {clip(name, 80)}.{close} The functions are: {names}.")

    async def run(
        self, call: Call, arguments: Arguments, values: Mapping[str, Any], emit: Emit[CoAEvent]
    ) -> None:
        """Give `call` its outcome."""
        tool = self._tools[call.tool]
        # Code gets results as variables: pasted into it, a tool's output would run.
        is_code = isinstance(tool.function, KernelCode)
        try:
            call.args, call.kwargs = arguments.evaluate(values, tool.signature, fill_strings=not is_code)
            if is_code:
                call.kwargs = {name: values[name] for name in values if arguments.needs[name]} | call.kwargs
            key = _key(tool, call)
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
                # A tool also raises CancelledError when something that it awaited was cancelled.
                await anyio.lowlevel.checkpoint_if_cancelled()
                _fail(call, error)
        if clock.cancelled_caught:
            call.status, call.error = "failed", f"It did not finish within {describe(self._timeout)}."
        call.duration = timedelta(seconds=time.perf_counter() - started)


def _key(tool: Tool, call: Call) -> Hashable:
    """Equal for two calls that give a tool the same values, however each plan wrote them."""
    try:
        bound = tool.signature.bind(*call.args, **call.kwargs)
    except TypeError:
        return None  # The tool itself will refuse these, in better words.
    bound.apply_defaults()
    try:
        return tool.name, _freeze(bound.arguments)
    except RecursionError:  # A result that contains itself.
        return tool.name, tuple(map(id, bound.arguments.values()))


def _freeze(value: Any) -> Hashable:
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
