"""The host's side of a supervisor (`_kernel/process/supervisor.py`), and of the processes that it owns."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anyio

from langcode._kernel.process import tags
from langcode._support.loops import core
from langcode.errors import KernelError
from langcode.jupyter._backends.forked.link import HostLink, OutputTail
from langcode.jupyter._backends.local.process import Ending

LAUNCHER = str(Path(tags.__file__).parents[1] / "launch.py")

_ANSWER_SECONDS = 10


class SupervisedProcess:
    """A `Process` that a supervisor owns. It exists once it has been spawned, or forked and adopted."""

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
        """Start a program, with the link as its standard input. Raises `KernelError` if it cannot be run."""
        self._output = OutputTail(on_output)
        descriptors = [self._output.far_end, *([link.far_end] if link else [])]
        answer = self._ask("spawn", descriptors, argv=argv, env=env, cwd=cwd)
        os.close(self._output.far_end)
        if link is not None:
            link.close_far_end()
        if error := await asyncio.shield(answer):
            raise KernelError(f"{argv[0]} could not be started: {error}")

    def spawn_beside(self, pid: int, argv: Sequence[str], connection: int) -> None:
        """Start a program in another process's user namespace, and do not wait. A failure closes `connection`."""
        with open(os.devnull, "wb", buffering=0) as nothing:
            self._ask("spawn", [nothing.fileno(), connection], argv=argv, env={}, cwd="/", beside=pid)

    def remove_afterwards(self, folders: list[str]) -> None:
        """Have these empty folders removed when the process has ended, even if the host is killed."""
        self._ask("remove_afterwards", folders=folders)

    def adopt(self, pid: int) -> None:
        """Name the fork that has taken this process's tag."""
        self._ask("adopt", pid=pid)

    def limit_memory(self, memory_bytes: int) -> None:
        self._ask("limit", memory_bytes=memory_bytes)

    async def interrupt(self) -> None:
        await asyncio.shield(self._ask("signal", number=signal.SIGINT))

    def resume(self) -> None:
        """Undo a SIGSTOP."""
        self._ask("signal", number=signal.SIGCONT)

    def kill(self) -> None:
        if not self.ended.done():
            self._ask("kill")

    async def end(self) -> None:
        self.kill()
        with anyio.move_on_after(_ANSWER_SECONDS, shield=True):
            await asyncio.shield(self.ended)

    async def explain_failure(self) -> str:
        await asyncio.wait([self.ended], timeout=1)
        ending = self.ended.result() if self.ended.done() else "stopped answering"
        said = self._output.text() if self._output else ""
        return f"{ending} before it was ready" + (f". It said:\n{said}" if said else ".")

    def _ask(self, op: str, descriptors: Sequence[int] = (), **arguments: Any) -> asyncio.Future[str | None]:
        if not self.ended.done():
            self.supervisor.processes[self.tag] = self
        return self.supervisor.ask({"op": op, "tag": self.tag, **arguments}, descriptors)

    def on_end(self, ending: Ending) -> None:
        """For the supervisor to call."""
        del self.supervisor.processes[self.tag]
        if self._output is not None:
            self._output.text()
            self._output.close()
        self.ended.set_result(ending)


class SupervisorClient:
    """The host has one supervisor for all its plain kernels, and each sandbox has another.

    Attributes:
        folder: For sockets and scratch files. The host and this supervisor's processes can both write it.
        link: Its far end is for the supervisor's process, which the creator starts.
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

    def ask(self, request: dict[str, Any], descriptors: Sequence[int]) -> asyncio.Future[str | None]:
        """Send a request. The answer is an error's text, or None."""
        number = next(self._ids)
        answer = self._answers[number] = core.loop.create_future()
        if self.link.is_open:
            timer = core.loop.call_later(_ANSWER_SECONDS, self._give_up, answer)
            answer.add_done_callback(lambda _: timer.cancel())
            self.link.send({"id": number, **request}, descriptors)
        else:
            self._on_message(None)
        return answer

    def _give_up(self, answer: asyncio.Future[str | None]) -> None:
        # A second look, since it may be the host that has stood still, as a suspended job does.
        core.loop.call_later(_ANSWER_SECONDS, lambda: None if answer.done() else self.link.close())

    def _on_message(self, message: dict[str, Any] | None) -> None:
        if message is None:
            if self.processes:
                with contextlib.suppress(OSError):  # The host may be out of descriptors.
                    tags.kill(set(self.processes))
            for process in list(self.processes.values()):
                process.on_end(Ending(None))
            while self._answers:
                self._answers.popitem()[1].set_result("the supervisor of local kernels has gone")
        elif message.get("ended") in self.processes:
            ending = Ending(message["code"], message["over_limit"], message["cause"])
            self.processes[message["ended"]].on_end(ending)
        elif message.get("id") in self._answers:
            self._answers.pop(message["id"]).set_result(message.get("error"))
