"""Charts and tables as data, so that a UI can draw them itself and a model without vision can read them.

For matplotlib figures and DataFrames, the kernel puts the data in the display's metadata, under "langcode"
(`_kernel/drawing/`). A Plotly or Altair display is already JSON, and its data is extracted here.

A kernel can send anything. So sizes are limited again here, and malformed data gives no chart instead of an
error.
"""

from __future__ import annotations

import base64
import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from langcode._support.text import clip

Value = str | float | bool | None

MAX_CHARTS, MAX_SERIES, MAX_POINTS, MAX_ROWS, MAX_COLUMNS = 20, 30, 1_000, 50, 110
_TEXT_CHARS = 200
_SERIES_LISTED, _POINTS_LISTED = 6, 12
"""How many series `str(chart)` lists, and the most points that `str(series)` lists one by one."""

_PLOTLY, _VEGA_LITE = "application/vnd.plotly.v1+json", "application/vnd.vegalite."
_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)
_TYPE_CODES: dict[str, Any] = dict(
    zip(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), "bBhHiIfd", strict=True)
)
"""The `struct` code for each of Plotly's names for an array's type."""
_VEGA_HELPERS = ("errorbar", "errorband", "text")
"""Marks that only add to another layer's data, when there is such a layer."""
_VEGA_ROWS = 20_000
"""A chart with more rows gets no series, because grouping blocks the one thread that reads from all kernels."""
_AGGREGATES: dict[str, Callable[[list[Any]], Any]] = {
    "count": len,
    "sum": sum,
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "average": statistics.fmean,
    "median": statistics.median,
}


@dataclass
class Series:
    """One line, set of bars or group of points in a chart.

    Attributes:
        label: The name in the legend, or "".
        x: The values along the horizontal axis: numbers, categories, or dates in ISO 8601. None is a gap.
        y: The values along the vertical axis.
        points: How many points the chart shows. Past 1,000, `x` and `y` hold an evenly spaced sample.
    """

    label: str
    x: list[Value]
    y: list[Value]
    points: int

    def __str__(self) -> str:
        if self.points > _POINTS_LISTED:
            text = f"{self.points:,} points, x {_describe_range(self.x)}, y {_describe_range(self.y)}"
            if self.points > len(self.x):
                text += " in a sample"
        else:
            text = ", ".join(
                f"({_describe_value(x)}, {_describe_value(y)})" for x, y in zip(self.x, self.y, strict=False)
            )
        return ": ".join(filter(None, [self.label, text]))


@dataclass
class Chart:
    """What one plot shows. `str(chart)` describes it in one line.

    Attributes:
        kind: "line", "bar", "scatter", "histogram", "pie", "box", "heatmap", "image" or "other". A Plotly or
            Altair chart of another kind has that library's name for it.
        title: The title, or "".
        x_label: The name of the horizontal axis, or "".
        y_label: The name of the vertical axis, or "".
        series: Up to 30 series. There are none if a browser would compute the values, as it does for the bins
            of a Plotly histogram.
    """

    kind: str
    title: str
    x_label: str
    y_label: str
    series: list[Series]

    def __str__(self) -> str:
        parts = [f'{self.kind} chart "{self.title}"' if self.title else f"{self.kind} chart"]
        parts += [f"{axis}: {label}" for axis, label in (("x", self.x_label), ("y", self.y_label)) if label]
        parts += filter(None, map(str, self.series[:_SERIES_LISTED]))
        if len(self.series) > _SERIES_LISTED:
            parts.append(f"and {len(self.series) - _SERIES_LISTED} more series")
        return "; ".join(parts)


@dataclass
class Table:
    """The first rows of a displayed DataFrame.

    Attributes:
        columns: The names of the first 100 columns. The index comes before them, unless it is only row numbers.
        types: The type of each of those columns.
        rows: The first 50 rows. Text is cut at 200 characters, and a missing value is None.
        shape: How many rows and columns the whole DataFrame has.
    """

    columns: list[str]
    types: list[str]
    rows: list[list[Value]]
    shape: tuple[int, int]


def read_chart(fields: Any) -> Chart:
    """Build a `Chart` from a dict of its fields, cut to the size limits. Raises if the dict is malformed."""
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
    """Build a `Table` from a dict of its fields, cut to the size limits. Raises if the dict is malformed."""
    columns, types = ([_text(each) for each in fields[name][:MAX_COLUMNS]] for name in ("columns", "types"))
    rows = [_values(row[:MAX_COLUMNS]) for row in fields["rows"][:MAX_ROWS]]
    return Table(columns, types, rows, (int(fields["shape"][0]), int(fields["shape"][1])))


def _text(value: Any) -> str:
    return clip("" if value is None else str(value), _TEXT_CHARS).encode(errors="backslashreplace").decode()


def _values(values: Sequence[Any]) -> list[Value]:
    """Convert a list of values. Past `MAX_POINTS`, take an evenly spaced sample with the first and the last."""
    if (count := len(values)) > MAX_POINTS:
        values = [values[index * (count - 1) // (MAX_POINTS - 1)] for index in range(MAX_POINTS)]
    return [_value(each) for each in values]


def _value(value: Any) -> Value:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, int | float | None) else _text(value)


def _describe_value(value: Value) -> str:
    return f"{value:.6g}" if isinstance(value, float) else clip(str(value), 40)


def _describe_range(values: list[Value]) -> str:
    numbers = [each for each in values if isinstance(each, int | float)]
    ends: Sequence[Value] = sorted(numbers) or [each for each in values if each is not None] or [None]
    return f"from {_describe_value(ends[0])} to {_describe_value(ends[-1])}"


def specification_in(data: dict[str, Any]) -> Any:
    """Return the JSON of the Plotly or Vega-Lite chart in a MIME bundle, or None if it has neither."""
    return next((form for mime, form in data.items() if mime.startswith((_PLOTLY, _VEGA_LITE))), None)


def charts_in(data: dict[str, Any], metadata: dict[str, Any]) -> list[Chart]:
    """Return the charts in a display. The list is empty if the display has none, or is malformed."""
    with contextlib.suppress(*_MALFORMED):
        if (specification := specification_in(data)) is None:
            found = iter(metadata["langcode"]["charts"])
        else:
            found = (
                _plotly_charts(specification)
                if _PLOTLY in data
                else _vega_lite_charts(specification, specification)
            )
        return [read_chart(fields) for fields, _ in zip(found, range(MAX_CHARTS), strict=False)]
    return []


def table_in(metadata: dict[str, Any]) -> Table | None:
    """Return the table that a display's metadata describes, or None."""
    with contextlib.suppress(*_MALFORMED):
        return read_table(metadata["langcode"]["table"])
    return None


def saved_name_in(metadata: dict[str, Any]) -> str | None:
    """Return the path of the picture's file, if the picture is displayed because the cell saved it."""
    with contextlib.suppress(*_MALFORMED):
        return str(metadata["langcode"]["saved_as"])
    return None


def _title(owner: Any) -> Any:
    title = owner.get("title")
    return title.get("text") if isinstance(title, dict) else title


def _plotly_charts(figure: Any) -> Iterator[dict[str, Any]]:
    """Yield the fields of a `Chart` for each subplot of a Plotly figure."""
    layout, subplots = figure.get("layout", {}), defaultdict(list)
    for trace in figure["data"][: MAX_CHARTS * MAX_SERIES]:
        subplots[trace.get("xaxis", "x"), trace.get("yaxis", "y")].append(trace)
    for (x_axis, y_axis), traces in subplots.items():
        kind = traces[0].get("type", "scatter").removesuffix("gl")
        yield {
            "kind": "line" if kind == "scatter" and "lines" in traces[0].get("mode", "lines") else kind,
            "title": _title(layout),
            "x_label": _title(layout.get(f"xaxis{x_axis[1:]}", {})),
            "y_label": _title(layout.get(f"yaxis{y_axis[1:]}", {})),
            # The bins of a histogram and the quartiles of a box are computed by the browser.
            "series": []
            if kind in ("histogram", "box", "violin")
            else list(filter(None, map(_plotly_series, traces))),
        }


def _plotly_series(trace: Any) -> dict[str, Any] | None:
    x, y = (
        _plotly_array(trace.get("x", trace.get("labels"))),
        _plotly_array(trace.get("y", trace.get("values"))),
    )
    if "z" in trace or not (len(x) or len(y)):
        return None
    return {
        "label": trace.get("name"),
        "x": x if len(x) else range(len(y)),
        "y": y if len(y) else range(len(x)),
    }


def _plotly_array(values: Any) -> Sequence[Any]:
    if isinstance(values, dict):  # Plotly sends a NumPy array as its bytes, in base64.
        numbers: Any = memoryview(base64.b64decode(values["bdata"])).cast(_TYPE_CODES[values["dtype"]])
        return numbers  # type: ignore[no-any-return]
    return values or ()


def _mark(view: Any) -> Any:
    mark = view.get("mark")
    return mark["type"] if isinstance(mark, dict) else mark


def _vega_lite_charts(view: Any, top: Any) -> Iterator[dict[str, Any]]:
    """Yield the fields of a `Chart` for each mark in a Vega-Lite view, and in the views nested in it.

    `top` is the whole specification, which holds the named data sets.
    """
    inherited = {key: view[key] for key in ("data", "title", "transform", "encoding") if key in view}
    layers = view.get("layer", ())
    for part in (
        *([layer for layer in layers if _mark(layer) not in _VEGA_HELPERS] or layers),
        *view.get("hconcat", ()),
        *view.get("vconcat", ()),
        *view.get("concat", ()),
    ):
        yield from _vega_lite_charts(inherited | part, top)
    if "spec" in view:
        yield from _vega_lite_charts(inherited | view["spec"], top)
    if "mark" in view:
        mark, encoding = _mark(view), view.get("encoding", {})
        x, y, colour = (encoding.get(channel, {}) for channel in ("x", "y", "color"))
        if mark == "arc":
            x, y, colour = colour, encoding.get("theta", {}), {}
        rows = view.get("data", {}).get("values") or top.get("datasets", {}).get(
            view.get("data", {}).get("name")
        )
        is_plain = "transform" not in view and not any(each.keys() & {"bin", "timeUnit"} for each in (x, y))
        kinds = {"point": "scatter", "circle": "scatter", "arc": "pie", "boxplot": "box", "rect": "heatmap"}
        yield {
            "kind": "histogram"
            if mark == "bar" and (x.get("bin") or y.get("bin"))
            else kinds.get(mark, mark),
            "title": _title(view),
            "x_label": _title(x) or x.get("field") or x.get("aggregate"),
            "y_label": _title(y) or y.get("field") or y.get("aggregate"),
            "series": _vega_lite_series(rows, x, y, colour)
            if is_plain and rows and len(rows) <= _VEGA_ROWS
            else [],
        }


def _vega_lite_series(rows: list[Any], x: Any, y: Any, colour: Any) -> list[dict[str, Any]]:
    """Split rows into a series for each colour. `x`, `y` and `colour` are the view's encoding channels."""
    if "aggregate" in x and "aggregate" not in y:
        return [each | {"x": each["y"], "y": each["x"]} for each in _vega_lite_series(rows, y, x, colour)]
    aggregate = _AGGREGATES.get(str(y.get("aggregate")))
    if "field" not in x or "aggregate" in x or (aggregate is None and ("aggregate" in y or "field" not in y)):
        return []
    groups = defaultdict(list)
    for row in rows:
        label = row.get(colour.get("field")) if colour.get("type") != "quantitative" else None
        groups[label].append((row.get(x["field"]), row.get(y.get("field"))))
    series = []
    for label, points in list(groups.items())[:MAX_SERIES]:
        if aggregate is not None:
            values = defaultdict(list)
            for place, value in points:
                if value is not None or aggregate is len:
                    values[place].append(value)
            points = [(place, aggregate(each)) for place, each in values.items()]
        series.append(
            {"label": label, "x": [point[0] for point in points], "y": [point[1] for point in points]}
        )
    return series
