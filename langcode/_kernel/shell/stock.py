"""Applies the additions to a stock ipykernel that is already running: any that was not forked from a template."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import getpass
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jupyter_client.jsonutil import json_default

from . import tracebacks
from .additions import Additions
from .relay import Relay


def set_up(
    preload: Sequence[str] = (),
    folder: str | None = None,
    private: str | None = None,
) -> None:
    """Get a kernel that the session has just started ready for its first cell.

    It is to work in `folder`, or in the temporary folder called `private`, which is made if need be.
    """
    shell = sys.modules["IPython"].get_ipython()
    if private is not None:
        folder = os.path.join(tempfile.gettempdir(), private)
        os.makedirs(folder, 0o700, exist_ok=True)
    if folder is not None:
        os.chdir(folder)
        shell.starting_dir = os.getcwd()  # The root of `files`.
        shell.history_manager.dir_hist[:] = [Path.cwd()]
    _install(shell)
    for name in preload:
        try:
            __import__(name)
        except (Exception, SystemExit) as error:
            reason = f"{type(error).__name__}: {error}"
            raise ImportError(f"preload could not import {name!r} in {sys.executable}: {reason}") from error


def remove_private_folder(private: str) -> None:
    """Remove the folder that `set_up` made."""
    os.chdir(tempfile.gettempdir())  # Windows cannot remove a folder that a process is in.
    shutil.rmtree(private, ignore_errors=True)


def _install(shell: Any) -> None:
    if sys.platform == "win32":
        from .windows import wake_on_interrupt

        wake_on_interrupt()
    kernel = shell.kernel
    relay = Relay(kernel)
    relay.install()
    _Interrupts(shell)
    _surround_cells(kernel, Additions(shell), relay)
    _keep_our_input(kernel)
    _run_cells_outside_loop(shell)
    # ipykernel's own packer fails on a lone surrogate, and the message, perhaps the reply, is never sent.
    kernel.session.pack = lambda value: json.dumps(value, default=json_default).encode()
    shell.enable_tip = False  # Each `kernel_info_request` would draw one from the user's `random`.
    shell.history_manager.db_cache_size = sys.maxsize  # Cells stay out of the user's own IPython history.
    os.environ["PYTHONUNBUFFERED"] = "1"
    for name in ("FORCE_COLOR", "CLICOLOR_FORCE"):  # Colour would end up in what cells capture.
        os.environ.pop(name, None)


def _surround_cells(kernel: Any, additions: Additions, relay: Relay) -> None:
    do_execute = kernel.do_execute

    async def execute(*args: Any, **kwargs: Any) -> Any:
        request = kernel.get_parent("shell")
        relay.begin_cell(request)
        try:
            with additions.around_cell(request):
                return await do_execute(*args, **kwargs)
        except (Exception, KeyboardInterrupt) as error:  # ipykernel would send no reply at all.
            failure = {"ename": type(error).__name__, "evalue": tracebacks.describe(error), "traceback": []}
            return {"status": "error", "execution_count": kernel.shell.execution_count - 1, **failure}
        finally:
            relay.end_cell()

    kernel.do_execute = execute


def _keep_our_input(kernel: Any) -> None:
    forward_input = kernel._forward_input

    def forward_input_for_others(allow_stdin: bool = False) -> None:
        ours = builtins.input, getpass.getpass
        forward_input(allow_stdin)
        if "langcode" in kernel.get_parent("shell").get("metadata", {}):
            builtins.input, getpass.getpass = ours

    kernel._forward_input = forward_input_for_others


def _run_cells_outside_loop(shell: Any) -> None:
    """ipykernel runs cells without `await` from its running loop too, where `asyncio.run` fails."""
    run_cell = shell.run_cell

    def run_cell_outside_loop(*args: Any, **kwargs: Any) -> Any:
        loop = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        try:
            return run_cell(*args, **kwargs)
        finally:
            asyncio._set_running_loop(loop)
            if loop is not None:
                asyncio.set_event_loop(loop)

    shell.run_cell = run_cell_outside_loop


class _Interrupts:
    """Aims interrupts at the cell's own code. In ipykernel's, one can tear a message or end the kernel."""

    def __init__(self, shell: Any) -> None:
        self._kernel = shell.kernel
        self._run_code, self._evaluate = shell.run_code, shell.user_expressions
        self._awaiting: Any = None
        self._depth, self._is_due = 0, False
        shell.run_code, shell.user_expressions = self._run_code_interruptible, self._evaluate_interruptible
        self._kernel.pre_handler_hook = self._arm
        self._kernel._cancel_on_sigint = self._note_task

    def _arm(self) -> None:
        self._kernel.saved_sigint_handler = signal.signal(signal.SIGINT, self._on_interrupt)
        self._depth, self._is_due = 0, False

    @contextlib.contextmanager
    def _note_task(self, task: Any) -> Iterator[None]:
        self._awaiting = task
        try:
            yield
        finally:
            self._awaiting = None

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        self._depth += 1
        try:
            if self._is_due:
                self._is_due = False
                raise KeyboardInterrupt
            yield
        finally:
            self._depth -= 1

    async def _run_code_interruptible(self, *args: Any, **kwargs: Any) -> Any:
        with self._interruptible():
            return await self._run_code(*args, **kwargs)

    def _evaluate_interruptible(self, expressions: dict[str, str]) -> Any:
        with self._interruptible():
            return self._evaluate(expressions)

    def _on_interrupt(self, *_: object) -> None:
        task = self._awaiting
        if not self._depth and not self._is_due:
            self._is_due = True
        elif task is not None and asyncio.current_task(task.get_loop()) is not task:
            task.get_loop().call_soon_threadsafe(task.cancel)
        else:
            raise KeyboardInterrupt
