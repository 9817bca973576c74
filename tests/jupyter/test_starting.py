import math
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import zmq
from jupyter_client import BlockingKernelClient

from langcode._support.loops import core
from langcode.errors import CellTimeoutError, CheckpointError, KernelError, UsageError
from langcode.jupyter import AsyncJupyter, Jupyter, Limits, Sandbox
from langcode.jupyter._backends.forked.templates import MAX_TEMPLATES
from tests.support.processes import KERNEL_ENV, eventually, is_running, make_environment, pid_of, run_host


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def templates(marker):
    """The living processes that were started with this value in their environment."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            if process.environ().get("PYTHONMARKER", "").startswith(marker):
                found.append(process.pid)
        except psutil.Error:
            continue
    return found


def test_a_program_for_version_0_1_2_runs_unchanged():
    from langcode.jupyter import ExecutionEvent, ExecutionResult, ImageString

    seen = []
    jupyter = Jupyter.local(env=sys.executable, timeout=None, event_handler=lambda x: seen.append(x))
    result = jupyter.run_cell(code="x = 10; x", timeout=None)
    assert (result.events, result.error, result.text, result.images) == (seen, False, "10", [])
    assert (seen[0].msg_type, seen[0].content_type, seen[0].content_format) == (
        "execute_result",
        "console",
        "output",
    )
    with pytest.raises(TimeoutError):
        list(jupyter.stream_cell(code="import time; time.sleep(5)", timeout=300))
    jupyter.stop_execution()
    jupyter.close()
    event = ExecutionEvent("stream", "console", "output", "a")
    assert ExecutionResult([event], True, "a", [ImageString("base64.png", "")]).status == "error"


def test_a_cell_can_override_or_lift_the_sessions_timeout():
    with Jupyter.local(KERNEL_ENV, timedelta(milliseconds=150)) as jupyter:
        with pytest.raises(CellTimeoutError, match="150 ms"):
            jupyter.run_cell("import time; time.sleep(600)")
        assert not jupyter.run_cell("import time; time.sleep(0.3)", math.inf).error
        with pytest.warns(UserWarning, match="not seconds") as caught, pytest.raises(CellTimeoutError):
            jupyter.run_cell("time.sleep(600)", 30)
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeout": -1}, "greater than zero"),
        ({"timeout": math.nan}, "greater than zero"),
        ({"timeout": "5s"}, "milliseconds or a timedelta"),
        ({"cwd": "/no/such/folder"}, "not a folder"),
        ({"env": {"A": "b"}}, "go in environ="),
        ({"environ": {"A": 1}}, "must be a string"),
        ({"preload": ["import os"]}, "names of modules"),
        ({"limits": 5}, "Limits"),
        ({"sandbox": True}, "Sandbox"),
        ({"event_handler": "print"}, "function"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        Jupyter.local(**options)


@pytest.mark.parametrize("facade", [Jupyter, AsyncJupyter])
def test_calling_the_class_says_how_a_session_is_opened(facade):
    with pytest.raises(UsageError, match=rf"with {facade.__name__}\.local\(\)"):
        facade(timeout=1000)


def test_bad_limits_and_code_are_named(jupyter):
    with pytest.raises(UsageError, match="text_chars"):
        Limits(text_chars=0)
    with pytest.raises(TypeError, match="code must be a string, not bytes"):
        jupyter.run_cell(b"1")


def test_a_wrong_interpreter_fails_with_its_cause_and_leaves_nothing(tmp_path):
    make_environment(tmp_path / "bare", with_packages=False)
    cases = [
        ({"env": tmp_path / "absent"}, "does not exist"),
        ({"env": tmp_path}, "no bin/python"),
        ({"env": tmp_path / "bare"}, "cannot import ipykernel.*pip .*bare/bin/python.* ipykernel"),
        ({"env": script(tmp_path / "boom", "echo boom; exit 3")}, "(?s)code 3.*boom"),
        ({"env": script(tmp_path / "mute", "sleep 600"), "startup_timeout": 300}, "startup_timeout"),
        ({"preload": ["no_such_module"]}, "preload could not import 'no_such_module'"),
        ({"kernel_name": "cobol"}, "no kernel named 'cobol'"),
    ]
    for options, message in cases:
        with pytest.raises(KernelError, match=message):
            Jupyter.local(environ={"PYTHONMARKER": str(tmp_path)}, **options)
        assert templates(str(tmp_path)) == []


def test_an_interpreter_that_hangs_before_a_sandbox_starts_is_ended(tmp_path, bubblewrap):
    mute = script(tmp_path / "mute", f"sleep 600 & echo $$ $! > {tmp_path}/pids; wait")
    with pytest.raises(KernelError, match="startup_timeout"):
        Jupyter.local(env=mute, sandbox=Sandbox(), startup_timeout=2_000)
    launcher, child = map(int, (tmp_path / "pids").read_text().split())
    assert eventually(lambda: not is_running(launcher) and not is_running(child))


def test_another_environment_needs_no_langcode_and_sees_what_is_installed_later(tmp_path):
    site = make_environment(tmp_path / "venv")
    (site / "shiny.py").write_text("version = 1")
    with Jupyter.local(tmp_path / "venv", cwd=tmp_path, preload=["shiny"]) as jupyter:
        assert jupyter.run_cell("import langcode").exception.name == "ModuleNotFoundError"
        assert jupyter.run_cell("!which python").text == str(tmp_path / "venv/bin/python")
        (site / "shiny.py").unlink()
        (site / "shiny.py").write_text("version = 22")
        jupyter.restart()
        assert jupyter.run_cell("import shiny; shiny.version").text == "22"


def test_an_untested_ipykernel_starts_normally(tmp_path):
    site = make_environment(tmp_path / "venv")
    (site / "z.pth").write_text(
        "import ipykernel; ipykernel.version_info = (99, 0, 0); ipykernel.__version__ = '99'"
    )
    with Jupyter.local(tmp_path / "venv", preload=["colorsys"]) as jupyter:
        assert jupyter.run_cell("import sys; print('colorsys' in sys.modules); exit()").text == "True"
        with pytest.raises(CheckpointError, match="this is ipykernel 99"):
            jupyter.checkpoint()


def test_forks_of_one_template_have_their_own_folder_group_and_seeds(tmp_path):
    probe = (
        "import os, random, numpy; print(os.getcwd(), os.getpgid(0), random.random(), numpy.random.rand())"
    )
    answers = []
    for name in "ab":
        (tmp_path / name).mkdir()
        with Jupyter.local(KERNEL_ENV, cwd=tmp_path / name, preload=["numpy.random"]) as jupyter:
            assert (
                jupyter.run_cell("import sys; 'numpy' in sys.modules, 'numpy' in dir()").text
                == "(True, False)"
            )
            answers.append(jupyter.run_cell(probe).text.split())
    assert [first == second for first, second in zip(*answers, strict=True)] == [False] * 4
    assert answers[1][0] == str(tmp_path / "b")


def test_a_preloaded_module_of_the_users_is_read_again_when_edited(tmp_path):
    for text in ("1", "22"):
        (tmp_path / "mine.py").write_text(f"value = {text}")
        with Jupyter.local(KERNEL_ENV, cwd=tmp_path, preload=["mine"]) as jupyter:
            assert jupyter.run_cell("import mine; mine.value").text == text


def test_a_preload_that_cannot_be_forked_starts_each_kernel_anew(tmp_path):
    (tmp_path / "busy.py").write_text(
        "import threading as t; worker = t.Thread(target=t.Event().wait); worker.start()"
    )
    with Jupyter.local(KERNEL_ENV, cwd=tmp_path, preload=["busy"]) as jupyter:
        for _ in range(2):
            assert jupyter.run_cell("import busy; busy.worker.is_alive()").text == "True"
            assert jupyter.run_cell("import os; os._exit(4)").exit_code == 4


@pytest.mark.slow
def test_a_dead_template_is_replaced_and_their_number_is_bounded(tmp_path):
    with Jupyter.local(KERNEL_ENV, environ={"PYTHONMARKER": str(tmp_path)}) as jupyter:
        (template,) = set(templates(str(tmp_path))) - {pid_of(jupyter)}
        os.kill(template, signal.SIGKILL)
        jupyter.restart()
        assert jupyter.run_cell("1").text == "1"
    for number in range(MAX_TEMPLATES):
        Jupyter.local(KERNEL_ENV, environ={"PYTHONMARKER": f"{tmp_path}/{number}"}).close()
    assert eventually(lambda: len(templates(str(tmp_path))) == MAX_TEMPLATES)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
@pytest.mark.parametrize("sandboxed", [False, True], ids=["plain", "sandboxed"])
def test_a_start_outlasts_a_signal_to_a_template_that_is_still_importing(
    tmp_path, request, number, sandboxed
):
    if sandboxed:
        request.getfixturevalue("bubblewrap")
    options = {"environ": {"PYTHONMARKER": str(tmp_path)}, "sandbox": Sandbox() if sandboxed else None}
    with ThreadPoolExecutor() as pool:
        start = pool.submit(Jupyter.local, KERNEL_ENV, **options)
        while not (
            found := [pid for pid in templates(str(tmp_path)) if psutil.Process(pid).name() != "bwrap"]
        ):
            assert not start.done(), start.result()
        os.kill(found[0], number)
        with start.result() as jupyter:
            assert jupyter.run_cell("1 + 1").text == "2"
            assert not sandboxed or "forking.boot" in jupyter.evaluate("open('/proc/1/cmdline').read()")


def test_a_template_that_is_killed_every_time_is_an_error(tmp_path):
    (tmp_path / "doomed.py").write_text("import os; os.kill(os.getpid(), 9)")
    with pytest.raises(KernelError, match="was killed by SIGKILL"):
        Jupyter.local(KERNEL_ENV, cwd=tmp_path, preload=["doomed"])


def test_sessions_share_a_template_unless_its_imports_read_a_variable_in_which_they_differ(tmp_path):
    site = make_environment(tmp_path / "venv")
    (site / "shop.py").write_text("import os; region = os.environ['REGION']; stamp = os.urandom(8).hex()")
    answers = []
    for region, token in (("north", "a"), ("north", "b"), ("south", "c")):
        environ = {"REGION": region, "TOKEN": token}
        with Jupyter.local(tmp_path / "venv", environ=environ, preload=["shop"]) as jupyter:
            assert jupyter.run_cell("import shop\n!echo $TOKEN").text == token
            assert jupyter.evaluate("shop.region") == region
            answers.append(jupyter.evaluate("shop.stamp"))
    assert answers[0] == answers[1] != answers[2]


def test_inherit_environ_passes_everything(monkeypatch):
    monkeypatch.setenv("SHOP_DB_URI", "secret")
    with Jupyter.local(KERNEL_ENV, inherit_environ=True) as jupyter:
        assert jupyter.run_cell("!echo $SHOP_DB_URI").text == "secret"


def test_a_session_that_is_dropped_is_closed():
    assert eventually(lambda pid=pid_of(Jupyter.local(KERNEL_ENV)): not is_running(pid))  # noqa: B008


@pytest.mark.slow
def test_another_languages_kernel(kernelspecs):
    with Jupyter.local(kernel_name="bash") as jupyter:
        assert jupyter.run_cell("x=4; echo $((x + 1))").text == "5"
        assert jupyter.run_cell("false").error
        with pytest.raises(CellTimeoutError):
            jupyter.run_cell("sleep 600", 700)
        assert jupyter.run_cell("echo $x").text == "4"
        with pytest.raises(CheckpointError, match="this is bash"):
            jupyter.checkpoint()


def connection_file(jupyter):
    kernel = jupyter._session.kernels.current
    assert core.run(kernel.listen)
    return Path(kernel.channels.file)


def test_sockets_are_in_a_private_folder(jupyter):
    assert stat.S_IMODE(connection_file(jupyter).parent.stat().st_mode) & 0o077 == 0
    assert psutil.Process(pid_of(jupyter)).net_connections("inet") == []


def test_without_ipc_the_sockets_are_encrypted_loopback_tcp(monkeypatch):
    monkeypatch.setattr(zmq, "has", lambda feature: feature != "ipc")
    with Jupyter.local(KERNEL_ENV) as jupyter:
        connection_file(jupyter)
        jupyter.restore(jupyter.checkpoint())
        connection_file(jupyter)
        assert {c.laddr.ip for c in psutil.Process(pid_of(jupyter)).net_connections("inet")} == {"127.0.0.1"}
        mechanism = jupyter.run_cell("import zmq; get_ipython().kernel.stdin_socket.mechanism == zmq.CURVE")
        assert mechanism.text == "True"


def test_an_ordinary_jupyter_client_can_talk_to_a_restored_kernel(jupyter):
    jupyter.run_cell("answer = 42")
    jupyter.restore(jupyter.checkpoint())
    client, printed = BlockingKernelClient(connection_file=str(connection_file(jupyter))), []
    client.load_connection_file()
    client.start_channels(hb=False)
    try:
        assert client.kernel_info(reply=True, timeout=30)["content"]["language_info"]["name"] == "python"
        assert eventually(
            lambda: client.kernel_info(reply=True, timeout=30) and client.iopub_channel.msg_ready()
        )
        client.execute_interactive("print(answer)", output_hook=printed.append, timeout=30)
        assert "answer" in client.complete("answ", reply=True, timeout=30)["content"]["matches"]
    finally:
        client.stop_channels()
    assert "".join(m["content"]["text"] for m in printed if m["msg_type"] == "stream") == "42\n"


def test_the_executor_loads_no_model_sdk():
    code = "import sys, langcode.jupyter; print(sorted({'openai', 'pydantic', 'IPython'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_host_of_a_forked_kernel_imports_neither_jupyter_client_nor_zmq():
    output = run_host("""
        import sys
        with Jupyter.local() as jupyter:
            jupyter.restore(jupyter.checkpoint())
            print(jupyter.run_cell("1").text, {"jupyter_client", "zmq"} & set(sys.modules))
    """)
    assert output.split() == ["1", "set()"]


@pytest.mark.slow
def test_the_kernel_forgets_old_cells_but_not_their_definitions(jupyter):
    probe = "import gc; gc.collect(); __import__('sys').getallocatedblocks()"
    jupyter.run_cell("def old():\n    return 1 / 0")
    blocks = []
    for _ in range(3):
        for number in range(400):
            jupyter.run_cell(f"print('a' * {number}); [{number}] * 9 if {number} % 5 else 1 / 0")
        blocks.append(int(jupyter.run_cell(probe).text))
    assert blocks[2] - blocks[1] < 400  # Less than one object a cell.
    assert "return 1 / 0" in jupyter.run_cell("old()").text
