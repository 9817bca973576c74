"""Reads the data of a matplotlib figure, as the fields of `Chart`. This covers seaborn's and pandas' plots too."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .helper_lines import data_lines
from .values import MAX_POINTS, plain, sample

MAX_CHARTS, MAX_SERIES = 20, 30
_QUARTILES = {"min": "whislo", "q1": "q1", "median": "med", "q3": "q3", "max": "whishi"}

Series = dict[str, Any]


def install() -> None:
    """Patch matplotlib to record a box plot's quartiles as it is drawn. Later it is only a set of lines."""
    axes_class = sys.modules["matplotlib.axes"].Axes
    draw_boxes = axes_class.bxp

    @functools.wraps(draw_boxes)
    def note_and_draw(axes: Any, bxpstats: Any, positions: Any = None, *args: Any, **kwargs: Any) -> Any:
        drawn = draw_boxes(axes, bxpstats, positions, *args, **kwargs)
        places = range(1, len(bxpstats) + 1) if positions is None else positions
        for line, place, statistics in zip(drawn["medians"], places, bxpstats):
            line.langcode_box = place, [statistics[key] for key in _QUARTILES.values()]
        return drawn

    axes_class.bxp = note_and_draw


def describe_figure(figure: Any) -> list[dict[str, Any]]:
    """Return the fields of a `Chart` for each subplot that has data."""
    charts = []
    plots = [axes for axes in figure.axes if axes.has_data() and axes.get_label() != "<colorbar>"]
    for axes in plots[:MAX_CHARTS]:
        titles = [axes.get_title(place) for place in ("center", "left", "right")]
        title = next(filter(None, titles), getattr(figure, "get_suptitle", str)())
        kind, series = "other", list[Series]()
        # If an unusual plot cannot be read, it is still shown, without data.
        with contextlib.suppress(Exception):
            kind, series = _AxesReader(axes).read()
        labels = {"title": title, "x_label": axes.get_xlabel(), "y_label": axes.get_ylabel()}
        charts.append(
            {"kind": kind, "series": series[:MAX_SERIES], **{k: plain(v) for k, v in labels.items()}}
        )
    return charts


def _hex_colour(colour: Any) -> str:
    return str(sys.modules["matplotlib.colors"].to_hex(colour))


def _has_class(artist: Any, kind: str) -> bool:
    """Whether an object has a class or a base class of this name. Comparing names avoids importing the class."""
    return any(each.__name__ == kind for each in type(artist).__mro__)


def _value_reader(axis: Any, *, rounding: bool) -> Callable[[Any], Any]:
    """Return a function that turns a position on this axis into what it stands for: a category, a date or a number.

    Grouped bars and boxes stand beside their category's tick, at 0.8 and 1.2 for the tick at 1, say. With
    `rounding`, such a position gives the nearest tick's label. Without it, tick labels are used only if the
    axis itself is one of categories.
    """
    converter = type(axis.get_converter() if hasattr(axis, "get_converter") else axis.converter).__name__
    if converter in ("_SwitchableDateConverter", "DateConverter", "DatetimeConverter"):
        return lambda place: plain(sys.modules["matplotlib.dates"].num2date(place))
    if converter == "PeriodConverter" and getattr(axis, "freq", None) is not None:
        period = sys.modules["pandas"].Period
        return lambda place: plain(period(ordinal=round(place), freq=axis.freq).start_time)
    if converter == "StrCategoryConverter" or (
        rounding and _has_class(axis.get_major_locator(), "FixedLocator")
    ):
        places, formatter = axis.get_majorticklocs(), axis.get_major_formatter()
        labels = dict(zip(places, formatter.format_ticks(places)))
        if not _has_class(formatter, "ScalarFormatter") and all(
            at == round(at) for at in places if labels[at]
        ):
            return lambda place: plain(labels.get(round(place)) or place)
    return plain


class _AxesReader:
    """Reads the series of one subplot."""

    def __init__(self, axes: Any) -> None:
        self._axes = axes
        self._x, self._y = (_value_reader(axis, rounding=False) for axis in (axes.xaxis, axes.yaxis))
        self._x_name, self._y_name = (_value_reader(axis, rounding=True) for axis in (axes.xaxis, axes.yaxis))
        self._legend: dict[str, str] = {}
        """The legend's labels, by colour. seaborn labels only its legend, so a series is matched to it by colour."""
        for legend in filter(None, [axes.get_legend(), *axes.figure.legends]):
            for handle, text in zip(getattr(legend, "legend_handles", ()), legend.get_texts()):
                with contextlib.suppress(Exception):
                    colour = (
                        handle.get_facecolor() if hasattr(handle, "get_facecolor") else handle.get_color()
                    )
                    self._legend.setdefault(_hex_colour(colour), text.get_text())

    def read(self) -> tuple[str, list[Series]]:
        """Return the kind of chart, and its series. A mixed plot has the kind of its first series."""
        if boxes := [line.langcode_box for line in self._axes.lines if hasattr(line, "langcode_box")]:
            name = self._y_name if self._x_name is plain else self._x_name
            return "box", [
                self._series(str(name(place)), list(_QUARTILES), statistics) for place, statistics in boxes
            ]
        found = [*self._bars(), *self._pie(), *self._grids(), *self._points(), *self._lines()]
        return found[0][0] if found else "other", [series for _, series in found]

    def _series(self, label: str, x: Any, y: Any, read: tuple[Any, Any] = (plain, plain)) -> Series:
        """Return the fields of a `Series`. `read` has the two functions that convert x and y positions to values."""

        def values(each: Any, read_number: Any) -> list[Any]:
            return [read_number(v) if isinstance(plain(v), (int, float)) else plain(v) for v in sample(each)]

        return {"label": plain(label), "x": values(x, read[0]), "y": values(y, read[1]), "points": len(x)}

    def _label(self, artist: Any, colour: Any) -> str:
        label = str(artist.get_label() or "_")
        return self._legend.get(_hex_colour(colour), "") if label.startswith("_") else label

    def _lines(self) -> Iterator[tuple[str, Series]]:
        for line, labelled in itertools.islice(data_lines(self._axes), MAX_SERIES):
            kind = "scatter" if line.get_linestyle() == "None" else "line"
            label = self._label(labelled, line.get_color())
            x = line.get_xdata()
            if type(next(iter(x))).__name__ == "Period":  # pandas 2 draws regular dates as periods.
                x = line.get_xdata(orig=False)
            # pandas draws an index of text at 0, 1, 2 and so on, and only labels the ticks.
            is_zero_to_n = len(x) <= MAX_POINTS and [plain(each) for each in x] == list(range(len(x)))
            names = [self._x_name(place) for place in x] if is_zero_to_n else [None]
            x = names if all(isinstance(name, str) and name for name in names) else x
            yield kind, self._series(label, x, line.get_ydata(), (self._x, self._y))

    def _bars(self) -> Iterator[tuple[str, Series]]:
        for bars in self._axes.containers:
            if _has_class(bars, "BarContainer") and len(bars):
                boxes = [(bar.get_x(), bar.get_y(), bar.get_width(), bar.get_height()) for bar in bars]
                is_horizontal = getattr(bars, "orientation", None) == "horizontal"
                boxes = [(y, x, height, width) for x, y, width, height in boxes] if is_horizontal else boxes
                name = self._y_name if is_horizontal else self._x_name
                are_touching = all(
                    abs(a[0] + a[2] - b[0]) <= 1e-6 * abs(a[2]) for a, b in zip(boxes, boxes[1:])
                )
                kind = "histogram" if are_touching and len(boxes) > 1 and name is plain else "bar"
                places, sizes = [round(box[0] + box[2] / 2, 12) for box in boxes], [box[3] for box in boxes]
                label = self._label(bars, bars[0].get_facecolor())
                arguments = (
                    (sizes, places, (plain, name)) if is_horizontal else (places, sizes, (name, plain))
                )
                yield kind, self._series(label, *arguments)

    def _pie(self) -> Iterator[tuple[str, Series]]:
        if wedges := [patch for patch in self._axes.patches if _has_class(patch, "Wedge")]:
            shares = [round(float(wedge.theta2 - wedge.theta1) / 360, 6) for wedge in wedges]
            yield "pie", self._series("", [wedge.get_label() for wedge in wedges], shares)

    def _points(self) -> Iterator[tuple[str, Series]]:
        """Yield a series for each set of scattered points. Points of several colours are split by the legend."""
        for points in self._axes.collections[: 10 * MAX_SERIES]:
            if _has_class(points, "PathCollection") and len(offsets := points.get_offsets()):
                colours, groups = points.get_facecolors(), [(self._label(points, "none"), offsets)]
                if len(colours) == 1:
                    groups = [(self._label(points, colours[0]), offsets)]
                elif len(colours) == len(offsets) and self._legend:
                    to_rgb = sys.modules["matplotlib.colors"].to_rgb
                    masks = {
                        label: abs(colours[:, :3] - to_rgb(c)).max(1) < 0.003
                        for c, label in self._legend.items()
                    }
                    if sum(mask.sum() for mask in masks.values()) == len(offsets):
                        groups = [(label, offsets[mask]) for label, mask in masks.items() if mask.any()]
                for label, group in groups:
                    yield "scatter", self._series(label, group[:, 0], group[:, 1], (self._x, self._y))

    def _grids(self) -> Iterator[tuple[str, Series]]:
        """Yield a series for each row of a small grid of values. A large grid counts as an image."""
        for grid in [
            *self._axes.images,
            *(each for each in self._axes.collections if _has_class(each, "QuadMesh")),
        ]:
            values = grid.get_array()
            if values.ndim != 2 or max(values.shape) > MAX_SERIES:
                yield "image", self._series(" x ".join(map(str, values.shape)), [], [])
                continue
            names = [
                [label.get_text() for label in labels] if len(labels) == count else list(range(count))
                for labels, count in zip(
                    (self._axes.get_yticklabels(), self._axes.get_xticklabels()), values.shape
                )
            ]
            for name, row in zip(names[0], values):
                yield "heatmap", self._series(str(name), names[1], row)
