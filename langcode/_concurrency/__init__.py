"""The library's event-loop threads, and the one bridge between threads, asyncio and trio."""

from langcode._concurrency.functions import call_user, is_async
from langcode._concurrency.lock import Lock
from langcode._concurrency.loops import WAIT_SECONDS, Job, Loop, callers, core, wait, waker
from langcode._concurrency.streams import AsyncStream, Emit, Stream, discard

__all__ = [
    "WAIT_SECONDS",
    "AsyncStream",
    "Emit",
    "Job",
    "Lock",
    "Loop",
    "Stream",
    "call_user",
    "callers",
    "core",
    "discard",
    "is_async",
    "wait",
    "waker",
]
