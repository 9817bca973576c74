"""All that a checkpoint keeps of a session, and what is said after going back to one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from langcode.jupyter.backends._interface import Backend, KernelState
from langcode.jupyter.checkpoints.copied import Copy
from langcode.jupyter.checkpoints.folder import Mark
from langcode.jupyter.session._transcript import Transcript

_NAMED = 8


@dataclass(eq=False)
class SavedState:
    """A checkpoint's content. Any session on the same `backend` can restore it."""

    backend: Backend
    variables: KernelState | Copy
    """A fork of the kernel's process, or a copy of its variables."""
    files: Mark | None
    transcript: Transcript


@dataclass(frozen=True)
class RestoreReport:
    """What did not go back in a restore. `str` puts it in words, and is empty if everything did.

    Attributes:
        missing: Variables that could not be copied and are gone, each with the reason.
        uncopied: Variables that could not be copied and are still there, as later cells left them.
        files_left: Paths that are not as they were, each with the reason, such as someone's own edit.
    """

    missing: Mapping[str, str] = field(default_factory=dict)
    uncopied: Mapping[str, str] = field(default_factory=dict)
    files_left: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = {
            "These could not be copied, and are missing": self.missing,
            "These could not be copied, and were not rolled back": self.uncopied,
            "These files were left as they are": self.files_left,
        }
        return " ".join(f"{title}: {list_reasons(reasons)}." for title, reasons in parts.items() if reasons)


def list_reasons(reasons: Mapping[str, str]) -> str:
    """The first few names, each with its reason."""
    named = [f"{name} ({reason.rstrip('.')})" for name, reason in list(reasons.items())[:_NAMED]]
    return ", ".join(named + [f"and {len(reasons) - _NAMED:,} more"] * (len(reasons) > _NAMED))
