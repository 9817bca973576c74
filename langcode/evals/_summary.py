"""The statistics of each strategy, and the tables and the bar chart that show them."""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from statistics import fmean
from typing import TYPE_CHECKING

from langcode._support.clear_errors import needs_extra
from langcode.evals._results_file import CODE_SCORES, VALUE_SCORES, TrialKey, TrialSummary

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#999999", "#E69F00", "#0072B2", "#56B4E9", "#009E73", "#CC79A7", "#D55E00", "#F0E442")
_MOST_TELLING = ("right_value", "hidden_tests", "executes")


@dataclass(frozen=True)
class Estimate:
    """The mean of a score, with its standard errors."""

    total: float
    n: int
    mean: float
    se: float
    """The standard error. For scores of 0 and 1, it is sqrt(p * (1 - p) / n)."""
    clustered_se: float
    """The standard error that allows for trials of one question being correlated.

    With one trial for each question, it equals `se`.
    """


def estimate(scores: Sequence[tuple[str, float]]) -> Estimate:
    """Estimate a mean from pairs of a question's id and a score."""
    n = len(scores)
    total = math.fsum(score for _, score in scores)
    mean = total / n
    by_question: defaultdict[str, float] = defaultdict(float)
    for question, score in scores:
        by_question[question] += score - mean
    se = math.hypot(*(score - mean for _, score in scores)) / n
    return Estimate(total, n, mean, se, math.hypot(*by_question.values()) / n)


@dataclass(frozen=True)
class StrategySummary:
    """The scores and costs of one strategy, over all its trials."""

    strategy: str
    trials: int
    failed: int
    scores: dict[str, Estimate]
    gains: dict[str, Estimate]
    """How much higher each score is than the first strategy's, over the trials that both strategies have."""
    costs: dict[str, float | None]
    """The mean calls, tokens and seconds of a trial. Tokens are None if any call did not report them."""


def summarise(all_trials: Mapping[TrialKey, TrialSummary], scorers: Sequence[str]) -> list[StrategySummary]:
    """Summarise each strategy. A trial that failed to run stays in every count, with scores of 0."""
    by_strategy: defaultdict[str, dict[tuple[str, int], TrialSummary]] = defaultdict(dict)
    for (question, trial, strategy), summary in all_trials.items():
        by_strategy[strategy][question, trial] = summary
    first = next(iter(by_strategy.values()), {})
    summaries = []
    for strategy, trials in by_strategy.items():
        scores, gains = {}, {}
        for name in scorers:
            own = {key: summary.scores[name] for key, summary in trials.items() if name in summary.scores}
            paired = [key for key in own if key in first and name in first[key].scores]
            if own:
                scores[name] = estimate([(key[0], score) for key, score in own.items()])
            if paired and trials is not first:
                gains[name] = estimate([(key[0], own[key] - first[key].scores[name]) for key in paired])
        costs = {
            cost: _mean([getattr(summary, cost) for summary in trials.values()])
            for cost in ("calls", "input_tokens", "output_tokens", "seconds")
        }
        failed = sum(summary.error is not None for summary in trials.values())
        summaries.append(StrategySummary(strategy, len(trials), failed, scores, gains, costs))
    return summaries


def _mean(values: list[float]) -> float | None:
    return None if None in values else fmean(values)


def leaders(summaries: Sequence[StrategySummary], score: str) -> list[str]:
    """The strategies with the best mean of a score: the highest, or for "silently_wrong" the lowest.

    If all have the same, there are none.
    """
    means = {each.strategy: each.scores[score].mean for each in summaries if score in each.scores}
    best = (min if score == "silently_wrong" else max)(means.values(), default=0)
    found = [strategy for strategy, mean in means.items() if math.isclose(mean, best)]
    return found if len(found) < len(means) else []


def verdict(summaries: Sequence[StrategySummary]) -> str:
    """Say which strategy did best on the most telling score that the results have. "" for a single strategy."""
    score = next((name for name in _MOST_TELLING if any(name in each.scores for each in summaries)), None)
    if score is None or len(summaries) < 2:
        return ""
    best = leaders(summaries, score)
    return f"Best on {score}: {', '.join(best)}." if best else f"No strategy is ahead on {score}."


@dataclass(frozen=True)
class TextTable:
    """A table of text, which prints itself with aligned columns."""

    header: list[str]
    rows: list[list[str]]
    labels: int
    """The number of columns on the left that hold words. The other columns hold numbers, and align right."""
    marks: dict[int, str] = field(default_factory=dict)
    """A word such as "best" for the rows that a page highlights, by their index."""

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        return "\n".join(
            "  ".join(
                cell.ljust(width) if index < self.labels else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in (self.header, ["-" * width for width in widths], *self.rows)
        )


def _format_cost(name: str, mean: float | None) -> str:
    if mean is None:
        return "unknown"
    return f"{mean:,.0f}" if "tokens" in name else f"{mean:.2f}"


def tables(summaries: Sequence[StrategySummary], scorers: Sequence[str]) -> list[TextTable]:
    """Make a table of scores and a table of costs."""
    if not summaries:
        return []
    header = [
        "score",
        "strategy",
        "count",
        "fraction ± s.e.",
        "clustered",
        f"gain on {summaries[0].strategy}",
    ]
    scores = [
        [
            name,
            each.strategy,
            f"{score.total:g}/{score.n}",
            f"{score.mean:.4f} ± {score.se:.4f}",
            f"± {score.clustered_se:.4f}",
            f"{gain.mean:+.4f} ± {gain.clustered_se:.4f}" if (gain := each.gains.get(name)) else "",
        ]
        for name in scorers
        for each in summaries
        if (score := each.scores.get(name))
    ]
    costs = [
        [each.strategy, str(each.trials), str(each.failed)]
        + [_format_cost(cost, mean) for cost, mean in each.costs.items()]
        for each in summaries
    ]
    # Of the caller's own scores, such as a length, it is not known whether more is better.
    marks = {
        index: "best" if name in (*CODE_SCORES, *VALUE_SCORES) else "highest"
        for index, (name, strategy, *_) in enumerate(scores)
        if strategy in leaders(summaries, name)
    }
    columns = 6 if len(summaries) > 1 else 5
    return [
        TextTable(header[:columns], [row[:columns] for row in scores], labels=2, marks=marks),
        TextTable(
            ["strategy", "trials", "failed to run", "calls", "tokens in", "tokens out", "seconds"], costs, 1
        ),
    ]


if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw_chart(summaries: Sequence[StrategySummary], scorers: Sequence[str]) -> Figure:
    """Draw a group of bars for each score. Scores that are not fractions each get an axis of their own."""
    with needs_extra("evals", "A chart"):
        # pyplot is avoided, because it would choose a backend for the application and keep every figure
        # alive.
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch

    names = [name for name in scorers if any(name in each.scores for each in summaries)]
    fractions = [
        name
        for name in names
        if all(0 <= each.scores[name].mean <= 1 for each in summaries if name in each.scores)
    ]
    panels = [[name] for name in names if name not in fractions]
    if fractions or not panels:
        panels.insert(0, fractions)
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


def _draw_bars(axes: Axes, summaries: Sequence[StrategySummary], names: Sequence[str]) -> None:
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
