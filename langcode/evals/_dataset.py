"""Reads and checks a dataset's questions, from CSV, JSON Lines, HumanEval's format or Python objects."""

from __future__ import annotations

import ast
import doctest
import gzip
import hashlib
import inspect
import json
import os
import pprint
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from langcode._support.sheets import MAX_BYTES, column_key, read_sheet, read_text
from langcode.errors import DataError, UsageTypeError
from langcode.evals._expected_values import as_data, type_of


@dataclass(frozen=True)
class Question:
    """One problem of a dataset.

    Attributes:
        question: What the agent is asked.
        id: The question's name in the results. If it is empty, `read_dataset` makes one from the text.
        tests: Python tests that the agent is shown.
        hidden_tests: Python tests that score the answer, and that the agent is not shown.
        reference: A reference answer, for scorers and the report.
        setup: Code that each kernel runs first.
        metadata: The dataset's other columns, for scorers.
        input_files: Paths of files that are copied into each kernel's working folder, under their own names.
        expected_value: The value that the agent's code should compute, or None if only code is asked for.
        returns: The type that the agent is asked for. By default, it has the shape of `expected_value`.
    """

    question: str
    id: str = ""
    tests: str = ""
    hidden_tests: str = ""
    reference: str = ""
    setup: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    input_files: Sequence[str | os.PathLike[str]] = ()
    expected_value: Any = None
    returns: Any = None

    @property
    def has_value(self) -> bool:
        """Whether the answer is scored by its value."""
        return self.expected_value is not None


Dataset = str | os.PathLike[str] | Iterable[Question | Mapping[str, Any] | str]
"""The path of a CSV or JSON Lines file, a DataFrame, or a list of `Question`s, dicts or strings."""

_TEXT_COLUMNS = {
    **{name: name for name in ("question", "id", "tests", "hidden_tests", "reference", "setup")},
    **dict.fromkeys(("test", "public_test", "public_tests"), "tests"),
    **dict.fromkeys(("hidden_test", "private_tests"), "hidden_tests"),
    **dict.fromkeys(("answer", "reference_answer"), "reference"),
    "task_id": "id",
}
"""Each column name that is accepted, with the field of `Question` that it fills."""
_COLUMNS = {*_TEXT_COLUMNS, "input_files", "expected_value"}
_HUMANEVAL_FIELDS = ("task_id", "prompt", "entry_point", "test")


def read_dataset(dataset: Dataset) -> list[Question]:
    """Read and check a dataset's questions, without running anything.

    Args:
        dataset: A file or a list. A file's `input_files` are relative to its folder.

    Returns:
        The questions in order, each with an id.

    Raises:
        DataError: If the file cannot be read or a row is faulty. The message names the line.
        UsageTypeError: If `dataset` is neither a path nor a list.
    """
    folder = Path()
    if isinstance(dataset, str | os.PathLike):
        name, records, folder = str(dataset), _read_file(Path(dataset)), Path(dataset).parent
    elif isinstance(dataset, Iterable) and not isinstance(dataset, Mapping):
        # Iterating over a DataFrame gives its column names, which would be mistaken for questions.
        rows = dataset.to_dict("records") if hasattr(dataset, "to_dict") else dataset
        name, records = "The dataset", ((f"item {number}", row) for number, row in enumerate(rows, 1))
    else:
        raise UsageTypeError(f"A dataset is a path or a list of questions, not {type(dataset).__name__}.")
    questions: dict[str, Question] = {}
    for place, record in records:
        try:
            question = _to_question(record, folder)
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


def answer_digests(questions: Sequence[Question]) -> dict[str, str]:
    """Return a hash for each question's id, of everything that affects how the question is answered.

    That is its text, tests, setup, input files and type of answer. If the hash changes, the answers in a
    results file can no longer be used.
    """
    contents = {}
    for path in {path for question in questions for path in question.input_files}:
        with open(path, "rb") as file:
            contents[path] = f"{Path(path).name} {hashlib.file_digest(file, 'sha256').hexdigest()}"
    digests = {}
    for each in questions:
        parts = [each.question, each.tests, each.hidden_tests, each.setup]
        parts += [contents[path] for path in each.input_files]
        if each.has_value:
            parts.append(_asked_shape(each))
        digests[each.id] = _digest(json.dumps(parts))
    return digests


def scoring_digest(question: Question) -> str:
    """Return a hash of what affects only the scores. If it changes, stored answers are scored again."""
    return _digest(pprint.pformat([question.reference, question.metadata, question.expected_value]))


def _asked_shape(question: Question) -> str:
    """Describe the type of answer that the agent is asked for, in a form that is the same in every process."""
    returns = type_of(question.expected_value) if question.returns is None else question.returns
    try:
        return json.dumps(TypeAdapter(returns).json_schema(), sort_keys=True)
    except PydanticUserError:  # A DataFrame has no schema.
        return repr(returns)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def is_made_up(id: str, question: str) -> bool:
    """Whether `read_dataset` made this id from the question's text, since the dataset gave none."""
    return id.startswith(_id_stem(question))


def _id_stem(question: str) -> str:
    return _digest(json.dumps(question))[:8]


def _unused_id(question: Question, taken: Mapping[str, Question]) -> str:
    """Make an id from the question's text, so that an evaluation can resume after rows are added or sorted."""
    stem = name = _id_stem(question.question)
    while name in taken:
        name = f"{stem}-{len(taken) + 1}" if name == stem else f"{name}+"
    return name


def _read_file(path: Path) -> Iterator[tuple[str, object]]:
    """Yield each record of the file, with its place for error messages, such as "line 3"."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DataError(f'{path} is a workbook. Save its sheet as "CSV UTF-8".')
    if suffix not in (".jsonl", ".ndjson", ".json", ".gz"):
        for row in read_sheet(path, "question", _COLUMNS):
            yield (
                f"line {row.line}",
                row.cells | {"expected_value": _cell_value(row.cells.get("expected_value"))},
            )
        return
    text = _gunzip(path) if suffix == ".gz" else read_text(path)
    if text.lstrip().startswith("["):
        yield from ((f"item {number}", row) for number, row in enumerate(_parse_json(path, text, 1), 1))
    else:
        lines = enumerate(text.split("\n"), 1)
        yield from (
            (f"line {number}", _parse_json(path, line, number)) for number, line in lines if line.strip()
        )


def _cell_value(text: str | None) -> Any:
    """Read an `expected_value` cell as JSON, or else as plain text. A blank cell gives None."""
    text = (text or "").strip()
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return text or None


def _gunzip(path: Path) -> str:
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {path} as gzipped JSON Lines in UTF-8: {error}.") from error
    if len(text) > MAX_BYTES:
        raise DataError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 20} MiB. Split it.")
    return text


def _parse_json(path: Path, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {line + error.lineno - 1}: this is not JSON ({error.msg}). "
            "The file must hold one object a line, or one array."
        ) from error
    except (RecursionError, ValueError) as error:
        raise DataError(f"{path}, line {line}: this JSON is too deep or too large to read.") from error


def _to_question(record: object, folder: Path) -> Question:
    """Check one record of a dataset, and convert it. Input files are relative to `folder`."""
    returns = None
    if isinstance(record, Question):
        returns = record.returns
        record = {**record.metadata, **{key: value for key, value in vars(record).items() if key in _COLUMNS}}
    elif isinstance(record, str):
        record = {"question": record}
    if not isinstance(record, Mapping):
        raise DataError(f"a question is an object with a 'question' field, not {record!r:.60}.")
    cells = {column_key(str(key)): value for key, value in record.items()}
    if "question" not in cells and cells.keys() >= set(_HUMANEVAL_FIELDS):
        cells = dict(_from_humaneval({key: _cell_text(key, cells.get(key)) for key in cells}))
    fields: dict[str, str] = {}
    for key in filter(_TEXT_COLUMNS.__contains__, cells):
        if (text := _cell_text(key, cells[key])) and fields.setdefault(_TEXT_COLUMNS[key], text) is not text:
            raise DataError(f"{key!r} and another column both give the {_TEXT_COLUMNS[key]}. Keep one.")
    if "question" not in fields:
        raise DataError("the question is missing or blank.")
    for key in ("question", "id"):
        fields[key] = fields.get(key, "").strip()
    for key in fields.keys() & {"tests", "hidden_tests"}:
        fields[key] = _checked_tests(key, fields[key])
    expected = cells.get("expected_value")
    return Question(
        **fields,
        metadata={key: value for key, value in cells.items() if key not in _COLUMNS},
        input_files=_input_files(cells.get("input_files"), folder),
        expected_value=None if isinstance(expected, float) and expected != expected else as_data(expected),
        returns=returns,
    )


def _input_files(given: object, folder: Path) -> tuple[Path, ...]:
    """Return absolute paths, given a path, a list of paths, or text with a path on each line."""
    listed = given if isinstance(given, list | tuple) else [given]
    texts = [
        os.fspath(each) if isinstance(each, os.PathLike) else _cell_text("input_files", each)
        for each in listed
    ]
    lines = filter(None, map(str.strip, "\n".join(texts).split("\n")))
    paths = [(folder / line).absolute() for line in lines]
    for path in paths:
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise DataError(
                f"{path} is not a file that can be read. 'input_files' has one path on each line."
            )
    if twice := [name for name, count in Counter(path.name for path in paths).items() if count > 1]:
        raise DataError(f"two input files are named {twice[0]!r}, and they would share a folder. Rename one.")
    return tuple(paths)


def _cell_text(key: str, value: object) -> str:
    """Convert a cell of the column `key` to text. A blank cell gives ""."""
    if value is None or value != value:  # pandas marks a blank cell with NaN.
        return ""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if not isinstance(value, str | int | float) and _TEXT_COLUMNS.get(key) != "reference":
        raise DataError(f"{key!r} must be text or a list of lines, not {value!r:.60}.")
    return str(value) if str(value).strip() else ""


def _checked_tests(key: str, source: str) -> str:
    """Return the tests, or raise `DataError` if they do not parse. They would fail every answer."""
    source = source.strip() if "\n" not in source.strip() else source
    try:
        ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise DataError(f"{key!r} is not Python: {error}.") from None
    return source


def _from_humaneval(record: Mapping[str, str]) -> dict[str, str]:
    """Convert a HumanEval record to a dataset's row. The examples in its docstring become the public tests."""
    prompt, name = record["prompt"], record["entry_point"]
    function = _find_entry_point(prompt, name)
    # The code above the function becomes the setup. HumanEval's own harness runs the whole prompt first, and
    # some tests call helper functions that it defines.
    setup = "\n".join(prompt.split("\n")[: function.lineno - 1]).strip()
    # `ast.get_docstring` would miss the docstring of one problem, which has an import above it.
    values = [node.value for node in function.body if isinstance(node, ast.Expr)]
    texts = [str(value.value) for value in values if isinstance(value, ast.Constant)]
    task = "\n".join(map(inspect.cleandoc, texts)).strip()
    returns = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    parts = [
        f"This is already defined:\n```python\n{setup}\n```" if "def " in setup else "",
        # The task is given as prose. A model that is shown it as code copies the docstring, which doubles the
        # length of its reply.
        f"Write the Python function `{name}({ast.unparse(function.args)}){returns}`. {task}",
        "Give only the function, with no docstring, comments or examples.",
    ]
    solution = record.get("canonical_solution")
    return {
        "id": record["task_id"],
        "question": "\n\n".join(filter(None, parts)),
        "setup": setup,
        "reference": prompt + solution if solution else "",
        "tests": _examples_as_tests(task),
        "hidden_tests": f"{record['test']}\ncheck({name})",
    }


def _find_entry_point(prompt: str, name: str) -> ast.FunctionDef:
    try:
        statements = ast.parse(prompt).body
    except (SyntaxError, ValueError) as error:
        raise DataError(f"the prompt is not Python: {error}.") from None
    for node in statements:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return node
    raise DataError(f"the prompt does not define its entry point, {name!r}.")


def _examples_as_tests(docstring: str) -> str:
    """Return an `assert` for each `>>>` example, or "" if any example is not a call with a literal result."""
    tests = []
    try:
        for example in doctest.DocTestParser().get_examples(docstring):
            call = ast.parse(example.source, mode="eval").body
            expected = ast.literal_eval(example.want.strip() or "None")
            if not isinstance(call, ast.Call):
                return ""
            tests.append(f"assert {ast.unparse(call)} == {expected!r}")
    except (SyntaxError, ValueError):
        return ""
    return "\n".join(tests)
