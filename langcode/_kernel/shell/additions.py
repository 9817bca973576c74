"""What makes an IPython shell fit for code that nobody is watching: cells behave as scripts do."""

from __future__ import annotations

import builtins
import contextlib
import getpass
import io
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from IPython.core.autocall import ZMQExitAutocall

from ..drawing.displays import Displays
from . import pipes, tracebacks
from .history import HistoryLimit

_NO_KEYBOARD = "{} has nothing to read: there is no keyboard here. {}"


class _ExitFunction(ZMQExitAutocall):
    def __call__(self, code: object = None) -> NoReturn:
        raise SystemExit(code)


class Additions:
    """Installs itself in a shell. `around_cell` must then enclose every cell."""

    def __init__(self, shell: Any) -> None:
        self.folder = os.getcwd()
        self._shell = shell
        self._history = HistoryLimit(shell)
        self._streams = sys.stdout, sys.stderr
        self._stdin_given = False
        tracebacks.install(shell)
        Displays(shell)
        shell.exiter = _ExitFunction(shell)  # type: ignore[no-untyped-call]
        # IPython's own `open` refuses `open(0)`, which scripts use to read their input.
        shell.push({"exit": shell.exiter, "quit": shell.exiter, "open": builtins.open}, interactive=False)
        shell.system = self._system
        warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's text bar is the one that is wanted.
        sys.argv[:] = [""]
        sys.breakpointhook = _refuse_breakpoint

    @contextlib.contextmanager
    def around_cell(self, request: dict[str, Any]) -> Iterator[None]:
        """Another client's cells keep ipykernel's own way of asking for input."""
        options = request.get("metadata", {}).get("langcode")
        try:
            with self._feeding(options["stdin"]) if options else contextlib.nullcontext():
                yield
        finally:
            for tidy in (self._restore_streams, self._restore_folder, self._history.trim):
                with contextlib.suppress(Exception):  # The cell may have patched what it calls.
                    tidy()

    @contextlib.contextmanager
    def _feeding(self, text: str | None) -> Iterator[None]:
        self._stdin_given = text is not None
        builtins.input, getpass.getpass = self._input, self._getpass
        if text is None:
            sys.stdin = io.TextIOWrapper(io.BytesIO(), "utf-8")
            yield
            return
        with tempfile.TemporaryFile() as file:  # On descriptor 0 too, for subprocesses and `open(0)`.
            file.write(text.encode("utf-8", "replace"))
            file.seek(0)
            os.dup2(file.fileno(), 0)
            sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    if os.path.sameopenfile(0, file.fileno()):
                        os.close(0)

    def _input(self, prompt: object = "", *, _name: str = "input()") -> str:
        sys.stdout.write(str(prompt))
        line: str = sys.stdin.readline()
        if line:
            return line.removesuffix("\n")
        if self._stdin_given:
            raise EOFError("EOF when reading a line")
        raise EOFError(_NO_KEYBOARD.format(_name, "Put the value in the code."))

    def _getpass(self, prompt: str = "Password: ", *_: object, **__: object) -> str:
        return self._input(prompt, _name="getpass()")

    def _restore_streams(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            if stream not in self._streams:
                with contextlib.suppress(Exception):
                    stream.flush()
        sys.stdout, sys.stderr = self._streams
        try:
            os.fstat(0)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)  # It takes the lowest free number.

    def _restore_folder(self) -> None:
        try:
            os.getcwd()
        except OSError:  # The cell removed the folder that it was in.
            os.makedirs(self.folder, exist_ok=True)
            os.chdir(self.folder)

    def _system(self, command: str) -> None:
        """`!command`. IPython's own gives it a terminal, where it would wait for keys, and hides its status."""
        process = subprocess.Popen(
            self._shell.var_expand(command, depth=1),
            shell=True,
            executable=None if sys.platform == "win32" else shutil.which("bash"),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        with process:
            try:
                _copy_output(process)
            except BaseException:
                process.kill()
                raise
        self._shell.user_ns["_exit_code"] = process.returncode
        if process.returncode:
            print(f"[exit status {process.returncode}]", file=sys.stderr)


def _copy_output(process: subprocess.Popen[bytes]) -> None:
    """Copy output until the process ends. What it left in the background may keep the pipe open."""
    assert process.stdout is not None
    pipe, decoder = process.stdout.fileno(), pipes.PipeDecoder()
    running = True
    while running:
        running = process.poll() is None
        if pipes.readable([pipe], 0.05 if running else 0):
            data = os.read(pipe, 1 << 20)
            sys.stdout.write(decoder.decode(data, final=not data))
            running = running and bool(data)


def _refuse_breakpoint(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(_NO_KEYBOARD.format("breakpoint()", "Print the values instead."))
