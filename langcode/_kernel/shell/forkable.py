"""langcode's own kernel: ipykernel's kernel and shell, run on a single thread so that the process can be forked.

A stock ipykernel has nine threads, for its debugger, its subshells and its output. This kernel has none of
those. It is built once, in a template, and each fork only has to be connected to the host.
`_kernel/forking/lifecycle.py` does that, and passes each request to `ForkableKernel`.
"""

from __future__ import annotations

import asyncio
import atexit
import base64
import contextlib
import json
import logging
import os
import select
import selectors
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.profiledir import ProfileDir
from jupyter_client.jsonutil import json_default
from jupyter_client.session import Session
from traitlets.config import Config

from . import shortcuts
from .additions import Additions, error_message
from .front_requests import FrontRequests
from .interactive import RELAYED
from .output import OutputPipe, TextStream
from .sockets import Sockets

_ECHOED_CHARS = 1000
"""How much of a cell's code is repeated in the `execute_input` message."""
_ENCODER = json.JSONEncoder(default=json_default)
_PLAIN_SIGNAL = sys.modules["_signal"]
"""`signal` without its slow conversions to enums, for the calls that follow every cell."""
_RAISE_INTERRUPT = compile("raise KeyboardInterrupt", __file__, "exec")


def _new_loop() -> asyncio.AbstractEventLoop:
    # The default selector is epoll, whose state a fork would share with its parent. poll() keeps no state, so a
    # checkpoint can keep pending tasks.
    return asyncio.SelectorEventLoop(selectors.PollSelector())


class EventLoop:
    """The kernel's asyncio loop, and its handler for interrupts.

    The loop runs between cells, for background tasks, and during cells that use top-level `await`. Other cells
    run outside it, as a script does, so they can call `asyncio.run`.
    """

    def __init__(self) -> None:
        self.loop: Any = _new_loop()
        self._awaiting: asyncio.Future[Any] | None = None
        self._in_cell = False
        self._code_depth = 0
        self._interrupt_pending = False
        self.code_was_reached = False

    @property
    def descriptors(self) -> list[int]:
        """The two ends of the socket pair that asyncio uses to wake the loop."""
        return [] if self.loop.is_closed() else [self.loop._ssock.fileno(), self.loop._csock.fileno()]

    @property
    def has_work(self) -> bool:
        """Whether background tasks or callbacks are waiting, which would run between requests."""
        loop = self.loop
        return not loop.is_closed() and bool(
            loop._ready or loop._scheduled or len(loop._selector.get_map()) != 1
        )

    def detach_from_parent(self) -> None:
        """In a fork, replace the loop's socket pair, so that the parent process cannot take its wake-ups."""
        for fresh, descriptor in zip(socket.socketpair(), self.descriptors):
            with fresh:
                fresh.setblocking(False)
                os.dup2(fresh.fileno(), descriptor, inheritable=False)

    def _usable_loop(self) -> Any:
        """Return the loop and make it the current one. If a cell has closed it, make a new one."""
        if self.loop.is_closed():
            self.loop = _new_loop()
        asyncio.set_event_loop(self.loop)  # A cell's `asyncio.run` leaves no current loop.
        return self.loop

    def idle(self, descriptors: Sequence[int]) -> set[int]:
        """Run background tasks until one of the descriptors is readable, and return the readable ones."""
        try:
            return self._idle(self._usable_loop(), descriptors)
        except BaseException:  # A task or a signal handler from an earlier cell raised it.
            return set()

    def _idle(self, loop: Any, descriptors: Sequence[int]) -> set[int]:
        if not self.has_work:
            # There are no background tasks, so we wait without the loop, which is quicker to wake from.
            poller = select.poll()
            for descriptor in (*descriptors, loop._ssock.fileno()):
                poller.register(descriptor, select.POLLIN)
            readable = {descriptor for descriptor, _ in poller.poll()}
            if loop._ssock.fileno() not in readable:
                return readable
        readable = set()

        def wake(descriptor: int) -> None:
            readable.add(descriptor)
            loop.stop()

        try:
            for descriptor in descriptors:
                loop.add_reader(descriptor, wake, descriptor)
            loop.run_forever()
        finally:
            for descriptor in descriptors:
                loop.remove_reader(descriptor)
        return readable

    def run(self, cell: Coroutine[Any, Any, Any]) -> Any:
        """Run a cell that uses top-level `await`. IPython calls this as its `loop_runner`."""
        loop = self._usable_loop()
        task = self._awaiting = loop.create_task(cell)
        try:
            while not task.done():
                try:
                    loop.run_until_complete(task)
                except (KeyboardInterrupt, SystemExit):  # Another task raised this, which stopped the loop.
                    task.cancel()
                except RuntimeError:
                    if loop.is_running() or loop.is_closed():
                        raise
            return task.result()
        finally:
            self._awaiting = None

    def ignore_interrupts(self) -> None:
        """Ignore interrupts until the next cell. This also removes any SIGINT handler that a cell installed."""
        self._in_cell = False
        _PLAIN_SIGNAL.signal(signal.SIGINT, self._on_interrupt)
        _PLAIN_SIGNAL.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    def accept_interrupts(self) -> None:
        self._usable_loop()
        self._code_depth, self._interrupt_pending, self._in_cell = 0, False, True
        self.code_was_reached = False

    @contextlib.contextmanager
    def running_code(self) -> Iterator[bool]:
        """Mark the time in which the cell's own code runs. Yields True if an interrupt is already waiting."""
        self._code_depth += 1
        self.code_was_reached = True
        due, self._interrupt_pending = self._interrupt_pending, False
        try:
            yield due
        finally:
            self._code_depth -= 1

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if not self._in_cell:
            return
        if not self._code_depth and not self._interrupt_pending:
            # IPython's own code is running, and an exception could leave it half done. So the interrupt waits
            # for the cell's code. A second interrupt does not wait.
            self._interrupt_pending = True
        elif self._awaiting is not None and self.loop.is_running() and not asyncio.current_task(self.loop):
            self.loop.call_soon_threadsafe(self._awaiting.cancel)
        else:
            raise KeyboardInterrupt


class _PipePublisher(Session):
    """A jupyter_client session that writes iopub messages to the host's pipe.

    They also go to the iopub socket if another client has subscribed. Other messages are sent as usual.
    """

    pipe: OutputPipe
    sockets: Sockets
    carries_comms = False
    """Whether to include a comm message's metadata and buffers, which only a page with widgets needs."""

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
            short_message = {
                "msg_type": message.get("msg_type") or message["header"]["msg_type"],
                "parent_header": {"msg_id": message["parent_header"].get("msg_id")},
                "content": message["content"],
            }
            if self.carries_comms and short_message["msg_type"].startswith("comm_"):
                short_message["metadata"] = kwargs.get("metadata") or {}
                short_message["buffers"] = [bytes(buffer) for buffer in kwargs.get("buffers") or ()]
            self.pipe.write_message(_ENCODER.encode(short_message).encode())
            if self.pipe.echo is not None:
                self.broadcast(msg_or_type, content, parent, *args, **kwargs)
        return message

    def broadcast(self, *args: Any, **kwargs: Any) -> None:
        with self.sockets.lock:
            super().send(self.sockets.by_name["iopub"], *args, **kwargs)


class HeadlessShell(ZMQInteractiveShell):
    """ipykernel's shell, without GUI event loops, and with our handling of interrupts."""

    event_loop: EventLoop

    def enable_gui(self, gui: object = None) -> None:
        """Do nothing. This kernel opens no windows, and inline plots need no GUI event loop."""

    def init_environment(self) -> None:
        """Turn off pagers. ipykernel would also force colour on, which clutters the output of subprocesses."""
        os.environ.update(PAGER="cat", GIT_PAGER="cat")

    async def run_code(self, code_obj: Any, result: Any = None, *, async_: bool = False) -> Any:
        with self.event_loop.running_code() as interrupted:
            if interrupted:
                code_obj, async_ = _RAISE_INTERRUPT, False
            return await super().run_code(code_obj, result, async_=async_)  # type: ignore[no-untyped-call]


class ForkableKernel:
    """Answers Jupyter requests, from the host's link or from the sockets that it was last given."""

    def __init__(self, profile_folder: str) -> None:
        self.pipe = OutputPipe()
        self.event_loop = EventLoop()
        self.explain: Callable[[BaseException | None], str] | None = None
        """In a sandbox, this takes a cell's error (or None) and returns a hint to print after the cell."""
        self._original_streams = sys.stdout, sys.stderr
        sys.stdout = sys.__stdout__ = TextStream(self.pipe, "stdout")  # type: ignore[misc,assignment]
        sys.stderr = sys.__stderr__ = TextStream(self.pipe, "stderr")  # type: ignore[misc,assignment]
        # A history of signatures would be trimmed with the cells' own `random`, and so change their numbers.
        self._session = _PipePublisher(check_pid=False, digest_history_size=0)
        self._session.pipe = self.pipe
        self.kernel = self._build_kernel(profile_folder)
        self.shell = self.kernel.shell
        self.shell.event_loop = self.event_loop
        # This wraps the fork of a checkpoint while no other thread can run. The code in `changes/` sets it.
        self.shell.around_checkpoint = contextlib.nullcontext
        self.shell.loop_runner = self.event_loop.run
        atexit.unregister(self.shell.atexit_operations)
        self.additions = Additions(self.shell)
        self.front_requests = FrontRequests(self) if self.additions.interactive else None
        self._session.carries_comms = self.front_requests is not None
        shortcuts.install(self.shell)
        self._own_hooks = self._hooks()
        self.event_loop.ignore_interrupts()

    def _build_kernel(self, profile_folder: str) -> Any:
        config = Config()
        config.HistoryManager.enabled = False
        config.HistoryManager.hist_file = ":memory:"
        config.InteractiveShell.ipython_dir = profile_folder
        log = logging.Logger("ipykernel", logging.CRITICAL)
        # This keeps ipykernel from importing its debugger, which takes a third of its import time.
        sys.modules["debugpy"] = None  # type: ignore[assignment]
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

    def _hooks(self) -> list[object]:
        """Return what IPython calls for every cell, to which an extension such as autoreload may add."""
        shell = self.shell
        lists = (
            *shell.events.callbacks.values(),
            shell.input_transformers_cleanup,
            shell.input_transformers_post,
        )
        return [hook for hooks in (*lists, shell.ast_transformers) for hook in hooks]

    def rehearse(self) -> None:
        """Run an empty cell and leave no trace of it, so that the first real cell is quick.

        In a template, this fills caches. In a fork, it makes Linux copy the memory pages that every cell writes
        to.
        """
        compiler, content = self.shell.compile, {"code": "None", "store_history": False}
        request = self._session.msg("execute_request", content, metadata={"langcode": {"stdin": None}})
        name_source, compiler.get_code_name = compiler.get_code_name, lambda *_: "<rehearsal>"
        try:
            with open(os.devnull, "wb", buffering=0) as nothing:
                self.pipe.connect(nothing.fileno(), b"")
                if self.front_requests is None:  # An interactive kernel's first request loads the profile.
                    self.handle_from_host(json.loads(_ENCODER.encode(request)))
                self.shell.display_formatter.format(len(self.shell.transform_cell("1 + 1")))
        finally:
            compiler.get_code_name = name_source
            self.pipe.disconnect()

    def enter_folder(self, folder: str) -> None:
        """Make this the working folder. Its modules can be imported, but do not hide the standard library's."""
        os.chdir(folder)
        self.additions.folder = folder
        self.shell.history_manager.dir_hist[:] = [Path(folder)]
        if "" not in sys.path:
            sites = [index for index, entry in enumerate(sys.path) if entry.endswith("-packages")]
            sys.path.insert(sites[0] if sites else len(sys.path), "")

    def connect(self, sockets: Sockets | None) -> None:
        """Use these ZeroMQ sockets from now on, or none. A new kernel has none."""
        self.kernel.stdin_socket = sockets and sockets.by_name["stdin"]
        if sockets is not None:
            self._session.sockets, self._session.key = sockets, sockets.key

    def handle_from_host(self, request: dict[str, Any]) -> None:
        """Answer a request that came over the link. The reply goes through the pipe, after the output."""
        if "buffers" in request:
            request["buffers"] = [memoryview(base64.b64decode(buffer)) for buffer in request["buffers"]]
        self._dispatch(None, [], {**request, "msg_type": request["header"]["msg_type"]})

    def handle(self, channel: str, frames: list[bytes]) -> None:
        """Answer a message that arrived on one of the ZeroMQ sockets."""
        socket = self._session.sockets.by_name[channel]
        if channel == "hb":
            socket.send_multipart(frames)
        elif channel == "iopub":  # A client has subscribed (1) or unsubscribed (0).
            self.pipe.echo = self._echo if frames[0][:1] == b"\x01" else None
        else:
            try:
                idents, parts = self._session.feed_identities(frames)
                request = self._session.deserialize(parts)
            except (ValueError, TypeError, LookupError):  # The message is malformed, or wrongly signed.
                return
            self._dispatch(socket, idents, request)

    def _echo(self, name: str, data: bytes) -> None:
        content = {"name": name, "text": data.decode(errors="replace")}
        self._session.broadcast("stream", content, self.kernel.get_parent("shell"))

    def _publish(self, kind: str, content: dict[str, Any], request: dict[str, Any]) -> None:
        self._session.send(self.pipe, kind, content, request)

    def _dispatch(self, socket: Any, idents: list[bytes], request: dict[str, Any]) -> None:
        """Handle a request, between a "busy" and an "idle" status. `socket` is None if it came over the link."""
        kind = request["msg_type"]
        self.kernel.set_parent(idents, request, "shell")
        self._publish("status", {"execution_state": "busy"}, request)
        if self.front_requests is not None and RELAYED in request["metadata"]:
            with self.additions.around_cell(request):
                self.front_requests.answer(request)
        elif socket is None:
            self._publish("execute_reply", self._execute(request), request)
        elif kind == "execute_request":
            # The content is encoded here, because the session's own encoder fails on a lone surrogate.
            reply = _ENCODER.encode(self._execute(request)).encode()
            self._session.send(socket, "execute_reply", reply, request, ident=idents)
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
        """Run the cell in an `execute_request`, and return the content of the reply."""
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
        if not self.pipe.is_ours:
            # The cell called `os.fork()`, and this is the child. It exits, as it would at the end of a script.
            os._exit(int(error_message(error) != "0") if error is not None else 0)
        ran_nothing = not self.event_loop.code_was_reached  # As after a syntax error, or a cell of comments.
        if error is not None and ran_nothing:
            self._exit_if_broken()
        if self.explain is not None and not silent:
            with contextlib.suppress(Exception):  # The cell may have patched a function that `explain` uses.
                self.pipe.write_stream("stderr", self.explain(error).encode())
        reply = {"status": "ok", "execution_count": count, "user_expressions": expressions}
        reply["payload"] = shell.payload_manager.read_payload()
        shell.payload_manager.clear_payload()
        if ran_nothing and self._hooks() == self._own_hooks:
            reply["ran_nothing"] = True
        if error is not None:
            reply.update(
                status="error", ename=type(error).__name__, evalue=error_message(error), traceback=[]
            )
        return reply

    def _exit_if_broken(self) -> None:
        """Exit if even an empty cell fails, so that the host starts a new kernel.

        That happens when an earlier cell has patched or deleted something that IPython needs.
        """
        with contextlib.suppress(BaseException):
            if self.shell.run_cell("None").success:
                return
        self.pipe.write_stream("stderr", b"An earlier cell has left this kernel unable to run code.\n")
        os._exit(1)

    def finalize(self) -> None:
        """Run exit handlers and release the variables, as Python does when a script ends."""
        with contextlib.suppress(Exception):
            atexit._run_exitfuncs()
            self.shell.user_ns.clear()
