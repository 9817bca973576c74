"""Which files a checkpoint covers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from langcode._arguments import check_count
from langcode.errors import UsageTypeError


@dataclass(frozen=True)
class FileTracking:
    """Pass this as `track_files` to choose what is tracked. `track_files=True` means `FileTracking()`.

    Attributes:
        exclude: What to leave out, besides the defaults. A pattern such as `*.log` matches a name anywhere.
            One with a `/`, such as `data/raw`, matches a path from the working folder. `**/NAME` leaves
            out the content of every subfolder that holds a file called NAME.
        default_excludes: Leave out `.git` and its like, virtual environments, `node_modules` and caches.
        max_files: A checkpoint is refused if the folder holds more files and folders than this.
        max_bytes: Likewise for the size of the files. The first checkpoint copies them all.
    """

    exclude: Sequence[str] = ()
    default_excludes: bool = True
    max_files: int = 100_000
    max_bytes: int = 8 << 30

    def __post_init__(self) -> None:
        patterns = [self.exclude] if isinstance(self.exclude, str) else self.exclude
        if not isinstance(patterns, Sequence) or not all(isinstance(each, str) for each in patterns):
            raise UsageTypeError(
                f"FileTracking.exclude takes patterns such as '*.log', not {self.exclude!r}."
            )
        object.__setattr__(self, "exclude", tuple(re.sub(r"^\.(?=/)|/$", "", each) for each in patterns))
        check_count("FileTracking.max_files", self.max_files)
        check_count("FileTracking.max_bytes", self.max_bytes)


DEFAULT_EXCLUDES = (
    *(".git", ".hg", ".svn", ".jj"),
    *(".venv", "**/pyvenv.cfg", "**/conda-meta", "node_modules", ".tox", ".nox"),
    *("__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache"),
)
