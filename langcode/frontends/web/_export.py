"""Turns a session's events into a Jupyter notebook of the cells, questions and answers that were not undone."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterable
from typing import Any

from langcode.agent import Solution
from langcode.frontends.web._events import BEGINNINGS, ENDINGS, report_of
from langcode.jupyter import ExecutionEvent
from langcode.jupyter.display import Notebook

Record = dict[str, Any]
Step = list[Record]
"""The events of one cell, question, restart, incomplete undo, or resumption after a kill."""

_STATE_LOST = "*The kernel's state was lost here.*"


def to_notebook(history: Iterable[Record], kernel_name: str | None) -> str:
    """Return the notebook as JSON text.

    Undone steps, discarded previews and attempts that were rolled back are left out. If one of them was not
    fully undone, a note says what remains.
    """
    kernelspec = {"name": kernel_name or "python3", "display_name": kernel_name or "Python 3"}
    notebook = Notebook(kernelspec)
    for step in _kept_steps(history):
        _add_step(notebook, step)
    return json.dumps(notebook.to_dict(), indent=1)


def _kept_steps(history: Iterable[Record]) -> list[Step]:
    """Group the events into steps. A restore drops the steps since its checkpoint."""
    kept: list[Step] = []
    step: Step = []
    checkpoints: dict[int, list[Step]] = {}
    for event in history:
        kind = event["type"]
        if kind in BEGINNINGS:
            step = [event]
            if kind != "preview_started":
                kept.append(step)
        elif kind == "preview_closed":
            if event["committed"]:
                kept.append(step)
        elif kind == "restarted" or (kind == "resumed" and event.get("lost_after") is not None):
            kept.append([event])
        elif kind == "checkpoint_saved":
            checkpoints[event["checkpoint"]] = list(kept)
        elif kind == "restored":
            kept = list(checkpoints.get(event["checkpoint"], kept))
        elif step and step[-1]["type"] not in ENDINGS:
            step.append(event)
        if kind in ("preview_closed", "restored") and not report_of(event).complete:
            kept.append([event])
    return kept


def _add_step(notebook: Notebook, step: Step) -> None:
    source: str | None = step[0].get("code")
    events: list[ExecutionEvent] = []
    has_kept_code = False
    for event in step:
        match event:
            case {"type": "restarted"}:
                notebook.add_restart("*The kernel was restarted here.*")
            case {"type": "resumed", "lost_after": 0}:
                notebook.add_restart(_STATE_LOST)
            case {"type": "resumed"}:
                notebook.add_text("*Here the variables went back to when the session was last saved.*")
            case {"type": "preview_closed", "committed": True}:
                notebook.add_text(_note("That preview was kept only in part.", str(report_of(event))))
            case {"type": "preview_closed" | "restored"}:
                sentence = "Code that is left out here was not fully undone."
                notebook.add_text(_note(sentence, str(report_of(event))))
            case {"type": "question_started"}:
                notebook.add_text(re.sub(r"(?m)^", "> ", event["question"]))
            case {"type": "solution_written"}:
                source, events = Solution(**event["solution"]).source, []
            case {"type": "execution_event"}:
                events.append(ExecutionEvent.from_json(json.dumps(event)))
            case {"type": "gap"}:
                events.append(ExecutionEvent("stream", "console", "output", "[output left out]\n", "stderr"))
            case {"type": "cell_finished"} if source is not None:
                _add_finished_cell(notebook, source, events, event)
                source = None
            case {"type": "attempt_finished"}:
                if error := event["rollback_error"]:
                    notebook.add_text(_note("This attempt was not fully undone.", f"{source}\n\n{error}"))
                elif source is not None and (event["passed"] or events) and not event["rolled_back"]:
                    notebook.add_cell(source, events, "ok" if event["passed"] else "error")
                    has_kept_code = True
                source = None
            case {"type": "run_finished", "success": False}:
                notebook.add_text(f"*The agent did not succeed ({event['stop_reason']}).*")
            case {"type": "run_finished", "answer": str(answer)}:
                if numbers := ", ".join(event.get("unsupported", ())):
                    answer += (
                        f"\n\n*These numbers are not in any cell's output, and may be guesses: {numbers}.*"
                    )
                notebook.add_text(answer)
            case {"type": "run_finished", "solution": dict(solution)} if not has_kept_code:
                # The agent rolled this attempt back, and brought it back when no later one did better.
                notebook.add_cell(Solution(**solution).source)
    if source is not None and "code" in step[0]:  # The cell is still running, or the server failed during it.
        notebook.add_cell(source, events, "unknown")


def _add_finished_cell(notebook: Notebook, source: str, events: list[ExecutionEvent], ending: Record) -> None:
    # A cell that ended by itself can only report a loss from before it began.
    is_earlier_loss = ending["status"] in ("ok", "error")
    if ending["state_lost"] and is_earlier_loss:
        notebook.add_restart(_STATE_LOST)
    notebook.add_cell(source, events, ending["status"], exited=ending["exit_code"] is not None)
    if ending["state_lost"] and not is_earlier_loss:
        notebook.add_restart(_STATE_LOST)


def _note(sentence: str, details: str) -> str:
    """Return a note in Markdown. A kernel or a model wrote `details`, so it is indented to keep it plain text."""
    return f"*{sentence}*\n\n{textwrap.indent(details, '    ')}"
