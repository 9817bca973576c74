"""What a session has to tell in its next result."""

from langcode.jupyter._output.events import ExecutionResult
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._session.cell import Cell

_MOST = 20


class Notes:
    """Attributes are as on `ExecutionResult`."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._lasting: list[str] = []
        self.missing: dict[str, str] = {}
        self.state_lost = False

    def add(self, text: str) -> None:
        if text and text not in self._texts and len(self._texts) < _MOST:
            self._texts.append(text)

    def add_lasting(self, text: str) -> None:
        """For a note that is not about the variables, and so holds even if they are replaced first."""
        if text and text not in self._lasting and len(self._lasting) < _MOST:
            self._lasting.append(text)

    def add_report(self, report: RestoreReport) -> None:
        self.missing |= report.missing
        self.add(str(report))

    def forget_losses(self) -> None:
        """The variables have been replaced, so what was to be said of the old ones no longer holds."""
        self._texts, self.missing, self.state_lost = [], {}, False

    def conclude(self, cell: Cell) -> ExecutionResult:
        """The result of a cell that has ended, with the notes, which are then used up."""
        result = cell.conclude(self._lasting + self._texts, state_lost=self.state_lost)
        result.missing, self._lasting = self.missing, []
        self.forget_losses()
        return result
