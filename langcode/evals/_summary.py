"""An evaluation's figures, a strategy at a time, and their table."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from langcode.evals._journal import TrialSummary
from langcode.evals._trial import Key


@dataclass(frozen=True)
class Estimate:
    """The mean of a score, with its standard errors."""

    total: float
    n: int
    mean: float
    se: float
    """For scores of 0 and 1, this is sqrt(p * (1 - p) / n)."""
    clustered_se: float
    """Allows for trials of one question going the same way. With one trial each, it equals `se`."""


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
class Summary:
    """The figures of one strategy."""

    strategy: str
    trials: int
    failed: int
    scores: dict[str, Estimate]
    gains: dict[str, Estimate]
    """Each score less the first strategy's, over the trials that both have."""
    costs: dict[str, float | None]
    """Means for a trial. Tokens are unknown if any call's were."""


def summarise(entries: Mapping[Key, TrialSummary], scorers: Sequence[str]) -> list[Summary]:
    """Summarise each strategy. A trial that failed to run stays in every count, with scores of 0."""
    by_strategy: defaultdict[str, dict[tuple[str, int], TrialSummary]] = defaultdict(dict)
    for (question, trial, strategy), entry in entries.items():
        by_strategy[strategy][question, trial] = entry
    first = next(iter(by_strategy.values()), {})
    summaries = []
    for strategy, trials in by_strategy.items():
        scores, gains = {}, {}
        for name in scorers:
            own = {key: entry.scores[name] for key, entry in trials.items() if name in entry.scores}
            paired = [key for key in own if key in first and name in first[key].scores]
            if own:
                scores[name] = estimate([(key[0], score) for key, score in own.items()])
            if paired and trials is not first:
                gains[name] = estimate([(key[0], own[key] - first[key].scores[name]) for key in paired])
        costs = {
            cost: _mean([getattr(entry, cost) for entry in trials.values()])
            for cost in ("calls", "input_tokens", "output_tokens", "seconds")
        }
        failed = sum(entry.error is not None for entry in trials.values())
        summaries.append(Summary(strategy, len(trials), failed, scores, gains, costs))
    return summaries


def _mean(values: list[float]) -> float | None:
    return None if None in values else fmean(values)


@dataclass(frozen=True)
class TextTable:
    """A table of text, which prints itself with aligned columns."""

    header: list[str]
    rows: list[list[str]]
    labels: int
    """How many columns on the left hold words. The rest hold figures."""

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        return "\n".join(
            "  ".join(
                cell.ljust(width) if index < self.labels else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in (self.header, ["-" * width for width in widths], *self.rows)
        )


def tables(summaries: Sequence[Summary], scorers: Sequence[str]) -> list[TextTable]:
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
        + [
            "unknown" if mean is None else f"{mean:,.0f}" if "tokens" in cost else f"{mean:.2f}"
            for cost, mean in each.costs.items()
        ]
        for each in summaries
    ]
    columns = 6 if len(summaries) > 1 else 5
    return [
        TextTable(header[:columns], [row[:columns] for row in scores], labels=2),
        TextTable(
            ["strategy", "trials", "failed to run", "calls", "tokens in", "tokens out", "seconds"], costs, 1
        ),
    ]
