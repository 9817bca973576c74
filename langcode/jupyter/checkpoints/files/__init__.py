"""The files' part of a checkpoint. `kernel/files/` does the work."""

from langcode.jupyter.checkpoints.files._journals import MarkHandle
from langcode.jupyter.checkpoints.files._options import FileTracking
from langcode.jupyter.checkpoints.files._session import FilesRestored, SessionFiles

__all__ = ["FileTracking", "FilesRestored", "MarkHandle", "SessionFiles"]
