"""What a recovery point costs and survives, and the quick ways in which processes are forked and ended."""

import os
import signal
import sys

import psutil
import pytest

from langcode.errors import CheckpointError
from langcode.jupyter import Jupyter
from tests.support.processes import KERNEL_ENV, eventually, is_running, pid_of, run_host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks kernels")

CRASH = "n = -1; __import__('os')._exit(1)"
IDLE_THREAD = "import concurrent.futures as f; pool = f.ThreadPoolExecutor(); pool.submit(int).result()"


@pytest.fixture
def recovering(tmp_path):
    with Jupyter.local(KERNEL_ENV, cwd=tmp_path, recover=True) as session:
        assert not session.run_cell("import os, signal, sys; n = 0").error
        yield session


def point_of(jupyter):
    """The recovery point, once the session has finished taking it."""
    with jupyter.hold():
        return jupyter._session.recovery._point


def process_of(jupyter):
    return psutil.Process(point_of(jupyter).variables.link.first.result()["pid"])


@pytest.mark.parametrize("set_up", ["", IDLE_THREAD], ids=["one thread", "two threads"])
def test_a_cell_that_kills_its_kernel_at_once_cannot_reach_the_point(recovering, set_up):
    recovering.run_cell(set_up)
    for n, crash in enumerate([CRASH, "n = -1; os.killpg(0, signal.SIGKILL)"] * 2, 1):
        counting, crashing = recovering.stream_cell("n += 1"), recovering.stream_cell(crash)
        list(counting), list(crashing)
        assert (crashing.result.status, crashing.result.state_lost) == ("died", False)
        assert recovering.get("n") == n
    assert recovering.run_cell("os.wait()").exception.name == "ChildProcessError"


def test_old_points_end_and_the_last_ends_with_its_session(recovering):
    first = process_of(recovering)
    recovering.run_cell("n += 1")
    last = process_of(recovering)
    assert last.parent() == psutil.Process(pid_of(recovering)).parent()
    assert eventually(lambda: not first.is_running())
    last = process_of(recovering)
    recovering.close()
    assert not last.is_running()


@pytest.mark.parametrize("victim", ["os.getpid()", "kernel", "0"], ids=["point", "kernel", "both"])
def test_a_kill_while_a_point_is_taken_never_gives_a_wrong_state(recovering, victim):
    # A new point calls `setsid` first of all, while it is still in the kernel's group and has the kernel's tag.
    recovering.run_cell(f"""
n, kernel, setsid = 1, os.getpid(), os.setsid
def kill_once():
    os.setsid = setsid
    os.kill({victim}, signal.SIGKILL)
    setsid()
os.setsid = kill_once
""")
    results = [recovering.run_cell(code) for code in ("", CRASH, "n")]
    is_kept, is_loss_told = results[-1].text.startswith("1"), any(result.state_lost for result in results)
    assert is_kept != is_loss_told
    assert is_kept or victim != "os.getpid()"


def test_fork_handlers_run_for_a_restored_kernel_and_signals_are_left_as_they_were(recovering):
    recovering.run_cell("""
import random
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
random.seed(1)
pids = {}
os.register_at_fork(after_in_child=lambda: pids.update(python=os.getpid()))
""")
    blocked = "[*signal.pthread_sigmask(signal.SIG_BLOCK, [])] == [signal.SIGUSR1]"
    assert recovering.evaluate(blocked)
    recovering.run_cell(CRASH)
    assert recovering.evaluate(blocked)
    assert recovering.evaluate("pids == {'python': os.getpid()}")
    assert recovering.evaluate("random.random() == random.Random(1).random()")
    # The C library finds a thread's clock by the thread id that it noted at the fork.
    clock = "(t := __import__('time')).clock_gettime(t.pthread_getcpuclockid(__import__('threading').get_ident()))"
    assert recovering.evaluate(clock) > 0


def test_a_cell_in_which_nothing_ran_keeps_the_point(recovering):
    point = point_of(recovering)
    for code in ("n = = 1", "# A remark", ""):
        recovering.run_cell(code)
        assert point_of(recovering) is point
    assert not recovering.run_cell(CRASH).state_lost
    assert [entry.code for entry in recovering._run(lambda session: session.live_entries())][1:3] == [
        "n = = 1",
        "# A remark",
    ]
    recovering.run_cell("seen = []; get_ipython().events.register('pre_run_cell', seen.append)")
    recovering.run_cell("# The hook changes `seen`")
    recovering.run_cell(CRASH)
    assert recovering.evaluate("seen[0].raw_cell") == "# The hook changes `seen`"


def test_memory_that_becomes_shared_after_a_checkpoint_is_a_hazard(jupyter):
    jupyter.run_cell("import mmap; shown = mmap.mmap(-1, 4096, prot=mmap.PROT_READ)")
    jupyter.checkpoint().close()
    jupyter.run_cell("shared = mmap.mmap(-1, 4096)")
    with pytest.raises(CheckpointError, match="is mapped for writing"):
        jupyter.checkpoint()


def test_a_killed_kernel_takes_its_daemon_and_leaves_another_kernels(jupyter):
    start = "import subprocess; int(subprocess.getoutput('setsid sleep 600 >/dev/null 2>&1 & echo $!'))"
    with Jupyter.local(KERNEL_ENV) as other:
        ours, theirs = (int(each.run_cell(start).text) for each in (jupyter, other))
        os.kill(pid_of(jupyter), signal.SIGKILL)
        jupyter.run_cell("1")
        assert (is_running(ours), is_running(theirs)) == (False, True)


def test_jupyter_client_is_not_imported_for_stdin_and_never_on_the_core_loop():
    output = run_host("""
        import sys, threading
        threads = []
        def note(event, arguments):
            if event == "import" and arguments[0] in ("jupyter_client", "zmq"):
                threads.append(threading.current_thread().name)
        sys.addaudithook(note)
        with Jupyter.local() as jupyter:
            print(jupyter.run_cell("int(input())", stdin="1").text, len(threads))
            jupyter.expose(lambda: 2, "two")
            print(jupyter.run_cell("two()").text, bool(threads), "langcode-core" in threads)
    """)
    assert output.split() == ["1", "0", "2", "True", "False"]
