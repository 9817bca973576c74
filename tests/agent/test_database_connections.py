"""What the model is told about the kernel's database connections, and that telling it disturbs nothing."""

import contextlib
import socket
import sqlite3
import sys
import threading
import types
import urllib.parse

import duckdb
import pandas as pd
import psycopg
import psycopg2
import pymysql
import pytest
import sqlalchemy as sa
import sqlalchemy.orm

from langcode._kernel.inspecting import connections, hints, secrets, survey
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode.agent._prompts.survey import _file_mentions
from tests.agent.conftest import py, told
from tests.agent.test_database_files import MANY, SHOP, make
from tests.jupyter.copies.conftest import with_kernels
from tests.support.postgresql import postgresql_server

PASSWORD = "s3 cr/et@w+rd'%"
QUOTED = urllib.parse.quote(PASSWORD, safe="")
KEYS = "primary key (number, day); (buyer) references customers (id)"


def described(question="", **namespace):
    return survey.survey(namespace, [], question)["databases"]


@pytest.fixture
def hint(tmp_path, monkeypatch):
    """Runs code that fails, and returns the hints."""
    programs = (tmp_path / f"program_{number}.py" for number in range(100))

    def run(code, **namespace):
        program = next(programs)
        program.write_text(code)
        with pytest.raises(Exception) as raised:
            exec(compile(code, str(program), "exec"), namespace)
        monkeypatch.setattr(sys, "last_value", raised.value, raising=False)
        return "\n".join(hints.for_last_error(namespace, [], []))

    return run


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:

        def later(handle):
            stack.callback(getattr(handle, "dispose", None) or handle.close)
            return handle

        yield later


@pytest.fixture
def shop(tmp_path):
    return make(sqlite3, tmp_path / "shop.db", SHOP)


def test_each_kind_of_handle_is_described_without_its_values(shop, tmp_path, closing):
    duck = make(duckdb, tmp_path / "shop.duckdb", SHOP)
    engine = closing(sa.create_engine(f"sqlite:///{shop}"))
    assert KEYS in described(db=engine)["db"] and engine.pool.checkedin() == 0
    odd = closing(sqlite3.connect(shop))
    odd.row_factory, odd.text_factory = lambda cursor, row: None, bytes
    session, connection = closing(sa.orm.Session(engine)), closing(engine.connect())
    for handle in (odd, session, connection, closing(duckdb.connect(duck))):
        text = described(db=handle)["db"]
        assert "3 tables and 1 view" in text and KEYS in text and "Oslo" not in text
    assert not (odd.in_transaction or session.in_transaction() or connection.in_transaction())
    found = described(app=types.SimpleNamespace(stores={"main": engine}), cursor=odd.cursor(), db=connection)
    assert list(found) == ["db", "cursor.connection", "app.stores['main']"]
    assert "like those of db" in found["cursor.connection"]
    odd.close()
    assert described(db=odd)["db"] == "db (sqlite3 connection): closed"
    assert "no tables" in described(db=sa.create_engine(f"sqlite:///{tmp_path}/new.db"))["db"]
    assert not (tmp_path / "new.db").exists()


def test_a_sqlite_transaction_stays_open_and_takes_no_lock(shop, closing):
    db, other = closing(sqlite3.connect(shop)), closing(sqlite3.connect(shop, timeout=0))
    db.executescript(
        "ATTACH ':memory:' AS [my side]; CREATE TABLE [my side].notes (x); CREATE TEMP TABLE t (y)"
    )
    text = described(db=db)["db"]
    assert '- "my side".notes: x' in text and "- temp.t: y" in text and KEYS in text
    db.execute("BEGIN")
    text = described(db=db)["db"]
    assert KEYS in text and "Temporary tables" in text
    other.executescript("INSERT INTO customers VALUES (5, 'Riga')")
    db.execute("CREATE TABLE pending (z)")
    rows = db.execute("SELECT id FROM customers")
    assert rows.fetchone() == (1,) and "- pending: z" in described(db=db)["db"]
    assert len(rows.fetchall()) == 4 and db.in_transaction
    db.rollback()
    assert "pending" not in described(db=db)["db"]


def test_a_locked_database_does_not_cost_the_others(shop, closing, monkeypatch):
    monkeypatch.setattr("langcode._kernel.inspecting.schemas.LOCK_SECONDS", 0)
    db, writer = closing(sqlite3.connect(shop, timeout=3_000)), closing(sqlite3.connect(shop))
    writer.execute("BEGIN EXCLUSIVE")
    found = described(db=db, other=closing(sqlite3.connect(":memory:")))
    assert "database is locked" in found["db"] and "no tables" in found["other"]
    assert db.execute("PRAGMA busy_timeout").fetchall() == [(3_000_000,)]


def test_duckdb_keeps_its_results_and_transactions(closing):
    db = closing(duckdb.connect())
    db.execute(
        f"{SHOP} CREATE SCHEMA hr; CREATE TABLE hr.staff (id INT); CREATE TEMP TABLE t (y INT); USE hr"
    )
    text = described(db=db)["db"]
    assert "- staff: id" in text and "- main.customers" in text and "- t: y" in text
    assert db.execute("FROM range(5000)").fetchone() == (0,)
    text = described(db=db)["db"]
    assert "- memory.hr.staff" in text and "Temporary tables" in text and len(db.fetchall()) == 4_999
    reader = db.sql("FROM range(500000)").to_arrow_reader(1_000)
    first = reader.read_next_batch()
    assert "staff" in described(db=db)["db"] and len(first) + len(reader.read_all()) == 500_000
    db.execute("BEGIN; CREATE TABLE pending (z INT)")
    assert "pending: z" in described(db=db)["db"] and db.execute("FROM pending").fetchall() == []
    with pytest.raises(duckdb.ConstraintException):
        db.execute("INSERT INTO main.customers VALUES (1, 'Oslo')")
    assert "customers" in described(db=db)["db"]
    db.rollback()
    assert "pending" not in described(db=db)["db"]


@pytest.mark.parametrize(
    "code",
    [
        "lite.execute(query)",
        "duck.sql(query).fetchall()",
        "duck.execute(query)",
        "pd.read_sql(query, lite)",
        "pd.read_sql(query, engine)",
        "pd.read_sql(query, str(engine.url))",
        "with engine.connect() as c:\n    c.execute(sa.text(query))",
        "def load(cursor):\n    cursor.execute(query)\nload(lite.cursor())",
        "with duckdb.connect('shop.duckdb') as c:\n    c.execute(query)",
    ],
)
def test_a_wrong_name_gets_the_real_ones(code, shop, tmp_path, hint, closing, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {
        "unrelated": closing(sqlite3.connect(":memory:")),
        "lite": closing(sqlite3.connect(shop)),
        "engine": closing(sa.create_engine(f"sqlite:///{shop}")),
        "pd": pd,
        "sa": sa,
        "duckdb": duckdb,
    }
    if "duck" in code:
        path = make(duckdb, tmp_path / "shop.duckdb", SHOP)
        given["duck"] = None if "with" in code else closing(duckdb.connect(path))
    text = hint(code, query="SELECT * FROM customer", **given)
    assert (
        "closest to 'customer' first: customers, " in text and "The columns of customers: id, city." in text
    )
    assert "unrelated" not in text
    text = hint(code, query='SELECT o.buyer_id FROM "order" o', **given)
    assert "The columns of \"order\", the closest to 'buyer_id' first: buyer, " in text
    text = hint(code, query='SELECT city FROM "order"', **given)
    assert "Other tables have: customers.city" in text
    assert "closest" not in hint(code, query="SELEC 1", **given)


def test_the_closest_of_500_tables_comes_first(tmp_path, hint, closing):
    engine = closing(sa.create_engine(f"sqlite:///{make(sqlite3, tmp_path / 't.db', MANY + SHOP)}"))
    text = hint("pd.read_sql_table('logs_321', engine)", pd=pd, engine=engine)
    assert "first: log_321, " in text and " more." in text and len(text) < 1_000


def test_passwords_are_found_wherever_a_connection_has_them():
    holder = types.SimpleNamespace(engine=sa.create_engine(f"postgresql+psycopg://me:{QUOTED}@127.0.0.1/db"))
    for value in [
        holder,
        sa.orm.sessionmaker(holder.engine),
        sa.create_engine("postgresql+psycopg2://me@127.0.0.1/db", connect_args={"password": PASSWORD}),
        sa.URL.create("mysql", "me", query={"password": PASSWORD}),
        pymysql.Connection(host="127.0.0.1", password=PASSWORD, defer_connect=True),
        f"postgresql://me:{QUOTED}@127.0.0.1/db",
        {"host": "127.0.0.1", "password": PASSWORD},
    ]:
        found = survey.survey({"_private": value}, [], "")["secrets"]
        shown = f"{PASSWORD} {PASSWORD!r} {QUOTED} {urllib.parse.quote_plus(PASSWORD)}"
        shown += holder.engine.url.render_as_string(hide_password=False)
        assert "s3" not in secrets.mask(shown, found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mysql+pymysql://me:a%2Fb@db/shop", ["a%2Fb", "a/b"]),
        ("host=db password=hunter2 user=me", ["hunter2"]),
        ("host=db password='two words'", ["two words"]),
        ("Server=db;UID=me;PWD={a;b};", ["a;b"]),
        ("postgresql://db/shop?password=hunter2&sslmode=require", ["hunter2"]),
        ('connect(host="db", password="hunter2")', ["hunter2"]),
        ("connect(host=host, password=word)", []),
        ("Engine(postgresql://me:***@db/shop) f'mysql://me:{word}@db' host=db password=xxx", []),
        ("https://example.org:8080/people/@me", []),
    ],
)
def test_passwords_in_text(text, expected):
    assert secrets.passwords_in(text) == expected


def test_a_short_password_is_masked_without_garbling_other_text():
    text = "mysql://me:test@db {'password': 'test'} the latest test\ntest\nx7-q"
    masked = "mysql://me:<secret>@db {'password': '<secret>'} the latest test\n<secret>\n<secret>"
    assert secrets.mask(text, ["test", "x7-q"]) == masked
    assert (
        secrets.mask("postgresql://me:postgres@db", ["postgres", "secret"]) == "postgresql://me:<secret>@db"
    )


def test_hints_have_no_password_that_the_program_read(hint):
    url = f"postgresql://someone_with_a_long_name:{'hunter2' * 5}@127.0.0.1/{'shop' * 20}"
    text = hint("len(urls, login, password=word)", urls=[url], login={"pwd": "hunter3"}, word="hunter4")
    assert "urls was ['postgresql://someone" in text and "hunter" not in text


@pytest.fixture
def silent_port():
    """Takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_a_silent_server_does_not_hang_the_survey(silent_port, shop, closing, monkeypatch):
    monkeypatch.setattr(connections, "_WAIT_SECONDS", 0)
    engine = sa.create_engine(f"mysql+pymysql://me@127.0.0.1:{silent_port}/db")
    found = described(engine=engine, db=closing(sqlite3.connect(shop)))
    assert "did not answer" in found["engine"] and KEYS in found["db"]
    assert "has still not answered" in described(engine=engine)["engine"]


def test_an_agent_is_told_of_tables_and_never_of_the_password(agent_of, jupyter, shop):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"mysql+pymysql://me:{QUOTED}@127.0.0.1:{unused.getsockname()[1]}/db"
        setup = f"import sqlite3, sqlalchemy as sa\ndb, engine = sqlite3.connect('shop.db'), sa.create_engine({url!r})"
        assert jupyter.run_cell(setup).status == "ok"
        leak = "print(engine.url.password, engine.url.render_as_string(False))\ndb.execute('SELECT * FROM customer')"
        agent, model = agent_of(
            py(leak), py("print(db.execute('SELECT count(*) FROM customers').fetchall())")
        )
        point = jupyter.checkpoint(exact=False, files=False)
        run = agent.run("How many customers are there?")
        report = jupyter.restore(point)
    assert run.success and "127.0.0.1" not in str(report) and "shop.db" not in str(report)
    assert KEYS in told(model, 0) and "engine (SQLAlchemy Engine): its tables could not be listed" in told(
        model, 0
    )
    assert "first: customers" in told(model) and "me:<secret>@" in told(model) and "s3" not in told(model)


@pytest.mark.parametrize(
    ("question", "name"),
    [
        ("请分析销售 数据.csv的总额", "销售 数据.csv"),
        ("まず売上 2024.xlsxを読んで", "売上 2024.xlsx"),
        ("请看「my data.csv」", "my data.csv"),
        ("用pandas读data/a b.csv，求和", "data/a b.csv"),  # noqa: RUF001
        ("ช่วยอ่านยอด ขาย.csvให้หน่อย", "ยอด ขาย.csv"),
        ("Lies „Umsatz Mai.csv“.", "Umsatz Mai.csv"),
    ],
)
def test_a_files_name_is_found_in_any_script(question, name):
    (paths,) = _file_mentions(question)
    assert name in paths and paths == sorted(paths, key=len, reverse=True)


def test_a_part_of_another_name_is_not_taken_for_a_file():
    mentions = _file_mentions("metadata.csv old_data.csv old/data.csv ädata.csv data.csvx")
    assert len(mentions) == 4 and not any("data.csv" in paths for paths in mentions)


@pytest.fixture(scope="module")
def port():
    with postgresql_server() as number:
        with psycopg.connect(host="127.0.0.1", port=number, user="test", dbname="postgres") as admin:
            admin.execute(psycopg.sql.SQL("CREATE USER me PASSWORD {}").format(PASSWORD))
            admin.execute(
                f"""CREATE TABLE forbidden (x INT); GRANT CREATE ON DATABASE postgres TO me;
                GRANT CREATE ON SCHEMA public TO me; SET ROLE me; {MANY} {SHOP.replace("DOUBLE", "REAL")}
                CREATE SCHEMA "HR";
                CREATE TABLE "HR"."Staff" ("Full Name" TEXT, customer INT REFERENCES customers, tags TEXT[])"""
            )
        yield number


@pytest.fixture(params=["psycopg", "psycopg2", "connection", "session"])
def server(request, port, closing):
    """A handle to PostgreSQL, and a function that runs a statement on it."""
    if request.param.startswith("psycopg"):
        library = psycopg if request.param == "psycopg" else psycopg2
        db = closing(
            library.connect(host="127.0.0.1", port=port, user="me", password=PASSWORD, dbname="postgres")
        )
        return db, lambda statement: db.cursor().execute(statement)
    driver = "psycopg" if request.param == "session" else "psycopg2"
    url = f"postgresql+{driver}://me:{QUOTED}@127.0.0.1:{port}/postgres"
    engine = closing(sa.create_engine(url, pool_size=1, max_overflow=0))
    db = closing(sa.orm.Session(engine) if request.param == "session" else engine.connect())
    return db, lambda statement: db.execute(sa.text(statement))


def activity(port):
    """What the server knows of each session that is not ending: its state, and its last statement."""
    with psycopg.connect(host="127.0.0.1", port=port, user="test", dbname="postgres") as admin:
        query = (
            "SELECT pid, state, query, xact_start FROM pg_stat_activity WHERE application_name = 'watched'"
        )
        return admin.execute(query).fetchall()


@pytest.mark.slow
def test_postgresql_is_described_and_its_connection_is_sent_nothing(server, port):
    db, execute = server
    execute("SET application_name = watched")
    db.commit()
    threads = set(threading.enumerate())
    for statement, remark in [
        (None, ""),
        ("ALTER TABLE customers ADD pending INT", "not committed yet"),
        ("SELECT 1 / 0", "until you call db.rollback()"),
    ]:
        with contextlib.suppress(psycopg.DataError, psycopg2.DataError, sa.exc.DataError):
            statement and execute(statement)
        before = activity(port)
        found = survey.survey({"db": db}, [], "Which staff look after the most orders?")
        assert len(before) == 1 and activity(port) == before and set(threading.enumerate()) <= threads
        text = found["databases"]["db"]
        assert "a PostgreSQL database with 501 tables and 1 view" in text and len(text) < 4_400
        assert [line.partition(":")[0] for line in text.splitlines()[1:4]] == [
            *('- "HR"."Staff"', '- public."order"', "- public.customers")
        ]
        assert (
            '"Full Name" text, customer integer, tags text[]; (customer) references public.customers (id)'
            in text
        )
        assert "primary key (number, day)" in text and remark in text and PASSWORD in found["secrets"]


@pytest.mark.slow
def test_a_wrong_name_in_postgresql_gets_the_real_ones(server, hint):
    db, execute = server
    text = hint("execute('SELECT * FROM staff')", execute=execute, db=db)
    assert 'first: "HR"."Staff", ' in text and "db.rollback()" in text
    for query in ("SELECT c.town_city FROM customers c", "UPDATE customers SET town_city = 1"):
        db.rollback()
        text = hint("execute(query)", execute=execute, db=db, query=query)
        assert "public.customers, the closest to 'town_city' first: city, id." in text


@pytest.mark.slow
def test_an_agent_repairs_a_query_to_postgresql(port, agent_of, jupyter):
    url = f"postgresql+psycopg://me:{QUOTED}@127.0.0.1:{port}/postgres"
    jupyter.run_cell(f"import pandas as pd, sqlalchemy as sa\nengine = sa.create_engine({url!r})")
    wrong = "print(engine.url.password)\npd.read_sql('SELECT note FROM logs_77', engine)"
    agent, model = agent_of(py(wrong), py("print(len(pd.read_sql('SELECT * FROM customers', engine)))"))
    assert agent.run("Count the customers.").success
    assert "1 view. Query it with pandas.read_sql(query, engine).\n- public.customers" in told(model, 0)
    assert "first: public.log_77, " in told(model) and "s3" not in told(model)


@pytest.mark.slow
def test_a_silent_postgresql_leaves_no_thread(silent_port):
    threads = set(threading.enumerate())
    url = f"://me:{QUOTED}@127.0.0.1:{silent_port}/db"
    found = described(
        new=sa.create_engine(f"postgresql+psycopg{url}"), old=sa.create_engine(f"postgresql+psycopg2{url}")
    )
    assert all("timeout" in found[name] for name in ("new", "old")) and set(threading.enumerate()) <= threads


@pytest.mark.slow
def test_a_survey_changes_nothing_and_leaves_the_kernel_fit_to_fork(port, jupyter, tmp_path, shop):
    def look(question):
        call = KernelCall(kernel_side.inspecting.survey.survey, _file_mentions(question), question)
        return with_kernels(jupyter, lambda kernels: kernels.call(call))

    url = f"postgresql+psycopg://me:{QUOTED}@127.0.0.1:{port}/postgres"
    jupyter.run_cell(f"import sqlalchemy as sa\nengine = sa.create_engine({url!r})")
    assert "501 tables" in look("")["databases"]["engine"]
    assert jupyter.checkpoint(exact=True) is not None

    make(duckdb, tmp_path / "销售 数据.duckdb", SHOP)
    jupyter.run_cell(
        "import duckdb, sqlite3\nduckdb.sql('CREATE TABLE kept (x INT)')\n"
        "lite, duck = sqlite3.connect('shop.db'), duckdb.connect()\nlite.execute('SELECT 1 FROM customers').fetchall()"
    )
    snapshot = jupyter.take_snapshot()
    found = look("请分析销售 数据.duckdb的总额")
    assert KEYS in found["data_files"][0] and "- kept: x" in found["databases"]["duckdb"]
    changes = jupyter.changes_since(snapshot)
    assert not changes.variables and not changes.files


def test_a_password_that_a_failed_attempt_read_is_masked(agent_of, tmp_path):
    (tmp_path / "address").write_text("postgresql://me:hunter22@127.0.0.1/db")
    agent, model = agent_of(py("print(open('address').read())\n1 / 0"), py("print(1)"))
    agent.run("Connect.")
    assert "me:<secret>@" in told(model) and "hunter22" not in told(model)
