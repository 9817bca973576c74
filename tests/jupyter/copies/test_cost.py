"""A copy costs only what changed, and still misses nothing."""

import pytest

from langcode._support.kernel_calls import KernelCall, kernel_side
from tests.jupyter.copies.conftest import with_kernels
from tests.jupyter.workspace.conftest import run

COUNTED = """
import collections, dataclasses, sys
sys.pickled = 0
class Counted:
    def __getstate__(self):
        sys.pickled += 1
        return self.__dict__
@dataclasses.dataclass
class Point:
    x: int
    tags: list[str] = dataclasses.field(default_factory=list)
Pair = collections.namedtuple('Pair', 'a b')
"""
FRAME = "import pandas as pd; value = pd.DataFrame({'a': range(20_000), 's': 'x', 'd': pd.Timestamp(0, tz='UTC')})"


@pytest.mark.parametrize(
    ("setup", "then"),
    [
        ("value = [{'n': n, 't': (1, 2)} for n in range(99)]\ndef total(): return len(value)", "len(value)"),
        ("value = [Point(1), Pair(1, [])]", "value"),
        ("from numpy.typing import NDArray\nvalue = [1]\ndef total(n: NDArray): return value", "total(1)"),
        ("import numpy as np; value = np.ones(99); view = value[1:]", "value[:3]"),
        (FRAME, "value.head(); value.describe(); value.a"),
        (FRAME + ".astype({'s': 'category'}).set_index('a', drop=False)", "value.groupby('s').a.sum()"),
        (FRAME, "value['typo']"),
        ("import polars as pl; value = pl.DataFrame({'a': range(99), 's': 'x'})", "value.head()"),
    ],
)
def test_what_no_cell_could_reach_is_not_read_again(first, copier, setup, then):
    run(first, f"{COUNTED}{setup}\nprobe = [Counted(), value]")
    first.run_cell(then)
    copier.take(first)
    for cell in ("x = 1", "1 + 1", "def f(n): return [n]", "if __name__ == '__main__': y = f(x)"):
        run(first, cell)
        first.variables()
        copier.release(copier.take(first))
    copy = copier.take(first)
    run(first, "x = 2")
    copier.restore(first, copy)
    assert run(first, "sys.pickled, x") == "(1, 1)"
    run(first, "len(value)")
    copier.take(first)
    assert run(first, "sys.pickled") == "2"


def test_a_snapshot_that_names_a_variable_does_not_make_the_next_copy_read_it(first, copier):
    run(first, f"{COUNTED}probe = Counted()")
    copier.take(first)
    first.changes_since(first.take_snapshot("probe"))
    copier.take(first)
    assert run(first, "sys.pickled") == "1"


def test_a_copy_sees_that_generators_were_seeded(first, second, copier):
    run(first, "import random; generator = random.Random(1)")
    copier.take(first)
    with_kernels(first, lambda kernels: kernels.call(KernelCall(kernel_side.shell.seeding.reseed, 7)))
    copier.restore(second, copier.take(first))
    assert run(second, "generator.random()") == run(first, "generator.random()")


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("import weakref; sys.weak = weakref.ref(box)", "sys.weak().n = 1"),
        ("exec('sys.later = lambda: setattr(bo' + 'x, \"n\", 1)')", "sys.later()"),
        ("steps = (setattr(box, 'n', 1) for _ in [0])", "next(steps)"),
        ("space = globals()", "space['b' + chr(111) + 'x'].n = 1"),
        ("pass", "%time box.n = 1"),
        ("pass", lambda jupyter: jupyter.evaluate("setattr(box, 'n', 1)")),
        ("pass", lambda jupyter: [jupyter.set("box", each) for each in (Exception(), Exception(1))]),
    ],
)
def test_a_change_by_a_side_door_is_seen(first, second, copier, setup, change):
    run(first, f"import sys\nclass Box: pass\nbox = Box()\n{setup}")
    copier.take(first)
    run(first, change) if isinstance(change, str) else change(first)
    copier.restore(second, copier.take(first))
    assert run(second, "getattr(box, 'n', None) or box.args[0]") == "1"


def test_a_frame_on_an_arrays_memory_changes_with_it(first, second, copier):
    run(first, "import numpy as np, polars as pl; array = np.zeros(9); table = pl.DataFrame({'a': array})")
    copier.take(first)
    run(first, "array[0] = 1")
    copier.restore(second, copier.take(first))
    assert run(second, "table['a'][0]") == run(first, "table['a'][0]") == "1.0"


def test_each_buffer_is_stored_once_and_goes_with_its_last_copy(first, copier):
    run(first, "import numpy as np; big = np.arange(2**21); twin = big.copy(); n = 0")
    copies = [copier.take(first)]
    one = copier.copies.store.size
    assert 2**24 < one < 1.1 * 2**24
    for _ in range(20):
        run(first, "n += 1")
        copies.append(copier.take(first))
    run(first, "big[5] = 0")
    copies.append(copier.take(first))
    assert copier.copies.store.size < 1.1 * one
    for copy in copies[1:]:
        copier.release(copy)
    copier.restore(first, copies[0])
    assert run(first, "int(big[5]), n") == "(5, 0)"
    copier.release(copies[0])
    run(first, "del big, twin")
    copier.take(first)
    assert copier.copies.store.size < 0.05 * one
