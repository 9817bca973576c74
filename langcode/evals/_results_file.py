"""The results file, in JSON Lines: a header with the settings, and then a line for each finished trial.

Lines are only appended, so an evaluation that is killed loses no finished trial and can resume. When questions leave
the dataset or come back, a line such as `{"set_aside": ["q7"]}` names all those whose trials no longer count.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from langcode._support.clear_errors import needs_extra
from langcode._support.records import check_version
from langcode.errors import DataError
from langcode.models import ModelReply

CODE_SCORES = ("imports", "executes", "hidden_tests")
VALUE_SCORES = ("succeeded", "right_value", "silently_wrong")
VALUE_FIELDS = ("expected_value", "success", "value", "warnings", "explanation")
"""The fields of `Trial` that the results show only if some question has an expected value."""

TrialKey = tuple[str, int, str]
"""Identifies a trial: the question's id, the trial's number and the strategy's name."""

_TYPE = "langcode_evaluation"
_VERSION = 1


class AttemptRecord(BaseModel):
    """What the report shows of an attempt."""

    prefix: str = ""
    code: str = ""
    passed: bool
    feedback: str = ""
    output: str = ""


class ReplyRecord(BaseModel):
    """A reply of the model, kept so that other strategies can share it."""

    request: str
    """A hash of the request that the model replied to."""
    reply: ModelReply
    seconds: float


class Trial(BaseModel):
    """One try of one strategy on one question, as a line of the results file.

    Any new field needs a default, because older files lack it.
    """

    id: str
    strategy: str
    trial: int
    position: int = 0
    """The question's place in the dataset."""
    digest: str
    """The question's hash from `answer_digests`, when it was answered."""
    scoring_digest: str | None = None
    """The question's hash from `scoring_digest`, when it was scored. Older files have none."""
    question: str
    reference: str = ""
    expected_value: Any = None
    scores: dict[str, float] = {}
    """A score that does not apply to the question is left out."""
    error: str | None = None
    """Why the trial failed to run."""
    calls: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    seconds: float = 0
    code: str = ""
    explanation: str = ""
    success: bool = False
    """Whether the agent reported success, which does not mean that its answer is right."""
    why_stopped: str = ""
    """If the agent reported no success, the reason, such as "ran out of cells"."""
    value: Any = None
    warnings: list[str] = []
    scoring: str = ""
    """The failure of the answer's code when it was run for scoring, or "" if it passed."""
    attempts: list[AttemptRecord] = []
    replies: list[ReplyRecord] = []

    @property
    def key(self) -> TrialKey:
        return self.id, self.trial, self.strategy


@dataclass(frozen=True, slots=True)
class TrialSummary:
    """The fields of a trial that are kept in memory. `offset` is where the trial's line starts in the file."""

    offset: int
    position: int
    digest: str
    scoring_digest: str | None
    error: str | None
    scores: dict[str, float]
    calls: int
    input_tokens: int | None
    output_tokens: int | None
    seconds: float


class ResultsFile:
    """Reads a results file, and appends trials to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings: dict[str, Any] = {}
        self.summaries: dict[TrialKey, TrialSummary] = {}
        """The latest version of each trial. A trial that is run or scored again gets a new line in the file."""
        self.set_aside: set[str] = set()
        """The ids of the questions that have trials in the file, but that the latest run was not given."""
        self._end = 0

    def read(self) -> None:
        """Fill in the attributes from the file. Raises `DataError` if it is not a valid results file."""
        try:
            with self.path.open("rb") as file:
                self._read_header(file.readline(2**20))
                for number, line in enumerate(file, 2):
                    if not line.endswith(b"\n"):
                        break  # The run was killed while it wrote this line.
                    if line.strip():
                        self._read_line(line, number)
                    self._end += len(line)
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}.") from error

    @contextmanager
    def appending(self, settings: dict[str, Any]) -> Iterator[None]:
        """Lock the file and open it for `append`.

        If the file holds trials that ran, its settings must equal `settings`. Otherwise it is started afresh.
        """
        with needs_extra("evals", "Evaluation"):
            import filelock

        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as self._file:
            if not filelock.lock_descriptor(self._file.fileno(), blocking=False):
                raise DataError(f"Another evaluation is writing to {self.path}.")
            if self.path.stat().st_size:
                self.read()
            if any(map(self.has_run, self.summaries)):
                self._check_same_settings(settings)
            else:
                self.settings, self.summaries, self.set_aside, self._end = settings, {}, set(), 0
            self._file.truncate(self._end)
            if not self._end:
                self._write(json.dumps({"type": _TYPE, "version": _VERSION, "settings": settings}))
            yield

    def has_run(self, key: TrialKey) -> bool:
        """Whether the file holds this trial without an `error`."""
        return key in self.summaries and self.summaries[key].error is None

    def append(self, trial: Trial) -> None:
        """Write a trial and flush it to the disk. Call this only inside `appending`."""
        self._add_summary(trial)
        # pydantic's JSON encoder refuses lone surrogates, which a cell's output can hold. `json` escapes
        # them.
        self._write(json.dumps(trial.model_dump()))

    def count_only(self, ids: Iterable[str]) -> None:
        """Set aside every question but these, and keep its trials. Call this only inside `appending`."""
        others = {key[0] for key in self.summaries}.difference(ids)
        if others != self.set_aside:
            self.set_aside = others
            self._write(json.dumps({"set_aside": sorted(others)}))

    def trials(self, keys: list[TrialKey]) -> Iterator[Trial]:
        """Read these trials from the file with all their fields, one at a time."""
        with self.path.open("rb") as file:
            for key in keys:
                file.seek(self.summaries[key].offset)
                yield Trial.model_validate(json.loads(file.readline()))

    def _write(self, line: str) -> None:
        self._end += self._file.write(f"{line}\n".encode())
        self._file.flush()
        os.fsync(self._file.fileno())

    def _add_summary(self, trial: Trial) -> None:
        self.summaries[trial.key] = TrialSummary(
            self._end,
            trial.position,
            trial.digest,
            trial.scoring_digest,
            trial.error,
            trial.scores,
            trial.calls,
            trial.input_tokens,
            trial.output_tokens,
            trial.seconds,
        )

    def _read_header(self, line: bytes) -> None:
        try:
            header = json.loads(line)
            kind, version, self.settings = header["type"], int(header["version"]), dict(header["settings"])
        except (ValueError, KeyError, TypeError):
            kind = None
        if kind != _TYPE:
            raise DataError(f"{self.path} does not hold the results of an evaluation. Name another file.")
        check_version(str(self.path), version, _VERSION)
        self._end = len(line)

    def _read_line(self, line: bytes, number: int) -> None:
        try:
            match json.loads(line):
                case {"set_aside": list(ids)}:
                    self.set_aside = set(map(str, ids))
                case fields:
                    self._add_summary(Trial.model_validate(fields))
        except ValueError as error:
            raise DataError(
                f"{self.path}, line {number}: this is not a trial. Delete the line to have it run again."
            ) from error

    def _check_same_settings(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if self.settings.get(name) != json.loads(json.dumps(value)):
                raise DataError(
                    f"{self.path} holds trials with {name}={self.settings.get(name)!r}, and this run has "
                    f"{value!r}. They cannot be mixed: name another file, or delete this one."
                )
