"""The bar chart: a group for each score, and a bar in it for each strategy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from langcode._extras import needs_extra
from langcode.evals._summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#999999", "#E69F00", "#0072B2", "#56B4E9", "#009E73", "#CC79A7", "#D55E00", "#F0E442")


def draw(summaries: Sequence[Summary], scorers: Sequence[str]) -> Figure:
    with needs_extra("evals", "A chart"):
        # Not through pyplot, which would choose a backend for the application and keep every figure.
        from matplotlib.figure import Figure

    names = [name for name in scorers if any(name in each.scores for each in summaries)]
    figure = Figure(
        figsize=(max(5, 1.5 + 0.55 * len(names) * (len(summaries) + 0.5)), 3.8), layout="constrained"
    )
    axes = figure.subplots()
    width = 0.84 / max(len(summaries), 1)
    groups: list[Any] = []
    for index, each in enumerate(summaries):
        places = [group for group, name in enumerate(names) if name in each.scores]
        scores = [each.scores[names[group]] for group in places]
        bars = axes.bar(
            [group - 0.42 + (index + 0.5) * width for group in places],
            [score.mean for score in scores],
            width * 0.92,
            yerr=[score.clustered_se for score in scores],
            capsize=3,
            color=_COLOURS[index % len(_COLOURS)],
        )
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        groups.append(bars)
    axes.set_xticks(range(len(names)), names, parse_math=False)
    axes.set_ylabel("fraction ± s.e., clustered by question")
    axes.set_ylim(top=max(1.08, axes.get_ylim()[1]))
    axes.spines[["top", "right"]].set_visible(False)
    labels = [each.strategy.replace("$", r"\$") for each in summaries]
    figure.legend(groups, labels, loc="outside upper center", ncols=4, frameon=False)
    return figure
