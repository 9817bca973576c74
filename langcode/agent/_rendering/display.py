"""Showing runs and replies in the host's own notebook."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

import pygments
from IPython.display import publish_display_data
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from langcode._support.text import clip
from langcode.agent._prompts.blocks import find_blocks
from langcode.agent._records import Attempt, ChatReply, Run
from langcode.agent._rendering.headline import headline, rollback_label
from langcode.jupyter.display import markdown_html, show_events

# No background or text colour of its own, so that it suits light and dark themes.
_BOX = "border-left:3px solid {};margin:.4em 0;padding:.2em .8em"
_MONO = "white-space:pre-wrap;font-family:monospace;font-size:90%;line-height:1.35;margin:.5em 0"
_GREEN, _AMBER, _RED = "#2e9e5b", "#bf8700", "#d9534f"
_DISPLAYS = ("display_data", "update_display_data", "clear_output")


def show_run(run: Run) -> None:
    """The other attempts folded away, then the solution with its output."""
    others = [attempt for attempt in run.attempts if attempt is not run.best]
    title = headline(run.stop_reason, len(run.attempts), run.usage)
    html = f"<p><b>{escape(title)}</b></p>{_folded(others, 'Attempt')}"
    html += _warnings(run.warnings) + (_body(run.best) if run.best else "")
    _publish(html, "\n".join([title, *run.warnings, run.solution.source if run.solution else ""]))
    if run.result is not None and run.result.events and not run.result.error:
        run.result._ipython_display_()


def show_reply(reply: ChatReply) -> None:
    """The cells folded away, then the answer, then what the cells displayed."""
    title = "" if reply.success else headline(reply.stop_reason, len(reply.attempts), reply.usage)
    # A model that was told to run no more code may write some anyway, and that is no answer.
    is_code = not reply.success and any(block.is_python for block in find_blocks(reply.answer))
    answer = "" if is_code else reply.answer
    unsupported = [f"Nothing computed these numbers: {', '.join(reply.unsupported)}."] * bool(
        reply.unsupported
    )
    warnings = [*(unsupported if answer else []), *reply.warnings]
    body = _prose(answer) if reply.value is None else _pre(answer)
    html = (
        (title and f"<p><b>{escape(title)}</b></p>")
        + _folded(reply.attempts, "Cell")
        + body
        + _warnings(warnings)
    )
    _publish(html, "\n".join(filter(None, [title, answer, *warnings])))
    for attempt in reply.attempts:
        if attempt.passed and attempt.result:
            show_events(event for event in attempt.result.events if event.msg_type in _DISPLAYS)


def _warnings(warnings: Sequence[str]) -> str:
    return "".join(f"<p style='{_BOX.format(_AMBER)}'>{escape(warning)}</p>" for warning in warnings)


def _publish(html: str, text: str) -> None:
    publish_display_data({"text/html": f"<div>{html}</div>", "text/plain": text})


def _folded(attempts: Sequence[Attempt], noun: str) -> str:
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
    if attempt.solution is None:
        html = _pre(attempt.reply)
    else:
        # JupyterLab colours the class `highlight` by its theme.
        html = _prose(attempt.solution.prefix) + pygments.highlight(
            attempt.solution.source, PythonLexer(), HtmlFormatter(prestyles=_MONO)
        )
    if attempt.failure is not None:
        html += _pre(attempt.failure.feedback) + _pre(attempt.failure.hints)
    if attempt.changes and not attempt.rolled_back and attempt.report is None:
        html += attempt.changes._repr_mimebundle_()["text/html"]
    return f"<div style='{_BOX.format(_GREEN if attempt.passed else _RED)}'>{html}</div>"


def _prose(text: str) -> str:
    return markdown_html(text) if text else ""


def _pre(text: str) -> str:
    style = f"{_MONO};background:#8881;padding:.4em"
    return f"<pre style='{style}'>{escape(clip(text, 4_000))}</pre>" if text.strip() else ""
