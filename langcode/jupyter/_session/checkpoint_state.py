"""All that a checkpoint keeps of a session."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from langcode.jupyter._backends.interface import Backend, KernelState
from langcode.jupyter._checkpoints.copied import Copy
from langcode.jupyter._checkpoints.journaled import MarkHandle
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._session.transcript import Transcript


@dataclass(eq=False)
class CheckpointState:
    """What a checkpoint holds. The session that took it can restore it, and so can that session's forks.

    Attributes:
        backend: That of the session that took it.
        variables: A paused fork of the kernel's process, or a copy of its variables.
        files: Its mark in the journal, if it covers files.
        transcript: The cells that had run.
        tool_calls: How often cells had called each exposed function that may write.
        is_provisional: Whether later writes are undone if the host is killed while the checkpoint is open.
        irreversible: What cells have done since that no restore can undo. It is added to each restore's report.
        was_refused: For a trial that has ended, whether its cells were refused a call or a connection.
        users: How many releases it takes to free it. See `Checkpoints.share`.
    """

    backend: Backend
    variables: KernelState | Copy
    files: MarkHandle | None
    transcript: Transcript
    tool_calls: Counter[str]
    is_provisional: bool
    irreversible: RestoreReport = field(default_factory=RestoreReport)
    was_refused: bool = False
    users: int = 1

    @property
    def is_exact(self) -> bool:
        return not isinstance(self.variables, Copy)

    @property
    def uncopied(self) -> dict[str, str]:
        """The variables that could not be copied, with the reasons."""
        return dict(self.variables.uncopied) if isinstance(self.variables, Copy) else {}
