"""What an agent knows of how its kernel came to be as it is: which cells' effects are there, whoever ran them.

Exports are written from this (`_export.py`). It also shows which of the conversation's cells have been undone, and
which variables hold damaged data (`_damage.py`).

A session keeps a transcript that follows its checkpoints. Of any other executor only the agent's own cells are
known. Each of those leaves an id in a variable, so that a restore or a restart which undoes it removes the id too.
"""

from __future__ import annotations

import contextlib
import uuid
from dataclasses import dataclass, replace

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.text import clip
from langcode.agent._checks.context import CheckContext, KernelCallFailed
from langcode.agent._damage import Damage
from langcode.agent._records import Attempt
from langcode.jupyter._adapter import ExecutorAdapter, TranscriptEntry

Entries = tuple[TranscriptEntry, ...]

_ONLY_OWN_CELLS = TranscriptEntry(
    "gap", text="The executor keeps no transcript, so only this agent's cells are here, and nobody else's."
)


@dataclass(frozen=True)
class CellPlacement:
    """Where an attempt's cell stands among the kernel's.

    Attributes:
        before: All that came before the cell.
        cell: None if it did not run, or lost its kernel.
        after: All that was in the kernel once the attempt's checks had ended.
        damage: The warnings about lost data that the cell caused.
        inherited: The warnings of earlier questions about the variables that the cell read.
    """

    before: Entries
    cell: TranscriptEntry | None = None
    after: Entries = ()
    damage: tuple[str, ...] = ()
    inherited: tuple[str, ...] = ()


class KernelRecord:
    """Follows one agent's kernel.

    Attributes:
        entries: What is in the kernel, oldest first, as of the last look.
        source: Tells these entries from those of an unrelated kernel, for which a history may have been written.
    """

    def __init__(self) -> None:
        self.entries: Entries = ()
        self.source = uuid.uuid4().hex
        self._own: dict[str, list[TranscriptEntry]] = {}
        """Without a transcript: the entries of each attempt, by the id that it left in the kernel."""
        self._attempt_id = ""
        self._earlier_warnings: set[TranscriptEntry] = set()
        self._damage = Damage()
        self._followed: Entries = ()

    async def look(
        self, executor: ExecutorAdapter, cell_ids: list[str] | None, *, is_new_question: bool
    ) -> None:
        """Bring `entries` up to date. `cell_ids` are those that a survey has just found in the kernel."""
        if executor.transcript_id is not None:
            self.source, self.entries = executor.transcript_id, await executor.live_entries()
        elif cell_ids is not None:
            self.entries = (_ONLY_OWN_CELLS, *(each for key in cell_ids for each in self._own.get(key, ())))
        else:
            self.entries = self.entries or (_ONLY_OWN_CELLS,)
        if is_new_question:
            self._earlier_warnings = {entry for entry in self.entries if entry.kind == "warning"}

    async def before_checks(self, context: CheckContext) -> None:
        """Call this once an attempt holds the executor and has its checkpoint."""
        if context.executor.transcript_id is not None:
            self.entries = await context.executor.live_entries()
            return
        self._attempt_id = uuid.uuid4().hex
        with contextlib.suppress(KernelCallFailed):
            await context.call(KernelCall(kernel_side.inspecting.survey.record_cell, self._attempt_id))

    async def after_checks(self, attempt: Attempt, held: ExecutorAdapter) -> CellPlacement:
        """Find the attempt's cell, and add what later questions must know about it."""
        assert attempt.solution is not None
        source, before = attempt.solution.source, self.entries
        if held.transcript_id is not None:
            self.entries = await held.live_entries()
        elif attempt.state_lost:
            self.entries = (_ONLY_OWN_CELLS,)
        elif attempt.result is not None:
            await self._add(TranscriptEntry.of_cell(source, attempt.result), held)
        # The caller's checks may have run cells before and after the attempt's.
        new = range(len(before), len(self.entries))
        at = next(
            (at for at in new if (self.entries[at].kind, self.entries[at].code) == ("cell", source)), None
        )
        if at is None:
            return CellPlacement(before, None, self.entries)
        before, cell = self.entries[:at], self.entries[at]
        if not attempt.passed:
            return CellPlacement(before, cell, self.entries)
        damage = list(Damage.caused_by(attempt))
        for entry in damage:
            await self._add(entry, held)
        if any(verdict.tests for verdict in attempt.verdicts):
            start = clip(" ".join(source.split()), 60)
            text = f"Tests ran after the cell `{start}`. If they changed its variables, that is not repeated."
            await self._add(TranscriptEntry("gap", text=text), held)
        read = self._damage_after(before).read_by(source) if self._earlier_warnings else frozenset()
        inherited = sorted({each.text for each in read & self._earlier_warnings})
        return CellPlacement(
            before, cell, self.entries, tuple(each.text for each in damage), tuple(inherited)
        )

    def damaged_variables(self) -> dict[str, list[str]]:
        """For each warning of an earlier question that still holds, the variables that it bears on."""
        found: dict[str, list[str]] = {}
        for name, warnings in (
            self._damage_after(self.entries).variables.items() if self._earlier_warnings else ()
        ):
            for text in sorted({each.text for each in warnings & self._earlier_warnings}):
                found.setdefault(text, []).append(name)
        return found

    def _damage_after(self, entries: Entries) -> Damage:
        """Follow the entries that are new since the last call, or all of them if a restore has come between."""
        if entries[: len(self._followed)] != self._followed:
            self._damage, self._followed = Damage(), ()
        for entry in entries[len(self._followed) :]:
            self._damage.follow(entry)
        self._followed = entries
        return self._damage

    async def _add(self, entry: TranscriptEntry, held: ExecutorAdapter) -> None:
        if held.transcript_id is not None:
            await held.record(entry)
            self.entries = await held.live_entries()
        else:
            entry = replace(entry, id=uuid.uuid4().hex)
            self._own.setdefault(self._attempt_id, []).append(entry)
            self.entries += (entry,)
