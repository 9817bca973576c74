import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from langcode.jupyter import Jupyter
from tests.support.processes import is_running

COMMAND = [sys.executable, "-m", "langcode"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def test_it_serves_until_told_to_stop_and_kernels_save_their_files(tmp_path):
    (tmp_path / "jupyter_server.py").write_text("raise SystemError('shadowed')")
    with subprocess.Popen([*COMMAND, "server", "--json", "--cwd", tmp_path], **PIPES) as command:
        try:
            jupyter = Jupyter.remote(**json.loads(command.stdout.readline()))
            code = "import os; file = open('kept', 'w'); file.write('x'); print(os.getpid(), os.getppid())"
            pids = [int(pid) for pid in jupyter.run_cell(code).text.split()]
        finally:
            command.terminate()
        assert (command.wait(), command.stderr.read()) == (0, "")
    jupyter.close()
    assert [is_running(pid) for pid in pids] == [False, False]
    assert (tmp_path / "kept").read_text() == "x"


@pytest.mark.slow
def test_the_printed_command_works_and_a_dead_server_is_an_error(tmp_path):
    with subprocess.Popen([*COMMAND, "server"], cwd=tmp_path, **PIPES) as command:
        try:
            printed = "".join(command.stdout.readline() for _ in range(4))
            token, url = re.search(r"JUPYTER_TOKEN=(\w+)\s+langcode run --url (\S+)", printed).groups()
            done = subprocess.run(
                [*COMMAND, "run", "--url", url, "-c", "import os; print(os.getppid())"],
                env=os.environ | {"JUPYTER_TOKEN": token},
                **PIPES,
            )
            (server,) = [p for p in psutil.Process(command.pid).children(True) if p.pid == int(done.stdout)]
            server.send_signal(signal.SIGKILL)
            assert command.wait(60) == 2
            assert "was killed by SIGKILL" in command.stderr.read()
        finally:
            command.kill()
