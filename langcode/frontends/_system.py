"""Runs commands and reads and writes files on a session's machine, for the adapters of agent frameworks.

The kernel does the work, with its own rights: `_kernel/frameworks/subprocesses.py` runs commands, and
`_kernel/transfer/file_access.py` handles files. Unlike in `jupyter.files`, any path is allowed,
and a checkpoint treats the writes as a cell's.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import anyio

from langcode._kernel.transfer.wire import CHUNK_BYTES
from langcode._support.kernel_calls import KernelCall, KernelCallError, kernel_side
from langcode._support.loops import Job, callers, wait
from langcode.errors import LangcodeError, UsageTypeError
from langcode.jupyter import AsyncJupyter, Jupyter

T = TypeVar("T")

OUTPUT_BYTES = 8 << 20
FILE_BYTES = 256 << 20
_LONGEST_PAUSE = 0.25
_CALL_TIMEOUT = timedelta(minutes=1)


@dataclass(frozen=True)
class CommandResult:
    """How a command ended. `is_cut` means that its output went past `OUTPUT_BYTES`, and the rest was dropped."""

    code: int
    out: str
    err: str
    is_cut: bool
    timed_out: bool


class System:
    """The commands and files of one session. An `OSError` in the kernel is raised here with the same errno."""

    def __init__(self, jupyter: Jupyter | AsyncJupyter) -> None:
        if not isinstance(jupyter, Jupyter | AsyncJupyter):
            raise UsageTypeError(
                f"jupyter must be an open session, such as Jupyter.local(), not {jupyter!r:.80}."
            )
        self._evaluate = functools.partial(jupyter.as_async().evaluate, timeout=_CALL_TIMEOUT)

    async def call(self, call: KernelCall[T], path: str | None = None) -> T:
        """Call a kernel-side function. `path` becomes the file name of any `OSError`.

        Cancelling the caller does not interrupt the function, so that no operation is left half done.
        """
        try:
            result: T = await wait(Job(callers, lambda: call.run(self._evaluate)).future)
        except KernelCallError as error:
            if error.errno is None:
                raise
            raise OSError(error.errno, error.reason, path) from None
        return result

    async def run(
        self, argv: Sequence[str], env: Mapping[str, str], seconds: float | None, *, joined: bool = False
    ) -> CommandResult:
        """Run a command in the working folder. A timeout or a cancellation kills its process group.

        `seconds` of None or 0 means no timeout. `joined` sends the command's stderr to its stdout.
        """
        key, commands = uuid.uuid4().hex, kernel_side.frameworks.subprocesses
        try:
            ended = await self.call(
                KernelCall(commands.start, key, list(argv), dict(env), joined, OUTPUT_BYTES)
            )
            started, timed_out = time.monotonic(), False
            while ended is None:
                # Other callers can use the session during this pause, which grows as the command runs longer.
                await anyio.sleep(min((time.monotonic() - started) / 10, _LONGEST_PAUSE))
                ended = await self.call(KernelCall(commands.poll, key, OUTPUT_BYTES))
                if ended is None and time.monotonic() - started >= (seconds or math.inf):
                    ended, timed_out = (
                        await self.call(KernelCall(commands.poll, key, OUTPUT_BYTES, kill=True)),
                        True,
                    )
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(1, shield=True), contextlib.suppress(LangcodeError):
                await self.call(KernelCall(commands.poll, key, OUTPUT_BYTES, kill=True))
            raise
        return CommandResult(**ended, timed_out=timed_out)

    async def read(self, path: str) -> bytes:
        data = bytearray()
        while len(data) <= FILE_BYTES:
            _, chunk = await self.call(
                KernelCall(kernel_side.transfer.file_access.read, path, len(data)), path
            )
            data += chunk
            if len(chunk) < CHUNK_BYTES:
                return bytes(data)
        raise OSError(errno.EFBIG, f"It is larger than {FILE_BYTES >> 20} MiB", path)

    async def write(self, path: str, data: bytes) -> None:
        for start in range(0, len(data) or 1, CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            await self.call(
                KernelCall(kernel_side.transfer.file_access.write, path, start, chunk=chunk), path
            )
