"""Answers langcode's own clients, such as `Jupyter.remote`."""

from __future__ import annotations

from typing import Any

from langcode.jupyter._client.sessions import AsyncJupyter
from langcode.jupyter._served.publishing import Publisher
from langcode.jupyter._served.sockets import FrontSockets, Incoming
from langcode.jupyter._served.steps import Steps


class Lending:
    def __init__(
        self,
        jupyter: AsyncJupyter,
        options: dict[str, Any],
        steps: Steps,
        sockets: FrontSockets,
        publisher: Publisher,
    ) -> None:
        """`jupyter` is the notebook's session. `options` are the kernelspec's arguments for `Jupyter.local`."""

    def take(self, message: Incoming) -> bool:
        """Handle a message from any channel, if it is for this class. Returns False for one that is not."""
        return False

    def stop(self) -> None:
        """Act on the notebook's stop button."""

    async def close(self) -> None:
        """Free what clients still hold, since the kernel is shutting down."""
