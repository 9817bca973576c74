import json
import os
import shutil
import sys

import pytest

from langcode.jupyter import Jupyter
from tests.jupyter.systems.without_linux import sitecustomize
from tests.support.processes import KERNEL_ENV


@pytest.fixture
def jupyter(tmp_path):
    with Jupyter.local(KERNEL_ENV, cwd=tmp_path) as session:
        yield session


@pytest.fixture(scope="session")
def portable_options():
    """For `Jupyter.local`. On Linux, they take its own calls away from the kernel."""
    return (
        {"environ": {"PYTHONPATH": os.path.dirname(sitecustomize.__file__)}}
        if sys.platform == "linux"
        else {}
    )


@pytest.fixture
def without_linux(monkeypatch):
    """Takes Linux's own calls away from the host, so that it starts kernels as it would on macOS."""
    if sys.platform == "linux":
        sitecustomize.remove_linux_calls(monkeypatch.delattr)


@pytest.fixture(scope="session")
def bubblewrap():
    if shutil.which("bwrap") is None:
        pytest.skip("bubblewrap is not installed")


@pytest.fixture(scope="session")
def kernelspecs(tmp_path_factory):
    """Installs `bash`, and `stock`: an ipykernel with a command line of its own, so that it starts normally."""
    folder = tmp_path_factory.mktemp("jupyter")
    stock = [
        "python",
        "-m",
        "ipykernel_launcher",
        "-f",
        "{connection_file}",
        "--HistoryManager.enabled=False",
    ]
    bash = [sys.executable, "-m", "bash_kernel", "-f", "{connection_file}"]
    for name, language, argv in (("stock", "python", stock), ("bash", "bash", bash)):
        (folder / "kernels" / name).mkdir(parents=True)
        spec = {"argv": argv, "display_name": name, "language": language}
        (folder / "kernels" / name / "kernel.json").write_text(json.dumps(spec))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_PATH", str(folder))
        yield
