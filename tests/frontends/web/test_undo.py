"""Previews and restores through the API destroy nothing, and say how they went."""

import json
import socket

import pytest

from langcode.frontends.web._events import Restored
from langcode.models import ScriptedModel
from tests.frontends.serving import FOREVER, Session, command, connect, events_of, fenced, served, until
from tests.support.processes import eventually


def test_an_old_event_derives_whether_it_is_complete():
    old = {"type": "restored", "version": 1, "checkpoint": 1, "missing": {}, "uncopied": {}}
    assert Restored.model_validate(old | {"files_left": {}}).complete
    assert not Restored.model_validate_json(json.dumps(old | {"files_left": {"a": "it is open"}})).complete


def test_in_a_shared_folder_files_are_undone_and_another_sessions_work_stays(tmp_path):
    (price := tmp_path / "price").write_text("100")
    double = "n = int(open('price').read()); print(2 * n, end='', file=open('price', 'w'))"
    with served(cwd=tmp_path, model=ScriptedModel([fenced(f"{double}\n1 / 0"), fenced(double)])) as client:
        mine, theirs = Session(client), Session(client)
        saved = mine.post("checkpoints").json()
        assert saved["covers_files"] and mine.ask("Double it.")[-1]["success"] and price.read_text() == "200"
        for route in ("preview", "cells"):
            code = f"import os, time; open('made', 'w').close()\nwhile not os.path.exists('{route}'): time.sleep(0.01)"
            with mine.stream(route, code=code) as events:
                assert eventually((tmp_path / "made").exists)
                theirs.run(f"open('{route}-by-cell', 'w').close()")
                client.put(f"{theirs.path}/files/{route}", content="uploaded")
                assert until(events, "cell_finished")[-1]["status"] == "ok"
        assert mine.post(f"checkpoints/{saved['checkpoint']}/restore").status_code == 204
        assert mine.history()[-1]["complete"] and price.read_text() == "100"
    left = sorted(path.name for path in tmp_path.iterdir())
    assert left == ["cells", "cells-by-cell", "preview", "preview-by-cell", "price"]


def test_a_file_that_the_client_replaced_or_deleted_is_not_reported_unless_something_else_changed_it(
    tmp_path,
):
    names = ("replaced", "deleted", "edited", "reverted")
    with served(cwd=tmp_path) as client:
        session = Session(client)
        session.post("checkpoints")
        for name in names:
            client.put(f"{session.path}/files/{name}", content="first")
        session.run("print('kept', file=open('reverted', 'w'))")
        session.post("checkpoints")
        session.run(f"for name in {names}: print('cell', file=open(name, 'w'))")
        client.put(f"{session.path}/files/replaced", content="second")
        client.delete(f"{session.path}/files/deleted")
        client.put(f"{session.path}/files/edited", content="second")
        (tmp_path / "edited").write_text("someone else's")
        (tmp_path / "reverted").write_text("first")
        report = session.post("checkpoints/2/restore").json()
    assert sorted(report["files_left"]) == ["edited", "reverted"]
    assert (tmp_path / "replaced").read_text() == "second"


def test_a_server_that_is_killed_in_a_preview_gives_the_file_back(tmp_path):
    (only := tmp_path / "only.csv").write_text("a\n")
    with (
        command("--cwd", tmp_path) as (server, url),
        connect(url) as client,
        Session(client).stream("preview", code=f"import os; os.remove('only.csv')\n{FOREVER}"),
    ):
        assert eventually(lambda: not only.exists())
        server.kill()
    assert eventually(lambda: only.exists() and only.read_text() == "a\n")


def test_a_preview_is_refused_the_network_unless_forced_and_what_remains_is_told():
    with served() as client, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        session = Session(client)
        code = f"import socket; socket.create_connection({listener.getsockname()}).close()"
        refused = list(events_of(session.post("preview", code=code)))[-1]
        assert refused["refused"] and refused["report"]["complete"]
        with pytest.raises(BlockingIOError):
            listener.accept()
        forced = list(events_of(session.post("preview", code=code, force=True)))[-1]
        assert (forced["status"], forced["refused"], forced["report"]["complete"]) == ("ok", False, False)
        discarded = client.delete(f"{session.path}/preview")
        assert (discarded.status_code, discarded.json()) == (200, forced["report"])
        session.post("checkpoints")
        session.run(code)
        restored = session.post("checkpoints/1/restore")
        assert (restored.status_code, restored.json()["complete"]) == (200, False)
        cells = client.get(f"{session.path}/notebook").json()["cells"]
    assert [cell["cell_type"] for cell in cells] == ["markdown"] * 2
    assert all("not fully undone" in cell["source"] and "127.0.0.1" in cell["source"] for cell in cells)


def test_a_preview_that_names_a_connection_to_a_server_does_not_run_unless_forced():
    with served() as client, socket.create_server(("127.0.0.1", 0)) as listener:
        session = Session(client)
        session.run(f"import socket; server = socket.create_connection({listener.getsockname()})")
        code = "server.sendall(b'DELETE')"
        refused = list(events_of(session.post("preview", code=code)))[-1]
        assert (refused["type"], refused["refused"]) == ("failed", True)
        forced = list(events_of(session.post("preview", code=code, force=True)))[-1]
        assert (forced["status"], forced["report"]["complete"]) == ("ok", False)
        with listener.accept()[0] as connection:
            assert connection.recv(99) == b"DELETE"


def test_parking_keeps_duckdb_tables_and_a_variable_whose_module_is_missing(tmp_path):
    with served(state_dir=tmp_path) as client:
        session = Session(client)
        folder = tmp_path / session.state["id"]
        (module := folder / "files/shapes.py").write_text("class Square: pass")
        session.run(
            "import duckdb, shapes; duckdb.sql('create table t as select 7'); square = shapes.Square()"
        )
        session.post("park")
        saved = (folder / "variables.state").read_bytes()
        module.unlink()
        resumed = session.history()[-1]
        assert "square" in resumed["missing"] and "variables.kept-1.state" in resumed["problems"][0]
        assert session.value("duckdb.sql('from t').fetchall()") == "[(7,)]"
        session.post("park")
    assert (folder / "variables.kept-1.state").read_bytes() == saved
