import os
import subprocess
import sys
from pathlib import Path

import httpx2
import psutil
import pytest

from langcode.errors import RemoteError, UsageError
from langcode.jupyter import JupyterServer
from tests.support.processes import eventually, is_running, pid_of


def test_the_token_is_in_no_command_line_environment_or_file(server, proxied):
    kernel = psutil.Process(pid_of(proxied))
    for process in (kernel, kernel.parent()):
        assert server.token not in repr([process.cmdline(), process.environ(), server])
    assert kernel.environ()["GIVEN"] == "yes"
    assert "PYTEST_CURRENT_TEST" in os.environ.keys() - kernel.environ().keys()
    files = [path for path in Path(kernel.environ()["JUPYTER_RUNTIME_DIR"]).iterdir() if path.is_file()]
    assert files
    assert not any(server.token in path.read_text() for path in files)
    listening = [
        link.laddr for link in kernel.parent().net_connections() if link.status == psutil.CONN_LISTEN
    ]
    assert listening == [("127.0.0.1", httpx2.URL(server.url).port)]


def test_a_port_in_use_is_an_error(server):
    with pytest.raises(RemoteError, match=r"port \d+ is not available"):
        JupyterServer.launch(port=httpx2.URL(server.url).port)


@pytest.mark.parametrize("options", [{"port": "80"}, {"port": 70_000}, {"cwd": "/no/such/folder"}])
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        JupyterServer.launch(**options)


def test_the_server_and_its_kernels_die_with_their_owner():
    program = """
from langcode.jupyter import *
server = JupyterServer.launch()
jupyter = Jupyter.remote(server.url, server.token)
print(jupyter.run_cell("import os; print(os.getpid(), os.getppid())").text, flush=True)
jupyter.run_cell("sum(range(10**13))")
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as owner:
        pids = [int(pid) for pid in owner.stdout.readline().split()]
        alive = [is_running(pid) for pid in pids]
        owner.kill()
    assert alive == [True, True]
    assert eventually(lambda: not any(map(is_running, pids)))
