import pytest

from langcode import jupyter as executor
from langcode.jupyter import Jupyter, Sandbox
from tests.support.processes import KERNEL_ENV


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with executor.JupyterServer.launch(cwd=tmp_path_factory.mktemp("server")) as launched:
        yield launched


@pytest.fixture(scope="session", params=["local", "sandboxed", "remote"])
def shared(request, tmp_path_factory):
    if request.param == "remote":
        server = request.getfixturevalue("server")
        session = Jupyter.remote(server.url, server.token, timeout=60_000)
    else:
        sandbox = None
        if request.param == "sandboxed":
            request.getfixturevalue("bubblewrap")
            sandbox = Sandbox()
        session = Jupyter.local(KERNEL_ENV, 60_000, cwd=tmp_path_factory.mktemp("work"), sandbox=sandbox)
    with session:
        run(session, "import os, sys; sys.home = os.getcwd()")
        yield session


@pytest.fixture
def anywhere(shared):
    """A session of each kind, with no variables and an empty working folder."""
    run(
        shared,
        """
        %reset -f
        import os, shutil, sys, time
        os.chdir(sys.home)
        [shutil.rmtree(e) if e.is_dir(follow_symlinks=False) else os.unlink(e) for e in list(os.scandir())];
        """,
    )
    return shared


def run(jupyter, code):
    result = jupyter.run_cell(code)
    assert not result.error, result.text
    return result.text.strip()
