"""Runs commands for frameworks that use a kernel's machine as their sandbox. The host uses `frontends/_system.py`.

A command has the kernel's rights, as a cell has. The host calls `start` and then `poll` until the command has ended.
Each of those calls is short, so that several commands and cells can run at once.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import subprocess
import sys
import tempfile
from typing import IO, Any

from ..transfer.file_access import home

_WAIT_SECONDS = 0.05
_NOT_FOUND, _NOT_RUNNABLE = 127, 126

_commands: dict[str, tuple[subprocess.Popen[bytes], IO[bytes], IO[bytes]]] = {}
"""The running commands by their keys, each with the files that take its stdout and stderr."""


def start(key: str, argv: list[str], env: dict[str, str], joined: bool, limit: int) -> Any:
    """Start a command under `key`, and return what `poll` does. `joined` sends its stderr to its stdout."""
    # Files and not pipes, since a child that the command leaves running could hold a pipe open for ever.
    out = tempfile.TemporaryFile("a+b")  # noqa: SIM115
    err = out if joined else tempfile.TemporaryFile("a+b")  # noqa: SIM115
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    try:
        process = subprocess.Popen(
            argv,
            cwd=home(),
            env={**os.environ, "PATH": search, **env},
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
    except OSError as error:
        out.close()
        err.close()
        code = _NOT_FOUND if error.errno == errno.ENOENT else _NOT_RUNNABLE
        message = f"{argv[0]}: {error.strerror}\n"
        return {
            "code": code,
            "out": message if joined else "",
            "err": "" if joined else message,
            "is_cut": False,
        }
    _commands[key] = process, out, err
    return poll(key, limit)


def poll(key: str, limit: int, kill: bool = False) -> Any:
    """Return a command's outcome, or None while it runs. `kill`, or over `limit` bytes of output, ends it."""
    if key not in _commands:
        return {"code": 128 + 9, "out": "", "err": "The command ended with its kernel.\n", "is_cut": False}
    process, out, err = _commands[key]
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0 if kill else _WAIT_SECONDS)
    is_cut = sum(os.fstat(file.fileno()).st_size for file in {out, err}) > limit
    if process.returncode is None:
        if not (kill or is_cut):
            return None
        with contextlib.suppress(ProcessLookupError):
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    del _commands[key]
    with out, err:
        texts = [_head(file, limit) for file in dict.fromkeys([out, err])]
    return {"code": process.returncode, "out": texts[0], "err": "".join(texts[1:]), "is_cut": is_cut}


def _head(file: IO[bytes], limit: int) -> str:
    file.seek(0)
    return file.read(limit).decode(errors="replace")
