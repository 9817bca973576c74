import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

import httpx2
import jsonschema
import psutil
import pytest
from fastapi import FastAPI

from langcode.errors import ModelError, UsageError
from langcode.frontends.web import WebLimits, create_app
from langcode.models import ScriptedModel
from tests.frontends.serving import (
    FOREVER,
    TOKEN,
    Session,
    connect,
    events_of,
    fenced,
    printed,
    served,
    serving,
    types,
    until,
)
from tests.jupyter.conftest import kernelspecs  # noqa: F401

OPEN_ROUTES = ("/events.schema.json", "/health", "/ready")
OTHER_SITE = "https://ui.example"


@pytest.fixture(scope="module")
def client():
    with served(allowed_hosts=["kernels.example"], allowed_origins=[f"{OTHER_SITE}/"]) as client:
        yield client


@pytest.fixture
def session(client):
    session = Session(client)
    yield session
    client.delete(session.path)


def test_a_cell_streams_and_keeps_its_state(session):
    events = session.run("x = input()\nprint('one\\n\\ndata: two\\u2028\\udcff')", stdin="typed")
    assert types(events)[0] == "cell_started"
    assert [event["id"] for event in events] == list(range(1, len(events) + 1))
    assert "one\n\ndata: two\u2028" in printed(events)
    assert session.run("x")[-1]["text"] == "'typed'"
    failed = session.run("1 / 0")[-1]
    assert (failed["status"], failed["exception"]["name"]) == ("error", "ZeroDivisionError")


def test_sessions_have_their_own_variables_and_folder(client, session):
    other = Session(client)
    session.run("x = 1; open('mine', 'w').close()")
    assert other.run("import os; 'x' in dir(), os.listdir()")[-1]["text"] == "(False, [])"


def test_closing_ends_the_kernel_and_its_streams(client, session):
    kernel = psutil.Process(int(session.run("import os; os.getpid()")[-1]["text"]))
    with session.stream("events") as everything, session.stream("cells", code=FOREVER) as events:
        until(events, "execution_event")
        assert client.delete(session.path).status_code == 204
        assert list(events)[-1]["status"] == "stopped"
        assert list(everything)[-1]["reason"] == "requested"
    kernel.wait(30)
    assert client.get(session.path).status_code == 404


def test_a_busy_session_refuses_more_until_it_is_stopped(session):
    with session.stream("cells", code=f"x = 1\n{FOREVER}") as events:
        until(events, "execution_event")
        assert session.post("cells", code="x = 2").status_code == 409
        assert session.post("checkpoints").status_code == 409
        assert session.post("stop").status_code == 204
        assert list(events)[-1]["status"] == "stopped"
    assert session.run("x")[-1]["text"] == "1"


def test_restart_stops_the_running_cell(session):
    with session.stream("cells", code=f"x = 1\n{FOREVER}") as events:
        until(events, "execution_event")
        assert session.post("restart").status_code == 204
        assert list(events)[-1]["status"] == "stopped"
    assert session.run("'x' in dir()")[-1]["text"] == "False"


def test_a_client_can_shorten_the_timeout_but_not_lengthen_it():
    with served(timeout=300) as client:
        session = Session(client)
        assert "after 100 ms" in session.run(FOREVER, timeout=100)[-1]["text"]
        assert "after 300 ms" in session.run(FOREVER, timeout=1e9)[-1]["text"]


def test_checkpoint_and_restore(client, session):
    session.run("x = 1")
    number = session.post("checkpoints").json()["checkpoint"]
    assert session.run("import os; os._exit(3)")[-1]["state_lost"]
    assert session.post(f"checkpoints/{number}/restore").status_code == 204
    assert session.run("x")[-1]["text"] == "1"
    assert client.get(session.path).json()["checkpoints"] == [number]
    assert client.delete(f"{session.path}/checkpoints/{number}").status_code == 204
    assert session.post(f"checkpoints/{number}/restore").status_code == 404


@pytest.mark.parametrize("route", ["events", "cells"])
def test_reconnecting_misses_nothing_and_runs_nothing_twice(session, tmp_path, route):
    os.mkfifo(gate := tmp_path / "gate")
    code = f"runs = globals().get('runs', 0) + 1\nprint(0, flush=True)\nopen('{gate}').read()\n"
    code += "for n in range(1, 200): print(n, flush=True)"
    with session.stream("cells", code=code) as events:
        seen = until(events, "execution_event")
    gate.write_text("go")
    with session.stream(route, seen[-1]["id"], **({"code": code} if route == "cells" else {})) as events:
        seen += until(events, "cell_finished")
    assert printed(seen).split() == [str(n) for n in range(200)]
    assert [event["id"] for event in seen] == list(range(1, len(seen) + 1))
    assert session.run("runs")[-1]["text"] == "1"
    with session.stream("cells", 1, code=code) as events:
        assert list(events) == seen[1:]
    with session.stream("cells", seen[-1]["id"], code=code) as events:
        assert list(events) == []


def test_past_the_window_a_client_is_told_of_the_gap():
    with served(web_limits=WebLimits(replay_bytes=20_000)) as client:
        session = Session(client)
        first = session.run("1")[-1]["id"]
        last = session.run("for n in range(300): display(n)")[-1]["id"]
        with session.stream("events", 1) as events:
            gap, *rest = until(events, "cell_finished")
        assert (gap["type"], gap["missed"]) == ("gap", rest[0]["id"] - 2)
        assert [event["id"] for event in [gap, *rest]] == list(range(gap["id"], last + 1))
        assert sum(len(json.dumps(event)) for event in rest) > 18_000
        with session.stream("cells", 1, code="1") as events:  # And it is not given a later cell's events.
            assert [(event["type"], event["id"]) for event in events] == [("gap", first)]


def test_the_history_keeps_every_step_and_says_which_output_it_lacks():
    with served(web_limits=WebLimits(replay_bytes=20_000, history_bytes=50_000)) as client:
        session = Session(client)
        codes = ["print('early')", *["for n in range(300): display(n)"] * 3, "print('late')"]
        for code in codes:
            session.run(code)
        events = session.history()
    assert [event["code"] for event in events if event["type"] == "cell_started"] == codes
    assert types(events).count("cell_finished") == len(codes)
    assert printed(events) == "early\n"
    assert sum(event.get("missed", 1) for event in events) == events[-1]["id"]
    assert [event["content"] for event in events if event.get("data")].count("299") == 3


def test_a_stalled_client_holds_up_nobody_and_loses_its_stream():
    with served(web_limits=WebLimits(streams=2, stall=2000, replay_bytes=1 << 20)) as client:
        session = Session(client)
        with socket.socket() as stalled:
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            stalled.connect(("127.0.0.1", client.base_url.port))
            target = f"{session.path}/events?read_token={session.state['read_token']}"
            stalled.sendall(f"GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            assert stalled.recv(12) == b"HTTP/1.1 200"
            with session.stream("events"):
                assert session.post("cells", code="1").status_code == 429
            code = "import time\nfor _ in range(100): print('x' * 100_000, flush=True); time.sleep(0.005)"
            while (response := session.post("cells", code=code)).status_code == 429:
                pass
            last = list(events_of(response))[-1]
            assert last["status"] == "ok"
            with session.stream("events", last["id"]):  # The other place is free once the stalled one is out.
                while session.post("cells", code="1").status_code == 429:
                    pass


def test_many_sessions_at_once_lose_and_misorder_nothing(client):
    def work(name):
        session = Session(client)
        events = session.run(f"for n in range(300): print({name}, n, flush=True)")
        client.delete(session.path)
        return printed(events) == "".join(f"{name} {n}\n" for n in range(300))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))


def test_the_agents_events_fit_the_published_schema_and_the_stored_ones():
    answers = [fenced("x = 1\nx.nope"), fenced("x = 2\nprint(x)"), "It is 2.", ModelError("No more.")]
    with served(model=ScriptedModel(answers)) as client:
        session = Session(client)
        session.post("checkpoints")
        run = session.ask("Set x.", tests="assert x == 2")
        assert [e["rolled_back"] for e in run if e["type"] == "attempt_finished"] == [True, False]
        assert run[-1]["solution"]["code"] == "x = 2\nprint(x)"
        assert session.ask("What is x?", mode="chat")[-1]["answer"] == "It is 2."
        assert session.ask("Again?")[-1]["message"] == "No more."
        session.run("1 / 0")
        client.put(f"{session.path}/files/a.txt", content="a")
        session.post("preview", code="x = 3")
        session.post("checkpoints/1/restore")
        session.post("restart")
        with session.stream("events") as stream:
            client.delete(session.path)
            events = list(stream)
        schema, api = client.get("/events.schema.json").json(), client.get("/openapi.json").json()
    fixtures = sorted((Path(__file__).parents[1] / "fixtures").glob("events-*.jsonl"))
    stored = [json.loads(line) for path in fixtures for line in path.read_text().splitlines()]
    assert all(datetime.fromisoformat(event["time"]).tzinfo for event in events)
    validator = jsonschema.Draft202012Validator(schema)
    for event in events + stored:
        validator.validate(event)
    assert len(set(types(stored))) == len(schema["oneOf"])
    of_chats = {"review_started", "approval_requested", "messages_dropped"}
    assert set(types(events)) == set(types(stored)) - {"gap", "parked", "resumed", "file_deleted", *of_chats}
    assert not validator.is_valid({"type": "execution_event", "version": 1})
    jsonschema.validate(events[-1], {"$ref": "#/components/schemas/Event", **api})
    assert (
        "text/event-stream"
        in api["paths"]["/sessions/{session_id}/cells"]["post"]["responses"]["200"]["content"]
    )


def test_restore_takes_the_conversation_back_too():
    model = ScriptedModel([fenced("kept = 1"), fenced("undone = 1"), fenced("pass")])
    with served(model=model) as client:
        session = Session(client)
        session.ask("First question")
        session.post("checkpoints")
        session.ask("Second question")
        session.post("checkpoints/1/restore")
        session.ask("Third question")
    prompt = str(model.requests[-1].messages)
    assert "First question" in prompt
    assert "Second question" not in prompt
    assert "undone" not in prompt


def test_stop_ends_a_question_while_the_model_thinks_and_a_hosts_error_stays_private(caplog):
    asked, done = threading.Event(), threading.Event()

    def model(messages):
        if asked.is_set():
            raise RuntimeError("the host's secret")
        asked.set()
        done.wait(60)

    with served(model=model) as client:
        session = Session(client)
        with session.stream("questions", question="Think.") as events:
            assert asked.wait(60)
            session.post("stop")
            assert list(events)[-1]["stop_reason"] == "stopped"
        done.set()
        failed = session.ask("Fail.")[-1]
    assert failed["error"] == "RuntimeError"
    assert "secret" not in failed["message"]
    assert "the host's secret" in caplog.text


def test_every_route_of_a_session_needs_the_token(client, session):
    paths = client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths if path not in OPEN_ROUTES for method in paths[path]]
    assert len(routes) >= 23
    for method, path in routes:
        path = path.format(session_id=session.state["id"], checkpoint=1, path="a", chat_id="a")
        for header in [b"", b"Bearer wrong", TOKEN.encode(), "Bearer é".encode()]:
            response = client.request(method, path, headers={"Authorization": header}, content="{")
            assert response.status_code == 401, (method, path, header)


def test_a_read_token_opens_its_own_sessions_events_alone(client, session):
    other = Session(client)
    session.run("1")
    key = {
        "params": {"read_token": session.state["read_token"], "after": 1},
        "headers": {"Authorization": ""},
    }
    with client.stream("GET", f"{session.path}/events", **key) as response:
        assert next(events_of(response))["id"] == 2
    assert client.get(f"{other.path}/events", **key).status_code == 401
    assert client.get(session.path, **key).status_code == 401
    assert client.post(f"{session.path}/cells", json={"code": "1"}, **key).status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "Kernels.Example"}, 200),
        ({"Host": "kernels.example", "Origin": "https://kernels.example"}, 200),
        ({"Origin": OTHER_SITE}, 200),
        ({"Host": "elsewhere.example"}, 403),
        ({"Host": "localhost.elsewhere.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin(client, headers, status):
    assert client.get("/events.schema.json", headers=headers).status_code == status


def test_probes_need_neither_the_token_nor_a_known_host(client):
    for path in ("/health", "/ready"):
        assert client.get(path, headers={"Authorization": "", "Host": "pod.example"}).json() == {
            "status": "ok"
        }


def test_an_allowed_site_passes_its_preflight(client):
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    response = client.options("/sessions", headers={"Origin": OTHER_SITE, **asked})
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, OTHER_SITE)


def test_bad_requests_say_why_and_run_nothing(client, session):
    as_json = {"Content-Type": "application/json"}
    for path, request, reason in [
        ("cells", {"json": {"cod": "1"}}, "body.code: Field required"),
        ("cells", {"json": {"code": "1", "timeout": 0}}, "body.timeout"),
        ("cells", {"content": '{"code": "1", "timeout": NaN}', "headers": as_json}, "body.timeout"),
        ("cells", {"content": "{", "headers": as_json}, "JSON"),
        ("cells", {"data": {"code": "1"}}, "Content-Type"),
        ("cells", {"json": {"code": "1"}, "headers": {"Last-Event-ID": "soon"}}, "last-event-id"),
        ("cells", {"json": {"code": "1"}, "headers": {"Last-Event-ID": "99"}}, "last is 0"),
        ("questions", {"json": {"question": " "}}, "empty"),
        ("questions", {"json": {"question": "?", "mode": "chat", "tests": "assert 1"}}, "tests"),
    ]:
        response = client.post(f"{session.path}/{path}", **request)
        assert response.status_code == 422
        assert reason in response.json()["detail"]
    assert client.get(session.path).json()["last_event_id"] == 0


def test_limits_on_sessions_checkpoints_and_requests():
    with served(web_limits=WebLimits(sessions=2, checkpoints=1, request_bytes=100)) as client:
        with ThreadPoolExecutor(5) as threads:
            replies = sorted(threads.map(client.post, ["/sessions"] * 5), key=lambda reply: reply.status_code)
        assert [reply.status_code for reply in replies] == [201, 201, 429, 429, 429]
        client.delete(f"/sessions/{replies[0].json()['id']}")
        session = Session(client)
        assert [session.post("checkpoints").status_code for _ in range(2)] == [201, 429]
        assert session.post("cells", code="1" * 100).status_code == 413
        assert client.post(f"{session.path}/cells", content=iter([b" " * 60] * 2)).status_code == 413


def test_a_session_is_closed_when_idle_but_not_while_it_runs():
    with served(web_limits=WebLimits(idle=timedelta(seconds=1.5))) as client:
        session = Session(client)
        with session.stream("events") as events:
            assert session.run("import time; time.sleep(1.7)")[-1]["status"] == "ok"
            assert list(events)[-1]["reason"] == "idle"
        assert client.get(session.path).status_code == 404


def test_a_kernel_that_cannot_start_is_reported_and_takes_no_place():
    with served(preload=["no_such_module"], web_limits=WebLimits(sessions=1)) as client:
        for _ in range(2):
            response = client.post("/sessions")
            assert response.status_code == 503
            assert "no_such_module" in response.json()["detail"]


@pytest.mark.slow
def test_what_the_page_asks_for_works_on_a_kernel_that_is_not_python(kernelspecs):  # noqa: F811
    with served(kernel_name="bash") as client:
        session = Session(client, recover=True, track_files=True)
        assert session.post("checkpoints").status_code == 409
        assert session.run("echo $((6 * 7))", changes=True)[-1]["text"].startswith("42")


def test_mounted_in_another_app():
    kernels = create_app(TOKEN)
    outer = FastAPI(lifespan=kernels.router.lifespan_context)
    outer.mount("/kernels", kernels)
    with serving(outer) as url, connect(f"{url}/kernels") as client:
        kernel = psutil.Process(int(Session(client).run("import os; os.getpid()")[-1]["text"]))
        assert client.get("/openapi.json").json()["servers"] == [{"url": "/kernels"}]
    kernel.wait(30)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"token": ""}, "token"),
        ({"token": None}, "token"),
        ({"allowed_origins": ["*"]}, "allowed_origins"),
        ({"allowed_hosts": ["https://a.example"]}, "allowed_hosts"),
        ({"agent_options": {"max_attempts": 0}}, "max_attempts"),
        ({"cwd": ".", "state_dir": "sessions"}, "inside the working folder"),
        ({"state_dir": f"{__file__}/sessions"}, "cannot be made"),
    ],
)
def test_bad_options_fail_at_once(options, reason):
    with pytest.raises(UsageError, match=reason):
        create_app(**{"token": TOKEN, **options})


@pytest.mark.slow
def test_the_command_listens_on_loopback_and_stops_with_streams_open(tmp_path):
    (tmp_path / "data.txt").touch()
    command = [sys.executable, "-m", "langcode", "serve", "--temporary", "--cwd", tmp_path, "--port"]
    with subprocess.Popen(
        [*command, "0"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url, _, token = server.stdout.readline().strip().partition("#token=")
            listening = [
                each for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"
            ]
            assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
            second = subprocess.run([*command, str(httpx2.URL(url).port)], capture_output=True, text=True)
            assert (second.returncode, "--port" in second.stderr) == (2, True)
            with connect(url) as client:
                client.headers["Authorization"] = f"Bearer {token}"
                session = Session(client)
                assert session.run("import os; os.listdir()")[-1]["text"] == "['data.txt']"
                with session.stream("cells", code=FOREVER) as events:
                    until(events, "execution_event")
                    server.send_signal(signal.SIGINT)
                    assert "Traceback" not in server.communicate(timeout=60)[1]
            assert server.returncode == 130
        finally:
            server.kill()
