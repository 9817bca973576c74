import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langcode._support.sheets import read_sheet
from langcode.errors import DataError

ROWS = [
    {"question": "Add 1, 2; then stop", "hidden_tests": 'assert f("a") == 1\n\nassert f("b") == 2'},
    {"question": "Grüße", "hidden_tests": ""},
]


def written(rows, separator=",", header=("question", "hidden_tests")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def saved(**options):
    return written([row.values() for row in ROWS], **options)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "sheet.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_sheet(path, "question", **options))

    return read


@pytest.mark.parametrize(
    "content",
    [
        saved(),
        *(saved(separator=separator) for separator in ";\t|"),
        "\ufeff" + saved(),
        saved().replace("\n", "\r\n"),
        saved().replace("\n", "\r"),
        saved(header=(" QUESTION ", "Hidden Tests")),
        saved(header=("Question", "Hidden\ntests", "", "")),
        "My questions, 2026\n\n" + saved(separator=";"),
        "Question\n,\n" + saved(),
        '"Draft" of the set\n' + saved(),
        "```csv\n" + saved() + "```\n",
        "sep=:\n" + saved(separator=":"),
        saved() + "\n,\n  , \n",
        saved() + "question,hidden_tests\n",
        saved().replace("Grüße,", "Grüße"),
        written([(n, *row.values()) for n, row in enumerate(ROWS)], header=("", *ROWS[0])),
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(read, content):
    assert [row.cells for row in read(content)] == ROWS


def test_rows_know_the_line_where_they_start(read):
    assert [row.line for row in read("Title\n\n" + saved())] == [4, 7]


def test_separators_in_a_one_column_sheet_are_text(read):
    rows = read('question\nAdd 1, 2\n"Say ""a; b"""\nx; y\n')
    assert [row.cells["question"] for row in rows] == ["Add 1, 2", 'Say "a; b"', "x; y"]


def test_known_columns_tell_the_header_from_a_title(read):
    rows = read("Question,set 4\n" + saved(), known=["hidden_tests"])
    assert [row.cells for row in rows] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header with a 'question' column"),
        ("prompt,tests\na,b\n", "no header with a 'question' column"),
        ("question,Tests,tests\n", "line 1: two columns are named 'tests'"),
        ("question,tests\na,b\nAdd 1, 2,c\n", "line 3: 'c' is beyond the last named column"),
        ('question,tests\na,"b\nc,d\n', "line 2: this row cannot be read"),
        ("question\nok\nGrüße\n".encode("cp1252"), "line 3: this is not UTF-8"),
        (saved().encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_cannot_be_read_says_where_and_why(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"absent\.csv: No such file"):
        read_sheet(tmp_path / "absent.csv", "question")


cells = st.text(alphabet='ab ,;|\t"\n', max_size=8).map(lambda text: f"x{text}")


@given(st.lists(st.tuples(cells, cells), max_size=4), st.sampled_from(",;\t|"))
def test_any_cells_come_back_as_written(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(written(rows, separator))
    assert [tuple(row.cells.values()) for row in read_sheet(path, "question")] == rows
