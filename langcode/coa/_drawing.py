"""Draws a reply for a notebook: the answer, the calls as a graph in plain SVG, and the filled plan."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from html import escape
from itertools import pairwise

from langcode._support.text import as_written, clip

_WIDTH, _HEIGHT, _GAP_X, _GAP_Y, _LINE_CHARS = 250, 62, 20, 36, 32
_COLOURS = {"ok": ("#e7f5ea", "#2b7a3d"), "failed": ("#fdeaea", "#b3261e")}
_GREY = ("#f1f1f1", "#808080")


@dataclass(frozen=True)
class CallBox:
    """What the graph shows of one call.

    Attributes:
        placeholder: The name that other boxes use for this one in their `needs`.
        needs: The placeholders of the calls that have an arrow to this one.
        status: The call's status, which chooses the colour.
        lines: The text in the box. The first line is bold.
        tooltip: The text that is shown when the pointer is over the box.
    """

    placeholder: str
    needs: tuple[str, ...]
    status: str
    lines: list[str]
    tooltip: str


def reply_html(answer: str, calls: list[CallBox], filled_plan: str) -> str:
    return as_written(
        f'<p style="white-space:pre-wrap">{_text(answer)}</p>{_graph(calls)}'
        f'<details><summary>Filled plan</summary><pre style="white-space:pre-wrap">'
        f"{escape(filled_plan)}</pre></details>"
    )


def _text(text: str) -> str:
    # Notebooks show text between two dollar signs as maths, unless the signs are in different elements.
    return escape(text).replace("$", "<span>$</span>")


def _graph(calls: list[CallBox]) -> str:
    if not calls:
        return ""
    defined = {call.placeholder: index for index, call in reversed(list(enumerate(calls)))}
    inputs = {i: [defined[name] for name in call.needs if name in defined] for i, call in enumerate(calls)}
    rows = _rows(inputs)
    taken = Counter[int]()
    corners = {}
    for index, row in sorted(rows.items()):
        corners[index] = 1 + taken[row] * (_WIDTH + _GAP_X), 1 + row * (_HEIGHT + _GAP_Y)
        taken[row] += 1
    edges = [_edge(corners[source], corners[target]) for target in inputs for source in inputs[target]]
    boxes = [_box(call, *corners[index]) for index, call in enumerate(calls)]
    width, height = max(taken.values()) * (_WIDTH + _GAP_X), len(taken) * (_HEIGHT + _GAP_Y)
    return (
        f'<div style="overflow:auto;max-height:40em"><svg xmlns="http://www.w3.org/2000/svg" role="img" '
        f'aria-label="The calls of the plan" width="{width}" height="{height}" style="max-width:none" '
        f'font-family="monospace" font-size="12">{"".join(edges + boxes)}</svg></div>'
    )


def _rows(inputs: dict[int, list[int]]) -> dict[int, int]:
    """Return each call's row, which is one below its lowest input. Calls that wait on a cycle go in the last row."""
    sorter = TopologicalSorter(inputs)
    with suppress(CycleError):
        sorter.prepare()
    rows: dict[int, int] = {}
    row = 0
    while ready := sorter.get_ready():
        rows |= dict.fromkeys(ready, row)
        sorter.done(*ready)
        row += 1
    return dict.fromkeys(inputs, row) | rows


def _edge(source: tuple[int, int], target: tuple[int, int]) -> str:
    """Draw an arrow between two boxes, given their top left corners.

    An arrow that does not end in the next row runs down the gap between two columns, so it crosses no box.
    """
    points = [(source[0] + _WIDTH // 2, source[1] + _HEIGHT), (target[0] + _WIDTH // 2, target[1] - 6)]
    (x1, y1), (x2, y2) = points
    if target[1] != source[1] + _HEIGHT + _GAP_Y:
        gap = min(source[0], target[0]) + _WIDTH + _GAP_X // 2
        points[1:1] = (gap, y1 + _GAP_Y - 6), (gap, y2 - _GAP_Y + 6)
    curves = "".join(
        f"L{xb} {yb}" if xa == xb else f"C{xa} {ya + 20} {xb} {yb - 20} {xb} {yb}"
        for (xa, ya), (xb, yb) in pairwise(points)
    )
    return (
        f'<path d="M{x1} {y1}{curves}" fill="none" stroke="#888"/>'
        f'<path d="M{x2} {y2 + 6}l-4 -7h8z" fill="#888"/>'
    )


def _box(call: CallBox, x: int, y: int) -> str:
    fill, stroke = _COLOURS.get(call.status, _GREY)

    texts = "".join(
        f'<text x="{x + 8}" y="{y + 18 + 17 * row}" fill="#1b1b1b" '
        f'font-weight="{"normal" if row else "bold"}">{escape(clip(line, _LINE_CHARS))}</text>'
        for row, line in enumerate(call.lines)
    )
    return (
        f"<g><title>{escape(call.tooltip)}</title>"
        f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="6" fill="{fill}" stroke="{stroke}"/>'
        f"{texts}</g>"
    )
