"""What `%undo`, `%redo`, `%changes`, `%%preview` and `%commit` show, as plain text and as HTML."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from langcode._support.text import clip, printable
from langcode.jupyter._changes import Changes
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._served.step_changes import STARTED
from langcode.jupyter._served.steps import MAX_STEPS, NotebookStep

_LISTED = 8
_CODE_CHARS = 70
_SET_BY_IMPORTS = {"warning filters", "options of logging"}
"""Most libraries change these as they load, so they are listed only if nothing else changed."""
_SIGNS = {"added": "+", "changed": "~", "removed": "-"}
_GREEN, _AMBER, _RED, _GREY = "#2da44e", "#bf8700", "#e5534b", "#8c959f"
"""These show on both light and dark pages. Only signs and the border have them: text keeps the page's colour."""
_SIGN_COLOURS = {"+": _GREEN, "~": _AMBER, "-": _RED, "!": _RED}
_BOX = "margin: 0; padding: 0.2em 0 0.2em 0.8em; white-space: pre-wrap; overflow-wrap: anywhere; background: none"

Bundle = dict[str, str]


class _ShownLine(NamedTuple):
    text: str
    sign: str = ""
    is_heading: bool = False
    indent: int = 0


def undone(steps: Sequence[NotebookStep], report: RestoreReport, *, can_redo: bool) -> Bundle:
    lines = [*_outcome("Undone", "Only partly undone", "Taken back:", steps[::-1], report)]
    if followers := sorted(set().union(*(step.followers for step in steps))):
        lines.append(_ShownLine(f"The undo also covers {', and '.join(followers)}."))
    if not can_redo:
        lines.append(_ShownLine("This cannot be redone, since the state before the undo could not be kept."))
    return _bundle(lines, _GREEN if report.complete else _AMBER)


def redone(steps: Sequence[NotebookStep], report: RestoreReport) -> Bundle:
    lines = [*_outcome("Redone", "Only partly redone", "Brought back:", steps, report)]
    if steps[0].redo_displaces_work:
        lines.append(_ShownLine("This replaces whatever widgets, threads or tasks have done since the undo."))
    return _bundle(lines, _GREEN if report.complete else _AMBER)


def _outcome(
    whole: str, partly: str, lead_in: str, steps: Sequence[NotebookStep], report: RestoreReport
) -> Iterator[_ShownLine]:
    left = {*report.missing, *report.uncopied, *report.files_left}
    for step in steps:
        # Restoring a copy cannot end a thread. The report then names it, and so it is not listed as taken back.
        left.update(
            each.name for each in step.changes.variables if each.summary == STARTED and not report.complete
        )
        yield _ShownLine(f"{whole if report.complete else partly}: {_title(step)}", is_heading=True)
        # A journal's sentences are among the unknown changes, and in the report too.
        lines = list(_changes(step.changes, leaving_out={*left, *report.remaining}))
        yield from [_ShownLine(lead_in), *lines] if lines and lines[0].sign != "?" else lines
    yield from _leftovers(report)


def history(steps: Sequence[NotebookStep], redo_count: int, why_dropped: str | None) -> Bundle:
    lines = [] if steps else [_ShownLine("There is nothing to undo.", is_heading=True)]
    for count, step in enumerate(reversed(steps), 1):
        lines += [_ShownLine(f"%undo {count}: {_title(step)}", is_heading=True), *_changes(step.changes)]
    if redo_count:
        lines.append(_ShownLine(f"%redo can bring back {redo_count} step{'s' if redo_count > 1 else ''}."))
    if why_dropped:
        lines.append(_ShownLine(f"Earlier steps were dropped, because {why_dropped}."))
    elif steps:
        lines.append(_ShownLine(f"Up to {MAX_STEPS} steps are kept."))
    return _bundle(lines, _GREY)


def previewed(changes: Changes, report: RestoreReport, *, can_commit: bool) -> Bundle:
    if not report.complete:
        heading = "Preview, only partly undone"
    elif changes:
        heading = "Preview, undone. The cell would change:"
    else:
        # A preview does not list imports and options, so it cannot say that nothing changed.
        heading = "Preview, undone. No change to a variable or a file was seen."
    told = {
        str(RestoreReport(report.missing, report.uncopied, report.files_left, report.kept)),
        *report.remaining,
    }
    lines = [
        _ShownLine(heading, is_heading=True),
        *_changes(changes, leaving_out=told, with_diffs=True),
        *_leftovers(report),
    ]
    if can_commit:
        lines.append(_ShownLine("%commit keeps the result, without running the cell again."))
    return _bundle(lines, _GREY if report.complete else _AMBER)


def committed(changes: Changes, report: RestoreReport) -> Bundle:
    heading = _ShownLine("Committed" if report.complete else "Only partly committed", is_heading=True)
    left = {*report.missing, *report.files_left, *changes.unknown}
    lines = [heading, *_changes(changes, leaving_out=left), *_leftovers(report)]
    return _bundle(lines, _GREEN if report.complete else _AMBER)


def _title(step: NotebookStep) -> str:
    lines = [line.strip() for line in step.code.splitlines() if line.strip()[:1] not in ("", "#")]
    code = clip(lines[0], _CODE_CHARS) + (" …" if lines[1:] else "") if lines else ""
    return f"{step.label} {code}".strip()


def _changes(
    changes: Changes, leaving_out: Iterable[str] = (), *, with_diffs: bool = False
) -> Iterator[_ShownLine]:
    left_out = set(leaving_out)
    if changes.files or any(change.name not in _SET_BY_IMPORTS for change in changes.variables):
        left_out |= _SET_BY_IMPORTS
    for group in (changes.variables, changes.files):
        shown = [change for change in group if change.name not in left_out]
        for change in shown[:_LISTED]:
            yield _ShownLine(str(change), _SIGNS[change.kind], indent=2)
            for line in change.diff.splitlines() if with_diffs else ():
                yield (
                    _ShownLine(line[1:], line[:1], indent=6)
                    if line[:1] in ("+", "-", " ")
                    else _ShownLine(line, indent=6)
                )
        yield from _more(len(shown))
    yield from (
        _ShownLine(sentence, "?", indent=2) for sentence in changes.unknown if sentence not in left_out
    )


def _leftovers(report: RestoreReport) -> Iterator[_ShownLine]:
    def section(title: str, reasons: Mapping[str, str]) -> Iterator[_ShownLine]:
        if reasons:
            yield _ShownLine(title, is_heading=True)
        yield from (
            _ShownLine(f"{name}: {reason}", "!", indent=2) for name, reason in list(reasons.items())[:_LISTED]
        )
        yield from _more(len(reasons))

    yield from section("Missing, since they could not be copied", report.missing)
    yield from section("Left as they are, since they could not be copied", report.uncopied)
    yield from section("Left as they are", report.files_left)
    yield from (_ShownLine(sentence, "!", indent=2) for sentence in report.remaining)
    # Every file that a scan puts back is in `kept`, so one line must do for them all.
    if folders := sorted({os.path.dirname(place) for place in report.kept.values()}):
        yield _ShownLine(f"The other versions of files are kept in {os.path.commonpath(folders)}")


def _more(count: int) -> Iterator[_ShownLine]:
    if count > _LISTED:
        yield _ShownLine(f"and {count - _LISTED:,} more", indent=4)


def _bundle(lines: Iterable[_ShownLine], border: str) -> Bundle:
    plain, marked = [], []
    for line in lines:
        text = printable(" ".join(line.text.splitlines())).encode(errors="backslashreplace").decode()
        start = " " * line.indent + (f"{line.sign} " if line.sign else "")
        plain.append(start + text)
        sign = f'<span style="color: {_SIGN_COLOURS.get(line.sign, _GREY)}">{start}</span>' if start else ""
        marked.append(f"<b>{html.escape(text)}</b>" if line.is_heading else sign + html.escape(text))
    # Front ends typeset no mathematics inside `pre`.
    box = '<pre style="{}; border-left: 3px solid {}">{}</pre>'.format(_BOX, border, "\n".join(marked))
    return {"text/plain": "\n".join(plain), "text/html": box}
