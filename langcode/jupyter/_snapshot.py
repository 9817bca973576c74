"""Lists what changed between two moments, for previews and for an agent's attempts.

`take_snapshot` records the first moment, and `changes_since` compares the present with it. Variables are compared
in the kernel, by `_kernel/changes/`, which works in any executor. Changed files come from a session's journal.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.text import clip
from langcode.errors import CheckpointError, KernelError, SessionClosedError
from langcode.jupyter._changes import Change, Changes
from langcode.jupyter._checkpoints.journaled import MarkHandle
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.session import Session

Caller = Callable[[KernelCall[Any]], Awaitable[Any]]
"""Makes a call of kernel-side code, in a session's kernel or in another executor."""

_SUMMARY_CHARS = 1000
_UNKNOWN_LISTED = 10
_FILES_UNTRACKED = "Files are not tracked, so changes to them are neither listed nor undone."


@dataclass(frozen=True)
class Snapshot:
    """A record of a session at one moment, from which `changes_since` lists what has changed.

    Get one from `Jupyter.take_snapshot`, and pass it to `Jupyter.changes_since`. It has checksums and short
    descriptions rather than values, so it cannot be restored: use a checkpoint for that. It needs no closing.
    Treat it as opaque, since its fields may change in any release.
    """

    # The kernel's survey of the variables, or None if it failed, in which case `refusal` says why.
    variables: Any
    refusal: str | None
    # How often each exposed function that may write had been called.
    calls: Counter[str]
    # The journal's `MarkHandle`, which is a private type, or None if files are not tracked.
    files: object


async def take_snapshot(
    call: Caller, code: str, session: Session | None = None, point: CheckpointState | MarkHandle | None = None
) -> Snapshot:
    """Record the variables, and the calls of exposed functions so far.

    Args:
        call: Calls kernel-side code.
        code: The code that is about to run. Large values that it cannot reach are compared only by a sample.
        session: Without one, as for another library's executor, only variables are compared.
        point: A checkpoint of the present state. Changed files are listed if it covers them.
    """
    files = point.files if isinstance(point, CheckpointState) else point
    calls = Counter(session.kernels.functions.writes_made if session else ())
    try:
        return Snapshot(await survey_variables(call, code), None, calls, files)
    except SessionClosedError:
        raise
    except KernelError as error:
        return Snapshot(None, str(error), calls, files)


async def changes_since(before: Snapshot, call: Caller, session: Session | None = None) -> Changes:
    """List what has changed since a snapshot. Whatever could not be compared is named in `Changes.unknown`."""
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
    if session is None or not isinstance(before.files, MarkHandle):
        unknown.append(_FILES_UNTRACKED)
    else:
        try:
            async with session.files.turn():
                files, unseen = await session.files.changes(before.files)
        except CheckpointError as error:
            unseen = [str(error)]
        unknown += unseen
    calls = session.kernels.functions.writes_made - before.calls if session else ()
    return Changes(tuple(variables), tuple(files), tuple(calls), tuple(unknown))


async def survey_variables(call: Caller, code: str = "") -> Any:
    """Record the variables as they are, for `compare_variables`.

    Args:
        call: Calls kernel-side code.
        code: The code that is about to run. The variables that it can reach are read in full, and other large
            values are sampled. If it is empty, every variable is read in full.

    Returns:
        JSON data, which can also be compared in a fork of the kernel or after a restore.
    """
    return await call(KernelCall(kernel_side.changes.variables.survey, code))


async def compare_variables(call: Caller, survey: Any) -> tuple[list[Change], list[str]]:
    """List the variables that were added, changed or removed since the survey. Imports are left out.

    Returns:
        The changes, and sentences that name the variables that the code could reach and that cannot be compared.

    Raises:
        KernelError: If the kernel gave no usable answer.
    """
    answer = await call(KernelCall(kernel_side.changes.variables.compare, before=survey))
    try:
        return [_checked_change(*row) for row in answer["changes"]], _unknown_sentences(answer["unknown"])
    except (TypeError, ValueError, KeyError) as error:
        raise KernelError("The kernel's list of changed variables is malformed.") from error


def _unknown_sentences(rows: list[list[str]]) -> list[str]:
    sentences = [clip(f"`{name}` could not be compared: {reason}.", _SUMMARY_CHARS) for name, reason in rows]
    if len(rows) > _UNKNOWN_LISTED:
        names = ", ".join(f"`{name}`" for name, _ in rows[_UNKNOWN_LISTED:])
        sentences[_UNKNOWN_LISTED:] = [clip(f"These could not be compared either: {names}.", _SUMMARY_CHARS)]
    return sentences


def _checked_change(name: object, kind: Any, summary: object, loses_data: object) -> Change:
    if kind not in ("added", "changed", "removed"):
        raise ValueError(kind)
    return Change(str(name), kind, clip(str(summary), _SUMMARY_CHARS), loses_data=bool(loses_data))
