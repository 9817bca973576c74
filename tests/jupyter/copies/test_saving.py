"""`save` and `load`."""

import json
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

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
    assert (manifest["type"], manifest["version"]) == ("langcode.state", 1)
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
        (lambda path: rewritten(path, version=2), "Upgrade langcode"),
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
    second.load(tmp_path / "a.state")
    assert run(second, "n") == "1"
