"""What Python 3.14 and later would otherwise break. `make test-all` runs these tests on those versions."""

import sys
import textwrap

import pytest

from langcode.jupyter._workspace import packing
from langcode.tools import as_tool
from tests.jupyter.workspace.conftest import anywhere, run, server, shared  # noqa: F401

from_3_14 = pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are lazy from Python 3.14.")

LOOPS = """
import asyncio
async def double(n):
    return 2 * await asyncio.wait_for(asyncio.create_task(asyncio.sleep(0, n)), 60)
loop = asyncio.new_event_loop()
found = [asyncio.run(double(1)), loop.run_until_complete(double(2))]
loop.close()
"""

POOLS = """
import concurrent.futures, multiprocessing
def double(n): return 2 * n
with multiprocessing.Pool(1) as pool:
    found = pool.map(double, [1])
pool.join()
with concurrent.futures.ProcessPoolExecutor(1) as pool:
    found += pool.map(double, [2])
del pool
"""

PROGRAM = """
import dataclasses, typing
SECRET = 'not for' + ' the kernel'
type Size = int
@dataclasses.dataclass
class Node:
    size: Size
    next: Node | None = None
    price: Absent = None
class Row(typing.TypedDict):
    name: str
def total(count: int, price: Absent = None) -> Absent:
    "Add up."
    return count
"""


@pytest.fixture
def program():
    """The globals of a program that uses forward annotations."""
    names = {"__name__": "__main__"}
    exec(PROGRAM, names)
    return names


def test_a_cell_runs_its_own_event_loops(anywhere):  # noqa: F811
    run(anywhere, LOOPS)
    assert run(anywhere, "[*found, await double(3)]") == "[2, 4, 6]"


def test_process_pools_see_the_functions_of_cells(anywhere):  # noqa: F811
    assert run(anywhere, POOLS + "found") == "[2, 4]"


def test_a_cell_can_still_choose_how_workers_start(jupyter):
    run(jupyter, "import multiprocessing; multiprocessing.set_start_method('spawn')")
    assert run(jupyter, "multiprocessing.get_start_method()") == "'spawn'"


def test_checkpoints_are_exact_after_process_pools(jupyter):
    run(jupyter, POOLS)
    with jupyter.checkpoint() as point:
        jupyter.restore(point)
    assert run(jupyter, POOLS + "found") == "[2, 4]"


@from_3_14
def test_a_tool_may_name_a_type_that_is_not_imported(program):
    assert str(as_tool(program["total"]).signature) == "(count: int, price=None)"


@from_3_14
def test_a_function_is_listed_although_it_names_a_type_that_is_not_imported(jupyter):
    run(jupyter, "def total(prices: list[Absent]): ...")
    assert "total(prices: 'list[Absent]')" in str(jupyter.variables()["total"])


@from_3_14
def test_values_are_set_with_their_annotations(jupyter, program):
    values = [program[name] for name in ("Node", "Row", "total")]
    assert program["SECRET"].encode() not in b"".join(packing.as_pickle(values).parts)
    jupyter.set("values", values)
    check = """
        import dataclasses
        Node, Row, total = values
        assert list(Node.__annotations__) == ['size', 'next', 'price'] and Node(1, Node(2)).next.size == 2
        assert dataclasses.fields(Node)[0].type.__value__ is int and Row.__annotations__ == {'name': str}
        assert total(2) == 2 and total.__annotations__['count'] is int
    """
    run(jupyter, textwrap.dedent(check))
