"""Letting go of values that only a preview's outcome still holds."""

from __future__ import annotations

from .taking import held


def hold_only_earlier(namespace: object, copy: str, earlier: str | None) -> list[str]:
    """Drop what `copy` holds and `earlier` does not, so that the files among it close. Returns the names."""
    known = {id(value) for value in held.get(earlier or "", {}).values()}
    dropped = [name for name, value in held.get(copy, {}).items() if id(value) not in known]
    for name in dropped:
        del held[copy][name]
    return dropped
