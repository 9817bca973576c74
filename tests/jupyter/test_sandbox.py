"""Each guard is tried on a file, process or loopback server that the test itself has made."""

import os
import shutil
import socket
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest

from langcode.errors import SandboxError
from langcode.jupyter import Jupyter, Sandbox
from tests.support.processes import KERNEL_ENV, make_environment

pytestmark = pytest.mark.usefixtures("bubblewrap")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("host")
    for name in ("readable", "writable", "writable/locked", "hidden"):
        (root / name).mkdir()
        (root / name / "file").write_text(name)
    return root


@pytest.fixture(scope="module")
def boxed(folders, bubblewrap):
    sandbox = Sandbox(read=[folders / "readable", folders / "writable/locked"], write=folders / "writable")
    with Jupyter.local(KERNEL_ENV, sandbox=sandbox) as jupyter:
        jupyter.run_cell("import os, socket, sys")
        yield jupyter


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
    paths = "'/', '/usr', '/etc', sys.prefix + '/lib', os.path.dirname(os.__file__)"
    probe = f"[path for path in ({paths}) if os.access(path, os.W_OK)]"
    assert boxed.run_cell(probe).text == "[]"
    assert boxed.run_cell("!grep CapEff /proc/self/status").text.endswith("0" * 16)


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
    neighbour = Path(jupyter._session.kernel.channels.file)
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
            assert connected.run_cell(connect).status == "ok"


def test_a_sandbox_that_cannot_be_set_up_never_runs_unconfined(tmp_path, monkeypatch):
    with pytest.raises(SandboxError, match="does not exist"):
        Jupyter.local(sandbox=Sandbox(read=[tmp_path / "absent"]))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="apt install bubblewrap"):
        Jupyter.local(sandbox=Sandbox())
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SandboxError, match="No permissions"):
        Jupyter.local(sandbox=Sandbox())


def test_another_languages_kernel_is_confined_too(kernelspecs, folders):
    with Jupyter.local(kernel_name="bash", sandbox=Sandbox()) as jupyter:
        assert "No such file" in jupyter.run_cell(f"cat {folders}/hidden/file").text
