import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from langcode.errors import CellTimeoutError, UsageError
from tests.support.processes import START_DESCENDANTS, is_running

WAITS = "print('begun', flush=True); time.sleep(600)"


def timed_out(jupyter, code, timeout):
    with pytest.raises(CellTimeoutError) as caught:
        jupyter.run_cell(code, timeout)
    result = caught.value.result
    assert isinstance(caught.value, TimeoutError)
    assert (result.status, result.error) == ("timeout", True)
    assert "timed out" in result.text
    return result


def test_a_cell_that_ignores_its_timeout_is_said_to_have_lost_the_state(jupyter):
    code = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    assert "state is lost" in timed_out(jupyter, code, 300).text


@pytest.mark.needs("pipe")
@pytest.mark.parametrize(
    "code",
    [
        "await asyncio.sleep(0); time.sleep(600)",
        "async def block(): time.sleep(600)\nawait asyncio.gather(block(), asyncio.sleep(600))",
    ],
)
def test_blocking_code_in_an_awaiting_cell_is_interrupted(jupyter, code):
    assert not timed_out(jupyter, code, 300).state_lost
    assert jupyter.run_cell("await asyncio.sleep(0, 5)").text == "5"


def test_a_stopped_print_loop_does_not_leak_into_the_next_cell(jupyter):
    stream = jupyter.stream_cell("while True: print('old', flush=True)")
    next(stream)
    jupyter.stop_execution()
    assert jupyter.run_cell("print('new')").text == "new"
    list(stream)
    assert (stream.result.status, stream.result.exception) == ("stopped", None)
    assert "stopped" in stream.result.text


def test_a_stop_just_after_submitting_hits_that_cell_alone(jupyter):
    for turn in range(200):
        stream = jupyter.stream_cell("time.sleep(600)")
        if turn % 4 == 0:
            time.sleep(turn / 100_000)  # Sweeps across the moment at which the cell begins.
        jupyter.stop_execution()
        list(stream)
        assert (stream.result.status, stream.result.state_lost) == ("stopped", False)
        if turn % 4 == 0:
            jupyter.stop_execution()
            assert jupyter.run_cell(f"{turn}").text == str(turn)


@pytest.mark.needs("pids", "daemons")
def test_not_even_a_daemon_outlives_close(connect, tmp_path):
    script = (
        "%%bash\nsleep 600 &\necho $! > pids\n(env -i setsid sleep 600 & echo $! >> pids)\necho begun\nwait"
    )
    with connect(cwd=tmp_path) as jupyter, jupyter.stream_cell(script) as stream:
        assert "begun" in next(stream).content
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        assert [is_running(pid) for pid in pids] == [True, True]
    assert [is_running(pid) for pid in pids] == [False, False]


@pytest.mark.needs("pids")
@pytest.mark.parametrize("ending", ["close", "crash"])
def test_no_descendant_outlives_its_kernel(connect, ending):
    with connect() as jupyter:
        pids = [int(pid) for pid in jupyter.run_cell(START_DESCENDANTS).stdout.split()]
        assert [is_running(pid) for pid in pids] == [True] * 3
        if ending == "crash":
            assert jupyter.run_cell("import os; os._exit(1)").status == "died"
            assert not any(map(is_running, pids))
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("code", ["input('name? ')", "import getpass; getpass.getpass()", "breakpoint()"])
def test_waiting_for_a_keyboard_is_explained(jupyter, code):
    result = jupyter.run_cell(code)
    assert result.status == "error"
    assert "no keyboard" in result.exception.message


def test_stdin_feeds_this_cell_alone(jupyter):
    assert jupyter.run_cell("input('? '), sys.stdin.read()", stdin="a\nb\né").text == "? \n('a', 'b\\né')"
    echo = "subprocess.check_output([sys.executable, '-Sc', 'print(end=input())'])"
    assert jupyter.run_cell(echo, stdin="c").text == "b'c'"
    assert jupyter.run_cell("open(0).read()", stdin="d").text == "'d'"
    assert jupyter.run_cell("input(); input()", stdin="e\nf\nunread").status == "ok"
    assert jupyter.run_cell("input()", stdin="").exception.name == "EOFError"
    assert "no keyboard" in jupyter.run_cell("input()").text


def test_threads_get_their_own_results_and_a_stop_does_not_queue(jupyter):
    blocker = jupyter.stream_cell(WAITS)
    next(blocker)
    with ThreadPoolExecutor(9) as threads:
        results = [threads.submit(jupyter.run_cell, f"print({number})") for number in range(8)]
        threads.submit(jupyter.stop_execution).result()
        assert [result.result().text for result in results] == [str(number) for number in range(8)]
    list(blocker)
    assert blocker.result.status == "stopped"


def test_closing_or_dropping_a_stream_stops_that_cell_alone(jupyter):
    with jupyter.stream_cell(WAITS) as first:
        queued, last = jupyter.stream_cell("never = 1"), jupyter.stream_cell("'never' in dir()")
        queued.close()
        assert next(first).content.startswith("begun")
    assert (first.result.status, queued.result.status) == ("stopped", "stopped")
    assert [event.content for event in last] == ["False"]
    next(jupyter.stream_cell(WAITS))
    gc.collect()
    assert jupyter.run_cell("1").text == "1"


def test_the_clock_starts_at_the_cells_turn_and_runs_unread(jupyter):
    ahead = jupyter.stream_cell("time.sleep(600)", timeout=1500)
    assert jupyter.run_cell("1", timeout=1400).text == "1"
    assert ahead.result.status == "timeout"
    with pytest.raises(CellTimeoutError):
        list(ahead)


def test_a_handler_may_stop_or_raise_but_not_run_a_cell(connect):
    actions = []
    with connect(event_handler=lambda event: actions and actions.pop()()) as jupyter:
        jupyter.run_cell("import time")
        actions.append(jupyter.stop_execution)
        assert jupyter.run_cell(WAITS).status == "stopped"
        actions.append(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            jupyter.run_cell(WAITS)
        actions.append(lambda: jupyter.run_cell("1"))
        with pytest.raises(UsageError, match="own event handler"):
            jupyter.run_cell(WAITS)
        assert jupyter.run_cell("time.__name__").text == "'time'"
