"""What a session has to tell in its next result."""

from langcode.jupyter._output.events import ExecutionResult
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._session.cell import Cell

_MOST = 20


class Notes:
    """What happened between or around cells, such as the loss of a kernel, to be told in the next result.

    Attributes:
        missing: Variables that a restore could not bring back, with the reasons.
        state_lost: Whether the kernel has lost its variables since the last result.
    """

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._lasting: list[str] = []
        self.missing: dict[str, str] = {}
        self.state_lost = False

    def add(self, text: str) -> None:
        if text and text not in self._texts and len(self._texts) < _MOST:
            self._texts.append(text)

    def add_lasting(self, text: str) -> None:
        """Add a note that `forget_losses` keeps, because it is not about the variables."""
        if text and text not in self._lasting and len(self._lasting) < _MOST:
            self._lasting.append(text)

    def add_report(self, report: RestoreReport) -> None:
        self.missing |= report.missing
        self.add(str(report))

    def forget_losses(self) -> None:
        """Drop the notes about lost variables. They no longer hold once a restore or restart has replaced the
        variables.
        """
        self._texts, self.missing, self.state_lost = [], {}, False

    def conclude(self, cell: Cell) -> ExecutionResult:
        """Return the result of a cell that has ended, with the notes added to it. Each note is told only once."""
        result = cell.conclude(self._lasting + self._texts, state_lost=self.state_lost)
        result.missing, self._lasting = self.missing, []
        self.forget_losses()
        return result
