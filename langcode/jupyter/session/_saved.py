"""All that a checkpoint keeps of a session."""

from __future__ import annotations

from dataclasses import dataclass

from langcode.jupyter.backends._interface import Backend, KernelState
from langcode.jupyter.checkpoints.copied import Copy
from langcode.jupyter.checkpoints.folder import Mark
from langcode.jupyter.session._transcript import Transcript


@dataclass(eq=False)
class SavedState:
    """A checkpoint's content. Any session on the same `backend` can restore it."""

    backend: Backend
    variables: KernelState | Copy
    """A fork of the kernel's process, or a copy of its variables."""
    files: Mark | None
    transcript: Transcript
