"""`Results`, which shows a results file as tables, DataFrames, a chart or an HTML report."""

from __future__ import annotations

import base64
import io
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from langcode._support.clear_errors import needs_extra
from langcode._support.files import replacing
from langcode._support.text import as_written
from langcode.evals._dataset import is_made_up
from langcode.evals._results_file import VALUE_FIELDS, VALUE_SCORES, ResultsFile
from langcode.evals._summary import draw_chart, summarise, tables, verdict
from langcode.jupyter.display import markdown_html

if TYPE_CHECKING:
    from jinja2 import Template
    from matplotlib.figure import Figure
    from pandas import DataFrame

_ERRORS_SHOWN = 3


class Results:
    """The trials in a results file. Print it to see the tables of scores and costs.

    Get one from `evaluate` or `Results.load`. Only the questions of the file's latest run count. The trials'
    attempts are read from the file only when needed.
    """

    def __init__(
        self, results_file: ResultsFile, strategies: list[str] | None = None, ids: Sequence[str] = ()
    ) -> None:
        # `strategies` and `ids` give the order to show. Any others in the file come after them.
        self._results_file = results_file
        strategies = list(dict.fromkeys([*(strategies or []), *(key[2] for key in results_file.summaries)]))
        by_position = sorted(results_file.summaries, key=lambda key: results_file.summaries[key].position)
        self._question_order = {
            id: n for n, id in enumerate(dict.fromkeys([*ids, *(key[0] for key in by_position)]))
        }
        self._set_aside = len(results_file.set_aside)
        keys = sorted(
            (key for key in results_file.summaries if key[0] not in results_file.set_aside),
            key=lambda key: (strategies.index(key[2]), self._question_order[key[0]], key[1]),
        )
        self._trials = {key: results_file.summaries[key] for key in keys}
        self._scorers = list(dict.fromkeys([*results_file.settings["scorers"], *VALUE_SCORES]))
        self._summaries = summarise(self._trials, self._scorers)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a results file, even one that a run is still writing.

        Args:
            path: The file that was given to `evaluate` as `out`.

        Raises:
            DataError: If the file cannot be read, or holds something else.
        """
        results_file = ResultsFile(Path(path))
        results_file.read()
        return cls(results_file)

    @property
    def failed(self) -> int:
        """How many trials failed to run."""
        return sum(each.failed for each in self._summaries)

    def __len__(self) -> int:
        return len(self._trials)

    def __repr__(self) -> str:
        parts = [*map(str, tables(self._summaries, self._scorers)), "\n".join(self._notes())]
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        module: Any = _template("tables.html").module
        return as_written(module.show(tables(self._summaries, self._scorers), self._notes()))

    def summary(self) -> DataFrame:
        """Return a row for each score and strategy: fractions, standard errors, gains and mean costs."""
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
        """Return a row for each trial, with a column for each score."""
        left_out = {"position", "digest", "scoring_digest", "scores", "attempts", "replies"}
        if not any("right_value" in each.scores for each in self._summaries):
            left_out.update(VALUE_FIELDS)
        trials = self._results_file.trials(list(self._trials))
        return _frame([trial.model_dump(exclude=left_out) | trial.scores for trial in trials], ["id"])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Return a bar chart of the scores, with error bars.

        Args:
            path: A file to save it to as well, in the format that the suffix names.
        """
        figure = draw_chart(self._summaries, self._scorers)
        if path is not None:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=130)
        # A notebook shows a figure only after pyplot has been used, unless the figure has `_repr_png_`.
        figure._repr_png_ = lambda: _png(figure)  # type: ignore[attr-defined]
        return figure

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a report as one self-contained HTML page, in which each trial expands to show its attempts.

        Args:
            path: The file to write or replace.

        Returns:
            That path.
        """
        keys = sorted(self._trials, key=lambda key: (self._question_order[key[0]], key[1]))
        page = _template("report.html").generate(
            model=self._results_file.settings["model"],
            settings=list(_describe_settings(self._results_file.settings)),
            as_json=lambda value: "" if value is None else json.dumps(value, ensure_ascii=False),
            markdown_html=markdown_html,
            is_made_up=is_made_up,
            verdict=verdict(self._summaries),
            tables=tables(self._summaries, self._scorers),
            notes=self._notes(),
            chart=base64.b64encode(_png(self.plot())).decode(),
            questions=(
                list(group) for _, group in groupby(self._results_file.trials(keys), lambda each: each.id)
            ),
        )
        with replacing(path) as file:
            file.writelines(part.encode(errors="replace") for part in page)
        return Path(path)

    def _notes(self) -> list[str]:
        notes = list(self._each_note()) if self._trials else ["No trial has ended yet."]
        if self._set_aside:
            others = "1 other question" if self._set_aside == 1 else f"{self._set_aside:,} other questions"
            notes.append(f"Not counted: the stored trials of {others}, which the latest run was not given.")
        return notes

    def _each_note(self) -> Iterator[str]:
        yield "Calls, tokens and seconds are means for a trial."
        errors = Counter(trial.error for trial in self._trials.values() if trial.error is not None)
        if errors:
            yield f"{errors.total()} of {len(self)} trials failed to run, and count as 0:"
            yield from (f"  {count} x {error}" for error, count in errors.most_common(_ERRORS_SHOWN))


def _describe_settings(settings: dict[str, Any]) -> Iterator[str]:
    """Yield a line such as "max attempts: 3" for each setting that the report lists."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _describe_settings(value)
        elif name not in ("model", "scorers") and value is not None:
            shown = ", ".join(map(str, value)) if isinstance(value, list) else value
            yield f"{name.replace('_', ' ')}: {shown}"


def _png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def _frame(rows: list[dict[str, Any]], columns_if_empty: list[str]) -> DataFrame:
    """Return the rows as a DataFrame. If there are no rows, it still has `columns_if_empty`."""
    with needs_extra("evals", "A DataFrame"):
        from pandas import DataFrame

    return DataFrame(rows, columns=None if rows else columns_if_empty)


def _template(name: str) -> Template:
    with needs_extra("evals", "A report"):
        from jinja2 import Environment, PackageLoader

    loader = PackageLoader("langcode.evals")
    return Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template(
        name
    )
