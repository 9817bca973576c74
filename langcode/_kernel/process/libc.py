"""System calls through the C library, for those that `os` lacks in some Python versions that kernels run on."""

from __future__ import annotations

import ctypes
import os
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_DUMPABLE = 4


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def filter_program(instructions: bytes) -> _FilterProgram:
    """Wrap a seccomp filter in the `struct sock_fprog` that Linux takes. Each instruction has eight bytes."""
    return _FilterProgram(len(instructions) // 8, instructions)


def call(name: str, *arguments: Any) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    # Variadic functions, such as `prctl`, read a `long` for each number, but ctypes would pass an `int`.
    words = [ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_LIBC, name)(*words)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name} failed: {os.strerror(code)}")
    return result


def set_inspectable(is_inspectable: bool) -> None:
    """Set whether the user's other processes can read this process's memory and open its descriptors."""
    call("prctl", _PR_SET_DUMPABLE, int(is_inspectable), 0, 0, 0)
