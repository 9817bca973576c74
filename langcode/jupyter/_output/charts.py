"""Charts and tables as data, so that a UI can draw its own and a model without vision can read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langcode._support.text import clip

Value = str | float | bool | None

MAX_CHARTS, MAX_SERIES, MAX_POINTS, MAX_ROWS, MAX_COLUMNS = 20, 30, 1_000, 50, 110
_TEXT_CHARS = 200
_SERIES_TOLD, _POINTS_TOLD = 6, 12


@dataclass
class Series:
    """One line, set of bars or group of points in a chart.

    Attributes:
        label: Its name in the legend, or "".
        x: Its values along the horizontal axis: numbers, categories, or dates in ISO 8601. None is a gap.
        y: Its values along the vertical axis.
        points: How many it has in the chart. Past 1,000, `x` and `y` hold an evenly spaced sample.
    """

    label: str
    x: list[Value]
    y: list[Value]
    points: int

    def __str__(self) -> str:
        if self.points > _POINTS_TOLD:
            told = f"{self.points:,} points, x {_span(self.x)}, y {_span(self.y)}"
            told += " in a sample" * (self.points > len(self.x))
        else:
            told = ", ".join(f"({_short(x)}, {_short(y)})" for x, y in zip(self.x, self.y, strict=False))
        return ": ".join(filter(None, [self.label, told]))


@dataclass
class Chart:
    """What one plot shows. `str` describes it in a line.

    Attributes:
        kind: "line", "bar", "scatter", "histogram", "pie", "box", "heatmap", "image" or "other". A Plotly or
            Altair chart of another kind has that library's name for it.
        title: Its title, or "".
        x_label: The name of its horizontal axis, or "".
        y_label: The name of its vertical axis, or "".
        series: Up to 30. It is empty where the values are computed only by a browser.
    """

    kind: str
    title: str
    x_label: str
    y_label: str
    series: list[Series]

    def __str__(self) -> str:
        parts = [f"{self.kind} chart" + f' "{self.title}"' * bool(self.title)]
        parts += [f"{axis}: {label}" for axis, label in (("x", self.x_label), ("y", self.y_label)) if label]
        parts += filter(None, map(str, self.series[:_SERIES_TOLD]))
        parts += [f"and {len(self.series) - _SERIES_TOLD} more series"] * (len(self.series) > _SERIES_TOLD)
        return "; ".join(parts)


@dataclass
class Table:
    """The start of a displayed DataFrame.

    Attributes:
        columns: The names of its first 100 columns, after its index if that holds labels.
        types: The type of each of those.
        rows: Its first 50 rows. Text is cut at 200 characters, and a missing value is None.
        shape: How many rows and columns the whole table has.
    """

    columns: list[str]
    types: list[str]
    rows: list[list[Value]]
    shape: tuple[int, int]


def read_chart(fields: Any) -> Chart:
    """Build a chart, within the limits, from what a kernel sent. Raises if that has another shape."""
    series = [
        Series(
            _text(each["label"]),
            _values(each["x"]),
            _values(each["y"]),
            int(each.get("points", len(each["x"]))),
        )
        for each in fields["series"][:MAX_SERIES]
    ]
    return Chart(
        series=series, **{name: _text(fields[name]) for name in ("kind", "title", "x_label", "y_label")}
    )


def read_table(fields: Any) -> Table:
    """As `read_chart`, for a table."""
    columns, types = ([_text(each) for each in fields[name][:MAX_COLUMNS]] for name in ("columns", "types"))
    rows = [_values(row[:MAX_COLUMNS]) for row in fields["rows"][:MAX_ROWS]]
    return Table(columns, types, rows, (int(fields["shape"][0]), int(fields["shape"][1])))


def _text(value: Any) -> str:
    return clip("" if value is None else str(value), _TEXT_CHARS).encode(errors="backslashreplace").decode()


def _values(values: Sequence[Any]) -> list[Value]:
    if (count := len(values)) > MAX_POINTS:
        values = [values[index * (count - 1) // (MAX_POINTS - 1)] for index in range(MAX_POINTS)]
    return [_value(each) for each in values]


def _value(value: Any) -> Value:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, int | float | None) else _text(value)


def _short(value: Value) -> str:
    return f"{value:.6g}" if isinstance(value, float) else clip(str(value), 40)


def _span(values: list[Value]) -> str:
    numbers = [each for each in values if isinstance(each, int | float)]
    ends: Sequence[Value] = sorted(numbers) or [each for each in values if each is not None] or [None]
    return f"from {_short(ends[0])} to {_short(ends[-1])}"
