"""What happens to kernels when their host is killed, exits, forks or is interrupted."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.processes import eventually, is_running, run_host

BUSY_HOST = """
import os, sys, time
from langcode.jupyter import *
jupyter = Jupyter.local(sandbox=Sandbox() if sys.argv[1] == "sandboxed" else None)
point = jupyter.checkpoint()
code = "import os; os.system('(setsid sleep 600 &)'); print('begun', flush=True); sum(range(10**13))"
stream = jupyter.stream_cell(code)
next(stream)
if sys.argv[1] == "forked" and os.fork() == 0:
    print(os.getpid(), flush=True)
    time.sleep(600)
if sys.argv[1] != "forked":
    print(0, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("how", ["killed", "exits", "forked", "sandboxed"])
def test_nothing_outlives_the_host(how, tmp_path_factory, request):
    if how == "sandboxed":
        request.getfixturevalue("bubblewrap")
    folder = tmp_path_factory.mktemp("t")
    argv, environment = [sys.executable, "-c", BUSY_HOST, how], os.environ | {"TMPDIR": str(folder)}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as host:
        fork = int(host.stdout.readline())
        pids = {child.pid for child in psutil.Process(host.pid).children(recursive=True)} - {fork}
        assert len(pids) >= 5  # A supervisor, a template, a kernel, a checkpoint and the daemon.
        try:
            if how == "exits":
                host.stdin.close()
                assert host.wait(30) == 0
            else:
                host.kill()
            assert eventually(lambda: not any(map(is_running, pids)))
            assert list(folder.iterdir()) == []
        finally:
            if fork:
                os.kill(fork, signal.SIGKILL)


def test_the_private_folder_is_not_made_again_while_the_host_exits(tmp_path_factory):
    """The session's kernel dies in langcode's exit handler. The test's handler runs later, and needs a new one."""
    output = run_host(
        """
        import atexit, os
        from langcode.errors import KernelError

        @atexit.register
        def after_langcodes_handler():
            try:
                for _ in range(2):
                    jupyter.run_cell("1")
            except KernelError as error:
                print("is exiting" in str(error))
            print(os.listdir(os.environ["TMPDIR"]))

        jupyter = Jupyter.local()
        """,
        env=os.environ | {"TMPDIR": str(tmp_path_factory.mktemp("t"))},
    )
    assert output.split() == ["True", "[]"]


def test_a_fork_of_the_host_has_its_own_sessions():
    output = run_host("""
        import os, sys, warnings
        from langcode.errors import SessionClosedError
        warnings.simplefilter("ignore", DeprecationWarning)
        with Jupyter.local() as jupyter:
            jupyter.run_cell("x = 1")
            if os.fork() == 0:
                try:
                    jupyter.run_cell("x")
                except SessionClosedError as error:
                    print("forked from" in str(error))
                with Jupyter.local() as own:
                    print(own.run_cell("2").text)
                sys.exit()
            os.wait()
            print(jupyter.run_cell("x").text)
    """)
    assert output.split() == ["True", "2", "1"]


def test_ctrl_c_stops_the_cell_and_keeps_the_session():
    output = run_host("""
        import os, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Jupyter.local() as jupyter:
            try:
                jupyter.run_cell(f"import os, time; x = 1; os.kill({os.getpid()}, 2); time.sleep(600)")
            except KeyboardInterrupt:
                print(jupyter.run_cell("x").text)
    """)
    assert output == "1\n"


def test_a_killed_supervisor_is_replaced():
    output = run_host("""
        import os, psutil
        with Jupyter.local() as jupyter:
            stream = jupyter.stream_cell("import os; print(os.getpid()); sum(range(10**13))")
            kernel = psutil.Process(int(next(stream).content))
            psutil.Process().children()[0].kill()
            list(stream)
            print(stream.result.status, jupyter.run_cell("1").text)
            print(not kernel.is_running() or kernel.status() == "zombie")
    """)
    assert output.split() == ["died", "1", "True"]


@pytest.mark.slow
def test_many_sessions_leave_nothing_behind(tmp_path_factory):
    output = run_host(
        """
        import os, pathlib, psutil
        from concurrent.futures import ThreadPoolExecutor
        from tests.support.processes import eventually

        def use(number):
            with Jupyter.local() as jupyter:
                return jupyter.run_cell(str(number)).text == str(number)

        def census():
            me, files = psutil.Process(), list(pathlib.Path(os.environ["TMPDIR"]).rglob("*"))
            return me.num_threads(), me.num_fds(), len(me.children(recursive=True)), len(files)

        use(0), use(0), use(0)
        # The supervisor, the template and its spare kernel. A template that has just been replaced has no spare.
        assert eventually(lambda: use(0) and eventually(lambda: census()[2] == 3, 3))
        before = census()
        with ThreadPoolExecutor(16) as threads:
            print(all(threads.map(use, range(16))), all(map(use, range(200))))
        print(eventually(lambda: all(now <= then for now, then in zip(census(), before))) or (before, census()))
        """,
        env=os.environ | {"TMPDIR": str(tmp_path_factory.mktemp("t"))},
    )
    assert output.split() == ["True"] * 3


def test_a_host_inside_a_kernel(jupyter):
    code = """
from langcode.jupyter import AsyncJupyter, Jupyter
import os
inner = Jupyter.local()
display(inner.run_cell("print('sync'); from IPython.display import HTML; HTML('<b>rich</b>')"))
async with AsyncJupyter.local() as other:
    print((await other.run_cell("'async'")).text)
print(inner.run_cell("import os; os.getpid()").text)
"""
    if jupyter.run_cell("import langcode").error:
        pytest.skip("the kernel's environment has no langcode")
    *lines, pid = jupyter.run_cell(code).text.splitlines()
    assert lines == ["sync", "rich", "'async'"]
    jupyter.run_cell("os._exit(1)")
    assert eventually(lambda: not is_running(int(pid)))


def test_a_host_that_is_out_of_descriptors_says_so_and_loses_nothing():
    output = run_host("""
        import contextlib, os, resource
        from langcode.errors import ResourceError
        with Jupyter.local() as jupyter, jupyter.checkpoint() as point:
            jupyter.run_cell("x = 1")
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            held = []
            with contextlib.suppress(OSError):
                while True:
                    held.append(os.dup(1))
            for action in (Jupyter.local, jupyter.checkpoint, lambda: jupyter.restore(point)):
                try:
                    action()
                except ResourceError as error:
                    print(isinstance(error, OSError) and "file descriptors" in str(error))
            for descriptor in held:
                os.close(descriptor)
            print(jupyter.run_cell("x").text)
    """)
    assert output.split() == ["True", "True", "True", "1"]


@pytest.mark.usefixtures("bubblewrap")
def test_sandboxes_start_under_uvloops_policy():
    printed = run_host(
        """
        import asyncio, uvloop, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
        with Jupyter.local(sandbox=Sandbox()) as jupyter:
            print(jupyter.run_cell("6 * 7").text)
        """
    )
    assert printed.strip() == "42"
