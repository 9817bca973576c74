"""The state folder: parking, resuming, two workers, and the ways in which a server ends."""

import json
import os
import shutil
import signal
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

from langcode.frontends.web import WebLimits
from langcode.jupyter import JupyterServer, Limits, Sandbox
from langcode.models import ScriptedModel
from tests.frontends.serving import (
    FOREVER,
    Session,
    command,
    connect,
    fenced,
    needs_sandbox,
    served,
    types,
    until,
)
from tests.support.processes import eventually

FIXTURE = Path(__file__).parents[1] / "fixtures/state-v1"


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def model():
    return ScriptedModel(["Noted."] * 9)


@pytest.fixture(scope="module")
def worker(state_dir, model):
    with served(state_dir=state_dir, model=model) as client:
        yield client


def last(events, kind):
    return [event for event in events if event["type"] == kind][-1]


def test_an_idle_session_is_parked_and_another_worker_resumes_it_whole(state_dir, worker, model):
    limits = WebLimits(idle=timedelta(seconds=1.5))
    with served(state_dir=state_dir, model=ScriptedModel([fenced("y = 2")]), web_limits=limits) as first:
        session = Session(first, timeout=30_000)
        session.ask("A first question")
        session.post("checkpoints")
        code = "import os, pathlib\nos.mkdir('empty'); path = pathlib.Path.cwd() / 'a'; path.write_text('A')"
        kernel = psutil.Process(int(session.value(f"{code}\nlazy = (n for n in [])\nos.getpid()")))
        assert worker.get(session.path).json()["checkpoints"] == [1]
        with session.stream("events") as stream:
            parked = list(stream)[-1]
        assert (parked["type"], parked["reason"]) == ("parked", "idle")
        kernel.wait(30)
        reconnection = first.get(f"{session.path}/events", headers={"Last-Event-ID": str(parked["id"])})
        assert reconnection.status_code == 204
        session.client = worker
        assert session.value("y, path.read_text(), os.path.isdir('empty')") == "(2, 'A', True)"
        assert first.get(session.path).json()["checkpoints"] == []
    events, state = session.history(), worker.get(session.path).json()
    assert [event["id"] for event in events] == list(range(1, len(events) + 1))
    assert (list(last(events, "resumed")["missing"]), last(events, "resumed")["problems"]) == (["lazy"], [])
    assert (state["checkpoints"], state["options"]["timeout"]) == ([], 30_000)
    assert state["read_token"] == session.state["read_token"]
    assert session.post("checkpoints").json()["checkpoint"] == 2
    session.ask("A second question", mode="chat")
    assert "A first question" in str(model.requests[-1].messages)
    assert session.post("park").status_code == 204
    assert worker.delete(session.path).status_code == 204
    assert not (state_dir / session.state["id"]).exists()
    assert worker.get(session.path).status_code == 404


def test_sigterm_lets_cells_finish_stops_the_rest_and_saves_both(state_dir, worker, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    with command("--state-dir", state_dir, "--grace", "4s") as (server, url), connect(url) as client:
        brief, endless = Session(client), Session(client)
        with (
            brief.stream("cells", code=f"print(1, flush=True); x = open('{gate}').read()") as finishing,
            endless.stream("cells", code=f"x = 'so far'\n{FOREVER}") as stopping,
        ):
            until(finishing, "execution_event"), until(stopping, "execution_event")
            server.send_signal(signal.SIGTERM)
            assert eventually(lambda: client.get("/ready").status_code == 503)
            assert client.get("/health").status_code == 200
            assert [client.post("/sessions").status_code, brief.post("cells", code="1").status_code] == [
                503,
                503,
            ]
            gate.write_text("finished")
            assert [list(finishing)[-1]["status"], list(stopping)[-1]["status"]] == ["ok", "stopped"]
        assert server.wait(60) == -signal.SIGTERM
    brief.client = endless.client = worker
    assert [brief.value("x"), endless.value("x")] == ["'finished'", "'so far'"]
    assert last(brief.history(), "parked")["reason"] == "shutdown"


def test_after_a_kill_the_files_and_the_history_are_there_and_the_loss_is_told(state_dir, worker):
    with command("--state-dir", state_dir) as (server, url), connect(url) as client:
        session = Session(client)
        session.run("x = 'parked'")
        session.post("park")
        session.run("x = 'later'; open('a', 'w').close()")
        with session.stream("cells", code=FOREVER) as events:
            until(events, "execution_event")
            server.kill()
    with (state_dir / session.state["id"] / "events.sse").open("ab") as history:
        history.write(b'id: 99\ndata: {"type": "cut sh')
    session.client = worker
    events = session.history()
    assert types(events)[-3:] == ["cell_started", "failed", "resumed"]
    assert "without saving" in events[-1]["problems"][0]
    assert session.value("import os; x, os.listdir()") == "('parked', ['a'])"
    assert b"cut sh" not in (state_dir / session.state["id"] / "events.sse").read_bytes()


def test_what_cannot_be_saved_runs_on_and_what_cannot_be_loaded_is_kept(state_dir, worker):
    session = Session(worker)
    variables = state_dir / session.state["id"] / "variables.state"
    session.run("x = 1; open('a', 'w').close()")
    variables.mkdir()
    refusal = session.post("park")
    assert (refusal.status_code, "variables could not be saved" in refusal.text) == (503, True)
    assert session.value("x") == "1"
    variables.rmdir()
    session.post("park")
    variables.write_bytes(b"damaged")
    assert "could not be loaded" in session.history()[-1]["problems"][0]
    assert session.value("import os; 'x' in dir(), os.listdir()") == "(False, ['a'])"
    assert [path.read_bytes() for path in variables.parent.glob("variables-*")] == [b"damaged"]


def test_version_1_of_the_state_folder_opens_and_a_later_one_is_refused(state_dir, worker, model):
    (stored,) = FIXTURE.iterdir()
    folder = shutil.copytree(stored, state_dir / stored.name)
    session = Session(worker)
    session.path = f"/sessions/{stored.name}"
    manifest = json.loads((folder / "session.json").read_text())
    (folder / "session.json").write_text(json.dumps(manifest | {"version": 99}))
    assert "Upgrade langcode" in worker.get(session.path).json()["detail"]
    shutil.copy(stored / "session.json", folder)
    events = session.history()
    assert (events[-1]["problems"], events[-2]["type"]) == ([], "parked")
    assert session.value("total, open('sales.csv').read()") == r"(42, 'net\n42\n')"
    assert "What is the total?" in worker.get(f"{session.path}/notebook").text
    session.ask("And now?", mode="chat")
    assert "What is the total?" in str(model.requests[-1].messages)


@needs_sandbox
def test_a_quota_set_since_the_parking_holds_and_the_files_are_copied_without_links(
    state_dir, worker, tmp_path
):
    (tmp_path / "private").write_text("the host's")
    session = Session(worker, sandbox=True, timeout=50_000)
    session.run(f"import os; x = 1; open('a', 'w').write('A'); os.symlink('{tmp_path}/private', 'link')")
    session.post("park")
    confined = {"sandbox": Sandbox(), "limits": Limits(disk_bytes=16 << 20), "timeout": 40_000}
    with served(state_dir=state_dir, **confined) as session.client:
        assert "timeout cannot be 50000" in session.history()[-1]["problems"][0]
        assert (
            session.value("os.mkdir('d'); open('d/.b', 'w').write('B'); x, sorted(os.listdir())")
            == "(1, ['a', 'd'])"
        )
        assert session.post("park").status_code == 204
        assert session.value("open('a').read() + open('d/.b').read()") == "'AB'"


def test_an_id_is_never_taken_for_a_path(state_dir, worker):
    (state_dir.parent / "session.json").write_text("{}")
    assert worker.delete("/sessions/%2E%2E").status_code == 404
    assert worker.get(f"/sessions/{'0' * 32}").status_code == 404
    assert not (state_dir / ("0" * 32)).exists()


@pytest.mark.slow
def test_a_remote_kernels_files_are_copied_to_the_state_folder_and_back(tmp_path):
    with (
        JupyterServer.launch() as server,
        served(state_dir=tmp_path, url=server.url, jupyter_token=server.token) as client,
    ):
        session = Session(client)
        session.run("import os; x = 1; os.mkdir('d'); open('d/.a', 'w').write('A')")
        assert session.post("park").status_code == 204
        assert session.value("x, open('d/.a').read()") == "(1, 'A')"
