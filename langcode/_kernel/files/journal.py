"""What was at each path that cells have changed, for each checkpoint. It outlives any kill.

The file has a line of JSON for each record, written before the change that it is about. The first is the header.
Each other one is a list: the name of an `_on_` method, and its arguments. `docs/undoing-files.md` has the format.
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
_REMARKS = 20
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Mark:
    """A checkpoint's files, as their difference from the present.

    Attributes:
        earlier: For each path that cells have changed since, what was there.
        doubtful: Those of the paths that someone else may have written too.
        left: For each path that will not go back, the reason, and what was there.
        remaining: Sentences about other things that the cells did, and that cannot be undone.
    """

    def __init__(self) -> None:
        self.earlier: dict[str, Entry | None] = {}
        self.doubtful: set[str] = set()
        self.left: dict[str, tuple[str, Entry | None]] = {}
        self.remaining: list[str] = []


class Journal:
    """One for a session, and for the forks that take turns with it.

    Attributes:
        stamps: Each changed path as the cells left it. One that they may still be writing is missing.
        present: What is known to be at a path now, and its stamp with the time of change. A scan knows all of them.
    """

    def __init__(self, folder: str, header: dict[str, Any] | None = None) -> None:
        """Open the journal in a folder, or with a `header` begin one. Raises `ValueError` for another format."""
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
                if not line.endswith(b"\n"):  # Cut short, so the change that it was about never happened.
                    break
                kind, *arguments = json.loads(line)
                getattr(self, f"_on_{kind}")(*arguments)
                self._records, self._size = self._records + 1, self._size + len(line)
        return header

    def record(self, kind: RecordKind, *arguments: Any) -> None:
        """Write a record and apply it. Raises `OSError`, and changes nothing, if it cannot be written."""
        line = (_encode([kind, *arguments]) + "\n").encode()
        if (written := os.write(self._descriptor, line)) != len(line):
            os.ftruncate(self._descriptor, os.lseek(self._descriptor, -written, os.SEEK_CUR))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._records, self._size = self._records + 1, self._size + written
        getattr(self, f"_on_{kind}")(*arguments)

    def note(self, kind: RecordKind, *arguments: Any) -> None:
        """As `record`, for what is so even if the disk is too full to say it."""
        try:
            self.record(kind, *arguments)
        except OSError:
            getattr(self, f"_on_{kind}")(*arguments)
            self._records += _SPARE_RECORDS  # The next `tidy` writes the file anew.

    def remark(self, sentence: str) -> None:
        """The cells did something that no restore takes back."""
        marks = self.marks.values()
        if any(sentence not in mark.remaining and len(mark.remaining) < _REMARKS for mark in marks):
            self.note("remain", sentence)

    def set_provisional(self, number: int, is_provisional: bool) -> None:
        """Say whether files go back to a mark if the session is killed. Only saying that they do can fail.

        This is a file's existence and not a record, since it must be possible to take it back on a full disk.
        """
        path = os.path.join(self.folder, f"{_PROVISIONAL}{number}")
        if is_provisional:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    @property
    def provisional(self) -> set[int]:
        names = set(os.listdir(self.folder))
        return {number for number in self.marks if f"{_PROVISIONAL}{number}" in names}

    def show_life(self) -> None:
        """The file's time says until when its writer lived."""
        with contextlib.suppress(OSError):
            os.utime(self._path)

    @property
    def last_sign_of_life(self) -> float:
        return os.stat(self._path).st_mtime

    @property
    def is_current(self) -> bool:
        """False if another process has written the file since this one did."""
        status = os.stat(self._path)
        return status.st_size == self._size and os.path.samestat(status, os.fstat(self._descriptor))

    def lacks(self, path: str) -> bool:
        """Whether some mark does not yet have what is at this path."""
        for mark in self.marks.values():  # noqa: SIM110  # This runs in each paused call, and `any` is slower.
            if path not in mark.earlier:
                return True
        return False

    def has(self, path: str) -> bool:
        return any(path in mark.earlier for mark in self.marks.values())

    def changed_paths(self) -> set[str]:
        """Return the paths for which any mark has an earlier version."""
        return {path for mark in self.marks.values() for path in mark.earlier}

    def other_names(self, path: str, status: os.stat_result | None) -> list[str]:
        """The changed paths that are hard links to the same file, and that nobody else has touched since."""
        if status is None or stat.S_ISDIR(status.st_mode) or self.store.names_of(status) < 2:
            return []
        stamp = stamp_of(status)
        return [other for other, known in self.stamps.items() if known == stamp and other != path]

    def before(self, path: str, status: os.stat_result | None, *, by_copy: bool) -> Entry | None:
        """Keep what is at a path that is about to change, if a mark needs it. Returns it, or None."""
        if status is None or not self.lacks(path):
            return None
        entry, stamp = self.present.get(path, (None, ()))
        if entry is not None and not entry.refusal and stamp == full_stamp(status):
            return entry
        return self.store.keep(path, status, by_copy=by_copy)

    # The records

    def _on_mark(self, number: int) -> None:
        self.marks.setdefault(number, Mark())

    def _on_drop(self, number: int) -> None:
        self.marks.pop(number, None)

    def _on_change(self, path: str, entry: Any) -> None:
        """The cells are about to change a path. `entry` is what is there, for the marks that lack it."""
        self.stamps.pop(path, None)
        entry = _entry(entry)
        for mark in self.marks.values():
            mark.earlier.setdefault(path, entry)

    def _on_changed(self, stamps: dict[str, Any]) -> None:
        for path, stamp in stamps.items():
            self.stamps[path] = stamp and tuple(stamp)

    def _on_back(self, path: str, entry: Any) -> None:
        """The path is as `entry` says again, or never stopped being so."""
        entry = _entry(entry)
        for mark in self.marks.values():
            if path in mark.earlier and mark.earlier[path] == entry:
                del mark.earlier[path]
                mark.doubtful.discard(path)

    def _on_doubt(self, path: str) -> None:
        for mark in self.marks.values():
            if path in mark.earlier:
                mark.doubtful.add(path)

    def _on_leave(self, path: str, reason: str) -> None:
        """What is at the path now is not, or may not be, the cells' to take back."""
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
        known = _entry(entry)
        if known is None:
            self.present.pop(path, None)
        else:
            self.present[path] = known, tuple(stamp)

    def _on_whole_mark(self, number: int, content: dict[str, Any]) -> None:
        mark = self.marks[number] = Mark()
        mark.earlier = {path: _entry(entry) for path, entry in content["earlier"].items()}
        mark.left = {path: (reason, _entry(entry)) for path, (reason, entry) in content["left"].items()}
        mark.doubtful, mark.remaining = set(content["doubtful"]), content["remaining"]

    # Size

    def _entries(self) -> Iterator[Entry | None]:
        yield from (entry for entry, _ in self.present.values())
        for mark in self.marks.values():
            yield from mark.earlier.values()
            yield from (entry for _, entry in mark.left.values())

    def tidy(self) -> None:
        """Delete the contents that nothing needs, and rewrite a file that is mostly about dropped marks."""
        entries = list(self._entries())
        self.stamps = {path: stamp for path, stamp in self.stamps.items() if self.has(path)}
        self.store.keep_only({entry.content for entry in entries if entry})
        if self._records > 2 * len(entries) + _SPARE_RECORDS:
            with contextlib.suppress(OSError):
                self._rewrite()

    def _rewrite(self) -> None:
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
        self._close_file()  # Windows replaces no open file.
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
        """Let go of the file, which stays."""
        self._close_file()
        self.tree.set_sandbox_root(None)


def _entry(fields: Any) -> Entry | None:
    return Entry(*fields) if type(fields) is list else fields
