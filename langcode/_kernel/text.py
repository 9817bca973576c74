"""Comparing text."""

from __future__ import annotations


def shared_start(one: str, other: str) -> int:
    """Return how many characters two strings share at their start. Python 3.15 deprecates `commonprefix`."""
    differing = (index for index, (ours, theirs) in enumerate(zip(one, other)) if ours != theirs)
    return next(differing, min(len(one), len(other)))
