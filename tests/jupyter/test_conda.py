"""`env=` a conda environment. These tests do not need conda."""

import glob
import json
import os
import sys
import sysconfig
import uuid

import pytest

from langcode._support.kernel_environment import conda_prefix, find_python, kernel_environment
from langcode.errors import KernelError
from langcode.jupyter import Jupyter, Sandbox
from tests.support.processes import eventually, is_running, make_environment

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="These scripts are for a POSIX shell.")


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def script(prefix, name, text):
    return write(prefix / "etc/conda/activate.d" / name, text)


def variables(jupyter):
    return jupyter.evaluate("dict(__import__('os').environ)")


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    """A virtual environment that stands in for a conda environment. The host does not see its pyvenv.cfg."""
    monkeypatch.setattr("langcode._support.kernel_environment._venv_prefix", lambda _: None)
    prefix = tmp_path / "my conda's [envs]/envs/geo"
    make_environment(prefix)
    write(prefix / "conda-meta/history")
    return prefix


@pytest.fixture
def active_host(tmp_path, monkeypatch):
    """The host runs in an activated virtual environment, on top of an activated conda environment."""
    host = {
        "PATH": f"{tmp_path}/venv/bin:{tmp_path}/base/bin:{tmp_path}/base/condabin:/usr/bin:/bin",
        "VIRTUAL_ENV": f"{tmp_path}/venv",
        "CONDA_PREFIX": f"{tmp_path}/base",
        "CONDA_DEFAULT_ENV": "base",
        "CONDA_PREFIX_1": "/older",
        "CONDA_EXE": f"{tmp_path}/base/bin/conda",
        "JAVA_HOME": f"{tmp_path}/base/lib/jvm",
        "LD_LIBRARY_PATH": f"{tmp_path}/base/lib:/opt/lib",
    }
    for name, value in host.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("inherit", [False, True])
def test_the_hosts_environments_give_way_to_a_conda_environment(active_host, tmp_path, inherit):
    prefix = tmp_path / "base/envs/geo"
    write(prefix / "conda-meta/history")
    found = kernel_environment(f"{prefix}/bin/python", {}, inherit=inherit)
    assert found["PATH"] == f"{prefix}/bin:{tmp_path}/base/condabin:/usr/bin:/bin"
    assert (found["CONDA_PREFIX"], found["CONDA_DEFAULT_ENV"], found["CONDA_SHLVL"]) == (
        str(prefix),
        "geo",
        "1",
    )
    assert found["LD_LIBRARY_PATH"] == "/opt/lib"
    assert not found.keys() & {"VIRTUAL_ENV", "CONDA_PREFIX_1", "JAVA_HOME"}
    assert ("CONDA_EXE" in found) == inherit


def test_a_virtual_environment_is_not_the_conda_environment_that_made_it(active_host, tmp_path):
    write(tmp_path / "base/conda-meta/history")
    write(tmp_path / "other/pyvenv.cfg")
    for folder in ("other", "plain"):
        (tmp_path / folder / "bin").mkdir(parents=True)
        (tmp_path / folder / "bin/python").symlink_to(write(tmp_path / "base/bin/python"))
    found = kernel_environment(f"{tmp_path}/other/bin/python", {}, inherit=True)
    assert found["PATH"].startswith(f"{tmp_path}/other/bin:{tmp_path}/base/bin:")
    assert found["VIRTUAL_ENV"] == f"{tmp_path}/other"
    assert not found.keys() & {"CONDA_PREFIX", "CONDA_DEFAULT_ENV"}
    assert conda_prefix(f"{tmp_path}/plain/bin/python") == f"{tmp_path}/base"


def test_scripts_that_a_cell_has_put_in_a_virtual_environment_are_not_run(tmp_path):
    write(tmp_path / "pyvenv.cfg")
    write(tmp_path / "conda-meta/history")
    assert conda_prefix(str(write(tmp_path / "bin/python"))) is None


def test_the_layout_of_windows(tmp_path):
    write(tmp_path / "conda-meta/history")
    write(tmp_path / "Library/ucrt64/bin/gcc.exe")
    found = kernel_environment(str(write(tmp_path / "python.exe")), {}, inherit=False)
    folders = [
        "",
        "Library/ucrt64/bin",
        "Library/mingw-w64/bin",
        "Library/usr/bin",
        "Library/bin",
        "Scripts",
        "bin",
    ]
    assert found["PATH"].split(os.pathsep)[:7] == [str(tmp_path / folder) for folder in folders]
    assert found["CONDA_PREFIX"] == found["CONDA_DEFAULT_ENV"] == str(tmp_path)


def test_a_projects_folder_means_its_environment(tmp_path):
    write(tmp_path / "uv.lock")
    with pytest.raises(KernelError, match="uv sync"):
        find_python(tmp_path)
    write(tmp_path / ".venv/bin/python").chmod(0o755)
    assert find_python(tmp_path) == f"{tmp_path}/.venv/bin/python"
    write(tmp_path / "bin/python").chmod(0o755)
    with pytest.raises(KernelError, match="two interpreters"):
        find_python(tmp_path)


@pytest.fixture(params=["forked", pytest.param("portable", marks=pytest.mark.slow)])
def backend(request):
    if request.param == "portable":
        request.getfixturevalue("without_linux")


def test_scripts_and_settings_are_applied_once_and_again_when_they_change(prefix, backend, tmp_path):
    write(
        prefix / "etc/conda/env_vars.d/a.json", json.dumps({"SET": "package", "GONE": "1", "OF_PACKAGE": "1"})
    )
    settings = {"SET": "it's $(text)\nü", "GONE": "***unset***", "MINE": "setting", "PATH": "/ignored"}
    write(prefix / "conda-meta/state", json.dumps({"env_vars": settings}))
    script(prefix, "a.sh", f'set -eux; echo >> {tmp_path}/runs; shared=1; export DATA="$CONDA_PREFIX/share"')
    script(
        prefix, "b.sh", 'export SEEN="$shared $SET" PATH="/tools:$PATH" MINE=script; unset HOME; [ -d /no ]'
    )
    script(prefix, "c.fish", "exit 1")
    with Jupyter.local(prefix, environ={"MINE": "user"}) as jupyter:
        found = variables(jupyter)
        assert (found["CONDA_PREFIX"], found["DATA"]) == (str(prefix), f"{prefix}/share")
        assert (found["SEEN"], found["MINE"], found["OF_PACKAGE"]) == (f"1 {settings['SET']}", "user", "1")
        assert found["PATH"].startswith(f"/tools:{prefix}/bin:")
        assert not found.keys() & {"GONE", "HOME", "shared"}
        with Jupyter.local(prefix / "bin/python") as second:
            assert variables(second)["MINE"] == "script"
        assert (tmp_path / "runs").read_text() == "\n"
        script(prefix, "d.sh", "export DATA=newer")
        jupyter.restart()
        assert variables(jupyter)["DATA"] == "newer"


@pytest.mark.parametrize(
    ("path", "text", "said"),
    [
        ("etc/conda/activate.d/bad.sh", "echo no compiler; return 1", "status 1.*no compiler"),
        ("etc/conda/activate.d/bad.sh", "exit 0", "ended the shell"),
        ("etc/conda/activate.d/bad.sh", "if then", "syntax error"),
        ("conda-meta/state", "[]", "JSON object"),
    ],
)
def test_a_file_that_fails_is_named(prefix, path, text, said):
    script(prefix, "good.sh", "export GOOD=1")
    write(prefix / path, text)
    with pytest.raises(KernelError, match=f"(?s)could not be activated.*{path}.*{said}"):
        Jupyter.local(prefix)


@pytest.mark.slow
def test_a_script_that_hangs_is_named_and_ended(prefix, backend, tmp_path):
    script(prefix, "hangs.sh", f"sleep 600 & echo $! > {tmp_path}/pid; wait")
    with pytest.raises(KernelError, match=r"startup_timeout.*hangs\.sh had not ended"):
        Jupyter.local(prefix, startup_timeout=5_000)
    assert eventually(lambda: not is_running(int((tmp_path / "pid").read_text())))


def sandbox(**options):
    return Sandbox(read=[sysconfig.get_path("purelib")], **options)


@pytest.mark.slow
def test_sandboxes_share_one_run_of_the_scripts_which_is_confined(prefix, bubblewrap, tmp_path):
    outside = write(tmp_path / "outside")
    script(prefix, "a.sh", f"export RUN=$(cat /proc/sys/kernel/random/uuid) SAW=$(ls {outside} 2>/dev/null)")
    found = []
    for options in ({}, {"sandbox": sandbox()}, {"sandbox": sandbox()}):
        with Jupyter.local(prefix, **options) as jupyter:
            found.append(variables(jupyter))
    assert [each["SAW"] for each in found] == [str(outside), "", ""]
    assert found[0]["RUN"] != found[1]["RUN"] == found[2]["RUN"]


@pytest.mark.slow
def test_an_environment_that_cells_can_write_is_activated_in_their_sandbox(prefix, bubblewrap, tmp_path):
    outside, work = write(tmp_path / "outside.json", '{"SECRET": "1"}'), write(tmp_path / "work/.keep").parent
    script(prefix, "a.sh", f"export SAW=$(ls {outside} {work}/.keep 2>/dev/null)")
    options = {"cwd": work, "sandbox": sandbox(write=[prefix / "etc"])}
    with Jupyter.local(prefix, **options) as jupyter:
        assert variables(jupyter)["SAW"] == f"{work}/.keep"
    (prefix / "conda-meta/state").symlink_to(outside)
    with pytest.raises(KernelError, match=r"(?s)conda-meta/state.*No such file"):
        Jupyter.local(prefix, **options)


@pytest.mark.slow
def test_a_script_may_need_the_sandboxs_folders(prefix, bubblewrap, tmp_path):
    settings = write(tmp_path / "work/settings.sh", "export FROM_PROJECT=1")
    script(prefix, "a.sh", f". {settings}; export AFTER=1")
    with Jupyter.local(prefix, cwd=settings.parent, sandbox=sandbox()) as jupyter:
        assert variables(jupyter).keys() >= {"FROM_PROJECT", "AFTER"}


@pytest.mark.slow
def test_the_loaders_variables_do_not_reach_bubblewrap(bubblewrap, tmp_path):
    environ = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": f"/tmp/{uuid.uuid4().hex}"}
    with Jupyter.local(sandbox=Sandbox(), environ=environ) as jupyter:
        assert variables(jupyter)["LD_DEBUG"] == "files"
    assert glob.glob(f"{environ['LD_DEBUG_OUTPUT']}.*") == []
