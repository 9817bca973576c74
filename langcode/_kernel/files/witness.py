"""In the kernel: telling a scan what Python knows of the cells' writes.

The lines go to a file beside the journal, before each write, so they outlive the kernel and the host. Each is a
list of the time, a kind and its arguments. For a path that no scan covers, the original is kept here too.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import Any

from . import descriptors, hearing, places
from .excluding import CACHE, Exclusions
from .tree import Tree, full_stamp, is_within
from .versions import VersionStore

HEARD = "heard.jsonl"
_BINARY = getattr(os, "O_BINARY", 0)


class _Witness:
    def __init__(self, folder: str) -> None:
        with open(places.journal_file(folder), "rb") as file:
            header = json.loads(file.readline())
        self._path, self._tree = os.path.join(folder, HEARD), Tree(header["root"])
        ours = [places.home_of(folder), *header["ours"]]
        self._exclusions = Exclusions(self._tree, header["exclude"], header["default_excludes"], ours)
        self._contents, self._max_bytes = os.path.join(folder, "contents"), header["max_bytes"]
        self.has_run_programs = False
        self.begin(is_scanned=True)

    def begin(self, is_scanned: bool) -> None:
        self._is_scanned, self._told = is_scanned, set[str]()
        self.cells: list[str] = []
        self.is_cut_short = False
        """Whether a line could not be written, as on a full disk."""
        self._store = VersionStore(self._contents, self._tree, self._max_bytes)
        self._tree.forget_folders()
        self._exclusions.forget_folders()

    def _say(self, *record: Any) -> None:
        was_cut_short, self.is_cut_short = self.is_cut_short, True
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with open(self._path, "ab", opener=lambda path, _: os.open(path, flags | _BINARY, 0o600)) as file:
            file.write(json.dumps([time.time(), *record]).encode() + b"\n")
        self.is_cut_short = was_cut_short

    def _is_covered(self, path: str) -> bool:
        return self._is_scanned and is_within(path, self._tree.root) and not self._exclusions.find(path)

    def on_write(self, paths: list[str], event: str) -> None:
        self._tree.forget_folders()
        excluded = [self._exclusions.find(path) for path in paths]
        if all(excluded):
            for path, (kind, top) in zip(paths, filter(None, excluded)):
                if kind != CACHE and top not in self._told and self._is_change(path, event):
                    self._say(
                        "excluded", kind, top, path == top and event in ("os.remove", "os.rmdir", "os.rename")
                    )
            return
        if event == "os.rename":
            inside = self._tree.walk(paths[0])
            paths = [*inside, *(paths[1] + path[len(paths[0]) :] for path in inside)]
        elif event == "sqlite3.connect":
            self._say("database", paths[0])
            paths = [paths[0] + ending for ending in ("", "-journal", "-wal", "-shm")]
        for path in paths:
            if path not in self._told:
                self._told.add(path)
                self._tell(path)

    def _is_change(self, path: str, event: str) -> bool:
        return event != "os.mkdir" or not os.path.lexists(path)

    def _tell(self, path: str) -> None:
        if self._is_covered(path):
            self._say("wrote", path)
            return
        status = self._tree.status(path)
        self._store.open_here = descriptors.by_inode() if status else {}
        self._say("original", path, status and self._store.keep(path, status, by_copy=True))

    def on_cell(self, code: str) -> None:
        self.cells.append(code)
        self.name(code)

    def on_program(self, command: str) -> None:
        self.has_run_programs = True
        self._say("program")
        self.name(command)

    def name(self, text: str) -> None:
        """What code names, it may write without an event."""
        for path in hearing.paths_in(text, os.getcwd()):
            with contextlib.suppress(OSError):
                if self._is_covered(path):
                    self._say("named", path)
                elif not self._exclusions.find(path) and not os.path.isdir(path):
                    status = self._tree.status(path)
                    self._say("named_outside", path, status and full_stamp(status))

    def on_connection(self, address: str) -> None:
        self._say("connection", address)


_witnesses: dict[str, _Witness] = {}


def begin(folder: str, is_scanned: bool) -> None:
    """Tell of the cells that follow. Without `is_scanned`, every original is kept here."""
    if folder not in _witnesses:
        _witnesses.clear()  # A fork has its parent's.
        _witnesses[folder] = _Witness(folder)
    _witnesses[folder].begin(is_scanned)
    hearing.listeners["journal"] = _witnesses[folder]
    hearing.install()


def end() -> dict[str, Any]:
    """Stop. Says which inodes are `open`, whether there are `silent_writers`, and whether all was `told`."""
    witness = hearing.listeners.pop("journal", None)
    if isinstance(witness, _Witness):
        with contextlib.suppress(OSError):  # Their variables may hold other paths by now.
            witness.name("\n".join(witness.cells))
    has_run_programs = any(each.has_run_programs for each in _witnesses.values())
    return {
        "open": list(descriptors.by_inode()),
        "silent_writers": has_run_programs or hearing.has_silent_writers(),
        "told": isinstance(witness, _Witness) and not witness.is_cut_short,
    }
