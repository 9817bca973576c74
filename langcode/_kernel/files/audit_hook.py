"""An audit hook in the kernel, which tells listeners when Python writes a file, starts a program or connects.

Python raises no audit event for what compiled libraries and other programs do. So the hook is used only where
writes are not watched by the seccomp filter:

- `scan_evidence.py` listens, to tell a scan which changes are certainly the cells'.
- `uncovered.py` listens, to report writes after a checkpoint that does not cover files.
- `refuse_connections` stops a preview from using the network.

A kernel that needs none of these never installs the hook. `paths_in` and `has_unaudited_writers` help the listeners
to guess at the writes that raise no event.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any, Protocol

from . import descriptors
from .tree import is_within

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each path in an event's arguments: its index, and the index of the folder's descriptor that it is relative to.
_PATHS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "os.utime": [(0, 3)],
    "sqlite3.connect": [(0, None)],
}
_FOLLOWS_LINKS = {"open", "os.chmod", "os.chown", "os.truncate", "os.utime", "sqlite3.connect"}
_PROGRAMS = {
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "os.spawn",
    "os.forkpty",
    "os.startfile",
}
_WANTED_EVENTS = {*_PATHS, *_PROGRAMS, "socket.connect"}
_AUDITED_PACKAGES = """
    numpy pandas matplotlib scipy sklearn PIL contourpy kiwisolver pydantic_core markupsafe yaml charset_normalizer
    zmq tornado psutil debugpy orjson msgpack rpds pywin32_system32 win32 xxhash
"""
"""Packages whose compiled code writes files only through Python's `open`, and so always raises an audit event."""
_WORD = re.compile(r"""[^\s"'<>|;&=,()]+""")
_QUOTED = re.compile(r"""(?<=["'])[^"'\n]+(?=["'])""")
_MAX_NAMED = 300

REFUSED_CONNECTION = (
    "A preview or a dry run cannot take back what is sent over a connection. Force it to allow that"
)


class Listener(Protocol):
    """Is told of each event before it happens. Add a listener to `listeners`, and call `install`."""

    def on_write(self, paths: list[str], event: str) -> None:
        """These real paths are about to change. A rename or a hard link has two: the source and the target."""

    def on_cell(self, code: str) -> None: ...

    def on_program(self, command: str) -> None: ...

    def on_connection(self, address: str) -> None: ...


listeners: dict[str, Listener] = {}
_state = threading.local()
_settings = {"is_installed": False, "refuses": False, "has_refused": False}


def install() -> None:
    """Add the audit hook, unless it is there already. Python has no way to remove it."""
    if not _settings["is_installed"]:
        _settings["is_installed"] = True
        sys.addaudithook(_on_event)
        sys.modules["IPython"].get_ipython().events.register("pre_run_cell", _before_cell)


def _before_cell(info: Any) -> None:
    _tell_all("cell", (info.raw_cell,))


def refuse_connections(refuses: bool) -> bool:
    """Start or stop refusing connections. Returns whether any was refused since the last call."""
    install()
    has_refused = _settings["has_refused"]
    _settings.update(refuses=refuses, has_refused=False)
    return has_refused


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    """The audit hook. Python calls it for every audit event in the kernel, so it must return quickly from most."""
    if event not in _WANTED_EVENTS or (event == "open" and not arguments[2] & _WRITE_FLAGS) or vars(_state):
        return
    if event == "socket.connect" and "socketpair" in sys._getframe(1).f_code.co_name:
        return  # Windows makes a pair of sockets by connecting one to the other.
    if event == "socket.connect" and _settings["refuses"] and _address(arguments[1]):
        _settings["has_refused"] = True
        raise PermissionError(errno.EPERM, REFUSED_CONNECTION)
    if listeners and not _is_for_the_host():
        _tell_all(event, arguments)


@contextlib.contextmanager
def not_reported() -> Iterator[None]:
    """Hide this thread's audit events from the listeners, for a block whose writes are not a cell's."""
    _state.is_hidden = True
    try:
        yield
    finally:
        del _state.is_hidden


def _tell_all(event: str, arguments: tuple[Any, ...]) -> None:
    with not_reported():
        for listener in list(listeners.values()):
            # A path or an argument that fails here will fail in the audited call too, with a better error.
            with contextlib.suppress(OSError, ValueError, TypeError):
                _tell(listener, event, arguments)


UNDO_PACKAGES = ("files", "copying", "databases")
"""The packages of `_kernel` that write files to take or restore a checkpoint."""


def _is_for_the_host() -> bool:
    """Whether the event comes from langcode's own code for journals, copies or databases, and not from a cell."""
    frame: Any = sys._getframe(2)
    for _ in range(6):  # Look past the frames of helpers such as `os.makedirs` and `tempfile`.
        module = frame.f_globals.get("__name__", "") if frame is not None else "__main__"
        if module.startswith("_langcode"):
            return any(f".{package}." in module for package in UNDO_PACKAGES)
        if module not in ("os", "shutil", "tempfile", "pathlib", "contextlib"):
            return False
        frame = frame.f_back
    return False


def _tell(listener: Listener, event: str, arguments: tuple[Any, ...]) -> None:
    if event == "cell":
        listener.on_cell(arguments[0])
    elif event in _PROGRAMS:
        listener.on_program(" ".join(_texts(arguments[:2])))
    elif event == "socket.connect":
        if address := _address(arguments[1]):
            listener.on_connection(address)
    elif not isinstance(arguments[0], int) and arguments[0] not in ("", ":memory:"):
        paths = [
            _real_path(arguments[path], None if folder is None else arguments[folder], event)
            for path, folder in _PATHS[event]
        ]
        listener.on_write(paths, event)


def _texts(values: Any) -> list[str]:
    if isinstance(values, (list, tuple)):
        return [text for value in values for text in _texts(value)]
    return [os.fsdecode(values)] if isinstance(values, (str, bytes, os.PathLike)) else []


def _address(address: Any) -> str:
    """Return a socket's address as text. It is empty for an abstract socket or one of `multiprocessing`'s."""
    if isinstance(address, tuple):
        return ":".join(map(str, address[:2]))
    text = os.fsdecode(address)
    return "" if "pymp-" in text or text[:1] == "\0" else text


def describe_connection(address: str) -> str:
    return f"The cells connected to {address}, and what they sent cannot be taken back."


def _real_path(given: Any, folder: int | None, event: str) -> str:
    path = os.fsdecode(given)
    if event == "sqlite3.connect" and path.startswith("file:"):
        path = path[5:].partition("?")[0]
    if folder is not None and folder >= 0:
        path = os.path.join(_path_of(folder), path)
    if event in _FOLLOWS_LINKS:
        return os.path.realpath(path)
    parent, name = os.path.split(path.rstrip("/\\"))
    return os.path.join(os.path.realpath(parent or "."), name)


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")


def paths_in(text: str, folder: str) -> list[str]:
    """Guess which real paths a cell's code or a command refers to. Relative paths start from `folder`.

    The guesses are the words that look like paths, and the strings from `_strings_reached`. `folder` and the folders
    above it are left out, since they would match every file.
    """
    words = [word for word in _WORD.findall(text) if re.search(r"[/\\]|\w\.\w", word)]
    paths = []
    for word in list(dict.fromkeys([*words, *_strings_reached(text)]))[:_MAX_NAMED]:
        with contextlib.suppress(OSError, ValueError):
            if word and len(word) < 1024:
                paths.append(os.path.realpath(os.path.join(folder, os.path.expanduser(word))))
    return [path for path in paths if not is_within(os.path.realpath(folder), path)]


def _strings_reached(code: str) -> list[str]:
    """Return the strings that code quotes, that its variables hold, and that the cells' functions it calls use."""
    namespace, strings = sys.modules["IPython"].get_ipython().user_ns, _QUOTED.findall(code)
    seen = set(re.findall(r"\w+", code))
    pending = [namespace.get(name) for name in seen]
    while pending and len(strings) < _MAX_NAMED:
        value = pending.pop()
        if type(value) is str or issubclass(type(value), PurePath):
            strings.append(str(value))
        elif type(value) is FunctionType and value.__globals__ is namespace:
            pending.append(value.__code__)
        elif type(value) is CodeType:
            pending += [*value.co_consts, *(namespace.get(name) for name in set(value.co_names) - seen)]
            seen.update(value.co_names)
        elif type(value) in (list, tuple):
            pending += [each for each in value[:_MAX_NAMED] if type(each) not in (list, tuple)]
    return strings


def has_unaudited_writers() -> bool:
    """Whether the kernel has loaded compiled code, such as Polars, that could write a file without an audit event."""
    variables = list(sys.modules["IPython"].get_ipython().user_ns.values())
    if any(type(each).__module__ == "ctypes" or each is sys.modules.get("ctypes", ()) for each in variables):
        return True
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") if type(module) is type(sys) else None
        if isinstance(file, str) and file.endswith((".so", ".pyd")) and "-packages" in file:
            package = re.split(r"[/\\.]", file.rpartition("-packages")[2])[1]
            if package not in _AUDITED_PACKAGES.split() and "mypyc" not in name:
                return True
    return False


def writable_paths() -> list[str]:
    """Return the paths of the files that this process has open for writing. Only Linux and macOS can tell."""
    paths = []
    for descriptor in descriptors.by_inode().values():
        with contextlib.suppress(OSError):
            paths.append(_path_of(descriptor))
    return paths
