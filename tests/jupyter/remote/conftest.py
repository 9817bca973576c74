"""Real servers, shared by the tests: ours, a stock Jupyter Server under a prefix, and Kernel Gateway."""

import contextlib
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import httpx2
import psutil
import pytest
from jupyter_client import BlockingKernelClient

from langcode.jupyter import Jupyter, JupyterServer
from langcode.jupyter._backends.remote import loan
from tests.jupyter.remote.proxy import Proxy
from tests.support.notebook_client import NotebookClient
from tests.support.processes import eventually

TOKEN = "s3cret-of-the-tests"


def api(server, method, path, body=None):
    headers = {"Authorization": f"token {server.token}"}
    return httpx2.request(
        method, f"{server.url}/api/{path}", json=body, headers=headers, trust_env=False, timeout=60
    )


def id_of(jupyter):
    return jupyter._session.kernels.current.id


def exists(server, kernel_id):
    return api(server, "GET", f"kernels/{kernel_id}").status_code == 200


def waiting_for(path):
    return f"import os, time\nprint('begun', flush=True)\nwhile not os.path.exists({str(path)!r}): time.sleep(0.01)"


def add_kernelspec(folder, name, *flags, program=("-m", "langcode")):
    """Add a langcode kernel to a server whose `JUPYTER_PATH` is `folder`."""
    argv = [sys.executable, "-P", *program, "kernel", "start", "{connection_file}", *flags]
    spec = {"argv": argv, "display_name": name, "language": "python", "interrupt_mode": "message"}
    (folder / "kernels" / name).mkdir(parents=True, exist_ok=True)
    (folder / "kernels" / name / "kernel.json").write_text(json.dumps(spec))
    return name


class Owner(NotebookClient):
    """A person who opens a notebook on a server from `serving`. Its kernel works in the notebook's folder."""

    def __init__(self, server, path, kernel_name):
        self.server, self.path, self.folder = server, path, (server.folder / path).parent
        self.folder.mkdir(parents=True, exist_ok=True)
        request = {"path": path, "type": "notebook", "kernel": {"name": kernel_name}}
        session = api(server, "POST", "sessions", request).json()
        self.id, self.kernel_id = session["id"], session["kernel"]["id"]
        self.client = BlockingKernelClient(
            connection_file=str(server.folder / f"kernel-{self.kernel_id}.json")
        )
        self.client.load_connection_file()
        self.client.start_channels(hb=False)
        self.client.wait_for_ready(60)

    def __exit__(self, *_):
        self.client.stop_channels()
        api(self.server, "DELETE", f"sessions/{self.id}")

    def press_stop(self):
        api(self.server, "POST", f"kernels/{self.kernel_id}/interrupt")

    def attach(self, url=None, **options):
        return Jupyter.remote(url or self.server.url, self.server.token, notebook=self.path, **options)


@contextlib.contextmanager
def serving(folder, module, prefix, *flags):
    (folder / "kernels/broken").mkdir(parents=True)
    broken = {"argv": [sys.executable, "-Sc", "1 / 0"], "display_name": "Broken", "language": "python"}
    (folder / "kernels/broken/kernel.json").write_text(json.dumps(broken))
    places = ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR")
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    with (folder / "log").open("w") as log:
        process = psutil.Popen(
            [sys.executable, "-m", module, "--ip=127.0.0.1", "--port=0", *flags],
            env=environ | dict.fromkeys(places, str(folder)),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )

    def answering():
        for link in process.net_connections():
            if link.status == psutil.CONN_LISTEN:
                server = SimpleNamespace(
                    url=f"http://127.0.0.1:{link.laddr.port}{prefix}", token=TOKEN, folder=folder
                )
                with contextlib.suppress(httpx2.HTTPError):
                    return api(server, "GET", "kernelspecs") and server
        return None

    try:
        server = eventually(answering, 90)
        assert server, (folder / "log").read_text()
        yield server
    finally:
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with JupyterServer.launch(cwd=tmp_path_factory.mktemp("served"), environ={"GIVEN": "yes"}) as launched:
        yield launched


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """With its default limits, but with quick pings, and speaking JSON as older servers do."""
    flags = [
        "--allow-root",
        "--ServerApp.base_url=/user/lab/",
        f"--IdentityProvider.token={TOKEN}",
        '--ServerApp.tornado_settings={"ws_ping_interval": 250, "ws_ping_timeout": 2000}',
        "--ZMQChannelsWebsocketConnection.kernel_ws_protocol=",
    ]
    with serving(tmp_path_factory.mktemp("stock"), "jupyter_server", "/user/lab", *flags) as running:
        yield running


@pytest.fixture(scope="session")
def gateway(tmp_path_factory):
    flags = [f"--KernelGatewayApp.auth_token={TOKEN}", "--KernelRestarter.time_to_dead=0.1"]
    with serving(tmp_path_factory.mktemp("gateway"), "kernel_gateway", "", *flags) as running:
        yield running


@pytest.fixture(scope="session")
def proxy(server):
    with Proxy(httpx2.URL(server.url).port) as running:
        yield running


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """With all its default settings, as a person's JupyterLab has."""
    flags = ["--allow-root", f"--IdentityProvider.token={TOKEN}"]
    with serving(tmp_path_factory.mktemp("lab"), "jupyter_server", "", *flags) as running:
        yield running


@pytest.fixture
def lab_proxy(lab):
    with Proxy(httpx2.URL(lab.url).port) as running:
        yield running


@pytest.fixture
def impatient(monkeypatch):
    """A langcode kernel gives up on a silent session after 1.5 s, and frees its checkpoints after 3 s."""
    monkeypatch.setattr(loan, "GREETING_SECONDS", 0.05)
    monkeypatch.setattr(loan, "KEEPING", 60)


@pytest.fixture(scope="session")
def proxied(server, proxy):
    with Jupyter.remote(proxy.url, server.token) as session:
        yield session


@pytest.fixture(scope="session")
def on_stock(stock):
    with Jupyter.remote(stock.url, stock.token) as session:
        yield session


@pytest.fixture(scope="session")
def notebook(server):
    """The id of a kernel that someone else has started."""
    return api(server, "POST", "kernels").json()["id"]
