import json
import shutil
import sys

import pytest

from langcode.jupyter import Jupyter
from tests.support.processes import KERNEL_ENV


@pytest.fixture
def jupyter(tmp_path):
    with Jupyter.local(KERNEL_ENV, cwd=tmp_path) as session:
        yield session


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
