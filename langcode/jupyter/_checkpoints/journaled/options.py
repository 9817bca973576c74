"""Which files a checkpoint covers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from langcode._support.arguments import check_count
from langcode.errors import UsageTypeError


@dataclass(frozen=True)
class FileTracking:
    """Pass this as `track_files` to choose what is tracked. `track_files=True` means `FileTracking()`.

    Attributes:
        exclude: What to leave out, besides the defaults. A pattern such as `*.log` matches a name anywhere.
            One with a `/`, such as `data/raw`, matches a path from the working folder. `**/NAME` leaves
            out the content of every subfolder that holds a file called NAME.
        default_excludes: Leave out caches, Python environments and `node_modules`.
        max_files: Where the working folder has to be scanned, how many files and folders it may hold.
        max_bytes: How much the copies of earlier versions may take. Past it, a write that needs one is refused.
            A scan copies the whole folder.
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
