"""`%undo`, `%redo`, `%changes`, `%%preview` and `%commit`."""

from __future__ import annotations

import anyio

from langcode._support.text import clip
from langcode.errors import CheckpointError, UsageError
from langcode.jupyter._client.preview import AsyncPreview, try_cell
from langcode.jupyter._served import step_displays
from langcode.jupyter._served.request import Command, NotebookRequest


async def _undo(request: NotebookRequest, line: str, body: str) -> None:
    steps, report = await request.steps.undo(_count("%undo", line))
    request.display(step_displays.undone(steps, report, can_redo=bool(request.steps.redo_count)))


async def _redo(request: NotebookRequest, line: str, body: str) -> None:
    request.display(step_displays.redone(*await request.steps.redo(_count("%redo", line))))


async def _changes(request: NotebookRequest, line: str, body: str) -> None:
    _refuse_arguments("%changes", line)
    steps = await request.steps.all()
    request.display(step_displays.history(steps, request.steps.redo_count, request.steps.why_dropped))


async def _preview(request: NotebookRequest, line: str, body: str) -> None:
    if line not in ("", "--force"):
        raise UsageError(
            f"%%preview takes only --force, not {clip(line, 60)!r}. Put the code on the lines below."
        )
    if not body.strip():
        raise UsageError("%%preview needs code on the lines below it.")
    session, steps = request.jupyter._session, request.steps
    steps.preview = None
    async with steps.aside():
        cell = request.new_cell(body)
        with session.recovery.postponed():
            outcome = await try_cell(session, cell, files=session.files.is_tracked, force=bool(line))
    preview = AsyncPreview(request.jupyter, outcome)
    for note in cell.notes:
        request.warn(note)
    if preview.refused:
        request.warn(
            "The cell was refused something that a preview cannot take back. %%preview --force allows it."
        )
    request.display(step_displays.previewed(preview.changes, preview.report, can_commit=preview.can_commit))
    if preview.can_commit:
        steps.preview = body, outcome


async def _commit(request: NotebookRequest, line: str, body: str) -> None:
    _refuse_arguments("%commit", line)
    if request.steps.preview is None:
        raise CheckpointError("There is nothing to commit. %commit must come straight after a %%preview.")
    code, outcome = request.steps.preview
    preview = AsyncPreview(request.jupyter, outcome)
    async with request.steps.step(f"[{request.count}]", code):
        with anyio.CancelScope(shield=True), request.jupyter._session.recovery.postponed():
            report = await preview.commit()
    request.display(step_displays.committed(preview.changes, report))


def _count(command: str, line: str) -> int:
    if not line:
        return 1
    if not (line.isascii() and line.isdigit() and len(line) < 10 and int(line)):
        raise UsageError(f"{command} takes a number of steps, as in `{command} 2`, not {clip(line, 60)!r}.")
    return int(line)


def _refuse_arguments(command: str, line: str) -> None:
    if line:
        raise UsageError(f"{command} takes no arguments, and was given {clip(line, 60)!r}.")


STEP_COMMANDS: dict[str, Command] = {
    "%undo": _undo,
    "%redo": _redo,
    "%changes": _changes,
    "%%preview": _preview,
    "%commit": _commit,
}
