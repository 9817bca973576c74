"""Limits over a sandbox with all its forks."""

import os
from pathlib import Path

import pytest

from langcode.errors import SandboxError, UsageError
from langcode.jupyter import Jupyter, Limits, Sandbox
from langcode.jupyter._backends.sandbox import resources
from tests.support.processes import KERNEL_ENV

pytestmark = pytest.mark.usefixtures("bubblewrap")
MIB = 1 << 20


def limited(**limits):
    try:
        return Jupyter.local(KERNEL_ENV, sandbox=Sandbox(), limits=Limits(**limits))
    except SandboxError as error:
        if "cannot be enforced here" not in str(error):
            raise
        pytest.skip(str(error))


def test_disk_covers_the_working_folder_and_tmp_of_every_fork():
    write = f"with open({{!r}}, 'wb') as file: file.write(bytes({6 * MIB}))".format
    with limited(disk_bytes=10 * MIB) as jupyter, jupyter.fork() as branch:
        assert not jupyter.run_cell(write("first")).error
        result = branch.run_cell(write("/tmp/second"))
        assert result.exception.name == "OSError" and "10 MiB (Limits.disk_bytes)" in result.text
        jupyter.restart()
        assert len(jupyter.files.read("first")) == 6 * MIB
        assert jupyter.run_cell("!rm first").text == ""
        assert not branch.run_cell(write("/tmp/second")).error
        mounts = "[line.split()[1:4] for line in open('/proc/mounts')]"
        for path, kind, options in jupyter.evaluate(mounts):
            is_device = path.startswith("/dev/") and path != "/dev/shm"
            assert options.startswith("ro") or "size=" in options or is_device or kind == "proc", path


def test_tmp_is_limited_while_the_working_folder_stays_on_disk(tmp_path):
    write = f"with open({{!r}}, 'wb') as file: file.write(bytes({6 * MIB}))".format
    with Jupyter.local(
        KERNEL_ENV, cwd=tmp_path, sandbox=Sandbox(), limits=Limits(tmp_bytes=4 * MIB)
    ) as jupyter:
        with jupyter.checkpoint(files=True) as point:
            assert not jupyter.run_cell(write("kept")).error
            assert (tmp_path / "kept").stat().st_size == 6 * MIB
            assert "4 MiB (Limits.tmp_bytes)" in jupyter.run_cell(write("/tmp/big")).text
            assert jupyter.restore(point).complete
        assert jupyter.evaluate("__import__('glob').glob('/tmp/big')") == list(tmp_path.iterdir()) == []
        assert jupyter.run_cell(write("/dev/shm/big")).exception.name == "OSError"
        assert "not supported" in jupyter.run_cell("!LC_ALL=C fallocate -l 1M reserved").text


def test_a_flood_that_waits_for_its_share_loses_nothing_and_can_be_stopped():
    with limited(output_share=0.001) as jupyter:
        assert jupyter.run_cell("for n in range(5000): print(n)").stdout.split() == [*map(str, range(5000))]
        with jupyter.stream_cell("x = 1\nwhile True: print('a\\r' * 1000)") as stream:
            for _ in range(5):
                next(stream)
        assert (stream.result.status, stream.result.state_lost) == ("stopped", False)


def test_processes_are_counted_over_every_fork():
    start = "from subprocess import Popen; started = []\nfor _ in range(60): started.append(Popen(['sleep', '600']))"
    with limited(processes=24) as jupyter, jupyter.fork() as branch:
        assert "24 processes and threads (Limits.processes)" in jupyter.run_cell(start).text
        assert 12 < jupyter.evaluate("len(started)") < 24
        assert branch.run_cell(start).error and branch.evaluate("len(started)") == 0
        jupyter.restart()
        assert branch.run_cell("!echo again").text == "again"
    assert not list(resources.CGROUP_ROOT.glob(f"pids/langcode-{os.getpid()}-*"))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is only one core")
def test_a_cell_cannot_take_more_cores():
    with limited(cpus=1) as jupyter:
        assert (
            jupyter.run_cell("import os; os.sched_setaffinity(0, range(64))").exception.name
            == "PermissionError"
        )
        assert jupyter.run_cell("!env -u OMP_NUM_THREADS nproc").text == "1"


def test_a_fraction_of_a_core():
    spin = "import time; t, c = time.monotonic(), time.process_time()\nwhile time.monotonic() < t + 1: pass"
    with limited(cpus=0.1) as jupyter:
        jupyter.run_cell(spin + "\nused = time.process_time() - c")
        assert jupyter.evaluate("used") < 0.2


def test_total_memory_kills_the_largest_kernel():
    hold = "import time; data = b'x' * ({} << 20); time.sleep({})".format
    with limited(total_memory_bytes=250 * MIB) as jupyter, jupyter.fork() as branch:
        assert not jupyter.run_cell(hold(80, 0)).error
        result = branch.run_cell(hold(190, 60))
        assert result.status == "died" and "Limits.total_memory_bytes" in result.text
        assert jupyter.evaluate("len(data)") == 80 * MIB


def test_a_limit_that_cannot_be_enforced_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="only in a sandbox"):
        Jupyter.local(limits=Limits(processes=50))
    with pytest.raises(SandboxError, match="folder of the host's"):
        Jupyter.local(cwd=tmp_path, sandbox=Sandbox(), limits=Limits(disk_bytes=MIB))
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    with pytest.raises(SandboxError, match="Use a whole number"):
        Jupyter.local(sandbox=Sandbox(), limits=Limits(cpus=0.5))
    if os.getuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]:
        with pytest.raises(SandboxError, match="root is exempt"):
            Jupyter.local(sandbox=Sandbox(), limits=Limits(processes=50))


@pytest.mark.parametrize(
    "bad", [{"cpus": 0}, {"cpus": "2"}, {"processes": 1}, {"disk_bytes": 1.5e9}, {"output_share": 0}]
)
def test_bad_values_are_named(bad):
    with pytest.raises(UsageError, match=f"Limits.{next(iter(bad))}"):
        Limits(**bad)
