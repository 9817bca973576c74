"""Listing and renaming sessions, and keeping them until they are deleted."""

import json
import os
import shutil
import signal
import stat
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from langcode.frontends.web import WebLimits
from langcode.frontends.web._session_folder import SessionFolder, title_from
from langcode.jupyter import Sandbox
from tests.frontends.serving import (
    FOREVER,
    Session,
    command,
    connect,
    needs_sandbox,
    served,
    until,
    user_of,
)
from tests.support.processes import eventually

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with served(state_dir=tmp_path_factory.mktemp("sessions"), web_limits=WebLimits(sessions=2)) as client:
        yield client


def listed(client, field, query=""):
    return [each[field] for each in client.get(f"/sessions{query}").json()]


def test_sessions_are_listed_latest_first_and_renamed_without_being_resumed(client):
    first, second = Session(client), Session(client, title="Given", metadata={"team": [1]})
    assert listed(client, "title", "?limit=2") == ["Given", None]
    second.run("1")
    first.run("\n# Sales by region\n1")
    first.run("2")
    first.post("park")
    assert listed(client, "title", "?limit=1") == ["# Sales by region"]
    assert listed(client, "metadata", "?limit=1&offset=1") == [{"team": [1]}]
    renamed = client.patch(first.path, json={"title": "<b>Größe</b>"}).json()
    assert (renamed["parked"], renamed["created"]) == (True, first.state["created"])
    assert client.patch(second.path, json={"metadata": {}}).json()["title"] == "Given"
    assert client.get("/sessions?limit=1").json() == [renamed]
    assert client.get(first.path).json()["title"] == "<b>Größe</b>"


@pytest.mark.parametrize(
    "body",
    [
        '{"title": ""}',
        '{"title": "\\ud800"}',
        json.dumps({"title": "a" * 201}),
        '{"metadata": []}',
        '{"metadata": {"a": NaN}}',
        '{"metadata": {"a": "\\ud800"}}',
        json.dumps({"metadata": {"a": "a" * 20_000}}),
        '{"metadata": {"a": ' + "[" * 300 + "]" * 300 + "}}",
    ],
    ids=range(8),
)
def test_a_label_that_could_not_be_listed_is_refused(client, body):
    response = client.post("/sessions", content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == 422


def test_a_title_is_one_short_line_that_can_be_encoded():
    texts = [" \n", "a\r\nb", "a" * 81, "\udcff"]
    assert list(map(title_from, texts)) == [None, "a", "a" * 79 + "…", "?"]


def test_at_the_limit_the_longest_idle_session_is_parked_and_a_busy_one_never_is(client):
    first, second = Session(client), Session(client)
    second.run("x = 2"), first.run("x = 1")
    third = Session(client)
    assert listed(client, "parked", "?limit=3") == [False, False, True]
    with first.stream("cells", code=FOREVER) as one, third.stream("cells", code=FOREVER) as other:
        until(one, "execution_event"), until(other, "execution_event")
        assert [client.post("/sessions").status_code, client.get(second.path).status_code] == [429, 429]
        first.post("stop"), third.post("stop")
        list(one), list(other)
    assert [second.value("x"), first.value("x")] == ["2", "1"]


def test_a_deleted_file_stays_deleted_and_nothing_outside_the_folder_can_be(client, tmp_path):
    session = Session(client)
    files = f"{session.path}/files"
    (tmp_path / "outside").touch()
    client.put(f"{files}/d/a", content="a"), client.put(f"{files}/b", content="b")
    session.run(f"import os; os.symlink('b', 'link'); os.symlink('{tmp_path}', 'out')")
    session.post("checkpoints")
    paths = ["d/a", "link", "d/a", "d", "out/outside", "%2E%2E/session.json"]
    assert [client.delete(f"{files}/{path}").status_code for path in paths] == [204, 204, 404, 404, 404, 404]
    assert [event["path"] for event in session.history() if event["type"] == "file_deleted"] == paths[:2]
    session.post("checkpoints/1/restore")
    assert [file["path"] for file in client.get(files).json()] == ["b"]
    assert (tmp_path / "outside").exists()


def test_stored_sessions_are_listed_and_a_damaged_one_hides_no_other(tmp_path):
    for name in ("state-v1", "state-v1-with-users"):
        shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    (tmp_path / ("0" * 32)).mkdir()
    (tmp_path / ("0" * 32) / "session.json").write_text("[")
    with served(state_dir=tmp_path) as client:
        (old,), (new,) = client.get("/sessions").json(), client.get("/sessions?user=alice").json()
        assert (old["title"], old["created"][:19]) == ("What is the total?", "2026-12-26T11:29:43")
        assert client.patch(f"/sessions/{old['id']}", json={"title": "Old"}).json() == old | {"title": "Old"}
        assert (new["name"], new["title"], new["metadata"]) == ("chat-1", "Sales", {"team": "north"})


def test_only_a_retention_time_removes_a_session_and_never_one_that_runs(tmp_path):
    shutil.copytree(FIXTURES / "state-v1-with-users", tmp_path, dirs_exist_ok=True)
    with served(state_dir=tmp_path) as other:
        running = Session(other)
        for manifest in tmp_path.rglob("session.json"):
            os.utime(manifest, (0, 0))
        assert other.get("/options").json()["retention"] is None
        shutil.copytree(FIXTURES / "state-v1", tmp_path, dirs_exist_ok=True, copy_function=shutil.copy)
        with served(state_dir=tmp_path, web_limits=WebLimits(retention=timedelta(days=1))) as client:
            assert eventually(lambda: not list(tmp_path.glob("users/*/*")))
            assert len(listed(client, "id")) == 2
        assert running.value("1") == "1"


@needs_sandbox
def test_a_session_that_ran_in_a_sandbox_never_resumes_outside_one(tmp_path):
    (tmp_path / "private").touch()
    with served(state_dir=tmp_path / "state", sandbox=Sandbox()) as client:
        session = Session(client)
    with served(state_dir=tmp_path / "state") as session.client:
        assert session.value(f"import os; os.path.exists('{tmp_path}/private')") == "False"


@needs_sandbox
def test_a_server_without_a_state_folder_lists_its_running_sessions():
    with served(authenticate=user_of) as operator, connect(operator.base_url, "alice") as alice:
        session = Session(alice)
        assert (listed(alice, "id"), listed(operator, "id")) == ([session.state["id"]], [])


def test_a_deletion_follows_no_link_and_leaves_nothing_however_deep(tmp_path):
    (tmp_path / "outside").mkdir(0o500)
    folder = SessionFolder.create(tmp_path, "0" * 32)
    folder.journals.mkdir(parents=True)
    folder.files.mkdir()
    (folder.files / "link").symlink_to(tmp_path / "outside")
    for _ in range(sys.getrecursionlimit() + 1):
        (wrapper := folder.path / "wrapper").mkdir()
        folder.files.rename(wrapper / "inner").chmod(0o500)
        wrapper.rename(folder.files)
    folder.remove()
    assert (os.listdir(tmp_path), folder.journals.exists()) == (["outside"], False)
    assert stat.S_IMODE((tmp_path / "outside").stat().st_mode) == 0o500


def test_a_new_chat_gets_nothing_of_one_whose_deletion_was_cut_short(tmp_path):
    (tmp_path / ("0" * 32) / "files").mkdir(parents=True)
    assert os.listdir(SessionFolder.create(tmp_path, "0" * 32).path) == ["lock"]


def test_a_conversation_that_cannot_be_loaded_is_kept(tmp_path):
    with served(state_dir=tmp_path) as client:
        session = Session(client)
        session.post("park")
        folder = tmp_path / session.state["id"]
        (folder / "conversation.json").write_text("damaged")
        (problem,) = session.history()[-1]["problems"]
    (kept,) = folder.glob("conversation-*.json")
    assert kept.name in problem and kept.read_text() == "damaged"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only there does XDG_DATA_HOME name the data folder")
def test_the_command_keeps_sessions_in_the_data_folder_and_saves_them_when_its_terminal_closes(tmp_path):
    variables = {"LANGCODE_STATE_DIR": "", "XDG_DATA_HOME": str(tmp_path / "data")}
    with command(**variables) as (server, url), connect(url) as client:
        session = Session(client)
        session.run("x = 1; open('a', 'w').close()")
        os.killpg(server.pid, signal.SIGHUP)
        assert server.wait(60) == -signal.SIGHUP
    assert stat.S_IMODE((tmp_path / "data/langcode/sessions").stat().st_mode) == 0o700
    with command(**variables) as (_, url), connect(url) as session.client:
        assert listed(session.client, "id") == [session.state["id"]]
        assert session.value("import os; x, os.listdir()") == "(1, ['a'])"
    (tmp_path / "project").mkdir()
    with command("--cwd", tmp_path / "project", **variables) as (_, url), connect(url) as client:
        assert listed(client, "id") == []
