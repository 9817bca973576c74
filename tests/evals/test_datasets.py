import gzip
import json

import pandas as pd
import pytest

from langcode.errors import DataError
from langcode.evals import Question, read_dataset

QUESTIONS = [
    Question(
        "Write f, to add 1.", "a", "assert f(1) == 2", "assert f(2) == 3\nassert f(0)", "f = (1).__add__"
    ),
    Question("Print a word.", "2"),
]
RECORDS = [
    {
        "ID": "a",
        "Question": " Write f, to add 1. ",
        "public tests": "assert f(1) == 2",
        "hidden_tests": ["assert f(2) == 3", "assert f(0)"],
        "answer": "f = (1).__add__",
    },
    {"id": 2, "question": "Print a word.", "tests": None},
]
LINES = "\n\n".join(map(json.dumps, RECORDS)) + "\n"
SHEET = (
    "\ufeffOur questions\r\n\r\nID;Question;Public Tests;Hidden Tests;Reference Answer\r\n"
    'a;Write f, to add 1.;assert f(1) == 2;"assert f(2) == 3\nassert f(0)";f = (1).__add__\r\n'
    ";;;;\r\n2;Print a word.;;;\r\n"
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", SHEET.encode()),
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", LINES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.json", json.dumps(RECORDS, indent=2).encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
    ],
    ids=range(5),
)
def test_every_format_gives_the_same_questions(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_dataset(tmp_path / name) == QUESTIONS


def test_questions_may_be_given_in_python():
    assert read_dataset(RECORDS) == read_dataset(QUESTIONS) == QUESTIONS
    frame = pd.DataFrame([{"question": "a", "tests": "assert 1", "Topic": "x"}, {"question": "b"}])
    first, second = read_dataset(frame)
    assert (first.metadata, first.tests, second.tests) == ({"topic": "x"}, "assert 1", "")


def test_a_question_without_an_id_keeps_its_own_when_rows_move():
    ids = {each.question: each.id for each in read_dataset(["a", "b"])}
    assert {each.question: each.id for each in read_dataset(["c", "b", "a"])}.items() >= ids.items()
    assert len({each.id for each in read_dataset(["a"] * 4)}) == 4


def test_files_are_found_beside_the_dataset_and_a_cell_may_hold_json(tmp_path):
    for name in "a, b.csv", "c.csv":
        (tmp_path / name).touch()
    (tmp_path / "set.csv").write_text(
        'Question;Input Files;Expected Value\nq1;"a, b.csv\nc.csv";0\nq2;;"{""n"": [1]}"\nq3;;Oslo\nq4;;FALSE\nq5;;\n'
    )
    questions = read_dataset(tmp_path / "set.csv")
    assert questions[0].input_files == (tmp_path / "a, b.csv", tmp_path / "c.csv")
    assert [repr(each.expected_value) for each in questions] == ["0", "{'n': [1]}", "'Oslo'", "False", "None"]
    assert read_dataset(questions) == questions


def humaneval(examples):
    return {
        "task_id": "Own/0",
        "prompt": f'import math\n\n\ndef half(x):\n    """Halve x.\n{examples}\n    """\n',
        "entry_point": "half",
        "canonical_solution": "    return x / 2\n",
        "test": "def check(candidate):\n    assert candidate(9) == 4.5\n",
    }


def test_humaneval_examples_become_public_tests():
    (question,) = read_dataset([humaneval("    >>> half(1)\n    0.5\n    >>> half(None)")])
    assert (question.id, question.setup) == ("Own/0", "import math")
    assert question.tests == "assert half(1) == 0.5\nassert half(None) == None"
    assert question.hidden_tests.endswith("\ncheck(half)")
    assert question.reference.endswith('"""\n    return x / 2\n')
    assert "Halve x." in question.question
    assert "4.5" not in question.question


@pytest.mark.parametrize("examples", ["", "    >>> half(1)\n    a half", "    >>> half(1) => 0.5"])
def test_examples_that_are_not_python_give_no_tests(examples):
    assert read_dataset([humaneval(examples)])[0].tests == ""


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question\n", "holds no questions"),
        ("a.csv", "question,tests\na,\n,assert 1\n", "line 3: the question is missing"),
        ("a.csv", "id,question\n1,a\n1,b\n", "line 3: the id '1' is used twice"),
        ("a.csv", "question,tests\na,assert f(“x”)\n", "line 2: 'tests' is not Python"),
        ("a.csv", "question,tests,public_tests\na,assert 1,assert 2\n", "both give the tests"),
        ("a.jsonl", '{"question": "a"}\n\n{"question": \n', "line 3: this is not JSON"),
        ("a.jsonl", '{"question": {"a": 1}}', "line 1: 'question' must be text"),
        ("a.jsonl", "3", "line 1: a question is an object"),
        ("a.json", "[" * 999_999, "too deep"),
        ("a.gz", "plain", "gzipped JSON Lines"),
        ("a.xlsx", "", "CSV UTF-8"),
        ("a.csv", "question,input_files\na,b.csv\n", "line 2: .*b.csv is not a file"),
        ("a.csv", 'question,input_files\na,"a.csv\n./a.csv"\n', "two input files are named 'a.csv'"),
    ],
    ids=range(13),
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(DataError, match=message):
        read_dataset(tmp_path / name)
