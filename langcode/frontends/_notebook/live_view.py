"""Shows a cell's output, and the agent's attempts, in the notebook as they happen."""

import time
import uuid
from collections.abc import Iterable
from html import escape
from typing import Any, Protocol

from langcode._support.text import as_written
from langcode.agent import (
    AgentEvent,
    AttemptFinished,
    AttemptStarted,
    CheckFinished,
    ModelText,
    SolutionWritten,
    rollback_label,
)
from langcode.jupyter import ExecutionEvent
from langcode.jupyter.display import TrustedBundle, inert, markdown_html

_REDRAW_SECONDS = 0.2


class OutputArea(Protocol):
    """The place under the notebook's running cell. Each kind of kernel has its own way to reach it."""

    def write(self, text: str, stream: str = "stdout") -> None: ...

    def display(
        self,
        data: dict[str, Any],
        metadata: dict[str, Any],
        display_id: str | None = None,
        *,
        update: bool = False,
    ) -> None: ...

    def clear(self, *, wait: bool) -> None: ...

    def ask(self, prompt: str) -> str:
        """Block until the person has typed a line. Raises `UsageError` if their front end cannot ask."""

    def add_cell(self, source: str) -> None:
        """Put a new cell below this one, and do not run it."""


def make_safe(events: Iterable[AgentEvent], *, is_confined: bool) -> None:
    """Remove scripts from the output of a sandboxed or remote kernel, and mark any other output as trusted.

    A notebook runs the scripts in its output, and those could run code on this machine, outside the sandbox.
    """
    for event in events:
        if isinstance(event, ExecutionEvent) and event.data:
            event.data = inert(event.data) if is_confined else TrustedBundle(event.data)


def relay(event: ExecutionEvent, area: OutputArea) -> None:
    """Show an event as if the notebook's own cell had produced it."""
    if event.msg_type == "clear_output":
        area.clear(wait=bool(event.metadata.get("wait")))
    elif event.msg_type == "error":
        area.write(f"{event.content}\n", "stderr")
    elif event.msg_type == "stream":
        area.write(event.content, event.stream or "stdout")
    else:
        area.display(
            event.data, event.metadata, event.display_id, update=event.msg_type == "update_display_data"
        )


class AttemptsView:
    """Call it with each event of an agent to show that event.

    Each attempt gets a block with a heading and the model's text, which is redrawn as the attempt goes on. The
    code's output follows the block. `noun` is what the headings call an attempt: "Attempt" or "Step".
    """

    def __init__(self, area: OutputArea, noun: str) -> None:
        self._area, self._noun = area, noun
        self._title = self._text = self._failure = self._display_id = ""
        self._drawn_at = 0.0
        self._is_open = False

    def __call__(self, event: AgentEvent) -> None:
        match event:
            case ExecutionEvent():
                relay(event, self._area)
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
                if event.rollback_error:
                    self._area.write(f"Not fully rolled back. {event.rollback_error}\n")

    def await_review(self) -> None:
        self._draw("waiting for your review")

    def end(self, state: str) -> None:
        """Put how the current attempt ended in its heading, unless the attempt has ended already."""
        if self._is_open:
            self._draw(state)
        self._is_open = False

    def _draw(self, state: str, *, update: bool = True) -> None:
        body = as_written(markdown_html(self._text)) if self._text else ""
        if self._failure.strip():
            body += f"<pre style='white-space:pre-wrap'>{escape(self._failure.strip())}</pre>"
        html = f"<p><b>{self._title}</b>: {state}</p>{body}"
        self._area.display({"text/html": html}, {}, self._display_id, update=update)
        self._drawn_at = time.monotonic()
