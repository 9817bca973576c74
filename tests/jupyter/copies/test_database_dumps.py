"""Finding, dumping, putting back and reconnecting databases. This kernel-side code needs no kernel to run."""

import contextlib
import io
import pickle
import sqlite3
import subprocess
import sys

import duckdb
import pandas as pd
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from langcode._kernel.copying.connections import handles_in
from langcode._kernel.databases import finding, reconnecting
from langcode._kernel.transfer.wire import Refusal

SQLITE = """
create table t(a integer primary key autoincrement, b text unique, c as (a * 2));
insert into t(b) values ('x'), ('y'), (cast(x'ff' as text));
create table "odd"" name"(k primary key, rowid, t references t on delete cascade) without rowid;
insert into "odd"" name" values (1.0, x'00', 1);
create table gaps(a); insert into gaps values (1), (2), (3); delete from gaps where a = 2;
create index by_b on t(b desc);
create view v as select * from t;
create trigger log after insert on t begin insert into gaps values (new.a); end;
create virtual table words using fts5(text); insert into words values ('hello world');
create temp table scratch as select 1 as a;
attach ':memory:' as side; create table side.s as select 1 as a;
pragma user_version = 7; pragma foreign_keys = on;
"""
DUCKDB = """
create type mood as enum ('up', 'down'); create sequence ids;
create table t(a int primary key default nextval('ids'), b text collate nocase, c int as (a * 2), m mood);
insert into t(b, m) values ('x', 'up'), ('y', null);
create table "a"" child"(a int references t(a), f double); insert into "a"" child" values (1, 0.0);
create table tree(id int primary key, up int references tree(id));
insert into tree values (1, null); insert into tree values (2, 1);
create table plain(b text collate nocase, l int[]); insert into plain values ('x', [1]), ('y', []);
create index by_b on plain(b); create view v as select * from t;
create macro plus(x, y := 2) as x + y; create macro rows_of(x) as table select x;
create schema other; create table other.o as select 1 as a;
create temp table scratch as select 1 as a; create temp view recent as from scratch;
attach ':memory:' as side; create table side.s as select 1 as a;
"""


@pytest.fixture
def closing():
    """Closes the databases of whatever it is given, after the test."""
    held = []
    yield lambda value: held.append(value) or value
    for database in finding.databases_in(held):
        database.close()


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "it's.db")


def only(value):
    (database,) = finding.databases_in(value)
    return database


def column(connection, query="select a from t"):
    return [row[0] for row in connection.execute(query).fetchall()]


def again(value):
    class Pickler(pickle.Pickler):
        def reducer_override(self, each):
            if not reconnecting.is_handle(type(each)):
                return NotImplemented
            return reconnecting.reconnect, (reconnecting.describe(each),)

    Pickler(stream := io.BytesIO()).dump(value)
    return pickle.loads(stream.getvalue())


def small(connection):
    connection.execute("create table t(a int)")
    connection.execute("insert into t values (1)")
    connection.commit()
    return connection


@pytest.mark.parametrize("place", ["memory", "file", "wal"])
def test_sqlite_goes_back(closing, path, place):
    connection = closing(sqlite3.connect(":memory:" if place == "memory" else path))
    if place == "wal":
        connection.execute("pragma journal_mode = wal")
    connection.executescript(SQLITE)
    connection.row_factory, connection.text_factory = sqlite3.Row, bytes
    database = only({"deep": [connection.cursor()]})
    assert (database.kind, database.path) == ("sqlite", None if place == "memory" else path)
    before, dump = database.contents(), database.dump()
    for change in [
        "delete from t",
        "insert into t(b) values ('z')",
        "drop view v; drop table gaps; create table new(a integer primary key autoincrement); analyze",
        "alter table gaps add column b; drop index by_b; drop trigger log; pragma user_version = 8",
        'update "odd"" name" set k = 1',
        "insert into words values ('goodbye world'); select * from words('world')",
        "drop table words",
        "drop table scratch; create temp table other(a); delete from side.s",
        "detach side; attach ':memory:' as more",
        "begin; delete from gaps",
    ]:
        version = database.version()
        assert version is not None and version == database.version()
        connection.executescript(change)
        assert database.version() != version and database.contents() != before, change
        assert database.put_back(dump) is None, change
        assert database.contents() == before and not connection.in_transaction, change
        assert column(connection, "select text from words('world')") == [b"hello world"]
    assert column(connection, "select rowid from gaps") == [1, 3]
    assert column(connection, "pragma foreign_keys") == [1]
    assert column(connection, "pragma integrity_check") == [b"ok"]
    writes = connection.total_changes
    assert database.put_back(dump) is None and connection.total_changes == writes


@pytest.mark.parametrize("in_file", [False, True])
def test_duckdb_goes_back(closing, path, in_file):
    connection = closing(duckdb.connect(path if in_file else ":memory:"))
    connection.execute(DUCKDB)
    database = only([connection, cursor := connection.cursor()])
    assert (database.kind, database.path) == ("duckdb", path if in_file else None)
    before, dump = database.contents(), database.dump()
    for change in [
        "insert into t(b) values ('z'); drop macro plus; drop schema other cascade; create table new(a int)",
        "update plain set b = upper(b)",
        "drop table scratch; create temp macro m() as 1; delete from side.s",
        "detach side; attach ':memory:' as more; use more",
        "begin; delete from plain",
    ]:
        version = database.version()
        connection.execute(change)
        assert database.version() != version and database.contents() != before, change
        assert database.put_back(dump) is None, change
        assert database.contents() == before and database.version() == version, change
    assert column(cursor, "insert into t(b) values ('w') returning plus(a)") == [5]


def test_duckdb_writes_nothing_if_nothing_changed(closing):
    connection = closing(small(duckdb.connect()))
    database, oid = only(connection), column(connection, "select table_oid from duckdb_tables()")
    assert database.put_back(database.dump()) is None
    assert column(connection, "select table_oid from duckdb_tables()") == oid


def test_duckdb_transactions_and_half_read_results(closing):
    connection = closing(small(duckdb.connect()))
    database = only(connection)
    connection.execute("from range(3)").fetchone()
    dump = database.dump()
    assert connection.fetchall() == [(1,), (2,)]
    connection.execute("delete from t; from range(3)").fetchone()
    assert database.put_back(dump) is None and column(connection) == [1]
    dump = database.dump()
    with pytest.raises(duckdb.Error):
        connection.execute("begin; delete from t; select error('no')")
    assert database.put_back(dump) is None and column(connection) == [1]
    connection.execute("begin; insert into t values (2)")
    with pytest.raises(Refusal, match="open transaction"):
        database.dump()
    assert column(connection) == [1, 2]


def test_a_failure_leaves_all_as_it_was(closing, path):
    connection = closing(sqlite3.connect(path))
    connection.create_function("twice", 1, lambda a: a * 2, deterministic=True)
    small(connection).execute("create index i on t(twice(a))")
    database = only(connection)
    dump = database.dump()
    connection.executescript("drop index i; update t set a = 5")
    connection.create_function("twice", 1, lambda a: 1 / 0, deterministic=True)
    assert "could not be put back" in database.put_back(dump)
    assert column(connection) == [5] and not connection.in_transaction


def test_a_half_read_cursor_is_no_obstacle(closing):
    connection = closing(small(sqlite3.connect(":memory:")))
    database = only(connection)
    dump = database.dump()
    connection.executescript("create table new as select 1 union select 2 union select 3")
    cursor = connection.execute("select * from new")
    assert database.put_back(dump) is None
    assert column(cursor, "select name from sqlite_master") == ["t"]


@pytest.mark.parametrize("in_file", [False, True])
def test_uncommitted_rows_stay_uncommitted(closing, path, in_file):
    connection = closing(small(sqlite3.connect(path if in_file else ":memory:")))
    connection.execute("insert into t values (2)")
    database = only(connection)
    dump = database.dump()
    connection.execute("delete from t")
    assert database.put_back(dump) is None and column(connection) == [1, 2]
    connection.execute("insert into t values (3)")
    connection.commit()
    reason = database.put_back(dump)
    assert column(connection) == [1, 2]
    connection.rollback()
    if in_file:
        assert reason is None and column(connection) == [1]
    else:
        assert "had not been committed" in reason


def test_a_transaction_that_had_written_nothing_is_begun_again(closing):
    connection = closing(small(sqlite3.connect(":memory:")))
    connection.execute("begin")
    database = only(connection)
    dump = database.dump()
    connection.executescript("delete from t")
    assert database.put_back(dump) is None and column(connection) == [1] and connection.in_transaction


def test_an_attached_file_goes_back_and_two_connections_are_not_strangers(closing, path):
    reader, writer = closing([small(sqlite3.connect(path)), sqlite3.connect(path)])
    writer.execute("attach ? as side", [f"{path}2"]).execute("create table side.s as select 1 as a")
    database = only([reader, writer])
    dump = database.dump()
    writer.executescript("delete from t; drop table s")
    assert database.put_back(dump, shared=True) is None and database.paths() == [path, f"{path}2"]
    assert column(reader) == column(writer, "select a from s") == [1]


def test_duckdb_with_registered_objects_and_nested_types(closing):
    connection = closing(small(duckdb.connect()))
    connection.register("frame", pd.DataFrame({"a": [7]}))
    connection.execute(
        """create table nested as select {'a': [1]} s, map {'k': 1.5} m, '{}'::json j, uuid() u, interval 1 day i;
        create table gone(a int); create view broken as from gone; drop table gone;
        create view over_frame as from frame; create macro one() as 1; create table d(a int default one())"""
    )
    database = only(connection)
    before, dump = database.contents(), database.dump()
    connection.execute("delete from nested; create temp table extra as from frame")
    assert database.put_back(dump) is None and database.contents() == before
    assert column(connection, "from over_frame") == [7]
    assert column(connection, "insert into d default values returning a") == [1]
    connection.unregister("frame")
    assert database.put_back(dump) == "view `temp.frame` cannot be made again"


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_someone_elses_commit_is_never_undone(closing, path, mode):
    connection = closing(small(sqlite3.connect(path, isolation_level=None)))
    connection.execute(f"pragma journal_mode = {mode}")
    other, database = closing(sqlite3.connect(path, isolation_level=None)), only(connection)
    dump = database.dump()
    connection.execute("delete from t")
    assert database.put_back(dump, shared=True) is None and column(other) == [1]
    dump = database.dump()
    other.execute("insert into t values (2)")
    assert database.put_back(dump, shared=True) is None and column(connection) == [1, 2]
    connection.execute("insert into t values (3)")
    assert "another connection" in database.put_back(dump, shared=True)
    assert column(other) == [1, 2, 3]
    assert database.put_back(dump) is None and column(other) == [1]


def test_a_closed_connection_is_a_reason(path):
    database = only(connection := small(sqlite3.connect(path)))
    dump = database.dump()
    database.close()
    assert "closed" in database.put_back(dump) and finding.databases_in(connection) == []


@pytest.mark.parametrize(
    ("url", "pool"),
    [
        ("sqlite://", None),
        ("sqlite://", sa.StaticPool),
        ("sqlite:///{}", None),
        ("sqlite:///{}", sa.NullPool),
        ("duckdb:///:memory:", None),
        ("duckdb:///{}", sa.NullPool),
    ],
)
def test_engines_go_back(closing, path, url, pool):
    engine = closing(sa.create_engine(url.format(path), poolclass=pool))
    database = only(engine)
    assert database.path == (path if "{}" in url else None)
    empty = database.dump()
    with engine.begin() as connection:
        connection.exec_driver_sql("create table t as select 1 as a")
    with engine.connect() as connection:
        database = only([engine, connection])
        dump = database.dump()
        connection.exec_driver_sql("delete from t")
        connection.commit()
        connection.exec_driver_sql("insert into t values (2)")
        assert database.put_back(dump) is None and not connection.in_transaction()
        assert connection.exec_driver_sql("select a from t").all() == [(1,)]
    with closing(again(engine)).connect() as connection:
        assert connection.exec_driver_sql("select a from t").all() == [(1,)]
    assert only(engine).put_back(empty) is None and only(engine).contents() == {}


@pytest.mark.parametrize("url", ["sqlite://", "sqlite:///{}"])
def test_a_session_forgets(closing, path, url):
    class Base(orm.DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "t"
        id = sa.Column(sa.Integer, primary_key=True)
        a = sa.Column(sa.Integer)

    Base.metadata.create_all(engine := sa.create_engine(url.format(path)))
    session = closing(orm.sessionmaker(engine, expire_on_commit=False)())
    session.add(row := Row(a=1))
    session.commit()
    database = only(session)
    dump = database.dump()
    row.a = 2
    session.commit()
    session.add(Row(a=3))
    session.flush()
    assert database.put_back(dump) is None
    assert row.a == 1 and session.query(Row).count() == 1
    dump = database.dump()
    row.a = 4
    session.flush()
    assert database.put_back(dump) is None and row.a == 1
    copy = closing(again(session))
    assert copy.query(Row).one().a == 1 and not copy.expire_on_commit


def test_sqlite_is_reconnected_with_its_settings(closing, path):
    connection = closing(sqlite3.connect(":memory:", detect_types=3, isolation_level=None))
    connection.executescript(SQLITE)
    connection.row_factory = sqlite3.Row
    connection.create_function("twice", 1, abs)
    assert reconnecting.losses(connection) == ["the function `twice`"]
    copy, cursor = closing(again([connection, connection.cursor()]))
    assert cursor.connection is copy and only(copy).contents() == only(connection).contents()
    assert (copy.row_factory, copy.isolation_level) == (sqlite3.Row, None)
    assert column(copy, "pragma foreign_keys") == [1] and reconnecting.describe(copy)["detect_types"] == 3

    small(sqlite3.connect(path)).close()
    reader = closing(again(closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True))))
    assert column(reader) == [1]
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        reader.execute("delete from t")
    with pytest.raises(Refusal, match="is not there"):
        reconnecting.reconnect({**reconnecting.describe(reader), "path": f"{path}.gone"})


def test_duckdb_is_reconnected_with_its_settings(closing, path):
    connection = closing(duckdb.connect())
    connection.execute(f"{DUCKDB}; create temp macro m() as 1; set default_order = 'desc'")
    assert reconnecting.losses(connection) == ["the macro `temp.m`"]
    copy, cursor = closing(again([connection, connection.cursor()]))
    assert only(connection).contents().keys() - only(copy).contents().keys() == {"macro `temp.m`"}
    cursor.execute("delete from plain")
    assert column(copy, "from plain") == [] and column(connection, "select b from plain") == ["x", "y"]
    assert column(copy, "select a from t order by a") == [2, 1]

    small(duckdb.connect(path)).close()
    with duckdb.connect(path, read_only=True) as reader:
        described = reconnecting.describe(reader)
    with reconnecting.reconnect(described) as reader, pytest.raises(duckdb.Error, match="read-only"):
        reader.execute("delete from t")


def test_the_default_connection_is_found_only_once_it_is_used():
    script = """
import duckdb, psutil
from langcode._kernel.databases import finding, reconnecting
from langcode._kernel.databases.duckdb import default_connection
threads = psutil.Process().num_threads()
assert default_connection() is None and default_connection() is None
assert psutil.Process().num_threads() <= threads
duckdb.sql("create table t as select 100 as a")
(database,) = finding.databases_in(default_connection())
dump, described = database.dump(), reconnecting.describe(duckdb.default_connection())
duckdb.sql("update t set a = 200")
assert database.put_back(dump) is None
print(duckdb.sql("from t").fetchall())
database.close()
reconnecting.reconnect(described)
print(duckdb.sql("from t").fetchall())
duckdb.set_default_connection(duckdb.connect(config={"default_order": "desc"}))
assert len(finding.databases_in(default_connection())) == 1
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[(100,)]"] * 2


def test_variables_that_share_a_database_get_one_object(closing, path):
    with contextlib.closing(sqlite3.connect(path)) as first:
        namespace = {"a": first, "b": sa.create_engine(f"sqlite:///{path}"), "n": 1}
        namespace.update(c=closing(duckdb.connect()), d=closing(duckdb.connect()))
        namespace["e"] = namespace["c"].cursor()
        found = finding.databases_of({name: handles_in(value) for name, value in namespace.items()})
    assert found["a"] == found["b"] and found["c"] == found["e"] != found["d"] and "n" not in found
