"""The two magics, and the second kernel that they share."""

# mypy: allow-untyped-calls, allow-untyped-decorators
from __future__ import annotations

import argparse
import contextlib
import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import traitlets
import typer
from IPython.core.error import UsageError as MagicError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import clear_output

from langcode.agent import AgentEvent, ChatReply, CodeAgent, History, Run
from langcode.errors import CellTimeoutError, LangcodeError, UsageError
from langcode.frontends._cli.flags import parse_duration
from langcode.frontends._notebook.live_view import NotebookQuestion, relay
from langcode.jupyter import ExecutionEvent, Jupyter
from langcode.jupyter.display import TrustedBundle, inert


class CellFailedError(LangcodeError):
    """Fails the notebook's cell, so that Run All halts. IPython shows its message in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


def _duration(text: str) -> timedelta:
    try:
        return parse_duration(text)
    except typer.BadParameter as error:
        raise argparse.ArgumentTypeError(error.message) from None


_NAMES = argument(
    "names", nargs="*", metavar="VARIABLE", help="Copy these variables to the second kernel first."
)
_TIMEOUT = argument(
    "-t", "--timeout", type=_duration, help="Stop a cell after this long, such as 30s or 500ms."
)
_FRESH = argument(
    "--fresh", action="store_true", help="Start over with a new second kernel and a new conversation."
)


@magics_class
class Langcode(Magics):
    """The magics `%%ask` and `%%isolated`. Change a setting with, for example, `%config Langcode.timeout = "5m"`."""

    shell: InteractiveShell

    model = traitlets.Any(
        None, help="A model's name, a Model or a function. Default: the environment variable LANGCODE_MODEL."
    ).tag(config=True)
    timeout = traitlets.Unicode("60s", help="Stop a cell after this long, such as 30s or 500ms.").tag(
        config=True
    )
    agent_options = traitlets.Dict(help="More keyword arguments for CodeAgent.").tag(config=True)
    kernel_options = traitlets.Dict(
        help="Keyword arguments for Jupyter.local. If they include url, they go to Jupyter.remote."
    ).tag(config=True)

    _jupyter: Jupyter | None = None
    _history: History | None = None
    _added_cells = traitlets.Dict(
        help="For each question, the code that has been added to the notebook as a cell."
    )

    @magic_arguments()
    @_NAMES
    @_TIMEOUT
    @_FRESH
    @argument("--chat", action="store_true", help="Answer in words, instead of with code.")
    @argument(
        "--review",
        action="store_true",
        help="Show what the code changed, and ask whether to keep the changes.",
    )
    @argument(
        "--insert",
        action="store_true",
        help="Add the code as a cell, even if this question has added one before.",
    )
    @argument(
        "--tests",
        metavar="VARIABLE",
        help="A variable that holds Python tests, as a string, which the code must pass.",
    )
    @no_var_expand
    @cell_magic
    def ask(self, line: str, cell: str) -> Run | ChatReply:
        """Have a model answer the question in this cell, by writing code and running it in a second kernel.

        If the code works, it is added to the notebook as the next cell, and is left for you to run.
        """
        arguments = parse_argstring(self.ask, line)
        with _brief_errors():
            if arguments.chat and arguments.tests:
                raise UsageError(
                    "--tests cannot go with --chat, which answers in words and has no code to test."
                )
            tests = self._value(arguments.tests) if arguments.tests else None
            _check_keys("agent_options", self.agent_options, CodeAgent)
            jupyter = self._second_kernel(arguments)
            question = NotebookQuestion(self._make_safe, "Step" if arguments.chat else "Attempt")
            options: dict[str, Any] = {"timeout": self._timeout(arguments), "history": self._history}
            if arguments.review:
                options["review"] = question.review
            agent = CodeAgent(self.model, jupyter, **(self.agent_options | options))
            self._history, text = agent.history, cell.strip()
            stream = agent.stream_chat(text) if arguments.chat else agent.stream(text, tests)
            outcome = question.follow(agent, stream)
        self._make_safe(event for each in outcome.attempts if each.result for event in each.result.events)
        # The notebook displays the returned outcome, with failed attempts folded away, in place of the live view.
        clear_output(wait=True)
        if isinstance(outcome, Run) and outcome.success and outcome.solution is not None:
            self._add_cell(text, outcome.solution.source, again=arguments.insert)
        return outcome

    @magic_arguments()
    @_NAMES
    @_TIMEOUT
    @_FRESH
    @argument(
        "-o",
        "--out",
        nargs="+",
        default=[],
        metavar="VARIABLE",
        help="Copy these variables back to the notebook afterwards.",
    )
    @no_var_expand
    @cell_magic
    def isolated(self, line: str, cell: str) -> None:
        """Run this cell in a second kernel, so that a hang or a crash cannot cost the notebook its variables."""
        arguments = parse_argstring(self.isolated, line)
        with _brief_errors():
            jupyter = self._second_kernel(arguments)
            remarks = []  # Tracebacks, and langcode's own notes. If the cell fails, they become its error.
            stream = jupyter.stream_cell(cell, self._timeout(arguments))
            try:
                with stream, contextlib.suppress(CellTimeoutError):
                    for event in stream:
                        self._make_safe([event])
                        if event.msg_type == "error" or _is_note(event):
                            remarks.append(event)
                        else:
                            relay(event)
            except KeyboardInterrupt:
                # If the cell ignored the interrupt, its kernel was killed. The notes say what was lost.
                for event in filter(_is_note, stream.result.events):
                    relay(event)
                raise
            if stream.result.error:
                raise CellFailedError("\n".join(event.content.rstrip() for event in remarks))
            for event in remarks:
                relay(event)
            self.shell.push({name: jupyter.get(name) for name in _split(arguments.out)})

    def _add_cell(self, question: str, source: str, *, again: bool) -> None:
        """Add the code to the notebook as the next cell, unless this question has added one before.

        A kernel cannot replace a cell, so each rerun of the question would otherwise add another.
        """
        if again or question not in self._added_cells:
            self._added_cells[question] = source
            self.shell.set_next_input(source)
        elif self._added_cells[question] != source:
            print("This code differs from that in the cell added earlier. To add it too, use --insert.")

    @traitlets.observe("kernel_options")
    def _start_over(self, _: object = None) -> None:
        """Close the second kernel and drop the conversation. The next magic starts new ones."""
        if self._jupyter is not None:
            self._jupyter.close()
        self._jupyter = self._history = None

    def _second_kernel(self, arguments: argparse.Namespace) -> Jupyter:
        """Start the second kernel if need be, and copy the named variables to it."""
        values = {name: self._value(name) for name in _split(arguments.names)}
        if arguments.fresh:
            self._start_over()
        if self._jupyter is None:
            start: Callable[..., Jupyter] = Jupyter.remote if "url" in self.kernel_options else Jupyter.local
            _check_keys("kernel_options", self.kernel_options, start)
            # Recovery is on by default, unless the kernel may not be Python or belongs to someone else.
            recover = (
                self.kernel_options.get("kernel_name") is None and "kernel_id" not in self.kernel_options
            )
            self._jupyter = start(**{"recover": recover, **self.kernel_options})
        for name, value in values.items():
            self._jupyter.set(name, value)
        return self._jupyter

    def _make_safe(self, events: Iterable[AgentEvent]) -> None:
        """Remove scripts from the output of a sandboxed or remote kernel, and mark any other output as trusted.

        A notebook runs the scripts in its output, and those could run code on this machine, outside the sandbox.
        """
        is_confined = self.kernel_options.get("sandbox") or "url" in self.kernel_options
        for event in events:
            if isinstance(event, ExecutionEvent) and event.data:
                event.data = inert(event.data) if is_confined else TrustedBundle(event.data)

    def _value(self, name: str) -> Any:
        if name not in self.shell.user_ns:
            raise UsageError(
                f"This notebook has no variable {name!r}. The first line takes the names of variables, "
                "and the question or the code goes below it."
            )
        return self.shell.user_ns[name]

    def _timeout(self, arguments: argparse.Namespace) -> timedelta:
        return parse_duration(arguments.timeout or self.timeout)


def _is_note(event: ExecutionEvent) -> bool:
    """Whether the event is a message from langcode, such as that the cell timed out, and not the cell's output."""
    return bool(event.stream and event.metadata.get("note"))


def _check_keys(setting: str, options: dict[str, Any], function: Callable[..., Any]) -> None:
    """Raise `UsageError` if a setting's dict has a key that is not a parameter of `function`."""
    known = list(inspect.signature(function).parameters)
    for key in options:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(known)}."
            raise UsageError(f"Langcode.{setting} has the unknown key {key!r}. {hint}")


def _split(names: list[str]) -> list[str]:
    """Variables' names may be separated by commas as well as by spaces."""
    return " ".join(names).replace(",", " ").split()


@contextlib.contextmanager
def _brief_errors() -> Iterator[None]:
    """Show langcode's errors, and an interrupt, as a short message without a traceback."""
    try:
        yield
    except CellFailedError:
        raise
    except KeyboardInterrupt:
        raise CellFailedError("Stopped.") from None
    except (LangcodeError, typer.BadParameter) as error:
        raise MagicError(str(error)) from None
