"""Which variables would let a cell use a connection that no undo covers."""

import pytest

from langcode._support.kernel_calls import KernelCall, kernel_side
from tests.jupyter.copies.conftest import with_kernels
from tests.jupyter.workspace.conftest import run
from tests.support.postgresql import postgresql_server

SETUP = """
import socket, sqlite3, sys, types, asyncio, logging, duckdb, pymysql, redis, pymongo, sqlalchemy as sa, sqlalchemy.orm
live, closed = socket.create_server(('127.0.0.1', 0)), socket.socket(); closed.close()
engine = sa.create_engine('mysql+pymysql://nobody@127.0.0.1:%d/none' % live.getsockname()[1])
Session = sa.orm.sessionmaker(engine)
where = dict(host='127.0.0.1', port=live.getsockname()[1])
cursor = pymysql.Connection(**where, defer_connect=True).cursor()
cache, orders = redis.Redis(**where), pymongo.MongoClient(**where, connect=False).shop.orders
local = [sqlite3.connect(':memory:').cursor(), duckdb.connect(), sa.create_engine('sqlite://').connect()]
own = [sys.stdout, get_ipython(), asyncio.get_event_loop(), logging.getLogger(), stock, input, print]
settings = types.ModuleType('settings'); settings.engine, settings.debug = engine, True
def load(): return engine.connect()
class Shop:
    def pay(self): return load()
shop, box = Shop(), {'deep': [types.SimpleNamespace(send=live.send)]}
"""


def named(jupyter, code):
    return with_kernels(
        jupyter, lambda session: session.call(KernelCall(kernel_side.databases.servers.named, code))
    )


def test_connections_are_found_by_what_they_are(first):
    first.expose(len, name="stock")
    run(first, SETUP)
    expected = {
        "live.accept(); closed": ["live"],
        "cursor.execute(''); cache.flushall(); orders.drop()": ["cache", "cursor", "orders"],
        "with Session() as session: pass": ["Session"],
        "shop.pay()": ["engine"],
        "await box['deep']": ["box"],
        "%time engine.connect()": ["engine"],
        "settings.engine.connect()": ["settings"],
        "settings.debug, local, own, stock('a'), duckdb.sql('select 1')": [],
        "print('the engine', local.cursor)  # cache\ndef f(live): return live": [],
        "engine = None": [],
        "engine.connect(": [],
    }
    assert {code: named(first, code) for code in expected} == expected
    assert {"engine", "live"} <= set(named(first, "globals()['eng' + 'ine']"))
    run(first, "live.close()")
    first.withdraw("stock")


@pytest.fixture
def postgres():
    with postgresql_server() as port:
        yield f"test@127.0.0.1:{port}/postgres"


@pytest.mark.slow
def test_postgresql(first, postgres):
    setup = f"""
import psycopg, psycopg2, sqlalchemy as sa
new, old = psycopg.connect('postgresql://{postgres}'), psycopg2.connect('postgresql://{postgres}')
cursors = [old.cursor()]; result = new.execute('select 1'); rows = result.fetchall()
connection = sa.create_engine('postgresql+psycopg://{postgres}').connect()
"""
    run(first, setup)
    code = "new, old, cursors, result, rows, connection"
    assert named(first, code) == ["connection", "cursors", "new", "old", "result"]
    run(first, "new.close(); old.close()")
    assert named(first, code) == ["connection"]
