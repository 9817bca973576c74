"""Showing the second kernel's work in the notebook while it goes on."""

import sys
import time
import uuid
from html import escape

from IPython.display import clear_output, publish_display_data

from langcode import agent
from langcode.agent import rollback_label
from langcode.jupyter import ExecutionEvent
from langcode.jupyter.display import markdown_html

_REDRAW_SECONDS = 0.2


def relay(event: ExecutionEvent) -> None:
    """Put out an event as if the notebook's own cell had."""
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
    """Each attempt has a heading, redrawn as the model writes and as checks end, and then its output."""

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._title = self._text = self._failure = self._display_id = ""
        self._drawn_at = 0.0
        self._is_open = False

    def __call__(self, event: agent.AgentEvent) -> None:
        match event:
            case ExecutionEvent():
                relay(event)
            case agent.AttemptStarted():
                self._title, self._text, self._failure = f"{self._noun} {event.attempt}", "", ""
                self._display_id, self._is_open = uuid.uuid4().hex, True
                self._draw("writing…", update=False)
            case agent.ModelText():
                self._text += event.text
                if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
                    self._draw("writing…")
            case agent.SolutionWritten():
                self._text = f"{event.solution.prefix}\n\n~~~~~~~~\n{event.solution.source}\n~~~~~~~~"
                self._draw("running…")
            case agent.CheckFinished(verdict=verdict) if not verdict.passed:
                # A cell's traceback has been shown with its output.
                self._failure = "" if verdict.check == "execution" else verdict.feedback
            case agent.AttemptFinished():
                self.end(("passed" if event.passed else "failed") + rollback_label(event))

    def end(self, state: str) -> None:
        """Say in the heading how the present attempt ended, unless it says so already."""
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
