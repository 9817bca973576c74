"""What the front ends share about undo: a step's checkpoint, and a restore in words."""

from __future__ import annotations

from langcode.errors import CheckpointError
from langcode.jupyter import Checkpoint, RestoreReport
from langcode.jupyter._adapter import ExecutorAdapter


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
