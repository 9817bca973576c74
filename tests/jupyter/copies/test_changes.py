"""What a cell did to the variables, seen through nothing more than `exec` and `eval`."""

import asyncio
import json
import subprocess
import sys

import pytest

from langcode.jupyter._snapshot import compare_variables, survey_variables
from tests.jupyter.copies.conftest import with_kernels
from tests.jupyter.workspace.conftest import run

ORDERS = """
import numpy as np, pandas as pd
orders = pd.DataFrame({'price': ['1,000'] * 1186 + ['5'] * 14, 'n': range(1200), 'kind': list('ab') * 600})
"""
POLARS = (
    "import polars as pl; orders = pl.DataFrame({'price': ['1,000'] * 1186 + ['5'] * 14, 'n': range(1200)})"
)


def changes(jupyter, setup, code, told=True):
    run(jupyter, setup)
    survey = with_kernels(jupyter, lambda session: survey_variables(session.call, code if told else ""))
    run(jupyter, code)
    found, unknown, _ = with_kernels(jupyter, lambda session: compare_variables(session.call, survey))
    return ["!" * change.loses_data + str(change) for change in found] + unknown


@pytest.mark.parametrize(
    ("setup", "code", "expected"),
    [
        (ORDERS, "orders = orders[57:].assign(net=1)", ["orders: 1,200 → 1,143 rows, column `net` added"]),
        (ORDERS, "orders = orders[orders.price == '5']", ["!orders: 1,200 → 14 rows"]),
        (
            ORDERS + "orders = orders.astype({'price': object})",
            "orders['price'] = pd.to_numeric(orders.price, errors='coerce')",
            ["!orders: `price` object → float64, `price` lost 1,186 of 1,200 values"],
        ),
        (
            ORDERS,
            "orders['p'] = pd.to_numeric(orders.price, errors='coerce')",
            ["!orders: column `p` added, `p` lacks 1,186 of 1,200 values"],
        ),
        (
            ORDERS,
            "price = pd.to_numeric(orders.price, errors='coerce'); cheap = orders[price < 9]",
            [
                "!price: Series of 1,200 rows (from `orders`: `price` lost 1,186 of 1,200 values)",
                "!cheap: DataFrame of 14 rows, 3 columns (from `orders`: 1,200 → 14 rows)",
            ],
        ),
        (
            ORDERS,
            "top = orders.head(); sums = orders.groupby('kind').n.sum().reset_index(); stats = orders.describe()",
            [
                "top: DataFrame of 5 rows, 3 columns",
                "sums: DataFrame of 2 rows, 2 columns",
                "stats: DataFrame of 8 rows, 1 column",
            ],
        ),
        (
            ORDERS,
            "orders = orders.dropna(inplace=True)",
            ["!orders: DataFrame of 1,200 rows, 3 columns → None"],
        ),
        (
            ORDERS,
            "orders.loc[7, 'n'] = 0; del orders['kind']",
            ["orders: column `kind` removed, column `n` changed"],
        ),
        (ORDERS, "orders.index += 1", ["orders: index changed"]),
        (ORDERS, "orders = orders.copy(); orders.describe(); orders.n.sum()", []),
        (
            POLARS,
            "orders = orders.with_columns(pl.col('price').cast(float, strict=False), pl.col('n').reverse())",
            ["!orders: `price` String → Float64, `price` lost 1,186 of 1,200 values, column `n` changed"],
        ),
        (POLARS, "orders = orders.filter(pl.col('n') < 0)", ["!orders: 1,200 → 0 rows"]),
        (
            "n, rows, gone, same, key = 3, [1], {1: 2}, [[1]], 'secret-1'",
            "n += 1; rows.append(2); del gone; same = [[1]]; key = 'secret-2'; token = ['hush']; import os; _own=_=1",
            [
                "n: 3 → 4",
                "rows: 1 → 2 items",
                "key: str of 8 characters, changed",
                "token: list of 1 item",
                "_own: 1",
                "gone: removed (dict of 1 item)",
            ],
        ),
        (
            "class Box:\n    def __reduce__(self):\n        while True: pass\n"
            "box = Box(); box.me = box; other = Box()\ndef f(): return 1",
            "box.n = 1\ndef f(): return 2",
            ["box: Box, changed", "f: function, changed"],
        ),
        (
            "import numpy as np; big = np.zeros(10**6); alias = big\ndef poke(): big[12_346] = 1",
            "poke()",
            [f"{name}: array, shape (1000000,) of float64, changed" for name in ("big", "alias")],
        ),
        (
            "rows = [{'n': n} for n in range(10**5)]",
            "rows[-1]['n'] = 0",
            ["rows: list of 100,000 items, changed"],
        ),
    ],
)
def test_summaries(first, setup, code, expected):
    assert changes(first, setup, code) == expected


def test_values_that_nothing_touched_are_not_listed(first):
    setup = f"""{ORDERS}
import collections, dataclasses, datetime, enum, logging, random, re, sqlite3, threading, polars as pl
@dataclasses.dataclass
class Point:
    x: int
class Colour(enum.Enum):
    RED = 1
point, red, log, lock, thread = Point(1), Colour.RED, logging.getLogger(), threading.Lock(), threading.Thread()
database, numbers, pattern, nan = sqlite3.connect(':memory:'), (n for n in [1]), re.compile('a'), float('nan')
counts, rng, when = collections.Counter('aab'), np.random.default_rng(0), datetime.datetime.now()
big = pd.DataFrame({{'a': np.arange(3e6), 's': 'x', 'c': pd.Categorical(['u']).repeat(3 * 10**6)}})
odd = pd.DataFrame([[[1], None, pd.Timestamp(0, tz='UTC')]], columns=['a', 'a', 0]).set_index(0, append=True)
nested = {{'frames': [orders, pl.DataFrame({{'l': [[1]]}})], 'empty': np.ones((0, 2)), 'one': np.array(1)}}
"""
    code = (
        "point, red, log, thread, lock, database, numbers, pattern, big.a.sum(), odd, nested, rng, Colour(1)"
    )
    assert changes(first, setup, code) == []
    code = "counts['a'] += 1; rng.random(); odd.iloc[0, 0].append(2); nested['one'][()] = 2; point.x = 2"
    assert [line.partition(":")[0] for line in changes(first, "", code)] == [
        "point",
        "counts",
        "rng",
        "odd",
        "nested",
    ]


BIG = "import numpy as np, pandas as pd; df = pd.DataFrame({'a': np.arange(500_000)})"
TIMES = "import pandas as pd; df = pd.DataFrame({'a': [1, 2]}, pd.date_range('2020', periods=2))"


def test_without_the_code_every_value_is_read_whole(first):
    assert changes(first, BIG, "df.loc[1001, 'a'] = -1", told=False) == ["df: column `a` changed"]


def test_a_large_table_that_was_not_reached_is_sampled(first):
    setup = "import numpy as np, pandas as pd; np.hidden = big = pd.DataFrame({'a': np.ones(5 * 10**6)})"
    (line,) = changes(first, setup, "np.hidden.loc[10**6:, 'a'] = None; del np.hidden")
    assert line.startswith("!big: `a` lost about 3,99")


def test_one_edit_among_many_objects(first):
    setup = """
import dataclasses
@dataclasses.dataclass
class Row:
    n: int
rows = [Row(n) for n in range(400_000)]; row = rows[-2]
"""
    expected = "rows: list of 400,000 items, changed"
    assert changes(first, setup, "rows[-1].n = 0") == [expected]
    assert changes(first, "", "row.n = 0") == ["row: Row, changed", expected]


def test_large_values_that_are_reached_under_another_name(first):
    assert changes(first, f"{BIG}; box = [df]", "box[0].loc[1001, 'a'] = -1") == [
        "df: column `a` changed",
        "box: list of 1 item, changed",
    ]
    assert changes(first, "whole = np.zeros(10**6); part = whole[1:3]", "part[0] = 1")[1:] == [
        "`whole` could not be compared: only a sample of it was read, and it shares memory with `part`."
    ]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("df = df.tz_localize('UTC')", "index changed"),
        ("df.index.freq = None", "index changed"),
        ("df.index.name = 'day'", "index changed"),
        ("df.columns.name = 'kind'", "column labels changed"),
        ("df.attrs['unit'] = 'kg'", "`attrs` changed"),
        ("df.flags.allows_duplicate_labels = False", "flags changed"),
        ("df.source = 'x'", "attributes changed"),
    ],
)
def test_what_a_table_has_beside_its_values(first, code, expected):
    assert changes(first, TIMES, code) == [f"df: {expected}"]


EDITS = {
    "pd.Series([1])": "x.name = ''",
    "pd.DataFrame({1: [1]})": "x.columns = ['1']",
    "pd.Series(['a'], dtype='category')": "x = x.cat.as_ordered()",
    "pd.Series(pd.Categorical([None], ['a', 'b']))": "x = x.cat.reorder_categories(['b', 'a'])",
    "pd.Series([2**60, None], dtype='Int64')": "x[0] += 1",
    "pd.Series([1], pd.MultiIndex.from_tuples([(1, 2)]))": "x.index = x.index.set_levels([2.0], level=1)",
    "[pd.Series([0])]": "x[0] = x[0].astype(float)",
    "[pd.Series(pd.to_datetime([0]))]": "x[0] = x[0].dt.tz_localize('UTC')",
    "pd.DataFrame(np.zeros((1, 300)))": "x.iloc[0, 299] = 1",
    "[pl.Series([1])]": "x[0] = x[0].cast(pl.UInt64)",
    "pl.Series(['a'], dtype=pl.Enum(['a', 'b' * 50, 'c']))": "x = x.cast(pl.Enum(['a', 'b' * 50, 'd']))",
    "np.ma.array([1, 2])": "x[0] = np.ma.masked",
    "np.ma.array([1.0])": "x.fill_value = 0",
    "np.zeros(1)": "x.flags.writeable = False",
    "iter([1, 2])": "next(x)",
    "(0 for _ in range(5)); next(x)": "next(x)",
    "itertools.count()": "next(x)",
    "{'a': 1}.keys()": "x = {'b': 1}.keys()",
    "types.MappingProxyType({'a': []})": "x['a'].append(1)",
    "memoryview(bytearray(1))": "x[0] = 1",
    "threading.Lock()": "x.acquire()",
    "threading.Event()": "x.set()",
    "queue.Queue()": "x.put(1)",
    "logging.Logger('own')": "x.setLevel(5)",
    "open(os.__file__)": "x.readline()",
    "open(os.__file__, 'rb')": "x.close()",
    "type('Own', (collections.deque,), {})()": "x.append(1)",
    "type('Own', (collections.OrderedDict,), {})(a=1, b=2)": "x.move_to_end('a')",
    "type('Own', (random.Random,), {})()": "x.random()",
    "functools.cache(lambda: 1)": "x = functools.cache(lambda: 2)",
    "hashlib.md5()": "x = hashlib.md5(b'a')",
    "sqlite3.connect(':memory:')": "x.close()",
}


def test_edits_that_are_easy_to_miss(first):
    modules = (
        "collections, functools, hashlib, itertools, logging, os, queue, random, sqlite3, threading, types"
    )
    run(first, f"import {modules}, numpy as np, pandas as pd, polars as pl")
    for value, edit in EDITS.items():
        assert changes(first, f"x = {value}", "repr(x);") == [] or "md5" in value, value
        assert [line[:2] for line in changes(first, "", f"{edit};")] == ["x:"], value


def test_a_value_that_cannot_be_compared_is_named_if_the_code_could_reach_it(first):
    setup = """
import hashlib
digest, chain = hashlib.md5(), None
for _ in range(50_000): chain = [chain]
def feed(): digest.update(b'a')
"""
    opaque = "`digest` could not be compared: it holds an object of the class `HASH`, which does not show its state."
    assert changes(first, setup, "feed()") == [opaque]
    assert changes(first, "", "len(chain)") == ["`chain` could not be compared: it is nested too deeply."]
    assert changes(first, "", "print('digest')  # chain, globals") == []
    assert opaque in changes(first, "", "1", told=False)
    with first.preview("feed()", files=False) as preview:
        assert opaque in str(preview.changes) and "Nothing changed" not in str(preview.changes)


@pytest.mark.parametrize(
    ("setup", "name", "execute"),
    [
        ("import sqlite3; db = sqlite3.connect(':memory:')", "db", "db.execute"),
        ("import duckdb; db = {'a': duckdb.connect()}", "db", "db['a'].execute"),
        ("import sqlalchemy as sa; db = sa.create_engine('sqlite://').connect()", "db", "db.exec_driver_sql"),
        ("import duckdb; duckdb.close()", "duckdb", "duckdb.sql"),
    ],
)
def test_databases_are_compared_by_table(first, setup, name, execute):
    run(first, setup)
    for statement, expected in [
        ("create table t as select 1 as a union select 2 union select 3", "{}: table `t` added (3 rows)"),
        ("select * from t", None),
        ("update t set a = 5 where a = 1", "{}: table `t`: values changed"),
        ("create temp view v as select 1", "{}: view `temp.v` added"),
        ("alter table t rename a to b", "{}: table `t`: definition changed"),
        ("delete from t", "!{}: table `t`: 3 → 0 rows"),
        ("drop table t", "{}: table `t` removed"),
    ]:
        code = f"{execute}({statement!r})" + (";" if expected else ".fetchall();")
        assert changes(first, "", code) == ([expected.format(name)] if expected else [])


def test_databases_that_are_replaced_large_or_used_by_a_library(first):
    setup = (
        "import sqlite3, duckdb, types; db = sqlite3.connect(':memory:'); db.execute('create table t(a)');"
    )
    assert changes(first, setup, "db = sqlite3.connect(':memory:')") == ["db: table `t` removed"]
    assert changes(first, "cursor = db.cursor()", "cursor.execute('select 1').fetchall()") == []
    (line,) = changes(first, "cursor.execute('values (1), (2), (3)')", "cursor.fetchone()")
    assert line.startswith("`cursor` could not be compared: it holds a half-read cursor")
    setup = "db = sqlite3.connect('large.db'); db.execute('create table t as select 1 a, zeroblob(7e7) b');"
    assert changes(first, setup, "db.execute('select a from t').fetchall();") == []
    assert changes(first, "", "db.executescript('drop table t');") == [
        "`db` could not be compared: its database is too large to compare by table."
    ]
    setup = "library = types.ModuleType('library'); exec('from duckdb import sql as load', vars(library))"
    run(first, "db.close(); import os; os.remove('large.db')")
    assert changes(first, setup, "1") == []
    assert changes(first, "", "library.load('create table hidden(a int)')") == [
        "duckdb: table `hidden` added (0 rows)"
    ]
    run(first, "duckdb.close()")


def test_it_needs_only_the_standard_library():
    serve = """
import json, sys
space = {'__name__': '__main__'}
for line in sys.stdin:
    print(json.dumps(eval(json.loads(line), space)), flush=True)
"""
    with subprocess.Popen(
        [sys.executable, "-S", "-I", "-c", serve], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as python:

        async def evaluate(source):
            print(json.dumps(source), file=python.stdin, flush=True)
            return json.loads(python.stdout.readline())

        async def check():
            await evaluate("exec('rows = [1]')")
            survey = await survey_variables(lambda call: call.run(evaluate))
            await evaluate("rows.clear()")
            return await compare_variables(lambda call: call.run(evaluate), survey)

        assert list(map(str, asyncio.run(check())[0])) == ["rows: 1 → 0 items"]
