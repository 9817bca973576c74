"""The front of the langcode kernel: takes each request of a notebook in turn, and sees that it is answered."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
import sys
import traceback
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from importlib.metadata import version
from typing import Any

import anyio

from langcode._kernel.shell.interactive import VARIABLE
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import core
from langcode._support.telemetry import log
from langcode.errors import LangcodeError
from langcode.jupyter._backends.interface import KernelListener, Message
from langcode.jupyter._client.sessions import AsyncJupyter
from langcode.jupyter._limits import Limits
from langcode.jupyter._served.agent_turns import SharedNotebook
from langcode.jupyter._served.commands import find_command
from langcode.jupyter._served.history import InputHistory
from langcode.jupyter._served.lending import Lending
from langcode.jupyter._served.publishing import COMMS, Publisher
from langcode.jupyter._served.relayed import WARNING_SECONDS, RelayedCell
from langcode.jupyter._served.request import Command, NotebookRequest
from langcode.jupyter._served.sockets import FrontSockets, Incoming
from langcode.jupyter._served.step_commands import STEP_COMMANDS
from langcode.jupyter._served.steps import Steps
from langcode.jupyter._session.session import Session

OnCell = Callable[[str, Mapping[str, Any]], None]

_QUESTIONS = ("complete_request", "inspect_request", "is_complete_request", "comm_info_request")
_OUTPUT_BYTES = 1 << 30
"""The largest single display or widget message."""
_STARTUP_MILLISECONDS = 600_000
"""How long the user's start-up files may take, and a checkpoint or a restore."""
_ENDING_SECONDS = WARNING_SECONDS + 0.5
"""How long a shutdown waits for the running cell. Jupyter allows 5 s, in which a preview must be undone too."""
_QUIET_SECONDS, _QUIET_TRIES = 0.1, 50
_LANGUAGE = {"name": "python", "mimetype": "text/x-python", "file_extension": ".py"}


def serve(
    connection_file: str, options: Mapping[str, Any], commands: Mapping[str, Command], on_cell: OnCell
) -> None:
    """Be a notebook's kernel until Jupyter shuts it down, or ends.

    Args:
        connection_file: The file in which Jupyter names the ports and the key.
        options: Keyword arguments for `Jupyter.local`.
        commands: Commands besides the kernel's own, by what a person types, such as "%%ask".
        on_cell: Called before each cell, with its code and the metadata of its request.
    """
    kernel = ServedKernel(
        os.path.abspath(connection_file), dict(options), {**STEP_COMMANDS, **commands}, on_cell
    )
    signal.signal(signal.SIGINT, lambda *_: core.call_soon(kernel.stop))
    signal.signal(signal.SIGTERM, lambda *_: core.call_soon(kernel.shut_down))
    _exit_with_jupyter()
    core.run(kernel.run)


def _exit_with_jupyter() -> None:
    """Start ipykernel's thread that ends this process if its parent dies. The inner kernel then ends too."""
    from ipykernel.parentpoller import ParentPollerUnix, ParentPollerWindows

    if parent := int(os.environ.get("JPY_PARENT_PID") or 0):
        if sys.platform == "win32":
            ParentPollerWindows(parent_handle=parent).start()  # type: ignore[no-untyped-call]
        elif parent != 1:
            ParentPollerUnix().start()  # type: ignore[no-untyped-call]


class ServedKernel:
    """Answers control messages at once, and shell requests one at a time, in order."""

    def __init__(
        self, connection_file: str, options: dict[str, Any], commands: Mapping[str, Command], on_cell: OnCell
    ) -> None:
        self._on_cell = on_cell
        self._connection_file, self._options, self._commands = connection_file, options, commands
        self._is_confined = options.get("sandbox") is not None
        limits = dataclasses.replace(options.get("limits", Limits()), output_bytes=_OUTPUT_BYTES)
        defaults: dict[str, Any] = {"cwd": None if limits.disk_bytes else os.getcwd(), "track_files": True}
        self._jupyter = AsyncJupyter.local(
            **(defaults | options | {"limits": limits}),
            environ={VARIABLE: "confined" if self._is_confined else connection_file},
            inherit_environ=not self._is_confined,
            startup_timeout=_STARTUP_MILLISECONDS,
            recover=True,
        )
        self._session = self._jupyter._session
        self._session.kernels.onlooker = self._on_inner_message
        self._session.on_going_back = self._on_going_back
        self._steps, self._history = Steps(self._session), InputHistory()
        self._waiting: deque[Incoming] = deque()
        self._lent_work: deque[Callable[[], Awaitable[None]]] = deque()
        """The turns of attached clients. They wait while the notebook has requests, as during Run All."""
        self._running: NotebookRequest | None = None
        self._stopped_early: Incoming | None = None
        """A waiting cell that must not run, since stop was pressed when there was no cell to interrupt."""
        self._preparing: anyio.CancelScope | None = None
        """Around the checkpoint that follows a cell. A shutdown cancels it."""
        self._info: dict[str, Any] = {}
        self._widgets_are_ahead = False
        self._has_work, self._is_ending = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        self._sockets = FrontSockets(self._connection_file, self._on_message)
        self._publisher = Publisher(self._sockets, is_confined=self._is_confined)
        notebook = SharedNotebook(
            self._session, self._options, self._steps, self._publisher, self._queue_lent
        )
        self._lending = Lending(notebook, self._sockets)
        self._publisher.publish("status", {"execution_state": "starting"}, {})
        serving = core.spawn(self._serve())
        serving.add_done_callback(lambda _: self.shut_down())
        try:
            await self._is_ending.wait()
            # Let the inner kernel become idle. A busy one is killed, and loses what it has yet to write to its files.
            if self._preparing is not None:
                self._preparing.cancel()
            if self._running is not None and not self._running.was_stopped:  # Jupyter usually stops it first.
                self._running.stop()
            await self._lending.close()
            await asyncio.wait([serving], timeout=_ENDING_SECONDS)
        finally:
            await self._session.close()
            self._publisher.flush()
            self._sockets.close()
        if serving.done():
            serving.result()

    def stop(self) -> None:
        """Act on the stop button."""
        if self._lending.stop():
            return
        if self._running is not None:
            self._running.stop()
        cells = (each for each in self._waiting if each.kind == "execute_request")
        self._stopped_early = next((each for each in cells if not each.content.get("silent")), None)

    def shut_down(self) -> None:
        self._is_ending.set()
        self._has_work.set()

    # Messages as they arrive

    def _on_message(self, message: Incoming) -> None:
        if self._lending.take(message):
            return
        if message.channel == "shell" and message.kind != "shutdown_request":  # Older clients send that here.
            self._waiting.append(message)
            self._has_work.set()
        elif message.channel == "stdin":
            if self._running is not None:
                self._running.answer_input(str(message.content.get("value", "")))
        elif message.kind == "interrupt_request":
            self.stop()
            self._sockets.reply(message, {"status": "ok"})
        elif message.kind == "shutdown_request":
            content = {"status": "ok", "restart": bool(message.content.get("restart"))}
            self._sockets.reply(message, content)
            self._publisher.publish("shutdown_reply", content, message.header)
            self.shut_down()
        elif message.kind == "kernel_info_request":
            if self._info:  # Otherwise the kernel is still starting, and the client asks again.
                self._reply_out_of_turn(message, self._info)
        elif message.kind.endswith("_request"):
            self._sockets.reply(message, _unsupported(message))

    def _reply_out_of_turn(self, request: Incoming, reply: dict[str, Any]) -> None:
        """Reply between the two statuses, without changing which cell the printed text goes under."""
        self._publisher.publish("status", {"execution_state": "busy"}, request.header)
        self._sockets.reply(request, reply)
        self._publisher.publish("status", {"execution_state": "idle"}, request.header)

    def _on_inner_message(self, message: Message, listener: KernelListener | None) -> None:
        if message["msg_type"] == "execute_result" and isinstance(listener, RelayedCell):
            self._history.add_result(message["content"])
        self._publisher.pass_on(message, listener)

    def _queue_lent(self, work: Callable[[], Awaitable[None]]) -> None:
        self._lent_work.append(work)
        self._has_work.set()

    def _on_going_back(self) -> None:
        self._history.is_ahead = self._widgets_are_ahead = True
        self._has_work.set()

    # Shell requests, in turn

    async def _serve(self) -> None:
        await self._start()
        while not self._is_ending.is_set():
            try:
                await self._do_next()
            except Exception:  # Ending the front would cost the notebook its variables.
                log.exception("The langcode kernel failed between two requests.")

    async def _do_next(self) -> None:
        if self._waiting:
            await self._answer(self._waiting.popleft())
        elif self._lent_work:
            async with self._holding():
                await self._lent_work.popleft()()
        elif self._widgets_are_ahead:
            async with self._holding():
                await self._resend_widgets()
        else:
            self._has_work.clear()
            await self._has_work.wait()

    @contextlib.asynccontextmanager
    async def _holding(self) -> AsyncIterator[AsyncJupyter]:
        async with self._jupyter._queue.hold() as queue:
            yield AsyncJupyter._on(queue, None, self._jupyter._owner)

    async def _start(self) -> None:
        """Start the inner kernel, and ask what it is. If it cannot start, the first cell tries again, and says why."""
        info: dict[str, Any] = {"language_info": _LANGUAGE, "banner": "", "protocol_version": "5.3"}
        asking = Incoming("shell", [], {"msg_type": "kernel_info_request", "msg_id": "start"}, {}, {}, {}, [])
        async with self._holding() as held:
            with contextlib.suppress(LangcodeError):
                await held._arun(Session.start)
                cell = self._request(asking, held).as_it_is()
                await self._session.pass_on(cell, may_change=False)
                info |= cell.reply or {}
        # The debugger's threads and sockets would rule out exact checkpoints, and subshells need threads too.
        ours = {
            "implementation": "langcode",
            "implementation_version": version("langcode"),
            "debugger": False,
        }
        self._info = info | ours | {"status": "ok", "supported_features": []}

    def _request(self, incoming: Incoming, held: AsyncJupyter) -> NotebookRequest:
        count = self._history.next_count
        return NotebookRequest(
            incoming, held, self._steps, count, self._sockets, self._publisher, self._history
        )

    async def _answer(self, incoming: Incoming) -> None:
        self._publisher.begin(incoming)
        if incoming.kind not in ("execute_request", *_QUESTIONS, *COMMS):
            self._finish(incoming, self._own_reply(incoming))
            return
        async with self._holding() as held:
            request = self._running = self._request(incoming, held)
            is_cell = incoming.kind == "execute_request"
            try:
                reply = await (self._execute(request) if is_cell else self._pass_on(request))
                reply = self._publisher.made_safe(reply)
                await self._resend_widgets()
            except Exception as error:  # Without a reply, the notebook would wait for ever.
                reply = _failure(type(error).__name__, _explained(error))
            if is_cell and self._publisher.has_captured_output:
                await self._await_widgets_answers()
            self._running = None
            self._finish(incoming, reply)
            if is_cell:
                self._act_on_reply(request, reply)
            if is_cell and not self._is_ending.is_set():
                with anyio.CancelScope() as self._preparing:
                    await self._steps.prepare_for_next_cell()

    async def _await_widgets_answers(self) -> None:
        """Wait until the client has stopped answering output that an `Output` widget captured.

        nbclient sends those answers on the socket on which it awaits the reply. If the reply arrives just before such
        a send, it misses ZeroMQ's signal, and waits for ever.
        """
        self._publisher.flush()
        for _ in range(_QUIET_TRIES):
            waiting = len(self._waiting)
            await asyncio.sleep(_QUIET_SECONDS)
            if len(self._waiting) == waiting:
                return

    def _own_reply(self, request: Incoming) -> dict[str, Any]:
        try:
            if request.kind == "history_request":
                return self._history.answer(request.content)
        except TypeError as error:
            return _failure("UsageError", f"The history_request is malformed: {error}")
        return self._info if request.kind == "kernel_info_request" else _unsupported(request)

    def _finish(self, request: Incoming, reply: dict[str, Any]) -> None:
        self._publisher.flush()
        if request.kind.endswith("_request"):
            self._sockets.reply(request, reply)
        self._publisher.end(request)

    def _act_on_reply(self, request: NotebookRequest, reply: dict[str, Any]) -> None:
        """After an error, skip the cells that wait, as Run All expects. After `exit()`, shut down."""
        payloads = reply.get("payload", ())
        if any(each.get("source") == "ask_exit" and not each.get("keepkernel") for each in payloads):
            self.shut_down()
        stops = request.incoming.content.get("stop_on_error", True) and not request.is_silent
        if reply["status"] == "error" and stops:
            for skipped in [each for each in self._waiting if each.kind == "execute_request"]:
                self._waiting.remove(skipped)
                self._reply_out_of_turn(skipped, {"status": "aborted"})

    async def _resend_widgets(self) -> None:
        is_due, self._widgets_are_ahead = self._widgets_are_ahead, False
        if is_due and (widgets := list(self._publisher.changed_widgets)):
            with contextlib.suppress(LangcodeError):
                await self._session.kernels.call(
                    KernelCall(kernel_side.shell.interactive.resend_widgets, widgets)
                )

    async def _pass_on(self, request: NotebookRequest) -> dict[str, Any]:
        cell = request.as_it_is()
        await self._session.pass_on(cell, may_change=request.incoming.kind in COMMS)
        for note in cell.notes:  # A widget's callback has crashed the kernel, and there is no cell to say so.
            self._session.kernels.notes.add_lasting(note)
        return cell.reply or _failure("KernelError", " ".join(cell.notes))

    # Cells

    async def _execute(self, request: NotebookRequest) -> dict[str, Any]:
        """Run a cell with any commands at its start, and return the content of its reply."""
        self._on_cell(request.code, request.incoming.metadata)
        if not request.is_silent:
            request.publish("execute_input", {"code": request.code, "execution_count": request.count})
        try:
            reply = await self._run_commands_and_code(request)
        except Exception as error:
            reply = _shown(request, type(error).__name__, _explained(error))
        if request.stores_history and request.code.strip():
            self._history.add(request.code)
        payloads = [*request.payloads, *reply.get("payload", ())]
        count = self._history.next_count - 1
        return {"user_expressions": {}} | reply | {"execution_count": count, "payload": payloads}

    async def _run_commands_and_code(self, request: NotebookRequest) -> dict[str, Any]:
        code = request.code
        if request.incoming is self._stopped_early:
            return self._not_begun(request)
        with request.command_scope:
            while found := find_command(code, self._commands):
                command, line, body, code = found
                try:
                    code = await command(request, line, body) or code
                finally:
                    self._history.is_ahead = True
                if not code.strip():
                    return {"status": "ok"}
        if request.command_scope.cancelled_caught:
            return _shown(request, "KeyboardInterrupt", "Stopped.")
        cell = request.new_cell(code)
        async with (
            contextlib.nullcontext() if request.is_silent else self._steps.step(f"[{request.count}]", code)
        ):
            await self._session.run_now(cell)
        if cell.stopping and not request.is_silent:
            self._stopped_early = None  # This cell got the stop. If it caught that, Run All goes on.
        if cell.lost_its_kernel:
            return _shown(request, "KernelCrash", "\n".join(cell.notes))
        for note in cell.notes:
            request.warn(note)
        return cell.reply or self._not_begun(request)

    def _not_begun(self, request: NotebookRequest) -> dict[str, Any]:
        self._history.is_ahead = True
        return _shown(request, "KeyboardInterrupt", "The cell was stopped before it began.")


def _explained(error: Exception) -> str:
    """The message of one of langcode's own errors. Any other is a fault, and needs its traceback."""
    return str(error) if isinstance(error, LangcodeError) else "".join(traceback.format_exception(error))


def _failure(name: str, text: str) -> dict[str, Any]:
    return {"status": "error", "ename": name, "evalue": text, "traceback": text.splitlines()}


def _shown(request: NotebookRequest, name: str, text: str) -> dict[str, Any]:
    """Show an error as the cell's output, and return the content of its reply."""
    reply = _failure(name, text)
    request.publish("error", {key: reply[key] for key in ("ename", "evalue", "traceback")})
    return reply


def _unsupported(request: Incoming) -> dict[str, Any]:
    return _failure("UsageError", f"The langcode kernel does not support {request.kind}.")
