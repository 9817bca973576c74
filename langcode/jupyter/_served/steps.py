"""The steps of a notebook: the cells that `%undo` can take back.

A step keeps the checkpoint from before it. That is the session's recovery checkpoint, so a step costs a cell nothing
more. Every cell is a step at first. While the kernel is idle, or when a command needs to know, its checkpoints are
compared (`step_changes.py`), and a cell that changed nothing stops being one. Old steps are dropped when there are too
many, or when memory or disk is short (`step_limits.py`).
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import sys
from collections.abc import AsyncIterator, Awaitable, Callable

import anyio

from langcode._support.loops import call_user, core
from langcode.errors import CheckpointError, KernelError, UsageError
from langcode.jupyter._changes import Changes
from langcode.jupyter._client.preview import PreviewOutcome
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._served import step_limits
from langcode.jupyter._served.step_changes import Moment, changed_files, compare
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.recovery import RecoveryState
from langcode.jupyter._session.session import Session

MAX_STEPS = 20
MAX_CELLS = 60
"""How many are kept while cells come too quickly to be compared, as in Run All."""
_IDLE_SECONDS = 0.25
_RESTING_SECONDS = _DISK_SECONDS = 1.0

_QUIET_CELLS = "later cells in which no change was seen"
_UNPROTECTED_CELLS = "later cells before which no checkpoint could be taken"
_BACKGROUND_WORK = "whatever widgets, threads or tasks have done since"

_TOO_MANY = f"only the last {MAX_STEPS} steps are kept"
_TOO_QUICK = f"only the last {MAX_CELLS} cells are kept when they run without a pause"
_SHORT_OF_MEMORY = "memory was running out"
_OVER_SHARE = f"steps may hold only {step_limits.MEMORY_SHARE:.0%} of the memory"
_OVER_DISK = "they took too much disk space"
_KILLED = "a checkpoint's process was killed, as Linux does when memory runs out"
_NO_CHECKPOINT = "no checkpoint could be taken"


@dataclasses.dataclass(eq=False)
class NotebookStep:
    """What `%undo` takes back as one.

    Attributes:
        label: What the notebook calls it, such as "[3]".
        code: Its code, or "" if that is not known.
        before: The checkpoint that `%undo` goes back to.
        after: The checkpoint that followed it. It is kept only until the two have been compared.
        changes: What it changed, as far as that is known yet.
        followers: What happened after it and is no step, and so goes back with it.
        ends_redo: Whether it came after the last undo, so that the undone steps are lost if it changed anything.
        redo_displaces_work: Whether widgets, threads or tasks may have changed something since it was undone.
        redo_point: While it is undone, the checkpoint that `%redo` goes to.
    """

    label: str
    code: str
    before: Moment
    after: Moment | None = None
    changes: Changes = dataclasses.field(default_factory=Changes)
    followers: set[str] = dataclasses.field(default_factory=set)
    ends_redo: bool = False
    redo_displaces_work: bool = False
    redo_point: CheckpointState | None = None
    comparison: asyncio.Future[None] | None = None
    has_verdict: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)

    @property
    def is_real(self) -> bool:
        """Whether it has been found to have changed something, or to be impossible to compare."""
        return self.has_verdict.is_set() and bool(self.changes or self.changes.unknown)


@dataclasses.dataclass
class RunningStep:
    """What the block of `Steps.step` can do with its step.

    Attributes:
        label: It may be changed until the block ends.
        take_back: Goes back to the state before the block, which then is no step. Call it last in the block. It raises
            `CheckpointError` if there is no checkpoint of that state.
    """

    label: str
    take_back: Callable[[], Awaitable[RestoreReport]]


class Steps:
    """A session's steps, oldest first. Its async methods need a caller that holds the session.

    Attributes:
        why_dropped: Why the steps before the oldest one are gone, or None if none was dropped.
        preview: The latest preview, after its code, for `%commit`. The next step discards it.
    """

    def __init__(self, session: Session) -> None:
        session.recovery.serves_undo = session.files.is_for_notebook = True
        self._session, self._memory = session, step_limits.StepMemory(session)
        self.why_dropped: str | None = None
        self.preview: tuple[str, PreviewOutcome] | None = None
        self._done: list[NotebookStep] = []
        self._undone: list[NotebookStep] = []
        """The steps that can be redone. The next one is last."""
        self._why_no_redo: str | None = None
        self._unfinished: NotebookStep | None = None
        """The step that is running, or whose `after` has yet to be taken."""
        self._present: Moment | None = None
        self._version = session.version
        self._restoring: CheckpointState | None = None
        self._running: RunningStep | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_awake = asyncio.Event()
        """Clear while neither a cell nor a comparison is running, so that memory can be watched less closely."""
        self._tasks: dict[str, asyncio.Future[None]] = {}

    # Recording

    @contextlib.asynccontextmanager
    async def step(self, label: str, code: str) -> AsyncIterator[RunningStep]:
        """Wrap what `%undo` takes back as one, such as the cell "[3]". `code` is "" if it is not known beforehand."""
        if self._running is not None:
            yield self._running
            return
        before = await self._begin()
        if code:  # It is sure to run, and the preview's memory should be free by then.
            self.preview = None
        if before is not None:
            self._session.checkpoints.share(before.point)
            self._unfinished = NotebookStep(label, code, before, ends_redo=bool(self._undone))
        self._start_once("memory", self._watch_memory)
        running = self._running = RunningStep(label, self._take_back)
        try:
            yield running
        finally:
            self._running = None
            self._end_step(running.label)

    async def _take_back(self) -> RestoreReport:
        if self._unfinished is None:
            raise CheckpointError("This cannot be undone, since no checkpoint could be taken before it.")
        return await self._restore(self._unfinished.before.point)

    def _end_step(self, label: str) -> None:
        """The session's version is as it was if no code has run, or if a crash has taken the step back already."""
        step, has_run = self._unfinished, self._session.version != self._version
        self._version = self._session.version
        if not has_run:
            self._unfinished = None
            if step is not None:
                self._release(step)
            return
        self.preview = None
        if step is not None:
            step.label = label
        else:
            self._add_followers(self._done, _UNPROTECTED_CELLS)
            self._end_redo()
            self.why_dropped = self.why_dropped if self._done else _NO_CHECKPOINT

    @contextlib.asynccontextmanager
    async def aside(self) -> AsyncIterator[None]:
        """Wrap work that leaves the variables as they were, such as a preview."""
        await self._begin()
        try:
            yield
        finally:
            self._version = self._session.version

    async def prepare_for_next_cell(self) -> None:
        """Take the checkpoint that ends the last step and begins the next. Call this once a reply has been sent."""
        if self._running is not None:
            await self._session.prepare_for_next_cell()
            return
        with contextlib.suppress(KernelError):  # The next cell tries again, and raises.
            await self._settle()
        self._stop_idling()
        if not self._session.kernels.is_closed:
            self._idle_timer = core.loop.call_later(
                _IDLE_SECONDS, self._start_once, "idle", self._use_idle_time
            )

    async def _begin(self) -> Moment | None:
        """Return a checkpoint of the present state, or None if none can be taken."""
        self._stop_idling()
        has_moved_on = self._session.version != self._version
        if self._unfinished is not None:
            await self._settle()
        point = self._session.recovery.point
        if point is not None and not point.variables.is_at_rest:
            has_moved_on = True
            self._session.recovery.on_change()
        if has_moved_on:
            self._add_followers(self._done, _BACKGROUND_WORK)
            for step in self._undone:
                step.redo_displaces_work = True
        await self._settle()
        self._version = self._session.version
        return self._present

    async def _settle(self) -> None:
        session, step = self._session, self._unfinished
        await session.prepare_for_next_cell()
        point = session.recovery.point if session.recovery.state is RecoveryState.PROTECTED else None
        if point is None:
            self._present = None
        elif self._present is None or self._present.point is not point:
            self._present = await Moment.of_present(session, point, step.code if step else "", self._present)
        if step is None:
            return
        step.changes = await changed_files(session, step.before.point)
        step.after, self._unfinished = self._present, None
        self._done.append(step)
        if step.after is None:
            self._note_changes(step, step.changes, Changes(unknown=("The variables could not be compared.",)))
            return
        session.checkpoints.share(step.after.point)
        if not step.before.point.is_exact and not step.after.point.is_exact:
            await asyncio.wait([self._comparison_of(step)])  # It needs no kernel, and takes next to no time.
        if len(self._done) > MAX_CELLS:
            self._drop(1, _TOO_QUICK)
        if step.changes.files or not step.before.point.is_exact:
            self._start_once("disk", self._watch_disk)

    @staticmethod
    def _add_followers(earlier: list[NotebookStep], *followers: str) -> None:
        if earlier:
            earlier[-1].followers.update(followers)

    # Finding out which cells changed something

    def _comparison_of(self, step: NotebookStep) -> asyncio.Future[None]:
        if step.comparison is None:
            step.comparison = core.spawn(self._compare(step))
        return step.comparison

    async def _compare(self, step: NotebookStep) -> None:
        if step.after is not None:
            note = functools.partial(self._note_changes, step, step.changes)
            note(await compare(step.before, step.after, step.code, note))
            self._forget_after(step)

    def _note_changes(self, step: NotebookStep, files: Changes, variables: Changes) -> None:
        step.changes = Changes(variables.variables, files.files, unknown=variables.unknown + files.unknown)
        step.has_verdict.set()
        if step not in self._done:
            return
        if not step.is_real:
            place = self._done.index(step)
            self._add_followers(self._done[:place], _QUIET_CELLS, *step.followers)
            self._release(self._done.pop(place))
            return
        if step.ends_redo:
            self._end_redo()
        if len(real := [each for each in self._done if each.is_real]) > MAX_STEPS:
            self._drop(self._done.index(real[-MAX_STEPS]), _TOO_MANY)

    async def _await_verdict(self, step: NotebookStep) -> None:
        self._comparison_of(step)
        await step.has_verdict.wait()

    async def _latest(self, count: int) -> list[NotebookStep]:
        """Return the last `count` steps that changed something, or as many as there are."""
        self._drop_killed()
        while waiting := [step for step in self._done[-count:] if not step.has_verdict.is_set()]:
            await self._await_verdict(waiting[-1])
        return self._done[-count:]

    async def _use_idle_time(self) -> None:
        while self._idle_timer is not None and (waiting := [step for step in self._done if step.after]):
            await asyncio.wait([self._comparison_of(waiting[-1])])
        while self._can_spare_fork() and await call_user(self._memory.is_over_share):
            if self._can_spare_fork():  # A cell may have come meanwhile.
                await asyncio.gather(*self._drop(1, _OVER_SHARE))
        if self._idle_timer is not None:
            self._is_awake.clear()

    def _can_spare_fork(self) -> bool:
        """Whether the kernel is idle, and a step other than the last has an exact checkpoint."""
        return self._idle_timer is not None and any(step.before.point.is_exact for step in self._done[:-1])

    def _stop_idling(self) -> None:
        """Start no more comparisons. One that has begun goes on, or a long one might never end."""
        self._is_awake.set()
        if self._idle_timer is not None:
            self._idle_timer.cancel()
            self._idle_timer = None

    # The commands

    async def all(self) -> list[NotebookStep]:
        """Return the steps that can be undone, each compared in full."""
        await self._begin()
        while waiting := [step for step in await self._latest(MAX_STEPS) if step.after is not None]:
            await asyncio.wait([self._comparison_of(waiting[-1])])
        return self._done[-MAX_STEPS:]

    @property
    def redo_count(self) -> int:
        return len(self._undone)

    async def undo(self, count: int) -> tuple[list[NotebookStep], RestoreReport]:
        """Take back the last `count` steps. Raises `UsageError`, and changes nothing, if there are not so many."""
        present = await self._begin()
        steps = await self._latest(min(count, MAX_STEPS + 1))
        if len(steps) < count:
            raise UsageError(_too_few("undo", len(steps), self.why_dropped))
        # These are shared first, since the steps may be dropped for lack of memory during the restore.
        targets = [*(step.before for step in steps[1:]), present]
        points = [self._session.checkpoints.share(target.point) if target else None for target in targets]
        try:
            report = await self._restore(steps[0].before.point)
            for step, point in reversed(list(zip(steps, points, strict=True))):
                self._move_to_undone(step, point)
        finally:
            for point in filter(None, points):
                self._release_point(point)
        for step in self._done:
            step.ends_redo = False
        return steps, report

    def _move_to_undone(self, step: NotebookStep, redo_point: CheckpointState | None) -> None:
        self._forget_after(step)
        if step not in self._done:
            self._end_redo(_SHORT_OF_MEMORY)
            return
        self._done.remove(step)
        self._undone.append(step)
        step.ends_redo = step.redo_displaces_work = False
        self._why_no_redo = None
        if redo_point is None:
            self._end_redo(_NO_CHECKPOINT)
        else:
            step.redo_point = self._session.checkpoints.share(redo_point)

    async def redo(self, count: int) -> tuple[list[NotebookStep], RestoreReport]:
        """Bring back the last `count` undone steps. Raises `UsageError` if there are not so many."""
        await self._begin()
        self._drop_killed()
        while self._undone and (later := [step for step in self._done if step.ends_redo]):
            await self._await_verdict(later[-1])
        if len(self._undone) < count:
            raise UsageError(_too_few("redo", len(self._undone), self._why_no_redo))
        steps = self._undone[::-1][:count]
        assert steps[-1].redo_point is not None
        report = await self._restore(steps[-1].redo_point)
        for step in [step for step in steps if step in self._undone]:
            self._undone.remove(step)
            self._done.append(step)
            self._forget_redo_point(step)
        return steps, report

    async def _restore(self, point: CheckpointState) -> RestoreReport:
        self._restoring, self.preview = self._session.checkpoints.share(point), None
        try:
            self._memory.set_victims(self._expendable_points())
            # The stop button must not leave the variables restored and the steps as they were.
            with anyio.CancelScope(shield=True), self._session.recovery.postponed():
                report = await self._session.restore(point)
        finally:
            self._restoring, self._present, self._version = None, None, self._session.version
            self._release_point(point)
        return report

    # Keeping within the limits

    def _start_once(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        if name not in self._tasks or self._tasks[name].done():
            self._tasks[name] = core.spawn(work())

    def _points(self) -> list[CheckpointState]:
        steps = (*self._done, *self._undone)
        moments = [
            moment.point for step in steps for moment in (step.before, step.after) if moment is not None
        ]
        return moments + [step.redo_point for step in steps if step.redo_point is not None]

    def _expendable_points(self) -> set[CheckpointState]:
        """The exact checkpoints that a crash or a restore does not need."""
        needed = (self._session.recovery.point, self._restoring)
        return {point for point in self._points() if point.is_exact and point not in needed}

    async def _watch_memory(self) -> None:
        session = self._session
        await asyncio.sleep(step_limits.SHORTEST_PAUSE)
        while sys.platform == "linux" and not session.kernels.is_closed:
            self._memory.set_victims(expendable := self._expendable_points())
            room = self._memory.room()
            if room.spare < 0 and any(step.before.point in expendable for step in self._done):
                await asyncio.gather(*self._drop(1, _SHORT_OF_MEMORY))
            elif room.spare < 0 and expendable and self._undone:
                await asyncio.gather(*self._end_redo(_SHORT_OF_MEMORY))
            else:
                if room.spare < 0 and self._running is not None and session.recovery.point is not None:
                    await self._memory.move_to_disk(session.recovery.point, room)
                await asyncio.sleep(room.pause)
                with anyio.move_on_after(_RESTING_SECONDS):
                    await self._is_awake.wait()

    async def _watch_disk(self) -> None:
        await asyncio.sleep(_DISK_SECONDS)
        while len(self._done) > 1 and (latest := self._session.recovery.point) is not None:
            is_over = await call_user(step_limits.is_over_disk_limit, self._points(), latest)
            if not is_over or len(self._done) < 2:
                return
            await asyncio.gather(*self._drop(1, _OVER_DISK))

    def _drop_killed(self) -> None:
        killed = [place for place, step in enumerate(self._done) if step_limits.is_killed(step.before.point)]
        if killed:
            self._drop(killed[-1] + 1, _KILLED)
        points = (point for step in self._undone for point in (step.before.point, step.redo_point) if point)
        if any(map(step_limits.is_killed, points)):
            self._end_redo(_KILLED)

    def _drop(self, count: int, why: str) -> list[asyncio.Future[None]]:
        """Drop the oldest steps. The futures end when what they held has been freed."""
        dropped, self._done, self.why_dropped = self._done[:count], self._done[count:], why
        releases = [self._release(step) for step in dropped]
        # One of them may have changed something since the last undo, and a redo would destroy that.
        return releases + (self._end_redo() if any(step.ends_redo for step in dropped) else [])

    def _end_redo(self, why: str = "a later cell has changed something") -> list[asyncio.Future[None]]:
        dropped, self._undone = self._undone, []
        self._why_no_redo = why if dropped else self._why_no_redo
        return [self._release(step) for step in dropped]

    def _release(self, step: NotebookStep) -> asyncio.Future[None]:
        self._forget_after(step)
        self._forget_redo_point(step)
        step.has_verdict.set()  # A command may be waiting for it.
        return self._release_point(step.before.point)

    def _forget_after(self, step: NotebookStep) -> None:
        after, step.after = step.after, None
        if step.comparison is not None:
            step.comparison.cancel()
        if after is not None:
            self._release_point(after.point)

    def _forget_redo_point(self, step: NotebookStep) -> None:
        point, step.redo_point = step.redo_point, None
        if point is not None:
            self._release_point(point)

    def _release_point(self, point: CheckpointState) -> asyncio.Future[None]:
        return core.spawn(self._session.checkpoints.release(point))


def _too_few(command: str, count: int, why_dropped: str | None) -> str:
    """Return the message for an "undo" or a "redo" that has only `count` steps."""
    sentence = f"There is nothing to {command}."
    if count:
        there_are = "is only 1 step" if count == 1 else f"are only {count} steps"
        sentence = f"Nothing was done, since there {there_are} to {command}."
    others = "Earlier" if command == "undo" else "Undone"
    return f"{sentence} {others} steps were dropped, because {why_dropped}." if why_dropped else sentence
