"""`preview`, `map` and `fork(seed=)`."""

import contextlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from langcode.errors import CheckpointError, UsageError
from langcode.jupyter import AsyncJupyter, Change, Changes, Jupyter
from tests.jupyter.undo.support import NO_FORK, run
from tests.support.processes import KERNEL_ENV


@pytest.fixture(params=["", NO_FORK], ids=["exact", "copied"])
def either(request, jupyter):
    run(jupyter, f"{request.param}\nrows = [1, 2]; old = 0")
    return jupyter


def test_a_preview_shows_and_undoes_and_a_commit_does_not_run_again(either, tmp_path):
    sent = []
    either.expose(lambda: sent.append(1), "send")
    (tmp_path / "notes.txt").write_text("a\nb\nc\n")
    code = "rows.append(3); new = 1; del old; send(); open('notes.txt', 'w').write('a\\nB\\n'); print('done')"
    with either.preview(code, force=True) as preview:
        changes = preview.changes
        assert {each.name: each.kind for each in changes.variables} == {
            "rows": "changed",
            "new": "added",
            "old": "removed",
        }
        assert changes.files == (
            Change("notes.txt", "changed", "3 → 2 lines", "@@ -1,3 +1,2 @@\n a\n-b\n-c\n+B"),
        )
        assert (preview.result.text.strip(), changes.calls) == ("done", ("send",))
        assert (preview.report.complete, len(changes.unknown), "send()" in changes.unknown[0]) == (
            False,
            1,
            True,
        )
        assert (either.get("rows"), (tmp_path / "notes.txt").read_text()) == ([1, 2], "a\nb\nc\n")
        assert str(preview.commit()) == ""
        with pytest.raises(CheckpointError, match="committed already"):
            preview.commit()
    assert (run(either, "rows, new"), sent) == ("([1, 2, 3], 1)", [1])
    assert (tmp_path / "notes.txt").read_text() == "a\nB\n"
    assert either.to_notebook(tmp_path / "log.ipynb").read_text().count("rows.append") == 1


def test_a_preview_that_crashes_or_times_out_leaves_the_session_as_it_was(either, tmp_path):
    crashed = either.preview("rows.clear(); open('half', 'w').close(); import os; os._exit(1)")
    assert [change.name for change in crashed.changes.files] == ["half"]
    assert (crashed.result.status, crashed.result.state_lost) == ("died", False)
    with pytest.raises(CheckpointError, match="kernel was lost"):
        crashed.commit()
    assert either.preview("rows.clear()\nwhile True: pass", timeout=200).result.status == "timeout"
    assert (run(either, "rows"), list(tmp_path.iterdir())) == ("[1, 2]", [])


@pytest.mark.parametrize(
    "move",
    [lambda j: j.run_cell("1"), lambda j: j.set("y", 1), lambda j: j.restart()],
    ids=["cell", "set", "restart"],
)
def test_a_commit_refuses_once_the_session_has_moved_on(jupyter, move):
    preview = jupyter.preview("x = 1")
    move(jupyter)
    with pytest.raises(CheckpointError, match="moved on"):
        preview.commit()


def test_a_preview_and_a_map_can_be_stopped(jupyter):
    jupyter.expose(lambda: threading.Thread(target=jupyter.stop_execution).start(), "stop", read_only=True)
    endless = "stop()\nwhile True: pass"
    assert jupyter.preview(endless).result.status == "stopped"
    assert [result.status for result in jupyter.map([endless, "1"], max_active=1)] == ["stopped", "stopped"]
    assert jupyter.map(["1"])[0].status == "ok"


def test_a_database_that_a_previewed_cell_leaves_open_goes_back(either, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.execute("create table t as select 1 as n")
    before = (tmp_path / "shop.db").read_bytes()
    code = "import sqlite3; db = sqlite3.connect('shop.db'); db.execute('delete from t'); db.commit(); db"
    preview = either.preview(code)
    assert (str(preview.report), (tmp_path / "shop.db").read_bytes()) == ("", before)
    assert (str(preview.commit()), run(either, "db.execute('select count(*) from t').fetchone()")) == (
        "",
        "(0,)",
    )


@pytest.mark.parametrize(
    "call", [Jupyter.preview, lambda jupyter, code: jupyter.map([code] * 9)], ids=["preview", "map"]
)
def test_closing_in_the_middle_undoes_the_files_first(tmp_path, call):
    (tmp_path / "work.txt").touch()
    jupyter = Jupyter.local(KERNEL_ENV, cwd=tmp_path, track_files=True)
    started = threading.Event()
    jupyter.expose(started.set, "started", read_only=True)
    with ThreadPoolExecutor() as threads:
        threads.submit(call, jupyter, "import os, time; os.remove('work.txt'); started(); time.sleep(600)")
        started.wait()
        jupyter.close()
        assert (tmp_path / "work.txt").exists()


def test_changes_show_as_text_whatever_they_hold():
    changes = Changes(files=(Change("<b>\x1b[2J\udce9.txt", "added", "added, 1 line", "+<script>"),))
    assert str(changes) == "Files\n  + <b>[2J\\udce9.txt: added, 1 line\n      +<script>"
    assert "<script>" not in changes._repr_mimebundle_()["text/html"]
    assert (bool(Changes()), str(Changes())) == (False, "Nothing changed.")


def test_map_keeps_order_and_each_cells_fate_is_its_own(either):
    cells = ["rows.append(3); rows", "import os; os._exit(1)", "while True: pass", "rows"]
    results = either.map(cells, timeout=1_000)
    assert [result.status for result in results] == ["ok", "died", "timeout", "ok"]
    assert not results[1].state_lost
    assert (results[0].text, results[3].text, run(either, "rows")) == ("[1, 2, 3]", "[1, 2]", "[1, 2]")


def test_map_bounds_its_forks_and_shows_progress(jupyter, capsys):
    pair = threading.Barrier(2)
    active, most = [], []

    def meet():
        active.append(1)
        most.append(len(active))
        pair.wait(30)
        active.pop()

    jupyter.expose(meet)
    assert not any(result.error for result in jupyter.map(["meet()"] * 6, max_active=2, progress=True))
    assert max(most) == 2
    assert "6/6" in capsys.readouterr().err
    with pytest.raises(UsageError, match="a list of cells"):
        jupyter.map("meet()")


def test_seeds(jupyter):
    def draw(**options):
        with jupyter.fork(**options) as branch:
            return run(branch, "import numpy; random.random(), numpy.random.rand()")

    run(jupyter, "import random")
    before_import = draw(seed=7)
    run(jupyter, "import numpy.random")
    assert draw() == draw() != draw(seed=7) == before_import != draw(seed=8)
    first, again = ([result.text for result in jupyter.map(["random.random()"] * 3, seed=1)] for _ in "ab")
    assert (first, len(set(first))) == (again, 3)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_the_async_forms(tmp_path, anyio_backend):
    async with AsyncJupyter.local(KERNEL_ENV, cwd=tmp_path) as jupyter:
        async with await jupyter.preview("x = 2") as preview:
            await preview.commit()
        assert [result.text for result in await jupyter.map(["x", "x * x"])] == ["2", "4"]
