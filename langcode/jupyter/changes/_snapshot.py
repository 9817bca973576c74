"""Finding what changed between two moments: the one mechanism behind previews and an agent's attempts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from langcode.errors import CheckpointError, KernelError, SessionClosedError
from langcode.jupyter.changes._records import Change, Changes
from langcode.jupyter.changes._variables import compare_variables, survey_variables
from langcode.jupyter.checkpoints.files import MarkHandle
from langcode.jupyter.session._session import Session

Call = Callable[[str, dict[str, Any]], Awaitable[Any]]
"""Calls a kernel-side function, as `_inject.call` does."""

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
    call: Call, code: str, session: Session | None = None, files: MarkHandle | None = None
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


async def changes_since(before: Snapshot, call: Call, session: Session | None = None) -> Changes:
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
