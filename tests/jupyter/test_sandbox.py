"""Each guard is tried on a file, process or loopback server that the test itself has made."""

import errno
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from langcode.errors import SandboxError
from langcode.jupyter import Jupyter, Sandbox
from langcode.jupyter._backends.sandbox import running
from tests.support.processes import KERNEL_ENV, make_environment, run_host

pytestmark = pytest.mark.usefixtures("bubblewrap")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("host")
    for name in ("readable", "writable", "writable/locked", "hidden"):
        (root / name).mkdir()
        (root / name / "file").write_text(name)
    return root


@pytest.fixture(scope="module", params=["forked", "launched"])
def boxed(request, folders, bubblewrap):
    """A sandbox with one of its own folders on PYTHONPATH cannot come from a shared template."""
    sandbox = Sandbox(read=[folders / "readable", folders / "writable/locked"], write=folders / "writable")
    environ = {"PYTHONPATH": folders / "readable"} if request.param == "launched" else {}
    with Jupyter.local(KERNEL_ENV, sandbox=sandbox, environ=environ) as jupyter:
        jupyter.run_cell("import os, socket, sys")
        assert is_forked(jupyter) == (request.param == "forked")
        yield jupyter


def is_forked(jupyter):
    return "forking.boot" in jupyter.evaluate("open('/proc/1/cmdline').read()")


def failure(jupyter, code):
    return jupyter.run_cell(code).exception.message


def test_only_the_named_paths_are_shown(boxed, folders):
    assert boxed.run_cell(f"open('{folders}/readable/file').read()").text == "'readable'"
    assert "No such file" in failure(boxed, f"open('{folders}/hidden/file')")
    for name in ("readable", "writable/locked"):
        assert "Read-only" in failure(boxed, f"open('{folders}/{name}/file', 'w')")
    boxed.run_cell(f"print('changed', end='', file=open('{folders}/writable/file', 'w'))")
    assert (folders / "writable/file").read_text() == "changed"


def test_the_system_and_the_interpreter_are_read_only(boxed):
    paths = "'/', '/usr', '/etc', '/proc/self/exe', '/proc/sys/kernel/core_pattern', "
    paths += "sys.prefix + '/lib', os.path.dirname(os.__file__)"
    probe = f"[path for path in ({paths}) if os.access(path, os.W_OK)]"
    assert boxed.run_cell(probe).text == "[]"


def test_there_are_no_capabilities_and_none_can_be_gained(boxed):
    for pid in ("1", "self"):
        status = dict(line.split(":\t") for line in boxed.evaluate(f"open('/proc/{pid}/status').readlines()"))
        assert {int(value, 16) for name, value in status.items() if name.startswith("Cap")} == {0}
        assert (status["NoNewPrivs"], status["Seccomp"]) == ("1\n", "2\n")


def test_the_supervisor_can_be_neither_read_nor_stopped(boxed):
    assert "Permission denied" in failure(boxed, "open('/proc/1/mem', 'rb')")
    boxed.run_cell("for number in (2, 9, 15, 19): os.kill(1, number)")
    with boxed.fork() as branch:
        assert branch.run_cell("os._exit(3)").exit_code == 3


def test_the_filter_refuses_what_exploits_use(boxed):
    probe = "(lambda c: [c.CDLL(None, use_errno=True).unshare(0), c.get_errno()])(__import__('ctypes'))"
    assert boxed.evaluate(probe) == [-1, errno.EPERM]
    assert "not supported" in failure(boxed, "socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET)")
    if is_forked(boxed):
        with Jupyter.local(KERNEL_ENV, sandbox=Sandbox(seccomp=False)) as unfiltered:
            assert unfiltered.evaluate(probe)[0] == 0


def test_threads_and_multiprocessing_work_under_the_filter(boxed):
    code = """
import concurrent.futures as c, multiprocessing as m
for pool in (c.ThreadPoolExecutor(), *(c.ProcessPoolExecutor(1, m.get_context(way)) for way in ("fork", "spawn"))):
    with pool:
        print(pool.submit(abs, -2).result())
"""
    with boxed.fork() as branch:
        assert branch.run_cell(code).stdout.split() == ["2"] * 3


SHARED = """
import os, random, multiprocessing
def shared():
    links = [f"/proc/self/ns/{kind}" for kind in ("user", "mnt", "pid", "net", "ipc", "uts")]
    links += [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    targets = {os.readlink(link) for link in links if os.path.lexists(link)}
    seeds = [random.random(), multiprocessing.current_process().authkey.hex()]
    return [each for each in targets if not each.startswith("anon_inode:")] + seeds

def is_in_memory(halves):
    with open("/proc/self/maps") as maps, open("/proc/self/mem", "rb", buffering=0) as memory:
        for span in [line.split()[0] for line in maps if " rw-p " in line]:
            start, end = (int(bound, 16) for bound in span.split("-"))
            data = os.pread(memory.fileno(), end - start, start)
            if any(piece.startswith(halves[1].encode()) for piece in data.split(halves[0].encode())[1:]):
                return True
    return False
"""


def test_forks_of_one_template_share_no_descriptor_namespace_seed_file_or_secret(monkeypatch, tmp_path):
    monkeypatch.setenv("HOSTS_TOKEN", "of-the-host.81c2")
    with (
        open(tmp_path / "held", "w") as held,
        Jupyter.local(KERNEL_ENV, sandbox=Sandbox(), environ={"TOKEN": "of-the-first.5e07"}) as first,
        Jupyter.local(KERNEL_ENV, sandbox=Sandbox(), environ={"TOKEN": "of-the-second.a3f9"}) as second,
    ):
        os.set_inheritable(held.fileno(), True)
        for jupyter in (first, second):
            jupyter.run_cell(SHARED)
        assert first.evaluate("id(get_ipython())") == second.evaluate("id(get_ipython())")
        theirs, ours = set(first.evaluate("shared()")), set(second.evaluate("shared()"))
        assert theirs & ours == {"/dev/null"}
        assert [target for target in ours if str(target).startswith("/")] == ["/dev/null"]
        assert not ours & {os.readlink(link) for link in Path("/proc/self/ns").iterdir()}

        first.run_cell("!touch made /tmp/made /dev/shm/made; sleep 600.25 &")
        seen = second.run_cell(
            f"!ls . /tmp /dev/shm {first.evaluate('os.getcwd()')}; cat /proc/[0-9]*/cmdline"
        )
        assert "made" not in seen.text and "600.25" not in seen.text
        secrets = (["of-the-second", ".a3f9"], ["of-the-first", ".5e07"], ["of-the-host", ".81c2"])
        assert [second.evaluate(f"is_in_memory({halves})") for halves in secrets] == [True, False, False]


def test_a_module_that_a_cell_could_have_written_is_preloaded_only_in_its_sandbox(tmp_path, folders):
    (tmp_path / "curious.py").write_text(f"import os; saw = os.path.exists('{folders}')")
    with Jupyter.local(KERNEL_ENV, cwd=tmp_path, sandbox=Sandbox(), preload=["curious"]) as jupyter:
        assert jupyter.evaluate("__import__('sys').modules['curious'].saw") is False


def test_preload_is_shared_and_a_restart_keeps_the_sandboxs_files():
    with Jupyter.local(KERNEL_ENV, sandbox=Sandbox(), preload=["colorsys"]) as jupyter:
        jupyter.run_cell("!echo kept > /tmp/note")
        jupyter.restart()
        assert is_forked(jupyter)
        assert jupyter.evaluate("['colorsys' in __import__('sys').modules, open('/tmp/note').read()]") == [
            True,
            "kept\n",
        ]


def test_a_sandbox_that_was_made_ahead_is_unused_and_takes_its_sessions_variables():
    probe = "(lambda os: [os.listdir(), os.environ.get('TOKEN'), os.environ.get('TZ')])(__import__('os'))"
    for environ in ({"TOKEN": "a"}, {"TOKEN": "b"}, {}, {"TZ": "UTC-3"}):
        with Jupyter.local(KERNEL_ENV, sandbox=Sandbox(), environ=environ) as jupyter:
            assert jupyter.evaluate(probe) == [
                [],
                environ.get("TOKEN"),
                environ.get("TZ", os.environ.get("TZ")),
            ]
            jupyter.run_cell("!touch used")
            if "TZ" in environ:  # It is read as Python starts.
                assert jupyter.evaluate("__import__('time').timezone") == -3 * 3600


def test_no_cell_runs_if_a_step_of_confinement_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(running, "compile_sandbox_filter", lambda **_: b"\xff" * 8)
    for environ in ({}, {"PYTHONPATH": tmp_path}):
        with pytest.raises(SandboxError, match="prctl failed"):
            Jupyter.local(KERNEL_ENV, cwd=tmp_path, sandbox=Sandbox(), environ=environ)


@pytest.mark.slow
def test_sandboxes_are_forked_again_once_a_failure_has_passed(monkeypatch, tmp_path):
    def is_next_forked():
        with Jupyter.local(KERNEL_ENV, cwd=tmp_path, sandbox=Sandbox(), preload=["wave"]) as jupyter:
            return is_forked(jupyter)

    with monkeypatch.context() as broken:
        broken.setattr(running, "START_ATTEMPTS", 0)
        assert [is_next_forked(), is_next_forked()] == [False, False]
    assert not is_next_forked()
    monkeypatch.setattr(running, "_FAILURE_SECONDS", 0)
    assert is_next_forked()


def test_a_sandbox_is_launched_where_its_namespaces_cannot_be_entered():
    output = run_host("""
        import errno, pyseccomp as s
        rules = s.SyscallFilter(s.ALLOW)
        rules.add_rule(s.ERRNO(errno.EPERM), "setns")
        rules.load()
        with Jupyter.local(sandbox=Sandbox()) as jupyter:
            print(jupyter.run_cell("!cat /proc/1/cmdline").text)
    """)
    assert "confinement.confining" in output


def test_an_interpreter_whose_path_has_two_dots(tmp_path):
    (tmp_path / "aside").mkdir()
    (tmp_path / "prefix").symlink_to(sys.prefix)
    python = f"{tmp_path}/aside/../prefix/bin/python"
    code = (
        "from langcode.jupyter import *; print(Jupyter.local(sandbox=Sandbox()).run_cell('!python -V').text)"
    )
    assert subprocess.check_output([python, "-c", code], text=True).startswith("Python 3")


def test_an_environment_in_the_working_folder_stays_read_only_and_its_links_show_nothing(tmp_path, folders):
    site = make_environment(tmp_path / ".venv")
    shutil.rmtree(tmp_path / ".venv/include")
    (tmp_path / ".venv/include").symlink_to(folders / "hidden")
    sandbox = Sandbox(read=[sysconfig.get_path("purelib")])
    with Jupyter.local(tmp_path / ".venv", cwd=tmp_path, sandbox=sandbox) as jupyter:
        assert "Read-only" in failure(jupyter, f"open('{site}/evil.pth', 'w')")
        assert "No such file" in failure(jupyter, "open('.venv/include/file')")


def test_the_home_folder_is_hidden(boxed):
    with tempfile.NamedTemporaryFile(dir=Path.home()) as file:
        assert boxed.run_cell(f"os.path.exists({file.name!r})").text == "False"


def test_the_working_and_temporary_folders_are_private_and_go_with_the_session(tmp_path):
    with Jupyter.local(KERNEL_ENV, sandbox=Sandbox()) as jupyter:
        name = f"/tmp/{tmp_path.name}-{os.getpid()}"
        folder = Path(jupyter.run_cell(f"!touch made {name} && pwd").text)
        assert [path.name for path in folder.iterdir()] == ["made"]
        assert not os.path.exists(name)
    assert not folder.exists()


def test_other_processes_and_kernels_are_out_of_sight(boxed, jupyter):
    with subprocess.Popen(["sleep", "600.125"]) as process:
        try:
            assert "600.125" not in boxed.run_cell("!cat /proc/[0-9]*/cmdline").text
        finally:
            process.kill()
    neighbour = Path(jupyter._session.kernels.current.channels.file)
    assert boxed.run_cell(f"os.path.exists('{neighbour}')").text == "False"
    with Jupyter.local(KERNEL_ENV, sandbox=Sandbox(read=[neighbour.parent.parent])) as wide:
        assert wide.run_cell(f"import os; os.path.exists('{neighbour}')").text == "False"


def test_there_is_no_network_unless_asked_for(boxed):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()}).close()"
        assert "refused" in failure(boxed, connect)
        assert (
            boxed.run_cell(
                "[name for _, name in socket.if_nameindex() if name == 'lo' or 'eth' in name]"
            ).text
            == "['lo']"
        )
        with Jupyter.local(KERNEL_ENV, sandbox=Sandbox(network=True)) as connected:
            assert connected.run_cell(connect).status == "ok" and is_forked(connected)


def test_a_sandbox_that_cannot_be_set_up_never_runs_unconfined(tmp_path, monkeypatch):
    with pytest.raises(SandboxError, match="does not exist"):
        Jupyter.local(sandbox=Sandbox(read=[tmp_path / "absent"]))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="apt install bubblewrap"):
        Jupyter.local(sandbox=Sandbox())
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SandboxError, match=r"(?s)No permissions.*user namespaces"):
        Jupyter.local(sandbox=Sandbox())


def test_another_languages_kernel_is_confined_too(kernelspecs, folders):
    with Jupyter.local(kernel_name="bash", sandbox=Sandbox()) as jupyter:
        assert "No such file" in jupyter.run_cell(f"cat {folders}/hidden/file").text
