"""Error bars and other helping lines are not series, and lines that show data are."""

import altair as alt
import numpy as np
import pandas as pd
import pytest
import seaborn as sns
from matplotlib.figure import Figure

from langcode._kernel.drawing.axes import describe_figure
from langcode.jupyter._output.charts import charts_in

X, Y = list(range(12)), [float(n + 1) for n in range(12)]
TWICE = [2 * y for y in Y]
FRAME = pd.DataFrame({"a": Y, "b": TWICE}, index=list("ABCDEFGHIJKL"))
SAMPLES = pd.DataFrame(
    [
        (x, hue, y * times + noise)
        for x, y in zip(X, Y, strict=True)
        for hue, times in (("a", 1), ("b", 2))
        for noise in (-1, 1)
    ],
    columns=["x", "hue", "y"],
)
A = SAMPLES[SAMPLES.hue == "a"]
ONE, TWO = [("", Y)], [("a", Y), ("b", TWICE)]
SD = {"x": "x", "y": "y", "errorbar": "sd"}

CASES = {
    "bar": (lambda ax: ax.bar(X, Y, yerr=0.5, capsize=3), "bar", ONE),
    "barh": (lambda ax: ax.barh(X, Y, xerr=0.5, capsize=3), "bar", [("", X)]),
    "grouped": (
        lambda ax: [
            ax.bar(np.add(X, n * 0.4), y, 0.4, yerr=1, capsize=2, label=name)
            for n, (name, y) in enumerate(TWO)
        ],
        "bar",
        TWO,
    ),
    "added later": (lambda ax: (ax.bar(X, Y), ax.errorbar(X, Y, 1, fmt="none", capsize=2)), "bar", ONE),
    "errorbar": (lambda ax: ax.errorbar(X, Y, 1, 0.2, capsize=2, label="a"), "line", TWO[:1]),
    "limits": (lambda ax: ax.errorbar(X, Y, 1, fmt="o", lolims=True), "scatter", ONE),
    "stem": (lambda ax: ax.stem(X, Y, label="a"), "scatter", TWO[:1]),
    "pandas bars": (lambda ax: FRAME.plot.bar(yerr=FRAME / 10, capsize=2, ax=ax), "bar", TWO),
    "pandas lines": (lambda ax: FRAME.plot(yerr=FRAME / 10, capsize=2, ax=ax), "line", TWO),
    "seaborn bars": (lambda ax: sns.barplot(SAMPLES, **SD, hue="hue", capsize=0.2, ax=ax), "bar", TWO),
    "seaborn level bars": (
        lambda ax: sns.barplot(A, x="y", y="x", orient="h", errorbar="sd", ax=ax),
        "bar",
        [("", list(map(str, X)))],
    ),
    "seaborn single values": (lambda ax: sns.barplot(x=X, y=Y, capsize=0.2, ax=ax), "bar", ONE),
    "seaborn points": (
        lambda ax: sns.pointplot(SAMPLES, **SD, hue="hue", dodge=True, capsize=0.1, ax=ax),
        "line",
        TWO,
    ),
    "seaborn lines": (
        lambda ax: sns.lineplot(SAMPLES, **SD, hue="hue", err_style="bars", ax=ax),
        "line",
        TWO,
    ),
    "a short line over bars": (
        lambda ax: (ax.bar(X, Y), ax.plot([0, 5, 11], [2, 4, 9])),
        "bar",
        [*ONE, ("", [2, 4, 9])],
    ),
    "a level line alone": (lambda ax: ax.plot([0, 1], [3, 3]), "line", [("", [3, 3])]),
    "two equal lines": (lambda ax: ax.plot([0, 1], [[3, 3], [3, 3]]), "line", [("", [3, 3])] * 2),
}


@pytest.mark.parametrize("case", CASES)
def test_matplotlib(case):
    draw, kind, series = CASES[case]
    figure = Figure()
    draw(figure.subplots())
    (chart,) = describe_figure(figure)
    assert (chart["kind"], [(each["label"], each["y"]) for each in chart["series"]]) == (kind, series)


def test_altair():
    base = alt.Chart(A).encode(x="x:O")
    layers = (
        base.mark_bar().encode(y="mean(y)")
        + base.mark_errorbar().encode(y="y")
        + base.mark_text().encode(y="mean(y)", text="mean(y)")
    )
    (chart,) = charts_in({"application/vnd.vegalite.v6+json": layers.to_dict()}, {})
    assert (chart.kind, [series.y for series in chart.series]) == ("bar", [Y])
