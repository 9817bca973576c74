import pytest

from langcode.errors import CellTimeoutError
from langcode.jupyter import Jupyter
from tests.jupyter.remote.conftest import api, exists, id_of, waiting_for
from tests.support.processes import eventually, pid_of


@pytest.fixture
def attach(server, notebook):
    return lambda: Jupyter.remote(server.url, server.token, kernel_id=notebook)


@pytest.mark.slow
def test_each_of_200_sessions_runs_its_cell_once_and_leaves_the_kernel_as_it_was(attach):
    for turn in range(200):
        with attach() as jupyter:
            code = "turns = [0]; 1" if turn == 0 else f"turns.append({turn}); len(turns)"
            assert jupyter.run_cell(code, timeout=60_000).text == str(turn + 1)
    with attach() as jupyter:
        assert (
            jupyter.run_cell("import sys; any(name.startswith('_langcode') for name in sys.modules)").text
            == "False"
        )


def test_input_and_timeouts_work_without_the_additions(attach):
    with attach() as jupyter:
        assert jupyter.run_cell("kept = input('? ')", stdin="a").text == "? "
        for wait in ("import time; time.sleep(600)", "import asyncio; await asyncio.sleep(600)"):
            with pytest.raises(CellTimeoutError):
                jupyter.run_cell(wait, timeout=500)
        assert jupyter.run_cell("kept").text == "'a'"


def test_a_cell_that_gets_no_reply_does_not_hang(attach):
    with attach() as jupyter:
        result = jupyter.run_cell("class Odd(Exception):\n    def __str__(self): 1 / 0\nraise Odd")
        assert result.error
        assert jupyter.run_cell("Odd.__name__").text == "'Odd'"


def test_another_clients_cell_is_neither_heard_nor_interrupted(attach, tmp_path):
    with attach() as person:
        theirs = person.stream_cell(waiting_for(tmp_path / "go") + "\nprint('theirs')")
        next(theirs)
        with attach() as agent:
            with pytest.raises(CellTimeoutError) as caught:
                agent.run_cell("print('late')", timeout=100)
            assert "had not begun" in caught.value.result.text
            ours = agent.stream_cell("print('ours')")
            (tmp_path / "go").touch()
            assert "".join(event.content for event in ours) == "ours\n"
        list(theirs)
        assert (theirs.result.status, theirs.result.text) == ("ok", "begun\ntheirs")


def test_a_stuck_kernel_is_left_alive_and_the_error_says_so(attach, tmp_path):
    deaf = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\n" + waiting_for(tmp_path / "go")
    with attach() as jupyter:
        pid = pid_of(jupyter)
        with pytest.raises(CellTimeoutError) as caught:
            jupyter.run_cell(deaf, timeout=1000)
        (tmp_path / "go").touch()
        assert "may still run" in caught.value.result.text
        assert not caught.value.result.state_lost
        assert pid_of(jupyter) == pid


def test_a_restart_keeps_the_id_and_other_sessions_learn_of_it(server, notebook, attach):
    with attach() as asking, attach() as other:
        asking.run_cell("old = 1")
        asking.restart()
        assert asking.run_cell("'old' in dir()").text == "False"
        assert other.run_cell("1").state_lost
        assert id_of(asking) == id_of(other) == notebook
    assert exists(server, notebook)


def test_after_a_crash_it_attaches_again_and_after_a_deletion_it_starts_its_own(server):
    theirs = api(server, "POST", "kernels").json()["id"]
    with Jupyter.remote(server.url, server.token, kernel_id=theirs) as jupyter:
        assert jupyter.run_cell("import os; os._exit(1)").status == "died"
        assert (jupyter.run_cell("1").text, id_of(jupyter)) == ("1", theirs)
        api(server, "DELETE", f"kernels/{theirs}")
        assert jupyter.run_cell("1").state_lost
        assert jupyter.run_cell("2").text == "2"
        ours = id_of(jupyter)
    assert eventually(lambda: not exists(server, ours))
