"""A results file: a line of settings, then a line for each trial, appended as it ends."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langcode._support.extras import needs_extra
from langcode._support.formats import check_version
from langcode.errors import DataError
from langcode.evals._trial import Key, Trial

_TYPE = "langcode_evaluation"
_VERSION = 1


@dataclass(frozen=True, slots=True)
class TrialSummary:
    """The part of a trial that is kept in memory. `offset` is where its line starts in the file."""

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
        self.entries: dict[Key, TrialSummary] = {}
        """The last line of each trial. A trial gets another line when it is run or scored again."""
        self._end = 0

    def read(self) -> None:
        """Fill in `settings` and `entries`. Raises `DataError` if the file holds anything else."""
        try:
            with self.path.open("rb") as file:
                self._read_header(file.readline(2**20))
                for number, line in enumerate(file, 2):
                    if not line.endswith(b"\n"):
                        break  # The run was killed while it wrote this line.
                    if line.strip():
                        self._note(self._parse(line, number))
                    self._end += len(line)
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}.") from error

    @contextmanager
    def appending(self, settings: dict[str, Any]) -> Iterator[None]:
        """Hold the file for one run, which starts it or continues it with the same settings."""
        with needs_extra("evals", "Evaluation"):
            import filelock

        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as self._file:
            if not filelock.lock_descriptor(self._file.fileno(), blocking=False):
                raise DataError(f"Another evaluation is writing to {self.path}.")
            if self.path.stat().st_size:
                self.read()
            if any(map(self.has_run, self.entries)):
                self._require(settings)
            else:
                self.settings, self.entries, self._end = settings, {}, 0
            self._file.truncate(self._end)
            if not self._end:
                self._write(json.dumps({"type": _TYPE, "version": _VERSION, "settings": settings}))
            yield

    def has_run(self, key: Key) -> bool:
        """Whether the file holds this trial, and it did not fail to run."""
        return key in self.entries and self.entries[key].error is None

    def append(self, trial: Trial) -> None:
        """Write a trial through to the disk, inside `appending`."""
        self._note(trial)
        # Through `json`, which escapes the lone surrogates that pydantic's encoder refuses.
        self._write(json.dumps(trial.model_dump()))

    def trials(self, keys: list[Key]) -> Iterator[Trial]:
        """Read these trials whole, one at a time."""
        with self.path.open("rb") as file:
            for key in keys:
                file.seek(self.entries[key].offset)
                yield Trial.model_validate(json.loads(file.readline()))

    def _write(self, line: str) -> None:
        self._end += self._file.write(f"{line}\n".encode())
        self._file.flush()
        os.fsync(self._file.fileno())

    def _note(self, trial: Trial) -> None:
        self.entries[trial.key] = TrialSummary(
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

    def _parse(self, line: bytes, number: int) -> Trial:
        try:
            return Trial.model_validate(json.loads(line))
        except ValueError as error:
            raise DataError(
                f"{self.path}, line {number}: this is not a trial. Delete the line to have it run again."
            ) from error

    def _require(self, settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            if self.settings.get(name) != json.loads(json.dumps(value)):
                raise DataError(
                    f"{self.path} holds trials with {name}={self.settings.get(name)!r}, and this run has "
                    f"{value!r}. They cannot be mixed: name another file, or delete this one."
                )
