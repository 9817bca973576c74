"""Databases in checkpoints by copy and in saved states."""

import contextlib
import sqlite3
import uuid
from pathlib import Path

import pytest

from langcode.jupyter import Jupyter
from tests.jupyter.copies.conftest import with_kernels
from tests.jupyter.workspace.conftest import run
from tests.support.processes import KERNEL_ENV

SQLITE = "def sql(text):\n    with db: return db.execute(text).fetchall()"
DUCKDB = "def sql(text): return db.execute(text).fetchall()"
ALCHEMY = """
def sql(text):
    with db.begin() as connection:
        result = connection.execute(sa.text(text))
        return result.returns_rows and list(map(tuple, result))
"""
IN_MEMORY = {
    "sqlite": f"import sqlite3; db = sqlite3.connect(':memory:')\n{SQLITE}",
    "duckdb": f"import duckdb; db = duckdb.connect()\n{DUCKDB}",
    "duckdb.sql": "import duckdb; db = None\ndef sql(text): return duckdb.execute(text).fetchall()",
    "engine": f"import sqlalchemy as sa; db = sa.create_engine('sqlite://'){ALCHEMY}",
}
IN_A_FILE = {
    "sqlite file": f"import sqlite3; db = sqlite3.connect('shop.db')\n{SQLITE}",
    "duckdb file": f"import duckdb; db = duckdb.connect('shop.db')\n{DUCKDB}",
    "engine file": f"import sqlalchemy as sa; db = sa.create_engine('sqlite:///shop.db'){ALCHEMY}",
}
KINDS = IN_MEMORY | IN_A_FILE
FILL = "\nsql('create table t (n int)'); sql('insert into t values (100)');"
DOUBLE = "sql('update t set n = 2 * n');"
READ = "sql('select n from t')[0][0]"
POLARS = "import polars; polars.DataFrame({'a': [1]}).sum();"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Polars has run in the first, so its checkpoints are copies."""
    with contextlib.ExitStack() as stack:
        sessions = [
            stack.enter_context(Jupyter.local(KERNEL_ENV, 60_000, cwd=tmp_path_factory.mktemp("databases")))
            for _ in range(2)
        ]
        run(sessions[0], POLARS)
        for each in sessions:
            run(each, "import os, sys; sys.home = os.getcwd()")
        yield sessions


def cleared(jupyter):
    """Without variables or tables in `duckdb.sql`, and in a new folder."""
    folder = uuid.uuid4().hex
    run(jupyter, "%reset -f\nimport os, sys; os.chdir(sys.home)")
    run(jupyter, f"os.mkdir({folder!r}); os.chdir({folder!r})")
    run(jupyter, "if 'duckdb' in sys.modules: sys.modules['duckdb'].close()")
    return jupyter


@pytest.fixture
def shop(pair):
    return cleared(pair[0])


@pytest.fixture
def other(pair):
    return cleared(pair[1])


def folder_of(jupyter):
    return Path(jupyter.evaluate("__import__('os').getcwd()"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_database_goes_back_and_forward_through_its_connection(shop, copier, kind):
    run(shop, f"{KINDS[kind]}{FILL} same = id(db)")
    before = copier.take(shop, files=True)
    assert before.uncopied == {}
    run(shop, f"{DOUBLE} sql('create table extra (n int)');")
    after = copier.take(shop, files=True)
    paths = (str(folder_of(shop) / "shop.db"),) if kind in IN_A_FILE else ()
    assert with_kernels(shop, before.prepare_restore).databases == paths
    assert copier.report(shop, before).complete
    assert run(shop, f"sql('create table extra (n int)'); {READ}, id(db) == same") == "(100, True)"
    assert copier.report(shop, after).complete
    assert run(shop, READ) == "200"


@pytest.mark.parametrize("kind", ["sqlite", "duckdb.sql", *IN_A_FILE])
def test_a_preview_of_a_database_is_discarded_or_committed(shop, kind):
    folder = folder_of(shop)
    with shop.preview(f"{KINDS[kind]}{FILL}") as preview:
        assert preview.report.complete, preview.report
        assert list(folder.iterdir()) == []
        assert preview.commit().complete
    with shop.preview("sql('delete from t')") as preview:
        assert preview.report.complete, preview.report
    assert run(shop, READ) == "100"
    with shop.preview(DOUBLE) as preview:
        assert preview.commit().complete
    assert run(shop, READ) == "200"


@pytest.mark.parametrize("kind", IN_MEMORY)
def test_a_database_in_memory_is_saved_and_loaded(shop, other, tmp_path, kind):
    run(shop, KINDS[kind] + FILL)
    assert shop.save(tmp_path / "a.state") == {}
    assert other.load(tmp_path / "a.state") == {}
    assert run(other, DOUBLE + READ) == "200"
    assert run(shop, READ) == "100"


@pytest.mark.parametrize("kind", IN_A_FILE)
def test_a_load_connects_to_a_file_and_never_writes_it(shop, tmp_path, kind):
    run(shop, KINDS[kind] + FILL)
    assert shop.save(tmp_path / "a.state") == {}
    run(shop, f"{DOUBLE}\n%reset -f")
    assert shop.load(tmp_path / "a.state") == {}
    assert run(shop, READ) == "200"
    run(shop, "%reset -f\nimport os; os.remove('shop.db')")
    assert "is not there" in shop.load(tmp_path / "a.state")["db"]
    assert not (folder_of(shop) / "shop.db").exists()


def test_databases_survive_a_crash_and_each_fork_has_its_own(tmp_path):
    with Jupyter.local(KERNEL_ENV, 60_000, cwd=tmp_path, recover=True) as jupyter:
        run(
            jupyter,
            f"""
            {POLARS} import duckdb, os, sqlite3
            memory = [duckdb, duckdb.connect(), sqlite3.connect(':memory:')]
            on_disk = sqlite3.connect('a.db', isolation_level=None)
            for db in [*memory, on_disk]: db.execute('create table t as select 1 as n')
            def read(): return [db.execute('select n from t').fetchall()[0][0] for db in [*memory, on_disk]]
            """,
        )
        double = "for db in memory: db.execute('update t set n = 2 * n')\n"
        result = jupyter.run_cell(double + "os._exit(1)")
        assert (result.status, result.missing, run(jupyter, "read()")) == ("died", {}, "[1, 1, 1, 1]")
        with jupyter.fork(exact=False) as fork:
            assert run(fork, double + "read()") == "[2, 2, 2, 1]"
        assert run(jupyter, "read()") == "[1, 1, 1, 1]"


def test_a_file_keeps_its_content_under_a_checkpoint_that_covers_no_files(shop, copier):
    run(shop, IN_A_FILE["sqlite file"] + FILL)
    copy = copier.take(shop)
    run(shop, f"{DOUBLE} sql('create temp table scratch (n)');")
    copier.restore(shop, copy)
    assert run(shop, f"{READ}, sql('select * from temp.sqlite_master')") == "(200, [])"


def test_a_file_that_someone_else_has_committed_to_is_left_and_named(shop, copier):
    run(shop, IN_A_FILE["sqlite file"] + FILL)
    copy, path = copier.take(shop, files=True), str(folder_of(shop) / "shop.db")
    run(shop, DOUBLE)
    with contextlib.closing(sqlite3.connect(path)) as theirs, theirs:
        theirs.execute("insert into t values (7)")
    assert "another connection has committed" in str(copier.report(shop, copy, others=[path]))
    assert run(shop, "sql('select n from t')") == "[(200,), (7,)]"


@pytest.mark.parametrize("kind", ["sqlite file", "duckdb"])
def test_an_unchanged_database_is_not_dumped_again(shop, copier, kind):
    run(shop, KINDS[kind] + FILL)
    copier.take(shop, files=True)
    counting = """
        import sys
        Database = next(module for name, module in sys.modules.items() if name.endswith('databases.database')).Database
        sys.dumps, dump = [], Database.dump
        Database.dump = lambda self, dump=dump, **options: sys.dumps.append(1) or dump(self, **options)
        del Database, dump
    """
    run(shop, counting)
    for cell in ("x = 1", READ):
        run(shop, cell)
        copier.take(shop, files=True)
    assert run(shop, "len(sys.dumps)") == "0"
    run(shop, DOUBLE)
    copier.take(shop, files=True)
    assert run(shop, "len(sys.dumps) > 0") == "True"


@pytest.mark.parametrize("kind", ["sqlite", "duckdb", "duckdb.sql"])
def test_a_database_that_the_undone_cell_closed_comes_back(shop, copier, kind):
    run(shop, KINDS[kind] + FILL)
    copy = copier.take(shop)
    run(shop, "(db or duckdb).close()")
    assert copier.report(shop, copy).complete
    assert run(shop, READ) == "100"


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_files_that_the_undone_cell_connected_to_or_attached_are_closed_first(shop, copier, kind):
    run(shop, KINDS[kind] + FILL)
    copy, library = copier.take(shop, files=True), "sqlite3" if kind == "sqlite" else "duckdb"
    run(
        shop,
        f"sql(\"attach 'one.db' as one\"); sql('create table one.t (n int)'); {library}.connect('two.db')",
    )
    shop.run_cell(
        f"(lambda held: held.execute('create table t (n int)') and 1 / 0)({library}.connect('three.db'))"
    )

    def check(open_files):
        paths = shop.evaluate("[each.path for each in __import__('psutil').Process().open_files()]")
        assert (open_files.databases, [path for path in paths if str(folder_of(shop)) in path]) == ((), [])

    assert copier.report(shop, copy, check).complete


def test_cursors_relations_sessions_and_uncopied_holders_keep_working(shop, copier):
    run(
        shop,
        """
        import duckdb, sqlite3, threading, sqlalchemy as sa, sqlalchemy.orm
        db, app = sqlite3.connect(':memory:'), {'db': sqlite3.connect(':memory:'), 'lock': threading.Lock()}
        cursor, closing, half = db.cursor(), db.cursor(), db.execute('select 1 union select 2')
        session = sa.orm.Session(sa.create_engine('sqlite://'))
        def everywhere(text): return [each(text) for each in (cursor.execute, app['db'].execute, duckdb.execute)]
        everywhere('create table t as select 1 as n'); session.execute(sa.text('create table t as select 1 as n'))
        session.commit(); relation = duckdb.table('t')
        """,
    )
    copy = copier.take(shop)
    assert set(copy.uncopied) == {"app", "half", "relation"}
    run(
        shop,
        "everywhere('update t set n = 2'); session.execute(sa.text('update t set n = 2')); closing.close()",
    )
    run(shop, "db.row_factory = sqlite3.Row; relation.fetchall();")
    report = copier.report(shop, copy)
    assert (set(report.uncopied), report.remaining) == ({"app", "half"}, ())
    run(shop, "rows = [each.fetchall() for each in everywhere('select n from t')] + [relation.fetchall()]")
    run(
        shop,
        "rows += [session.execute(sa.text('select n from t')).all(), closing.execute('select 1').fetchall()]",
    )
    assert run(shop, "rows == [[(1,)]] * 6, cursor.connection is db") == "(True, True)"


def test_what_a_new_connection_lacks_is_named(shop, other, copier, tmp_path):
    run(shop, f"{IN_MEMORY['sqlite']}\ndb.create_function('half', 1, lambda n: n / 2)")
    lacking = {"db": "its connection comes back without the function `half`"}
    assert shop.save(tmp_path / "a.state") == other.load(tmp_path / "a.state") == lacking
    copy = copier.take(shop)
    assert copier.report(shop, copy).complete
    assert "`half`" in str(copier.report(other, copy))
