"""What a cell did to the variables, seen through nothing more than `exec` and `eval`."""

import asyncio
import functools
import json
import subprocess
import sys

import pytest

from langcode.jupyter._inject import call
from langcode.jupyter.changes._variables import compare_variables, survey_variables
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
    survey = jupyter._run(lambda session: survey_variables(session.call, code if told else ""))
    run(jupyter, code)
    found = jupyter._run(lambda session: compare_variables(session.call, survey))
    return ["!" * change.loses_data + str(change) for change in found]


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
        (ORDERS, "orders.index += 1", ["orders: labels or values changed"]),
        (ORDERS, "orders = orders.copy(); orders.describe(); orders.n.sum()", []),
        (
            POLARS,
            "orders = orders.with_columns(pl.col('price').cast(float, strict=False), pl.col('n').reverse())",
            ["!orders: `price` String → Float64, `price` lost 1,186 of 1,200 values, column `n` changed"],
        ),
        (POLARS, "orders = orders.filter(pl.col('n') < 0)", ["!orders: 1,200 → 0 rows"]),
        (
            "n, rows, gone, same, key = 3, [1], {1: 2}, [[1]], 'secret-1'",
            "n += 1; rows.append(2); del gone; same = [[1]]; key = 'secret-2'; token = ['hush']; import os; _own = 1",
            [
                "n: 3 → 4",
                "rows: 1 → 2 items",
                "key: str of 8 characters, changed",
                "token: list of 1 item",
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
    assert changes(first, setup, "point, red, log, thread, big.a.sum(), odd, nested, rng, Colour(1)") == []
    code = "counts['a'] += 1; rng.random(); odd.iloc[0, 0].append(2); nested['one'][()] = 2; point.x = 2"
    assert [line.partition(":")[0] for line in changes(first, "", code)] == [
        "point",
        "counts",
        "rng",
        "odd",
        "nested",
    ]


def test_a_large_table_that_was_not_mentioned_is_sampled(first):
    setup = "import numpy as np, pandas as pd; big = pd.DataFrame({'a': np.ones(5 * 10**6)})"
    (line,) = changes(first, setup, "big.loc[10**6:, 'a'] = None", told=False)
    assert line.startswith("!big: `a` lost about 3,99")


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
            survey = await survey_variables(functools.partial(call, evaluate))
            await evaluate("rows.clear()")
            return await compare_variables(functools.partial(call, evaluate), survey)

        assert list(map(str, asyncio.run(check()))) == ["rows: 1 → 0 items"]
