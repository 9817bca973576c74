"""The files' part of a checkpoint. `kernel/files/` does the work."""

from langcode.jupyter._checkpoints.journaled.journals import MarkHandle
from langcode.jupyter._checkpoints.journaled.options import FileTracking
from langcode.jupyter._checkpoints.journaled.session_files import FilesRestored, SessionFiles

__all__ = ["FileTracking", "FilesRestored", "MarkHandle", "SessionFiles"]
