"""Checks of the kinds of argument that many public calls take: counts, and durations (milliseconds or a timedelta)."""

import math
import os
import sys
import warnings
from datetime import timedelta
from numbers import Real
from pathlib import Path
from types import FrameType

from langcode.errors import UsageError, UsageTypeError


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return `value` if it is a whole number within the bounds, or raise a `UsageError` that names it."""
    bounds = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
    message = f"{name} must be a whole number {bounds}, not {value!r}."
    if not isinstance(value, int) or isinstance(value, bool):
        raise UsageTypeError(message)
    if value < least or (most is not None and value > most):
        raise UsageError(message)
    return value


Duration = float | timedelta

_PACKAGE = os.path.join(Path(__file__).parents[1], "")


def to_seconds(duration: Duration | None, name: str = "timeout") -> float | None:
    """Check a duration and give it in seconds. `None` stays `None`, and `math.inf` stays infinite."""
    if duration is None:
        return None
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, Real) and not isinstance(duration, bool):
        seconds = float(duration) / 1000
        if 0 < seconds < 0.1:
            warnings.warn(
                f"{name}={duration} means {duration} milliseconds, not seconds. "
                f"Pass timedelta(seconds={duration}) or timedelta(milliseconds={duration}) to say which.",
                stacklevel=_depth_of_caller(),
            )
    else:
        raise UsageTypeError(f"{name} must be milliseconds or a timedelta, not {duration!r}.")
    if not seconds > 0:
        raise UsageError(f"{name} must be greater than zero, not {duration!r}. math.inf means no limit.")
    return seconds


def from_seconds(seconds: float) -> Duration:
    """Turn seconds back into a duration. It is a timedelta, so that `to_seconds` does not warn about it again."""
    return math.inf if math.isinf(seconds) else timedelta(seconds=seconds)


def describe(seconds: float) -> str:
    """Return a duration in words for a message, such as "500 ms" or "30 s"."""
    return f"{seconds * 1000:g} ms" if seconds < 1 else f"{seconds:g} s"


def _depth_of_caller() -> int:
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    return depth
