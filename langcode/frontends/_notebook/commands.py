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
from langcode.frontends._notebook.live import relay
from langcode.frontends._notebook.question import NotebookQuestion
from langcode.jupyter import ExecutionEvent, Jupyter
from langcode.jupyter.display import TrustedBundle, inert


class CellFailedError(LangcodeError):
    """Fails the notebook's cell, so that Run All halts, with these lines in place of a traceback of ours."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


def _duration(text: str) -> timedelta:
    try:
        return parse_duration(text)
    except typer.BadParameter as error:
        raise argparse.ArgumentTypeError(error.message) from None


_NAMES = argument("names", nargs="*", metavar="VARIABLE", help="Copy these to the second kernel first.")
_TIMEOUT = argument("-t", "--timeout", type=_duration, help="Limit for each cell, as 30s or 500ms.")
_FRESH = argument("--fresh", action="store_true", help="Begin with a new kernel and a new conversation.")


@magics_class
class Langcode(Magics):
    """Its settings are changed with `%config Langcode.model = ...`."""

    shell: InteractiveShell

    model = traitlets.Any(None, help="A name, a Model or a function. Default: LANGCODE_MODEL.").tag(
        config=True
    )
    timeout = traitlets.Unicode("60s", help="The limit for each cell.").tag(config=True)
    agent_options = traitlets.Dict(help="Further keywords for CodeAgent.").tag(config=True)
    kernel_options = traitlets.Dict(help="Keywords for Jupyter.local, or with a url for Jupyter.remote.").tag(
        config=True
    )

    _jupyter: Jupyter | None = None
    _history: History | None = None
    _offered = traitlets.Dict(help="For each question, the code that was put into a cell.")

    @magic_arguments()
    @_NAMES
    @_TIMEOUT
    @_FRESH
    @argument("--chat", action="store_true", help="Answer in words, instead of with code.")
    @argument(
        "--review", action="store_true", help="Show what passing code changed, and ask before keeping it."
    )
    @argument(
        "--insert", action="store_true", help="Add a cell with the code, even if this question has had one."
    )
    @argument("--tests", metavar="VARIABLE", help="A string of Python tests that the code must pass.")
    @no_var_expand
    @cell_magic
    def ask(self, line: str, cell: str) -> Run | ChatReply:
        """Have the agent answer the cell's question in a second kernel.

        Code that works is put into the next cell, and is not run there.
        """
        arguments = parse_argstring(self.ask, line)
        with _reporting():
            if arguments.chat and arguments.tests:
                raise UsageError("--tests cannot go with --chat, which has no solution to test.")
            tests = self._value(arguments.tests) if arguments.tests else None
            _check_keys("agent_options", self.agent_options, CodeAgent)
            jupyter = self._prepare(arguments)
            question = NotebookQuestion(self._screen, "Step" if arguments.chat else "Attempt")
            options: dict[str, Any] = {"timeout": self._timeout(arguments), "history": self._history}
            if arguments.review:
                options["review"] = question.review
            agent = CodeAgent(self.model, jupyter, **(self.agent_options | options))
            self._history, text = agent.history, cell.strip()
            outcome = question.follow(
                agent, agent.stream_chat(text) if arguments.chat else agent.stream(text, tests)
            )
        self._screen(event for each in outcome.attempts if each.result for event in each.result.events)
        clear_output(wait=True)  # The outcome shows itself, with the failed attempts folded away.
        if isinstance(outcome, Run) and outcome.success and outcome.solution is not None:
            self._offer(text, outcome.solution.source, again=arguments.insert)
        return outcome

    @magic_arguments()
    @_NAMES
    @_TIMEOUT
    @_FRESH
    @argument("-o", "--out", nargs="+", default=[], metavar="VARIABLE", help="Copy these back afterwards.")
    @no_var_expand
    @cell_magic
    def isolated(self, line: str, cell: str) -> None:
        """Run the cell in a second kernel, where a hang or a crash cannot take this one's variables."""
        arguments = parse_argstring(self.isolated, line)
        with _reporting():
            jupyter = self._prepare(arguments)
            remarks = []
            stream = jupyter.stream_cell(cell, self._timeout(arguments))
            try:
                with stream, contextlib.suppress(CellTimeoutError):
                    for event in stream:
                        self._screen([event])
                        if event.msg_type == "error" or _is_note(event):
                            remarks.append(event)
                        else:
                            relay(event)
            except KeyboardInterrupt:
                # A cell that ignores the stop has its kernel killed, and the notes say what that cost.
                for event in filter(_is_note, stream.result.events):
                    relay(event)
                raise
            if stream.result.error:
                raise CellFailedError("\n".join(event.content.rstrip() for event in remarks))
            for event in remarks:
                relay(event)
            self.shell.push({name: jupyter.get(name) for name in _split(arguments.out)})

    def _offer(self, question: str, source: str, *, again: bool) -> None:
        """A kernel can add a cell but cannot replace one, so a question that is run again adds none."""
        if again or question not in self._offered:
            self._offered[question] = source
            self.shell.set_next_input(source)
        elif self._offered[question] != source:
            print("This code differs from that in the cell added earlier. To add it too, use --insert.")

    @traitlets.observe("kernel_options")
    def _forget(self, _: object = None) -> None:
        if self._jupyter is not None:
            self._jupyter.close()
        self._jupyter = self._history = None

    def _prepare(self, arguments: argparse.Namespace) -> Jupyter:
        values = {name: self._value(name) for name in _split(arguments.names)}
        if arguments.fresh:
            self._forget()
        if self._jupyter is None:
            start: Callable[..., Jupyter] = Jupyter.remote if "url" in self.kernel_options else Jupyter.local
            _check_keys("kernel_options", self.kernel_options, start)
            recover = (
                self.kernel_options.get("kernel_name") is None and "kernel_id" not in self.kernel_options
            )
            self._jupyter = start(**{"recover": recover, **self.kernel_options})
        for name, value in values.items():
            self._jupyter.set(name, value)
        return self._jupyter

    def _screen(self, events: Iterable[AgentEvent]) -> None:
        """What runs in a sandbox or on a server must not reach this machine through the page."""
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
    return bool(event.stream and event.metadata.get("note"))


def _check_keys(setting: str, options: dict[str, Any], function: Callable[..., Any]) -> None:
    known = list(inspect.signature(function).parameters)
    for key in options:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(known)}."
            raise UsageError(f"Langcode.{setting} has the unknown key {key!r}. {hint}")


def _split(names: list[str]) -> list[str]:
    return " ".join(names).replace(",", " ").split()


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except CellFailedError:
        raise
    except KeyboardInterrupt:
        raise CellFailedError("Stopped.") from None
    except (LangcodeError, typer.BadParameter) as error:
        raise MagicError(str(error)) from None
