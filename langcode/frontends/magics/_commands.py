"""The two magics, and the second kernel that they share."""

# mypy: allow-untyped-calls, allow-untyped-decorators
from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterable, Iterator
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
from langcode.frontends.cli._options import parse_duration
from langcode.frontends.magics._live import AttemptsView, make_inert, relay
from langcode.jupyter import Jupyter


class Ended(LangcodeError):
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

    @magic_arguments()
    @_NAMES
    @_TIMEOUT
    @_FRESH
    @argument("--chat", action="store_true", help="Answer in words, instead of with code.")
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
            jupyter = self._prepare(arguments)
            options: dict[str, Any] = {"timeout": self._timeout(arguments), "history": self._history}
            agent = CodeAgent(self.model, jupyter, **(self.agent_options | options))
            self._history = agent.history
            show = AttemptsView("Step" if arguments.chat else "Attempt")
            question = cell.strip()
            with agent.stream_chat(question) if arguments.chat else agent.stream(question, tests) as stream:
                for event in stream:
                    self._screen([event])
                    show(event)
        outcome = stream.result
        self._screen(event for each in outcome.attempts if each.result for event in each.result.events)
        if isinstance(outcome, Run) and outcome.success and outcome.solution is not None:
            self.shell.set_next_input(outcome.solution.source)
        clear_output(wait=True)  # The outcome shows itself, with the failed attempts folded away.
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
            with (
                jupyter.stream_cell(cell, self._timeout(arguments)) as stream,
                contextlib.suppress(CellTimeoutError),
            ):
                for event in stream:
                    self._screen([event])
                    if event.msg_type == "error" or (event.stream and event.metadata.get("note")):
                        remarks.append(event)
                    else:
                        relay(event)
            if stream.result.error:
                raise Ended("\n".join(event.content.rstrip() for event in remarks))
            for event in remarks:
                relay(event)
            self.shell.push({name: jupyter.get(name) for name in _split(arguments.out)})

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
            self._jupyter = (Jupyter.remote if "url" in self.kernel_options else Jupyter.local)(
                **self.kernel_options
            )
        for name, value in values.items():
            self._jupyter.set(name, value)
        return self._jupyter

    def _screen(self, events: Iterable[AgentEvent]) -> None:
        """What runs in a sandbox or on a server must not reach this machine through the page."""
        if self.kernel_options.get("sandbox") or "url" in self.kernel_options:
            for event in events:
                make_inert(event)

    def _value(self, name: str) -> Any:
        if name not in self.shell.user_ns:
            raise UsageError(
                f"This notebook has no variable {name!r}. The first line takes the names of variables, "
                "and the question or the code goes below it."
            )
        return self.shell.user_ns[name]

    def _timeout(self, arguments: argparse.Namespace) -> timedelta:
        return parse_duration(arguments.timeout or self.timeout)


def _split(names: list[str]) -> list[str]:
    return " ".join(names).replace(",", " ").split()


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except Ended:
        raise
    except KeyboardInterrupt:
        raise Ended("Stopped.") from None
    except (LangcodeError, typer.BadParameter) as error:
        raise MagicError(str(error)) from None
