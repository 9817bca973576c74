import contextlib
import functools
import gc
import os
import signal
import time

import psutil
import pytest

from langcode.errors import CellTimeoutError, CheckpointError
from langcode.jupyter import Jupyter, Limits, Sandbox
from tests.support.processes import KERNEL_ENV, eventually, is_running, pid_of


@pytest.fixture
def open_session(tmp_path):
    """tests/jupyter/remote/test_hub.py runs this file's tests again, with remote sessions."""
    return functools.partial(Jupyter.local, KERNEL_ENV, cwd=tmp_path)


def run(jupyter, code):
    result = jupyter.run_cell(code, timeout=90_000)
    assert result.status == "ok", result.text
    return result.text


def test_restore_keeps_what_cannot_be_pickled(jupyter):
    run(
        jupyter,
        """
import decimal, logging, random, sqlite3
numbers = (n * n for n in range(100)); next(numbers); next(numbers)
db = sqlite3.connect(':memory:'); db.execute('create table t as select 1 as n')
decimal.getcontext().prec = 3
logging.basicConfig(level='INFO', format='%(message)s')
random.seed(1); random.random()
""",
    )
    probe = """
db.execute('update t set n = n + 1'); logging.info('logged')
print(next(numbers), db.execute('select n from t').fetchone(), decimal.Decimal(1) / 3, random.random())
decimal.getcontext().prec = 9
"""
    with jupyter.checkpoint() as point:
        original = run(jupyter, probe)
        assert original == "logged\n4 (2,) 0.333 0.8474337369372327"
        for _ in range(3):
            jupyter.restore(point)
            assert run(jupyter, probe) == original


def test_pending_tasks_and_idle_pools_carry_on(jupyter):
    run(
        jupyter,
        """
import asyncio
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(2); pool.submit(int).result()
go = asyncio.Event(); task = asyncio.create_task(go.wait()); await asyncio.to_thread(int)
""",
    )
    probe = "go.set(); await task, pool.submit(abs, -2).result(), await asyncio.to_thread(abs, -3)"
    with jupyter.fork() as branch:
        assert run(branch, probe) == run(jupyter, probe) == "(True, 2, 3)"


def test_forks_are_independent_and_outlive_their_parent(jupyter):
    run(jupyter, "import tempfile; items = []; scratch = tempfile.TemporaryDirectory()")
    with jupyter.fork() as first, jupyter.fork() as second:
        for number, session in enumerate((jupyter, first, second)):
            assert run(session, f"items.append({number}); items") == f"[{number}]"
        point = first.checkpoint()
        second.restore(point)
        assert run(second, "items") == "[1]"
        jupyter.close()
        assert run(first, "import os; os.path.isdir(scratch.name)") == "True"


def test_each_copy_reads_on_from_the_saved_offset_and_logs_are_written_once(jupyter, tmp_path):
    (tmp_path / "in.txt").write_text("abcdef")
    run(jupyter, "f = open('in.txt', 'rb', buffering=0); f.read(2); log = open('log', 'a'); log.write('1')")
    with jupyter.checkpoint() as point:
        assert run(jupyter, "f.read(2)") == "b'cd'"
        for _ in range(2):
            jupyter.restore(point)
            assert run(jupyter, "log.write('2'); log.flush(); f.read(3)") == "b'cde'"
    assert (tmp_path / "log").read_text() == "122"


LIBRARIES = """
import duckdb, io, matplotlib.pyplot as plt, numpy as np, pandas as pd, pyarrow.csv, tqdm
from sklearn.cluster import KMeans
np.random.seed(0)
db = duckdb.connect(); db.execute('create table t as select range as n from range(1000000)')
def work():
    points = np.random.rand(3000, 40)
    frame = pd.read_parquet(io.BytesIO(pd.DataFrame(points[:, :2], columns=['a', 'b']).to_parquet()))
    plt.plot(frame.a[:5]); plt.show()
    list(tqdm.tqdm(range(3), file=io.StringIO()))
    print(
        round((points.T @ points).sum()),
        round(KMeans(3, n_init=1, random_state=0).fit(points).inertia_),
        pyarrow.csv.read_csv(io.BytesIO(b'n\\n1\\n2\\n')).num_rows,
        db.sql('select sum(n) from t').fetchall(), duckdb.sql('select count(*) from frame').fetchall(),
        db.sql("select current_setting('threads')").fetchall(),
    )
work()
"""


@pytest.mark.parametrize("sandboxed", [False, True], ids=["plain", "sandboxed"])
def test_data_libraries_work_after_a_restore(sandboxed, request, open_session):
    if sandboxed:
        request.getfixturevalue("bubblewrap")
    with open_session(sandbox=Sandbox() if sandboxed else None) as jupyter:
        run(jupyter, LIBRARIES)
        for _ in range(2):
            with jupyter.checkpoint() as point:
                original = run(jupyter, "work()")
                jupyter.restore(point)
                assert run(jupyter, "work()") == original
        assert "[image" in original
        assert run(jupyter, "db.close(); duckdb.close(); 'closed'") == "'closed'"


@pytest.mark.parametrize(
    "code",
    [
        "%%bash\necho 2",
        "import joblib; print(*joblib.Parallel(2)([joblib.delayed(abs)(-2)]))",
        "import multiprocessing\nwith multiprocessing.get_context('fork').Pool(1) as p: print(p.apply(abs, [-2]))\np.join(); del p",  # noqa: E501
    ],
    ids=["bash", "joblib", "multiprocessing"],
)
def test_helpers_that_have_finished_do_not_prevent_a_checkpoint(jupyter, code):
    assert run(jupyter, code) == "2"
    jupyter.restore(jupyter.checkpoint())
    assert run(jupyter, code) == "2"


def test_a_lock_that_the_original_took_is_free_in_the_copy(jupyter):
    run(jupyter, "import multiprocessing; lock = multiprocessing.get_context('fork').Lock()")
    for _ in range(2):
        with jupyter.checkpoint() as point:
            run(jupyter, "lock.acquire()")
            jupyter.restore(point)
    assert run(jupyter, "lock.acquire(False)") == "True"


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("f = open('report.txt', 'w')", "report.txt is open for writing"),
        ("import duckdb; db = duckdb.connect('shop.duckdb')", "shop.duckdb is open for writing"),
        (
            "import fcntl; open('l', 'w').close(); f = open('l'); fcntl.flock(f, fcntl.LOCK_EX)",
            "/l is locked",
        ),
        ("import numpy; m = numpy.memmap('m.bin', mode='w+', shape=9)", "m.bin is mapped for writing"),
        (
            "import threading as t; t.Thread(target=t.Event().wait, name='poller', daemon=True).start()",
            "'poller'",
        ),
        (
            "import concurrent.futures as c, time; p = c.ThreadPoolExecutor(); p.submit(time.sleep, 600)",
            "ThreadPool",
        ),
        ("import polars as pl; pl.LazyFrame({'a': range(999)}).group_by('a').len().collect()", "polars"),
        (
            "import ctypes as c; l = c.CDLL(None); l.pthread_create(c.byref(c.c_long()), None, l.pause, None)",
            "native",
        ),
        ("import subprocess; p = subprocess.Popen(['sleep', '600'])", "child process 'sleep'"),
        ("import socket; s = socket.create_server(('127.0.0.1', 0))", "a socket on .'127.0.0.1'"),
    ],
)
def test_an_unsafe_checkpoint_is_refused_by_name(jupyter, code, named):
    run(jupyter, f"x = 1; {code}")
    with pytest.raises(CheckpointError, match=named):
        jupyter.checkpoint()
    assert run(jupyter, "x") == "1"


def test_force_overrides_and_cuts_the_copys_connections(jupyter):
    run(jupyter, "import socket; a, b = socket.socketpair(); a.send(b'mine')")
    with jupyter.fork(force=True) as branch:
        assert run(branch, "b.recv(9)") == "b''"
    assert run(jupyter, "b.recv(9)") == "b'mine'"


def children_of_supervisor(jupyter):
    """Those in the session's folder. A spare kernel for the next session is elsewhere."""
    kernel = psutil.Process(pid_of(jupyter))
    return {child.pid for child in kernel.parent().children() if folder_of(child) == kernel.cwd()}


def folder_of(process):
    with contextlib.suppress(psutil.Error):
        return process.cwd()


@pytest.mark.parametrize("ending", ["close", "drop", "session"])
def test_a_checkpoint_ends_with_its_owner(jupyter, ending):
    before = children_of_supervisor(jupyter)
    points = [jupyter.checkpoint()]
    (pid,) = children_of_supervisor(jupyter) - before
    {"close": lambda: points[0].close(), "drop": points.clear, "session": jupyter.close}[ending]()
    gc.collect()
    assert eventually(lambda: not is_running(pid))


def test_a_checkpoint_that_cannot_be_used_leaves_the_session_as_it_was(jupyter):
    before = children_of_supervisor(jupyter)
    killed = jupyter.checkpoint()
    os.kill(*(children_of_supervisor(jupyter) - before), signal.SIGKILL)
    with jupyter.checkpoint() as closed, Jupyter.local(KERNEL_ENV) as stranger:
        run(jupyter, "x = 1")
        with pytest.raises(CheckpointError, match="another session"):
            jupyter.restore(stranger.checkpoint())
    for point, reason in ((closed, "is closed"), (killed, "has been killed"), ("point", "not str")):
        with pytest.raises(CheckpointError, match=reason):
            jupyter.restore(point)
    assert run(jupyter, "x") == "1"


def test_a_checkpoint_survives_a_crash_and_a_restart(jupyter):
    run(jupyter, "x = 1")
    point = jupyter.checkpoint()
    assert jupyter.run_cell("import os; os.killpg(0, 9)").status == "died"
    jupyter.restart()
    jupyter.restore(point)
    assert run(jupyter, "x") == "1"


@pytest.mark.slow
def test_200_generations_leave_descriptors_threads_and_stack_flat(jupyter):
    probe = (
        "len(os.listdir('/proc/self/fd')), len(os.listdir('/proc/self/task')), len(traceback.extract_stack())"
    )
    run(jupyter, "import os, traceback; generation = 0")
    first = run(jupyter, probe)
    for _ in range(200):
        run(jupyter, "generation += 1")
        with jupyter.checkpoint() as point:
            jupyter.restore(point)
    assert (run(jupyter, "generation"), run(jupyter, probe)) == ("200", first)


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("import ctypes; ctypes.string_at(0)", "died"),
        ("while True: items.append(bytearray(b'x') * 2**22)", "died"),
        ("sum(range(10**13))", "timeout"),
    ],
    ids=["crash", "memory", "stuck"],
)
def test_recover_undoes_the_cell(open_session, code, status):
    with open_session(recover=True, limits=Limits(memory_bytes=300 << 20)) as jupyter:
        run(jupyter, "items = [1]")
        try:
            result = jupyter.run_cell(f"items.append(2)\n{code}", 500 if status == "timeout" else None)
        except CellTimeoutError as error:
            result = error.result
        assert (result.status, result.state_lost) == (status, False)
        assert "as they were before this cell" in result.text
        assert run(jupyter, "items") == "[1]"


def test_recover_covers_a_death_between_cells(open_session):
    with open_session(recover=True) as jupyter:
        pid = pid_of(jupyter)
        run(jupyter, "x = 1")
        jupyter.checkpoint().close()  # Waits for the session to have saved that cell.
        os.kill(pid, signal.SIGKILL)
        result = jupyter.run_cell("print(x)")
        assert (result.stdout, result.state_lost) == ("1\n", False)


def test_recover_takes_a_copy_where_it_cannot_fork_and_names_what_is_missing(open_session):
    with open_session(recover=True) as jupyter:
        run(jupyter, "import gzip; f = gzip.open('report.txt', 'w'); x = 1")
        result = jupyter.run_cell("x = 2; import os; os._exit(1)")
        assert (result.state_lost, list(result.missing), run(jupyter, "x")) == (False, ["f"], "1")
        assert "could not be copied, and are missing: f" in result.text


def test_recover_says_when_it_cannot_and_keeps_the_last_good_checkpoint(open_session, tmp_path, monkeypatch):
    async def refuse(*_, **__):
        raise CheckpointError("There is no room.")

    with open_session(recover=True, track_files=True) as jupyter:
        run(jupyter, "x = 1")
        jupyter.get("x")  # It waits for that cell's checkpoint.
        monkeypatch.setattr(jupyter._session.checkpoints, "take", refuse)
        run(jupyter, "x = 2; open('a', 'w').close(); open('b', 'w').close()")
        assert "cannot be undone for now" in run(jupyter, "1")
        assert run(jupyter, "1") == "1"
        result = jupyter.run_cell("import os; os._exit(1)")
        assert (result.state_lost, run(jupyter, "x"), len(os.listdir(tmp_path))) == (True, "1", 2)


@pytest.mark.parametrize(
    "poison",
    [
        "import ast; ast.Module = ast.Interactive = None",
        "import asyncio; asyncio.get_event_loop().call_later(0.3, sum, range(10**13));",
    ],
    ids=["broken", "blocked"],
)
def test_recover_does_not_go_back_to_a_state_that_cannot_run_code(open_session, poison):
    with open_session(recover=True) as jupyter:
        run(jupyter, poison)
        time.sleep(0.5)
        stream = jupyter.stream_cell("1", 200)
        with contextlib.suppress(CellTimeoutError):
            list(stream)
        assert stream.result.state_lost
        assert run(jupyter, "2") == "2"
