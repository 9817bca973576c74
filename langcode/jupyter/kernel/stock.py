"""The additions, applied to a stock ipykernel that is already running: a remote one, or an untested version."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import getpass
import sys
from typing import Any

from .additions import Additions


def install(shell: Any) -> None:
    kernel = shell.kernel
    additions = Additions(shell)
    do_execute, run_cell = kernel.do_execute, shell.run_cell
    forward_input = kernel._forward_input

    async def execute_with_additions(*args: Any, **kwargs: Any) -> Any:
        with additions.around_cell(kernel.get_parent("shell")):
            return await do_execute(*args, **kwargs)

    def forward_input_for_others(allow_stdin: bool = False) -> None:
        ours = builtins.input, getpass.getpass
        forward_input(allow_stdin)
        if "langcode" in kernel.get_parent("shell").get("metadata", {}):
            builtins.input, getpass.getpass = ours

    def run_cell_outside_loop(*args: Any, **kwargs: Any) -> Any:
        """ipykernel calls this for cells without `await`, from its running loop, where `asyncio.run` fails."""
        loop = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        try:
            return run_cell(*args, **kwargs)
        finally:
            asyncio._set_running_loop(loop)
            if loop is not None:
                asyncio.set_event_loop(loop)

    kernel.do_execute = execute_with_additions
    kernel._forward_input = forward_input_for_others
    shell.run_cell = run_cell_outside_loop
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.close = lambda: None  # type: ignore[method-assign]
            stream.flush_interval = 0.01  # type: ignore[union-attr]
