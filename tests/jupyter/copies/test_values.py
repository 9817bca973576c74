"""What a copy keeps, in the kernel that it came from and in another."""

import pytest

from tests.jupyter.copies.conftest import with_kernels
from tests.jupyter.workspace.conftest import run

KEPT = {
    "aliases": (
        "rows = [1]; alias = rows; nest = {'r': (rows,)}; rows.append(rows); text = 'x' * 9999; same = text",
        "alias.clear(); del nest",
        "alias is rows is nest['r'][0] is rows[1] and same is text",
    ),
    "functions": (
        "rate = 1\ndef scaled(x, by=[2], *, plus=0):\n    'Doc.'\n    return x * by[0] * rate + plus\nscaled.tag = 5",
        "scaled.__defaults__[0][0] = 9; scaled.tag = 6",
        "(rate := 10) and scaled(1) == 20 and scaled.tag == 5 and scaled.__doc__ == 'Doc.'",
    ),
    "closures": (
        """
def make():
    n = 0
    def up(times):
        nonlocal n
        n += 1
        return times > 1 and up(times - 1)
    return up, lambda: n
up, read = make()
""",
        "up(5)",
        "not up(2) and read() == 2",
    ),
    "classes": (
        """
import abc, collections, dataclasses, enum, functools, typing
class Shape(abc.ABC):
    made = []
    @abc.abstractmethod
    def area(self): ...
@dataclasses.dataclass
class Box(Shape):
    side: int
    tags: list[str] = dataclasses.field(default_factory=list)
    def area(self): return super().area() or self.side * unit
    @functools.cached_property
    def twice(self): return 2 * self.area()
class Colour(enum.Enum):
    RED = 1
class Slim:
    __slots__ = ('x',)
class Failed(Exception):
    def __init__(self, a, b): super().__init__(f'{a} {b}'); self.a = a
Pair = collections.namedtuple('Pair', 'a b')
T, Id = typing.TypeVar('T'), typing.NewType('Id', int) if hasattr(typing, 'ParamSpec') else int
unit, box, red, slim, pair, failed = 3, Box(2), Colour.RED, Slim(), Pair(1, [2]), Failed(1, 2)
slim.x = 1
""",
        "Shape.made.append(1); Shape.extra = 1; box.side = 7; slim.x = 2; pair.b.clear(); failed.a = 0",
        "box == Box(2) and box.twice == 12 and Box.made == [] and not hasattr(Shape, 'extra') and red is Colour(1)"
        " and slim.x == 1 and pair == Pair(1, [2]) and failed.a == 1 and dataclasses.asdict(box)['tags'] == []",
    ),
    "pydantic": (
        "import pydantic\nclass Item(pydantic.BaseModel):\n    n: int\nitem = Item(n=1)",
        "item.n = 2",
        "item == Item(n='1')",
    ),
    "decorated": (
        """
import contextlib, functools
@functools.lru_cache(None)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
@contextlib.contextmanager
def opened(): yield 4
""",
        "del fib, opened",
        "fib(60) == 1548008755920 and opened().__enter__() == 4",
    ),
    "imports": (
        "import xml.dom.minidom, sys; from os import environ; from random import seed; space = globals()",
        "del xml, environ, seed, space",
        "xml.dom.minidom and environ is sys.modules['os'].environ and seed == sys.modules['random'].seed"
        " and space is globals()",
    ),
    "matches": (
        "import re; found, whole = re.search(r'(?<=a)(b+)', 'aabb'), re.fullmatch('a|ab', 'ab')",
        "found = whole = None",
        "found.span(1) == (2, 4) and whole[0] == 'ab'",
    ),
    "closed files": (
        "with open('note.txt', 'w') as file: pass\nimport io; memory = io.StringIO('a')",
        "del file; memory.write('b')",
        "file.closed and file.name == 'note.txt' and memory.read() == 'a'",
    ),
    "arrays": (
        """
import numpy as np
whole = np.arange(600_000.).reshape(-1, 3); view = whole[::-2, 1]; turned = whole.T
days = np.arange(50_000).astype('M8[D]'); fixed = np.ones(3); fixed.flags.writeable = False
rows = [1]; boxed = np.array([rows, None], object); masked = np.ma.array([1, 2], mask=[0, 1])
""",
        "view[:] = 0; days[0] = days[1]; rows.append(2); masked[0] = 5",
        "whole[-1, 1] == 599_998 and not view.fill(-1) and whole[-1, 1] == turned[1, -1] == -1 and days[0] < days[1]"
        " and not fixed.flags.writeable and boxed[0] is rows == [1] and masked.sum() == 1",
    ),
    "pandas": (
        """
import pandas as pd
frame = pd.DataFrame({'a': range(30_000), 's': 'x', 'd': pd.Timestamp(0), 'c': pd.Categorical(['u'] * 30_000)})
shallow, column = frame.copy(deep=False), frame['a']
def write():
    shallow.loc[0, ['a', 'd']] = 5, pd.Timestamp(10**9)
    column.iloc[1] = 7
    return True
""",
        "frame.loc[2, 'a'] = -1",
        "write() and list(frame.a[:3]) == [0, 1, 2] and frame.d[0] == pd.Timestamp(0) and frame.s[9] == 'x'",
    ),
    "attributes on tables and arrays": (
        """
import numpy as np, pandas as pd, polars as pl
class Tagged(np.ndarray): pass
rows = [1]
held = [pd.DataFrame({'a': [1]}), pd.Series([1]), pd.Index([1]), pl.DataFrame({'a': [1]}), np.ones(2).view(Tagged)]
for each in held: object.__setattr__(each, 'source', rows)
held[0]._private = 'x'
""",
        "held[0].source = None; held.pop()",
        "[each.source is rows for each in held] == [True] * 5 and held[0]._private == 'x' and held[0].a[0] == 1",
    ),
    "views of dictionaries": (
        """
import collections, types
prices, ordered = {'a': 1}, collections.OrderedDict(a=1)
views = [prices.keys(), prices.values(), prices.items(), ordered.keys(), types.MappingProxyType(prices)]
""",
        "prices.clear(); ordered.clear()",
        "not prices.update(b=2) and not ordered.update(b=2) and list(map(len, views)) == [2] * 5",
    ),
    "a plan with a function": (
        """
import polars as pl
rate = 2
def scaled(value, *, plus=0): return sum([value * rate, plus])
step = pl.col('a').map_elements(lambda value: scaled(value), return_dtype=pl.Int64)
plan = pl.LazyFrame({'a': [1]}).select(step)
""",
        "plan = step = None",
        "(rate := 5) and plan.collect().item() == pl.DataFrame({'a': [1]}).select(step).item() == 5",
    ),
    "a list that tells its owner": (
        """
class Telling(list):
    def __init__(self, owner): self.owner = owner
    def append(self, item): self.owner['told'] += 1; super().append(item)
    def extend(self, items): self.owner['told'] += 1; super().extend(items)
owner = {'told': 0}; owner['items'] = Telling(owner); owner['items'].append(1)
""",
        "owner['items'].append(2)",
        "owner == {'told': 1, 'items': [1]} and owner['items'].owner is owner",
    ),
    "polars": (
        "import polars as pl\n"
        "table = pl.DataFrame({'a': pl.int_range(6_000_000, eager=True), 's': 'x'}); lazy = table[:9].lazy()",
        "table[0, 'a'] = 5",
        "table['a'].sum() == 17_999_997_000_000 and table[:9].equals(lazy.collect())",
    ),
}


@pytest.mark.parametrize("case", KEPT)
def test_values_come_back(first, second, copier, case):
    setup, change, check = KEPT[case]
    run(first, setup)
    copy = copier.take(first)
    assert copy.uncopied == {}
    run(first, f"{change}\nlater = 1")
    for jupyter in (first, second):
        assert copier.restore(jupyter, copy) == {}
        assert run(jupyter, f"bool({check}), 'later' in dir()") == "(True, False)"


UNCOPIED = """
import gzip, os, socket, tempfile, threading
rows = [1]
link, log, lock = socket.socket(), gzip.open('a.gz', 'wt'), threading.Lock()
numbers, folder = (n for n in range(5)), tempfile.TemporaryDirectory()
holder = {'rows': rows, 'lock': lock}
"""


def test_uncopied_values_stay_in_place_and_are_missing_after_a_crash(anywhere, copier):
    run(anywhere, UNCOPIED)
    copy = copier.take(anywhere)
    assert set(copy.uncopied) == {"link", "log", "lock", "numbers", "folder", "holder"}
    assert "open file" in copy.uncopied["log"]
    run(anywhere, "rows.append(2); next(numbers); link = folder = None; new = 1")
    assert copier.restore(anywhere, copy) == {}
    works = "link.fileno() > 0, log.write('ab'), next(numbers), os.path.isdir(folder.name)"
    assert run(anywhere, f"rows, {works}, 'new' in dir()") == "([1], True, 2, 1, True, False)"
    run(anywhere, "folder.cleanup()")
    anywhere.restart()
    run(anywhere, "import os, sys; sys.home = os.getcwd(); log = 'from later'")
    assert copier.restore(anywhere, copy) == copy.uncopied
    assert run(anywhere, "rows, 'log' in dir()") == "([1], False)"


def test_a_hostile_value_costs_only_itself(jupyter, copier):
    run(
        jupyter,
        """
        import sys, threading, time
        class Loops:
            def __reduce__(self):
                while True:
                    try: time.sleep(100)
                    except Exception: pass
        class Exits:
            def __reduce__(self): sys.exit(1)
        class Unloadable:
            def __reduce__(self): return int, ('x',)
        loops, exits, unloadable, fine, chain = Loops(), Exits(), Unloadable(), [1], None
        for _ in range(200_000): chain = [chain]
        sys.setrecursionlimit(10**7)
        threads = threading.active_count()
        """,
    )
    copy = copier.take(jupyter)
    assert copy.uncopied == {
        "chain": "it is nested too deeply",
        "exits": "SystemExit: 1",
        "loops": "pickling a Loops takes more than 2 s",
    }
    assert run(jupyter, "sys.getrecursionlimit(), threading.active_count() == threads") == "(10000000, True)"
    jupyter.restart()
    assert "ValueError" in copier.restore(jupyter, copy)["unloadable"]
    assert run(jupyter, "fine, Loops.__name__") == "([1], 'Loops')"


def test_the_folder_the_import_path_and_random_state_come_back(first, second, copier):
    run(first, "import os, random, sys, numpy.random; os.makedirs('inner', exist_ok=True); os.chdir('inner')")
    run(first, "open('helper.py', 'w').write('N = 4'); sys.path.append(os.getcwd()); import helper")
    copy = copier.take(first)
    draw = "random.random(), numpy.random.rand(), os.path.basename(os.getcwd()), helper.N"
    drawn = run(first, draw)
    run(first, "os.chdir('..')")
    run(second, "import os; os.mkdir('inner'); open('inner/helper.py', 'w').write('N = 4')")
    for jupyter in (first, second):
        assert copier.restore(jupyter, copy) == {}
        assert run(jupyter, draw) == drawn
        run(jupyter, "os.chdir('..')")


def test_a_figure_that_has_not_changed_stays_the_same_object(first, copier):
    run(
        first,
        "import sys; from matplotlib.figure import Figure; sys.figure = figure = Figure(); figure.gca();",
    )
    copy = copier.take(first)
    with first.preview("n = 1") as preview:
        assert [change.name for change in preview.changes.variables] == ["n"]
    copier.restore(first, copy)
    assert run(first, "figure is sys.figure") == "True"


def test_a_restored_function_shows_its_own_source(first, second, copier):
    run(first, "x = 1\ndef fail():\n    return 1 / 0  # here")
    copier.restore(second, copier.take(first))
    assert "1 / 0  # here" in second.run_cell("fail()").text


def test_exposed_functions_are_neither_copied_nor_lost(jupyter, copier):
    def double(n: int) -> int:
        return 2 * n

    jupyter.expose(double)
    run(jupyter, "tools = [double]")
    copy = copier.take(jupyter)
    assert copy.uncopied == {}
    run(jupyter, "tools.clear(); double = 0")
    assert copier.restore(jupyter, copy) == {}
    assert run(jupyter, "tools[0](2), double(3)") == "(4, 6)"


def test_the_kernel_lets_go_of_uncopied_values_with_their_copy(jupyter, copier):
    run(jupyter, "import gc, threading; gc.disable(); log = open('held.log', 'w'), threading.Lock()")
    copier.take(jupyter, hold=False)
    copy = copier.take(jupyter)
    run(jupyter, "log[0].write('text'); del log")
    assert jupyter.files.read("held.log") == b""
    copier.release(copy)
    with_kernels(jupyter, copier.copies.release_values)
    assert jupyter.files.read("held.log") == b"text"
