"""A cell's events on the terminal."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import stat
import sys
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from langcode.jupyter import ExecutionEvent, FileTracking, ImageString

DEFAULT_IMAGES = Path("langcode-images")


class EventPrinter:
    """Prints each event as it comes, as text or as a line of JSON. With text, images are saved in a folder."""

    def __init__(self, json_lines: bool = False, images: Path = DEFAULT_IMAGES) -> None:
        self._json_lines = json_lines
        self._images = images
        self._numbers = itertools.count(1)
        self._at_line_start = True

    def __call__(self, event: ExecutionEvent) -> None:
        from langcode._support.terminal import only_styles
        from langcode.jupyter.display import image_of, readable

        if self._json_lines:
            print(event.to_json(), flush=True)
            return
        if event.msg_type == "clear_output":
            return
        if event.msg_type == "stream" and not event.metadata:
            text = event.content
        else:
            image = image_of(event.content_format, event.content)
            text = f"[image saved to {self._save(image)}]" if image else readable(event.data) or event.content
            text = ("" if self._at_line_start else "\n") + text.removesuffix("\n") + "\n"
        stream = sys.stderr if event.stream == "stderr" or event.msg_type == "error" else sys.stdout
        stream.write(only_styles(text))
        stream.flush()
        self._at_line_start = text.endswith("\n")

    def _save(self, image: ImageString) -> Path:
        """Never over an earlier run's image."""
        self._images.mkdir(parents=True, exist_ok=True)
        suffix = image.content_format.removeprefix("base64")
        paths = (self._images / f"image-{number}{suffix}" for number in self._numbers)
        return image.save(next(path for path in paths if not path.exists()))


def tracking_beside(images: Path) -> FileTracking:
    """Leaves out what the command itself writes while a cell runs: images, and output sent to a file.

    Where files are found by a scan, as on macOS or a server, these could be taken for the cell's work.
    """
    from langcode.jupyter import FileTracking

    own = [(images, "")]
    if images != DEFAULT_IMAGES:  # A folder that the user chose may hold the cell's files too.
        images.mkdir(parents=True, exist_ok=True)
        own = [(images, "image-[0-9]*")]
    if any(stat.S_ISREG(os.fstat(descriptor).st_mode) for descriptor in (1, 2)):
        import psutil

        with contextlib.suppress(psutil.AccessDenied):  # It was opened by another user, as under sudo.
            own += [(Path(file.path), "") for file in psutil.Process().open_files()]
    patterns = []
    for path, pattern in own:
        with contextlib.suppress(ValueError):  # It is outside the folder.
            inside = path.resolve().relative_to(Path.cwd().resolve()).as_posix()
            patterns.append(f"./{PurePosixPath(glob.escape(inside), pattern)}")
    return FileTracking(exclude=patterns)
