"""What a copy holds. It comes from a kernel or a file, so its shape is checked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Record:
    """One pickle: its variables, the lengths of its parts, and in a checkpoint the digests of its pieces."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    has_code: bool
    digests: tuple[str, ...]

    @classmethod
    def from_json(cls, data: Any) -> Record:
        """Raises `TypeError`, `ValueError` or `LookupError` for data of another shape."""
        sizes = tuple(map(int, data["sizes"]))
        if min(sizes) < 0:
            raise ValueError("A size cannot be negative.")
        digests = tuple(map(str, data["digests"]))
        return cls(tuple(map(str, data["names"])), sizes, bool(data["has_code"]), digests)

    def to_json(self) -> dict[str, Any]:
        """The reverse of `from_json`."""
        return {name: getattr(self, name) for name in ("names", "sizes", "has_code", "digests")}


@dataclass(frozen=True)
class Manifest:
    """The interpreter that made a copy, its pickles, and the reason for each variable that it lacks.

    Attributes:
        partial: For each variable whose connection would come back without something, what that is.
        lineage: How many cells had run in each kernel that the state has been in. A saved state's file has
            neither this nor `partial`.
    """

    python: dict[str, str]
    records: tuple[Record, ...]
    uncopied: dict[str, str]
    partial: dict[str, str]
    lineage: dict[str, int]

    @classmethod
    def from_json(cls, data: Any) -> Manifest:
        """Raises `TypeError`, `ValueError` or `LookupError` for data of another shape."""
        python = {key: str(data["python"][key]) for key in ("name", "bytecode")}
        records = tuple(map(Record.from_json, data["records"]))
        if len(records) < 2:
            raise ValueError("The records of the kernel's surroundings are missing.")
        lineage = {str(name): int(count) for name, count in dict(data.get("lineage", {})).items()}
        return cls(python, records, reasons(data["uncopied"]), reasons(data.get("partial", {})), lineage)

    def to_json(self) -> dict[str, Any]:
        """What a saved state has of it."""
        records = [record.to_json() for record in self.records]
        return {"python": self.python, "records": records, "uncopied": self.uncopied}

    @property
    def size(self) -> int:
        """The bytes of all its pickles and buffers."""
        return sum(sum(record.sizes) for record in self.records)


def reasons(data: Any) -> dict[str, str]:
    """Names of variables, each with a reason."""
    return {str(name): str(reason) for name, reason in dict(data).items()}
