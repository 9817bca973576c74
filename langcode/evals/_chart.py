"""The bar chart of an evaluation's scores."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

from langcode._support.extras import needs_extra
from langcode.evals._summary import Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#999999", "#E69F00", "#0072B2", "#56B4E9", "#009E73", "#CC79A7", "#D55E00", "#F0E442")


def draw(summaries: Sequence[Summary], scorers: Sequence[str]) -> Figure:
    """Draw a group of bars for each score. Scores that are not fractions each get an axis of their own."""
    with needs_extra("evals", "A chart"):
        # Not through pyplot, which would choose a backend for the application and keep every figure.
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch

    names = [name for name in scorers if any(name in each.scores for each in summaries)]
    fractions = [
        name
        for name in names
        if all(0 <= each.scores[name].mean <= 1 for each in summaries if name in each.scores)
    ]
    panels = [fractions] * bool(fractions or not names) + [[name] for name in names if name not in fractions]
    group_inches = max(1.2, 0.45 * (len(summaries) + 0.5))
    inches = max(5, 0.9 * len(panels) + group_inches * len(names))
    labels = [textwrap.fill(each.strategy, 40).replace("$", r"\$") for each in summaries]
    longest = max((len(line) for label in labels for line in label.split("\n")), default=0)
    columns = max(1, int(inches / (0.8 + 0.1 * longest)))
    figure = Figure(figsize=(inches, 3.6 + 0.25 * len(labels) / columns), layout="constrained")
    grid = figure.subplots(ncols=len(panels), squeeze=False, width_ratios=[len(each) or 1 for each in panels])
    for axes, panel in zip(grid[0], panels, strict=True):
        _draw_bars(axes, summaries, panel)
        axes.set_ylabel(f"{'fraction' if panel is fractions else 'mean'} ± s.e., clustered by question")
        if panel is fractions:
            axes.set_ylim(top=max(1.08, axes.get_ylim()[1]))
    keys = [Patch(color=colour) for colour, _ in zip(cycle(_COLOURS), labels)]
    figure.legend(keys, labels, loc="outside upper center", ncols=columns, frameon=False)
    return figure


def _draw_bars(axes: Axes, summaries: Sequence[Summary], names: Sequence[str]) -> None:
    width = 0.84 / max(len(summaries), 1)
    for index, (each, colour) in enumerate(zip(summaries, cycle(_COLOURS))):
        places = [group for group, name in enumerate(names) if name in each.scores]
        scores = [each.scores[names[group]] for group in places]
        bars = axes.bar(
            [group - 0.42 + (index + 0.5) * width for group in places],
            [score.mean for score in scores],
            width * 0.92,
            yerr=[score.clustered_se for score in scores],
            capsize=3,
            color=colour,
        )
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_xticks(range(len(names)), [textwrap.fill(name, 14) for name in names], parse_math=False)
    axes.margins(y=0.08)
    axes.spines[["top", "right"]].set_visible(False)
