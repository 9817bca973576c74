"""Reading what subprocesses and C code print, in the same way on every system."""

from __future__ import annotations

import codecs
import ctypes
import os
import sys

if sys.platform == "win32":
    import _winapi
    import msvcrt
    import time

    _PIPE_BYTES = 1 << 16
    _LONGEST_PAUSE_SECONDS = 0.05

    def open_pipe() -> tuple[int, int]:
        """Return a pipe's reading and writing descriptors. `os.pipe` would hold only 4 KiB."""
        reader, writer = _winapi.CreatePipe(None, _PIPE_BYTES)
        return msvcrt.open_osfhandle(reader, os.O_NOINHERIT), msvcrt.open_osfhandle(writer, os.O_NOINHERIT)

    def readable(pipes: list[int], seconds: float | None) -> list[int]:
        """Wait until some of the pipes can be read at once, and return those. Windows can only be asked."""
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
        except BrokenPipeError:  # A read then gives the end of the file.
            return True

    def unbuffer_c_stdout() -> None:
        """Make C's `printf` write at once."""
        runtime = ctypes.CDLL("ucrtbase")
        runtime.__acrt_iob_func.restype = ctypes.c_void_p
        runtime.setvbuf(
            ctypes.c_void_p(runtime.__acrt_iob_func(1)), None, 4, ctypes.c_size_t(0)
        )  # 4 is _IONBF.

else:
    import select

    def open_pipe() -> tuple[int, int]:
        """Return a pipe's reading and writing descriptors."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        return reader, writer

    def readable(pipes: list[int], seconds: float | None) -> list[int]:
        """Wait until some of the pipes can be read at once, and return those."""
        poller = select.poll()
        for pipe in pipes:
            poller.register(pipe, select.POLLIN)
        return [pipe for pipe, _ in poller.poll(None if seconds is None else seconds * 1000)]

    def unbuffer_c_stdout() -> None:
        """Make C's `printf` write at once."""
        libc = ctypes.CDLL(None)
        stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
        libc.setvbuf(stdout, None, 2, ctypes.c_size_t(0))  # 2 is _IONBF.


class PipeDecoder(codecs.getincrementaldecoder("utf-8")):  # type: ignore[misc]
    """Turns a pipe's bytes into text whose lines end as those of `print` do."""

    def __init__(self) -> None:
        super().__init__("replace")

    def decode(self, data: bytes, final: bool = False) -> str:
        text: str = super().decode(data, final)
        return text.replace(os.linesep, "\n")
