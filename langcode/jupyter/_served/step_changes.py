"""Finds out what a step changed, from the checkpoints before and after it, so that no cell waits for the answer.

- An exact checkpoint is read in a kernel that is started from it, and ended at once. A first look samples the large
  values, which is enough to see most changes. Then the values that the step's code could reach are read in full.
- A copy has digests, which say which variables may differ. Only those are outlined, just after the copy is taken.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import anyio

from langcode._support.kernel_calls import KernelCall, QuickCalls, kernel_side
from langcode._support.loops import core
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._changes import Change, Changes
from langcode.jupyter._checkpoints.copied import Copy
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.query import QUERY_SECONDS, evaluate_in
from langcode.jupyter._session.session import Session
from langcode.jupyter._snapshot import Caller, compare_variables, survey_variables

if TYPE_CHECKING:
    import langcode._kernel.changes.outlines  # noqa: F401
    from langcode._kernel.changes.outlines import Outline

STARTED = "started"
"""The summary of a change that is a new thread or task."""
_NAMES_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Moment:
    """A checkpoint between two steps.

    Attributes:
        outline: For a copy, the outline of its variables, unless the kernel failed to give one.
    """

    point: CheckpointState
    outline: Outline | None = None

    @classmethod
    async def of_present(
        cls, session: Session, point: CheckpointState, code: str, last: Moment | None
    ) -> Moment:
        """Make the moment for a checkpoint that has just been taken. `code` has run since the `last` one."""
        if not isinstance(point.variables, Copy):
            return cls(point)
        old, new = _digests(last.point) if last else {}, _digests(point)
        known = last.outline["entries"] if last and last.outline else {}
        same = {name: known[name] for name in new if name in known and old.get(name) == new[name]}
        if last and _database_digests(last.point) != _database_digests(point):
            same = {name: entry for name, entry in same.items() if not entry.get("databases")}
        names = [name for name in (*new, *point.uncopied) if name not in same]
        with contextlib.suppress(KernelError, TypeError, LookupError, AttributeError):
            unlocking = QuickCalls(
                [KernelCall(kernel_side.copying.taking.release_locks, point.variables.name)]
            )
            outline = await unlocking.call(
                session.kernels.call, KernelCall(kernel_side.changes.outlines.of_copy, code, names)
            )
            outline["entries"].update(same)
            return cls(point, outline)
        return cls(point)


async def changed_files(session: Session, since: CheckpointState) -> Changes:
    """List what cells have done to files since a checkpoint, and what else the journal has seen them do."""
    if since.files is None:
        return Changes(unknown=("Files are not tracked.",))
    try:
        async with session.files.turn():
            files, unknown = await session.files.changes(since.files)
    except CheckpointError as error:
        return Changes(unknown=(str(error),))
    return Changes(files=tuple(dataclasses.replace(each, diff="") for each in files), unknown=tuple(unknown))


async def compare(
    before: Moment, after: Moment, code: str, on_first_look: Callable[[Changes], None]
) -> Changes:
    """List the variables and settings that differ between two moments. What cannot be compared is named as unknown.

    If a change is seen before all the values have been read, `on_first_look` is given the list so far.
    """
    if before.point is after.point:
        return Changes()
    try:
        with anyio.fail_after(QUERY_SECONDS), contextlib.ExitStack() as kernels:
            return await _compare(before, after, code, on_first_look, kernels)
    except TimeoutError:
        return Changes(unknown=("The variables took too long to compare.",))
    except Exception as error:  # A kernel's answer may have any shape.
        return Changes(unknown=(f"The variables could not be compared. {error}",))


async def _compare(
    before: Moment,
    after: Moment,
    code: str,
    on_first_look: Callable[[Changes], None],
    kernels: contextlib.ExitStack,
) -> Changes:
    looks = [core.spawn(_look_at(moment, code, kernels)) for moment in (before, after)]
    for look in looks:
        kernels.callback(look.cancel)
    (old, call_before), (new, call_after) = await asyncio.gather(*looks)
    variables, others = _changed_variables(old, new), _changed_settings(old, new)
    if call_before is None and call_after is None:
        return _with_digests(before.point, after.point, new, variables, others + _patched(old, new))
    if call_before is None or call_after is None:
        doubt = "" if variables or others else "An exact checkpoint and a copy cannot be compared in full."
        return _from_samples(new, variables, others, doubt)
    others += _patched(old, new)
    if variables or others:
        on_first_look(_from_samples(new, variables, others))
    in_full = await compare_variables(call_after, await survey_variables(call_before, code))
    return Changes((*in_full.changes, *others), unknown=tuple(in_full.unknown))


async def _look_at(moment: Moment, code: str, kernels: contextlib.ExitStack) -> tuple[Outline, Caller | None]:
    """Return a moment's outline. For an exact checkpoint, also return a way to call a kernel that has its values."""
    fork = moment.point.variables
    if isinstance(fork, Copy):
        if moment.outline is None:
            raise KernelError("The kernel did not describe them.")
        return moment.outline, None
    if not fork.is_at_rest:  # Its tasks would run a second time in a kernel that is started from it.
        raise KernelError("A task was running in the background.")
    kernel = await fork.start_kernel()
    kernels.callback(lambda: core.spawn(kernel.close()))

    async def call(call: KernelCall[Any]) -> Any:
        return await call.run(functools.partial(evaluate_in, kernel, seconds=None))

    return await call(KernelCall(kernel_side.changes.outlines.of_fork, code)), call


def _changed_variables(old: Outline, new: Outline) -> list[Change]:
    from langcode._kernel.changes import differences

    before: dict[str, Any] = {"entries": old["entries"], "default": None, "sources": [], "counts": []}
    rows = differences.between(before, {"entries": new["entries"], "overlaps": []})["changes"]
    return [Change(name, kind, summary, loses_data=loses_data) for name, kind, summary, loses_data in rows]


def _changed_settings(old: Outline, new: Outline) -> list[Change]:
    was, now = old["imports"], new["imports"]
    changes = [
        Change(name, "changed" if name in was else "added", f"import of {module}")
        for name, module in now.items()
        if was.get(name) != module
    ]
    changes += [
        Change(name, "removed", f"removed (import of {was[name]})") for name in was if name not in now
    ]
    changes += [Change(each, "added", STARTED) for each in new["running"] if each not in old["running"]]
    # A library's options appear when it is imported, which is no change to them.
    titles = [
        title
        for title, checksum in new["settings"].items()
        if old["settings"].get(title, checksum) != checksum
    ]
    return changes + [Change(title, "changed") for title in titles]


def _patched(old: Outline, new: Outline) -> list[Change]:
    was, now = old["patches"], new["patches"]
    return [Change(name, "changed") for name in {**was, **now} if was.get(name) != now.get(name)]


def _from_samples(new: Outline, variables: list[Change], others: list[Change], doubt: str = "") -> Changes:
    listed = {change.name for change in variables}
    if any(_is_partial(entry) for name, entry in new["entries"].items() if name not in listed):
        doubt = "Large values were compared only by samples."
    return Changes((*variables, *others), unknown=(doubt,) if doubt else ())


def _with_digests(
    before: CheckpointState,
    after: CheckpointState,
    new: Outline,
    variables: list[Change],
    others: list[Change],
) -> Changes:
    """Complete the changes between two copies with those that only their digests show.

    A digest alone proves nothing, since equal values can have different pickles. It counts for a variable that the
    code could reach, and whose outline does not cover all of its value.
    """
    was, now, listed = _digests(before), _digests(after), {change.name for change in variables}
    unsure = [
        name
        for name, entry in new["entries"].items()
        if name in new["reached"] and name not in listed and _is_partial(entry)
        if name not in now or was.get(name) != now[name]
    ]
    unknown = [f"These may have changed: {_listing(unsure)}."] if unsure else []
    is_database_listed = any(new["entries"].get(name, {}).get("databases") for name in listed)
    if _database_digests(before) != _database_digests(after) and not is_database_listed:
        others = [*others, Change("a database", "changed")]
    return Changes((*variables, *others), unknown=tuple(unknown))


def _is_partial(entry: dict[str, Any]) -> bool:
    return bool(entry["is_sample"] or entry["why_unsure"])


def _listing(names: list[str]) -> str:
    more = f", and {len(names) - _NAMES_LISTED:,} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(f"`{name}`" for name in names[:_NAMES_LISTED]) + more


def _digests(point: CheckpointState) -> dict[str, tuple[str, ...]]:
    """For each variable of a copy, the digests of the pickle that has it."""
    records = point.variables.records if isinstance(point.variables, Copy) else ()
    return {name: record.digests for record in records for name in record.names}


def _database_digests(point: CheckpointState) -> set[tuple[str, ...]]:
    """The digests of a copy's dumps. The first two records have no names either, but hold the process's state."""
    records = point.variables.records[2:] if isinstance(point.variables, Copy) else ()
    return {record.digests for record in records if not record.names}
