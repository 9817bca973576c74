"""Shows the second kernel's output, and the agent's attempts, in the notebook as they happen."""

import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from html import escape
from typing import Any

from IPython.core.error import StdinNotImplementedError
from IPython.display import clear_output, display, publish_display_data

from langcode._support.streams import Stream
from langcode.agent import (
    AgentEvent,
    Attempt,
    AttemptFinished,
    AttemptStarted,
    ChatReply,
    CheckFinished,
    CodeAgent,
    ModelText,
    Run,
    SolutionWritten,
    rollback_label,
)
from langcode.errors import UsageError
from langcode.jupyter import ExecutionEvent
from langcode.jupyter.display import markdown_html

_REDRAW_SECONDS = 0.2


def relay(event: ExecutionEvent) -> None:
    """Show an event of the second kernel as if the notebook's own cell had produced it."""
    if event.msg_type == "clear_output":
        clear_output(wait=bool(event.metadata.get("wait")))
    elif event.msg_type == "error":
        print(event.content, file=sys.stderr)
    elif event.msg_type == "stream":
        (sys.stderr if event.stream == "stderr" else sys.stdout).write(event.content)
    else:
        publish_display_data(
            event.data,
            event.metadata,
            transient={"display_id": event.display_id} if event.display_id else None,
            update=event.msg_type == "update_display_data",
        )


class AttemptsView:
    """Call it with each event of an agent to show that event.

    Each attempt gets a block with a heading and the model's text, which is redrawn as the attempt goes on. The
    code's output follows the block. `noun` is what the headings call an attempt: "Attempt" or "Step".
    """

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._title = self._text = self._failure = self._display_id = ""
        self._drawn_at = 0.0
        self._is_open = False

    def __call__(self, event: AgentEvent) -> None:
        match event:
            case ExecutionEvent():
                relay(event)
            case AttemptStarted():
                self._title, self._text, self._failure = f"{self._noun} {event.attempt}", "", ""
                self._display_id, self._is_open = uuid.uuid4().hex, True
                self._draw("writing…", update=False)
            case ModelText():
                self._text += event.text
                if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
                    self._draw("writing…")
            case SolutionWritten():
                self._text = f"{event.solution.prefix}\n\n~~~~~~~~\n{event.solution.source}\n~~~~~~~~"
                self._draw("running…")
            case CheckFinished(verdict=verdict) if not verdict.passed:
                # A failed cell's traceback has been shown already, as part of its output.
                self._failure = "" if verdict.check == "execution" else verdict.feedback
            case AttemptFinished():
                self.end(("passed" if event.passed else "failed") + rollback_label(event))

    def end(self, state: str) -> None:
        """Put how the current attempt ended in its heading, unless the attempt has ended already."""
        if self._is_open:
            self._draw(state)
        self._is_open = False

    def _draw(self, state: str, *, update: bool = True) -> None:
        body = markdown_html(self._text)
        if self._failure.strip():
            body += f"<pre style='white-space:pre-wrap'>{escape(self._failure.strip())}</pre>"
        publish_display_data(
            {"text/html": f"<p><b>{self._title}</b>: {state}</p>{body}"},
            transient={"display_id": self._display_id},
            update=update,
        )
        self._drawn_at = time.monotonic()


class NotebookQuestion:
    """Shows the agent's work on one `%%ask`, and asks the user to review it if `--review` was given.

    A background thread reads the agent's events and queues them. The notebook's own thread shows them and asks for
    the review, since only that thread can be interrupted by the stop button.

    Args:
        make_safe: Removes scripts from events that are not trusted.
        noun: As for `AttemptsView`.
    """

    def __init__(self, make_safe: Callable[[Iterable[AgentEvent]], None], noun: str) -> None:
        self._make_safe, self._view = make_safe, AttemptsView(noun)
        self._inbox: queue.SimpleQueue[AgentEvent | tuple[Attempt, Future[bool]] | None] = queue.SimpleQueue()
        self._error: BaseException | None = None

    def review(self, attempt: Attempt) -> bool:
        """The agent's `review` function. It has the notebook's thread ask the user, and waits for the answer."""
        answer: Future[bool] = Future()
        self._inbox.put((attempt, answer))
        return answer.result()

    def follow(self, agent: CodeAgent, stream: Stream[AgentEvent, Any]) -> Run | ChatReply:
        """Show the stream's events, and return its result. An interrupt stops the agent, and is then raised."""
        threading.Thread(target=self._read, args=(stream,), daemon=True).start()
        try:
            self._show_all(is_stopped=False)
        except BaseException:
            agent.stop()
            self._view.end("stopped")
            self._show_all(is_stopped=True)
            raise
        if self._error is not None:
            self._view.end("ended by an error")
            raise self._error
        outcome: Run | ChatReply = stream.result
        return outcome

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
            if isinstance(item, tuple):
                is_kept = False
                try:
                    is_kept = not is_stopped and _is_accepted(item[0])
                finally:
                    item[1].set_result(is_kept)
            else:
                self._make_safe([item])
                self._view(item)
                if isinstance(item, AttemptFinished) and item.rollback_error:
                    print(f"Not fully rolled back. {item.rollback_error}")


def _is_accepted(attempt: Attempt) -> bool:
    display(attempt.changes)
    try:
        return input("Keep these changes? [y/N] ").strip().lower() in ("y", "yes")
    except StdinNotImplementedError:
        raise UsageError(
            "--review needs to ask you a question, but this notebook cannot take input. "
            "Run it interactively, or remove --review."
        ) from None
