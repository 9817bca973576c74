"""Ties a running answer to the page that reads it: approvals, and stopping when the page has gone.

The Stop button of both protocols' clients only closes the connection, which looks the same as a reload or a network
fault. So an answer without a reader goes on for a few seconds, in case one returns, and is then stopped. Meanwhile no
cell is kept: a person who pressed Stop must not find that the cell changed their data after all.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Iterator

from langcode.agent import Attempt
from langcode.frontends.web._events import ApprovalRequested

RECONNECT_SECONDS = 5.0


class Attendance:
    """Who is attending to one answer.

    Args:
        stop: Stops the answer.
        log: Adds an event to the session's log.
        asks_approval: Whether the page must approve each cell that passes.
        approval_seconds: How long it has for that.
        needs_reader: Whether the answer is stopped if no page reads it.

    Attributes:
        is_running: Whether the answer has yet to end.
        approval_id: The approval that the answer waits for, if any.
    """

    def __init__(
        self,
        stop: Callable[[], None],
        log: Callable[[ApprovalRequested], None],
        *,
        asks_approval: bool,
        approval_seconds: float,
        needs_reader: bool,
    ) -> None:
        self.is_running = True
        self.approval_id: str | None = None
        self._stop, self._log = stop, log
        self._asks_approval, self._approval_seconds = asks_approval, approval_seconds
        self._needs_reader = needs_reader
        self._readers = 0
        self._is_read = asyncio.Event()
        self._decision: asyncio.Future[bool] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._set_timer()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """During the block, a response is reading the answer."""
        self._readers += 1
        self._is_read.set()
        self._set_timer()
        try:
            yield
        finally:
            self._readers -= 1
            if not self._readers:
                self._is_read.clear()
            self._set_timer()

    async def review(self, attempt: Attempt) -> bool:
        """The agent's `review` function."""
        if self._needs_reader:
            await self._is_read.wait()
        if not self._asks_approval:
            return True
        self.approval_id, self._decision = secrets.token_hex(8), asyncio.Future()
        self._set_timer()
        self._log(
            ApprovalRequested(
                approval=self.approval_id,
                attempt=attempt.number,
                candidate=attempt.candidate,
                solution=attempt.solution,
                changes=attempt.changes,
                warnings=attempt.warnings,
            )
        )
        return await self._decision

    def decide(self, approval_id: str, *, is_approved: bool) -> None:
        """Take the page's answer. One that comes twice, or too late, changes nothing."""
        if approval_id == self.approval_id and self._decision is not None and not self._decision.done():
            self._decision.set_result(is_approved)
            self.approval_id = None
            self._set_timer()

    def end(self) -> None:
        self.is_running, self.approval_id = False, None
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self.approval_id is not None:
            self._timer = asyncio.get_running_loop().call_later(self._approval_seconds, self._stop)
        elif self.is_running and self._needs_reader and not self._readers:
            self._timer = asyncio.get_running_loop().call_later(RECONNECT_SECONDS, self._stop)
