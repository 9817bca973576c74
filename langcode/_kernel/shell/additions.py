"""Changes an IPython shell so that cells behave like scripts that nobody is watching.

Nothing waits for a keyboard, `exit()` ends only the cell, tracebacks look like Python's own, and the history
does not grow without bound. A cell that replaces `sys.stdout`, or deletes its working folder, does not break
later cells. Both kinds of kernel use this module.
"""

from __future__ import annotations

import builtins
import contextlib
import getpass
import io
import linecache
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from IPython.core import interactiveshell
from IPython.core.autocall import ZMQExitAutocall
from IPython.core.error import UsageError

from ..drawing.displays import Displays
from . import interactive, stdio
from .import_hooks import when_imported

_NO_KEYBOARD = "{} has nothing to read: there is no keyboard here. {}"

_HIDDEN_FRAMES = (os.path.dirname(os.path.dirname(__file__)), "<langcode>", *sys.modules["IPython"].__path__)
"""Tracebacks leave out frames whose file name starts with one of these: langcode's own code, and IPython's."""
_ERROR_CHARS = 200_000

_KEPT_INPUTS = 100
_KEPT_RESULTS = 10
_KEPT_DEFINING_SOURCES = 1000
"""How many cells with a `def`, `class` or `lambda` keep their source. Tracebacks and `inspect` need it later."""

_DEFINITION = re.compile(r"\b(?:def|class|lambda)\b")


class _ExitFunction(ZMQExitAutocall):
    """`exit` and `quit`, which end only the cell. IPython's own would shut the kernel down."""

    def __call__(self, code: object = None) -> NoReturn:
        raise SystemExit(code)


class Additions:
    """Creating this object changes the shell. After that, every cell must run inside `around_cell`.

    Attributes:
        interactive: Set if a person is watching, in a notebook. The shell then stays as IPython made it, and only an
            agent's cells have no keyboard.
    """

    def __init__(self, shell: Any) -> None:
        self.folder = os.getcwd()
        self._shell = shell
        self._streams = sys.stdout, sys.stderr
        self._stdin_given = False
        when_imported("multiprocessing", _start_workers_by_fork)
        self.interactive = (
            interactive.InteractiveAdditions(shell) if os.getenv(interactive.VARIABLE) else None
        )
        self._tidying: list[Callable[[], None]] = []
        sys.argv[:] = [""]
        if self.interactive is None:
            self._tidying = [self._restore_streams, self._restore_folder, _HistoryLimit(shell).trim]
            self._behave_like_script(shell)

    def _behave_like_script(self, shell: Any) -> None:
        _use_plain_tracebacks(shell)
        Displays(shell)
        shell.exiter = _ExitFunction(shell)  # type: ignore[no-untyped-call]
        # IPython's own `open` refuses `open(0)`, which scripts use to read their input.
        shell.push({"exit": shell.exiter, "quit": shell.exiter, "open": builtins.open}, interactive=False)
        shell.system = self._system
        warnings.filterwarnings("ignore", "IProgress not found")  # tqdm falls back to text, as we want.
        sys.breakpointhook = _refuse_breakpoint

    @contextlib.contextmanager
    def around_cell(self, request: dict[str, Any]) -> Iterator[None]:
        """Give a cell its standard input, and afterwards repair what the cell may have broken.

        A cell from another Jupyter client has no "langcode" metadata, and keeps ipykernel's way of asking for
        input.
        """
        options = request.get("metadata", {}).get("langcode")
        if self.interactive is not None:
            self.interactive.before_request(request)
            if options:  # IPython's `exit()` would let an agent's cell run on, and then end the kernel.
                self._shell.ask_exit = self._end_cell
        try:
            with self._providing_stdin(options["stdin"]) if options else contextlib.nullcontext():
                yield
        finally:
            if vars(self._shell).get("ask_exit") == self._end_cell:
                del self._shell.ask_exit
            for tidy in self._tidying:
                # The cell may have patched a function that this step uses.
                with contextlib.suppress(Exception):
                    tidy()

    def _end_cell(self) -> NoReturn:
        raise SystemExit(self._shell.keepkernel_on_exit or 0)  # That is where `exit` has put its argument.

    @contextlib.contextmanager
    def _providing_stdin(self, text: str | None) -> Iterator[None]:
        """Make `text` the cell's standard input. With None, `input()` fails at once instead of waiting."""
        self._stdin_given = text is not None
        builtins.input, getpass.getpass = self._input, self._getpass
        if text is None:
            sys.stdin = io.TextIOWrapper(io.BytesIO(), "utf-8")
            yield
            return
        with tempfile.TemporaryFile() as file:  # A real file, so that subprocesses and `open(0)` can read it.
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
            # Standard input is closed, so this gets descriptor 0, the lowest that is free.
            os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)

    def _restore_folder(self) -> None:
        try:
            os.getcwd()
        except OSError:  # The cell removed the folder that it was in.
            os.makedirs(self.folder, exist_ok=True)
            os.chdir(self.folder)

    def _system(self, command: str) -> None:
        """Run `!command`. IPython would run it in a terminal, where it could wait for keys, and hide its status."""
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
    """Print a process's output until the process ends.

    We cannot wait for the pipe to close, because a background child of the process may keep it open.
    """
    assert process.stdout is not None
    pipe, decoder = process.stdout.fileno(), stdio.PipeDecoder()
    running = True
    while running:
        running = process.poll() is None
        if stdio.readable([pipe], 0.05 if running else 0):
            data = os.read(pipe, 1 << 20)
            sys.stdout.write(decoder.decode(data, final=not data))
            running = running and bool(data)


def _refuse_breakpoint(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(_NO_KEYBOARD.format("breakpoint()", "Print the values instead."))


def _start_workers_by_fork(multiprocessing: Any) -> None:
    """Keep the default that Linux had before Python 3.14, whose fork server cannot see the cells' functions.

    A `Pool` would wait for ever there. Unlike `set_start_method`, this leaves a cell free to choose another method.
    """
    default = multiprocessing.context._default_context
    if default._default_context.get_start_method() == "forkserver":
        default._default_context = multiprocessing.get_context("fork")


def _use_plain_tracebacks(shell: Any) -> None:
    """Show errors as plain Python does. IPython's tracebacks are long, coloured and slow to make."""

    def show(exc_tuple: Any = None, *_: object, **__: object) -> None:
        error = (exc_tuple or sys.exc_info())[1] or getattr(sys, "last_value", None)
        if error is None:
            return
        if isinstance(error, UsageError):
            shell.show_usage_error(error)
            return
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        shell._showtraceback(type(error), error_message(error), _traceback_lines(error))

    shell.showtraceback = show
    shell.showsyntaxerror = shell.showindentationerror = lambda *_, **__: show()
    # IPython would format each error a second time for its history, which is slow.
    shell._format_exception_for_storage = lambda error: {}

    def warn_unless_about_exit(message: Any, *args: Any, **kwargs: Any) -> None:
        if not str(message).startswith("To exit:"):
            warnings.warn(message, *args, **kwargs)

    vars(interactiveshell)["warn"] = warn_unless_about_exit


def error_message(error: BaseException) -> str:
    """Return an error's message. For `SystemExit` it is the exit code, which the host parses."""
    if isinstance(error, SystemExit):
        code = error.code
        return str(int(code or 0)) if isinstance(code, (int, type(None))) else repr(code)
    try:
        return _shorten(str(error))
    except Exception:
        return "<exception str() failed>"


def _traceback_lines(error: BaseException) -> list[str]:
    report = traceback.TracebackException.from_exception(error)
    if isinstance(error, SystemExit):  # Show only the lines of cells that led to the exit.
        report.stack[:] = [frame for frame in report.stack if frame.filename.startswith("<cell")]
    pending: list[Any] = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_HIDDEN_FRAMES)]
        pending += filter(
            None, [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ())]
        )
    return _shorten("".join(report.format())).splitlines()


def _shorten(text: str) -> str:
    half = _ERROR_CHARS // 2
    if len(text) > _ERROR_CHARS:
        text = f"{text[:half]}\n[{len(text) - _ERROR_CHARS:,} characters left out]\n{text[-half:]}"
    return text.encode("utf-8", "backslashreplace").decode()


class _HistoryLimit:
    """Limits what IPython remembers of earlier cells. By default it keeps every input and result for ever."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._trimmed_up_to = 0
        self._sources: dict[bool, deque[str]] = {True: deque(), False: deque()}
        self._names_given: dict[int, int] = {}
        # IPython's `_tee` would keep a copy of all printed text.
        shell._tee = lambda channel: contextlib.nullcontext()
        shell.compile.get_code_name = self._name_source

    def _name_source(self, raw_code: str, transformed_code: str, number: int) -> str:
        """Return the file name that tracebacks show for a cell, such as "<cell 3>", and forget old cells' sources."""
        repeat = self._names_given.get(number, 0)  # Magics and silent requests reuse the cell's number.
        self._names_given = {number: repeat + 1}
        name = f"<cell {number}.{repeat}>" if repeat else f"<cell {number}>"
        defines = _DEFINITION.search(raw_code) is not None
        names = self._sources[defines]
        names.append(name)
        if len(names) > (_KEPT_DEFINING_SOURCES if defines else _KEPT_INPUTS):
            oldest = names.popleft()
            linecache.cache.pop(oldest, None)
            self._shell.compile._filename_map.pop(oldest, None)
        return name

    def trim(self) -> None:
        """Forget old inputs and results, in `In`, `Out` and variables such as `_7`. Call this after each cell."""
        shell, history = self._shell, self._shell.history_manager
        for name in ("outputs", "exceptions", "output_hist_reprs", "db_input_cache", "db_output_cache"):
            getattr(history, name, []).clear()
        for count in range(self._trimmed_up_to + 1, shell.execution_count):
            history.output_hist.pop(count - _KEPT_RESULTS, None)
            for name in (f"_{count - _KEPT_RESULTS}", f"_i{count - _KEPT_INPUTS}"):
                if name in shell.user_ns_hidden and shell.user_ns_hidden.pop(name) is shell.user_ns.get(name):
                    shell.user_ns.pop(name, None)
            for inputs in (history.input_hist_parsed, history.input_hist_raw):
                if 0 < count - _KEPT_INPUTS < len(inputs):
                    inputs[count - _KEPT_INPUTS] = ""  # Not removed, as `In[n]` must stay cell n.
        self._trimmed_up_to = shell.execution_count - 1
