import os
import signal
import sys
import time

import pytest

from langcode.errors import SessionClosedError
from langcode.jupyter import Limits
from tests.support.processes import is_running, pid_of

CRASHES = [("os._exit(9)", "code 9", 9)]
if sys.platform == "win32":  # ctypes would turn a bad read into an exception.
    CRASHES += [("import faulthandler; faulthandler._read_null()", "an access violation", 0xC0000005)]
else:
    CRASHES += [
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV", -signal.SIGSEGV),
        ("os.kill(os.getpid(), 9)", "SIGKILL", -signal.SIGKILL),
    ]


@pytest.mark.needs("local")
@pytest.mark.parametrize(("code", "cause", "exit_code"), CRASHES)
def test_a_crash_has_its_cause(jupyter, code, cause, exit_code):
    result = jupyter.run_cell(f"print('a'); time.sleep(0.1); {code}")
    assert (result.status, result.exit_code, result.stdout[:2]) == ("died", exit_code, "a\n")
    assert cause in result.text


@pytest.mark.needs("pipe")
def test_a_crash_keeps_all_earlier_output(jupyter):
    result = jupyter.run_cell("print('a'); display('b'); print('c', end=''); os.kill(os.getpid(), 9)")
    assert result.text.startswith("a\n'b'\nc\n[")


@pytest.mark.needs("pids")
def test_a_kill_from_outside_in_mid_cell(jupyter):
    pid = pid_of(jupyter)
    stream = jupyter.stream_cell("print('begun', flush=True); time.sleep(600)")
    next(stream)
    os.kill(pid, 9)
    list(stream)
    assert stream.result.status == "died"
    assert ("code 9" if sys.platform == "win32" else "SIGKILL") in stream.result.text


@pytest.mark.needs("pids", "pipe")
def test_state_lost_between_cells_is_told_once(jupyter):
    os.kill(pid_of(jupyter), signal.SIGKILL)
    result = jupyter.run_cell("1 + 1")
    assert (result.status, result.state_lost) == ("ok", True)
    assert result.text.startswith("2\n[The kernel was killed by SIGKILL")
    assert not jupyter.run_cell("1").state_lost


def test_an_error_never_aborts_the_next_cell(jupyter):
    streams = [jupyter.stream_cell(code) for _ in range(100) for code in ("[][3]", "print('fixed')")]
    for stream in streams:
        list(stream)
    assert {stream.result.exception.name for stream in streams[::2]} == {"IndexError"}
    assert {stream.result.text for stream in streams[1::2]} == {"fixed"}


@pytest.mark.needs("pipe")
@pytest.mark.parametrize(
    "code",
    [
        "os.close(1); os.close(2)",
        "import io; sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')",
        "asyncio.get_event_loop().close()",
        "os.set_blocking(1, False)",
        "if os.fork(): os.wait()",
    ],
)
def test_later_cells_survive_meddling_with_the_process(jupyter, code):
    assert jupyter.run_cell(code).status == "ok"
    result = jupyter.run_cell("print('a' * 200_000); os.system('echo b; echo c >&2'); await asyncio.sleep(0)")
    assert (result.status, result.stdout, result.stderr) == ("ok", "a" * 200_000 + "\nb\n", "c\n")


@pytest.mark.needs("pipe")
def test_a_signal_handler_that_raises_between_cells_does_no_harm(jupyter):
    jupyter.run_cell(
        "import signal; rang = []; signal.signal(signal.SIGALRM, lambda *_: rang.append(1) or 1 / 0)\n"
        "signal.setitimer(signal.ITIMER_REAL, 0.2)"
    )
    time.sleep(0.6)  # Any cell that asked whether it has rung could be the one that it hits.
    assert jupyter.run_cell("rang").text == "[1]"


@pytest.mark.needs("pipe")
def test_a_kernel_that_can_no_longer_run_code_is_replaced(jupyter):
    assert jupyter.run_cell("os.getcwd = os.write = None").status == "ok"
    assert jupyter.run_cell("print(1)").text == "1"
    jupyter.run_cell("import ast; ast.Module = ast.Interactive = None")
    result = jupyter.run_cell("1")
    assert (result.status, result.state_lost) == ("died", True)
    assert "unable to run code" in result.text
    assert jupyter.run_cell("1").text == "1"


@pytest.mark.needs("local")
def test_the_working_folder_does_not_hide_standard_modules(connect, tmp_path):
    for name in ("random", "json", "socket", "colorsys"):
        (tmp_path / f"{name}.py").write_text("raise SystemError('shadowed')")
    (tmp_path / "mine.py").write_text("answer = 42")
    with connect(cwd=tmp_path) as jupyter:
        assert jupyter.run_cell("import colorsys, mine, random; mine.answer").text == "42"


@pytest.mark.needs("local")
def test_the_hosts_secrets_stay_out(connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
    monkeypatch.setenv("SHOP_DB_URI", "postgres://shop:hunter2@db")
    monkeypatch.setenv("HTTPS_PROXY", "http://me:hunter2@127.0.0.1:1")
    with connect(environ={"GIVEN": "yes"}) as jupyter:
        text = jupyter.run_cell("import os; print(dict(os.environ))").stdout
        if sys.platform == "linux":  # What the process was started with.
            text += jupyter.run_cell("print(open('/proc/self/environ').read())").stdout
    assert "hunter2" not in text
    assert "'GIVEN': 'yes'" in text
    assert "'HTTPS_PROXY': 'http://127.0.0.1:1'" in text


@pytest.mark.needs("local")
def test_the_memory_limit_counts_children_and_leaves_room_for_pandas(connect):
    grow = "data = []\nwhile True: data.append(bytearray(b'x') * 2**22)"
    with connect(limits=Limits(memory_bytes=400 << 20)) as jupyter:
        work = "import pandas as pd; len(pd.DataFrame({'a': range(10**6)}).assign(b='x').groupby('b').sum())"
        assert jupyter.run_cell(work).text == "1"
        for code in (grow, f"import subprocess, sys; subprocess.run([sys.executable, '-c', {grow!r}])"):
            result = jupyter.run_cell(code)
            assert result.status == "died"
            assert "memory limit of 400 MiB" in result.text


def test_restart_stops_the_cell_and_forgets_the_state(jupyter):
    stream = jupyter.stream_cell("old = 1; print('begun', flush=True); time.sleep(600)")
    next(stream)
    jupyter.restart()
    result = jupyter.run_cell("'old' in dir()")
    assert (stream.result.status, result.text, result.state_lost) == ("stopped", "False", False)


def test_close_ends_the_running_cell_and_refuses_the_rest(connect):
    jupyter = connect()
    running = jupyter.stream_cell("import time; print('begun', flush=True); time.sleep(600)")
    queued = jupyter.stream_cell("1")
    next(running)
    jupyter.close()
    jupyter.close()
    list(running)
    assert running.result.status == "stopped"
    with pytest.raises(SessionClosedError):
        list(queued)
    with pytest.raises(SessionClosedError, match="closed"):
        jupyter.run_cell("1")


@pytest.mark.needs("pids")
def test_close_saves_open_files_and_runs_exit_handlers(connect, tmp_path):
    with connect(cwd=tmp_path) as jupyter:
        pid = pid_of(jupyter)
        jupyter.run_cell(
            "import atexit; f = open('kept', 'w'); f.write('x'); atexit.register(open, 'bye', 'w')"
        )
    assert (tmp_path / "kept").read_text() == "x"
    assert (tmp_path / "bye").exists()
    assert not is_running(pid)
