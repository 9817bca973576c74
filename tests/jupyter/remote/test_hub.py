"""Against a real JupyterHub, with its proxy and a user's server."""

import contextlib
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx2
import psutil
import pytest

from langcode.errors import CellTimeoutError, RemoteError
from langcode.jupyter import Jupyter
from tests.jupyter import test_time_travel
from tests.jupyter.remote.conftest import TOKEN, add_kernelspec, api
from tests.support.processes import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

CONFIG = """
c.JupyterHub.bind_url = "http://127.0.0.1:{public}"
c.JupyterHub.hub_bind_url = "http://127.0.0.1:{private}"
c.ConfigurableHTTPProxy.api_url = "http://127.0.0.1:{routes}"
c.JupyterHub.authenticator_class = "null"
c.Authenticator.allowed_users = {{"someone"}}
c.JupyterHub.api_tokens = {{"{token}": "someone"}}
c.JupyterHub.spawner_class = "simple"
c.SimpleLocalProcessSpawner.home_dir_template = {home!r}
c.Spawner.args = ["--allow-root"]
c.Spawner.environment = {environ!r}
c.Spawner.http_timeout = 120
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    pytest.importorskip("jupyterhub")
    folder = tmp_path_factory.mktemp("hub")
    with contextlib.ExitStack() as stack:
        ports = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in ("public", "private", "routes")
        }
    environ = {"JUPYTER_PATH": str(folder), "XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}
    (folder / "jupyterhub_config.py").write_text(
        CONFIG.format(token=TOKEN, home=str(folder / "home"), environ=environ, **ports)
    )
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with (folder / "log").open("w") as log:
        process = psutil.Popen(
            [sys.executable, "-m", "jupyterhub"],
            env=os.environ | {"PATH": path},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    origin = f"http://127.0.0.1:{ports['public']}"
    control = SimpleNamespace(url=f"{origin}/hub", token=TOKEN)

    def is_answering():
        with contextlib.suppress(httpx2.HTTPError):
            return api(control, "GET", "user").status_code == 200

    def set_running(is_wanted):
        api(control, "POST" if is_wanted else "DELETE", "users/someone/server")
        wanted = ("/user/someone/" if is_wanted else None, None)
        assert eventually(
            lambda: (
                ((user := api(control, "GET", "users/someone").json())["server"], user["pending"]) == wanted
            ),
            150,
        ), (folder / "log").read_text()

    try:
        assert eventually(is_answering, 150), (folder / "log").read_text()
        yield SimpleNamespace(
            origin=origin, url=f"{origin}/user/someone", token=TOKEN, folder=folder, set_running=set_running
        )
    finally:
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def test_a_stopped_server_and_the_hubs_own_address_are_explained(hub):
    hub.set_running(False)
    with pytest.raises(RemoteError, match=r"server at \S+/user/someone(/lab)? is stopped"):
        Jupyter.remote(f"{hub.url}/lab?token={hub.token}")
    for url, token in ((hub.origin, hub.token), (hub.url, "wrong")):
        with pytest.raises(RemoteError, match="That is a JupyterHub"):
            Jupyter.remote(url, token)


def test_a_session_works_through_the_hub(hub):
    hub.set_running(True)
    with pytest.raises(RemoteError, match="did not accept the token"):
        Jupyter.remote(hub.url, "wrong")
    with Jupyter.remote(f"{hub.url}/lab/tree/some.ipynb", hub.token, recover=True) as jupyter:
        jupyter.set("rows", [1, 2])
        jupyter.expose(lambda n: 2 * n, "double")
        jupyter.files.write("data.bin", bytes(5 << 20))
        assert jupyter.run_cell("import os, time; double(os.path.getsize('data.bin'))").text == str(10 << 20)
        with pytest.raises(CellTimeoutError):
            jupyter.run_cell("rows.append(3); time.sleep(600)", 1000)
        with jupyter.fork(exact=False) as fork:
            assert fork.run_cell("rows.pop()").text == "3"
        assert jupyter.run_cell("os._exit(1)").status == "died"
        assert jupyter.get("rows") == [1, 2, 3]
    assert eventually(lambda: api(hub, "GET", "kernels").json() == [])


def test_a_server_that_is_stopped_under_a_session_is_explained_and_can_come_back(hub):
    hub.set_running(True)
    with Jupyter.remote(hub.url, hub.token) as jupyter:
        jupyter.run_cell("old = 1")
        hub.set_running(False)
        with pytest.raises(RemoteError, match="is stopped"):
            assert jupyter.run_cell("old").status == "died"  # If it was sent before the loss was noticed.
            jupyter.run_cell("old")
        hub.set_running(True)
        assert jupyter.run_cell("'old' in dir()").text.splitlines()[0] == "False"


@pytest.fixture
def open_session(hub, tmp_path):
    """Opens a session on a langcode kernel. What a local session takes as options goes in the kernelspec."""

    def open_session(sandbox=None, limits=None, **options):
        flags = ["--sandbox"] if sandbox else [f"--memory={limits.memory_bytes >> 20}MB"] if limits else []
        start = f"import os; os.chdir({str(tmp_path)!r}); from langcode.frontends._cli import main; main()"
        name = add_kernelspec(hub.folder, "travelling", *flags, program=("-c", start))
        return Jupyter.remote(hub.url, hub.token, kernel_name=name, **options)

    hub.set_running(True)
    return open_session


@pytest.fixture
def jupyter(open_session):
    with open_session() as session:
        yield session


if sys.platform == "linux":
    globals().update(
        {name: test for name, test in vars(test_time_travel).items() if name.startswith("test_")}
    )
