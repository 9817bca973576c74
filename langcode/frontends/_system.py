"""Commands and files on a session's machine. `kernel/system.py` is the other side."""

from __future__ import annotations

import base64
import contextlib
import errno
import math
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from langcode._concurrency import Job, callers, wait
from langcode.errors import LangcodeError
from langcode.frontends._steps import QUERY_SECONDS
from langcode.frontends.kernel.system import CHUNK_BYTES
from langcode.jupyter.adapter import ExecutorAdapter

OUTPUT_BYTES = 8 << 20
FILE_BYTES = 256 << 20
_LONGEST_PAUSE = 0.25


@dataclass(frozen=True)
class CommandResult:
    """How a command ended. `is_cut` means that its output went past `OUTPUT_BYTES`."""

    code: int
    out: str
    err: str
    is_cut: bool
    timed_out: bool


class System:
    """A fault of a path raises the `OSError` that it raised in the kernel."""

    def __init__(self, adapter: ExecutorAdapter) -> None:
        self._adapter = adapter

    async def ask(self, operation: str, **arguments: Any) -> Any:
        """A request is never interrupted, so that a cancelled caller leaves nothing half done."""

        async def request() -> Any:
            target = "frontends.kernel.system:serve"
            return await self._adapter.call(target, QUERY_SECONDS, operation=operation, **arguments)

        answer = await wait(Job(callers, request).future)
        if "errno" in answer:
            raise OSError(
                getattr(errno, answer["errno"], errno.EIO), answer["message"], arguments.get("path")
            )
        return answer["value"]

    async def run(
        self, argv: Sequence[str], env: Mapping[str, str], seconds: float | None, *, joined: bool = False
    ) -> CommandResult:
        """Run a command in the working folder. A timeout or a cancellation kills its process group."""
        common = {"key": uuid.uuid4().hex, "limit": OUTPUT_BYTES}
        try:
            ended = await self.ask("start", argv=list(argv), env=dict(env), joined=joined, **common)
            started, timed_out = time.monotonic(), False
            while ended is None:
                # The session is free meanwhile, and a long command is asked about less often.
                await anyio.sleep(min((time.monotonic() - started) / 10, _LONGEST_PAUSE))
                ended = await self.ask("poll", **common)
                if ended is None and time.monotonic() - started >= (seconds or math.inf):
                    ended, timed_out = await self.ask("poll", kill=True, **common), True
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(1, shield=True), contextlib.suppress(LangcodeError):
                await self.ask("poll", kill=True, **common)
            raise
        return CommandResult(**ended, timed_out=timed_out)

    async def read(self, path: str) -> bytes:
        data = bytearray()
        while len(data) <= FILE_BYTES:
            chunk = base64.b64decode(await self.ask("read", path=path, offset=len(data)))
            data += chunk
            if len(chunk) < CHUNK_BYTES:
                return bytes(data)
        raise OSError(errno.EFBIG, f"It is larger than {FILE_BYTES >> 20} MiB", path)

    async def write(self, path: str, data: bytes) -> None:
        for start in range(0, len(data) or 1, CHUNK_BYTES):
            text = base64.b64encode(data[start : start + CHUNK_BYTES]).decode()
            await self.ask("write", path=path, text=text, append=start > 0)
