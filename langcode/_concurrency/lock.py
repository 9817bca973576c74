"""A lock for tasks that may be in different threads and event loops."""

import contextlib
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future

from langcode._concurrency.loops import wait


class Lock:
    """Tasks get the lock in the order that they asked. Each waits for the future of the one before it."""

    def __init__(self) -> None:
        self._joining = threading.Lock()
        self._last: Future[None] = Future()
        self._last.set_result(None)

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Wait for the lock, and keep it until the block ends."""
        mine: Future[None] = Future()
        with self._joining:
            before, self._last = self._last, mine
        try:
            await wait(before)
            yield
        finally:
            before.add_done_callback(lambda _: mine.set_result(None))
