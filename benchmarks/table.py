"""Taking measures in turn with their baseline, and showing the ratios as a table and a chart."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

PEERS = ("Monty", "Sandlock")


def timed(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def median_of(times, measure, *args):
    """Return a measure that takes `measure` this many times, with no pause."""
    return lambda: statistics.median(measure(*args) for _ in range(times))


@dataclass
class Row:
    """One comparison. Each measure is a function that returns seconds, or MiB."""

    name: str
    baseline: Callable[[], float]
    ours: Callable[[], float]
    peers: dict[str, Callable[[], float]] = field(default_factory=dict)
    unit: str = "ms"
    most_rounds: int | None = None

    def measure(self, rounds):
        """The machine's speed drifts, so each round takes every measure, and has a ratio of its own."""
        measures = {"baseline": self.baseline, "langcode": self.ours, **self.peers}
        taken = [
            {name: measure() for name, measure in measures.items()}
            for _ in range(min(rounds, self.most_rounds or rounds))
        ]
        return Result(
            self,
            {name: statistics.median(each[name] for each in taken) for name in measures},
            sorted(each["baseline"] / each["langcode"] for each in taken),
        )


@dataclass
class Result:
    row: Row
    medians: dict[str, float]
    ratios: list[float]
    """From the lowest to the highest."""

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    def __str__(self):
        spread = f"{rounded(self.ratio)} ({rounded(self.ratios[0])} to {rounded(self.ratios[-1])})"
        cells = [self.row.name, self.figure("baseline"), self.figure("langcode"), spread]
        return f"| {' | '.join([*cells, *map(self.figure, PEERS)])} |"

    def figure(self, name):
        scale = 1000 if self.row.unit == "ms" else 1
        return f"{rounded(self.medians[name] * scale)} {self.row.unit}" if name in self.medians else ""


HEADER = (
    f"| Measure | Baseline | langcode | Times better | {' | '.join(PEERS)} |\n{'|---' * (4 + len(PEERS))}|"
)


def rounded(number):
    return f"{number:,.{0 if number >= 20 else 1 if number >= 1 else 2}f}"


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1 + 0.31 * len(results)), layout="constrained")
    axes = figure.subplots()
    for each in results:
        name, lowest, highest = each.row.name.replace("`", ""), each.ratios[0], each.ratios[-1]
        spread = [[each.ratio - lowest], [highest - each.ratio]]
        axes.barh(name, each.ratio - 1, left=1, xerr=spread, color="#7aa3cf", height=0.6)
        axes.annotate(f"{rounded(each.ratio)}x", (max(highest, 1), name), (6, -3), textcoords="offset points")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlim=(0.4, 3 * max(each.ratios[-1] for each in results)),
        xlabel="Times better than stock ipykernel: median and range",
    )
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
