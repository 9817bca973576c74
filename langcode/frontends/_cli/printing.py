"""Prints a cell's output in the terminal, and saves its images as files."""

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
    """Call it with each event of a cell to print that event, as text or as a line of JSON.

    A terminal cannot show images, so in text mode each image is saved in the folder `images`.
    """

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
        """Save the image under the first free name, so that an earlier run's images are kept."""
        self._images.mkdir(parents=True, exist_ok=True)
        suffix = image.content_format.removeprefix("base64")
        paths = (self._images / f"image-{number}{suffix}" for number in self._numbers)
        return image.save(next(path for path in paths if not path.exists()))


def tracking_without_own_files(images: Path) -> FileTracking:
    """Return file tracking that ignores the files which this command writes while a cell runs.

    Those are the saved images, and any file that the command's output is redirected to. On macOS or a Jupyter
    server, a cell's writes are found by scanning the folder, so an undo would otherwise remove these files too.
    """
    from langcode.jupyter import FileTracking

    own = [(images, "")]  # Each is a path, and a pattern for names inside it. No pattern means all of it.
    if images != DEFAULT_IMAGES:  # A folder that the user chose may hold the cell's files too.
        images.mkdir(parents=True, exist_ok=True)
        own = [(images, "image-[0-9]*")]
    is_redirected = any(stat.S_ISREG(os.fstat(descriptor).st_mode) for descriptor in (1, 2))
    if is_redirected:
        import psutil

        with contextlib.suppress(psutil.AccessDenied):  # Another user opened the file, as under sudo.
            own += [(Path(file.path), "") for file in psutil.Process().open_files()]
    patterns = []
    for path, pattern in own:
        with contextlib.suppress(ValueError):  # The path is outside the working folder.
            inside = path.resolve().relative_to(Path.cwd().resolve()).as_posix()
            patterns.append(f"./{PurePosixPath(glob.escape(inside), pattern)}")
    return FileTracking(exclude=patterns)
