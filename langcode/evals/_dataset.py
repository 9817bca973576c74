"""Questions, and the files that hold them."""

from __future__ import annotations

import ast
import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from langcode._sheets import MAX_BYTES, column_key, read_sheet, read_text
from langcode.errors import DataError, UsageTypeError
from langcode.evals import _humaneval


@dataclass(frozen=True)
class Question:
    """One problem. The agent is given `question` and `tests`, in a kernel that has run `setup`."""

    question: str
    id: str = ""
    tests: str = ""
    hidden_tests: str = ""
    reference: str = ""
    setup: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    """The dataset's other columns, for scorers."""


Dataset = str | os.PathLike[str] | Iterable[Question | Mapping[str, Any] | str]

_COLUMNS = {
    **{name: name for name in ("question", "id", "tests", "hidden_tests", "reference", "setup")},
    **dict.fromkeys(("test", "public_test", "public_tests"), "tests"),
    **dict.fromkeys(("hidden_test", "private_tests"), "hidden_tests"),
    **dict.fromkeys(("answer", "reference_answer"), "reference"),
    "task_id": "id",
}


def read_dataset(dataset: Dataset) -> list[Question]:
    """The questions in a CSV or JSON Lines file, or in a list of `Question`s, dicts or strings."""
    if isinstance(dataset, str | os.PathLike):
        name, records = str(dataset), _read_file(Path(dataset))
    elif isinstance(dataset, Iterable) and not isinstance(dataset, Mapping):
        # A DataFrame iterates over its column names, which would pass for questions.
        rows = dataset.to_dict("records") if hasattr(dataset, "to_dict") else dataset
        name, records = "The dataset", ((f"item {number}", row) for number, row in enumerate(rows, 1))
    else:
        raise UsageTypeError(f"A dataset is a path or a list of questions, not {type(dataset).__name__}.")
    questions: dict[str, Question] = {}
    for place, record in records:
        try:
            question = _question(record)
        except DataError as error:
            raise DataError(f"{name}, {place}: {error}") from None
        if question.id in questions:
            raise DataError(f"{name}, {place}: the id {question.id!r} is used twice.")
        if not question.id:
            question = replace(question, id=_unused_id(question, questions))
        questions[question.id] = question
    if not questions:
        raise DataError(f"{name} holds no questions.")
    return list(questions.values())


def digest(question: Question) -> str:
    """Changes with anything that a trial's outcome depends on."""
    parts = [question.question, question.tests, question.hidden_tests, question.setup]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _unused_id(question: Question, taken: Mapping[str, Question]) -> str:
    """From the text rather than the row, so that a run still resumes after rows are added or sorted."""
    stem = name = hashlib.sha256(json.dumps(question.question).encode()).hexdigest()[:8]
    while name in taken:
        name = f"{stem}-{len(taken) + 1}" if name == stem else f"{name}+"
    return name


def _read_file(path: Path) -> Iterator[tuple[str, object]]:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DataError(f'{path} is a workbook. Save its sheet as "CSV UTF-8".')
    if suffix not in (".jsonl", ".ndjson", ".json", ".gz"):
        yield from ((f"line {row.line}", row.cells) for row in read_sheet(path, "question", _COLUMNS))
        return
    text = _gunzip(path) if suffix == ".gz" else read_text(path)
    if text.lstrip().startswith("["):
        yield from ((f"item {number}", row) for number, row in enumerate(_json(path, text, 1), 1))
    else:
        lines = enumerate(text.split("\n"), 1)
        yield from ((f"line {number}", _json(path, line, number)) for number, line in lines if line.strip())


def _gunzip(path: Path) -> str:
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {path} as gzipped JSON Lines in UTF-8: {error}.") from error
    if len(text) > MAX_BYTES:
        raise DataError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 20} MiB. Split it.")
    return text


def _json(path: Path, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {line + error.lineno - 1}: this is not JSON ({error.msg}). "
            "The file must hold one object a line, or one array."
        ) from error
    except (RecursionError, ValueError) as error:
        raise DataError(f"{path}, line {line}: this JSON is too deep or too large to read.") from error


def _question(record: object) -> Question:
    if isinstance(record, Question):
        record = {**record.metadata, **{key: value for key, value in vars(record).items() if key in _COLUMNS}}
    elif isinstance(record, str):
        record = {"question": record}
    if not isinstance(record, Mapping):
        raise DataError(f"a question is an object with a 'question' field, not {record!r:.60}.")
    cells = {column_key(str(key)): value for key, value in record.items()}
    if "question" not in cells and cells.keys() >= set(_humaneval.FIELDS):
        cells = dict(_humaneval.question_fields({key: _text(key, cells.get(key)) for key in cells}))
    fields: dict[str, str] = {}
    for key in filter(_COLUMNS.__contains__, cells):
        if (text := _text(key, cells[key])) and fields.setdefault(_COLUMNS[key], text) is not text:
            raise DataError(f"{key!r} and another column both give the {_COLUMNS[key]}. Keep one.")
    if "question" not in fields:
        raise DataError("the question is missing or blank.")
    for key in ("question", "id"):
        fields[key] = fields.get(key, "").strip()
    for key in fields.keys() & {"tests", "hidden_tests"}:
        fields[key] = _checked_tests(key, fields[key])
    return Question(**fields, metadata={key: value for key, value in cells.items() if key not in _COLUMNS})


def _text(key: str, value: object) -> str:
    if value is None or value != value:  # pandas marks a blank cell with NaN.
        return ""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if not isinstance(value, str | int | float) and _COLUMNS.get(key) != "reference":
        raise DataError(f"{key!r} must be text or a list of lines, not {value!r:.60}.")
    return str(value) if str(value).strip() else ""


def _checked_tests(key: str, source: str) -> str:
    """Tests that do not parse would count against every answer, and only after it has been paid for."""
    source = source.strip() if "\n" not in source.strip() else source
    try:
        ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise DataError(f"{key!r} is not Python: {error}.") from None
    return source
