"""Bounds on what clients can cost the server."""

from dataclasses import dataclass
from datetime import timedelta

from langcode._support.arguments import Duration, check_count, to_seconds


@dataclass(frozen=True)
class WebLimits:
    """Bounds on sessions, requests and streams. Durations are milliseconds or a `timedelta`.

    Attributes:
        sessions: How many may have a kernel at once. Parked ones do not count.
        checkpoints: How many each session may have.
        streams: How many responses may be reading one session's events at once.
        request_bytes: The largest request, other than an upload.
        replay_bytes: How far a client may be behind a session, or reconnect from, and miss nothing.
        idle: A session that runs nothing and gets no request for this long is parked, or else closed.
        stall: A client that takes no data for this long loses its stream.
        file_bytes: The largest file that can be uploaded or downloaded.
        history_bytes: How much of a session's output is kept on disk, for reloads and for its notebook.
        grace: How long running cells and questions get to finish when the server shuts down.

    Raises:
        UsageError: If a bound is not above zero.
    """

    sessions: int = 64
    checkpoints: int = 32
    streams: int = 16
    request_bytes: int = 1 << 20
    replay_bytes: int = 16 << 20
    idle: Duration = timedelta(hours=1)
    stall: Duration = timedelta(minutes=1)
    file_bytes: int = 2 << 30
    history_bytes: int = 256 << 20
    grace: Duration = timedelta(seconds=20)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("idle", "stall", "grace"):
                to_seconds(value, f"WebLimits.{name}")
            else:
                check_count(f"WebLimits.{name}", value)
