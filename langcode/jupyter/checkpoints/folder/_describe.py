"""What cells did to the working folder, in words."""

import stat
from typing import Any, Literal

from langcode.jupyter.changes._records import Change
from langcode.jupyter.checkpoints.folder._history import Entry, History, Mark
from langcode.jupyter.workspace._requests import Session

_DIFFS = 50
"""Later files get a summary alone."""


async def describe_changes(session: Session, history: History, mark: Mark) -> list[Change]:
    """One change for each path that a restore to the mark would put back."""
    states = {path: (old, history.entries.get(path)) for path, old in sorted(mark.earlier.items())}
    texts = [path for path, pair in states.items() if all(map(_is_file_or_absent, pair))][:_DIFFS]
    pairs = [[entry and entry.content for entry in states[path]] for path in texts]
    found = (
        await history.disk.call(session, "contents:compare", store=history.disk.store, pairs=pairs)
        if pairs
        else []
    )
    comparisons = dict(zip(texts, found, strict=True))
    return [_change(path, old, new, comparisons.get(path)) for path, (old, new) in states.items()]


def _is_file_or_absent(entry: Entry | None) -> bool:
    return entry is None or (stat.S_ISREG(entry.mode) and entry.content is not None)


def _change(path: str, old: Entry | None, new: Entry | None, comparison: Any) -> Change:
    old_lines, new_lines, diff = comparison or (None, None, "")
    if old is None or new is None:
        kind: Literal["added", "removed"] = "added" if old is None else "removed"
        what = _describe(new, new_lines) if old is None else _describe(old, old_lines)
        return Change(path, kind, f"{kind}, {what}", diff if old is None else "")
    before, after, facts = _describe(old, old_lines), _describe(new, new_lines), []
    if before != after:
        facts.append(f"{old_lines:,} → {after}" if comparison else f"{before} → {after}")
    elif old.content != new.content or old.mode == new.mode:
        facts.append(f"content changed, {after}")
    if old.mode != new.mode and stat.S_IFMT(old.mode) == stat.S_IFMT(new.mode):
        facts.append(f"mode {stat.S_IMODE(old.mode):o} → {stat.S_IMODE(new.mode):o}")
    return Change(path, "changed", ", ".join(facts), diff)


def _describe(entry: Entry | None, lines: int | None) -> str:
    assert entry is not None
    if stat.S_ISDIR(entry.mode):
        return "a folder"
    if stat.S_ISLNK(entry.mode):
        return f"a link to {entry.content}"
    count, unit = (entry.size, "byte") if lines is None else (lines, "line")
    return f"{count:,} {unit}{'s' * (count != 1)}"
