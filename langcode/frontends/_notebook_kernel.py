"""Runs the langcode kernel, with the commands that need more than the executor."""

from collections.abc import Mapping
from typing import Any

from langcode._support.loops import call_user
from langcode.frontends._notebook.added_cells import AddedCells
from langcode.jupyter._served import Command, NotebookRequest, serve


def run_kernel(connection_file: str, options: Mapping[str, Any]) -> None:
    """`options` are keyword arguments for `Jupyter.local`."""
    added_cells = AddedCells()
    live_ask: Command | None = None

    def load() -> Command:
        from langcode.frontends._notebook.live_ask import LiveAsk

        return LiveAsk(added_cells, is_confined=options.get("sandbox") is not None)

    async def ask(request: NotebookRequest, line: str, body: str) -> str | None:
        """The agent is slow to import. So that waits until it is needed, and is done beside the core loop."""
        nonlocal live_ask
        live_ask = live_ask or await call_user(load)
        return await live_ask(request, line, body)

    serve(connection_file, options, {"%%ask": ask}, added_cells.on_cell)
