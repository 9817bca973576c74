"""The records that `files.list` and `variables` return."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True)
class FileInfo:
    """A file in the working folder.

    Attributes:
        path: Its path from the working folder, with `/` between the parts.
        size: Its size in bytes.
        modified: When it was last written, in UTC.
    """

    path: str
    size: int
    modified: datetime
    _stamp: str = field(default="", repr=False)
    """Makes two records of a file unequal after any change, even one that keeps the size and sets the time back."""


@dataclass(frozen=True)
class Variable:
    """A variable in the kernel.

    Attributes:
        name: Its name.
        type: The name of its value's class.
        summary: A short description, such as a small value, a table's size and columns, or a function's signature.
            It is empty for objects that langcode cannot describe.
    """

    name: str
    type: str
    summary: str

    def __str__(self) -> str:
        return f"{self.name} ({self.type})" + (f": {self.summary}" if self.summary else "")
