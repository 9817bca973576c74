"""Collects evidence of what cells write, for a `ScanTracker`. This runs in the kernel, and listens to the audit hook.

Each piece of evidence is appended to a file beside the journal before the write happens, so it survives a kill of the
kernel or the host. A line is a JSON list of the time, a kind and its arguments:

    wrote, path                     Python is about to write a path that the scan covers
    original, path, entry           the same for any other path, whose present version has been stored
    named, path                     code or a command mentions a path that the scan covers
    named_outside, path, stamp      the same for any other file, with its present stamp
    database, path                  a cell connects to an SQLite database
    program                         a cell starts a program
    connection, address             a cell connects to a socket
    excluded, kind, top, is_gone    a cell changes the excluded path `top`, or something in it
    other_client                    someone else's cell runs in the kernel, so any change may be theirs

The next session reads the file that a killed one left, so its name and these words are stored data.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from typing import Any

from . import audit_hook, descriptors, notebooks, places
from .excluding import CACHE, Exclusions
from .tree import Tree, full_stamp, is_within
from .versions import VersionStore

EVIDENCE_FILE = "heard.jsonl"
_BINARY = getattr(os, "O_BINARY", 0)


class _EvidenceWriter:
    """A listener of the audit hook, which writes the evidence for the journal in `folder`."""

    def __init__(self, folder: str) -> None:
        with open(places.journal_file(folder), "rb") as file:
            header = json.loads(file.readline())
        self._path, self._tree = os.path.join(folder, EVIDENCE_FILE), Tree(header["root"])
        self._is_for_notebook = bool(header.get("notebook"))
        ours = [places.home_of(folder), *header["ours"]]
        self._exclusions = Exclusions(
            self._tree, header["exclude"], header["default_excludes"], ours, self._is_for_notebook
        )
        self._contents, self._max_bytes = os.path.join(folder, "contents"), header["max_bytes"]
        self.has_run_programs = False
        self.begin(is_scanned=True)

    def begin(self, is_scanned: bool) -> None:
        self._is_scanned, self._recorded = is_scanned, set[str]()
        self.cells: list[str] = []
        self.is_cut_short = False
        """Whether some evidence is missing because a line could not be written, as on a full disk."""
        self._store = VersionStore(self._contents, self._tree, self._max_bytes)
        self._tree.forget_folders()
        self._exclusions.forget_folders()

    def _append(self, *record: Any) -> None:
        """Add a line to the file. If that raises an exception, `is_cut_short` stays set."""
        was_cut_short, self.is_cut_short = self.is_cut_short, True
        _append_line(self._path, *record)
        self.is_cut_short = was_cut_short

    def _is_covered(self, path: str) -> bool:
        """Whether the scan will see a change to this path, and has its earlier version."""
        return self._is_scanned and is_within(path, self._tree.root) and not self._exclusions.find(path)

    def on_write(self, paths: list[str], event: str) -> None:
        self._tree.forget_folders()
        excluded = [self._exclusions.find(path) for path in paths]
        if all(excluded):
            for path, (kind, top) in zip(paths, filter(None, excluded)):
                if kind != CACHE and top not in self._recorded and self._is_change(path, event):
                    self._append(
                        "excluded", kind, top, path == top and event in ("os.remove", "os.rmdir", "os.rename")
                    )
            return
        if event == "os.rename":
            inside = self._tree.walk(paths[0])
            paths = [*inside, *(paths[1] + path[len(paths[0]) :] for path in inside)]
        elif event == "sqlite3.connect":
            self._append("database", paths[0])
            paths = [paths[0] + ending for ending in ("", "-journal", "-wal", "-shm")]
        for path in paths:
            if path not in self._recorded:
                self._recorded.add(path)
                self._record_write(path)

    def _is_change(self, path: str, event: str) -> bool:
        """False for a `mkdir` of a folder that exists, as `os.makedirs(exist_ok=True)` tries."""
        return event != "os.mkdir" or not os.path.lexists(path)

    def _record_write(self, path: str) -> None:
        status = self._tree.status(path)
        is_too_large = self._is_for_notebook and status and status.st_size > notebooks.MAX_COPIED_BYTES
        if self._is_covered(path) and not is_too_large:
            self._append("wrote", path)
            return
        self._store.open_here = descriptors.by_inode() if status else {}
        self._append("original", path, status and self._store.keep(path, status, by_copy=True))

    def on_cell(self, code: str) -> None:
        self.cells.append(code)
        self.record_named_paths(code)

    def on_program(self, command: str) -> None:
        self.has_run_programs = True
        self._append("program")
        self.record_named_paths(command)

    def record_named_paths(self, text: str) -> None:
        """Record the paths that code or a command mentions, since it may write them without an audit event."""
        for path in audit_hook.paths_in(text, os.getcwd()):
            with contextlib.suppress(OSError):
                if self._is_covered(path):
                    self._append("named", path)
                elif not self._exclusions.find(path) and not os.path.isdir(path):
                    status = self._tree.status(path)
                    self._append("named_outside", path, status and full_stamp(status))

    def on_connection(self, address: str) -> None:
        self._append("connection", address)


class OtherClients:
    """Adds a line of evidence if another client's cell runs before `stop`. Create it before the scan that it follows.

    That cell may come between any two of the host's requests, even while no `_EvidenceWriter` listens.
    """

    def __init__(self, folder: str) -> None:
        self._path, self._shell = os.path.join(folder, EVIDENCE_FILE), sys.modules["IPython"].get_ipython()
        self._ours, self._is_listening = self._client(), True
        self._shell.events.register("pre_run_cell", self._before_cell)

    def _client(self) -> object:
        return self._shell.kernel.get_parent("shell").get("header", {}).get("session")

    def _before_cell(self, *_: object) -> None:
        if self._is_listening and self._client() != self._ours:
            self._is_listening = False
            with contextlib.suppress(OSError), audit_hook.not_reported():
                _append_line(self._path, "other_client")
            # If the host has been killed, the listener would otherwise go on storing what others write.
            audit_hook.listeners.pop("journal", None)

    def stop(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)


def _append_line(path: str, *record: Any) -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    with open(path, "ab", opener=lambda path, _: os.open(path, flags | _BINARY, 0o600)) as file:
        file.write(json.dumps([time.time(), *record]).encode() + b"\n")


_writers: dict[str, _EvidenceWriter] = {}


def begin(folder: str, is_scanned: bool) -> None:
    """Start collecting evidence for the journal in `folder`.

    If the working folder is too large to scan, `is_scanned` is False, and every file is stored here before it is
    written.
    """
    if folder not in _writers:
        _writers.clear()  # A fork has a copy of its parent's writer.
        _writers[folder] = _EvidenceWriter(folder)
    _writers[folder].begin(is_scanned)
    audit_hook.listeners["journal"] = _writers[folder]
    audit_hook.install()


def end() -> dict[str, Any]:
    """Stop collecting evidence, and return what `ScanTracker.after_cells` needs besides the file.

    That is the inodes that are `open` for writing, whether the kernel `has_unaudited_writers`, and whether the
    evidence `is_complete`.
    """
    writer = audit_hook.listeners.pop("journal", None)
    if isinstance(writer, _EvidenceWriter):
        # Look at the cells' code again, since its variables may hold other paths now that it has run.
        with contextlib.suppress(OSError):
            writer.record_named_paths("\n".join(writer.cells))
    has_run_programs = any(each.has_run_programs for each in _writers.values())
    return {
        "open": list(descriptors.by_inode()),
        "has_unaudited_writers": has_run_programs or audit_hook.has_unaudited_writers(),
        "is_complete": isinstance(writer, _EvidenceWriter) and not writer.is_cut_short,
    }
