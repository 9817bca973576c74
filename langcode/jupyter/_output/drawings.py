"""The charts and tables in a display: from a kernel's own description, or from Plotly's or Vega-Lite's JSON."""

from __future__ import annotations

import base64
import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from langcode.jupyter._output.charts import MAX_CHARTS, MAX_SERIES, Chart, Table, read_chart, read_table

_PLOTLY, _VEGA_LITE = "application/vnd.plotly.v1+json", "application/vnd.vegalite."
_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)
_TYPE_CODES: dict[str, Any] = dict(
    zip(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), "bBhHiIfd", strict=True)
)
_VEGA_ROWS = 20_000
"""Only so many are grouped, since that happens on the thread that reads every kernel."""
_AGGREGATES: dict[str, Callable[[list[Any]], Any]] = {
    "count": len,
    "sum": sum,
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "average": statistics.fmean,
    "median": statistics.median,
}


def specification_in(data: dict[str, Any]) -> Any:
    """The JSON of a Plotly or Vega-Lite chart, if the display is one."""
    return next((form for mime, form in data.items() if mime.startswith((_PLOTLY, _VEGA_LITE))), None)


def charts_in(data: dict[str, Any], metadata: dict[str, Any]) -> list[Chart]:
    """A kernel may send anything, and what is malformed has no charts."""
    with contextlib.suppress(*_MALFORMED):
        if (specification := specification_in(data)) is None:
            found = iter(metadata["langcode"]["charts"])
        else:
            found = _plotly(specification) if _PLOTLY in data else _vega_lite(specification, specification)
        return [read_chart(fields) for fields, _ in zip(found, range(MAX_CHARTS), strict=False)]
    return []


def table_in(metadata: dict[str, Any]) -> Table | None:
    with contextlib.suppress(*_MALFORMED):
        return read_table(metadata["langcode"]["table"])
    return None


def saved_name_in(metadata: dict[str, Any]) -> str | None:
    """The file that the picture was saved in, if that is how it came to be shown."""
    with contextlib.suppress(*_MALFORMED):
        return str(metadata["langcode"]["saved_as"])
    return None


def _title(owner: Any) -> Any:
    title = owner.get("title")
    return title.get("text") if isinstance(title, dict) else title


def _plotly(figure: Any) -> Iterator[dict[str, Any]]:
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
            else list(filter(None, map(_trace, traces))),
        }


def _trace(trace: Any) -> dict[str, Any] | None:
    x, y = _array(trace.get("x", trace.get("labels"))), _array(trace.get("y", trace.get("values")))
    if "z" in trace or not (len(x) or len(y)):
        return None
    return {
        "label": trace.get("name"),
        "x": x if len(x) else range(len(y)),
        "y": y if len(y) else range(len(x)),
    }


def _array(values: Any) -> Sequence[Any]:
    if isinstance(values, dict):  # A NumPy array, as its bytes.
        numbers: Any = memoryview(base64.b64decode(values["bdata"])).cast(_TYPE_CODES[values["dtype"]])
        return numbers  # type: ignore[no-any-return]
    return values or ()


def _vega_lite(view: Any, top: Any) -> Iterator[dict[str, Any]]:
    inherited = {key: view[key] for key in ("data", "title", "transform", "encoding") if key in view}
    for part in (
        *view.get("layer", ()),
        *view.get("hconcat", ()),
        *view.get("vconcat", ()),
        *view.get("concat", ()),
    ):
        yield from _vega_lite(inherited | part, top)
    if "spec" in view:
        yield from _vega_lite(inherited | view["spec"], top)
    if "mark" in view:
        mark, encoding = view["mark"], view.get("encoding", {})
        mark = mark["type"] if isinstance(mark, dict) else mark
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
            "series": _vega_series(rows, x, y, colour)
            if is_plain and rows and len(rows) <= _VEGA_ROWS
            else [],
        }


def _vega_series(rows: list[Any], x: Any, y: Any, colour: Any) -> list[dict[str, Any]]:
    if "aggregate" in x and "aggregate" not in y:
        return [each | {"x": each["y"], "y": each["x"]} for each in _vega_series(rows, y, x, colour)]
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
