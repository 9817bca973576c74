"""All that a checkpoint keeps of a session."""

from dataclasses import dataclass

from langcode.jupyter.backends._interface import Backend, KernelState
from langcode.jupyter.session._transcript import Transcript


@dataclass(frozen=True, eq=False)
class SavedState:
    """A checkpoint's content. Any session on the same `backend` can restore it."""

    backend: Backend
    variables: KernelState
    transcript: Transcript
