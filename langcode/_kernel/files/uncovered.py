"""Notices what cells write after a checkpoint that does not cover files. This runs in the kernel.

Such writes cannot be undone, but the report of a restore must name them, and must not claim to be complete.
"""

from __future__ import annotations

import os
from typing import Any

from . import audit_hook, places
from .excluding import Exclusions
from .tree import Tree, full_stamp, working_folder

_MAX_PATHS = 10_000
_NAMED = 100


class _WritesSince:
    """A listener of the audit hook, which notes what has happened since one checkpoint.

    Attributes:
        before: Each path that may have been written, with the stamp that it had before that.
        sentences: What else cannot be undone. The dict serves as an ordered set.
    """

    def __init__(self, exclusions: Exclusions) -> None:
        self._exclusions = exclusions
        self.before: dict[str, object] = {}
        self.sentences: dict[str, None] = {}

    def on_write(self, paths: list[str], event: str) -> None:
        for path in [*paths, f"{paths[0]}-wal"] if event == "sqlite3.connect" else paths:
            self.watch(path)

    def on_cell(self, code: str) -> None:
        # Compiled code writes without an audit event, but the cell usually names the file.
        if audit_hook.has_unaudited_writers():
            for path in audit_hook.paths_in(code, os.getcwd()):
                self.watch(path)

    def watch(self, path: str) -> None:
        is_new = path not in self.before and len(self.before) < _MAX_PATHS
        if is_new and not self._exclusions.is_cache(path):
            self.before[path] = _stamp(path)

    def on_program(self, command: str) -> None:
        self.sentences["The cells ran a program, and this checkpoint does not cover what it wrote."] = None

    def on_connection(self, address: str) -> None:
        self.sentences[audit_hook.describe_connection(address)] = None


def _stamp(path: str) -> object:
    try:
        return full_stamp(os.lstat(path))
    except OSError:
        return None


def begin(names: list[str], root: str | None, ours: list[str], is_new: bool) -> None:
    """Listen for the checkpoints with these `names`, and stop listening for any others.

    `ours` lists langcode's own folders, which are ignored. A kernel that `is_new` starts afresh, since a fork has a
    copy of its parent's listeners.
    """
    for name, notes in list(audit_hook.listeners.items()):
        if isinstance(notes, _WritesSince) and (is_new or name not in names):
            del audit_hook.listeners[name]
    exclusions = Exclusions(
        Tree(working_folder(root)), (), True, [places.home(), *map(os.path.realpath, ours)]
    )
    for name in set(names) - audit_hook.listeners.keys():
        notes = audit_hook.listeners[name] = _WritesSince(exclusions)
        for path in audit_hook.writable_paths():
            notes.watch(path)
    audit_hook.install()


def collect(root: str | None) -> dict[str, Any]:
    """Return, for each checkpoint, the `paths` that have changed since and `sentences` about anything else."""
    name, found = Tree(working_folder(root)).name, {}
    for key, notes in audit_hook.listeners.items():
        if isinstance(notes, _WritesSince):
            paths = [name(path) for path, stamp in notes.before.items() if _stamp(path) != stamp]
            found[key] = {"paths": paths[:_NAMED], "sentences": list(notes.sentences)[:_NAMED]}
    return found
