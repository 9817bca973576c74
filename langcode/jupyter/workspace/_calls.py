"""Answering a cell's calls of exposed functions. `kernel/workspace/proxies.py` is the other side."""

from __future__ import annotations

import asyncio
import base64
import contextvars
import functools
import inspect
import json
import typing
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import anyio

from langcode._concurrency import Job, Loop, call_user, callers, is_async, wait
from langcode.errors import ToolError
from langcode.jupyter.kernel.workspace import codec
from langcode.jupyter.kernel.workspace.wire import CALL_TAG, Refusal, check_size, chunks
from langcode.jupyter.workspace._packing import Packed, as_data, as_pickle

if TYPE_CHECKING:
    from langcode.tools import Tool

_MESSAGE_CHARS = 100_000
_TICKET_CHARS = 16
PATIENCE_SECONDS = 10.0
"""How long a call waits for a blocked event loop to start it."""

T = TypeVar("T")
Answer = dict[str, Any]


class Exposed:
    def __init__(self, function: Callable[..., Any], name: str | None, loop: Loop | None) -> None:
        """An async function runs in `loop`, if there is one."""
        from langcode.tools import as_tool  # pydantic is slow to import, and most sessions never need it.

        self.tool = tool = as_tool(function, name)
        self.loop = loop if loop is not None and is_async(tool.function) else callers
        self.description = {
            "id": uuid.uuid4().hex,
            "name": tool.name,
            "doc": tool.description,
            "parameters": [
                [p.name, p.kind, None if p.default is p.empty else repr(p.default), _written(p.annotation)]
                for p in tool.signature.parameters.values()
            ],
            "returns": _written(tool.signature.return_annotation),
        }


def _written(annotation: Any) -> str | None:
    if annotation is inspect.Parameter.empty:
        return None
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    return inspect.formatannotation(None if annotation is type(None) else annotation)


class CellCalls:
    """One cell's calls. They come one at a time: chunks of arguments, then requests for the result."""

    def __init__(
        self, functions: Mapping[str, Exposed], context: contextvars.Context, made: Counter[str]
    ) -> None:
        """`made` counts each call as it starts."""
        self._functions, self._context, self._made = functions, context, made
        self._arguments = bytearray()
        self._result: Any = None
        self._answers: Iterator[Answer] = iter(())
        self._turn = asyncio.Lock()
        """A cell can break off its wait for one call and make another."""

    def __call__(self, prompt: str) -> Awaitable[str] | None:
        return self._answer(prompt) if isinstance(prompt, str) and prompt.startswith(CALL_TAG) else None

    async def _answer(self, prompt: str) -> str:
        ticket, _, request = prompt.removeprefix(CALL_TAG).partition(" ")
        try:
            async with self._turn:
                answer = await self._step(**json.loads(request))
        except Exception as error:
            answer = _failure(error)
        return f"{ticket[:_TICKET_CHARS]} {json.dumps(answer)}"

    async def _step(self, step: str, name: str = "", first: bool = False, text: str = "") -> Answer:
        if step == "as data":
            self._answers = _in_chunks(await call_user(as_data, self._result))
        elif step != "more":
            if name not in self._functions:
                raise NameError(f"{name}() is not exposed by the session that is running this cell.")
            if first:
                self._arguments = bytearray()
            check_size(len(self._arguments) + len(text) * 3 // 4)
            self._arguments += base64.b64decode(text)
            if step == "argue":
                return {}
            function, message, self._arguments = self._functions[name], self._arguments, bytearray()
            self._made[name] += 1
            call = functools.partial(_call, function.tool, message)
            self._result, self._answers = await _run_in(function.loop, call, self._context)
        return next(self._answers)


async def _run_in(loop: Loop, work: Callable[[], Awaitable[T]], context: contextvars.Context) -> T:
    """Cancellation is passed on. Once the function's loop has ended, langcode's own takes its work."""
    try:
        job = context.copy().run(Job, loop, work)
    except RuntimeError:
        job = context.copy().run(Job, callers, work)
    ended: Future[None] = Future()
    job.future.add_done_callback(lambda _: ended.set_result(None))
    try:
        with anyio.move_on_after(PATIENCE_SECONDS):
            await wait(ended)
        if job.withdraw():
            raise RuntimeError(
                f"The event loop that this function runs in has been blocked for {PATIENCE_SECONDS:g} s. "
                "If a blocking langcode call in that loop is the cause, await its async form instead."
            )
        await wait(ended)
    finally:
        if not ended.done():
            job.cancel()
    if (error := job.future.exception()) is not None:
        raise RuntimeError(f"The function ended with {error!r}.") from error
    return job.future.result()


async def _call(tool: Tool, message: bytearray) -> tuple[Any, Iterator[Answer]]:
    """Off the core loop, since validators, `__reduce__` and `__str__` are the user's code too."""
    failure: Exception
    try:
        args, kwargs = await call_user(codec.decode, message)
        if type(args) is not tuple or type(kwargs) is not dict:
            raise Refusal("the request is malformed")
        value = await tool.call(args, kwargs)
    except Refusal as refusal:
        failure = TypeError(f"An argument of {tool.name}() cannot reach the host: {refusal}.")
    except ToolError as misfit:
        failure = TypeError(str(misfit))
    except Exception as error:
        failure = error
    else:
        try:
            return value, _in_chunks(await call_user(as_pickle, value))
        except Refusal as refusal:
            failure = TypeError(f"The result of {tool.name}() cannot reach the kernel: {refusal}.")
    return None, iter([_failure(failure)])


def _in_chunks(packed: Packed) -> Iterator[Answer]:
    for chunk, more in chunks(packed.parts):
        yield {"form": packed.form, "more": more, "text": base64.b64encode(chunk).decode()}


def _failure(error: Exception) -> Answer:
    """Without the traceback or attributes, which may hold the host's secrets, such as a request's headers."""
    message = str(error)[:_MESSAGE_CHARS]
    is_plain = all(type(arg) in (str, int, float) and str(arg) in message for arg in error.args)
    lineage = [[kind.__module__, kind.__name__] for kind in type(error).__mro__]
    return {"error": {"lineage": lineage, "message": message, "args": error.args if is_plain else [message]}}
