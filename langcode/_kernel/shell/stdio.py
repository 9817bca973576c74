"""Standard streams and pipes that behave alike on every system, for both kinds of kernel."""

from __future__ import annotations

import codecs
import io
import os
import sys
from collections.abc import Callable
from typing import Any

DESCRIPTORS = {"stdout": 1, "stderr": 2}

if sys.platform == "win32":
    import _winapi
    import msvcrt
    import time

    _PIPE_BYTES = 1 << 16
    _LONGEST_PAUSE_SECONDS = 0.05

    def open_pipe() -> tuple[int, int]:
        """Return a pipe's reading and writing descriptors. A pipe from `os.pipe` holds only 4 KiB."""
        reader, writer = _winapi.CreatePipe(None, _PIPE_BYTES)
        return msvcrt.open_osfhandle(reader, os.O_NOINHERIT), msvcrt.open_osfhandle(writer, os.O_NOINHERIT)

    def readable(pipes: list[int], seconds: float | None) -> list[int]:
        """Wait up to `seconds` for data, and return the readable pipes. Windows cannot wait, so this polls."""
        pause, began = 0.001, time.monotonic()
        while True:
            ready = [pipe for pipe in pipes if _has_data(pipe)]
            if ready or (seconds is not None and time.monotonic() - began >= seconds):
                return ready
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _has_data(pipe: int) -> bool:
        try:
            return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(pipe))[0])
        except BrokenPipeError:  # The writer has gone, so a read returns at once with no bytes.
            return True

    def unbuffer_c_stdout() -> None:
        """Turn off the C library's buffering, so that `printf` writes at once."""
        import ctypes

        runtime = ctypes.CDLL("ucrtbase")
        runtime.__acrt_iob_func.restype = ctypes.c_void_p
        stdout = ctypes.c_void_p(runtime.__acrt_iob_func(1))
        runtime.setvbuf(stdout, None, 4, ctypes.c_size_t(0))  # 4 is _IONBF.

else:
    import select

    def open_pipe() -> tuple[int, int]:
        """Return a pipe's reading and writing descriptors."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        return reader, writer

    def readable(pipes: list[int], seconds: float | None) -> list[int]:
        """Wait up to `seconds` for data, and return the readable pipes."""
        poller = select.poll()
        for pipe in pipes:
            poller.register(pipe, select.POLLIN)
        return [pipe for pipe, _ in poller.poll(None if seconds is None else seconds * 1000)]

    def unbuffer_c_stdout() -> None:
        """Turn off the C library's buffering, so that `printf` writes at once."""
        import ctypes

        libc = ctypes.CDLL(None)
        stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
        libc.setvbuf(stdout, None, 2, ctypes.c_size_t(0))  # 2 is _IONBF.


class PipeDecoder(codecs.getincrementaldecoder("utf-8")):  # type: ignore[misc]
    """Decodes UTF-8 that arrives in pieces, and turns Windows line endings into newlines."""

    def __init__(self) -> None:
        super().__init__("replace")

    def decode(self, data: bytes, final: bool = False) -> str:
        text: str = super().decode(data, final)
        return text.replace(os.linesep, "\n")


class ByteStream(io.BufferedIOBase):
    """A kernel's `sys.stdout.buffer` or `sys.stderr.buffer`. It passes the stream's name and the bytes to `write`."""

    def __init__(self, name: str, write: Callable[[str, bytes], None]) -> None:
        self._stream_name, self._write = name, write
        self.name = f"<{name}>"

    def write(self, data: Any) -> int:
        whole = bytes(memoryview(data))
        self._write(self._stream_name, whole)
        return len(whole)

    def fileno(self) -> int:
        return DESCRIPTORS[self._stream_name]

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Do nothing, because later cells need the stream."""
