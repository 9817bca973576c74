"""What the model is told about a SQLite or DuckDB file."""

import contextlib
import sqlite3
import subprocess
import sys

import duckdb
import pytest

from langcode._kernel.inspecting.schemas import describe_file

SHOP = """
CREATE TABLE customers (id INTEGER PRIMARY KEY, city TEXT);
CREATE TABLE "order" (day INTEGER, number INTEGER, buyer INTEGER REFERENCES customers (id), PRIMARY KEY (number, day));
CREATE TABLE "a""; DROP TABLE customers; --'" ("unit price" DOUBLE);
CREATE VIEW cities AS SELECT city FROM customers;
INSERT INTO customers VALUES (1, 'Oslo'), (2, 'Rome'), (3, 'Oslo'), (4, 'Bern');
"""
MANY = "".join(f"CREATE TABLE log_{n} (id INTEGER PRIMARY KEY, note TEXT);" for n in range(497))
EITHER = pytest.mark.parametrize("library", [sqlite3, duckdb], ids=["sqlite3", "duckdb"])


def make(library, path, script):
    with contextlib.closing(library.connect(str(path))) as connection:
        getattr(connection, "executescript", connection.execute)(f"BEGIN; {script} COMMIT;")
    return str(path)


def in_another_process(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False).stderr


@EITHER
def test_a_file_is_described_with_its_keys_and_the_call_that_opens_it(library, tmp_path):
    path = make(library, tmp_path / "my #1.db", SHOP)
    before = (tmp_path / "my #1.db").read_bytes()
    text = describe_file(path, "Which city orders most?")
    assert "database with 3 tables and 1 view" in text
    assert "primary key (number, day); (buyer) references customers (id)" in text
    assert '- "order": day INTEGER' in text and "- view cities: city" in text
    assert """- "a""; DROP TABLE customers; --'": "unit price" DOUBLE\n  It has no rows.""" in text
    assert "It has 4 rows, and begins:\n  1 | Oslo" in text and "city: 'Oslo', 'Rome', 'Bern'" in text
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]
    call = text.partition("Open it with ")[2].partition(".\n")[0]
    with contextlib.closing(eval(call)) as connection:
        assert connection.execute("SELECT count(*) FROM customers").fetchall() == [(4,)]


@EITHER
def test_of_500_tables_those_of_the_question_come_first_and_the_rest_are_counted(library, tmp_path):
    path = make(library, tmp_path / "t.db", MANY + SHOP)
    text = describe_file(path, "How many orders are there?")
    described = [line[2:].partition(":")[0] for line in text.splitlines() if line.startswith("- ")]
    assert described[:2] == ['"order"', "customers"] and len(text) < 4_300
    named, _, left = text.partition("Not described: ")[2].partition(" more.")[0].rpartition(" and ")
    assert len(described) + len(named.split(", ")) + int(left) == 501
    assert describe_file(path, "请统计log_321的行数").splitlines()[1].startswith("- log_321:")
    with contextlib.closing(library.connect(path)) as connection:
        assert "log_496" in str(connection.execute(text.rpartition("column: ")[2]).fetchall())


def test_a_wide_table_keeps_the_columns_that_the_question_names(tmp_path):
    columns = ", ".join(f"measure_{n} REAL" for n in range(900))
    path = make(sqlite3, tmp_path / "t.db", f"CREATE TABLE t ({columns}, 销售额 REAL, id PRIMARY KEY);")
    text = describe_file(path, "请计算销售额的总和")
    assert (
        '"销售额" REAL, id; primary key (id); 842 more columns not shown' in text and "sqlite_master" in text
    )


def test_a_broken_view_and_wal_mode_do_no_harm(tmp_path):
    path = make(sqlite3, tmp_path / "t.db", SHOP + "CREATE VIEW broken AS SELECT * FROM gone;")
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE late (x)")
        assert "- late: x" in describe_file(path, "")
    assert "- view cities" in describe_file(path, "")
    assert [each.name for each in tmp_path.iterdir()] == ["t.db"]


@EITHER
def test_a_file_that_is_open_here_is_described_and_stays_locked(library, tmp_path):
    path = make(library, tmp_path / "t.db", SHOP)
    with contextlib.closing(library.connect(path)) as connection:
        connection.execute("BEGIN IMMEDIATE" if library is sqlite3 else "BEGIN")
        text = describe_file(path, "")
        assert f"connect({path!r}).\n" in text and "- customers" in text
        options = ", timeout=0" if library is sqlite3 else ""
        write = f"import {library.__name__} as db; db.connect({path!r}{options}).execute('DROP VIEW cities')"
        assert "lock" in in_another_process(write)


def test_a_file_that_cannot_be_opened_gives_the_reason(tmp_path):
    path = make(duckdb, tmp_path / "t.duckdb", SHOP)
    with duckdb.connect(path, config={"threads": 1}), pytest.raises(OSError, match="has it open already"):
        describe_file(path, "")
    hold = f"import duckdb; held = duckdb.connect({path!r}); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(OSError, match="another process has locked it"):
            describe_file(path, "")
        other.communicate(b"\n")
    (tmp_path / "Thumbs.db").write_text("something else")
    with pytest.raises(ValueError, match="neither a SQLite nor a DuckDB"):
        describe_file(str(tmp_path / "Thumbs.db"), "")
