"""Lists what changed between two moments, for previews and for an agent's attempts.

`take_snapshot` records the first moment, and `changes_since` compares the present with it. Variables are compared
in the kernel, by `_kernel/changes/`, which works in any executor. Changed files come from a session's journal.

Given an exact checkpoint, a snapshot leaves large arrays unread. If a cell then writes to one, its old values are
read in a kernel that is started from that checkpoint, and ended at once.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import anyio

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.text import clip
from langcode.errors import CheckpointError, KernelError, SessionClosedError
from langcode.jupyter._backends.interface import KernelState
from langcode.jupyter._changes import Change, Changes
from langcode.jupyter._checkpoints.copied import Copy
from langcode.jupyter._checkpoints.journaled import MarkHandle
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.query import QUERY_SECONDS, evaluate_in
from langcode.jupyter._session.session import Session
from langcode.jupyter._session.transcript import RESEEDED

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
    # The exact checkpoint that has the large arrays which the survey did not read, or None if it read them all.
    fork: Any = None


class VariableChanges(NamedTuple):
    """A kernel's comparison of its variables with a survey.

    Attributes:
        changes: The variables that were added, changed or removed.
        unknown: Sentences that name the variables that the code could reach and that cannot be compared.
        unfinished: What the survey's checkpoint needs to settle some of those, or None if it cannot settle any.
    """

    changes: list[Change]
    unknown: list[str]
    unfinished: Any = None


async def take_snapshot(
    call: Caller, code: str, session: Session | None = None, point: CheckpointState | None = None
) -> Snapshot:
    """Record the variables, and the calls of exposed functions so far.

    Args:
        call: Calls kernel-side code.
        code: The code that is about to run. Large values that it cannot reach are compared only by a sample.
        session: Without one, as for another library's executor, only variables are compared.
        point: A checkpoint of the present state. Changed files are listed if it covers them.
    """
    files = point.files if point else None
    calls = Counter(session.kernels.functions.writes_made if session else ())
    fork = await _fork_of_present(session, point) if session and point else None
    try:
        return Snapshot(await survey_variables(call, code, fork is not None), None, calls, files, fork)
    except SessionClosedError:
        raise
    except KernelError as error:
        return Snapshot(None, str(error), calls, files)


async def _fork_of_present(session: Session, point: CheckpointState) -> KernelState | None:
    """Return a checkpoint's fork, if that has the session's present values and can be expected to stay open."""
    fork, is_kept_open = point.variables, point.is_provisional or point.files is not None
    # Background tasks would run again in a kernel that is started from the fork, and might change its values.
    if isinstance(fork, Copy) or not (fork.is_at_rest and is_kept_open and point.backend is session.backend):
        return None
    if point.transcript == session.transcript:
        return fork
    now = await session.live_entries()
    then = point.transcript.live_entries(now)
    is_present = now[: len(then)] == then and all(entry.text == RESEEDED.text for entry in now[len(then) :])
    return fork if is_present else None


async def changes_since(before: Snapshot, call: Caller, session: Session | None = None) -> Changes:
    """List what has changed since a snapshot. Whatever could not be compared is named in `Changes.unknown`."""
    return await finish_changes(before, *await begin_changes(before, call, session))


async def begin_changes(
    before: Snapshot, call: Caller, session: Session | None
) -> tuple[VariableChanges, Changes]:
    """Do the part of `changes_since` that needs the session. Returns the variables' changes, and all the others."""
    variables = VariableChanges([], [])
    files: list[Change] = []
    unknown: list[str] = []
    refusal = before.refusal
    try:
        if not refusal:
            variables = await compare_variables(call, before.variables)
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
    return variables, Changes((), tuple(files), tuple(calls), tuple(unknown))


async def finish_changes(before: Snapshot, variables: VariableChanges, others: Changes) -> Changes:
    """Do the rest of `changes_since`. This needs only the snapshot's checkpoint, and only if an array was written."""
    if before.fork is not None and variables.unfinished is not None:
        call = KernelCall(kernel_side.changes.variables.finish, before.variables, variables.unfinished)
        # If the checkpoint is gone, the first answer stands. It names what could not be compared.
        with anyio.move_on_after(QUERY_SECONDS), contextlib.suppress(CheckpointError, KernelError):
            kernel = await before.fork.start_kernel()
            try:
                variables = _checked(await call.run(functools.partial(evaluate_in, kernel, seconds=None)))
            finally:
                with anyio.CancelScope(shield=True):
                    await kernel.close()
    return replace(others, variables=tuple(variables.changes), unknown=(*variables.unknown, *others.unknown))


async def survey_variables(call: Caller, code: str = "", has_checkpoint: bool = False) -> Any:
    """Record the variables as they are, for `compare_variables`.

    Args:
        call: Calls kernel-side code.
        code: The code that is about to run. The variables that it can reach are read in full, and other large
            values are sampled. If it is empty, every variable is read in full.
        has_checkpoint: Whether an exact checkpoint has the present values. Large arrays are then left unread.

    Returns:
        JSON data, which can also be compared in a fork of the kernel or after a restore.
    """
    return await call(KernelCall(kernel_side.changes.variables.survey, code, has_checkpoint))


async def compare_variables(call: Caller, survey: Any) -> VariableChanges:
    """List the variables that were added, changed or removed since the survey. Imports are left out.

    Raises:
        KernelError: If the kernel gave no usable answer.
    """
    return _checked(await call(KernelCall(kernel_side.changes.variables.compare, before=survey)))


def _checked(answer: Any) -> VariableChanges:
    try:
        changes = [_checked_change(*row) for row in answer["changes"]]
        return VariableChanges(changes, _unknown_sentences(answer["unknown"]), answer["unfinished"])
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
