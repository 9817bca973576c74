"""Bounds on what one cell can cost its host."""

from dataclasses import dataclass, fields

from langcode._arguments import check_count

_SMALLEST = {"text_chars": 100, "output_bytes": 4096, "code_bytes": 1, "memory_bytes": 32 << 20}


@dataclass(frozen=True)
class Limits:
    text_chars: int = 40_000
    """Past this, `text` keeps its head and its tail."""
    output_bytes: int = 64 << 20
    """What a result retains, and what waits for a slow consumer."""
    code_bytes: int = 8 << 20
    memory_bytes: int | None = None
    """Resident memory of a local kernel and its children, on Linux."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if (value, name) != (None, "memory_bytes"):
                check_count(f"Limits.{name}", value, _SMALLEST[name])
