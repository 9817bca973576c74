"""Tells the lines of a matplotlib subplot that show data from those that only help, such as error bars."""

from __future__ import annotations

import functools
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from .values import sample

_DIGITS = 9
"""Positions that agree to this many decimals are the same."""


def data_lines(axes: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each line that is a series of its own, with the object that holds its label."""
    containers = sys.modules["matplotlib.container"]
    owners, helpers = {}, set()
    for each in axes.containers:
        if isinstance(each, containers.ErrorbarContainer):
            line, caps, _ = each.lines
            owners[line] = each
            helpers.update(caps)
        elif isinstance(each, containers.StemContainer):
            owners[each.markerline] = each
            helpers.add(each.baseline)
    lines = [line for line in axes.lines if line not in helpers and _shows_points(line, axes)]
    marks = _Marks(axes, lines)
    for line in lines:
        is_named = not str(line.get_label()).startswith("_")
        if line in owners or is_named or not marks.has_error_bar(line):
            yield line, line if is_named else owners.get(line, line)


def _shows_points(line: Any, axes: Any) -> bool:
    """False for an `axhline`, for a line that only stands in a legend, and for one that cannot be seen."""
    has_ink = line.get_linestyle() != "None" or _has_markers(line)
    return bool(
        has_ink and line.get_visible() and line.get_transform() == axes.transData and len(line.get_xydata())
    )


def _has_markers(line: Any) -> bool:
    return str(line.get_marker()).strip().lower() not in ("", "none")


def _as_strokes(line: Any) -> list[tuple[Any, ...]]:
    """Return the ways to read a line as one upright or level stroke. A line of no length is both.

    Each is the axis on which the stroke has one position (0 for x), that position, and the stroke's two ends.
    """
    points = line.get_xydata()
    if len(points) == 8 and math.isnan(points[2].sum()) and math.isnan(points[5].sum()):
        points = points[3:5]  # seaborn draws a cap, a gap, the stroke, a gap and the other cap.
    if len(points) != 2 or _has_markers(line):
        return []
    return [
        (axis, round(float(points[0][axis]), _DIGITS), *sorted(points[:, 1 - axis]))
        for axis in (0, 1)
        if points[0][axis] == points[1][axis]
    ]


class _Marks:
    """The bars and points of a subplot. seaborn draws their error bars as ordinary lines, known only by position."""

    def __init__(self, axes: Any, lines: list[Any]) -> None:
        self._axes, self._lines = axes, lines

    def has_error_bar(self, line: Any) -> bool:
        """Whether the line is a stroke along the middle of a bar, or through a point of another series."""
        # The error of a single value has NaN for its ends, so that no point is outside them.
        return any(
            (axis, place) in self._bars
            or any(not (value < low or value > high) for value in self._points.get((axis, place), ()))
            for axis, place, low, high in _as_strokes(line)
        )

    @functools.cached_property
    def _bars(self) -> set[tuple[int, float]]:
        """The axis that each bar stands on, and the position of its middle."""
        middles = set()
        for bars in self._axes.containers:
            if isinstance(bars, sys.modules["matplotlib.container"].BarContainer):
                axis = int(getattr(bars, "orientation", None) == "horizontal")
                for bar in bars:
                    middle = bar.get_xy()[axis] + (bar.get_height() if axis else bar.get_width()) / 2
                    middles.add((axis, round(float(middle), _DIGITS)))
        return middles

    @functools.cached_property
    def _points(self) -> dict[tuple[int, float], list[float]]:
        """For an axis and a position on it, the other coordinate of each point that is there."""
        scattered = sys.modules["matplotlib.collections"].PathCollection
        groups = [each.get_offsets() for each in self._axes.collections if isinstance(each, scattered)]
        groups += [line.get_xydata() for line in self._lines if not _as_strokes(line)]
        points = defaultdict(list)
        for group in groups:
            for x, y in sample(sys.modules["numpy"].asarray(group)):
                points[0, round(float(x), _DIGITS)].append(y)
                points[1, round(float(y), _DIGITS)].append(x)
        return points
