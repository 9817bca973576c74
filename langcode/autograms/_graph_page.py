"""Draws an autogram's graph as one self-contained web page, from the template `_graph_page.html`.

Graphviz's `dot`, from the pygraphviz wheel, only places the boxes and arrows. It is given their sizes and
never their text, so it needs no fonts and nothing has to be escaped for it. We write the SVG ourselves.
"""

from __future__ import annotations

import json
import math
import re
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from importlib.resources import files

from langcode._support.clear_errors import needs_extra
from langcode._support.text import clip
from langcode.autograms._program.linking import LinkedNode, Program, Target, Wildcard
from langcode.autograms._program.nodes import CHATS, SCOPES, Node, branch_keyword, suggest
from langcode.errors import UsageError

Point = tuple[float, float]

_POINTS_PER_INCH = 72
# With more boxes than this, `dot` would take minutes to curve the arrows and refine the layout.
_MANY_BOXES = 400
_graphviz_lock = threading.Lock()

_MAX_NODES = 2_000
_LINE_CHARS = 38
_CHOICE_CHARS = 24
# The size in pixels of a character in the page's 12px monospace font.
_CHAR_WIDTH = 7.3
_LINE_HEIGHT = 16
_NOTEBOOK_THEMES = (
    '[data-jp-theme-light="true"] .langcode-graph, .vscode-light .langcode-graph { color-scheme: light }'
    '[data-jp-theme-light="false"] .langcode-graph, .vscode-dark .langcode-graph { color-scheme: dark }'
)
_LEGEND = {
    "chat": "chat",
    "thought": "thought",
    "python": "Python",
    "branch": "branch",
    "entry": "function",
    "other": "prompt or kernel",
    "start": "first node",
    "interjection": "interjection",
}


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
    """The starting point, and then three points for each cubic Bézier segment."""
    tip: Point = (0, 0)


def arrange(boxes: Sequence[Box], arrows: Sequence[Arrow]) -> Point:
    """Set the position of every box and arrow, with y going down. Return the drawing's width and height."""
    with needs_extra("graph", "Drawing an autogram"):
        import pygraphviz

    numbers = {box: number for number, box in enumerate(boxes)}
    effort = "splines=line nslimit=1 mclimit=0.1" if len(boxes) > _MANY_BOXES else ""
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


@dataclass(eq=False)
class _Shape:
    """A node as it is drawn. `kind` holds its CSS classes, and `fields` is what selecting it shows."""

    key: str
    kind: str
    heading: str
    text: str
    fields: list[tuple[str, str]]

    def __post_init__(self) -> None:
        self.heading, self.text = _one_line(self.heading, _LINE_CHARS), _one_line(self.text, _LINE_CHARS)
        lines = [line for line in (self.heading, self.text) if line]
        self.box = Box(max(map(_width, lines)) + 20, len(lines) * _LINE_HEIGHT + 12)


@dataclass(eq=False)
class _Edge:
    start: _Shape
    end: _Shape
    kind: str
    label: str = ""

    def __post_init__(self) -> None:
        self.label = _one_line(self.label, _CHOICE_CHARS)
        room = Box(_width(self.label) + 8, _LINE_HEIGHT) if self.label else None
        self.arrow = Arrow(self.start.box, self.end.box, room, weight=4 if self.kind == "transition" else 1)


def as_frame(page: str) -> str:
    """Wrap the page in an iframe for a notebook. The iframe follows the notebook's light or dark theme."""
    style = "width: 100%; height: 560px; border: 1px solid #8884; border-radius: 6px"
    frame = f'title="Autogram graph" sandbox="allow-scripts" style="{style}" srcdoc="{escape(page)}"'
    return f'<div class="langcode-graph"><style>{_NOTEBOOK_THEMES}</style><iframe {frame}></iframe></div>'


def draw(program: Program, title: str, category: str | None = None) -> str:
    """Return the HTML of a page that shows the program's nodes, or only those of one `state_category`."""
    program.link()
    linked_nodes = [
        linked for linked in program.linked_nodes.values() if category in (None, linked.node.state_category)
    ]
    if not linked_nodes:
        categories = {linked.node.state_category for linked in program.linked_nodes.values()}
        raise UsageError(f"No node has the state_category {category!r}.{suggest(str(category), categories)}")
    if len(linked_nodes) > _MAX_NODES:
        raise UsageError(
            f"The autogram has {len(linked_nodes):,} nodes, and the limit for a picture is {_MAX_NODES:,}. "
            "Draw one state_category at a time."
        )
    shapes, edges = _shapes_and_edges(program, linked_nodes)
    width, height = arrange([shape.box for shape in shapes], [edge.arrow for edge in edges])
    numbers = {shape: number for number, shape in enumerate(shapes)}
    kinds = {kind for shape in shapes for kind in shape.kind.split()}
    slots = {
        "title": escape(title),
        "count": "1 node" if len(linked_nodes) == 1 else f"{len(linked_nodes)} nodes",
        "legend": "".join(
            f'<span><span class="key {k}"></span>{text}</span>' for k, text in _LEGEND.items() if k in kinds
        ),
        "size": f'width="{width + 20:g}" viewBox="-10 -10 {width + 20:g} {height + 20:g}"',
        "drawing": "\n".join([*(_edge_svg(edge, numbers) for edge in edges), *map(_shape_svg, shapes)]),
        "data": json.dumps(
            {"width": width, "height": height, "fields": [shape.fields for shape in shapes]}
        ).replace("<", "\\u003c"),
    }
    template = files(__package__).joinpath("_graph_page.html").read_text(encoding="utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda match: slots[match[1]], template)


def _shapes_and_edges(
    program: Program, linked_nodes: Sequence[LinkedNode]
) -> tuple[list[_Shape], list[_Edge]]:
    # The start node is listed first, because `dot` tends to put earlier nodes nearer the top.
    shapes = {
        linked.key: _shape(linked, linked is program.start)
        for linked in sorted(linked_nodes, key=lambda s: s is not program.start)
    }
    ends: dict[tuple[str | None, str], _Shape] = {}

    def shape_of(source: LinkedNode, target: Target, written: str) -> _Shape:
        """Return the target's shape. `quit`, `return`, `$name` and filtered-out nodes get a small end marker."""
        if isinstance(target, LinkedNode) and target.key in shapes:
            return shapes[target.key]
        name = target.key if isinstance(target, LinkedNode) else re.split(r"[\s(]", written)[0]
        return ends.setdefault((source.owner, name), _Shape(name, "end", "", name, [("name", name)]))

    edges = []
    for linked in linked_nodes:
        here, node = shapes[linked.key], linked.node
        for index, (target, written) in enumerate(zip(linked.targets, node.transitions, strict=True)):
            label = node.transition_choices[index] if len(linked.targets) > 1 else ""
            for each in target.linked_nodes if isinstance(target, Wildcard) else [target]:
                edges.append(_Edge(here, shape_of(linked, each, written), "transition", label))
        if linked.on_error and (node.action != "transition" or any(linked.codes())):
            edges.append(_Edge(here, shape_of(linked, linked.on_error, ""), "error"))
        called = {name for code in linked.codes() for name in (code.outline.callee, *code.outline.calls)}
        for name in sorted(called & program.functions.keys()):
            edges.append(_Edge(here, shape_of(linked, program.functions[name].entry, ""), "call"))
    return [*shapes.values(), *ends.values()], edges


def _shape(linked: LinkedNode, is_start: bool) -> _Shape:
    node = linked.node
    kind = _kind(node)
    is_named = not node.name.startswith("_")  # Names that the compiler makes up start with an underscore.
    heading_parts = [node.name] if is_named else []
    if kind in ("chat", "thought", "other"):
        heading_parts.append(node.action)
    heading = " · ".join(heading_parts)
    text = node.shown_as or node.instruction
    if node.boolean_condition and node.shown_as and kind == "python":
        kind = "branch"
    elif node.action == "transition" and not text:
        if node.boolean_condition:
            text = f"{branch_keyword(node.name)} {node.boolean_condition}"
        elif re.search(r"\.[b-z]$", node.name) and not is_named:
            text = "else"
        elif node.transitions[0].startswith("return ") and not is_named:
            text = node.transitions[0]
    if is_start:
        kind += " start"
    if node.condition_interjection:
        kind += " interjection"
    return _Shape(linked.key, kind, heading or ("" if text else node.name), text, list(_fields(node)))


def _kind(node: Node) -> str:
    if node.function:
        return "entry"
    if node.action in CHATS:
        return "chat"
    if node.action.startswith("thought"):
        return "thought"
    if node.action in SCOPES or node.action == "python_function":
        return "python"
    return "branch" if node.action == "transition" else "other"


def _fields(node: Node) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each field that the page shows when the node is selected."""
    given = {"name": node.name} | node.given()
    given.pop("block", None)
    if written := given.pop("shown_as", None):
        given = {"written as": written} | given
    if choices := given.pop("transition_choices", None):
        given["transitions"] = [f"{c} → {t}" for c, t in zip(choices, node.transitions, strict=True)]
    for name, value in given.items():
        yield name, "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _shape_svg(shape: _Shape) -> str:
    (x, y), width, height = shape.box.centre, shape.box.width, shape.box.height
    lines = [(style, line) for style, line in (("heading", shape.heading), ("text", shape.text)) if line]
    texts = "".join(
        f'<text class="{style}" y="{(row - (len(lines) - 1) / 2) * _LINE_HEIGHT:g}">{escape(line)}</text>'
        for row, (style, line) in enumerate(lines)
    )
    fields = "\n".join(f"{name}: {value}" for name, value in shape.fields)
    return (
        f'<g class="node {shape.kind}" data-name="{escape(shape.key)}" transform="translate({x:g} {y:g})" '
        f'tabindex="0" role="button"><rect x="{-width / 2:g}" y="{-height / 2:g}" width="{width:g}" '
        f'height="{height:g}" rx="{14 if shape.kind == "end" else 6}"/>{texts}<title>{escape(fields)}</title></g>'
    )


def _edge_svg(edge: _Edge, numbers: dict[_Shape, int]) -> str:
    arrow = edge.arrow
    first, *rest = (f"{x:g} {y:g}" for x, y in arrow.curve)
    (x, y), (tip_x, tip_y) = arrow.curve[-1], arrow.tip
    angle = math.degrees(math.atan2(tip_y - y, tip_x - x))
    label = ""
    if arrow.label:
        label = (
            f'<text x="{arrow.label.centre[0]:g}" y="{arrow.label.centre[1]:g}">{escape(edge.label)}</text>'
        )
    return (
        f'<g class="edge {edge.kind}" data-ends="{numbers[edge.start]} {numbers[edge.end]}">'
        f'<path d="M{first}C{" ".join(rest)}"/><polygon points="0,0 -10,-3.5 -10,3.5" '
        f'transform="translate({tip_x:g} {tip_y:g}) rotate({angle:.0f})"/>{label}</g>'
    )


def _one_line(text: str, limit: int) -> str:
    return clip(" ".join(text.split()), limit)


def _width(text: str) -> float:
    """Return the width of the text in pixels. East Asian characters are twice as wide as others."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text) * _CHAR_WIDTH
