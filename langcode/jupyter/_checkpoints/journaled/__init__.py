"""The files' part of a checkpoint. `kernel/files/` does the work."""

from langcode.jupyter._checkpoints.journaled.journals import FileTracking, MarkHandle
from langcode.jupyter._checkpoints.journaled.session_files import FilesRestored, SessionFiles

__all__ = ["FileTracking", "FilesRestored", "MarkHandle", "SessionFiles"]
