"""The stop button, a shutdown and odd requests, when no ordinary cell is there to take them."""

import psutil
import pytest

from tests.support.notebook_client import SECONDS, NotebookClient
from tests.support.processes import eventually

WAITS = """
import os, time
def wait():
    print("waiting", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.01)
"""
SLOW_TO_COPY = f"""{WAITS}
class Slow:
    def __reduce__(self):
        wait()
        return int, ()
slow = Slow()
"""


def queue(notebook, *cells):
    """Send cells, and return their ids once they have had time to reach the front."""
    ids = [notebook.client.execute(code) for code in cells]
    for _ in range(20):
        ask_on_control(notebook, "kernel_info_request")
    return ids


def ask_on_control(notebook, kind):
    notebook.client.control_channel.send(notebook.client.session.msg(kind, {}))
    return notebook.client.get_control_msg(timeout=SECONDS)


def statuses(notebook, ids):
    found = {}
    while not found.keys() >= set(ids):
        reply = notebook.client.get_shell_msg(timeout=SECONDS)
        found[reply["parent_header"]["msg_id"]] = reply["content"]["status"]
    return [found[each] for each in ids]


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ("%%preview\nwait()", ["ok", "error", "aborted"]),
        ("try: wait()\nexcept KeyboardInterrupt: pass", ["ok", "ok", "ok"]),
    ],
)
def test_stop_ends_run_all_unless_a_cell_catches_it(shared_notebook, first, expected):
    shared_notebook.value(f"{WAITS}\nran = []")
    ids = queue(shared_notebook, first, "ran.append(1)", "ran.append(2)")
    shared_notebook.until_printed("waiting")
    shared_notebook.press_stop()
    assert statuses(shared_notebook, ids) == expected
    assert shared_notebook.value("len(ran)") == str(expected[1:].count("ok"))


@pytest.mark.slow
def test_a_completion_does_not_make_the_next_cell_a_step(shared_notebook):
    shared_notebook.value("number = 1")
    shared_notebook.finish(shared_notebook.client.complete("numb"))
    shared_notebook.value("number")
    assert "number = 1" in shared_notebook.value("%undo")


@pytest.mark.parametrize(
    "kind", ["complete_request", "inspect_request", "history_request", "unknown_request"]
)
def test_a_malformed_request_gets_an_error(shared_notebook, kind):
    assert shared_notebook.finish(shared_notebook.send(kind, {"n": "x"})).reply["status"] == "error"
    assert shared_notebook.value("1") == "1"


@pytest.mark.slow
def test_a_request_that_a_stock_inner_kernel_never_answers_gets_an_error(tmp_path):
    with NotebookClient(tmp_path, portable=True) as notebook:
        assert notebook.finish(notebook.send("complete_request", {})).reply["status"] == "error"
        assert notebook.value("1") == "1"


@pytest.mark.slow
def test_stop_during_a_checkpoint_keeps_the_next_command_from_running(tmp_path):
    with NotebookClient(tmp_path, portable=True) as notebook:
        ids = queue(notebook, SLOW_TO_COPY, "%undo", "1")
        notebook.until_printed("waiting")
        ask_on_control(notebook, "interrupt_request")
        (tmp_path / "go").touch()
        assert statuses(notebook, ids) == ["ok", "error", "aborted"]
        assert notebook.value("'slow' in dir()") == "True"


@pytest.mark.slow
def test_a_shutdown_during_a_checkpoint_runs_exit_handlers(tmp_path):
    with NotebookClient(tmp_path, portable=True) as notebook:
        notebook.client.execute(f"{SLOW_TO_COPY}\nimport atexit; atexit.register(os.mkdir, 'ended')")
        notebook.until_printed("waiting")
    assert (tmp_path / "ended").exists()


def test_a_restart_lets_the_running_cell_clean_up(tmp_path):
    with NotebookClient(tmp_path) as notebook:
        notebook.client.execute(f"{WAITS}\ntry: wait()\nfinally: time.sleep(0.2); os.mkdir('saved')")
        notebook.until_printed("waiting")
    assert (tmp_path / "saved").exists()


@pytest.mark.slow
def test_a_shutdown_undoes_a_preview_that_ignores_it(notebook):
    stubborn = "while True:\n    try: wait()\n    except KeyboardInterrupt: pass"
    notebook.client.execute(f"%%preview\n{WAITS}\nos.mkdir('made')\n{stubborn}")
    notebook.until_printed("waiting")
    front = psutil.Process(notebook.manager.provisioner.pid)
    notebook.send("shutdown_request", {})  # Older clients send it on the shell channel.
    assert eventually(lambda: front.status() == psutil.STATUS_ZOMBIE, SECONDS)
    assert not (notebook.folder / "made").exists()
