"""An agent attaches to an open notebook whose kernel is a langcode kernel."""

import sys

import pytest

from langcode import CodeAgent
from langcode.errors import CellTimeoutError, CheckpointError, KernelError
from langcode.models import ScriptedModel
from tests.jupyter.remote.conftest import Owner, add_kernelspec, api, waiting_for
from tests.jupyter.workspace.conftest import run
from tests.support.notebook_client import PORTABLE, NotebookClient
from tests.support.processes import eventually


@pytest.fixture(scope="module", params=["exact", pytest.param("copied", marks=pytest.mark.slow)])
def notebook(lab, request):
    name = "langcode"
    if request.param == "copied":
        name = add_kernelspec(lab.folder, "portable", program=("-c", PORTABLE))
    with Owner(lab, f"{request.param}/shared.ipynb", name) as owner:
        yield owner


@pytest.fixture
def owner(notebook):
    notebook.value("import os, pathlib; rows = [0]; file = pathlib.Path('rows.txt'); file.write_text('0')")
    return notebook


@pytest.fixture
def agent(owner):
    with owner.attach() as jupyter:
        yield jupyter


def adding(number):
    return f"rows.append({number}); file.write_text(file.read_text() + '{number}');"


def state(owner):
    return owner.value("print(*rows, sep='')"), (owner.folder / "rows.txt").read_text()


def test_an_attempt_is_one_step_and_a_failed_one_is_none(owner, agent):
    owner.value(adding(1))
    outcome = CodeAgent(ScriptedModel([adding(2) + "1 / 0", adding(3)]), agent).run("Add a row.")
    assert outcome.success and outcome.attempts[0].rolled_back
    assert state(owner) == ("013", "013")
    assert "An agent's work (rows.append(3)" in owner.value("%undo")
    assert state(owner) == ("01", "01")
    owner.value("%undo")
    assert state(owner) == ("0", "0")
    agent.variables()
    owner.value("%redo 2")
    assert agent.get("rows") == [0, 1, 3]


def test_the_owners_cells_wait_for_a_hold_and_the_agents_for_a_cell(owner, agent, tmp_path):
    with agent.hold() as held, held.checkpoint(exact=False, files=True) as point:
        run(held, adding(1))
        waiting = owner.client.execute(adding(2))
        assert held.restore(point).complete
        run(held, adding(3))
    assert owner.finish(waiting).ok and state(owner) == ("032", "032")
    running = owner.client.execute(waiting_for(tmp_path / "go"))
    owner.until_printed("begun")
    with owner.attach() as late, pytest.raises(CellTimeoutError) as caught:
        late.run_cell(adding(4), 100)
    (tmp_path / "go").touch()
    assert "It will not run" in caught.value.result.text
    assert owner.finish(running).ok and state(owner) == ("032", "032")


@pytest.mark.parametrize("act", [adding(2), "%undo"], ids=["cell", "undo"])
def test_no_restore_takes_back_what_the_owner_did(owner, agent, act):
    point = agent.checkpoint(exact=False, files=True)
    run(agent, adding(1))
    preview, fork = agent.preview(adding(5)), agent.fork(exact=False)
    owner.value(act)
    expected = state(owner)
    with fork, fork.checkpoint(exact=False) as forks:
        for restore in (lambda: agent.restore(point), lambda: agent.restore(forks), preview.commit):
            with pytest.raises(CheckpointError, match=r"someone else has run a cell|has moved on"):
                restore()
        assert fork.get("rows") == [0, 1]
    assert state(owner) == expected


def test_the_stop_button_ends_and_undoes_the_agents_work(owner, agent, tmp_path):
    stream = agent.stream_cell(adding(1) + waiting_for(tmp_path / "never"))
    next(stream)
    owner.press_stop()
    list(stream)
    assert stream.result.status == "stopped"
    assert (
        "owner pressed stop. What this session had just done in the notebook has been undone"
        in stream.result.text
    )
    with pytest.raises(KernelError, match="owner pressed stop"), agent.hold() as held:
        run(held, adding(2))
        owner.press_stop()
        assert state(owner) == ("0", "0")
        assert held.run_cell(adding(3)).status == "stopped"
    run(agent, adding(4))
    assert state(owner) == ("04", "04")


def test_a_stop_that_ends_the_agents_turn_lets_the_owners_waiting_cell_run(owner, agent):
    with pytest.raises(KernelError, match="owner pressed stop"), agent.hold() as held:
        run(held, adding(1))
        waiting = owner.client.execute(adding(2))
        owner.press_stop()
        assert owner.finish(waiting).ok
    assert state(owner) == ("02", "02")


def test_an_agents_crash_costs_the_notebook_nothing(owner, agent):
    with agent.hold() as held:
        run(held, "rows.append(1)")
        result = held.run_cell("rows.append(2); os._exit(1)")
    assert (result.status, result.state_lost, state(owner)) == ("died", False, ("01", "0"))
    with pytest.raises(KernelError, match=r"kernel was lost. .* has been undone"):
        agent.evaluate("(file.write_text('lost'), os._exit(1))")
    assert run(agent, "rows") == "[0, 1]"
    assert state(owner) == ("01", "0")


def test_undoing_the_owners_cell_does_not_remove_an_upload_unasked(owner, agent):
    owner.value(adding(1))
    agent.files.write("upload.txt", "mine")
    owner.value("%undo")
    is_kept = (
        owner.folder / "upload.txt"
    ).exists()  # A scan leaves it. Where writes are watched, it is a step.
    assert state(owner) == (("0", "0") if is_kept else ("01", "01"))


@pytest.mark.slow
def test_a_trials_refusals_spare_the_owner(owner, agent, lab):
    connect = f"import socket; socket.create_connection(('127.0.0.1', {lab.url.rpartition(':')[2]})).close()"
    with agent.begin_trial(""):
        assert owner.run(connect).ok
        assert "PermissionError" in agent.run_cell(connect).text


@pytest.mark.slow
def test_a_vanished_agent_leaves_no_hold_and_no_half_done_work(owner, lab_proxy, impatient):
    with owner.attach(lab_proxy.url) as agent:
        with pytest.raises(KernelError), agent.hold() as held:
            held.begin_trial("")
            run(held, adding(1))
            lab_proxy.cut(stay_down=True)
            assert state(owner) == ("0", "0")
            lab_proxy.cut()
        assert eventually(lambda: agent._session.backend._borrower.loan.ending)
        assert not agent.run_cell(adding(2)).state_lost
    assert state(owner) == ("02", "02")


@pytest.mark.slow
def test_closing_keeps_finished_work_and_takes_back_the_rest(owner, tmp_path):
    with owner.attach() as agent, agent.hold() as held:
        run(held, adding(1))
        agent.close()
    with owner.attach() as agent:
        next(stream := agent.stream_cell(adding(2) + waiting_for(tmp_path / "never")))
    list(stream)
    assert state(owner) == ("01", "01")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="A scan keeps copies of the forks' files.")
def test_a_fork_with_its_own_files_does_not_disturb_the_owner(owner):
    with owner.attach(track_files=True) as agent, agent.fork(exact=False) as fork:
        run(fork, adding(1) + "open('forks.txt', 'w').close()")
        assert state(owner) == ("0", "0") and not (owner.folder / "forks.txt").exists()
        assert run(fork, "file.read_text()") == "'01'"


@pytest.mark.slow
def test_the_agent_follows_a_restart_and_its_own_can_be_undone(owner, agent):
    agent.restart()
    assert owner.value("'rows' in dir()") == "False"
    owner.value("%undo")
    assert agent.get("rows") == [0]
    api(owner.server, "POST", f"kernels/{owner.kernel_id}/restart")
    result = agent.run_cell("print('rows' in dir())")
    assert (result.stdout, result.state_lost) == ("False\n", True)
    assert agent.preview("open('new.txt', 'w').close()").report.complete
    owner.client.wait_for_ready(60)


@pytest.mark.slow
def test_a_sandboxed_cell_cannot_read_the_key_that_orders_are_signed_with(bubblewrap, tmp_path):
    (tmp_path / "runtime").mkdir()
    (tmp_path / "runtime" / "kernel-1.json").touch()
    with NotebookClient(tmp_path, "--sandbox", JUPYTER_RUNTIME_DIR=str(tmp_path / "runtime")) as owner:
        assert owner.value("import os; os.listdir('runtime')") == "[]"
