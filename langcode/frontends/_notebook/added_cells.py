"""Decides whether the code of an answer is added to the notebook as a cell."""

from collections.abc import Collection, Mapping
from typing import Any


class AddedCells:
    """Keeps a question that is run again from adding a second cell, unless the first has been deleted.

    A kernel cannot see or replace a notebook's cells. It knows only what comes with each cell that is run: JupyterLab
    and Notebook send that cell's id, and the ids of the cells that have been deleted since the last one.
    """

    def __init__(self) -> None:
        self._added: dict[tuple[str, str], str] = {}
        """The code that was added, by the id of the asking cell and its question."""
        self._first_run_as: dict[str, tuple[str, str] | None] = {}
        """For the id of each cell that has been run, its key in `_added` if it is an added cell."""
        self._running = ""
        self._hears_of_deletions = False

    def on_cell(self, code: str, metadata: Mapping[str, Any]) -> None:
        """Call this before every cell, with the metadata of its request."""
        self._running, deleted = str(metadata.get("cellId", "")), metadata.get("deletedCells")
        self._hears_of_deletions = isinstance(deleted, list)
        for cell_id in map(str, deleted if isinstance(deleted, list) else ()):
            self._forget(cell_id)
        if self._running and self._running not in self._first_run_as:
            keys = (key for key, source in self._added.items() if source.strip() == code.strip())
            self._first_run_as[self._running] = next(keys, None)

    def _forget(self, cell_id: str) -> None:
        gone: Collection[object]
        if cell_id in self._first_run_as:
            gone = {self._first_run_as.pop(cell_id)}
        else:  # The deleted cell was never run, so it may be any added cell that was never run.
            gone = {*self._added} - {*self._first_run_as.values()}
        self._added = {key: source for key, source in self._added.items() if key not in gone}

    def add(self, question: str, source: str, *, again: bool) -> bool:
        """Return whether to add a cell for the running question, and note that it has one."""
        is_wanted = again or (self._running, question) not in self._added
        if is_wanted:
            self._added[self._running, question] = source
        return is_wanted

    def why_not(self, question: str, source: str) -> str:
        """What to say when `add` has said no. Nothing, if the notebook still has a cell with this code."""
        if self._added[self._running, question] != source:
            return "This code differs from that in the cell added earlier. To add it too, use --insert."
        if self._hears_of_deletions:
            return ""
        return "A cell with this code was added earlier. To add it again, use --insert."
