"""What a workspace tells about its files and variables."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True)
class FileInfo:
    path: str
    """From the working folder, with `/` between its parts."""
    size: int
    modified: datetime
    _stamp: str = field(default="", repr=False)
    """Differs after any change, even one that keeps the size and sets the time back."""


@dataclass(frozen=True)
class Variable:
    name: str
    type: str
    summary: str
    """A short value, or a size with a preview, columns or a signature. Empty for other objects."""

    def __str__(self) -> str:
        return f"{self.name} ({self.type})" + (f": {self.summary}" if self.summary else "")
