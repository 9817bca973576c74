"""The host's side of a supervisor, and of the processes that it owns."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

from langcode._concurrency import core
from langcode.errors import KernelError
from langcode.jupyter.kernel.process import brands
from langcode.jupyter.kernel.process.link import Link

LAUNCHER = str(Path(brands.__file__).parents[1] / "launch.py")

_SEND_SECONDS = 5
_ANSWER_SECONDS = 10
_LOG_BYTES = 4000


class Line:
    """The host's end of a link. `far_end` is for the other process, and is closed by `hand_over`."""

    def __init__(self) -> None:
        near, far = socket.socketpair()
        self.far_end = far.detach()
        self._link = Link(near.detach())
        self._link.socket.settimeout(_SEND_SECONDS)
        self.first: asyncio.Future[dict[str, Any] | None] = core.loop.create_future()
        """The other process's first word, or None if it left without one."""
        self.on_message: Callable[[dict[str, Any] | None], None] = lambda message: None
        self.is_open = True
        core.loop.add_reader(self._link.fileno(), self._read)

    def hand_over(self) -> None:
        if self.far_end >= 0:
            os.close(self.far_end)
            self.far_end = -1

    def send(self, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        """A failure shows as the other side's silence."""
        try:
            self._link.send(message, descriptors)
        except OSError:
            self.close()

    def _read(self) -> None:
        try:
            messages = self._link.receive(max_descriptors=0)
        except (EOFError, OSError, ValueError, TypeError, AttributeError):
            self.close()
            return
        for message in messages:
            self._take(message)

    def _take(self, message: dict[str, Any] | None) -> None:
        if not self.first.done():
            self.first.set_result(message)
        self.on_message(message)

    def close(self) -> None:
        self.hand_over()
        if self.is_open:
            self.is_open = False
            core.loop.remove_reader(self._link.fileno())
            self._link.close()
            self._take(None)

    def drop(self) -> None:
        """Close from outside the loop: at the host's exit, or in a fork of the host."""
        self._link.close()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RDWR)


class Log:
    """The last of what a process writes to its standard output and error, to explain a failed start."""

    def __init__(self) -> None:
        self._reader, self.far_end = os.pipe()
        self._tail = b""
        os.set_blocking(self._reader, False)
        core.loop.add_reader(self._reader, self._read)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._reader, 1 << 16):
                self._tail = (self._tail + data)[-_LOG_BYTES:]
            else:
                self.close()

    def text(self) -> str:
        if self._reader >= 0:
            self._read()
        return self._tail.decode(errors="replace").strip()

    def close(self) -> None:
        if self._reader >= 0:
            core.loop.remove_reader(self._reader)
            os.close(self._reader)
            self._reader = -1


@dataclass(frozen=True)
class Ending:
    code: int | None
    """Negative for a signal, and None if nobody saw it."""
    over_limit: bool = False

    def __str__(self) -> str:
        if self.code is None:
            return "was lost"
        if self.code >= 0:
            return f"exited with code {self.code}"
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-self.code).name} ({signal.strsignal(-self.code)})"
        return f"was killed by signal {-self.code}"


class Process:
    """A process with all its descendants. It exists once it has been spawned, or forked and adopted."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.brand = brands.invent()
        self.ended: asyncio.Future[Ending] = core.loop.create_future()
        self.log: Log | None = None
        supervisor.processes[self.brand] = self

    async def spawn(
        self, argv: Sequence[str], env: dict[str, str], cwd: str, line: Line | None = None
    ) -> None:
        self.log = Log()
        descriptors = [self.log.far_end, *([line.far_end] if line else [])]
        answer = self.ask("spawn", descriptors, argv=argv, env=env, cwd=cwd)
        os.close(self.log.far_end)
        if line is not None:
            line.hand_over()
        if error := await asyncio.shield(answer):
            raise KernelError(f"{argv[0]} could not be started: {error}")

    def ask(self, op: str, descriptors: Sequence[int] = (), **arguments: Any) -> asyncio.Future[str | None]:
        return self.supervisor.ask({"op": op, "brand": self.brand, **arguments}, descriptors)

    async def interrupt(self) -> None:
        await asyncio.shield(self.ask("interrupt"))

    def kill(self) -> None:
        if not self.ended.done():
            self.ask("kill")

    async def end(self) -> None:
        """Kill, and wait until nothing of it is left."""
        self.kill()
        with anyio.move_on_after(_ANSWER_SECONDS, shield=True):
            await asyncio.shield(self.ended)

    async def explain_failure(self) -> str:
        """For a process that has closed its link before it was ready."""
        with anyio.move_on_after(1):
            await asyncio.shield(self.ended)
        ending = self.ended.result() if self.ended.done() else "stopped answering"
        said = self.log.text() if self.log else ""
        return f"{ending} before it was ready" + (f". It said:\n{said}" if said else ".")

    def on_end(self, ending: Ending) -> None:
        del self.supervisor.processes[self.brand]
        if self.log is not None:
            self.log.text()
            self.log.close()
        self.ended.set_result(ending)


class Supervisor:
    def __init__(self) -> None:
        self.line = Line()
        self.line.on_message = self._on_message
        self.processes: dict[int, Process] = {}
        self._answers: dict[int, asyncio.Future[str | None]] = {}
        self._ids = itertools.count(1)

    def ask(self, request: dict[str, Any], descriptors: Sequence[int]) -> asyncio.Future[str | None]:
        """The answer is an error's text, or None."""
        number = next(self._ids)
        answer = self._answers[number] = core.loop.create_future()
        if self.line.is_open:
            timer = core.loop.call_later(_ANSWER_SECONDS, self._give_up, answer)
            answer.add_done_callback(lambda _: timer.cancel())
            self.line.send({"id": number, **request}, descriptors)
        else:
            self._on_message(None)
        return answer

    def _give_up(self, answer: asyncio.Future[str | None]) -> None:
        # A second look, since it may be the host that has stood still, as a suspended job does.
        core.loop.call_later(_ANSWER_SECONDS, lambda: None if answer.done() else self.line.close())

    def _on_message(self, message: dict[str, Any] | None) -> None:
        if message is None:
            for process in list(self.processes.values()):
                brands.kill(process.brand)
                process.on_end(Ending(None))
            while self._answers:
                self._answers.popitem()[1].set_result("the supervisor of local kernels has gone")
        elif message.get("ended") in self.processes:
            self.processes[message["ended"]].on_end(Ending(message["code"], message["over_limit"]))
        elif message.get("id") in self._answers:
            self._answers.pop(message["id"]).set_result(message.get("error"))
