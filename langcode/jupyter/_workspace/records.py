"""What a workspace tells about its files and variables."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True)
class FileInfo:
    """A file in the working folder.

    Attributes:
        path: From the working folder, with `/` between its parts.
        size: In bytes.
        modified: When it was last written, in UTC.
    """

    path: str
    size: int
    modified: datetime
    _stamp: str = field(default="", repr=False)
    """Differs after any change, even one that keeps the size and sets the time back."""


@dataclass(frozen=True)
class Variable:
    """A variable in the kernel.

    Attributes:
        name: Its name.
        type: The name of its value's class.
        summary: A short value, or a size with a preview, columns or a signature. Empty for other objects.
    """

    name: str
    type: str
    summary: str

    def __str__(self) -> str:
        return f"{self.name} ({self.type})" + (f": {self.summary}" if self.summary else "")
