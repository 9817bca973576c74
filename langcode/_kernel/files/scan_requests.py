"""Answers the host's requests to a `ScanTracker`.

For a local kernel this module runs in the host. If only the kernel can reach the working folder, as on a Jupyter
server, it runs in the kernel.
"""

from __future__ import annotations

import os
from typing import Any

from . import abandoned, places
from .scanning import ScanTracker
from .tree import reason_for, working_folder

_trackers: dict[str, ScanTracker] = {}
"""The open trackers, by their journal's folder."""


def locate(root: str | None) -> dict[str, Any]:
    """Prepare for a journal that the kernel will keep, by undoing what killed sessions left in the working folder.

    Returns the working folder as `root`, the `place` that holds its journals, and `notices` for the user.
    """
    root, home = working_folder(root), places.home()
    notices = abandoned.recover(root, home)
    return {
        "root": root,
        "place": os.path.join(places.journals_of(home, root), ""),
        "notices": notices,
    }


def answer(folder: str, header: dict[str, Any], method: str, request: dict[str, Any]) -> dict[str, Any]:
    """Pass a request to `Tracker.answer` for the journal in `folder`. The result has a `value`, or an `error`."""
    try:
        tracker = _open_tracker(folder, header)
        try:
            return {"value": tracker.answer(method, request)}
        finally:
            if tracker.is_released:
                del _trackers[folder]
    except (OSError, ValueError, KeyError) as error:
        return {"error": reason_for(error)}


def _open_tracker(folder: str, header: dict[str, Any]) -> ScanTracker:
    # If a fork's kernel has written the journal since, it must be read again.
    if folder in _trackers and not _trackers[folder].journal.is_current:
        _trackers.pop(folder).release()
    if folder not in _trackers:
        _trackers[folder] = ScanTracker(folder, header)
        if not _trackers[folder].was_reopened:
            abandoned.expire(places.home_of(folder))
    return _trackers[folder]
