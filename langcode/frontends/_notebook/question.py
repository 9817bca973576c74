"""One `%%ask`, in either kind of kernel: from making the agent to adding the cell with its code."""

import argparse
import difflib
import inspect
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from typing import Any

from langcode._support.streams import Stream
from langcode.agent import AgentEvent, Attempt, AttemptFinished, ChatReply, CodeAgent, Run
from langcode.errors import UsageError
from langcode.frontends._notebook.added_cells import AddedCells
from langcode.frontends._notebook.live_view import AttemptsView, OutputArea, make_safe
from langcode.jupyter import Executor
from langcode.models import ModelLike

CANNOT_REVIEW = (
    "--review needs to ask you a question, but this notebook cannot take input. "
    "Run it interactively, or remove --review."
)


class NotebookQuestion:
    """Shows the agent's work on one question, and asks the user to review it if `--review` was given.

    A background thread reads the agent's events and queues them. The thread that calls `ask` shows them and asks for
    the review, since in a stock kernel only that thread can be interrupted by the stop button.

    Args:
        area: Where to show the work.
        arguments: From the magic's first line.
        model: As for `CodeAgent`.
        jupyter: Where the model's code runs.
        options: More keyword arguments for `CodeAgent`.
        is_confined: Whether that kernel's output is not to be trusted.

    Attributes:
        agent: Has the conversation, however `ask` ended.
        changed: The names of the variables that attempts have left changed.
    """

    def __init__(
        self,
        area: OutputArea,
        arguments: argparse.Namespace,
        model: ModelLike | None,
        jupyter: Executor,
        options: Mapping[str, Any],
        *,
        is_confined: bool,
    ) -> None:
        check_keys("agent_options", options, CodeAgent)
        self._area, self._arguments, self._is_confined = area, arguments, is_confined
        self._view = AttemptsView(area, "Step" if arguments.chat else "Attempt")
        self._inbox: queue.SimpleQueue[AgentEvent | tuple[Attempt, Future[bool]] | CancelledError | None]
        self._inbox = queue.SimpleQueue()
        self._error: BaseException | None = None
        self.changed: set[str] = set()
        if arguments.review:
            options = {**options, "review": self._review}
        self.agent = CodeAgent(model, jupyter, **options)

    def ask(self, text: str, tests: str | None) -> Run | ChatReply:
        """Show the agent's work until it ends. An interrupt stops the agent, and is then raised.

        Whatever is shown after this takes the place of that live view.
        """
        stream = self.agent.stream_chat(text) if self._arguments.chat else self.agent.stream(text, tests)
        threading.Thread(target=self._read, args=(stream,), daemon=True).start()
        try:
            self._show_all(is_stopped=False)
        except BaseException:
            self.agent.stop()
            self._view.end("stopped")
            self._show_all(is_stopped=True)
            raise
        if self._error is not None:
            self._view.end("ended by an error")
            raise self._error
        outcome: Run | ChatReply = stream.result
        results = [each.result for each in outcome.attempts if each.result]
        make_safe((event for each in results for event in each.events), is_confined=self._is_confined)
        self._area.clear(wait=True)
        return outcome

    def interrupt(self) -> None:
        """From another thread, make `ask` stop the agent and raise `CancelledError`."""
        self._inbox.put(CancelledError())
        self.agent.stop()

    def add_cell(self, cells: AddedCells, text: str, source: str) -> None:
        """Add the answer's code to the notebook, or say why not."""
        if cells.add(text, source, again=self._arguments.insert):
            self._area.add_cell(source)
        elif reason := cells.why_not(text, source):
            self._area.write(f"{reason}\n")

    def _review(self, attempt: Attempt) -> bool:
        """The agent's `review` function. It has the thread of `ask` ask the user, and waits for the answer."""
        answer: Future[bool] = Future()
        self._inbox.put((attempt, answer))
        return answer.result()

    def _read(self, stream: Stream[AgentEvent, Any]) -> None:
        try:
            with stream:
                for event in stream:
                    self._inbox.put(event)
        except BaseException as error:
            self._error = error
        self._inbox.put(None)

    def _show_all(self, *, is_stopped: bool) -> None:
        """Show queued events until the stream ends. Once stopped, reviews are declined without asking."""
        while (item := self._inbox.get()) is not None:
            if isinstance(item, CancelledError):
                if not is_stopped:
                    raise item
            elif isinstance(item, tuple):
                is_kept = False
                try:
                    is_kept = not is_stopped and self._is_accepted(item[0])
                finally:
                    item[1].set_result(is_kept)
            else:
                make_safe([item], is_confined=self._is_confined)
                self._view(item)
                if isinstance(item, AttemptFinished) and item.changes and not item.rolled_back:
                    self.changed.update(each.name for each in item.changes.variables)

    def _is_accepted(self, attempt: Attempt) -> bool:
        self._view.await_review()
        if attempt.changes is not None:
            self._area.display(attempt.changes._repr_mimebundle_(), {})
        return self._area.ask("Keep these changes? [y/N] ").strip().lower() in ("y", "yes")


def code_of(outcome: Run | ChatReply) -> str | None:
    """The code to offer as a cell. None for a chat, and if no code passed."""
    if isinstance(outcome, Run) and outcome.success and outcome.solution is not None:
        return outcome.solution.source
    return None


def check_keys(setting: str, options: Mapping[str, Any], function: Callable[..., Any]) -> None:
    """Raise `UsageError` if a setting's dict has a key that is not a parameter of `function`."""
    known = [name for name in inspect.signature(function).parameters if name not in ("model", "jupyter")]
    for key in options:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(known)}."
            raise UsageError(f"Langcode.{setting} has the unknown key {key!r}. {hint}")
