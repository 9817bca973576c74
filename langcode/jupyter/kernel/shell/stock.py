"""The additions, applied to a stock ipykernel that is already running: a remote one, or an untested version."""

from __future__ import annotations

import asyncio
import atexit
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
from typing import Any

from jupyter_client.jsonutil import json_default

from . import tracebacks
from .additions import Additions
from .relay import Relay


def set_up(namespace: dict[str, Any], preload: Sequence[str] = (), private_folder: bool = False) -> None:
    """Get a kernel that the session has just started ready for its first cell."""
    shell = sys.modules["IPython"].get_ipython()
    if private_folder:
        os.chdir(tempfile.mkdtemp(prefix="langcode-"))
        shell.starting_dir = os.getcwd()  # The root of `files`.
        atexit.register(shutil.rmtree, os.getcwd(), ignore_errors=True)
    _install(shell)
    for name in preload:
        __import__(name)


def _install(shell: Any) -> None:
    if os.name != "posix":  # They are built on its signals and pipes.
        return
    kernel = shell.kernel
    relay = Relay(kernel)
    relay.install()
    _Interrupts(shell)
    _surround_cells(kernel, Additions(shell), relay)
    _keep_our_input(kernel)
    _run_cells_outside_loop(shell)
    # ipykernel's own packer fails on a lone surrogate, and the message, perhaps the reply, is never sent.
    kernel.session.pack = lambda value: json.dumps(value, default=json_default).encode()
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
        shell.run_code, shell.user_expressions = self._run_code_exposed, self._evaluate_exposed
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
    def _exposed(self) -> Iterator[None]:
        self._depth += 1
        try:
            if self._is_due:
                self._is_due = False
                raise KeyboardInterrupt
            yield
        finally:
            self._depth -= 1

    async def _run_code_exposed(self, *args: Any, **kwargs: Any) -> Any:
        with self._exposed():
            return await self._run_code(*args, **kwargs)

    def _evaluate_exposed(self, expressions: dict[str, str]) -> Any:
        with self._exposed():
            return self._evaluate(expressions)

    def _on_interrupt(self, *_: object) -> None:
        task = self._awaiting
        if not self._depth and not self._is_due:
            self._is_due = True
        elif task is not None and asyncio.current_task(task.get_loop()) is not task:
            task.get_loop().call_soon_threadsafe(task.cancel)
        else:
            raise KeyboardInterrupt
