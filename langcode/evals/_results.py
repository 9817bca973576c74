"""An evaluation's results, in each form that they are shown in."""

from __future__ import annotations

import base64
import io
import os
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from langcode._extras import needs_extra
from langcode._files import replacing
from langcode.evals._chart import draw
from langcode.evals._journal import Journal
from langcode.evals._summary import summarise, tables

if TYPE_CHECKING:
    from jinja2 import Template
    from matplotlib.figure import Figure
    from pandas import DataFrame

_ERRORS_SHOWN = 3


class Results:
    """The trials in a results file. Printing gives the tables. Attempts stay on disk until asked for."""

    def __init__(self, journal: Journal, strategies: list[str] | None = None) -> None:
        self._journal = journal
        order = list(dict.fromkeys([*(strategies or []), *(key[2] for key in journal.entries)]))
        self._entries = dict(sorted(journal.entries.items(), key=lambda item: order.index(item[0][2])))
        self._scorers: list[str] = journal.settings["scorers"]
        self._summaries = summarise(self._entries, self._scorers)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a results file, even one that a run is still writing."""
        journal = Journal(Path(path))
        journal.read()
        return cls(journal)

    @property
    def failed(self) -> int:
        """How many trials failed to run."""
        return sum(each.failed for each in self._summaries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        parts = [*map(str, tables(self._summaries, self._scorers)), "\n".join(self._notes())]
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        module: Any = _template("tables.html").module
        return str(module.show(tables(self._summaries, self._scorers), self._notes()))

    def summary(self) -> DataFrame:
        """A row for each score and strategy: fractions, standard errors, gains and mean costs."""
        rows = [
            {
                "score": name,
                "strategy": each.strategy,
                "count": score.total,
                "n": score.n,
                "fraction": score.mean,
                "se": score.se,
                "clustered_se": score.clustered_se,
                "gain": each.gains[name].mean if name in each.gains else None,
                "gain_se": each.gains[name].clustered_se if name in each.gains else None,
                "failed": each.failed,
                **each.costs,
            }
            for name in self._scorers
            for each in self._summaries
            if (score := each.scores.get(name))
        ]
        return _frame(rows, ["score", "strategy"]).set_index(["score", "strategy"])

    def to_dataframe(self) -> DataFrame:
        """A row for each trial, with a column for each score."""
        left_out = {"digest", "scores", "attempts", "replies"}
        trials = self._journal.trials(list(self._entries))
        return _frame([trial.model_dump(exclude=left_out) | trial.scores for trial in trials], ["id"])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """A bar chart with error bars, also saved to `path` in the format that its suffix names."""
        figure = draw(self._summaries, self._scorers)
        if path is not None:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=130)
        # A notebook draws a figure only once pyplot has been used, unless the figure offers its own image.
        figure._repr_png_ = lambda: _png(figure)  # type: ignore[attr-defined]
        return figure

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a report of one self-contained page, in which each trial opens to show its attempts."""
        places = {id: n for n, id in enumerate(dict.fromkeys(key[0] for key in self._journal.entries))}
        keys = sorted(self._entries, key=lambda key: (places[key[0]], key[1]))
        page = _template("report.html").generate(
            settings=self._journal.settings,
            tables=tables(self._summaries, self._scorers),
            notes=self._notes(),
            chart=base64.b64encode(_png(self.plot())).decode(),
            questions=(list(group) for _, group in groupby(self._journal.trials(keys), lambda each: each.id)),
        )
        with replacing(path) as file:
            file.writelines(part.encode(errors="replace") for part in page)
        return Path(path)

    def _notes(self) -> list[str]:
        return list(self._each_note()) if self._entries else ["No trial has ended yet."]

    def _each_note(self) -> Iterator[str]:
        yield "Calls, tokens and seconds are means for a trial."
        errors = Counter(entry.error for entry in self._entries.values() if entry.error is not None)
        if errors:
            yield f"{errors.total()} of {len(self)} trials failed to run, and count as 0:"
            yield from (f"  {count} x {error}" for error, count in errors.most_common(_ERRORS_SHOWN))


def _png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def _frame(rows: list[dict[str, Any]], least: list[str]) -> DataFrame:
    with needs_extra("evals", "A DataFrame"):
        from pandas import DataFrame

    return DataFrame(rows, columns=None if rows else least)


def _template(name: str) -> Template:
    with needs_extra("evals", "A report"):
        from jinja2 import Environment, PackageLoader

    loader = PackageLoader("langcode.evals")
    return Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template(
        name
    )
