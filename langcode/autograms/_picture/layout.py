"""Boxes and arrows in layers, placed by Graphviz's `dot` from the pygraphviz wheel.

Graphviz is given sizes and never text, so it needs no fonts and nothing has to be escaped for it.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from langcode._support.extras import needs_extra

Point = tuple[float, float]

_POINTS_PER_INCH = 72
# Past this many boxes, curved arrows and the last refinements would take minutes.
_LARGE = 400
_graphviz_lock = threading.Lock()


@dataclass(eq=False)
class Box:
    width: float
    height: float
    centre: Point = (0, 0)


@dataclass(eq=False)
class Arrow:
    start: Box
    end: Box
    label: Box | None = None
    weight: int = 1
    """How much it matters that the arrow is short and straight."""
    curve: list[Point] = field(default_factory=list)
    """A start, then three points for each cubic Bézier segment."""
    tip: Point = (0, 0)


def arrange(boxes: Sequence[Box], arrows: Sequence[Arrow]) -> Point:
    """Set every position, with y downwards, and give the width and height of the whole."""
    with needs_extra("graph", "Drawing an autogram"):
        import pygraphviz

    numbers = {box: number for number, box in enumerate(boxes)}
    effort = "splines=line nslimit=1 mclimit=0.1" if len(boxes) > _LARGE else ""
    lines = [
        f"digraph {{ graph [nodesep=0.35 ranksep=0.35 {effort}]",
        'node [shape=box fixedsize=true label=""]',
    ]
    for box, number in numbers.items():
        lines.append(
            f"{number} [width={box.width / _POINTS_PER_INCH} height={box.height / _POINTS_PER_INCH}]"
        )
    for number, arrow in enumerate(arrows):
        label = ""
        if arrow.label:
            size = f'width="{arrow.label.width:.0f}" height="{arrow.label.height:.0f}"'
            label = f'label=<<table border="0" fixedsize="true" {size}><tr><td></td></tr></table>>'
        lines.append(
            f"{numbers[arrow.start]} -> {numbers[arrow.end]} [id={number} weight={arrow.weight} {label}]"
        )
    with _graphviz_lock:
        graph = pygraphviz.AGraph(string="\n".join([*lines, "}"]))
        laid_out = json.loads(graph.draw(format="json0", prog="dot"))
    width, height = map(float, laid_out["bb"].split(",")[2:])

    def point(text: str) -> Point:
        x, y = text.split(",")[-2:]
        return float(x), round(height - float(y), 2)

    for node in laid_out["objects"]:
        boxes[int(node["name"])].centre = point(node["pos"])
    for edge in laid_out.get("edges", []):
        arrow = arrows[int(edge["id"])]
        arrow.tip, *arrow.curve = map(point, edge["pos"].split())
        if arrow.label:
            arrow.label.centre = point(edge["lp"])
    return width, height
