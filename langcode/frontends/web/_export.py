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
from langcode.jupyter.display import Outputs

Record = dict[str, Any]
Step = list[Record]
"""The events of one cell, question, restart or incomplete undo."""


def to_notebook(history: Iterable[Record], kernel_name: str | None) -> str:
    """Return the notebook as JSON text.

    Undone steps, discarded previews and attempts that were rolled back are left out. If one of them was not
    fully undone, a note says what remains.
    """
    outputs, count = Outputs(), 0
    cells: list[Record] = []
    for step in _kept_steps(history):
        for source, events in _cells_of(step):
            cell: Record = {
                "id": f"cell-{len(cells)}",
                "cell_type": "markdown",
                "metadata": {},
                "source": source,
            }
            if events is not None:
                count += 1
                cell |= {
                    "cell_type": "code",
                    "execution_count": count,
                    "outputs": outputs.of_cell(events, count),
                }
            cells.append(cell)
    kernelspec = {"name": kernel_name or "python3", "display_name": kernel_name or "Python 3"}
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernelspec}, "cells": cells}
    return json.dumps(notebook, indent=1)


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
        elif kind == "restarted":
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


def _cells_of(step: Step) -> Iterable[tuple[str, list[ExecutionEvent] | None]]:
    """Yield the source and the output of each notebook cell for a step. A Markdown cell's output is None."""
    source: str | None = step[0].get("code")
    events: list[ExecutionEvent] = []
    for event in step:
        match event:
            case {"type": "restarted"}:
                yield "*The kernel was restarted here.*", None
            case {"type": "preview_closed", "committed": True}:
                yield _note("That preview was kept only in part.", str(report_of(event))), None
            case {"type": "preview_closed" | "restored"}:
                yield _note("Code that is left out here was not fully undone.", str(report_of(event))), None
            case {"type": "question_started"}:
                yield re.sub(r"(?m)^", "> ", event["question"]), None
            case {"type": "solution_written"}:
                source, events = Solution(**event["solution"]).source, []
            case {"type": "execution_event"}:
                events.append(ExecutionEvent.from_json(json.dumps(event)))
            case {"type": "gap"}:
                events.append(ExecutionEvent("stream", "console", "output", "[output left out]\n", "stderr"))
            case {"type": "attempt_finished"}:
                if error := event["rollback_error"]:
                    yield _note("This attempt was not fully undone.", f"{source}\n\n{error}"), None
                elif source is not None and (event["passed"] or events) and not event["rolled_back"]:
                    yield source, events
                source = None
            case {"type": "run_finished", "success": False}:
                yield f"*The agent did not succeed ({event['stop_reason']}).*", None
            case {"type": "run_finished", "answer": str(answer)}:
                if numbers := ", ".join(event.get("unsupported", ())):
                    answer += (
                        f"\n\n*These numbers are not in any cell's output, and may be guesses: {numbers}.*"
                    )
                yield answer, None
    if source is not None and "code" in step[0]:
        yield source, events


def _note(sentence: str, details: str) -> str:
    """Return a note in Markdown. A kernel or a model wrote `details`, so it is indented to keep it plain text."""
    return f"*{sentence}*\n\n{textwrap.indent(details, '    ')}"
