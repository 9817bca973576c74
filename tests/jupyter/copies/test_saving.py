"""`save` and `load`."""

import inspect
import json
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from langcode._kernel.copying import rebuilding
from langcode._support.files import replacing
from langcode.errors import DataError, UsageError, WorkspaceError
from tests.jupyter.workspace.conftest import run

FIXTURES = Path(__file__).parent / "fixtures"
STATE = """
import os, threading, numpy as np
np.random.seed(4)
rate, rows = 2, [1, 'é']
alias, lock, whole = rows, threading.Lock(), np.arange(700_000)
view = whole[::2]
class Box:
    def area(self): return rate * len(rows)
box = Box()
"""


def split(path):
    content = path.read_bytes()
    length, _ = struct.unpack("<QI", content[-12:])
    return content[: -12 - length], json.loads(content[-12 - length : -12])


def rewritten(path, **fields):
    data, manifest = split(path)
    text = json.dumps(manifest | fields).encode()
    path.write_bytes(data + text + struct.pack("<QI", len(text), zlib.crc32(text)))


def test_a_state_moves_between_kinds_of_kernel(anywhere, second, tmp_path):
    run(anywhere, STATE)
    assert list(anywhere.save(tmp_path / "a.state")) == ["lock"]
    assert b"_langcode" not in (tmp_path / "a.state").read_bytes()
    run(second, "rows = 0; mine = 1")
    assert list(second.load(tmp_path / "a.state")) == ["lock"]
    run(second, "rate = 5; alias.append(3); view[1] = -1")
    assert second.save(tmp_path / "a.state") == {}
    run(anywhere, "%reset -f")
    assert anywhere.load(str(tmp_path / "a.state")) == {}
    shown = run(anywhere, "box.area(), whole[:3].tolist(), mine, round(np.random.rand(), 3)")
    assert shown == "(15, [0, 1, -1], 1, 0.967)"


def test_a_new_session_saves_only_what_cells_made(jupyter, tmp_path):
    run(jupyter, "x = 1")
    jupyter.save(tmp_path / "a.state")
    _, manifest = split(tmp_path / "a.state")
    assert (manifest["type"], manifest["version"]) == ("langcode.state", 2)
    assert [name for record in manifest["records"] for name in record["names"]] == ["x"]


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 9 // 10] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (flip, "damaged"),
        (lambda path: os.truncate(path, 5_000_000), "damaged"),
        (lambda path: path.write_bytes(b""), "not a file that save"),
        (lambda path: rewritten(path, records=[]), "damaged"),
        (lambda path: rewritten(path, version=3), "Upgrade langcode"),
        (lambda path: rewritten(path, python={"name": "CPython 3.4", "bytecode": "00"}), "by CPython 3.4"),
        (Path.unlink, "No such file"),
    ],
)
def test_a_bad_file_changes_nothing(first, tmp_path, spoil, message):
    run(first, STATE)
    first.save(tmp_path / "a.state")
    spoil(tmp_path / "a.state")
    run(first, "rate = 7; Box.area = lambda self: 0; del view")
    with pytest.raises(DataError, match=message):
        first.load(tmp_path / "a.state")
    assert run(first, "rate, box.area(), 'view' in dir()") == "(7, 0, False)"


def test_damage_is_found_on_every_kind_of_kernel(anywhere, tmp_path):
    run(anywhere, "text = 'a' * 5_000_000")
    anywhere.save(tmp_path / "a.state")
    flip(tmp_path / "a.state")
    run(anywhere, "text = 'kept'")
    with pytest.raises(DataError, match="damaged"):
        anywhere.load(tmp_path / "a.state")
    assert anywhere.get("text") == "kept"


def test_version_1_of_data_opens(first):
    assert first.load(FIXTURES / "data-v1.state") == {"log": "it holds an open file"}
    run(first, "view[1] = -1")
    shown = run(
        first, "alias is rows, rows, whole[:3].tolist(), int(whole.sum()), file.closed, math.floor(1.5)"
    )
    assert shown == "(True, [1, 'é', {'a': (2.5, None)}], [0, 1, -1], 199989997, True, 1)"


def test_version_1_of_code_opens_in_the_python_that_wrote_it(first):
    if first.evaluate("list(__import__('sys').version_info[:2])") != [3, 11]:
        with pytest.raises(DataError, match=r"CPython 3\.11"):
            first.load(FIXTURES / "code-v1.state")
        return
    assert first.load(FIXTURES / "code-v1.state") == {}
    assert run(first, "rate = 5\nbox.area(), count(), count(), fib(20)") == "(10, 1, 2, 6765)"


def test_version_2_opens(first):
    assert first.load(FIXTURES / "data-v2.state") == {}
    run(first, "import duckdb; prices['b'] = 2")
    rows = "cursor.execute('select n from t').fetchall(), duckdb.sql('from t').fetchall()"
    shown = run(first, f"list(keys), tagged.source, cursor.connection is db, {rows}")
    assert shown == "(['a', 'b'], 'x', True, [(1,)], [(2,)])"
    run(first, "duckdb.close()")
    if first.evaluate("list(__import__('sys').version_info[:2])") == [3, 11]:
        assert first.load(FIXTURES / "code-v2.state") == {}
        assert run(first, "type(items) is Guarded, items, items.owner") == "(True, [1], 'me')"


def test_data_alone_loads_in_another_python(first, second, tmp_path):
    run(first, "import json; rows = [1]")
    first.save(tmp_path / "a.state")
    rewritten(tmp_path / "a.state", python={"name": "CPython 3.4", "bytecode": "00"})
    assert second.load(tmp_path / "a.state") == {}
    assert run(second, "json.dumps(rows)") == "'[1]'"


def test_a_missing_library_costs_only_its_variables(first, second, tmp_path):
    run(first, "import sys, types; sys.modules['absent'] = types.ModuleType('absent'); import absent; n = 1")
    first.save(tmp_path / "a.state")
    assert "No module named 'absent'" in second.load(tmp_path / "a.state")["absent"]
    assert run(second, "n") == "1"


def test_a_value_that_cannot_be_rebuilt_costs_only_those_that_hold_it(first, second, tmp_path):
    run(
        first,
        """
        import sys, types, numpy as np
        sys.modules['gone'] = gone = types.ModuleType('gone')
        exec('class Model: pass', vars(gone))
        class Picky:
            def __setstate__(self, state): vars(self).update(state, module=__import__('gone').__name__)
        rows, big, model, picky = [1], np.arange(100_000), gone.Model(), Picky()
        model.data = picky.data = both = [rows, big]
        holder, view = {'m': model}, big[1:]
        def uses(model=model): pass
        del gone
        """,
    )
    assert first.save(tmp_path / "a.state") == {}
    run(second, "holder = 'mine'")
    missing = second.load(tmp_path / "a.state")
    assert set(missing) == {"model", "picky", "holder", "uses"}
    assert all("No module named 'gone'" in reason for reason in missing.values())
    shown = run(second, "view[0] = -1; both[0] is rows, both[1] is big, int(big[1]), holder, Picky.__name__")
    assert shown == "(True, True, -1, 'mine', 'Picky')"


def test_a_value_that_looks_up_variables_as_it_is_rebuilt_finds_them(first, second, copier, tmp_path):
    """As a statsmodels fit does, for the functions in its formula."""
    run(
        first,
        """
        import sys
        class Fit:
            def __setstate__(self, state):
                vars(self).update(state, result=eval(state['formula'], sys._getframe(1).f_globals))
        rate, rows, fit = 2, [3], Fit()
        def scaled(x): return rate * x
        fit.formula, fit.rows = 'scaled(rows[0])', rows
        """,
    )
    assert first.save(tmp_path / "a.state") == {}
    for bring in (
        lambda: second.load(tmp_path / "a.state"),
        lambda: copier.restore(second, copier.take(first)),
    ):
        run(second, "%reset -f\nscaled = rate = None")
        assert bring() == {}
        assert run(second, "fit.result, fit.rows is rows") == "(6, True)"


def test_save_names_a_value_that_would_not_load(first, second, tmp_path):
    run(
        first,
        """
        class Broken:
            made = []
            def __setstate__(self, state): raise ValueError('no')
        rows, broken = Broken.made, Broken()
        broken.rows = rows
        """,
    )
    assert first.save(tmp_path / "a.state") == {"broken": "it could not be rebuilt (ValueError: no)"}
    assert run(first, "rows is Broken.made") == "True"
    assert list(second.load(tmp_path / "a.state")) == ["broken"]
    assert run(second, "rows is Broken.made") == "True"


CLASSES = """
import dataclasses, enum, typing
class Colour(enum.Enum):
    RED = 1
class Shape:
    __slots__ = ('size',)
    def area(self): return self.size in {'a', 'b', 'c'}
@dataclasses.dataclass
class Point(Shape):
    x: int
    def area(self): return super().area()
class Pair(typing.NamedTuple):
    a: int
"""


def test_a_load_uses_the_classes_that_the_session_has_defined(first, second, tmp_path):
    run(first, f"{CLASSES}saved = [Colour.RED, Point(1), Pair(1)]\nclass Other:\n    def n(self): return 1")
    first.save(tmp_path / "a.state")
    run(second, f"\n\nx = 0{CLASSES}own = [Colour.RED, Point(1), Pair(1)]; own[1].size = 'a'")
    run(second, "class Other:\n    def n(self): return 2\nother = Other()")
    assert second.load(tmp_path / "a.state") == {}
    shown = run(second, "own == saved, list(map(type, own)) == [Colour, Point, Pair], own[1].area()")
    assert shown == "(True, True, True)"
    assert run(second, "other.n(), Other().n()") == "(2, 1)"


def test_a_saved_state_has_no_environment_and_no_open_files(first, copier, tmp_path):
    copier.take(first)
    run(
        first,
        "import os; from os import environ; environ['KEY'] = 'hunter' + str(2); log = open('s.log', 'w')",
    )
    assert first.save(tmp_path / "a.state") == {"log": "it holds an open file"}
    assert b"hunter2" not in (tmp_path / "a.state").read_bytes()


def test_a_folder_is_not_a_path_to_save_to(first, tmp_path):
    with pytest.raises(UsageError, match="not the path of a file"):
        first.save(tmp_path)


@pytest.mark.skipif(
    sys.platform != "linux", reason="It limits the size of files, in the place of a full disk."
)
@pytest.mark.parametrize("signal", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "kill"])
def test_a_save_that_is_cut_short_leaves_the_earlier_file(second, tmp_path, signal):
    program = f"""
import resource, signal
from langcode.jupyter import Jupyter
with Jupyter.local() as jupyter:
    jupyter.run_cell('n = 1')
    jupyter.save('a.state')
    jupyter.run_cell('n = bytes(20_000_000)')
    signal.signal(signal.SIGXFSZ, signal.{signal})
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (9_000_000, 9_000_000))
    jupyter.save('a.state')
"""
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    if signal == "SIG_IGN":
        assert f"{WorkspaceError.__name__}: Cannot save to 'a.state'" in ended.stderr
        assert os.listdir(tmp_path) == ["a.state"]
    else:
        assert ended.returncode < 0
        assert len(list(tmp_path.glob(".*.part"))) == 1
    second.load(tmp_path / "a.state")
    assert run(second, "n") == "1"
    with replacing(tmp_path / "other") as alive:
        second.save(tmp_path / "a.state")
        assert list(tmp_path.glob(".*.part")) == [Path(alive.name)]
    assert sorted(os.listdir(tmp_path)) == ["a.state", "other"]


def test_the_helpers_that_saved_states_call_keep_their_names_and_arguments():
    stored = {
        "make_code": 2,
        "make_function": 3,
        "make_cell": 0,
        "set_attributes": 2,
        "fill_class": 2,
        "make_cached": 3,
        "make_array": 6,
        "make_polars_frame": 1,
        "make_closed_file": 2,
        "find_provided": 1,
        "set_state": 2,
        "fill_collection": 2,
        "make_class": 6,
        "reopen_file": 2,
        "reconnect": 4,
    }
    assert rebuilding.MODULE == "langcode"
    assert {name: len(inspect.signature(rebuilding.HELPERS[name]).parameters) for name in stored} == stored
