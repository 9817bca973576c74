"""The journal: for each mark, what was at the paths that cells have changed since.

The file has one line of JSON for each record. A record is written before the change that it describes, so the
journal is usable however the process is killed. The first line is the header. Every other line is a list of a
`RecordKind` and its arguments. Reading the file applies each record in turn, which rebuilds the `Journal` object.

The format is stored data: journals from earlier versions must keep opening. The manual's page on undoing files
specifies it.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import stat
from collections.abc import Iterator
from typing import Any, Literal

from . import descriptors, places
from .tree import Stamp, Tree, full_stamp, stamp_of
from .versions import Entry, VersionStore

TYPE, VERSION = "langcode.journal", 1

RecordKind = Literal["mark", "drop", "change", "changed", "back", "doubt", "leave", "remain", "present"]
"""These words are stored in journals. For each, `Journal` has an `_on_` method that applies the record."""

_PROVISIONAL = "provisional-"
_SPARE_RECORDS = 10_000
_MAX_REMAINING = 20
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Mark:
    """How the files at one checkpoint differ from the files now.

    Attributes:
        earlier: For each path that cells have changed since, the entry for what was there, or None if nothing was.
        doubtful: The paths in `earlier` that someone else may have written too.
        left: For each path that will not go back, the reason and the entry for what was there.
        remaining: Sentences about other things that the cells did and that cannot be undone, such as connecting.
    """

    def __init__(self) -> None:
        self.earlier: dict[str, Entry | None] = {}
        self.doubtful: set[str] = set()
        self.left: dict[str, tuple[str, Entry | None]] = {}
        self.remaining: list[str] = []


class Journal:
    """An open journal. A session has one, which it shares with the forks that take turns in its working folder.

    Attributes:
        marks: The marks that have not been dropped, by number.
        stamps: The stamp of each changed path as the cells left it. A path that they may still be writing has none.
        present: Stored versions of paths as they are now, each with its `full_stamp`. A scan stores every path in
            the working folder. A `WatchTracker` stores only a few large files, to avoid copying them again.
    """

    def __init__(self, folder: str, header: dict[str, Any] | None = None) -> None:
        """Open the journal in `folder`, or create it if a `header` is given.

        Raises `ValueError` if the file is not a journal, or has a newer format.
        """
        self.folder, self._path = folder, places.journal_file(folder)
        self.marks: dict[int, Mark] = {}
        self.stamps: dict[str, Stamp] = {}
        self.present: dict[str, tuple[Entry, tuple[int, ...]]] = {}
        self._descriptor, self._records, self._size = -1, 0, 0
        self.header = {"type": TYPE, "version": VERSION, **header} if header else self._read()
        self.tree = Tree(self.header["root"], self.header["mounts"])
        self.store = VersionStore(os.path.join(folder, "contents"), self.tree, self.header["max_bytes"])
        if header:
            self._rewrite()
        else:
            self._open_file()
            for entry in self._entries():
                self.store.adopt(entry)

    def _read(self) -> dict[str, Any]:
        with open(self._path, "rb") as file:
            header: dict[str, Any] = json.loads(line := file.readline())
            if header.get("type") != TYPE or header["version"] > VERSION:
                raise ValueError(f"{self._path} is not a journal of version {VERSION}. Upgrade langcode")
            self._size = len(line)
            for line in file:
                # The writer was killed in this record, so the change that the record describes never happened.
                if not line.endswith(b"\n"):
                    break
                kind, *arguments = json.loads(line)
                getattr(self, f"_on_{kind}")(*arguments)
                self._records, self._size = self._records + 1, self._size + len(line)
        return header

    def record(self, kind: RecordKind, *arguments: Any) -> None:
        """Write a record and apply it. Raises `OSError`, and changes nothing, if the record cannot be written."""
        line = (_encode([kind, *arguments]) + "\n").encode()
        if (written := os.write(self._descriptor, line)) != len(line):
            os.ftruncate(self._descriptor, os.lseek(self._descriptor, -written, os.SEEK_CUR))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._records, self._size = self._records + 1, self._size + written
        getattr(self, f"_on_{kind}")(*arguments)

    def apply(self, kind: RecordKind, *arguments: Any) -> None:
        """Apply a record, and write it if the disk allows. This is for facts that hold even when the disk is full."""
        try:
            self.record(kind, *arguments)
        except OSError:
            getattr(self, f"_on_{kind}")(*arguments)
            self._records += _SPARE_RECORDS  # This makes the next `tidy` rewrite the file, with the record.

    def add_remaining(self, sentence: str) -> None:
        """Add to every mark a sentence about something that the cells did and that no restore can undo."""
        marks = self.marks.values()
        if any(sentence not in mark.remaining and len(mark.remaining) < _MAX_REMAINING for mark in marks):
            self.apply("remain", sentence)

    def set_provisional(self, number: int, is_provisional: bool) -> None:
        """Set whether files go back to this mark if the session is killed.

        The flag is an empty file beside the journal, and not a record, because it must be possible to clear it on a
        full disk.
        """
        path = os.path.join(self.folder, f"{_PROVISIONAL}{number}")
        if is_provisional:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    @property
    def provisional(self) -> set[int]:
        """The numbers of the provisional marks."""
        names = set(os.listdir(self.folder))
        return {number for number in self.marks if f"{_PROVISIONAL}{number}" in names}

    @property
    def is_for_notebook(self) -> bool:
        """See `notebooks.py`."""
        return bool(self.header.get("notebook"))

    def touch(self) -> None:
        """Update the file's time. After a kill, that time shows until when the cells may have been writing."""
        with contextlib.suppress(OSError):
            os.utime(self._path)

    @property
    def last_touched(self) -> float:
        return os.stat(self._path).st_mtime

    @property
    def is_current(self) -> bool:
        """Whether this object is up to date. It is not if another process has written the file since."""
        status = os.stat(self._path)
        return status.st_size == self._size and os.path.samestat(status, os.fstat(self._descriptor))

    def needs_version(self, path: str) -> bool:
        """Whether some mark has no entry for this path yet, so that the path must be stored before it changes."""
        for mark in self.marks.values():  # noqa: SIM110  # `any` is slower, and every write waits for this.
            if path not in mark.earlier:
                return True
        return False

    def has_version(self, path: str) -> bool:
        """Whether any mark has an entry for this path."""
        return any(path in mark.earlier for mark in self.marks.values())

    def changed_paths(self) -> set[str]:
        """Return the paths for which any mark has an earlier version."""
        return {path for mark in self.marks.values() for path in mark.earlier}

    def other_names(self, path: str, status: os.stat_result | None) -> list[str]:
        """Return the other changed paths that are hard links to this file and still have the cells' stamp."""
        if status is None or stat.S_ISDIR(status.st_mode) or self.store.count_names(status) < 2:
            return []
        stamp = stamp_of(status)
        return [other for other, known in self.stamps.items() if known == stamp and other != path]

    def keep_version(self, path: str, status: os.stat_result | None, *, by_copy: bool) -> Entry | None:
        """Store what is at a path that is about to change, and return its entry.

        Returns None if nothing is there, or if no mark needs it. `by_copy` is as in `VersionStore.keep`.
        """
        if status is None or not self.needs_version(path):
            return None
        entry, stamp = self.present.get(path, (None, ()))
        if entry is not None and not entry.refusal and stamp == full_stamp(status):
            return entry
        return self.store.keep(path, status, by_copy=by_copy)

    # Applying each kind of record

    def _on_mark(self, number: int) -> None:
        self.marks.setdefault(number, Mark())

    def _on_drop(self, number: int) -> None:
        self.marks.pop(number, None)

    def _on_change(self, path: str, entry: Any) -> None:
        """The cells are about to change a path. Each mark that has no entry for the path gets `entry`."""
        self.stamps.pop(path, None)
        entry = _entry(entry)
        for mark in self.marks.values():
            mark.earlier.setdefault(path, entry)

    def _on_changed(self, stamps: dict[str, Any]) -> None:
        """The cells have finished changing these paths, and left them with these stamps."""
        for path, stamp in stamps.items():
            self.stamps[path] = stamp and tuple(stamp)

    def _on_back(self, path: str, entry: Any) -> None:
        """The path matches `entry` again, or never changed. Marks with that entry have nothing to undo there."""
        entry = _entry(entry)
        for mark in self.marks.values():
            if path in mark.earlier and mark.earlier[path] == entry:
                del mark.earlier[path]
                mark.doubtful.discard(path)

    def _on_doubt(self, path: str) -> None:
        """Someone else may have written the path too."""
        for mark in self.marks.values():
            if path in mark.earlier:
                mark.doubtful.add(path)

    def _on_leave(self, path: str, reason: str) -> None:
        """Someone else has changed the path, or may have, so the existing marks must leave it as it is."""
        self.stamps.pop(path, None)
        for mark in self.marks.values():
            if path in mark.earlier:
                mark.left.setdefault(path, (reason, mark.earlier.pop(path)))
                mark.doubtful.discard(path)

    def _on_remain(self, sentence: str) -> None:
        for mark in self.marks.values():
            if sentence not in mark.remaining:
                mark.remaining.append(sentence)

    def _on_present(self, path: str, entry: Any, stamp: Any) -> None:
        """`entry` is the path's present version. None means that no present version is stored any more."""
        known = _entry(entry)
        if known is None:
            self.present.pop(path, None)
        else:
            self.present[path] = known, tuple(stamp)

    def _on_whole_mark(self, number: int, content: dict[str, Any]) -> None:
        """All of one mark, as `_rewrite` writes it."""
        mark = self.marks[number] = Mark()
        mark.earlier = {path: _entry(entry) for path, entry in content["earlier"].items()}
        mark.left = {path: (reason, _entry(entry)) for path, (reason, entry) in content["left"].items()}
        mark.doubtful, mark.remaining = set(content["doubtful"]), content["remaining"]

    # Keeping the journal small

    def _entries(self) -> Iterator[Entry | None]:
        yield from (entry for entry, _ in self.present.values())
        for mark in self.marks.values():
            yield from mark.earlier.values()
            yield from (entry for _, entry in mark.left.values())

    def tidy(self) -> None:
        """Delete the stored contents that no entry refers to, and rewrite the file if most records are obsolete."""
        entries = list(self._entries())
        self.stamps = {path: stamp for path, stamp in self.stamps.items() if self.has_version(path)}
        self.store.keep_only({entry.content for entry in entries if entry})
        if self._records > 2 * len(entries) + _SPARE_RECORDS:
            with contextlib.suppress(OSError):
                self._rewrite()

    def _rewrite(self) -> None:
        """Replace the file with the fewest records that give the present state."""
        records: list[Any] = [self.header, ["changed", self.stamps]]
        records += [["present", path, *known] for path, known in self.present.items()]
        for number, mark in self.marks.items():
            content = {"earlier": mark.earlier, "left": mark.left, "remaining": mark.remaining}
            records.append(["whole_mark", number, {**content, "doubtful": [*mark.doubtful]}])
        data, flags = "".join(_encode(each) + "\n" for each in records).encode(), getattr(os, "O_BINARY", 0)
        with open(
            os.open(self._path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | flags, 0o600), "wb"
        ) as file:
            file.write(data)
        self._close_file()  # Windows cannot replace a file that is open.
        try:
            os.replace(self._path + ".new", self._path)
            self._records, self._size = len(records), len(data)
        finally:
            self._open_file()

    def _open_file(self) -> None:
        self._descriptor = os.open(self._path, os.O_WRONLY | getattr(os, "O_BINARY", 0))
        descriptors.of_journals.add(self._descriptor)
        os.lseek(self._descriptor, self._size, os.SEEK_SET)

    def _close_file(self) -> None:
        if self._descriptor >= 0:
            descriptors.of_journals.discard(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1

    def close(self) -> None:
        """Close the file. The journal stays on disk."""
        self._close_file()
        self.tree.set_sandbox_root(None)


def _entry(fields: Any) -> Entry | None:
    """Turn a list that was read from JSON into an `Entry`. An `Entry` or None is returned as it is."""
    return Entry(*fields) if type(fields) is list else fields
