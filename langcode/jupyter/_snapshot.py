"""What cells did to the variables, over any executor. `kernel/changes/` does the work."""
# MERGED, was: Finding what changed between two moments: the one mechanism behind previews and an agent's attempts.

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from langcode._support.kernel_calls import Call, kernel_side
from langcode._support.text import clip
from langcode.errors import CheckpointError, KernelError, SessionClosedError
from langcode.jupyter._changes import Change, Changes
from langcode.jupyter._checkpoints.journaled import MarkHandle
from langcode.jupyter._session.session import Session

Caller = Callable[[Call[Any]], Awaitable[Any]]

_SUMMARY_CHARS = 1000
_UNKNOWN_LISTED = 10


async def survey_variables(call: Caller, code: str = "") -> Any:
    """Note the variables as they are, for `compare_variables`.

    Args:
        call: The way to the kernel.
        code: What is about to run. The variables that it can reach are read whole, and of any other large value
            only a sample. Without it, every variable is read whole.

    Returns:
        JSON data, which can also be compared in a fork of the kernel or after a restore.
    """
    return await call(Call(kernel_side.changes.variables.survey, code))


async def compare_variables(call: Caller, survey: Any) -> tuple[list[Change], list[str]]:
    """List the variables that were added, changed or removed since the survey. Imports are left out.

    Returns:
        The changes, and sentences that name the variables which the code could reach and which cannot be compared.

    Raises:
        KernelError: The kernel gave no usable answer.
    """
    answer = await call(Call(kernel_side.changes.variables.compare, before=survey))
    try:
        return [_change(*row) for row in answer["changes"]], _unknown(answer["unknown"])
    except (TypeError, ValueError, KeyError) as error:
        raise KernelError("The kernel's list of changed variables is malformed.") from error


def _unknown(rows: list[list[object]]) -> list[str]:
    sentences = [clip(f"`{name}` could not be compared: {reason}.", _SUMMARY_CHARS) for name, reason in rows]
    if len(rows) > _UNKNOWN_LISTED:
        names = ", ".join(f"`{name}`" for name, _ in rows[_UNKNOWN_LISTED:])
        sentences[_UNKNOWN_LISTED:] = [clip(f"Nor could {names}.", _SUMMARY_CHARS)]
    return sentences


def _change(name: object, kind: Any, summary: object, loses_data: object) -> Change:
    if kind not in ("added", "changed", "removed"):
        raise ValueError(kind)
    return Change(str(name), kind, clip(str(summary), _SUMMARY_CHARS), loses_data=bool(loses_data))


FILES_UNTRACKED = "Files are not tracked, so changes to them are neither listed nor undone."


@dataclass(frozen=True)
class Snapshot:
    """The earlier of the two moments."""

    variables: Any
    refusal: str | None
    """Why the variables could not be looked at."""
    calls: Counter[str]
    files: MarkHandle | None


async def take_snapshot(
    call: Caller, code: str, session: Session | None = None, files: MarkHandle | None = None
) -> Snapshot:
    """`code` is what is about to run: large values that it cannot reach are compared only by a sample.

    Without a `session`, as for someone else's executor, only variables are compared.
    """
    calls = Counter(session.kernels.functions.writes_made if session else ())
    try:
        return Snapshot(await survey_variables(call, code), None, calls, files)
    except SessionClosedError:
        raise
    except KernelError as error:
        return Snapshot(None, str(error), calls, files)


async def changes_since(before: Snapshot, call: Caller, session: Session | None = None) -> Changes:
    """What has changed since the snapshot. Whatever cannot be looked at is named in `unknown`."""
    variables: list[Change] = []
    files: list[Change] = []
    unknown: list[str] = []
    refusal = before.refusal
    try:
        if not refusal:
            variables, unknown = await compare_variables(call, before.variables)
    except SessionClosedError:
        raise
    except KernelError as error:
        refusal = str(error)
    if refusal:
        unknown.append(f"The variables could not be compared. {refusal}")
    if session is None or before.files is None:
        unknown.append(FILES_UNTRACKED)
    else:
        try:
            async with session.files.turn():
                files, unseen = await session.files.changes(before.files)
        except CheckpointError as error:
            unseen = [str(error)]
        unknown += unseen
    calls = session.kernels.functions.writes_made - before.calls if session else ()
    return Changes(tuple(variables), tuple(files), tuple(calls), tuple(unknown))
