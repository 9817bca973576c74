"""ipykernel's kernel and shell, driven from one thread so that the process can be forked.

Stock ipykernel's nine threads serve its debugger, subshells and output buffering. Here there are none, and
the kernel is built once, in a template, and only connected to the host after each fork.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.profiledir import ProfileDir
from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session
from traitlets.config import Config

from . import tracebacks, wire
from .additions import Additions
from .eventloop import EventLoop
from .output import OutputPipe, TextStream
from .sockets import Sockets

_ECHOED_CHARS = 1000
_ENCODER = json.JSONEncoder(default=json_default)
_RAISE_INTERRUPT = compile("raise KeyboardInterrupt", __file__, "exec")


class _PipePublisher(Session):
    """Sends what is published to the host's pipe, and to the iopub socket if anyone has subscribed."""

    pipe: OutputPipe
    sockets: Sockets

    def send(
        self,
        stream: Any,
        msg_or_type: Any,
        content: Any = None,
        parent: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if stream is not self.pipe:
            return super().send(stream, msg_or_type, content, parent, *args, **kwargs)
        message = msg_or_type
        if isinstance(message, str):
            parent = parent or {}
            message = {"msg_type": message, "parent_header": parent.get("header", parent), "content": content}
        if self.pipe.is_ours:
            brief = {
                "msg_type": message.get("msg_type") or message["header"]["msg_type"],
                "parent_header": {"msg_id": message["parent_header"].get("msg_id")},
                "content": message["content"],
            }
            self.pipe.write_message(_ENCODER.encode(brief).encode())
            if self.pipe.echo is not None:
                self.broadcast(msg_or_type, content, parent, *args, **kwargs)
        return message

    def broadcast(self, *args: Any, **kwargs: Any) -> None:
        with self.sockets.lock:
            super().send(self.sockets.by_name["iopub"], *args, **kwargs)


class HeadlessShell(ZMQInteractiveShell):
    event_loop: EventLoop

    def enable_gui(self, gui: object = None) -> None:
        """There is no screen, and inline plots need no loop."""

    def init_environment(self) -> None:
        """ipykernel also forces colour on, which ends up in what cells capture from subprocesses."""
        os.environ.update(PAGER="cat", GIT_PAGER="cat")

    async def run_code(self, code_obj: Any, result: Any = None, *, async_: bool = False) -> Any:
        with self.event_loop.running_code() as interrupted:
            if interrupted:
                code_obj, async_ = _RAISE_INTERRUPT, False
            return await super().run_code(code_obj, result, async_=async_)  # type: ignore[no-untyped-call]


class ForkableKernel:
    """All that a checkpoint keeps. It answers Jupyter requests on whichever sockets it was last given."""

    def __init__(self, profile_folder: str) -> None:
        self.pipe = OutputPipe()
        self.event_loop = EventLoop()
        self.explain: Callable[[BaseException | None], str] | None = None
        """Gives a line to print after a cell, from the cell's error if it had one."""
        self._original_streams = sys.stdout, sys.stderr
        sys.stdout = sys.__stdout__ = TextStream(self.pipe, "stdout")  # type: ignore[misc,assignment]
        sys.stderr = sys.__stderr__ = TextStream(self.pipe, "stderr")  # type: ignore[misc,assignment]
        self._session = _PipePublisher(check_pid=False)
        self._session.pipe = self.pipe
        self.kernel = self._build_kernel(profile_folder)
        self.shell = self.kernel.shell
        self.shell.event_loop = self.event_loop
        self.shell.loop_runner = self.event_loop.run
        atexit.unregister(self.shell.atexit_operations)
        self.additions = Additions(self.shell)
        self.event_loop.ignore_interrupts()

    def _build_kernel(self, profile_folder: str) -> Any:
        config = Config()
        config.HistoryManager.enabled = False
        config.HistoryManager.hist_file = ":memory:"
        config.InteractiveShell.ipython_dir = profile_folder
        log = logging.Logger("ipykernel", logging.CRITICAL)
        sys.modules["debugpy"] = None  # type: ignore[assignment]  # A third of ipykernel's import time.
        try:
            return IPythonKernel.instance(
                config=config,
                session=self._session,
                iopub_socket=self.pipe,
                shell_class=HeadlessShell,
                profile_dir=ProfileDir.create_profile_dir(profile_folder),
                log=log,
            )
        finally:
            del sys.modules["debugpy"]

    def rehearse(self) -> None:
        """Go through a cell and leave no trace, so that the first real one is quick.

        In a template this fills caches. In a fork it copies the pages that every cell writes.
        """
        compiler, content = self.shell.compile, {"code": "None", "store_history": False}
        request = wire.compose("", "execute_request", content, {"langcode": {"stdin": None}})
        name_source, compiler.get_code_name = compiler.get_code_name, lambda *_: "<rehearsal>"
        try:
            with open(os.devnull, "wb", buffering=0) as nothing:
                self.pipe.connect(nothing.fileno(), b"")
                self.handle_from_host(json.loads(json.dumps(request)))
                self.shell.display_formatter.format(len(self.shell.transform_cell("1 + 1")))
        finally:
            compiler.get_code_name = name_source
            self.pipe.disconnect()

    def enter_folder(self, folder: str) -> None:
        """The folder's modules can be imported, but do not hide the standard library's."""
        os.chdir(folder)
        self.additions.folder = folder
        self.shell.history_manager.dir_hist[:] = [Path(folder)]
        if "" not in sys.path:
            sites = [index for index, entry in enumerate(sys.path) if entry.endswith("-packages")]
            sys.path.insert(sites[0] if sites else len(sys.path), "")

    def connect(self, sockets: Sockets | None) -> None:
        """Use these sockets from now on. A new kernel has none."""
        self.kernel.stdin_socket = sockets and sockets.by_name["stdin"]
        if sockets is not None:
            self._session.sockets, self._session.key = sockets, sockets.key

    def handle_from_host(self, request: dict[str, Any]) -> None:
        """Answer an `execute_request` that came over the link. The reply follows the output through the pipe."""
        self._dispatch(None, [], {**request, "msg_type": "execute_request"})

    def handle(self, channel: str, frames: list[bytes]) -> None:
        """Answer what came on one of the sockets."""
        socket = self._session.sockets.by_name[channel]
        if channel == "hb":
            socket.send_multipart(frames)
        elif channel == "iopub":
            self.pipe.echo = self._echo if frames[0][:1] == b"\x01" else None
        else:
            try:
                idents, request = wire.unpack(self._session.sockets.key, frames)
            except (ValueError, TypeError, KeyError):  # Unsigned or malformed.
                return
            self._dispatch(socket, idents, request)

    def _echo(self, name: str, data: bytes) -> None:
        content = {"name": name, "text": data.decode(errors="replace")}
        self._session.broadcast("stream", content, self.kernel.get_parent("shell"))

    def _publish(self, kind: str, content: dict[str, Any], request: dict[str, Any]) -> None:
        self._session.send(self.pipe, kind, content, request)

    def _dispatch(self, socket: Any, idents: list[bytes], request: dict[str, Any]) -> None:
        kind = request["msg_type"]
        self.kernel.set_parent(idents, request, "shell")
        self._publish("status", {"execution_state": "busy"}, request)
        if socket is None:
            self._publish("execute_reply", self._execute(request), request)
        elif kind == "execute_request":
            reply = wire.compose(
                self._session.session, "execute_reply", self._execute(request), parent=request
            )
            socket.send_multipart([*idents, *wire.pack(self._session.sockets.key, reply, _ENCODER)])
        elif kind == "shutdown_request":
            raise SystemExit
        elif kind in self.kernel.shell_handlers:
            try:
                pending = self.kernel.shell_handlers[kind](socket, idents, request)
                if pending is not None:
                    self.event_loop.run(pending)
            except Exception:
                traceback.print_exc()
        self._publish("status", {"execution_state": "idle"}, request)

    def _execute(self, request: dict[str, Any]) -> dict[str, Any]:
        shell, content = self.shell, request["content"]
        code, silent, count = content["code"], content.get("silent", False), shell.execution_count
        expressions: dict[str, Any] = {}
        self.kernel._forward_input(content.get("allow_stdin", False))
        with self.additions.around_cell(request):
            try:
                try:
                    self.event_loop.accept_interrupts()
                    if not silent:
                        self._publish(
                            "execute_input", {"code": code[:_ECHOED_CHARS], "execution_count": count}, request
                        )
                    outcome = shell.run_cell(code, content.get("store_history", not silent), silent)
                    error = (
                        outcome.error_in_exec
                        if outcome.error_before_exec is None
                        else outcome.error_before_exec
                    )
                    if outcome.success and content.get("user_expressions"):
                        with self.event_loop.running_code():
                            expressions = shell.user_expressions(content["user_expressions"])
                finally:
                    self.event_loop.ignore_interrupts()
            except BaseException as escaped:
                error = escaped
                self.event_loop.ignore_interrupts()
        self.kernel._restore_input()
        if not self.pipe.is_ours:  # The child of a cell's own `os.fork()`, at the end of its program.
            os._exit(int(tracebacks.describe(error) != "0") if error is not None else 0)
        if error is not None and not self.event_loop.code_was_reached:
            self._check_health()
        if self.explain is not None and not silent:
            with contextlib.suppress(Exception):  # The cell may have patched what it calls.
                self.pipe.write_stream("stderr", self.explain(error).encode())
        reply = {"status": "ok", "execution_count": count, "user_expressions": expressions}
        reply["payload"] = shell.payload_manager.read_payload()
        shell.payload_manager.clear_payload()
        if error is not None:
            reply.update(
                status="error", ename=type(error).__name__, evalue=tracebacks.describe(error), traceback=[]
            )
        return reply

    def _check_health(self) -> None:
        """A cell can break what IPython needs to run any other. A new kernel is then the only cure."""
        with contextlib.suppress(BaseException):
            if self.shell.run_cell("None").success:
                return
        self.pipe.write_stream("stderr", b"An earlier cell has left this kernel unable to run code.\n")
        os._exit(1)

    def finalize(self) -> None:
        """What Python does at exit that a cell could be counting on."""
        with contextlib.suppress(Exception):
            atexit._run_exitfuncs()
            self.shell.user_ns.clear()
