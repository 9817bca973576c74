"""What `run` and `ask` keep or undo: `--state`, and the files that a rollback must leave alone."""

from __future__ import annotations

import contextlib
import glob
import os
import stat
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from langcode._text import printable

if TYPE_CHECKING:
    from langcode.jupyter import FileTracking, Jupyter


def load_state(jupyter: Jupyter, path: Path | None) -> None:
    if path is not None and path.exists():
        _tell(f"{path} lacks", jupyter.load(path))


def save_state(jupyter: Jupyter, path: Path | None) -> None:
    if path is not None:
        _tell(f"{path} was saved without", jupyter.save(path))


def _tell(start: str, reasons: Mapping[str, str]) -> None:
    for name, reason in reasons.items():
        print(printable(f"langcode: {start} {name}: {reason}"), file=sys.stderr)


def tracking_beside(images: Path) -> FileTracking:
    """Leaves out what the command itself writes while a cell runs: images, and output sent to a file."""
    from langcode.jupyter import FileTracking

    own = [images]
    if any(stat.S_ISREG(os.fstat(descriptor).st_mode) for descriptor in (1, 2)):
        import psutil

        own += [Path(file.path) for file in psutil.Process().open_files()]
    patterns = []
    for path in own:
        with contextlib.suppress(ValueError):  # It is outside the folder.
            patterns.append(f"./{glob.escape(path.resolve().relative_to(Path.cwd().resolve()).as_posix())}")
    return FileTracking(exclude=patterns)
