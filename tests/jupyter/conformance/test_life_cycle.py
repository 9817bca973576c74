import os
import signal
import time

import pytest

from langcode.errors import SessionClosedError
from langcode.jupyter import Limits
from tests.support.processes import eventually, is_running, pid_of

CRASHES = [
    ("os._exit(9)", "code 9", 9),
    ("import ctypes; ctypes.string_at(0)", "SIGSEGV", -signal.SIGSEGV),
    ("os.kill(os.getpid(), 9)", "SIGKILL", -signal.SIGKILL),
]


def test_a_crash_is_a_result_and_the_next_cell_runs(jupyter):
    result = jupyter.run_cell("v = 1; print('before', flush=True); time.sleep(0.5); os._exit(1)")
    assert (result.status, result.error, result.state_lost, result.stdout) == ("died", True, True, "before\n")
    assert jupyter.run_cell("'v' in dir()").text == "False"


@pytest.mark.needs("pipe")
@pytest.mark.parametrize(("code", "cause", "exit_code"), CRASHES)
def test_a_crash_has_its_cause_and_all_earlier_output(jupyter, code, cause, exit_code):
    result = jupyter.run_cell(f"print('a'); display('b'); print('c', end=''); {code}")
    assert (result.status, result.exit_code) == ("died", exit_code)
    assert result.text.startswith("a\n'b'\nc\n[")
    assert cause in result.text


@pytest.mark.needs("pids")
def test_a_kill_from_outside_in_mid_cell(jupyter):
    pid = pid_of(jupyter)
    stream = jupyter.stream_cell("print('begun', flush=True); time.sleep(600)")
    next(stream)
    os.kill(pid, signal.SIGKILL)
    list(stream)
    assert stream.result.status == "died"
    assert "SIGKILL" in stream.result.text


@pytest.mark.needs("pids", "pipe")
def test_state_lost_between_cells_is_told_once(jupyter):
    os.kill(pid_of(jupyter), signal.SIGKILL)
    result = jupyter.run_cell("1 + 1")
    assert (result.status, result.state_lost) == ("ok", True)
    assert result.text.startswith("2\n[The kernel was killed by SIGKILL")
    assert not jupyter.run_cell("1").state_lost


@pytest.mark.parametrize(
    ("call", "status", "exit_code"),
    [
        ("exit()", "ok", 0),
        ("quit(0)", "ok", 0),
        ("sys.exit(0)", "ok", 0),
        ("exit(3)", "error", 3),
        ("sys.exit('0')", "error", 1),
        ("await asyncio.sleep(0); sys.exit(2)", "error", 2),
    ],
)
def test_exit_ends_the_cell_and_keeps_the_state(jupyter, call, status, exit_code):
    result = jupyter.run_cell(f"v = {call!r}; {call}; print('after')")
    assert (result.status, result.exit_code, result.stdout, result.stderr) == (status, exit_code, "", "")
    assert jupyter.run_cell("print(v)").text == call


def test_an_error_never_aborts_the_next_cell(jupyter):
    streams = [jupyter.stream_cell(code) for _ in range(100) for code in ("[][3]", "print('fixed')")]
    for stream in streams:
        list(stream)
    assert {stream.result.exception.name for stream in streams[::2]} == {"IndexError"}
    assert {stream.result.text for stream in streams[1::2]} == {"fixed"}


@pytest.mark.parametrize(
    "code",
    [
        "import io; sys.stdout = sys.stderr = io.StringIO()",
        "sys.stdout.close(); sys.stderr.close()",
        "sys.stdout = None",
        "import tempfile; os.chdir(tempfile.mkdtemp()); os.rmdir(os.getcwd())",
        "asyncio.set_event_loop(None)",
    ],
)
def test_later_cells_survive_a_cells_meddling(jupyter, code):
    assert jupyter.run_cell(code).status == "ok"
    result = jupyter.run_cell(
        "print('out'); print('err', file=sys.stderr); os.getcwd(); await asyncio.sleep(0)"
    )
    assert (result.status, result.stdout, result.stderr) == ("ok", "out\n", "err\n")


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
        text = jupyter.run_cell(
            "import os; print(dict(os.environ), open('/proc/self/environ').read())"
        ).stdout
    assert "hunter2" not in text
    assert "'GIVEN': 'yes'" in text
    assert "'HTTPS_PROXY': 'http://127.0.0.1:1'" in text


def test_script_habits_work(jupyter):
    script = """
import argparse, multiprocessing
async def main():
    return await asyncio.sleep(0, 'ran')
def square(n):
    return n * n
if __name__ == '__main__':
    parser = argparse.ArgumentParser()
    parser.add_argument('--n', default=3)
    print(asyncio.run(main()), parser.parse_args().n)
"""
    assert jupyter.run_cell(script).text == "ran 3"
    assert jupyter.run_cell("await main()").text == "'ran'"


def test_background_tasks_run_between_cells(jupyter):
    jupyter.run_cell("task = asyncio.create_task(asyncio.sleep(0.1, 'done')); await asyncio.sleep(0)")
    assert eventually(lambda: jupyter.run_cell("task.done()").text == "True")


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


@pytest.mark.needs("pids", "pipe")
def test_close_saves_open_files_and_runs_exit_handlers(connect, tmp_path):
    with connect(cwd=tmp_path) as jupyter:
        pid = pid_of(jupyter)
        jupyter.run_cell(
            "import atexit; f = open('kept', 'w'); f.write('x'); atexit.register(open, 'bye', 'w')"
        )
    assert (tmp_path / "kept").read_text() == "x"
    assert (tmp_path / "bye").exists()
    assert not is_running(pid)
