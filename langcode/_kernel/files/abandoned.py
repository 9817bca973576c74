"""Journals whose session was killed. What it had not yet kept, such as a preview's writes, is undone."""

from __future__ import annotations

import contextlib
import os
import shutil

from . import places
from .journal import Journal
from .scanning import ScanTracker
from .tracker import Tracker
from .tree import reason_for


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
            if os.path.exists(places.journal_file(folder)):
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
    if not os.path.exists(places.journal_file(folder)):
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
        tracker.close()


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
        if os.path.exists(places.journal_file(folder)):
            with contextlib.closing(Journal(folder)) as journal:
                if os.path.isdir(journal.tree.root) and journal.provisional:
                    return
    places.remove_journal(folder)
