"""Files, previews, changes, per-session options and the notebook, over HTTP."""

import nbformat
import pytest

from langcode.frontends.web import WebLimits
from langcode.frontends.web._settings import ServedSettings, SessionOptions
from langcode.jupyter import Limits, Sandbox
from langcode.models import ScriptedModel
from tests.frontends.serving import Session, events_of, fenced, needs_sandbox, printed, served, types

AGENT = ScriptedModel([fenced("nope"), fenced("total = 3\nprint(total)"), *["It is **small**."] * 2])


@pytest.fixture(scope="module")
def client():
    limits = WebLimits(request_bytes=2000, file_bytes=5000)
    with served(web_limits=limits, allowed_models={"scripted": AGENT}, timeout=60_000) as client:
        yield client


@pytest.fixture
def session(client):
    session = Session(client, track_files=True, recover=True, model="scripted")
    yield session
    client.delete(session.path)


def names(changes):
    return {change["name"]: change["kind"] for change in changes["variables"] + changes["files"]}


def test_files_go_in_and_come_out_unchanged(client, session):
    content, files = bytes(range(256)) * 19, f"{session.path}/files"
    assert client.put(f"{files}/in/größe %231.csv", content=content).status_code == 204
    session.run("open('out.html', 'wb').write(open('in/größe #1.csv', 'rb').read()[::-1])")
    listed = {file["path"]: file["size"] for file in client.get(files).json()}
    assert listed == {"in/größe #1.csv": len(content), "out.html": len(content)}
    response = client.get(f"{files}/out.html")
    assert response.content == content[::-1]
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"].startswith("attachment")


def test_a_file_that_cannot_be_moved_says_why_and_harms_nothing(client, session, tmp_path):
    files = f"{session.path}/files"
    client.put(f"{files}/a", content="kept")
    (tmp_path / "outside").write_text("private")
    session.run(f"import os; os.symlink({str(tmp_path)!r}, 'link'); open('big', 'w').write('x' * 5001)")
    assert client.put(f"{files}/a", content=iter([b"x" * 3000] * 2)).status_code == 413
    for response, status, reason in [
        (client.put(f"{files}/%2E%2E/b", content="x"), 422, "outside"),
        (client.put(f"{files}/link/b", content="x"), 422, "outside"),
        (client.get(f"{files}/link/outside"), 404, "outside"),
        (client.get(f"{files}/absent"), 404, "absent"),
        (client.get(f"{files}/big"), 422, "5,001 bytes"),
    ]:
        assert (response.status_code, reason in response.json()["detail"]) == (status, True), response.text
    assert client.get(f"{files}/a").text == "kept"
    assert [path.name for path in tmp_path.iterdir()] == ["outside"]


def test_restore_takes_back_a_cells_files_and_leaves_an_upload(client, session):
    session.run("import sqlite3; db = sqlite3.connect('open.db'); db.execute('create table t (n)'); x = 1")
    session.run("steps = (n for n in [1])")
    assert session.post("checkpoints", exact=True).status_code == 409
    saved = session.post("checkpoints").json()
    assert (saved["exact"], list(saved["uncopied"])) == (False, ["steps"])
    finished = session.run("x = 2; open('made', 'w').close()", changes=True)[-1]
    assert names(finished["changes"]) == {"x": "changed", "made": "added"}
    session.run("next(steps)")
    client.put(f"{session.path}/files/mine", content="x")
    session.post(f"checkpoints/{saved['checkpoint']}/restore")
    assert list(session.history()[-1]["uncopied"]) == ["steps"]
    assert session.value("import os; x, sorted(os.listdir())") == "(1, ['mine', 'open.db'])"


def test_a_preview_counts_only_if_it_is_committed(client, session):
    session.run("x = 1")
    code = "x += 1; print(x); open('made', 'w').close()"
    events = list(events_of(session.post("preview", code=code)))
    assert (types(events)[0], printed(events)) == ("preview_started", "2\n")
    assert names(events[-1]["changes"]) == {"x": "changed", "made": "added"}
    assert client.get(f"{session.path}/files").json() == []
    assert session.value("x") == "1"
    assert session.post("preview/commit").status_code == 404
    session.post("preview", code=code)
    assert session.post("preview/commit").status_code == 204
    session.post("preview", code=code)
    assert client.delete(f"{session.path}/preview").status_code == 204
    assert session.value("import os; x, os.listdir()") == "(2, ['made'])"
    closings = [event["committed"] for event in session.history() if event["type"] == "preview_closed"]
    assert closings == [False, True, False]


def test_the_notebook_holds_what_the_state_comes_from(client, session):
    client.put(f"{session.path}/files/sales.csv", content="region,net\nnorth,3\n")
    session.run("kept = 1; kept")
    session.post("checkpoints")
    session.run("undone = 1")
    session.post("checkpoints/1/restore")
    session.post("preview", code="discarded = 1")
    session.ask("Add up.")
    session.ask("And so?", mode="chat")
    notebook = nbformat.reads(client.get(f"{session.path}/notebook").text, 4)
    nbformat.validate(notebook)
    sources = ["kept = 1; kept", "> Add up.", "total = 3\nprint(total)", "> And so?", "It is **small**."]
    assert [cell.source for cell in notebook.cells] == sources
    assert notebook.cells[0].outputs[0].data == {"text/plain": "1"}
    assert notebook.cells[2].outputs[0].text == "3\n"
    assert "region" in str(AGENT.requests[0].messages)  # The question did not name the file.


def test_options_apply_to_one_session_and_within_the_operators(client, session):
    assert client.get("/options").json()["models"] == ["scripted"]
    assert "after 200 ms" in Session(client, timeout=200).value("while True: pass")
    session.run("x = 1")
    session.run("import os; os._exit(1)")
    assert session.value("x") == "1"
    for options, status, reason in [
        ({"timeout": 61_000}, 403, "60000"),
        ({"model": "other"}, 403, "scripted"),
        ({"max_attempts": 4}, 403, "max_attempts"),
        ({"cwd": "/"}, 422, "cwd"),
        ({"memory_bytes": 1}, 422, "memory_bytes"),
    ]:
        response = client.post("/sessions", json=options)
        assert (response.status_code, reason in response.json()["detail"]) == (status, True), response.text


@needs_sandbox
def test_a_session_can_ask_for_a_sandbox(client, tmp_path):
    session = Session(client, sandbox=True)
    assert (session.state["options"]["sandbox"], session.state["options"]["network"]) == (True, False)
    assert session.value(f"import os; os.path.exists({str(tmp_path)!r})") == "False"
    assert Session(client, disk_bytes=16 << 20).state["options"]["sandbox"]


def test_a_client_can_tighten_the_operators_sandbox_and_limits_but_never_loosen_them():
    kernel = {
        "sandbox": Sandbox(network=["a.example", "b.example"], read=["/data"]),
        "limits": Limits(memory_bytes=1 << 30, processes=50, text_chars=500),
        "recover": False,
    }
    settings = ServedSettings(None, {}, 60, {"timeout": 60_000}, kernel)
    looser = [{"network": True}, {"network": ["c.example"]}, {"network": ["*.example"]}, {"sandbox": False}]
    for options in [*looser, {"memory_bytes": 2 << 30}, {"processes": 51}, {"recover": True}]:
        assert list(settings.refusals(SessionOptions(**options))) == list(options)
        assert settings.for_session(SessionOptions(**options)).kernel_options == kernel
    tighter = settings.for_session(SessionOptions(network=["b.example"], processes=20, disk_bytes=1 << 30))
    assert tighter.kernel_options["sandbox"] == Sandbox(network=["b.example"], read=["/data"])
    assert tighter.kernel_options["limits"] == Limits(
        memory_bytes=1 << 30, processes=20, disk_bytes=1 << 30, text_chars=500
    )
    closed = ServedSettings(None, {}, 60, {"timeout": 60_000}, {"sandbox": Sandbox()})
    assert list(closed.refusals(SessionOptions(network=["a.example"]))) == ["network"]
