"""Journals whose session was killed. What it had not yet kept, such as a preview's writes, is undone."""

from __future__ import annotations

import contextlib
import os
import shutil

from . import places
from .journal import FILE, Journal
from .scanning import ScanTracker
from .tracker import Tracker
from .tree import reason_for

_NAMED = 8


def recover(root: str, home: str | None = None) -> list[str]:
    """Finish the work of killed sessions in a working folder, and return what its user is to be told."""
    home = home or places.home()
    place, notices = places.journals_of(home, root), []
    if not os.path.isdir(place):
        return []
    places.prepare(home)
    for name in _newest_first(place):
        folder = os.path.join(place, name)
        try:
            _recover(folder)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            if os.path.exists(os.path.join(folder, FILE)):
                notices.append(
                    f"The journal of a killed session, in {folder}, cannot be used: {reason_for(error)}."
                )
    for name in _newest_first(place):
        with contextlib.suppress(OSError):
            if name.endswith(".txt"):
                with open(os.path.join(place, name), encoding="utf-8") as file:
                    notice = file.read()
                os.unlink(os.path.join(place, name))
                notices.append(notice)
    with contextlib.suppress(OSError):
        os.rmdir(place)
    return notices


def _newest_first(place: str) -> list[str]:
    """A journal's name starts with the time at which it began."""
    try:
        return sorted(os.listdir(place), reverse=True)
    except FileNotFoundError:
        return []


def _recover(folder: str) -> None:
    if not os.path.exists(os.path.join(folder, FILE)):
        return
    with contextlib.closing(places.JournalLock(folder)) as lock:
        if not lock.take():
            lock.share()  # If its supervisor is undoing it just now, no cell may start before that has ended.
            return
        with contextlib.closing(Journal(folder)) as journal:
            kind = ScanTracker if journal.header["way"] == "scan" else Tracker
        tracker = kind(folder, None, lock)
        try:
            tracker.after_kill()
        except BaseException:
            tracker.release()
            raise
        undo_provisional(tracker)


def undo_provisional(tracker: Tracker) -> None:
    """Go back to the oldest provisional mark, leave a notice for the next session, and delete the journal."""
    journal = tracker.journal
    try:
        numbers = journal.provisional
        if numbers and (notice := _undo(tracker, min(numbers))):
            with open(f"{journal.folder}.txt", "w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(notice)
    except BaseException:
        tracker.release()
        raise
    tracker.close()


def _undo(tracker: Tracker, number: int) -> str:
    mark, tree = tracker.journal.marks[number], tracker.tree
    for path in [path for path in mark.earlier if tree.is_private(path)]:
        del mark.earlier[path]  # It went with its sandbox.
    outcome = tracker.restore(number, offer=True)
    parts = {
        "These files are back as they were": outcome["undone"],
        "These were left as they are": [f"{name} ({why})" for name, why in outcome["files_left"].items()],
        "Other versions are kept": [f"{name} ({place})" for name, place in outcome["kept"].items()],
    }
    told = [f"{title}: {_listing(names)}." for title, names in parts.items() if names]
    start = "An earlier session here ended in the middle of a preview, a dry run or an attempt."
    return " ".join([start, *told]) if told else ""


def _listing(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (", and more" if len(names) > _NAMED else "")


def expire(home: str) -> None:
    """Delete old kept files and notices, and old journals that have nothing to undo or nowhere to undo it."""
    for path in _old_entries(os.path.join(home, "kept")):
        shutil.rmtree(path, ignore_errors=True)
    for place in _newest_first(os.path.join(home, "journals")):
        for path in _old_entries(os.path.join(home, "journals", place)):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                if path.endswith(".txt"):
                    os.unlink(path)
                    os.rmdir(os.path.dirname(path))
                else:
                    _expire_journal(path)


def _old_entries(folder: str) -> list[str]:
    old = []
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            with contextlib.suppress(OSError):
                if places.is_expired(os.path.join(folder, name)):
                    old.append(os.path.join(folder, name))
    return old


def _expire_journal(folder: str) -> None:
    with contextlib.closing(places.JournalLock(folder)) as lock:
        if not lock.take():
            return
        if os.path.exists(os.path.join(folder, FILE)):
            with contextlib.closing(Journal(folder)) as journal:
                if os.path.isdir(journal.tree.root) and journal.provisional:
                    return
    places.remove_journal(folder)
