"""Answers, in a forked interactive kernel, the requests that the front passes on from a notebook.

They come over the host's link, and every answer goes through the pipe. ipykernel's own handlers do the work, inside a
running event loop as in a stock kernel.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import os
import traceback
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.async_helpers import _asyncio_runner
from IPython.core.error import UsageError

_END_OF_INPUT = "\x04"


def _refuse_windows(gui: str | None = None) -> None:
    """Take the place of `enable_gui`. Without its event loop, a window would open and then hang."""
    if gui != "asyncio" and import_module("ipykernel.eventloops").loop_map.get(gui):
        raise UsageError(
            f"This kernel cannot run {gui}'s windows. Use `%matplotlib inline`, or a stock kernel."
        )


class FrontRequests:
    """`forkable` is the `ForkableKernel`, whose kernel and shell this adjusts.

    Attributes:
        next_input: Waits for the host's next `input_reply`, and returns its value.
    """

    def __init__(self, forkable: Any) -> None:
        self._kernel, self._shell = forkable.kernel, forkable.shell
        self._pipe, self._event_loop = forkable.pipe, forkable.event_loop
        self.next_input: Callable[[], str] = lambda: _END_OF_INPUT
        self._kernel._input_request = self._ask_for_input
        # `EventLoop` cancels a cell that awaits. ipykernel's way of doing so needs threads that this kernel lacks.
        self._kernel._cancel_on_sigint = lambda _: contextlib.nullcontext()
        self._kernel.shell_channel_thread = SimpleNamespace(parent_thread=None)
        self._shell.enable_gui = _refuse_windows
        # Many libraries recognise a notebook by this name.
        type(self._shell).__name__ = type(self._shell).__qualname__ = ZMQInteractiveShell.__name__
        ZMQInteractiveShell.init_environment(self._shell)  # type: ignore[no-untyped-call]

    def answer(self, request: dict[str, Any]) -> None:
        """Handle a request. Whatever happens, one that expects a reply gets it."""
        kind, event_loop = request["msg_type"], self._event_loop
        own_runner, self._shell.loop_runner = self._shell.loop_runner, _asyncio_runner
        try:
            try:
                event_loop.accept_interrupts()
                context = event_loop.run(self._handle(kind, request))
            finally:
                event_loop.ignore_interrupts()
                if self._shell.loop_runner is _asyncio_runner:
                    self._shell.loop_runner = own_runner
                if not self._pipe.is_ours:  # The cell called `os.fork()`, and this is the child.
                    os._exit(0)
            # NumPy's print options, for example, must outlast the cell.
            for variable, value in context.items():
                variable.set(value)
        except BaseException as error:
            if kind.endswith("_request"):
                failure = {"ename": type(error).__name__, "evalue": str(error), "traceback": []}
                self._send(kind.replace("_request", "_reply"), {"status": "error", **failure}, request)
            elif isinstance(error, Exception):
                traceback.print_exc()

    async def _handle(self, kind: str, request: dict[str, Any]) -> contextvars.Context:
        if kind == "execute_request":
            await self._execute(request)
        else:
            with self._event_loop.running_code():
                pending = self._kernel.shell_handlers[kind](self._pipe, [], request)
                if inspect.isawaitable(pending):
                    await pending
        return contextvars.copy_context()

    async def _execute(self, request: dict[str, Any]) -> None:
        content = request["content"]
        code, silent = content["code"], content["silent"]
        if not silent:  # This tells the front that an interrupt will not be lost.
            self._send("execute_input", {}, request)
        reply = await self._kernel.do_execute(
            code,
            silent,
            content["store_history"],
            content["user_expressions"],
            content["allow_stdin"],
            cell_id=request["metadata"].get("cellId"),
        )
        self._send("execute_reply", reply, request)

    def _ask_for_input(self, prompt: str, ident: object, parent: Any, password: bool = False) -> str:
        self._send("input_request", {"prompt": prompt, "password": password}, parent)
        value = self.next_input()
        if value == _END_OF_INPUT:
            raise EOFError
        return value

    def _send(self, kind: str, content: dict[str, Any], request: dict[str, Any]) -> None:
        self._kernel.session.send(self._pipe, kind, content, request)
