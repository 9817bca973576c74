"""What one question's answer rests on: the cells before it, its own cells, and any of those that lost data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from langcode._kernel.inspecting.secrets import mask
from langcode._support.text import clip, fence
from langcode.agent._checks.checklist import warns_of_lost_data
from langcode.agent._checks.returns import Returns
from langcode.agent._conversation import Conversation, Origin, origin_of, recent
from langcode.agent._export import Export
from langcode.agent._kernel_record import CellPlacement, Entries
from langcode.agent._records import Attempt, has_value
from langcode.jupyter._adapter import ExecutorAdapter, TranscriptEntry
from langcode.models import Message

_UNDONE_CELLS_TOLD = 10
_UNDONE_CELL_CHARS = 200
_DAMAGE_CHARS = 2_000
_CHECKS_BEFORE_VALUE = "A check ran cells of its own before the value was read. They are not here."
_ANSWER_UNDONE = "A cell that led to the answer was undone before the answer was given, and is not here."


class Provenance:
    """One question's view of the conversation's `KernelRecord`.

    Args:
        conversation: The conversation that the question belongs to.
        secrets: What to mask in texts for the model. The caller may add to it later.
    """

    def __init__(self, conversation: Conversation, secrets: set[str]) -> None:
        self._conversation = conversation
        self._kernel = conversation.kernel
        self._secrets = secrets
        self._warns_of_damage = warns_of_lost_data(conversation.checks)
        self._first_entries: Entries = ()
        """What was in the kernel when the question was asked."""
        self._placements: dict[tuple[int, int], CellPlacement] = {}
        """By the number and the candidate of each attempt that was checked."""

    async def look(self, executor: ExecutorAdapter, cell_ids: list[str] | None, *, is_first: bool) -> None:
        """Bring the record up to date, before a request to the model."""
        await self._kernel.look(executor, cell_ids, is_new_question=is_first)
        if is_first:
            self._first_entries = self._kernel.entries

    async def place(self, attempt: Attempt, held: ExecutorAdapter) -> None:
        """Find the cell of an attempt whose checks have just ended."""
        self._placements[attempt.number, attempt.candidate] = await self._kernel.after_checks(attempt, held)

    def placement(self, attempt: Attempt) -> CellPlacement:
        return self._placements.get((attempt.number, attempt.candidate)) or CellPlacement(self._first_entries)

    def undone(self, messages: Sequence[Message]) -> list[Origin]:
        """The origins of the outputs in these earlier messages that a restore or a restart has undone."""
        origins = [each for each in map(origin_of, messages) if each and each.entry_id]
        live = {entry.id for entry in self._first_entries} if origins else set()
        return [each for each in origins if each.source == self._kernel.source and each.entry_id not in live]

    def describe_undone(self) -> str:
        """List for the model the cells of the conversation that have been undone."""
        cells = [each.code for each in self.undone(recent(self._conversation.history)) if each.code]
        told = [fence(clip(code, _UNDONE_CELL_CHARS)) for code in cells[:_UNDONE_CELLS_TOLD]]
        if len(cells) > len(told):
            told.append(f"and {len(cells) - len(told)} later ones")
        return "\n".join(told)

    def describe_damage(self) -> str:
        """List for the model the variables that earlier questions' warnings about lost data still bear on."""
        damaged = self._kernel.damaged_variables() if self._warns_of_damage else {}
        lines = "\n".join(f"{', '.join(names)}: {warning}" for warning, names in damaged.items())
        return clip(mask(lines, self._secrets), _DAMAGE_CHARS)

    def as_inherited(self, warnings: Iterable[str]) -> list[str]:
        """Word the warnings of earlier questions for this one, unless the caller has turned that check off."""
        lead = "This rests on data from an earlier cell, which had this warning:"
        return [f"{lead} {each}" for each in warnings] if self._warns_of_damage else []

    def origin(self, attempt: Attempt) -> Origin:
        """Say where an attempt's output came from, since that may be undone later."""
        placement = self.placement(attempt)
        if attempt.passed and not attempt.rolled_back and placement.cell is not None:
            entry_id, code = placement.cell.id, mask(placement.cell.code, self._secrets)
        else:
            entry_id, code = placement.before[-1].id if placement.before else "", ""
        return Origin(self._kernel.source, entry_id, code, placement.damage + placement.inherited)

    def export(self, cells: Sequence[Attempt], returns: Returns | None) -> Export:
        """Gather what an answer rests on: its own cells, of which the last gave it, and all that came before that."""
        if not cells:
            return Export(self._first_entries)
        *earlier, last = cells
        assert last.solution is not None
        placement = self.placement(last)
        # The code of a failed run is exported whole, with nothing to catch its failure.
        cell = (
            placement.cell
            if last.passed and placement.cell
            else TranscriptEntry("cell", last.solution.source)
        )
        places = {entry.id: at for at, entry in enumerate(placement.before)} if earlier else {}
        entries, results = [*placement.before, cell], {len(placement.before): last.result}
        for attempt in earlier:
            if (own := self.placement(attempt).cell) and own.id in places:
                results[places[own.id]] = attempt.result
            elif own:
                entries.append(TranscriptEntry("gap", text=_ANSWER_UNDONE))
        value = returns.variables_set_by(cell.code) if returns and has_value(last) else ""
        if not isinstance(value, str):
            value = "{" + ", ".join(f"{name!r}: {name}" for name in value) + "}"
        if value and any(each.kind == "cell" for each in placement.after[len(placement.before) + 1 :]):
            entries.append(TranscriptEntry("gap", text=_CHECKS_BEFORE_VALUE))
        return Export(tuple(entries), results, value)
