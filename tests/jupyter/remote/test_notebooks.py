"""Finding an open notebook by its path, and sharing its kernel if that is a stock one."""

import contextlib
import itertools
import json

import pytest

from langcode.errors import CheckpointError, RemoteError, UsageError
from langcode.jupyter import Jupyter
from langcode.jupyter._backends.remote.server_kernel import RemoteKernel
from tests.jupyter.remote.conftest import Owner, api, id_of
from tests.jupyter.workspace.conftest import run


@pytest.fixture(scope="module")
def owner(lab):
    with Owner(lab, "north/sales.ipynb", "python3") as opened:
        yield opened


def test_a_notebook_is_found_by_its_path_or_its_end(lab, owner):
    def attach(path):
        with Jupyter.remote(lab.url, lab.token, notebook=path) as jupyter:
            return id_of(jupyter)

    assert attach("./north\\sales.ipynb") == attach("sales.ipynb") == owner.kernel_id
    with pytest.raises(RemoteError, match=r"'ales.ipynb' is not open.* These are open: .*north/sales.ipynb"):
        attach("ales.ipynb")
    other = {"path": "south/sales.ipynb", "type": "notebook", "kernel": {"name": "broken"}}
    other = api(lab, "POST", "sessions", other).json()
    with pytest.raises(RemoteError, match=r"Several open notebooks match.*north/sales.*south/sales"):
        attach("sales.ipynb")
    api(lab, "DELETE", f"sessions/{other['id']}")
    (lab.folder / "sales.ipynb").write_text(json.dumps({"cells": [], "metadata": {}, "nbformat": 4}))
    with pytest.raises(RemoteError, match="is not open"):
        attach("sales.ipynb")


@pytest.mark.parametrize(
    "options", [{"notebook": ""}, {"notebook": 3}, {"notebook": "a", "kernel_name": "b"}]
)
def test_bad_arguments_are_refused(lab, options):
    with pytest.raises(UsageError, match="notebook"):
        Jupyter.remote(lab.url, lab.token, **options)


@pytest.mark.slow
def test_a_gateway_has_no_notebooks(gateway):
    with pytest.raises(RemoteError, match="Pass kernel_id instead"):
        Jupyter.remote(gateway.url, gateway.token, notebook="a.ipynb")


THEIRS = """
rows.append('theirs'); theirs = 1
os.remove('old.txt'); os.system('echo theirs > new.txt'); open('both.txt', 'a').write('theirs')
"""
OURS = "rows.append('ours'); open('both.txt', 'a').write('ours'); os.system('echo ours > ours.txt')"


def failed_attempt(agent):
    with agent.checkpoint(exact=False, files=True, provisional=True) as point:
        run(agent, OURS)
        agent.restore(point)


def left_open(agent):
    """Closing the session puts files back to this checkpoint."""
    agent.kept = agent.checkpoint(exact=False, files=True, provisional=True)
    run(agent, OURS)


@pytest.mark.parametrize(
    ("work", "every"),
    [
        (failed_attempt, 8),
        pytest.param(failed_attempt, 1, marks=pytest.mark.slow),
        pytest.param(left_open, 1, marks=pytest.mark.slow),
        pytest.param(lambda agent: agent.preview(OURS).commit(), 1, marks=pytest.mark.slow),
    ],
)
def test_the_owners_cell_survives_whichever_request_it_comes_before(owner, monkeypatch, work, every):
    send, countdown = RemoteKernel.send, itertools.count(-1, -1)

    def send_after_theirs(kernel, channel, message):
        if next(countdown) == 0:
            owner.value(THEIRS)
        send(kernel, channel, message)

    monkeypatch.setattr(RemoteKernel, "send", send_after_theirs)
    for position in itertools.count(0, every):
        owner.value("import os; rows = []; theirs = 0; [os.remove(name) for name in os.listdir()]")
        for name in ("old.txt", "both.txt"):
            (owner.folder / name).write_text("old")
        countdown = itertools.count(position, -1)
        with owner.attach() as agent, contextlib.suppress(CheckpointError):
            work(agent)
        if next(countdown) >= 0:
            break
        files = {path.name: path.read_text().strip() for path in owner.folder.iterdir()}
        assert owner.value("theirs, 'theirs' in rows") == "(1, True)", position
        assert ("old.txt" in files, files["new.txt"], "theirs" in files["both.txt"]) == (
            False,
            "theirs",
            True,
        ), position
    assert position > 8


@pytest.mark.slow
def test_recovery_does_not_bring_back_what_the_owner_has_restarted(owner):
    with owner.attach(recover=True) as agent:
        run(agent, "old = 1")
        agent.variables()
        api(owner.server, "POST", f"kernels/{owner.kernel_id}/restart")
        agent.run_cell("1")
        assert run(agent, "'old' in dir()") == "False"
    owner.client.wait_for_ready(60)
