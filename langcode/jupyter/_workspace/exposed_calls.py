"""Answers a cell's calls of exposed functions. `_kernel/transfer/proxies.py` is the kernel's side.

A call arrives as a series of input requests, whose prompts start with `CALL_TAG`. Each has one of these steps:

- "arguments": a chunk of the arguments, with more to follow.
- "call": the last chunk. The function runs, and the answer has the first chunk of its result.
- "more": asks for the next chunk of the result.
- "as data": asks for the result again as plain data, because the kernel could not load the pickle.
"""

from __future__ import annotations

import asyncio
import base64
import contextvars
import functools
import inspect
import json
import typing
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import anyio

from langcode._kernel.transfer import codec
from langcode._kernel.transfer.wire import CALL_TAG, MAX_CALLS, Refusal, check_size, chunks
from langcode._support.loops import Job, Loop, call_user, callers, is_async, wait
from langcode.errors import ToolError
from langcode.jupyter._workspace.packing import Packed, as_data, as_pickle_or_data

if TYPE_CHECKING:
    from langcode.tools import Approver

_MESSAGE_CHARS = 100_000
_TICKET_CHARS = 16
PATIENCE_SECONDS = 10.0
"""How long a call waits for the function's event loop to start it, before it fails because that loop is blocked."""

T = TypeVar("T")
Answer = dict[str, Any]


class Exposed:
    """A host function that cells may call, with the `description` from which the kernel makes its proxy."""

    def __init__(
        self,
        function: object,
        name: str | None,
        loop: Loop | None,
        approve: Approver | None = None,
        read_only: bool | None = None,
    ) -> None:
        """If the function or its approver is async, it runs in `loop`. Otherwise it runs in langcode's own loop."""
        from langcode.tools import as_tool  # pydantic is slow to import, and most sessions never need it.

        self.tool = tool = as_tool(function, name, approve=approve, read_only=read_only)
        self.loop = (
            loop if loop is not None and any(map(is_async, (tool.function, tool.approve))) else callers
        )
        self.pack = as_pickle_or_data
        self.description = {
            "id": uuid.uuid4().hex,
            "doc": tool.description,
            "parameters": [
                [
                    p.name,
                    p.kind,
                    None if p.default is p.empty else repr(p.default),
                    _annotation_text(p.annotation),
                ]
                for p in tool.signature.parameters.values()
            ],
            "returns": _annotation_text(tool.signature.return_annotation),
        }


def _annotation_text(annotation: Any) -> str | None:
    if annotation is inspect.Parameter.empty:
        return None
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    return inspect.formatannotation(None if annotation is type(None) else annotation)


class _Slot:
    """The state of one call in progress: the arguments received so far, and the chunks of the result still to send."""

    def __init__(self) -> None:
        self.arguments = bytearray()
        self.result: Any = None
        self.answers: Iterator[Answer] = iter(())
        self.turn = asyncio.Lock()
        """Keeps requests in order. An interrupted cell can reuse the slot while its earlier call is still running."""


class CellCalls:
    """Answers one cell's calls. Each call uses one of `MAX_CALLS` slots, which limits how many run at once."""

    def __init__(
        self,
        functions: Mapping[str, Exposed],
        context: contextvars.Context,
        on_start: Callable[[str, Exposed], object],
        refuses: Callable[[Exposed], bool],
    ) -> None:
        """`on_start` gets a function's name and the function just before it runs. `refuses` can forbid a call."""
        self._functions, self._context, self._on_start = functions, context, on_start
        self._refuses = refuses
        self._slots: defaultdict[int, _Slot] = defaultdict(_Slot)

    def __call__(self, prompt: str) -> Awaitable[str] | None:
        """Return the answer to an input request that is a call, or None if it is an ordinary `input()` prompt."""
        return self._answer(prompt) if isinstance(prompt, str) and prompt.startswith(CALL_TAG) else None

    async def _answer(self, prompt: str) -> str:
        ticket, _, text = prompt.removeprefix(CALL_TAG).partition(" ")
        try:
            request = json.loads(text)
            slot = self._slots[range(MAX_CALLS).index(request.pop("slot"))]
            async with slot.turn:
                answer = await self._step(slot, **request)
        except Exception as error:
            answer = _failure(error)
        return f"{ticket[:_TICKET_CHARS]} {json.dumps(answer)}"

    async def _step(
        self, slot: _Slot, step: str, name: str = "", first: bool = False, text: str = ""
    ) -> Answer:
        if step == "as data":
            slot.answers = _in_chunks(await call_user(as_data, slot.result))
        elif step != "more":
            if name not in self._functions:
                raise NameError(f"{name}() is not exposed by the session that is running this cell.")
            if self._refuses(self._functions[name]):
                raise PermissionError(
                    f"{name}() did not run: it may write, and a preview or a dry run could not undo that. "
                    "If it only reads, expose it with read_only=True. To let it run anyway, pass force=True."
                )
            if first:
                slot.arguments = bytearray()
            check_size(sum(len(each.arguments) for each in self._slots.values()) + len(text) * 3 // 4)
            slot.arguments += base64.b64decode(text)
            if step == "arguments":
                return {}
            function, message, slot.arguments = self._functions[name], slot.arguments, bytearray()
            on_start = functools.partial(self._on_start, name, function)
            call = functools.partial(_call, function, message, on_start)
            slot.result, slot.answers = await _run_in(function.loop, call, self._context)
        return next(slot.answers)


async def _run_in(loop: Loop, work: Callable[[], Awaitable[T]], context: contextvars.Context) -> T:
    """Run `work` in `loop`, or in langcode's own loop if that one has ended. Cancelling this cancels the work."""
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


async def _call(
    function: Exposed, message: bytearray, on_start: Callable[[], object]
) -> tuple[Any, Iterator[Answer]]:
    """Decode the arguments, run the function, and return its value with the answers that carry it to the kernel.

    This must not run on the core loop, since validators, `__reduce__` and `__str__` are the user's code and may block.
    """
    tool = function.tool
    failure: Exception
    try:
        args, kwargs = await call_user(codec.decode, message)
        if type(args) is not tuple or type(kwargs) is not dict:
            raise Refusal("the request is malformed")
        value = await tool.call(args, kwargs, on_start=on_start)
    except Refusal as refusal:
        failure = TypeError(f"An argument of {tool.name}() cannot reach the host: {refusal}.")
    except ToolError as error:
        failure = TypeError(str(error))
    except Exception as error:
        failure = error
    else:
        try:
            return value, _in_chunks(await call_user(function.pack, value))
        except Refusal as refusal:
            failure = TypeError(f"The result of {tool.name}() cannot reach the kernel: {refusal}.")
    return None, iter([_failure(failure)])


def _in_chunks(packed: Packed) -> Iterator[Answer]:
    for chunk, more in chunks(packed.parts):
        yield {"form": packed.form, "more": more, "text": base64.b64encode(chunk).decode()}


def _failure(error: Exception) -> Answer:
    """Describe an exception for the kernel to raise again.

    The traceback and attributes are left out, since they may hold the host's secrets, such as a request's headers.
    """
    message = str(error)[:_MESSAGE_CHARS]
    is_plain = all(type(arg) in (str, int, float) and str(arg) in message for arg in error.args)
    lineage = [[kind.__module__, kind.__name__] for kind in type(error).__mro__]
    return {"error": {"lineage": lineage, "message": message, "args": error.args if is_plain else [message]}}
