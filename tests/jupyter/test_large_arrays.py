"""Large arrays are compared by reading only what was written, with the same result as reading them whole."""

import os
import platform
import random
import re

import psutil
import pytest

from langcode._support.loops import core
from langcode.jupyter import Jupyter, Limits, Sandbox
from langcode.jupyter._snapshot import changes_since
from tests.jupyter.workspace.conftest import run
from tests.support.processes import KERNEL_ENV, eventually

pytestmark = pytest.mark.skipif(
    not os.path.exists("/proc/self/pagemap")
    or tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 7),
    reason="Only Linux 6.7 and later tell which pages are written.",
)

IMPORTS = "import ctypes, mmap, os, sys, numpy as np, pandas as pd, pyarrow as pa"
OWN_MODULES = "[each for name, each in sys.modules.items() if name.endswith({!r})]"
ONES = "x = np.ones(200_000)"
CHANGED = ["x: array, shape (200000,) of float64, changed"]
MAPPED = "np.memory = mmap.mmap(-1, 1_600_000, mmap.MAP_PRIVATE); x = np.frombuffer(np.memory)"
FORK_AND_STAY = """
np.pipe = os.pipe()
if not {}:
    os.close(np.pipe[1]); os.read(np.pipe[0], 1); os._exit(0)
"""
END_FORK = "os.close(np.pipe[1]); os.close(np.pipe[0]); os.wait()"


def watch_small_arrays(jupyter):
    """Have arrays of a megabyte count as large, so that the tests are quick."""
    run(jupyter, IMPORTS)
    jupyter.take_snapshot("1")
    run(jupyter, f"for _ in {OWN_MODULES.format('.large_arrays')}: _._READ_AT_ONCE_BYTES = 0")


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with Jupyter.local(KERNEL_ENV, 60_000, cwd=tmp_path_factory.mktemp("work")) as jupyter:
        watch_small_arrays(jupyter)
        yield jupyter


@pytest.fixture
def jupyter(session):
    run(session, f"for _ in [*globals().keys() & {set('xyz')}]: del globals()[_]")
    return session


def lines(changes):
    unknown = [each for each in changes.unknown if not each.startswith("Files are not tracked")]
    return ["!" * each.loses_data + str(each) for each in changes.variables] + unknown


def compare(jupyter, code, afterwards=lambda point: None):
    """Run a cell. Return the lines that list its changes, and how many rows of large arrays had to be read."""
    answers = []

    async def changes_of(session):
        async def call(call):
            answers.append(await session.kernels.call(call))
            return answers[-1]

        return await changes_since(snapshot, call, session)

    with jupyter.checkpoint(exact=True, provisional=True) as point:
        snapshot = jupyter.take_snapshot(code, point)
        run(jupyter, code)
        afterwards(point)
        changes = jupyter._run(changes_of)
    entries = (answers[0]["unfinished"] or {"entries": {}})["entries"].values()
    pieces = [row for entry in entries for each in entry.get("pieces", ()) for row in each["rows"]]
    return lines(changes), sum(stop - start for start, stop, _ in pieces)


def test_only_what_was_written_is_read(jupyter):
    run(
        jupyter,
        """
n = 300_000
x = pd.DataFrame({
    'float': np.where(np.arange(n) % 7, 1.0, np.nan), 'zeros': np.zeros(n), 'when': np.arange(n).view('M8[s]'),
    'nullable': pd.array(np.arange(n)), 'kind': pd.Categorical.from_codes(np.arange(n) % 2, ['a', 'b']),
}, index=np.arange(n) * 2, copy=False)
x['arrow'] = pd.arrays.ArrowExtensionArray(pa.chunked_array([pa.array(np.arange(n // 3)).cast('string')] * 3))
x['objects'] = pd.Series('text', x.index, dtype=object)
y = {'untouched': np.zeros(10**6), 'table': pa.table({'a': np.ones(n)}), 'view': np.ones((n, 4))[::2, 1:]}
""",
    )
    assert compare(jupyter, "x.zeros.sum(), y['untouched'].sum(), x.arrow.iloc[5];") == ([], 0)
    for column in (0, 1, 3, 6):
        found, rows = compare(jupyter, f"x.iloc[150_000, {column}] = 5")
        assert found == [f"x: column `{jupyter.evaluate(f'x.columns[{column}]')}` changed"]
        assert 0 < rows < 100_000
    found, rows = compare(jupyter, "y['view'][70_000, 2] = 5")
    assert found == ["y: dict of 3 items, changed"] and 0 < rows < 10_000
    found, rows = compare(jupyter, "y['view'][70_000, 2] = 5")
    assert found == [] and rows > 0


VALUES = [
    "np.arange(n, dtype=float)",
    "np.zeros(n)",
    "np.arange(4 * n).reshape(n, 4)",
    "np.asfortranarray(np.arange(4.0 * n).reshape(n, 4))",
    "np.arange(4.0 * n).reshape(4, n)[:, 5:-5].T",
    "np.arange(3.0 * n)[::-3]",
    "np.arange(6.0 * n).reshape(n, 2, 3)[::2, :, 1:]",
    "np.ma.masked_less(np.arange(n, dtype=float), 9)",
    "np.array(['a', None, 1.5] * 9000, dtype=object)",
    "np.array([[], 1, 2] * 9000, dtype=object)",
    "pd.Series(np.arange(n, dtype=float), index=np.arange(n) * 3)",
    "pd.Series(np.where(np.arange(n) % 5000, np.nan, 1))",
    "pd.DataFrame(np.ones((n, 3)), copy=False)",
    "pd.DataFrame(np.ones((n, 3)))",
    "pd.DataFrame(np.ones((9000, 203)))",
    "mixed()",
    "mixed()",
    "mixed().set_index(['i', 'c'])",
    "mixed().set_index('t')",
]
EDITS = [
    "{v}.shape;",
    "put({v}, {at}, {value})",
    "put({v}, {at}, {value})",
    "put({v}, {at}, {value})",
    "put({v}, {at}, None)",
    "put({v}, slice({at}, None, {step}), {value})",
    "put({v}, slice(None, {at}), np.nan)",
    "z = {v}[:]; put({v}, {at}, {value})",
    "z = {v}[{at}:]",
    "z = {v}[::{step}]; del z",
    "{v} = {v}.copy()",
    "{v} = {v}.copy(); put({v}, {at}, {value})",
    "{v} = {v}[:]",
    "{v} = {v}[::-1]",
    "{v} = {v}[:{at}]",
    "{v} = {v}.astype(object)",
    "{v}['i'] = {v}['i'] + 0",
    "{v}['f'] = {v}['f'].where({v}['i'] < {at})",
    "{v}.insert(0, 'new', 1.0)",
    "{v}.index = {v}.index[::-1]",
    "{v}[0].append(1)",
    "z = {v}.assign(f=np.nan); {v} = None",
    "y.reverse()",
    "y[0] = x",
    "x = y[1]",
]
HELPERS = """
n = 70_000
def mixed():
    i = np.arange(n)
    return pd.DataFrame({
        'i': i, 'f': np.where(i % 3, i, np.nan), 'm': pd.array(i), 't': i.view('M8[s]'),
        'c': pd.Categorical.from_codes(i % 3, [0, 1, 7]),
        's': pd.array(pa.array(i).cast('string'), dtype='string[pyarrow]'),
    })
def put(target, rows, value, column=0):
    '''Write to some rows. None stands for the values that are there already.'''
    cells = getattr(target, 'iloc', target)
    key = (rows, np.column % target.shape[1]) if target.ndim > 1 else rows
    is_text = target.ndim > 1 and hasattr(target, 'iloc') and target.dtypes.iloc[key[1]] == 'string'
    cells[key] = cells[key] if value is None else str(value) if is_text else value
"""


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 13))])
def test_the_changes_are_those_that_reading_everything_finds(jupyter, seed):
    chance, cases_with_reading = random.Random(seed), 0
    run(jupyter, HELPERS)
    for _ in range(40 if seed else 12):
        setup = "x, y, z = {}, [{}, {}], None".format(*chance.choices(VALUES, k=3))
        code = f"np.column = {chance.randrange(203)}"
        for edit in chance.choices(EDITS, k=chance.randint(1, 3)):
            edit = edit.format(
                v=chance.choice(["x", "x", "y[0]", "y[1]"]),
                at=chance.choice([0, -1, 511, 512, chance.randrange(9000), chance.randrange(70_000)]),
                step=chance.choice([1, 2, 5000]),
                value=chance.choice([0, 1, 7, "np.nan"]),
            )
            code += f"\ntry: {edit}\nexcept Exception: pass"
        run(jupyter, setup)
        whole = jupyter.take_snapshot(code)
        found, rows = compare(jupyter, code)
        assert found == lines(jupyter.changes_since(whole)), f"{setup}\n{code}"
        cases_with_reading += rows > 0
    assert cases_with_reading > 3


@pytest.mark.parametrize(
    ("setup", "code", "cleanup"),
    [
        (ONES, "x[99_999] = 2" + FORK_AND_STAY.format("os.fork()"), END_FORK),
        (ONES, "x[99_999] = 2" + FORK_AND_STAY.format("ctypes.PyDLL(None).fork()"), END_FORK),
        (ONES, "with open('/dev/zero', 'rb', 0) as _: _.readinto(x[99_999:][:1])", ""),
        (f"{MAPPED}; x[:] = 1", "np.memory.madvise(mmap.MADV_DONTNEED, 65536, 65536); x.sum()", ""),
        (f"{MAPPED}; x[:] = 1", "np.memory.madvise(mmap.MADV_DONTNEED, 65536, 65536); x.shape", ""),
        (MAPPED, "x[99_999] = 2", ""),
        (
            "np.ones(200_000).tofile('data'); x = np.asarray(np.memmap('data', float, 'r'))",
            "x.shape\nwith open('data', 'r+b') as _: _.seek(800_000); _.write(b'changed!')",
            "",
        ),
        (
            "np.ones(200_000).tofile('data'); x = np.asarray(np.memmap('data', float, 'c'))",
            "x.shape\nwith open('data', 'r+b') as _: _.seek(800_000); _.write(b'changed!')",
            "",
        ),
    ],
    ids=[
        "fork",
        "fork in C",
        "system call",
        "zeros",
        "given back",
        "untouched",
        "shared file",
        "private file",
    ],
)
def test_a_change_that_a_shared_page_could_hide(jupyter, setup, code, cleanup):
    run(jupyter, setup)
    found, _ = compare(jupyter, code)
    run(jupyter, cleanup)
    assert found == CHANGED


@pytest.mark.parametrize("at", [0, 5000, -1])
def test_another_object_gets_the_address_of_the_one_that_it_replaces(jupyter, at):
    run(jupyter, f"x = np.full(10_003, None)[1:-1]; x[{at}] = bytes(300)")
    code = f"""
def replace(address=id(x[{at}])):
    x[{at}], size = None, 300
    made = [b'1' * size for _ in range(10_000)]
    x[{at}] = next((each for each in made if id(each) == address), made[0])
replace(); del replace
"""
    assert compare(jupyter, code)[0] == ["x: array, shape (10001,) of object, changed"]


def test_another_arrays_pages_are_moved_to_the_same_address(jupyter):
    run(
        jupyter,
        """
np.maps = [mmap.mmap(-1, 1_600_000, mmap.MAP_PRIVATE) for _ in range(2)]
np.addresses = [np.frombuffer(each).ctypes.data for each in np.maps]
np.other = (ctypes.c_char * 1_600_000).from_address(np.addresses[0])
x = np.frombuffer(np.maps[0]); x[:] = np.frombuffer(np.maps[1])[:] = 1; np.frombuffer(np.maps[1])[99_999] = 2
""",
    )
    arguments = "np.addresses[1], 1_600_000, 1_600_000, 7, np.addresses[0]"  # The old mapping stays, empty.
    move = f"ctypes.CDLL(None).mremap(*map(ctypes.c_size_t, [{arguments}]))"
    assert compare(jupyter, f"x.shape; {move}; x = np.frombuffer(np.other)")[0] == CHANGED


def test_a_later_checkpoint_hides_no_change_and_costs_no_reading(jupyter):
    run(jupyter, ONES)
    later = []
    found, rows = compare(jupyter, "x[99_999] = 2", lambda _: later.append(jupyter.checkpoint(exact=True)))
    assert found == CHANGED and rows < 100_000
    assert compare(jupyter, "x[99_999] = 3", lambda _: jupyter.restore(later[0]))[0] == []
    assert compare(jupyter, "x[5] = 3", lambda _: jupyter.restore(jupyter.checkpoint()))[0] == CHANGED


@pytest.mark.parametrize(
    "fault",
    [
        "_.os = type('os', (), {'pread': lambda file, size, offset: bytes(size)})",
        "_.fcntl = type('fcntl', (), {'ioctl': lambda *_: os.close(-1)})",
        "_.resource = type('resource', (), {'RUSAGE_THREAD': 1, 'getrusage': lambda _, u=_.resource.getrusage(1): u})",
        "_._has_merged_pages = lambda: True",
    ],
    ids=["lying pagemap", "no scan", "no count of faults", "merged pages"],
)
def test_where_the_system_cannot_tell_the_whole_array_is_read(jupyter, fault):
    run(jupyter, ONES)
    compare(jupyter, "x.shape")
    with jupyter.checkpoint() as healthy:
        run(jupyter, f"for _ in {OWN_MODULES.format('.written_pages')}: {fault}")
        found, rows = compare(jupyter, "x[99_999] = 2")
        jupyter.restore(healthy)
    assert found == CHANGED and rows in (0, 200_000)


def test_without_its_checkpoint_a_written_array_is_unknown(jupyter):
    def kill(point):
        core.run(point._state.variables.process.end)

    run(jupyter, f"{ONES}; y = np.ones(200_000); z = 1")
    unknown = "`x` could not be compared: its earlier content is in a checkpoint that could not be read."
    found, _ = compare(jupyter, "x[99_999] = z = 2", kill)
    assert found == ["z: 1 → 2", unknown]


def test_a_checkpoint_that_may_not_have_the_present_values_is_not_relied_on(jupyter):
    run(jupyter, ONES)
    with jupyter.checkpoint(provisional=True) as point:
        run(jupyter, "x[99_999] = 2")
        with jupyter.checkpoint():
            snapshot = jupyter.take_snapshot("x", point)
            run(jupyter, "x[99_999] = 1")
            assert lines(jupyter.changes_since(snapshot)) == CHANGED
    run(jupyter, "import asyncio; np.timer = asyncio.get_event_loop().call_later(600, x.fill, 5)")
    assert compare(jupyter, "x[99_999] = 3") == (CHANGED, 0)
    run(jupyter, "np.timer.cancel()")


def test_lost_values_are_counted_as_if_everything_had_been_read(jupyter):
    run(jupyter, "x = pd.DataFrame({'a': np.where(np.arange(200_000) % 100_000, np.nan, 1), 'b': 1.0})")
    assert compare(jupyter, "y = x.assign(b=np.nan)") == (
        ["!y: DataFrame of 200,000 rows, 2 columns (from `x`: `b` lost 200,000 of 200,000 values)"],
        0,
    )
    found, _ = compare(jupyter, "del y; x.iloc[100_000] = np.nan")
    assert found[0] == "!x: `a` lost 1 of 2 values, columns `a`, `b` changed"


def test_a_preview_lists_the_change_and_leaves_no_process(jupyter):
    run(jupyter, ONES)
    folder = jupyter.evaluate("os.getcwd()")
    with jupyter.preview("x[99_999] = 2") as preview:
        assert lines(preview.changes) == CHANGED and preview.report.complete
    assert jupyter.evaluate("x[99_999].item()") == 1
    assert eventually(lambda: [each.info["cwd"] for each in psutil.process_iter(["cwd"])].count(folder) == 1)


@pytest.mark.parametrize("dtype", ["string[pyarrow]", "large_string[pyarrow]"])
def test_a_sample_does_not_depend_on_a_columns_chunks(jupyter, dtype):
    setup = f"""
y = pa.array(np.arange(40_000), mask=np.arange(40_000) % 4 == 0).cast('large_string')
y = pa.chunked_array([y[:1], y[1:1], y[1:3], y[3:20_002], y[20_002:]])
x = pd.DataFrame({{'a': pd.api.types.pandas_dtype({dtype!r}).__from_arrow__(y)}})
z = {OWN_MODULES.format(".changes.tables")}[0].sample_columns(x)['a']
z.array.equals(x.a.array[::9])
"""
    assert run(jupyter, setup) == "True"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sandbox", "recover"])
def test_other_kinds_of_session(request, kind):
    if kind == "sandbox":
        request.getfixturevalue("bubblewrap")
    options = (
        {"sandbox": Sandbox(), "limits": Limits(total_memory_bytes=2 << 30)}
        if kind == "sandbox"
        else {"recover": True}
    )
    with Jupyter.local(KERNEL_ENV, 60_000, **options) as jupyter:
        run(jupyter, "import numpy as np, sys; x = np.ones(5_000_000)")
        jupyter.preview("1")  # The comparing code outlasts the undo.
        assert jupyter.evaluate(f"len({OWN_MODULES.format('.changes.variables')})") == 1
        assert compare(jupyter, "x.sum()") == ([], 0)
        found, rows = compare(jupyter, "x[2_000_000] = 2")
        assert found == ["x: array, shape (5000000,) of float64, changed"] and 0 < rows < 600_000
        assert lines(jupyter.preview("x[7] = 3").changes) == found
