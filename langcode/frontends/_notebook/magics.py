"""The two magics as an IPython extension, with their settings."""

# mypy: allow-untyped-calls, allow-untyped-decorators
from __future__ import annotations

import argparse
import contextlib
import re
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import traitlets
from IPython.core.error import StdinNotImplementedError
from IPython.core.error import UsageError as MagicError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from IPython.display import clear_output, publish_display_data

from langcode.agent import ChatReply, History, Run
from langcode.errors import CellTimeoutError, LangcodeError, UsageError
from langcode.frontends._notebook.added_cells import AddedCells
from langcode.frontends._notebook.arguments import (
    ASK,
    DEFAULT_TIMEOUT,
    ISOLATED,
    cell_timeout,
    no_such_variable,
)
from langcode.frontends._notebook.live_view import make_safe, relay
from langcode.frontends._notebook.question import CANNOT_REVIEW, NotebookQuestion, code_of
from langcode.frontends._notebook.second_kernel import SecondKernel
from langcode.jupyter import ExecutionEvent


def register(shell: InteractiveShell) -> Langcode:
    """Add the magics, unless they are there already. So `%reload_ext` keeps the second kernel and the settings."""
    for each in shell.configurables:
        if isinstance(each, Langcode):
            return each
    magics = Langcode(shell)
    shell.register_magics(magics)
    shell.events.register("pre_run_cell", magics.before_cell)
    shell.input_transformers_cleanup.append(_give_body)
    return magics


def _give_body(lines: list[str]) -> list[str]:
    """IPython refuses a cell magic with nothing below it, and so would refuse `%%ask --help`."""
    if len(lines) == 1 and re.match(r"%%(ask|isolated)\s", lines[0]):
        return [*lines, "\n"]
    return lines


# IPython then leaves it out when it asks whether a cell that is being typed is complete.
_give_body.has_side_effects = True  # type: ignore[attr-defined]


class CellFailedError(LangcodeError):
    """Fails the notebook's cell, so that Run All halts. IPython shows its message in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


class ShellArea:
    """The `OutputArea` of the cell that IPython is running."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    def write(self, text: str, stream: str = "stdout") -> None:
        (sys.stderr if stream == "stderr" else sys.stdout).write(text)

    def display(
        self,
        data: dict[str, Any],
        metadata: dict[str, Any],
        display_id: str | None = None,
        *,
        update: bool = False,
    ) -> None:
        transient = {"display_id": display_id} if display_id else None
        publish_display_data(data, metadata, transient=transient, update=update)

    def clear(self, *, wait: bool) -> None:
        clear_output(wait=wait)

    def ask(self, prompt: str) -> str:
        try:
            return input(prompt)
        except StdinNotImplementedError:
            raise UsageError(CANNOT_REVIEW) from None

    def add_cell(self, source: str) -> None:
        self._shell.set_next_input(source)


@magics_class
class Langcode(Magics):
    """The magics `%%ask` and `%%isolated`. Change a setting with, for example, `%config Langcode.timeout = "5m"`."""

    shell: InteractiveShell

    model = traitlets.Any(
        None, help="A model's name, a Model or a function. Default: the environment variable LANGCODE_MODEL."
    ).tag(config=True)
    timeout = traitlets.Unicode(
        DEFAULT_TIMEOUT, help="Stop a cell after this long, such as 30s or 500ms."
    ).tag(config=True)
    agent_options = traitlets.Dict(help="More keyword arguments for CodeAgent.").tag(config=True)
    kernel_options = traitlets.Dict(
        help="Keyword arguments for Jupyter.local. If they include url, they go to Jupyter.remote."
    ).tag(config=True)

    _kernel: SecondKernel | None = None
    _history: History | None = None
    _added_cells = traitlets.Instance(AddedCells, ())

    def before_cell(self, info: Any) -> None:
        kernel = getattr(self.shell, "kernel", None)  # IPython in a terminal has none.
        request = kernel.get_parent() if kernel else {}
        self._added_cells.on_cell(info.raw_cell, request.get("metadata") or {})

    @no_var_expand
    @cell_magic
    def ask(self, line: str, cell: str, remark: str = "") -> Run | ChatReply | None:
        # The langcode kernel gives a `remark` if it passes a question on.
        area, text = ShellArea(self.shell), cell.strip()
        with _brief_errors():
            arguments = ASK.read(line)
            if arguments.help:
                area.write(ASK.format_help())
                return None
            tests = self._value(arguments.tests) if arguments.tests else None
            timeout = cell_timeout(arguments, self.timeout)
            kernel, remarks = self._second_kernel(arguments)
            remarks = [remark, *remarks, *kernel.about_changed_copies()]
            _print(remarks)
            options = self.agent_options | {"timeout": timeout, "history": self._history}
            question = NotebookQuestion(
                area, arguments, self.model, kernel.jupyter, options, is_confined=kernel.is_confined
            )
            self._history = question.agent.history
            try:
                outcome = question.ask(text, tests)
            finally:
                kernel.note_changes(question.changed)
        _print(remarks)  # They have been cleared with the live view.
        if code := code_of(outcome):
            question.add_cell(self._added_cells, text, code)
        return outcome  # The notebook displays it, with failed attempts folded away.

    @no_var_expand
    @cell_magic
    def isolated(self, line: str, cell: str) -> None:
        area = ShellArea(self.shell)
        with _brief_errors():
            arguments = ISOLATED.read(line)
            if arguments.help:
                area.write(ISOLATED.format_help())
                return
            timeout = cell_timeout(arguments, self.timeout)
            kernel, remarks = self._second_kernel(arguments)
            _print(remarks)
            held_back = []  # Tracebacks, and langcode's own notes. If the cell fails, they become its error.
            stream = kernel.jupyter.stream_cell(cell, timeout)
            try:
                with stream, contextlib.suppress(CellTimeoutError):
                    for event in stream:
                        make_safe([event], is_confined=kernel.is_confined)
                        if event.msg_type == "error" or _is_note(event):
                            held_back.append(event)
                        else:
                            relay(event, area)
            except KeyboardInterrupt:
                # If the cell ignored the interrupt, its kernel was killed. The notes say what was lost.
                stream.close()
                for event in filter(_is_note, stream.result.events):
                    relay(event, area)
                raise
            if stream.result.error:
                raise CellFailedError("\n".join(event.content.rstrip() for event in held_back))
            for event in held_back:
                relay(event, area)
            self.shell.push(kernel.copy_out(arguments.out))

    ask.__doc__, isolated.__doc__ = ASK.format_help(), ISOLATED.format_help()

    @traitlets.observe("kernel_options")
    def _start_over(self, _: object = None) -> None:
        """Close the second kernel and drop the conversation. The next magic starts new ones."""
        if self._kernel is not None:
            self._kernel.jupyter.close()
        self._kernel = self._history = None

    def _second_kernel(self, arguments: argparse.Namespace) -> tuple[SecondKernel, list[str]]:
        """Start the second kernel if need be, and copy the named variables to it. Also return what to tell the user."""
        values = {name: self._value(name) for name in arguments.names}
        if arguments.fresh:
            self._start_over()
        if self._kernel is None:
            self._kernel = SecondKernel(self.kernel_options)
        return self._kernel, [*self._kernel.follow_folder(), *self._kernel.copy_in(values)]

    def _value(self, name: str) -> Any:
        if name not in self.shell.user_ns:
            raise no_such_variable(name)
        return self.shell.user_ns[name]


def _print(remarks: list[str]) -> None:
    for remark in filter(None, remarks):
        print(remark)


def _is_note(event: ExecutionEvent) -> bool:
    """Whether the event is a message from langcode, such as that the cell timed out, and not the cell's output."""
    return bool(event.stream and event.metadata.get("note"))


@contextlib.contextmanager
def _brief_errors() -> Iterator[None]:
    """Show langcode's errors, and an interrupt, as a short message without a traceback."""
    try:
        with _one_interrupt():
            yield
    except CellFailedError:
        raise
    except KeyboardInterrupt:
        raise CellFailedError("Stopped.") from None
    except LangcodeError as error:
        raise MagicError(str(error)) from None


@contextlib.contextmanager
def _one_interrupt() -> Iterator[None]:
    """Act on the first press of the stop button only. Another would cut short the stopping and the rollback."""
    if threading.current_thread() is not threading.main_thread():  # A subshell gets no interrupts.
        yield
        return

    def on_first_press(*_: object) -> NoReturn:
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGINT, on_first_press)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
