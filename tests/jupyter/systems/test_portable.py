"""What is particular to kernels on Windows and macOS. On Linux, these run with its own calls taken away."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from langcode.errors import CheckpointError, KernelError, SandboxError
from langcode.jupyter import Jupyter, Sandbox
from langcode.jupyter._backends.local.spares import MAX_KEYS
from langcode.jupyter._backends.portable import standby
from langcode.jupyter._backends.portable.supervising import portable_processes
from tests.support.processes import START_DESCENDANTS, eventually, is_running, make_environment, run_host

pytestmark = pytest.mark.usefixtures("without_linux")

BUSY_HOST = f"""
import json, os, sys
from langcode.jupyter import Jupyter
from langcode.jupyter._backends.portable.supervising import portable_processes
jupyter = Jupyter.local()
pids = [int(pid) for pid in jupyter.run_cell({START_DESCENDANTS!r}).stdout.split()]
stream = jupyter.stream_cell("import time; print('begun'); time.sleep(0.1); sum(range(10**13))")
next(stream)
processes = portable_processes()
pids += [processes._watchdog.pid, *(pid for tree in processes._trees.copy() for pid in tree.pids())]
parts = ["jupyter._backends.forked", "jupyter._backends.sandbox.running"]
parts += ["_kernel.process", "_kernel.forking", "_kernel.confinement"]
linux_only = [part for part in parts if f"langcode.{{part}}" in sys.modules]
print(json.dumps([pids, processes.folder, linux_only]), flush=True)
sys.stdin.read()
"""


def wait_until_one_is_ready():
    """Wait until the standby kernels have started, and return them."""
    spares = [spare for each in standby._spares(os.getpid())._by_key.values() for spare in each]
    assert eventually(lambda: all(spare.started.done() for spare in spares), 90)
    return [spare.started.result().kernel for spare in spares if spare.started.result() is not None]


@pytest.mark.parametrize("how", ["killed", "exits"])
def test_nothing_outlives_the_host(how, portable_options):
    environment = os.environ | portable_options.get("environ", {})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BUSY_HOST], env=environment, **pipes) as host:
        try:
            pids, folder, linux_only = json.loads(host.stdout.readline())
            assert len([pid for pid in set(pids) if is_running(pid)]) >= 5
            if how == "exits":
                host.stdin.close()
                assert host.wait(30) == 0
        finally:
            host.kill()
    assert eventually(lambda: not any(map(is_running, pids)))
    assert not os.path.exists(folder)
    assert linux_only == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends the kernels without a watchdog")
def test_kernels_end_with_a_killed_host_whose_watchdog_was_killed_first(portable_options):
    environment = os.environ | portable_options.get("environ", {})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BUSY_HOST], env=environment, **pipes) as host:

        def watchdogs():
            found = set()
            for child in psutil.Process(host.pid).children():
                with contextlib.suppress(psutil.Error):
                    if any(word.endswith("watchdog.py") for word in child.cmdline()):
                        found.add(child)
            return found

        try:
            pids, folder, _ = json.loads(host.stdout.readline())
            (first,) = watchdogs()
            first.kill()
            assert eventually(lambda: watchdogs() - {first})
        finally:
            host.kill()
    assert eventually(lambda: not any(map(is_running, pids)) and not os.path.exists(folder))


def test_a_kernel_is_kept_ready_until_a_preloaded_module_changes(tmp_path):
    for name in ("modules", "first", "second"):
        (tmp_path / name).mkdir()
    module = tmp_path / "modules/shiny.py"
    module.write_text("import time; version, imported = 1, time.time()")
    options = {"environ": {"PYTHONPATH": tmp_path / "modules"}, "preload": ["shiny"]}
    Jupyter.local(cwd=tmp_path / "first", **options).close()
    wait_until_one_is_ready()
    (tmp_path / "first").rmdir()  # Windows would refuse if the ready kernel were in it.
    asked = time.time()
    with Jupyter.local(cwd=tmp_path / "second", **options) as jupyter:
        assert jupyter.evaluate("__import__('shiny').imported") < asked
        assert os.path.samefile(jupyter.evaluate("__import__('os').getcwd()"), tmp_path / "second")
        wait_until_one_is_ready()
        module.write_text("version = 22")
        jupyter.restart()
        assert jupyter.evaluate("__import__('shiny').version") == 22


@pytest.mark.slow
def test_a_ready_kernel_or_a_watchdog_that_has_died_is_replaced(portable_options):
    with Jupyter.local(**portable_options) as jupyter:
        kernels = wait_until_one_is_ready()
        watchdog = portable_processes()._watchdog
        assert 1 <= len(kernels) <= MAX_KEYS
        for pid in (watchdog.pid, *(kernel.process._tree.leader.pid for kernel in kernels)):
            psutil.Process(pid).kill()
        assert eventually(lambda: all(kernel.loss for kernel in kernels) and watchdog.poll() is not None)
        jupyter.restart()
        assert jupyter.run_cell("1").text == "1"
    assert portable_processes()._watchdog.poll() is None


def test_what_cannot_be_had_is_named(tmp_path, portable_options):
    make_environment(tmp_path / "bare", with_packages=False)
    with pytest.raises(KernelError, match=r"cannot import ipykernel.*pip .*bare.* ipykernel"):
        Jupyter.local(tmp_path / "bare")
    with pytest.raises(KernelError, match=r"preload could not import 'broken'.*ZeroDivisionError"):
        (tmp_path / "broken.py").write_text("1 / 0")
        Jupyter.local(cwd=tmp_path, preload=["broken"], **portable_options)
    with pytest.raises(SandboxError, match="needs Linux"):
        Jupyter.local(sandbox=Sandbox())


def test_time_travel_works_by_copy(tmp_path, portable_options):
    (tmp_path / "work").mkdir()
    kept = tmp_path / "work/kept.txt"
    kept.write_bytes(b"one\r\ntwo\n")
    with Jupyter.local(cwd=tmp_path / "work", recover=True, track_files=True, **portable_options) as jupyter:
        jupyter.run_cell("rows = [1, 2]; alias = rows")
        with pytest.raises(CheckpointError, match="need Linux"):
            jupyter.checkpoint()
        with jupyter.checkpoint(exact=False) as point:
            jupyter.run_cell("import pathlib; rows.clear(); pathlib.Path('kept.txt').rename('moved.txt')")
            assert not str(jupyter.restore(point))
        assert [(path, path.read_bytes()) for path in kept.parent.iterdir()] == [(kept, b"one\r\ntwo\n")]
        jupyter.save(tmp_path / "session.state")
        jupyter.run_cell("alias.append(3)")
        assert jupyter.run_cell("import os; os._exit(1)").status == "died"
        assert jupyter.get("rows") == [1, 2, 3]
        assert jupyter.load(tmp_path / "session.state") == {}
        assert jupyter.evaluate("[rows, alias is rows]") == [[1, 2], True]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.slow
def test_a_fork_of_the_host_has_its_own_kernels(portable_options):
    program = """
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with Jupyter.local() as jupyter:
            jupyter.run_cell("x = 1")
            if os.fork() == 0:
                with Jupyter.local() as own:
                    print(own.run_cell("2").text)
                sys.exit()
            os.wait()
            print(jupyter.run_cell("x").text)
    """
    assert run_host(program, env=os.environ | portable_options.get("environ", {})).split() == ["2", "1"]
