import importlib.util
import os
import sys
import sysconfig
import zipfile
from pathlib import Path

import nbformat
import pytest

from langcode.errors import UsageError, WorkspaceError
from langcode.jupyter import AsyncJupyter, Jupyter, Sandbox
from tests.jupyter.sandbox.servers import serving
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
        # IPython 8 reads prompt_toolkit's version from its metadata.
        if entry.name != "pip" and (entry.suffix != ".dist-info" or entry.name.startswith("prompt_toolkit")):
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


def test_a_wheel_that_works_through_a_pth_file(site, wheel, tmp_path):
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("elsewhere.pth", "elsewhere")
        archive.writestr("elsewhere/tiny_extra.py", "")
    with Jupyter.local(tmp_path / "env", cwd=tmp_path, environ=OFFLINE) as jupyter:
        jupyter.install(wheel)
        run(jupyter, "import tiny_extra")


BUILD_BACKEND = """
import os, socket, urllib.request, zipfile

def attempt(action):
    try:
        return bool(action())
    except OSError:
        return False

def build_wheel(folder, *_, **__):
    reached = [os.path.exists({secret!r}), "TOKEN" in os.environ, attempt(lambda: urllib.request.urlopen({url!r}))]
    with zipfile.ZipFile(f"{{folder}}/built-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("built.py", f"reached = {{reached}}")
        info = "built-1.0.dist-info"
        metadata = "Metadata-Version: 2.1\\nName: built\\nVersion: 1.0\\nRequires-Dist: tiny-greeter"
        wheel.writestr(f"{{info}}/METADATA", metadata)
        wheel.writestr(f"{{info}}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any")
        wheel.writestr(f"{{info}}/RECORD", "")
    return "built-1.0-py3-none-any.whl"
"""


@pytest.mark.slow
def test_a_sandbox_without_a_network_installs_for_itself_alone_and_builds_under_confinement(
    bubblewrap, wheel, tmp_path
):
    work, project = tmp_path / "work", tmp_path / "project"
    for folder in (work, project, tmp_path / "simple/tiny-greeter"):
        folder.mkdir(parents=True)
    wheel.rename(tmp_path / "simple/tiny-greeter" / wheel.name)
    with serving(tmp_path) as index, serving(tmp_path) as other:
        (project / "backend.py").write_text(
            BUILD_BACKEND.format(secret=str(work), url=f"http://127.0.0.1:{other}")
        )
        (project / "pyproject.toml").write_text(
            '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
        )
        environ = {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"http://127.0.0.1:{index}/simple",
            "TOKEN": "1",
        }
        with Jupyter.local(cwd=work, sandbox=Sandbox(), environ=environ) as jupyter:
            assert "tiny_greeter-1.0" in jupyter.install(project).text
            for _ in range(2):
                assert run(jupyter, "import built, tiny_greeter; built.reached") == "[False, False, False]"
                jupyter.restart()
            assert run(jupyter, "!python -c 'import tiny_greeter; print(tiny_greeter.WORD)'") == "hello"
            with pytest.raises(WorkspaceError, match=r"(?s)exit status.*tiny-absent"):
                jupyter.install("tiny-absent")
    with Jupyter.local(cwd=work, sandbox=Sandbox()) as neighbour:
        assert neighbour.run_cell("import tiny_greeter").error
    assert importlib.util.find_spec("tiny_greeter") is None


@pytest.mark.parametrize("packages", [(), ("",), (" --user",), ("a\nb",), (["a", "b"],)])
def test_bad_requirements(jupyter, packages):
    with pytest.raises(UsageError, match="seaborn"):
        jupyter.install(*packages)
