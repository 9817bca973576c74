"""Showing an agent's work to a person: headings for any front end, and HTML for the host's own notebook.

IPython and Pygments are imported only when something is shown, since they are slow to import.
"""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from langcode._support.text import as_written, clip
from langcode.agent._events import AttemptFinished
from langcode.agent._records import Attempt, StopReason
from langcode.jupyter import ExecutionEvent
from langcode.jupyter.display import markdown_html, show_events
from langcode.models import Usage

Display = tuple[dict[str, str], list[ExecutionEvent]]

_ENDINGS: dict[StopReason, str] = {
    "passed": "Passed",
    "max_attempts": "Failed",
    "repeated": "Failed, since the model kept repeating itself",
    "rejected": "Not approved",
    "budget": "Out of tokens",
    "stopped": "Stopped",
    "not_undone": "Failed, and could not be undone",
}
# The box sets no background or text colour, so that it suits both light and dark themes.
_BOX = "border-left:3px solid {};margin:.4em 0;padding:.2em .8em"
_MONO = "white-space:pre-wrap;font-family:monospace;font-size:90%;line-height:1.35;margin:.5em 0"
_GREEN, _AMBER, _RED = "#2e9e5b", "#bf8700", "#d9534f"
_DISPLAYS = ("display_data", "update_display_data", "clear_output")


def headline(reason: StopReason, attempts: int, usage: Usage) -> str:
    """Say in one sentence how a run or a chat's turn ended, in the words that langcode's own front ends use.

    Args:
        reason: The `stop_reason` of a `Run`, a `ChatReply` or a `RunFinished` event.
        attempts: How many attempts were made.
        usage: The tokens that were used. They are not mentioned if the server reported none.

    Returns:
        A sentence such as "Passed (2 attempts, 310 tokens)." or "Stopped (1 attempt).".
    """
    tokens = f", {usage.total_tokens:,} tokens" if usage.total_tokens else ""
    return f"{_ENDINGS[reason]} ({attempts} attempt{'' if attempts == 1 else 's'}{tokens})."


def rollback_label(attempt: Attempt | AttemptFinished) -> str:
    """Say whether an attempt was undone, as words to append to a heading such as "Attempt 1 failed".

    Args:
        attempt: The attempt, or the event that ended it.

    Returns:
        ", rolled back" if nothing of the attempt remains, and ", not fully rolled back" if something does, which
        its `rollback_error` describes. An empty string if the attempt was kept, or had no code to run.
    """
    if attempt.rollback_error:
        return ", not fully rolled back"
    return ", rolled back" if attempt.rolled_back else ""


def run_display(
    title: str, attempts: Sequence[Attempt], best: Attempt | None, warnings: Sequence[str]
) -> Display:
    """The other attempts collapsed, then the best one with its output."""
    others = [attempt for attempt in attempts if attempt is not best]
    html = _title(title) + _collapsed(others, "Attempt") + _warnings(warnings) + (_body(best) if best else "")
    text = "\n".join([title, *warnings, best.solution.source if best and best.solution else ""])
    events = best.result.events if best and best.result is not None and not best.result.error else []
    return _bundle(html, text), list(events)


def reply_display(
    title: str, cells: Sequence[Attempt], answer: str, warnings: Sequence[str], *, is_markdown: bool
) -> Display:
    """The cells collapsed, the answer, and then the cells' plots and tables."""
    body = _prose(answer) if is_markdown else _pre(answer)
    html = _title(title) + _collapsed(cells, "Cell") + body + _warnings(warnings)
    events = [event for each in cells if each.passed and each.result for event in each.result.events]
    bundle = _bundle(html, "\n".join(filter(None, [title, answer, *warnings])))
    return bundle, [event for event in events if event.msg_type in _DISPLAYS]


def reply_headline(reason: StopReason, cells: Sequence[Attempt], usage: Usage) -> str:
    """Like `headline`. A chat whose last cell passed did not fail by an error, but ran out of cells."""
    sentence = headline(reason, len(cells), usage)
    if reason == "max_attempts" and cells and cells[-1].passed:
        return sentence.replace(_ENDINGS[reason], "Failed, since the model ran out of cells", 1)
    return sentence


def show(display: Display) -> None:
    """Show a display as output of the notebook cell that calls this function."""
    from IPython.display import publish_display_data

    bundle, events = display
    publish_display_data(bundle)
    show_events(events)


def _title(title: str) -> str:
    return f"<p><b>{escape(title)}</b></p>" if title else ""


def _warnings(warnings: Sequence[str]) -> str:
    return "".join(as_written(f"<p style='{_BOX.format(_AMBER)}'>{escape(each)}</p>") for each in warnings)


def _bundle(html: str, text: str) -> dict[str, str]:
    return {"text/html": f"<div>{html}</div>", "text/plain": text}


def _collapsed(attempts: Sequence[Attempt], noun: str) -> str:
    parts = []
    for attempt in attempts:
        name = f"{noun} {attempt.number}" + (
            f", candidate {attempt.candidate}" if attempt.candidate > 1 else ""
        )
        outcome = f"failed at {attempt.failure.check}" if attempt.failure else "passed"
        summary = escape(f"{name}: {outcome}{rollback_label(attempt)}")
        output = _pre(attempt.result.text) if attempt.result and not attempt.failure else ""
        parts.append(
            f"<details><summary style='cursor:pointer'>{summary}</summary>{_body(attempt)}{output}</details>"
        )
    return "".join(parts)


def _body(attempt: Attempt) -> str:
    """An attempt's program in a green or red box, with its failure and the changes that it left."""
    import pygments
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import PythonLexer

    if attempt.solution is None:
        html = _pre(attempt.reply)
    else:
        # No style sheet is needed: JupyterLab colours Pygments' CSS classes to match its theme.
        html = _prose(attempt.solution.prefix) + pygments.highlight(
            attempt.solution.source, PythonLexer(), HtmlFormatter(prestyles=_MONO)
        )
    if attempt.failure is not None:
        html += _pre(attempt.failure.feedback) + _pre(attempt.failure.hints)
    if attempt.changes and not attempt.rolled_back and attempt.report is None:
        html += attempt.changes._repr_mimebundle_()["text/html"]
    return f"<div style='{_BOX.format(_GREEN if attempt.passed else _RED)}'>{html}</div>"


def _prose(text: str) -> str:
    return as_written(markdown_html(text)) if text else ""


def _pre(text: str) -> str:
    style = f"{_MONO};background:#8881;padding:.4em"
    return f"<pre style='{style}'>{escape(clip(text, 4_000))}</pre>" if text.strip() else ""
