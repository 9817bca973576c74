"""`%%ask` as a command of the langcode kernel. The agent runs in the front process, on the notebook's own session."""

import argparse
import asyncio
import contextlib
import functools
import textwrap
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import anyio

from langcode._support.loops import Job, call_user, core
from langcode._support.text import clip
from langcode.agent import ChatReply, History, Run
from langcode.errors import UsageError
from langcode.frontends._notebook.added_cells import AddedCells
from langcode.frontends._notebook.arguments import ASK, DEFAULT_TIMEOUT, cell_timeout, no_such_variable
from langcode.frontends._notebook.live_settings import LiveSettings, read_settings
from langcode.frontends._notebook.question import CANNOT_REVIEW, NotebookQuestion, code_of
from langcode.jupyter._served import NotebookRequest
from langcode.jupyter._served.undoable_value import UndoableValue
from langcode.jupyter.display import Outputs

_ALREADY_RUN = (
    "## %%ask has run this code already. It is commented out, so that it does not run twice.\n"
    "## To do without the model from now on, uncomment it and delete the question above.\n"
)


class LiveAsk:
    """The command. `is_confined` says whether the notebook's kernel is in a sandbox."""

    def __init__(self, added_cells: AddedCells, *, is_confined: bool) -> None:
        self._added_cells, self._is_confined = added_cells, is_confined
        self._history: UndoableValue[History] = UndoableValue()

    async def __call__(self, request: NotebookRequest, line: str, body: str) -> str | None:
        arguments, text = ASK.read(line), body.strip()
        if arguments.help:
            request.write(ASK.format_help())
            return None
        async with request.steps.step(f"[{request.count}] %%ask {clip(' '.join(text.split()), 50)}", ""):
            settings = await read_settings(request.jupyter, arguments.names, arguments.tests)
            if reason := self._why_not_live(settings):
                return _passed_to_extension(
                    line, body, f"This works on copies in a second kernel, since {reason}."
                )
            _check(settings, arguments, text)
            with settings.environment(is_confined=self._is_confined):
                await self._answer(request, arguments, settings, text)
        return None

    async def _answer(
        self, request: NotebookRequest, arguments: argparse.Namespace, settings: LiveSettings, text: str
    ) -> None:
        area, jupyter = RequestArea(request), request.jupyter
        options = settings.agent_options | {
            "timeout": cell_timeout(arguments, settings.timeout or DEFAULT_TIMEOUT),
            "history": None if arguments.fresh else await self._history.get(jupyter),
        }
        question = await call_user(  # This may import a provider's library.
            NotebookQuestion,
            area,
            arguments,
            settings.model(jupyter),
            jupyter,
            options,
            is_confined=self._is_confined,
        )

        def answer() -> None:
            about = f"\n\nWork on these variables: {', '.join(arguments.names)}." if arguments.names else ""
            outcome = question.ask(text + about, settings.tests)
            _show(outcome, area)
            if code := code_of(outcome):
                question.add_cell(self._added_cells, text, _commented_out(code))

        try:
            await _in_thread(answer, on_stop=[question.interrupt, area.stop_asking])
        finally:
            with anyio.CancelScope(shield=True):
                await self._history.set(jupyter, question.agent.history)

    def _why_not_live(self, settings: LiveSettings) -> str:
        """A setting that confines or checks the model's code must never be dropped."""
        if "url" in settings.kernel_options:
            return "Langcode.kernel_options names a server"
        if "sandbox" in settings.kernel_options and not self._is_confined:
            return "Langcode.kernel_options asks for a sandbox"
        if settings.object_options:
            return f"Langcode.agent_options has Python objects ({', '.join(settings.object_options)})"
        return ""


class RequestArea:
    """The `OutputArea` of a request. Use it from any thread but that of the core loop."""

    def __init__(self, request: NotebookRequest) -> None:
        self._request = request
        self._stopped: Future[None] = Future()

    def write(self, text: str, stream: str = "stdout") -> None:
        core.call_soon(self._request.write, text, stream)

    def display(
        self,
        data: dict[str, Any],
        metadata: dict[str, Any],
        display_id: str | None = None,
        *,
        update: bool = False,
    ) -> None:
        content = {
            "data": data,
            "metadata": metadata,
            "transient": {"display_id": display_id} if display_id else {},
        }
        core.call_soon(self._request.publish, "update_display_data" if update else "display_data", content)

    def clear(self, *, wait: bool) -> None:
        core.call_soon(self._request.publish, "clear_output", {"wait": wait})

    def ask(self, prompt: str) -> str:
        asking = Job(core, functools.partial(self._request.ask_input, prompt))
        self._stopped.add_done_callback(lambda _: asking.cancel())
        try:
            return asking.future.result()
        except UsageError:
            raise UsageError(CANNOT_REVIEW) from None

    def stop_asking(self) -> None:
        """Make `ask` raise `CancelledError`, now or whenever it is called."""
        self._stopped.set_result(None)

    def add_cell(self, source: str) -> None:
        self._request.payloads.append({"source": "set_next_input", "text": source, "replace": False})


def _check(settings: LiveSettings, arguments: argparse.Namespace, text: str) -> None:
    if settings.missing:
        raise no_such_variable(settings.missing[0])
    if arguments.tests and settings.tests is None:
        raise UsageError(f"--tests takes a variable that holds a string, and {arguments.tests!r} does not.")
    if not text:
        raise UsageError("The question is empty. Write it below the first line.")


def _passed_to_extension(line: str, body: str, remark: str) -> str:
    """The code of a cell that asks the question as in a stock kernel."""
    magics = "__import__('importlib').import_module('langcode.frontends._notebook.magics')"
    return f"{magics}.register(get_ipython()).ask({line!r}, {body!r}, {remark!r})"


def _commented_out(code: str) -> str:
    """The answer has changed the live variables, so the next Shift+Enter, or Run All, must not run its code again."""
    return _ALREADY_RUN + textwrap.indent(code, "# ")


def _show(outcome: Run | ChatReply, area: RequestArea) -> None:
    summary, events = outcome.to_display()
    area.display(summary, {})
    for output in Outputs().of_cell(events):
        if output["output_type"] == "stream":
            area.write(output["text"], output["name"])
        elif output["output_type"] == "error":
            area.write("\n".join([*output["traceback"], ""]), "stderr")
        else:
            area.display(output["data"], output["metadata"])


async def _in_thread(work: Callable[[], None], on_stop: list[Callable[[], None]]) -> None:
    """Run `work` in a thread. If the caller is cancelled, call each of `on_stop`, and still wait for its end."""
    task = core.spawn(call_user(work))
    try:
        await asyncio.shield(task)
    finally:
        if not task.done():
            for stop in on_stop:
                stop()
            with anyio.CancelScope(shield=True), contextlib.suppress(Exception, asyncio.CancelledError):
                await task
