"""Several workers on one state folder: each answers any request, whichever of them runs the session."""

import contextlib
import json
import os
import shutil
import socket
import stat
import subprocess
import sys

import httpx2
import pytest
from fastapi import FastAPI

from langcode.errors import UsageError
from langcode.frontends.web import WebLimits, _forwarding, create_app
from langcode.frontends.web._chat import attendance
from langcode.frontends.web._session_folder import SessionFolder
from tests.frontends.serving import (
    AUTH,
    FOREVER,
    TOKEN,
    Session,
    command,
    connect,
    fenced,
    needs_sandbox,
    printed,
    served,
    serving,
    types,
    until,
)
from tests.frontends.web.chatting import Director, Page, until_output
from tests.support.processes import eventually

MODEL = Director()
ORIGIN = "https://app.example.com"
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log {folder}/errors;
events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    upstream workers {{ server {0}; server {1}; }}
    server {{
        listen unix:{folder}/socket;
        location / {{ proxy_pass http://workers; proxy_http_version 1.1; proxy_set_header Host $http_host; }}
    }}
}}
"""


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def workers(state_dir):
    options = {
        "state_dir": state_dir,
        "allowed_origins": [ORIGIN],
        "web_limits": WebLimits(file_bytes=4 << 20),
    }
    with served(model=MODEL, **options) as holder, served(**options) as other:
        yield holder, other


@pytest.fixture(scope="module")
def session(workers):
    """A session that the first worker runs, and whose requests go to the second."""
    session = Session(workers[0])
    session.client = workers[1]
    return session


def test_a_stream_is_live_and_can_be_stopped_and_resumed_through_another_worker(workers, session):
    with session.stream("cells", code=f"runs = globals().get('runs', 0) + 1\n{FOREVER}") as events:
        heard = until(events, "execution_event")
    assert session.post("cells", code="1").status_code == 409
    with session.stream("cells", after=heard[-1]["id"], code="runs += 1") as events:
        assert session.post("stop").status_code == 204
        assert list(events)[-1]["status"] == "stopped"
    assert session.value("runs") == "1"
    assert workers[0].get(session.path).json() == workers[1].get(session.path).json()


@pytest.mark.parametrize("path", ["/ai-sdk", "/ag-ui"])
def test_a_chat_that_the_body_names_is_passed_on_and_stops_when_its_page_leaves(
    workers, session, path, monkeypatch
):
    monkeypatch.setattr(attendance, "RECONNECT_SECONDS", 0.3)
    page, before = Page(workers[1], path, session.state["id"]), session.client.get(session.path).json()
    with session.stream("events", after=before["last_event_id"]) as events:
        with page.saying(MODEL.ask(fenced(FOREVER))) as frames:
            until_output(frames)
        assert until(events, "run_finished")[-1]["stop_reason"] == "stopped"


def test_another_worker_lists_when_a_session_last_ran(workers, session):
    def listed(client):
        return next(each for each in client.get("/sessions").json() if each["id"] == session.state["id"])

    session.run("1")
    before = listed(workers[1])["updated"]
    session.run("2")
    assert before < listed(workers[1])["updated"] == listed(workers[0])["updated"]


def test_files_and_headers_pass_both_ways(session):
    content, path = os.urandom(3 << 20), f"{session.path}/files/été%3F.bin"
    assert session.client.put(path, content=content).status_code == 204
    response = session.client.get(path, headers={"Origin": ORIGIN})
    assert (response.content, response.headers["Content-Security-Policy"]) == (content, "sandbox")
    assert response.headers["Access-Control-Allow-Origin"] == ORIGIN
    assert session.client.get(path, headers={"Range": "bytes=2-4"}).content == content[2:5]
    assert session.client.put(path, content=iter([content, content])).status_code == 413
    assert session.client.get(path).content == content


def test_the_read_token_works_and_a_client_that_leaves_frees_its_stream(session):
    session.run("1")
    url = f"{session.client.base_url}{session.path}/events?read_token={session.state['read_token']}"
    for _ in range(WebLimits.streams + 4):
        with httpx2.stream("GET", url, trust_env=False, verify=False) as response:
            assert next(response.iter_lines()) == "id: 1"


def test_the_private_address_is_only_for_those_who_can_read_the_state_folder(state_dir, session):
    address = json.loads((state_dir / session.state["id"] / "worker.json").read_text())
    assert stat.S_IMODE((state_dir / "workers").stat().st_mode) == 0o700
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(state_dir / address["socket"]))
        connection.sendall(b"0" * len(address["secret"]))
        assert connection.recv(100) == b""


def test_a_locked_session_whose_worker_cannot_be_reached_is_left_alone(state_dir, workers, monkeypatch):
    session = Session(workers[0])
    session.post("park")
    folder = SessionFolder.find(state_dir, session.state["id"])
    folder.lock()
    monkeypatch.setattr(_forwarding, "_REACH_SECONDS", 0.1)
    refusal = session.post("cells", code="ran = True")
    assert (refusal.status_code, "worker_host" in refusal.text) == (503, True)
    folder.unlock()
    assert session.value("'ran' in dir()") == "False"


@pytest.mark.parametrize(
    ("name", "worker_host"), [("short", "127.0.0.1"), pytest.param("long" * 30, None, marks=pytest.mark.slow)]
)
def test_a_port_is_used_if_a_host_is_named_or_there_can_be_no_socket(tmp_path, name, worker_host):
    options = {"state_dir": tmp_path / name, "worker_host": worker_host}
    with served(**options) as holder, served(**options) as other:
        session = Session(holder)
        session.client = other
        assert session.value("6 * 7") == "42"
        assert json.loads((tmp_path / name / session.state["id"] / "worker.json").read_text())["port"]
        assert other.delete(session.path).status_code == 204


def test_a_worker_host_that_others_could_not_use_is_refused(tmp_path):
    with pytest.raises(UsageError, match="needs a state_dir"):
        create_app(TOKEN, worker_host="127.0.0.1")
    with pytest.raises(UsageError, match="by which other machines reach"):
        create_app(TOKEN, state_dir=tmp_path, worker_host="0.0.0.0")


@needs_sandbox
def test_a_mounted_app_knows_the_caller_by_what_the_outer_app_found(tmp_path):
    def outer_app():
        kernels = create_app(TOKEN, state_dir=tmp_path, authenticate=lambda request: request.state.user)
        app = FastAPI(lifespan=kernels.router.lifespan_context)
        app.mount("/kernels", kernels)

        @app.middleware("http")
        async def sign_in(request, call_next):
            request.state.user = request.headers.get("x-user")
            return await call_next(request)

        return app

    with contextlib.ExitStack() as stack:
        holder, other = (
            stack.enter_context(
                httpx2.Client(
                    base_url=f"{url}/kernels", headers={"x-user": "ann"}, timeout=60, trust_env=False
                )
            )
            for url in [stack.enter_context(serving(outer_app())) for _ in range(2)]
        )
        session = Session(holder)
        session.client = other
        assert session.value("6 * 7") == "42"
        assert other.get(session.path, headers={"x-user": "bob"}).status_code == 404
        assert other.get(session.path, headers={"x-user": "", "langcode.caller": "ann"}).status_code == 401


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")
def test_behind_nginx_a_worker_is_killed_and_nothing_runs_twice(tmp_path_factory):
    state_dir, folder = tmp_path_factory.mktemp("state"), tmp_path_factory.mktemp("nginx")
    with contextlib.ExitStack() as stack:
        (doomed, doomed_url), (_, other_url) = (
            stack.enter_context(command("--state-dir", state_dir)) for _ in range(2)
        )
        addresses = [url.split("/")[2] for url in (doomed_url, other_url)]
        (folder / "conf").write_text(NGINX.format(*addresses, folder=folder))
        nginx = stack.enter_context(
            subprocess.Popen(["nginx", "-e", folder / "errors", "-c", folder / "conf"])
        )
        stack.callback(nginx.kill)
        assert eventually((folder / "pid").exists)
        transport = httpx2.HTTPTransport(uds=str(folder / "socket"))
        proxy = stack.enter_context(
            httpx2.Client(base_url="http://localhost", headers=AUTH, transport=transport, timeout=60)
        )
        session = Session(stack.enter_context(connect(doomed_url)))
        session.client = proxy
        note = "print(1, file=open('runs', 'a'), flush=True)\n"
        for number in range(3):  # Each pair of requests reaches both workers.
            assert proxy.put(f"{session.path}/files/{number}", content="data").status_code == 204
            assert printed(session.run(f"{note}print(open('{number}').read())")) == "data\n"
            assert proxy.get(session.path).status_code == 200

        session.client = other = stack.enter_context(connect(other_url))
        with session.stream("cells", code=note + FOREVER) as events:
            until(events, "execution_event")
            doomed.kill()
            with pytest.raises(httpx2.RemoteProtocolError):
                list(events)
        doomed.wait()
        session.client = proxy
        assert [proxy.get(f"{session.path}/files/runs").text for _ in range(4)] == ["1\n" * 4] * 4
        assert types(session.history())[-3:] == ["cell_started", "failed", "resumed"]
        assert other.get(session.path).status_code == 200


@pytest.mark.slow
def test_a_worker_that_shuts_down_finishes_the_streams_that_were_passed_on(tmp_path):
    with (
        command("--state-dir", tmp_path, "--grace", "100ms") as (server, url),
        connect(url) as holder,
        served(state_dir=tmp_path) as other,
    ):
        session = Session(holder)
        session.client = other
        with (
            session.stream("events") as everything,
            session.stream("cells", code=f"x = 1\n{FOREVER}") as events,
        ):
            until(events, "execution_event")
            server.terminate()
            assert (list(events)[-1]["status"], list(everything)[-1]["type"]) == ("stopped", "parked")
        assert session.value("x") == "1"


@pytest.mark.slow
def test_a_request_whose_worker_dies_before_it_answers_is_not_sent_again(tmp_path):
    with (
        command("--state-dir", tmp_path) as (server, url),
        connect(url) as holder,
        served(state_dir=tmp_path) as other,
    ):
        session = Session(holder)
        # Saving this variable kills the server.
        session.run(
            "import os\n"
            "class Fatal:\n"
            "    def __reduce__(self):\n"
            "        print(1, file=open('runs', 'a'), flush=True)\n"
            f"        os.kill({server.pid}, 9); __import__('threading').Event().wait()\n"
            "fatal = Fatal()"
        )
        session.client = other
        answer = session.post("park")
        assert (answer.status_code, "not sent again" in answer.text) == (502, True)
        assert other.get(f"{session.path}/files/runs").text == "1\n"


@pytest.mark.slow
def test_uvicorn_with_two_workers(tmp_path):
    (tmp_path / "site_app.py").write_text(
        "import os\n"
        "from langcode.frontends.web import create_app\n"
        f"app = create_app({TOKEN!r}, state_dir={str(tmp_path / 'state')!r})\n"
        "app.get('/pid')(lambda: os.getpid())\n"
    )
    arguments = ["site_app:app", f"--app-dir={tmp_path}", f"--uds={tmp_path}/s", "--workers=2"]
    arguments += ["--timeout-keep-alive=60", "--no-access-log"]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            subprocess.Popen([sys.executable, "-m", "uvicorn", *arguments], stderr=subprocess.PIPE)
        )
        stack.callback(server.terminate)
        starts = (line for line in server.stderr if b"startup complete" in line)
        next(starts), next(starts)
        clients = {}

        def has_reached_both():
            transport = httpx2.HTTPTransport(uds=f"{tmp_path}/s")
            client = httpx2.Client(base_url="http://localhost", headers=AUTH, transport=transport, timeout=60)
            clients[stack.enter_context(client).get("/pid").json()] = client
            return len(clients) == 2

        assert eventually(has_reached_both)
        first, second = clients.values()
        session = Session(first)
        session.run("x = 6")
        session.client = second
        assert session.value("x * 7") == "42"
