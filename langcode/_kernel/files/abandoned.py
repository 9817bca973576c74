"""Cleans up after sessions that were killed, and deletes old journals and kept files.

A killed session leaves its journal on disk. If the journal has a provisional mark, the session was in the middle of a
preview, a dry run or an attempt, and the files go back to that mark.
"""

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
    """Undo the unfinished work of killed sessions in the working folder `root`. Returns notices for the user."""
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
    """List a folder of journals, newest first. A journal's name starts with the time at which it was created."""
    try:
        return sorted(os.listdir(place), reverse=True)
    except FileNotFoundError:
        return []


def _recover(folder: str) -> None:
    """Restore and delete one journal, unless a live session is using it."""
    if not os.path.exists(places.journal_file(folder)):
        return
    with contextlib.closing(places.JournalLock(folder)) as lock:
        if not lock.take():
            # The killed host's supervisor may be restoring this journal. Wait, so that no cell starts meanwhile.
            lock.share()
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
    """Delete the kept files, notices and journals in `home` that are older than `places.KEPT_DAYS`."""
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
    """Delete an old journal, unless it is in use or still has work to undo in a working folder that exists."""
    with contextlib.closing(places.JournalLock(folder)) as lock:
        if not lock.take():
            return
        if os.path.exists(places.journal_file(folder)):
            with contextlib.closing(Journal(folder)) as journal:
                if os.path.isdir(journal.tree.root) and journal.provisional:
                    return
    places.remove_journal(folder)
