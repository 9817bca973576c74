"""A restore in a kernel that others use too never undoes their cells."""

import pytest

from langcode.errors import CheckpointError
from langcode.jupyter import Jupyter
from langcode.jupyter._session.cell import Cell
from tests.jupyter.copies.conftest import with_kernels
from tests.jupyter.remote.conftest import api
from tests.jupyter.workspace.conftest import run


@pytest.fixture(scope="module")
def clients(server):
    kernel = api(server, "POST", "kernels").json()["id"]
    with (
        Jupyter.remote(server.url, server.token, kernel_id=kernel) as agent,
        Jupyter.remote(server.url, server.token, kernel_id=kernel) as person,
    ):
        yield agent, person
    api(server, "DELETE", f"kernels/{kernel}")


def run_silently(jupyter, code):
    """As a front end's variable inspector does."""
    cell = Cell(code, jupyter._session.settings.limits, timeout=60, expression="1")
    with_kernels(jupyter, lambda session: cell.run(session.current))
    assert cell.reply["status"] == "ok"


@pytest.mark.parametrize(
    "act",
    [
        lambda person: run(person, "rows.append(2)"),
        lambda person: person.run_cell("rows.append(2); 1 / 0"),
        lambda person: person.set("rows", [0, 1, 2]),
        lambda person: run_silently(person, "rows = rows + [2]"),
    ],
)
def test_a_restore_is_refused_after_someone_elses_cell(clients, copier, act):
    agent, person = clients
    run(person, "rows = [0]")
    copy = copier.take(agent)
    run(agent, "rows.append(1); log = open('agent.log', 'w')")
    act(person)
    with pytest.raises(CheckpointError, match="someone else has run a cell"):
        with_kernels(agent, copy.prepare_restore)
    assert run(person, "rows, log.closed") == "([0, 1, 2], False)"


def test_a_cell_between_the_steps_of_a_restore_is_kept(clients, copier):
    agent, person = clients
    copy = copier.take(agent)
    deliver = copy._deliver

    async def deliver_late(requests, needed):
        await deliver(requests, needed)
        await Cell("theirs = 1", person._session.settings.limits, timeout=60).run(
            person._session.kernels.current
        )

    copy._deliver = deliver_late
    with pytest.raises(CheckpointError, match="someone else has run a cell"):
        copier.report(agent, copy)
    assert run(person, "theirs") == "1"


def test_looking_at_variables_is_no_cell(clients, copier):
    agent, person = clients
    run(person, "rows = [0]")
    copy = copier.take(agent)
    run(agent, "rows.append(1)")
    person.variables()
    run_silently(person, "")
    run_silently(person, "def _inspect(): return len(rows)\n_inspect()")
    assert copier.report(agent, copy).complete
    assert person.get("rows") == [0]


def test_a_forks_state_does_not_replace_a_cell_that_ran_since_the_fork(clients):
    agent, person = clients
    with agent.fork(exact=False) as fork:
        run(fork, "mine = 1")
        with fork.checkpoint(exact=False) as point:
            agent.restore(point)
            run(person, "later = mine")
            with pytest.raises(CheckpointError, match="someone else has run a cell"):
                agent.restore(point)
    assert run(person, "later") == "1"


def test_cells_of_unknown_origin_after_a_restart_are_kept(clients, copier):
    agent, person = clients
    copy = copier.take(agent)
    agent.restart()
    person.run_cell("1")
    run(person, "theirs = 2")
    with pytest.raises(CheckpointError, match="has restarted since"):
        copier.report(agent, copy)
    assert run(person, "theirs") == "2"
