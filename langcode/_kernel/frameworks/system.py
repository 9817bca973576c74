"""Commands and files, for frameworks that treat a kernel's machine as their sandbox.

They have the kernel's own rights, as a cell has. Each request is short, so that several commands can run at once.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from typing import IO, Any

CHUNK_BYTES = 4 << 20
_WAIT_SECONDS = 0.05
_NOT_FOUND, _NOT_RUNNABLE = 127, 126

_commands: dict[str, tuple[subprocess.Popen[bytes], IO[bytes], IO[bytes]]] = {}


def home() -> str:
    return str(os.path.realpath(sys.modules["IPython"].get_ipython().history_manager.dir_hist[0]))


def start(key: str, argv: list[str], env: dict[str, str], joined: bool, limit: int) -> Any:
    """Output goes to files: a background child could hold a pipe open for ever."""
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
        said = f"{argv[0]}: {error.strerror}\n"
        return {"code": code, "out": said if joined else "", "err": "" if joined else said, "is_cut": False}
    _commands[key] = process, out, err
    return poll(key, limit)


def poll(key: str, limit: int, kill: bool = False) -> Any:
    """The command's outcome, or None while it runs. It is killed once its output is past the limit."""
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


def _open(path: str, flags: int) -> int:
    """Opening a named pipe would wait for ever."""
    descriptor = os.open(path, flags | getattr(os, "O_NONBLOCK", 0), 0o666)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "It is not an ordinary file")
    return descriptor


def read(path: str, offset: int) -> tuple[None, bytes]:
    with open(path, "rb", opener=_open) as file:
        file.seek(offset)
        return None, file.read(CHUNK_BYTES)


def write(path: str, chunk: bytes, append: bool) -> None:
    with contextlib.suppress(FileExistsError):  # A file in a folder's place is reported by `open`.
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "ab" if append else "wb", opener=_open) as file:
        file.write(chunk)


def describe(path: str) -> dict[str, Any]:
    status = os.stat(path)
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    return {
        "name": os.path.basename(path),
        "path": path,
        "is_dir": stat.S_ISDIR(status.st_mode),
        "size": size,
    }


def list_folder(path: str) -> list[dict[str, Any]]:
    entries = []
    for name in sorted(os.listdir(path)):
        try:
            entries.append(describe(os.path.join(path, name)))
        except OSError:  # A broken link.
            entries.append({"name": name, "path": os.path.join(path, name), "is_dir": False, "size": None})
    return entries


def remove(path: str) -> bool:
    """Returns False, and removes nothing, for the working folder or one that holds it."""
    if os.path.islink(path) or not os.path.isdir(path):
        os.unlink(path)
    elif os.path.join(home(), "").startswith(os.path.join(os.path.realpath(path), "")):
        return False
    else:
        shutil.rmtree(path)
    return True


def make_folder(path: str) -> None:
    os.makedirs(path, exist_ok=True)


def exists(path: str) -> bool:
    return os.path.exists(path)


def realpath(path: str) -> str:
    return os.path.realpath(path)
