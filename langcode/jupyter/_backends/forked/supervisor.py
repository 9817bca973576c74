"""The host's side of a supervisor, the process that owns all kernels (`_kernel/process/supervisor.py`).

The host starts one supervisor for all its unconfined kernels, when the first is needed. Each sandbox has another.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

import anyio

from langcode._kernel.process import tags
from langcode._kernel.process.supervisor import Supervisor
from langcode._support import launching
from langcode._support.loops import core
from langcode.errors import KernelError
from langcode.jupyter._backends.forked.link import HostLink, OutputTail
from langcode.jupyter._backends.local.process import (
    Ending,
    describe_failed_start,
    host_exit,
)

P = ParamSpec("P")

_ANSWER_SECONDS = 10


class SupervisedProcess:
    """A `Process` that a supervisor owns.

    A new object has only a tag (see `_kernel/process/tags.py`). It gets a real process from `spawn`, or from
    `adopt` after another process has forked.
    """

    def __init__(self, supervisor: SupervisorClient) -> None:
        self.supervisor = supervisor
        self.tag = tags.new()
        self.ended: asyncio.Future[Ending] = core.loop.create_future()
        self._output: OutputTail | None = None

    async def spawn(
        self,
        argv: Sequence[str],
        env: dict[str, str],
        cwd: str,
        link: HostLink | None = None,
        on_output: Callable[[str], None] | None = None,
    ) -> None:
        """Start a program, with `link` as its standard input. Raises `KernelError` if it cannot be run."""
        self._output = OutputTail(on_output)
        descriptors = [self._output.far_end, *([link.far_end] if link else [])]
        answer = self._ask(Supervisor.spawn, argv=list(argv), env=env, cwd=cwd, descriptors=descriptors)
        os.close(self._output.far_end)
        if link is not None:
            link.close_far_end()
        if error := await asyncio.shield(answer):
            raise KernelError(f"{argv[0]} could not be started: {error}")

    def spawn_in_namespace_of(self, pid: int, argv: Sequence[str], stdin: int) -> None:
        """Start a program in the user namespace of process `pid`, and do not wait for it.

        If the program cannot be started, the only sign is that the supervisor closes its copy of `stdin`.
        """
        with open(os.devnull, "wb", buffering=0) as devnull:
            descriptors = [devnull.fileno(), stdin]
            self._ask(
                Supervisor.spawn, argv=list(argv), env={}, cwd="/", descriptors=descriptors, namespace_of=pid
            )

    def remove_afterwards(self, folders: list[str]) -> None:
        """Have these empty folders removed when the process has ended, even if the host is killed."""
        self._ask(Supervisor.remove_afterwards, folders=folders)

    def adopt(self, pid: int) -> None:
        """Tell the supervisor the id of the fork that has given itself this object's tag."""
        self._ask(Supervisor.adopt, pid=pid)

    def limit_memory(self, memory_bytes: int) -> None:
        self._ask(Supervisor.limit_memory, memory_bytes=memory_bytes)

    async def interrupt(self) -> None:
        await asyncio.shield(self._ask(Supervisor.send_signal, number=signal.SIGINT))

    def resume(self) -> None:
        """Send SIGCONT, in case something has stopped the process."""
        self._ask(Supervisor.send_signal, number=signal.SIGCONT)

    def kill(self) -> None:
        """Kill the process and its descendants, without waiting for them to go."""
        if not self.ended.done():
            self._ask(Supervisor.kill)

    async def end(self) -> None:
        self.kill()
        with anyio.move_on_after(_ANSWER_SECONDS, shield=True):
            await asyncio.shield(self.ended)

    async def explain_failure(self) -> str:
        await asyncio.wait([self.ended], timeout=1)
        return describe_failed_start(self.ended, self._output.text() if self._output else "")

    def _ask(
        self, method: Callable[Concatenate[Supervisor, int, P], None], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[str | None]:
        """Like `SupervisorClient.ask`, for a method whose first argument is this process's tag."""
        if not self.ended.done():
            self.supervisor.processes[self.tag] = self
        return self.supervisor.ask(method, self.tag, *args, **kwargs)

    def on_end(self, ending: Ending) -> None:
        """Record how the process ended. Only `SupervisorClient` calls this."""
        del self.supervisor.processes[self.tag]
        if self._output is not None:
            self._output.text()  # Reads the last output before the pipe is closed.
            self._output.close()
        self.ended.set_result(ending)


class SupervisorClient:
    """The host's connection to one supervisor. Whoever makes this object also starts the supervisor's process.

    Attributes:
        folder: A folder for sockets and scratch files, which the host and this supervisor's processes can write.
        link: The link to the supervisor.
        processes: The processes whose end the supervisor has yet to report, by tag.
    """

    def __init__(self, folder: str, link: HostLink) -> None:
        self.folder, self.link = folder, link
        link.on_message = self._on_message
        self.processes: dict[int, SupervisedProcess] = {}
        self._answers: dict[int, asyncio.Future[str | None]] = {}
        self._ids = itertools.count(1)

    @property
    def is_alive(self) -> bool:
        return self.link.is_open

    def new_process(self) -> SupervisedProcess:
        return SupervisedProcess(self)

    def spawned_process(self, tag: int) -> SupervisedProcess:
        """Return an object for a process that the supervisor was told to start before this client was made."""
        process = self.processes[tag] = SupervisedProcess(self)
        process.tag = tag
        return process

    def ask(
        self, method: Callable[Concatenate[Supervisor, P], None], /, *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[str | None]:
        """Call a method in the supervisor. The future's result is None, or the text of the error if it failed.

        Arguments travel as JSON, except that the method gets its own copies of the keyword argument `descriptors`.
        """
        number = next(self._ids)
        answer = self._answers[number] = core.loop.create_future()
        if self.link.is_open:
            timer = core.loop.call_later(_ANSWER_SECONDS, self._give_up_soon, answer)
            answer.add_done_callback(lambda _: timer.cancel())
            request: dict[str, Any] = {"id": number, "op": method.__name__, "args": args, "kwargs": kwargs}
            self.link.send(request, request["kwargs"].get("descriptors", ()))
        else:
            self._on_message(None)
        return answer

    def _give_up_soon(self, answer: asyncio.Future[str | None]) -> None:
        """Treat the supervisor as dead unless it answers within a second period.

        The first period may have passed only because the host itself was suspended, as by Ctrl-Z.
        """
        core.loop.call_later(_ANSWER_SECONDS, lambda: None if answer.done() else self.link.close())

    def _on_message(self, message: dict[str, Any] | None) -> None:
        if message is None:  # The supervisor has died, so the host must kill its processes.
            if self.processes:
                with contextlib.suppress(OSError):  # The host may be out of descriptors.
                    tags.kill(set(self.processes))
            for process in list(self.processes.values()):
                process.on_end(Ending(None))
            while self._answers:
                self._answers.popitem()[1].set_result("the supervisor of local kernels has ended")
        elif message.get("ended") in self.processes:
            ending = Ending(message["code"], message["over_limit"], message["cause"])
            self.processes[message["ended"]].on_end(ending)
        elif message.get("id") in self._answers:
            self._answers.pop(message["id"]).set_result(message.get("error"))


class _HostSupervisor:
    """Starts the supervisor of the host's unconfined kernels, replaces it if it dies, and ends it at exit."""

    def __init__(self) -> None:
        self._client: SupervisorClient | None = None
        self._folder: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._inherited: list[SupervisorClient] = []
        """In a fork of the host, the parent's clients. Finalizing them could disturb the parent's event loop."""

    async def connect(self) -> SupervisorClient:
        """Return the host's supervisor once it is running. Raises `KernelError` if it cannot be started."""
        if self._client is None or not self._client.is_alive:
            with host_exit.postponed():
                self._client = self._launch()
        client = self._client
        if await asyncio.shield(client.link.first) is None:
            raise KernelError(
                f"The supervisor of local kernels ended as soon as {sys.executable} had started it."
            )
        return client

    def _launch(self) -> SupervisorClient:
        if launching.early_supervisors:
            self._process, self._folder, near = launching.early_supervisors.pop()
            return SupervisorClient(self._folder, HostLink(near=near))
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        if self._folder is None or not os.path.isdir(self._folder):
            self._folder = launching.make_private_folder()
        link = HostLink()
        try:
            self._process = launching.start_supervisor(self._folder, link.far_end)
        finally:
            link.close_far_end()
        return SupervisorClient(self._folder, link)

    def close_at_exit(self) -> None:
        """Have the supervisor kill every process, wait briefly for it, and remove the private folder."""
        host_exit.begin()
        if self._client is not None and self._process is not None:
            self._client.link.hang_up()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(3)
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def disown(self) -> None:
        """In a fork of the host, let go of the parent's supervisor, without ending it or keeping it alive."""
        if self._client is not None and self._process is not None:
            self._client.link.close_in_fork()
            self._process.returncode = 0  # Otherwise `Popen` would warn that its child is still running.
            self._inherited.append(self._client)
        self._client = self._folder = self._process = None


_host = _HostSupervisor()
host_supervisor = _host.connect
atexit.register(_host.close_at_exit)
os.register_at_fork(after_in_child=_host.disown)
