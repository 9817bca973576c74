"""Describes the changes to files since a mark, each with a summary and a diff, as in `preview.changes.files`."""

from __future__ import annotations

import contextlib
import difflib
import os
import stat
from typing import NamedTuple

from .journal import Journal, Mark
from .planning import RestorePlan
from .versions import Entry, Source, read_at

MAX_CHANGES = 10_000
_DIFFS = 50
"""How many files get a diff. The others get only a summary."""
_DIFF_BYTES = 1 << 20
_COMPARED_LINES = 2_000
"""How many lines are compared, from the first difference on. difflib's time can grow with the square of this."""
_SHOWN_LINES = 40
_LINE_CHARS = 200


class _Version(NamedTuple):
    """One side of a change. `target` is a link's target, and `lines` is None unless the file was read as text."""

    mode: int
    size: int
    target: str
    lines: list[str] | None

    def describe(self, in_lines: bool) -> str:
        if stat.S_ISDIR(self.mode):
            return "a folder"
        if stat.S_ISLNK(self.mode):
            return f"a link to {self.target}"
        count, unit = (len(self.lines or ()), "line") if in_lines else (self.size, "byte")
        return f"{count:,} {unit}{'' if count == 1 else 's'}"


def describe(journal: Journal, mark: Mark, plan: RestorePlan) -> list[list[str]]:
    """Return a row for each path that differs from the mark: its name, the kind of change, a summary and a diff."""
    name, rows = journal.tree.name, []
    paths = sorted((plan.steps.keys() | plan.left.keys()) & mark.earlier.keys(), key=name)
    for index, path in enumerate(paths[:MAX_CHANGES]):
        entry = mark.earlier[path]
        try:
            status = journal.tree.status(path)
            old = entry and _earlier(journal, entry, index < _DIFFS)
            new = status and _present(journal, path, status, index < _DIFFS)
            rows.append([name(path), *_change(old, new, journal.store.has_content(path, status, entry))])
        except OSError:
            rows.append([name(path), "changed", "it cannot be read", ""])
    return rows


def _earlier(journal: Journal, entry: Entry, with_lines: bool) -> _Version:
    is_text = with_lines and stat.S_ISREG(entry.mode) and entry.content is not None
    lines = _lines(journal.store.content_of(entry)) if is_text else None
    return _Version(entry.mode, entry.size, entry.content or "", lines)


def _present(journal: Journal, path: str, status: os.stat_result, with_lines: bool) -> _Version:
    place = journal.tree.reach(path)
    lines = (
        _lines(journal.store.reading(place, status)) if with_lines and stat.S_ISREG(status.st_mode) else None
    )
    return _Version(
        status.st_mode, status.st_size, os.readlink(place) if stat.S_ISLNK(status.st_mode) else "", lines
    )


def _lines(content: contextlib.AbstractContextManager[Source]) -> list[str] | None:
    """Return a file's lines, or None if it is binary, too large or unreadable."""
    with contextlib.suppress(OSError, UnicodeDecodeError), content as source:
        data = read_at(source, 0, _DIFF_BYTES + 1)
        if len(data) <= _DIFF_BYTES and b"\0" not in data:
            return data.decode().splitlines()
    return None


def _change(old: _Version | None, new: _Version | None, has_same_content: bool) -> tuple[str, str, str]:
    """Return the kind of change, a summary and a diff. A version is None if nothing was at the path."""
    if old is None:
        assert new is not None
        return "added", f"added, {new.describe(new.lines is not None)}", _diff([], new.lines)
    if new is None:
        return "removed", f"removed, {old.describe(old.lines is not None)}", ""
    are_texts = old.lines is not None and new.lines is not None
    before, after, facts = old.describe(are_texts), new.describe(are_texts), []
    if before != after:
        facts.append(f"{len(old.lines or ()):,} → {after}" if are_texts else f"{before} → {after}")
    elif not has_same_content:
        facts.append(f"content changed, {after}")
    if old.mode != new.mode and stat.S_IFMT(old.mode) == stat.S_IFMT(new.mode):
        facts.append(f"mode {stat.S_IMODE(old.mode):o} → {stat.S_IMODE(new.mode):o}")
    return "changed", ", ".join(facts) or "owner or attributes changed", _diff(old.lines, new.lines)


def _diff(old: list[str] | None, new: list[str] | None) -> str:
    if old is None or new is None:
        return ""
    same = next((at for at, (a, b) in enumerate(zip(old, new)) if a != b), min(len(old), len(new)))
    start = max(same - 1, 0)
    end = start + _COMPARED_LINES
    # Blank lines replace the lines that both versions start with, so that the diff has the file's line numbers.
    before, after = ([""] * start + lines[start:end] for lines in (old, new))
    diff = list(difflib.unified_diff(before, after, n=1, lineterm=""))[2:]
    shown = [line[:_LINE_CHARS] for line in diff[:_SHOWN_LINES]]
    if len(diff) > _SHOWN_LINES or max(len(old), len(new)) > end:
        shown.append("…")
    return "\n".join(shown)
