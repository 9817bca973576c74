import os
import sys
import sysconfig
import zipfile
from pathlib import Path

import nbformat
import pytest

from langcode.errors import UsageError, WorkspaceError
from langcode.jupyter import AsyncJupyter, Jupyter, Sandbox
from tests.jupyter.workspace.conftest import run
from tests.support.processes import make_environment

OFFLINE = {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull, "UV_OFFLINE": "1", "UV_NO_CACHE": "1"}


@pytest.fixture
def wheel(tmp_path):
    path = tmp_path / "tiny_greeter-1.0-py3-none-any.whl"
    info = "tiny_greeter-1.0.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tiny_greeter.py", "WORD = 'hello'")
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny-greeter\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def site(tmp_path):
    """Of an environment in tmp_path/env that has the tests' packages, except pip."""
    site = make_environment(tmp_path / "env", with_packages=False)
    (tmp_path / "packages").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name != "pip" and not entry.name.endswith(".dist-info"):
            (tmp_path / "packages" / entry.name).symlink_to(entry)
    (site / "shared.pth").write_text(str(tmp_path / "packages"))
    return site


@pytest.mark.parametrize("installer", ["pip", "uv", "the host's pip", "ensurepip"])
def test_installs_with_whatever_there_is(installer, site, wheel, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    if installer == "pip":
        (tmp_path / "packages/pip").symlink_to(Path(pytest.importorskip("pip").__file__).parent)
    elif installer == "uv":
        (tmp_path / "bin/uv").symlink_to(pytest.importorskip("uv").find_uv_bin())
    elif installer == "ensurepip":
        pytest.importorskip("ensurepip")
        monkeypatch.setitem(sys.modules, "pip", None)
    events = []
    with Jupyter.local(
        tmp_path / "env", cwd=tmp_path, environ=OFFLINE | {"PATH": tmp_path / "bin"}
    ) as jupyter:
        assert jupyter.run_cell("kept = 1; import tiny_greeter").error
        result = jupyter.install(wheel, event_handler=events.append)
        assert run(jupyter, "import tiny_greeter; tiny_greeter.WORD") == "'hello'"
        assert list(jupyter.variables()) == ["kept"]
        cells = nbformat.read(jupyter.to_notebook(tmp_path / "run.ipynb"), 4).cells
    assert "greeter" in result.text and "".join(event.content for event in events) == result.stdout
    assert (site / "tiny_greeter.py").exists() and not (site / "pip").exists()
    assert cells[1].source == f"%pip install {wheel}"


@pytest.mark.anyio
async def test_a_failure_raises_with_the_installers_words(site, tmp_path):
    async with AsyncJupyter.local(tmp_path / "env", cwd=tmp_path, environ=OFFLINE) as jupyter:
        with pytest.raises(WorkspaceError, match=r"(?s)Cannot install tiny-absent.*exit status.*tiny-absent"):
            await jupyter.install("tiny-absent")


def test_a_remote_kernel_installs_a_wheel_from_its_folder(server, wheel, tmp_path):
    with Jupyter.remote(server.url, server.token) as jupyter:
        target = str(tmp_path / "target")
        settings = OFFLINE | {"PIP_TARGET": target}
        run(jupyter, f"import os, sys; os.environ.update({settings!r}); sys.path.append({target!r})")
        run(jupyter, "import pip; os.chdir('/')")
        jupyter.files.write(wheel.name, wheel)
        jupyter.install(wheel.name)
        assert run(jupyter, "import tiny_greeter; tiny_greeter.__file__") == repr(f"{target}/tiny_greeter.py")


def test_a_sandbox_refuses(bubblewrap, wheel):
    with Jupyter.local(sandbox=Sandbox()) as jupyter, pytest.raises(WorkspaceError, match="sandboxed kernel"):
        jupyter.install(wheel)


@pytest.mark.parametrize("packages", [(), ("",), (" --user",), ("a\nb",), (["a", "b"],)])
def test_bad_requirements(jupyter, packages):
    with pytest.raises(UsageError, match="seaborn"):
        jupyter.install(*packages)
