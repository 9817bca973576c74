"""The working folder's part of a checkpoint."""

from langcode.jupyter.checkpoints.folder._history import Mark
from langcode.jupyter.checkpoints.folder._options import FileTracking
from langcode.jupyter.checkpoints.folder._turns import SessionFolder

__all__ = ["FileTracking", "Mark", "SessionFolder"]
