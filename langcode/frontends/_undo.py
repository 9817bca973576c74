"""What the front ends share about undo: a step's checkpoint, a restore in words, and a preview's refusals."""

from __future__ import annotations

import re

from langcode.errors import CheckpointError
from langcode.jupyter import Checkpoint, RestoreReport
from langcode.jupyter.adapter import ExecutorAdapter

_ADVICE_TO_FORCE = re.compile(r"[Ff]orce it\b|anyway, pass force=True")


async def checkpoint_for_undo(adapter: ExecutorAdapter, *, provisional: bool = False) -> Checkpoint:
    """A checkpoint that covers files, unless the session has turned that off or its files cannot be covered."""
    try:
        point: Checkpoint = await adapter.checkpoint(provisional=provisional)
    except CheckpointError:
        point = await adapter.checkpoint(files=False)
    return point


def describe_restore(point: Checkpoint, report: RestoreReport) -> str:
    """What went back, and what did not."""
    if not report.complete:
        rest = "All else went back." if point.covers_files else "Other variables went back, and no files did."
        return f"{report} {rest}"
    what = "Variables and files are" if point.covers_files else "Variables, but not files, are"
    return f"{what} as they were. {report}".strip()


def tells_of_refusal(text: str) -> bool:
    """Whether an error, or a previewed cell's text, has one of our refusals that `force` would lift.

    This only decides whether to offer forcing. Nothing that is claimed about an undo rests on it.
    """
    return _ADVICE_TO_FORCE.search(text) is not None
