"""A checkpoint never does harm: it is either right or refused."""

import gzip
import os
import signal
import textwrap

import psutil
import pytest

from langcode.errors import CheckpointError
from langcode.jupyter import Jupyter
from tests.support.processes import KERNEL_ENV, pid_of, run_host


def run(jupyter, code):
    result = jupyter.run_cell(textwrap.dedent(code), timeout=90_000)
    assert result.status == "ok", result.text
    return result.text


def refusal(jupyter):
    with pytest.raises(CheckpointError) as caught:
        jupyter.checkpoint()
    return caught.value


def go_back(jupyter):
    with jupyter.checkpoint() as point:
        jupyter.restore(point)


def test_a_refusal_lists_each_hazard_with_its_kind(jupyter):
    run(
        jupyter,
        """
        import select, socket, subprocess, threading
        file, pair, poller = open("report.txt", "w"), socket.socketpair(), select.epoll()
        child = subprocess.Popen(["sleep", "600"])
        threading.Thread(target=threading.Event().wait, name="poller", daemon=True).start()
        """,
    )
    error = refusal(jupyter)
    found = {hazard.kind: hazard.description for hazard in error.hazards}
    assert found.keys() == {"file", "connection", "device", "process", "thread"}
    assert found["thread"] == "the thread 'poller' is running"
    assert "exact=False" in str(error)


@pytest.mark.slow
def test_a_fork_server_is_a_hazard_only_while_it_has_workers(jupyter):
    start = "import multiprocessing; pool = multiprocessing.get_context('forkserver').Pool(1)"
    run(jupyter, start)
    refusal(jupyter)
    run(jupyter, "assert pool.apply(abs, [-1]) == 1; pool.close(); pool.join(); del pool")
    go_back(jupyter)
    assert run(jupyter, f"{start}; pool.apply(abs, [-2])") == "2"


def test_a_subinterpreter_is_a_hazard(jupyter):
    if jupyter.evaluate("__import__('sys').version_info < (3, 14)"):
        pytest.skip("Subinterpreters are new in Python 3.14.")
    run(
        jupyter,
        "import concurrent.futures as c; pool = c.InterpreterPoolExecutor(1); pool.submit(int).result()",
    )
    assert "a subinterpreter is open" in str(refusal(jupyter))
    run(jupyter, "pool.shutdown()")
    go_back(jupyter)


def test_a_thread_is_not_judged_by_the_memory_next_to_its_stack(jupyter):
    run(
        jupyter,
        """
        import ctypes, mmap, pyarrow
        libc, size = ctypes.CDLL(None), 1 << 20
        space = mmap.mmap(-1, size + mmap.PAGESIZE, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(space))
        code = next(line for line in open("/proc/self/maps") if " r-xp " in line and "libarrow." in line)
        ctypes.c_size_t.from_address(start + size).value = int(code.split("-")[0], 16)
        assert libc.mprotect(ctypes.c_void_p(start + size), mmap.PAGESIZE, mmap.PROT_READ) == 0
        settings = ctypes.create_string_buffer(128)
        libc.pthread_attr_init(settings)
        libc.pthread_attr_setstack(settings, ctypes.c_void_p(start), size)
        assert libc.pthread_create(ctypes.byref(ctypes.c_size_t()), settings, libc.pause, None) == 0
        """,
    )
    (hazard,) = refusal(jupyter).hazards
    assert hazard.kind == "thread" and "libarrow" not in hazard.description


@pytest.mark.parametrize(
    ("start", "code"),
    [
        ("subprocess.Popen(['sh', '-c', 'exit 3'])", "wait()"),
        (
            "multiprocessing.get_context('fork').Process(target=os._exit, args=[3]); held[0].start()",
            "exitcode",
        ),
    ],
)
def test_a_child_that_ended_unwaited_keeps_its_exit_code(jupyter, start, code):
    start, _, then = start.partition("; ")
    run(jupyter, f"import multiprocessing, os, subprocess; held = [{start}]; {then}")
    run(jupyter, "os.waitid(os.P_PID, held[0].pid, os.WEXITED | os.WNOWAIT)")
    with jupyter.fork(force=code == "exitcode") as branch:  # A `Process` keeps its pipes open.
        assert run(branch, f"held[0].{code}") == run(jupyter, f"held[0].{code}") == "3"


def test_an_ended_child_that_nothing_owns_is_a_hazard(jupyter):
    run(jupyter, "import os; pid = os.spawnlp(os.P_NOWAIT, 'sh', 'sh', '-c', 'exit 3')")
    run(jupyter, "os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)")
    assert "nothing has waited for it" in str(refusal(jupyter))
    assert run(jupyter, "os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])") == "3"


def test_a_kernel_that_is_out_of_descriptors_survives_and_what_it_saves_can_be_restored(jupyter):
    run(
        jupyter,
        """
        import contextlib, os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        held = []
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        """,
    )
    for freed in range(40):
        try:
            point = jupyter.checkpoint()
            break
        except CheckpointError as error:
            assert "descriptors" in str(error) or "open files" in str(error), freed
            run(jupyter, "os.close(held.pop())")
    count = run(jupyter, "len(held)")
    jupyter.restore(point)
    assert run(jupyter, "len(held)") == count


@pytest.mark.parametrize("opening", ["gzip.open(path, 'at')", "lzma.open(path, 'ab')", "open(path, 'ab')"])
def test_only_plain_text_may_be_open_for_appending(jupyter, opening):
    run(jupyter, f"import gzip, lzma; path = 'out'; file = {opening}")
    assert [hazard.kind for hazard in refusal(jupyter).hazards] == ["file"]
    run(jupyter, "file.close(); file = open(path, 'a')")
    go_back(jupyter)


def test_a_refusal_leaves_a_compressed_file_whole(jupyter, tmp_path):
    run(jupyter, "import gzip; file = gzip.open('out.gz', 'at'); file.write('a')")
    refusal(jupyter)
    run(jupyter, "file.write('b'); file.close()")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"ab"


def test_a_temporary_folder_lasts_until_the_last_related_session_ends(jupyter, tmp_path):
    run(jupyter, "import os, tempfile; d = tempfile.TemporaryDirectory(dir='.'); path = d.name")
    with jupyter.checkpoint() as point, jupyter.fork() as branch:
        assert run(branch, "d = None; os.path.isdir(path)") == "True"
        assert run(jupyter, "d = None; os.path.isdir(path)") == "True"
        jupyter.restore(point)
    assert run(jupyter, "os.listdir(d.name)") == "[]"
    jupyter.close()
    assert list(tmp_path.iterdir()) == []


COUNT_WALKS = """
import sys
walks = []
sys.addaudithook(lambda event, _: event in ("gc.get_objects", "gc.get_referrers") and walks.append(event))
"""


def test_the_heap_is_searched_once_for_what_no_variable_names(jupyter, tmp_path):
    run(jupyter, COUNT_WALKS + "import duckdb; held = [duckdb.connect(), open('log', 'a')]")
    go_back(jupyter)
    run(jupyter, "walks.clear(); held[1].write('once')")
    for _ in range(2):
        go_back(jupyter)
    assert run(jupyter, "held[0].close(); held[1].close(); walks") == "[]"
    assert (tmp_path / "log").read_text() == "once"

    run(jupyter, "db = duckdb.connect(config={'threads': 2}); db.execute('SET lock_configuration=true')")
    assert "duckdb" in refusal(jupyter).hazards[0].description
    run(jupyter, "walks.clear()")
    assert {hazard.kind for hazard in refusal(jupyter).hazards} == {"thread"}
    assert run(jupyter, "db.close(); walks") == "[]"
    go_back(jupyter)


def test_a_busy_native_thread_is_a_hazard_even_beside_a_safe_library(jupyter):
    run(
        jupyter,
        """
        import ctypes, numpy
        libc, lock = ctypes.CDLL(None), ctypes.c_int()
        libc.pthread_spin_init(ctypes.byref(lock), 0), libc.pthread_spin_lock(ctypes.byref(lock))
        libc.pthread_create(ctypes.byref(ctypes.c_long()), None, libc.pthread_spin_lock, ctypes.byref(lock))
        """,
    )
    assert "native thread" in str(refusal(jupyter))


@pytest.mark.parametrize("kills", [1, 3])
def test_a_kernel_that_is_killed_in_mid_restore_is_started_again(jupyter, tmp_path, kills):
    run(
        jupyter,
        """
        import os
        def die_if_asked():
            if asked := os.listdir():
                os.remove(asked[0]), os.kill(os.getpid(), 9)
        os.register_at_fork(after_in_child=die_if_asked)
        """,
    )
    with jupyter.checkpoint() as point:
        for number in range(kills):
            (tmp_path / str(number)).touch()
        if kills == 3:
            with pytest.raises(CheckpointError, match="The checkpoint is intact"):
                jupyter.restore(point)
        jupyter.restore(point)
    assert run(jupyter, "die_if_asked.__name__, os.listdir()") == "('die_if_asked', [])"


@pytest.mark.slow
def test_a_stopped_template_is_replaced_and_a_stopped_checkpoint_is_continued(tmp_path):
    with Jupyter.local(KERNEL_ENV, environ={"PYTHONMARKER": str(tmp_path)}) as jupyter:
        run(jupyter, "x = 1")
        point, kernel = jupyter.checkpoint(), psutil.Process(pid_of(jupyter))
        for process in kernel.parent().children():
            if process != kernel and process.environ().get("PYTHONMARKER") == str(tmp_path):
                os.kill(process.pid, signal.SIGSTOP)
        jupyter.restart()
        jupyter.restore(point)
        assert run(jupyter, "x") == "1"


@pytest.mark.parametrize(("refused", "daemon_ends"), [([10], True), ([10, 5], False)])
def test_kernels_start_where_a_resource_limit_cannot_be_set(refused, daemon_ends):
    """As under gVisor, which refuses RLIMIT_LOCKS (10). RLIMIT_RSS (5) is the second choice for a tag."""
    output = run_host(f"""
        import errno, pyseccomp as s
        from tests.support.processes import is_running
        rules = s.SyscallFilter(s.ALLOW)
        for limit in {refused}:
            rules.add_rule(s.ERRNO(errno.EPERM), "prlimit64", s.Arg(1, s.EQ, limit), s.Arg(2, s.NE, 0))
        rules.load()
        with Jupyter.local(limits=Limits(memory_bytes=200 << 20), recover=True) as jupyter:
            jupyter.run_cell("x = 1")
            print(jupyter.run_cell("import os; os._exit(3)").exit_code, jupyter.run_cell("x").text)
            print("memory limit" in jupyter.run_cell("data = b'x' * 2**28; __import__('time').sleep(60)").text)
            daemon = int(jupyter.run_cell("!setsid sleep 600 >/dev/null & echo $!").text)
        print(not is_running(daemon))
    """)
    assert output.split()[: 3 + daemon_ends] == ["3", "1", "True", "True"][: 3 + daemon_ends]
