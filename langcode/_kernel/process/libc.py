"""System calls that `os` lacks in some of the Python versions that kernels run on."""

from __future__ import annotations

import ctypes
import os
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True)


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def filter_program(instructions: bytes) -> _FilterProgram:
    """A seccomp filter as Linux takes it. Each instruction has eight bytes."""
    return _FilterProgram(len(instructions) // 8, instructions)


def call(name: str, *arguments: Any) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    # A variadic function reads a whole word for each number.
    words = [ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_LIBC, name)(*words)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name} failed: {os.strerror(code)}")
    return result
