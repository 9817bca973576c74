"""Patches a running stock ipykernel, so that it behaves like langcode's own kernel, apart from forking."""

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

from ..event_loop import outside_event_loop
from .additions import Additions, error_message
from .relay import Relay


def set_up(
    preload: Sequence[str] = (),
    folder: str | None = None,
    private: str | None = None,
) -> None:
    """Get a kernel that the session has just started ready for its first cell.

    Args:
        preload: The names of modules to import.
        folder: The working folder. By default the kernel stays where it is.
        private: The name of a folder to work in instead, inside the system's temporary folder. It is made if needed.
    """
    shell = sys.modules["IPython"].get_ipython()
    if private is not None:
        folder = os.path.join(tempfile.gettempdir(), private)
        os.makedirs(folder, 0o700, exist_ok=True)
    if folder is not None:
        os.chdir(folder)
        shell.starting_dir = os.getcwd()  # `Jupyter.files` takes its paths from here.
        shell.history_manager.dir_hist[:] = [Path.cwd()]
    _install(shell)
    for name in preload:
        try:
            __import__(name)
        except (Exception, SystemExit) as error:
            reason = f"{type(error).__name__}: {error}"
            raise ImportError(f"preload could not import {name!r} in {sys.executable}: {reason}") from error


def remove_private_folder(private: str) -> None:
    """Remove the temporary folder that `set_up` made."""
    os.chdir(tempfile.gettempdir())  # Windows cannot remove a folder that a process is in.
    shutil.rmtree(private, ignore_errors=True)


def _install(shell: Any) -> None:
    if sys.platform == "win32":
        from .windows import wake_on_interrupt

        wake_on_interrupt()
    kernel = shell.kernel
    relay = Relay(kernel)
    relay.install()
    _InterruptHandler(shell)
    additions = Additions(shell)
    _surround_cells(kernel, additions, relay)
    _keep_our_input(kernel)
    # The session's own encoder fails on a lone surrogate. The message, which may be the reply, is then never sent.
    kernel.session.pack = lambda value: json.dumps(value, default=json_default).encode()
    # IPython would pick a tip for each `kernel_info_request`, and so change the cells' random numbers.
    shell.enable_tip = False
    # The cache never fills, so cells are never written to the user's own IPython history.
    shell.history_manager.db_cache_size = sys.maxsize
    os.environ["PYTHONUNBUFFERED"] = "1"
    if additions.interactive is not None:
        additions.interactive.load_profile()
        return
    shell.run_cell = outside_event_loop()(shell.run_cell)  # Cells with top-level `await` do not come here.
    for name in ("FORCE_COLOR", "CLICOLOR_FORCE"):  # Cells would capture colour codes from subprocesses.
        os.environ.pop(name, None)


def _surround_cells(kernel: Any, additions: Additions, relay: Relay) -> None:
    """Tell the relay and the additions when each cell starts and ends."""
    do_execute = kernel.do_execute

    async def execute(*args: Any, **kwargs: Any) -> Any:
        request = kernel.get_parent("shell")
        relay.begin_cell(request)
        try:
            with additions.around_cell(request):
                return await do_execute(*args, **kwargs)
        except (Exception, KeyboardInterrupt) as error:  # ipykernel would send no reply at all.
            failure = {"ename": type(error).__name__, "evalue": error_message(error), "traceback": []}
            return {"status": "error", "execution_count": kernel.shell.execution_count - 1, **failure}
        finally:
            relay.end_cell()

    kernel.do_execute = execute


def _keep_our_input(kernel: Any) -> None:
    """Stop ipykernel from replacing the `input` and `getpass` of `Additions`, except in other clients' cells."""
    forward_input = kernel._forward_input

    def forward_input_for_others(allow_stdin: bool = False) -> None:
        ours = builtins.input, getpass.getpass
        forward_input(allow_stdin)
        if "langcode" in kernel.get_parent("shell").get("metadata", {}):
            builtins.input, getpass.getpass = ours

    kernel._forward_input = forward_input_for_others


class _InterruptHandler:
    """Delivers interrupts only to the cell's own code.

    A `KeyboardInterrupt` inside ipykernel's code can leave a message half sent, or end the kernel.
    """

    def __init__(self, shell: Any) -> None:
        self._kernel = shell.kernel
        self._run_code, self._evaluate = shell.run_code, shell.user_expressions
        self._awaiting: Any = None
        self._code_depth, self._is_pending = 0, False
        shell.run_code, shell.user_expressions = self._run_code_interruptible, self._evaluate_interruptible
        self._kernel.pre_handler_hook = self._install_handler
        self._kernel._cancel_on_sigint = self._note_task

    def _install_handler(self) -> None:
        self._kernel.saved_sigint_handler = signal.signal(signal.SIGINT, self._on_interrupt)
        self._code_depth, self._is_pending = 0, False

    @contextlib.contextmanager
    def _note_task(self, task: Any) -> Iterator[None]:
        self._awaiting = task
        try:
            yield
        finally:
            self._awaiting = None

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        self._code_depth += 1
        try:
            if self._is_pending:
                self._is_pending = False
                raise KeyboardInterrupt
            yield
        finally:
            self._code_depth -= 1

    async def _run_code_interruptible(self, *args: Any, **kwargs: Any) -> Any:
        with self._interruptible():
            return await self._run_code(*args, **kwargs)

    def _evaluate_interruptible(self, expressions: dict[str, str]) -> Any:
        with self._interruptible():
            return self._evaluate(expressions)

    def _on_interrupt(self, *_: object) -> None:
        task = self._awaiting
        if not self._code_depth and not self._is_pending:
            self._is_pending = True  # It is raised when the cell's code starts. A second one does not wait.
        elif task is not None and asyncio.current_task(task.get_loop()) is not task:
            task.get_loop().call_soon_threadsafe(task.cancel)
        else:
            raise KeyboardInterrupt
