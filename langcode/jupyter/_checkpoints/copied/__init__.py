"""Checkpoints that are copies of a kernel's variables, and states that are saved in a file.

The kernel does all the pickling and unpickling (`kernel/copying/`). The host only stores bytes.
"""

from langcode.jupyter._checkpoints.copied.copies import Copies, Copy, OpenFiles
from langcode.jupyter._checkpoints.copied.saving import left_out_of, load, save

__all__ = ["Copies", "Copy", "OpenFiles", "left_out_of", "load", "save"]
