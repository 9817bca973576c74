"""Bounds on what clients can cost the server."""

from dataclasses import dataclass, fields
from datetime import timedelta

from langcode._durations import Duration, to_seconds
from langcode.errors import UsageError


@dataclass(frozen=True)
class WebLimits:
    sessions: int = 64
    checkpoints: int = 32
    """For each session."""
    streams: int = 16
    """Responses that may be reading one session's events at once."""
    request_bytes: int = 1 << 20
    replay_bytes: int = 16 << 20
    """How far a client may be behind a session, or reconnect from, and miss nothing."""
    idle: Duration = timedelta(hours=1)
    """A session that runs nothing and gets no request for this long is closed."""
    stall: Duration = timedelta(minutes=1)
    """A client that takes no data for this long loses its stream."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if name in ("idle", "stall"):
                to_seconds(value, f"WebLimits.{name}")
            elif type(value) is not int or value < 1:
                raise UsageError(f"WebLimits.{name} must be a whole number from 1 up, not {value!r}.")
