"""What is not in a variable goes back too, or makes the report incomplete."""

import psutil
import pytest

from langcode.jupyter import Jupyter
from tests.jupyter.workspace.conftest import run
from tests.support.processes import KERNEL_ENV

SETTINGS = """
os.environ['ADDED'] = '1'; del os.environ['REMOVED']; sys.path.append('/nowhere'); os.mkdir('in'); os.chdir('in')
pd.set_option('display.max_rows', 3); np.set_printoptions(precision=1); np.seterr(divide='raise')
matplotlib.rcParams['lines.linewidth'] = 9; decimal.getcontext().prec = 3
warnings.simplefilter('error', BytesWarning); logging.getLogger('shop').setLevel(5)
"""
READ = """(
    os.environ.get('ADDED'), os.environ.get('REMOVED'), '/nowhere' in sys.path, os.path.basename(os.getcwd()),
    pd.options.display.max_rows, np.get_printoptions()['precision'], np.geterr()['divide'],
    matplotlib.rcParams['lines.linewidth'], decimal.getcontext().prec, len(warnings.filters),
    logging.getLogger('shop').level,
)"""


def test_settings_go_back_and_forward(anywhere, copier):
    run(anywhere, "import decimal, logging, warnings, matplotlib, numpy as np, pandas as pd")
    run(anywhere, "os.environ['REMOVED'] = 'x'")
    old, before = run(anywhere, READ), copier.take(anywhere)
    run(anywhere, SETTINGS)
    new, after = run(anywhere, READ), copier.take(anywhere)
    assert all(one != other for one, other in zip(old.split(), new.split(), strict=True))
    for copy, expected in ((before, old), (after, new), (before, old)):
        assert copier.report(anywhere, copy).complete
        assert run(anywhere, READ) == expected


def test_a_library_that_the_cell_imports_keeps_its_own_settings_and_loses_the_cells(
    jupyter, copier, tmp_path
):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "library.py").write_text("import os; os.environ['OF_LIBRARY'] = '1'; LEVEL = 1")
    run(jupyter, f"import os, sys; sys.path.append({str(tmp_path / 'site')!r})")
    copy = copier.take(jupyter)
    run(jupyter, "import library, numpy\nlibrary.LEVEL = 2; numpy.set_printoptions(precision=1)")
    assert copier.report(jupyter, copy).complete
    run(jupyter, "import library, numpy")
    assert run(jupyter, "os.environ['OF_LIBRARY'], library.LEVEL, numpy.array([0.125])") == (
        "('1', 1, array([0.125]))"
    )


def test_settings_and_changes_to_modules_reach_a_new_kernel_or_are_named(jupyter, copier):
    run(
        jupyter,
        """
        import decimal, json, os, threading
        os.environ['SET'] = '1'; decimal.getcontext().prec = 3
        json.before_first_copy = lambda: rate; json.decoder.BACKSLASH['q'] = rate = 2
        """,
    )
    copier.take(jupyter, hold=False)
    run(jupyter, "del json.dump")
    plain = copier.take(jupyter, hold=False)
    run(jupyter, "json.lock = threading.Lock()")
    run(
        jupyter,
        "threading.Thread(target=lambda: threading.Event().wait(), name='poller', daemon=True).start()",
    )
    lossy = copier.take(jupyter, hold=False)
    jupyter.restart()
    assert copier.report(jupyter, plain).complete
    assert run(jupyter, "os.environ['SET'], decimal.getcontext().prec") == "('1', 3)"
    shown = run(jupyter, "json.before_first_copy(), json.decoder.BACKSLASH['q'], hasattr(json, 'dump')")
    assert shown == "(2, 2, False)"
    assert copier.report(jupyter, lossy).remaining == (
        "These are lost in the new kernel: json.lock, the thread 'poller'.",
    )


def test_a_commit_has_the_settings_of_a_cell_that_ruled_out_a_fork(jupyter):
    with jupyter.preview(
        "import json, os; json.tag = os.environ['SET'] = '1'; out = open('out', 'w')"
    ) as preview:
        assert preview.report.complete
        assert preview.commit().remaining == ()
    assert run(jupyter, "json.tag, os.environ['SET']") == "('1', '1')"


@pytest.mark.parametrize(
    ("change", "probe"),
    [
        ("json.load = len", "json.load.__name__"),
        ("json.decoder.added = 1", "hasattr(json.decoder, 'added')"),
        ("del json.dump", "hasattr(json, 'dump')"),
        ("setattr(fractions.Fraction, 'ha' + 'lf', 1)", "hasattr(fractions.Fraction, 'half')"),
        ("for module in (json, fractions): module.tag = 1", "hasattr(fractions, 'tag')"),
        ("patch()", "hasattr(json, 'patched')"),
        ("import colorsys\ncolorsys.ONE_THIRD = 3", "__import__('colorsys').ONE_THIRD < 1"),
        ("json.decoder.BACKSLASH['q'] = 1", "'q' in json.decoder.BACKSLASH"),
    ],
)
def test_changes_to_modules_and_their_classes_go_back_and_forward(first, copier, change, probe):
    run(first, "import fractions, json\ndef patch(): json.patched = 1")
    before = copier.take(first)
    run(first, change)
    new, after = run(first, probe), copier.take(first)
    assert copier.report(first, before).complete
    old = run(first, probe)
    assert old != new
    for copy, expected in ((after, new), (before, old)):
        assert copier.report(first, copy).complete
        assert run(first, probe) == expected


def test_a_change_to_a_module_whose_earlier_value_is_not_known_is_named(jupyter, copier):
    copy = copier.take(jupyter)
    run(jupyter, "if True:\n    import tabnanny\n    tabnanny.verbose = 3")
    assert copier.report(jupyter, copy).remaining == (
        "These changes to modules were not undone: tabnanny.verbose.",
    )


def test_a_module_from_the_folder_is_imported_afresh_by_the_next_attempt(first, copier):
    copy = copier.take(first)
    first.files.write("attempt.py", "N = 1")
    run(first, "import attempt")
    assert copier.report(first, copy).complete
    first.files.write("attempt.py", "N = 22")
    assert run(first, "import attempt; attempt.N") == "22"


def test_only_uncopied_values_that_cells_could_reach_are_reported(first, copier):
    run(
        first,
        """
        import socket
        untouched = (n for n in [1])
        named = (n for n in [2])
        through_function, inner = (n for n in [3]), (n for n in [4])
        link, rows = socket.socket(), []
        def step(): next(through_function)
        sharing = {'rows': rows, 'inner': inner}
        """,
    )
    copy = copier.take(first)
    assert set(copy.uncopied) == {"untouched", "named", "through_function", "inner", "sharing", "link"}
    run(first, "x = 1")
    first.variables()
    assert copier.report(first, copy).complete
    run(first, "next(named); step(); rows.append(1)")
    assert set(copier.report(first, copy).uncopied) == {"named", "through_function", "sharing", "inner"}
    run(first, "globals()")
    assert copier.report(first, copy).uncopied == copy.uncopied


SLEEPER = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])"


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("kind", ["local", pytest.param("remote", marks=pytest.mark.slow)])
def test_processes_that_the_undone_cells_started_are_ended(kind, copier, server, tmp_path):
    local = kind == "local"
    with (
        Jupyter.local(KERNEL_ENV, cwd=tmp_path)
        if local
        else Jupyter.remote(server.url, server.token) as jupyter
    ):
        run(jupyter, f"import subprocess, sys; older = {SLEEPER}.pid")
        before = copier.take(jupyter)
        run(jupyter, f"child = {SLEEPER}")
        jupyter.files.write(
            "daemon.py", f"import subprocess, sys; open('pid', 'w').write(str({SLEEPER}.pid))"
        )
        run(jupyter, "subprocess.run([sys.executable, 'daemon.py'])")
        older, *newer = jupyter.evaluate("[older, child.pid, int(open('pid').read())]")
        after = copier.take(jupyter)
        with Jupyter.local(KERNEL_ENV) if local else Jupyter.remote(server.url, server.token) as neighbour:
            assert copier.report(jupyter, before).complete
            assert not neighbour.run_cell("1").state_lost
        assert [is_running(pid) for pid in (older, *newer)] == [True, False, False]
        assert "were ended by an undo" in str(copier.report(jupyter, after))


def test_a_checkpoint_and_a_pools_workers_outlive_a_restore(jupyter, copier):
    copy = copier.take(jupyter)
    run(jupyter, "n = 1")
    with jupyter.checkpoint(exact=False) as point:
        assert copier.report(jupyter, copy).complete
        jupyter.restore(point)
    run(
        jupyter,
        "import concurrent.futures, multiprocessing; pool = concurrent.futures.ProcessPoolExecutor(1)",
    )
    copy = copier.take(jupyter)
    run(jupyter, "pool.submit(abs, -1).result(); new = multiprocessing.Pool(1)")
    assert copier.report(jupyter, copy).remaining == ()
    assert run(jupyter, "pool.submit(abs, -n).result(), len(multiprocessing.active_children())") == "(1, 1)"


def test_threads_and_tasks_that_still_run_are_named_and_idle_pools_are_not(anywhere, copier):
    run(anywhere, "import asyncio, concurrent.futures, threading, tqdm; stop = threading.Event()")
    copy = copier.take(anywhere)
    run(
        anywhere,
        """
        pool = concurrent.futures.ThreadPoolExecutor(1); pool.submit(abs, 1).result()
        for _ in tqdm.tqdm(range(2)): pass
        """,
    )
    assert copier.report(anywhere, copy).complete
    run(
        anywhere,
        """
        threading.Thread(target=stop.wait, name='poller').start()
        async def wait():
            while not stop.is_set(): await asyncio.sleep(0.01)
        task = asyncio.ensure_future(wait()); await asyncio.sleep(0)
        """,
    )
    remaining = copier.report(anywhere, copy).remaining
    run(anywhere, "stop.set(); await asyncio.sleep(0.02)")
    assert remaining == ("These were started, and are still running: the thread 'poller', the task 'wait'.",)
