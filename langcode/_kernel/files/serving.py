"""The way to a scan's tracker, in the host or in a kernel."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import abandoned, places
from .scanning import ScanTracker
from .tree import reason_for

_trackers: dict[str, ScanTracker] = {}


def locate(root: str | None) -> dict[str, Any]:
    """On another machine: the working folder, the place of its journals, and notices of killed sessions."""
    root, home = os.path.realpath(root or sys.modules["IPython"].get_ipython().starting_dir), places.home()
    notices = abandoned.recover(root, home)
    return {
        "root": root,
        "place": os.path.join(places.journals_of(home, root), ""),
        "notices": notices,
    }


def serve(folder: str, header: dict[str, Any], op: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Call a method of the tracker of a journal. The answer has its `value`, or an `error`."""
    try:
        tracker = _trackers.get(folder)
        if tracker is not None and not tracker.journal.is_current:  # A fork's kernel wrote it.
            _trackers.pop(folder).release()
        if folder not in _trackers:
            _trackers[folder] = ScanTracker(folder, header)
            if not _trackers[folder].was_reopened:
                abandoned.expire(places.home_of(folder))
        arguments = dict(arguments)
        if "marks" in arguments:
            _trackers[folder].align(arguments.pop("marks"))
        if op != "close":
            return {"value": getattr(_trackers[folder], op)(**arguments)}
        abandoned.undo_provisional(_trackers.pop(folder))
        return {"value": None}
    except (OSError, ValueError, KeyError) as error:
        return {"error": reason_for(error)}
