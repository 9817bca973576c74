"""A server with `authenticate`: who may do what, and what each user's kernels start with."""

import sys
import tempfile
import uuid
from pathlib import Path
from urllib.parse import quote

import pytest
from fastapi.testclient import TestClient

from langcode.errors import UsageError
from langcode.frontends.web import SessionSetup, create_app
from langcode.jupyter import Sandbox
from tests.frontends.serving import (
    FOREVER,
    TOKEN,
    Session,
    command,
    connect,
    events_of,
    fenced,
    needs_sandbox,
    served,
    user_of,
)

pytestmark = needs_sandbox

OTHER_SITE = "https://ui.example"
OPEN_ROUTES = {"get /events.schema.json", "get /health", "get /ready"}
ROUTES_OF_NO_SESSION = {"get /sessions", "post /sessions", "get /options", "post /markdown"}
CHAT_ROUTES = {
    "post /ai-sdk": 200,
    "post /ag-ui": 200,
    "get /ai-sdk/{chat_id}/stream": 204,
    "post /ai-sdk/{chat_id}/stop": 204,
    "post /ag-ui/{chat_id}/stop": 204,
}
"""These find a session by a name. Each has its status for a name that the caller has not used."""
SETUP_CODE = """
import sqlite3
db = sqlite3.connect(":memory:", check_same_thread=False)  # code-secret
class Client:
    key, calls = None, 0
client = Client()
client.key = password
def fail():
    raise ValueError  # code-secret
"""


def model(messages):
    question = messages[-1]["content"]
    if "How many rows?" in question:
        return fenced("len(rows)")
    return fenced(FOREVER) if "Wait." in question else "Noted."


async def setup_for(user):
    if user == "raises":
        raise RuntimeError("the host's secret")
    if user == "fails":
        return SessionSetup(code="raise RuntimeError('the code-secret')")
    if user == "dana":
        variables = {"password": "variable-secret", "rows": [1], "region": "north"}
        return SessionSetup(variables, SETUP_CODE, {"DB_KEY": "environ-secret"})
    return None


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("users")


@pytest.fixture(scope="module")
def operator(state_dir):
    options = {"authenticate": user_of, "setup": setup_for, "allowed_origins": [OTHER_SITE]}
    with served(state_dir=state_dir, model=model, **options) as client:
        yield client


@pytest.fixture(scope="module")
def sign_in(operator):
    clients = []
    yield lambda user: clients.append(connect(operator.base_url, user)) or clients[-1]
    for client in clients:
        client.close()


@pytest.fixture(scope="module")
def alices(sign_in):
    session = Session(sign_in("alice"), title="Alice's")
    session.client.put(f"{session.path}/files/a", content="hers")
    session.run("x = 'hers'")
    session.post("checkpoints")
    return session


@pytest.fixture(scope="module")
def routes(operator):
    paths = operator.get("/openapi.json").json()["paths"]
    return {f"{method} {path}" for path in paths for method in paths[path]} - OPEN_ROUTES


def call(client, route, session_id, **request):
    method, path = route.split()
    names = {"session_id": session_id, "checkpoint": 1, "path": "a", "chat_id": session_id}
    return client.request(method, path.format(**names), **request)


def test_every_route_refuses_a_stranger(routes, sign_in, alices):
    stranger = sign_in("")
    for route in routes:
        assert call(stranger, route, alices.state["id"], content="{").status_code == 401, route


def test_on_every_route_another_users_session_is_like_one_that_does_not_exist(
    routes, operator, sign_in, alices
):
    bob, routes = sign_in("bob"), routes - ROUTES_OF_NO_SESSION - CHAT_ROUTES.keys()
    assert [route for route in routes if "{session_id}" not in route] == [], "Test these as the wrong user."
    absent, operators = bob.get(f"/sessions/{'0' * 64}"), Session(operator)
    for is_parked in (False, True):
        before = alices.client.get("/sessions").json()
        assert before[0]["parked"] == is_parked
        for route in routes:
            for session in (alices, operators):
                response = call(bob, route, session.state["id"], json={"code": "x = 'his'"})
                assert (response.status_code, response.text) == (404, absent.text), route
        assert alices.client.get("/sessions").json() == before
        alices.post("park")
    assert alices.value("x, open('a').read()") == "('hers', 'hers')"


def chat_request(name, text):
    """A body that both protocols accept."""
    message = {"id": text, "role": "user", "content": text, "parts": [{"type": "text", "text": text}]}
    return {"id": name, "threadId": name, "runId": text, "messages": [message]}


def test_the_name_or_the_id_of_another_users_chat_leads_only_to_ones_own(sign_in):
    frank, grace = sign_in("frank"), sign_in("grace")
    with frank.stream("POST", "/ai-sdk", json=chat_request("../chat", "Wait.")) as answer:
        lines = answer.iter_lines()
        assert any("tool-output" in line and "begun" in line for line in lines)
        (his,) = frank.get("/sessions").json()
        for name in (his["name"], his["id"]):
            for route in sorted(CHAT_ROUTES, key=CHAT_ROUTES.get, reverse=True):
                response = call(grace, route, quote(name, safe=""), json=chat_request(name, route))
                assert (response.status_code, "Wait." in response.text) == (CHAT_ROUTES[route], False), route
        assert frank.get("/sessions").json() == [his]
        assert frank.get(f"/sessions/{his['id']}").json()["busy"]
        frank.post(f"/ai-sdk/{his['id']}/stop")
        assert not frank.get(f"/sessions/{his['id']}").json()["busy"]
    hers = {each["name"]: each["id"] for each in grace.get("/sessions").json()}
    assert (hers.keys(), his["id"] in hers.values()) == ({"../chat", his["id"]}, False)


def test_a_user_lists_only_their_own_sessions_and_the_operator_anyones(operator, sign_in, alices):
    assert [each["title"] for each in alices.client.get("/sessions").json()] == ["Alice's"]
    assert sign_in("Alice").get("/sessions").json() == []
    assert [sign_in("bob").get(f"/sessions?user={user}").status_code for user in ("alice", "nobody")] == [
        403,
        403,
    ]
    assert "Alice's" not in operator.get("/sessions").text
    assert operator.get("/sessions?user=alice").json()[0]["id"] == alices.state["id"]
    assert operator.get(f"{alices.path}/files/a").text == "hers"


def test_a_kernel_is_sandboxed_and_sees_no_other_users_files(sign_in, alices, state_dir):
    carol = sign_in("../carol")
    assert carol.post("/sessions", json={"sandbox": False}).status_code == 403
    assert carol.post("/sessions", json={"network": True}).status_code == 403
    (hers,) = state_dir.glob(f"users/*/{alices.state['id']}/files/a")
    code = f"import os; os.path.exists('{hers}'), os.listdir('..'), 'DB_KEY' in os.environ"
    assert Session(carol).value(code) == "(False, ['files'], False)"


def test_a_read_token_opens_the_events_of_its_own_session_alone(sign_in, alices):
    nobody, key = sign_in(""), {"params": {"read_token": alices.state["read_token"]}}
    with nobody.stream("GET", f"{alices.path}/events", **key) as response:
        assert next(events_of(response))["type"] == "file_uploaded"
    assert nobody.get(f"{alices.path}/files/a", **key).status_code == 401
    assert sign_in("bob").get(f"{alices.path}/events", params={"read_token": "wrong"}).status_code == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Origin": OTHER_SITE}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Referer": f"{OTHER_SITE}/chat"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Referer": f"{OTHER_SITE}.example/"}, 403),
        ({"Origin": "https://elsewhere.example"}, 403),
    ],
)
def test_only_an_allowed_site_can_use_a_users_cookies(alices, headers, status):
    response = alices.client.get("/sessions", headers=headers)
    assert response.status_code == status
    assert status == 403 or response.headers["Cache-Control"] == "no-store"


def test_an_allowed_site_may_send_cookies_and_its_own_headers(sign_in):
    asked = {"Access-Control-Request-Method": "PATCH", "Access-Control-Request-Headers": "x-user"}
    response = sign_in("").options("/sessions", headers={"Origin": OTHER_SITE, **asked})
    assert (response.status_code, response.headers["Access-Control-Allow-Credentials"]) == (200, "true")


def test_only_an_id_signs_a_user_in():
    answers = [0, "a", uuid.uuid4(), None, False, "", True, object(), {"id": 1}]
    remaining = iter(answers)

    async def authenticate(request):
        return next(remaining)

    app = create_app(TOKEN, authenticate=authenticate)
    with TestClient(app, "http://localhost", raise_server_exceptions=False) as client:
        assert [client.get("/sessions").status_code for _ in answers] == [200] * 3 + [401] * 3 + [500] * 3


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cwd": "."}, "one folder"),
        ({"url": "http://localhost:1"}, "share its files"),
        ({"inherit_environ": True}, "secrets"),
        ({"sandbox": Sandbox(write=["/srv/out"])}, "share those files"),
        ({"sandbox": Sandbox(network=True)}, "reach each other"),
        ({"sandbox": Sandbox(read=["/srv"]), "state_dir": "/srv/sessions"}, "state folder"),
        ({"sandbox": Sandbox(read=["/srv/sessions/users"]), "state_dir": "/srv/sessions"}, "state folder"),
        ({"sandbox": Sandbox(read=[tempfile.gettempdir()])}, "temporary folder"),
        ({"state_dir": "/usr/src/app/sessions"}, "state folder"),
        ({"state_dir": Path(sys.prefix, "lib", "sessions")}, "state folder"),
        ({"authenticate": "users:user_of"}, "must be a function"),
    ],
)
def test_options_that_would_let_users_share_something_are_refused(options, reason):
    with pytest.raises(UsageError, match=reason):
        create_app(TOKEN, **{"authenticate": user_of, **options})


def test_a_set_up_is_made_in_each_new_kernel_and_is_neither_stored_nor_shown(sign_in, state_dir):
    session = Session(sign_in("dana"))
    state = (
        "import os; db.execute('select 1').fetchone(), len(client.key + os.environ['DB_KEY']), rows, region"
    )
    assert session.value(state) == "((1,), 29, [1], 'north')"
    assert session.ask("How many rows?")[-1]["type"] == "run_finished"
    assert session.run("client.calls += 1; rows.append(2); region = 'south'; fail()")[-1]["status"] == "error"
    for _ in range(2):
        assert session.post("park").status_code == 204
        stored = b"".join(path.read_bytes() for path in state_dir.rglob("*") if path.is_file())
        assert b"south" in stored
        assert b"-secret" not in stored
        assert session.value(state) == "((1,), 29, [1, 2], 'south')"
    assert session.history()[-4]["missing"] == {}
    session.run("import copy; client = copy.copy(client); client.calls = 7")
    session.post("park")
    assert (list(session.history()[-1]["missing"]), session.value("client.calls")) == (["client"], "0")
    session.run("del db")
    assert session.value(state) == "((1,), 29, [1, 2], 'south')"
    session.post("restart")
    assert session.value(state) == "((1,), 29, [1], 'north')"
    session.run("os._exit(1)")
    assert session.value(state) == "((1,), 29, [1], 'north')"
    shown = [session.client.get(session.path + path).text for path in ("", "/notebook")]
    assert "-secret" not in str([*shown, session.history()])


@pytest.mark.parametrize("user", ["raises", "fails"])
def test_a_failed_set_up_is_told_to_the_log_alone_and_leaves_no_session(sign_in, caplog, user):
    response = sign_in(user).post("/sessions")
    assert (response.status_code, "set-up failed" in response.text) == (503, True)
    assert ("secret" in response.text, "secret" in caplog.text) == (False, True)
    assert sign_in(user).get("/sessions").json() == []


@pytest.mark.slow
def test_the_command_takes_both_functions_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "site_users.py").write_text(
        "from langcode.frontends.web import SessionSetup\n"
        "def user_of(request): return request.headers.get('X-User')\n"
        "def setup(user): return SessionSetup({'me': user})\n"
    )
    monkeypatch.chdir(tmp_path)
    flags = ["--authenticate=site_users:user_of", "--setup=site_users:setup"]
    with command(*flags, "--temporary") as (_, url), connect(url, "erin") as client:
        session = Session(client)
        assert (session.value("me"), session.state["options"]["sandbox"]) == ("'erin'", True)
        assert not client.get("/options").json()["keeps_sessions"]
    with command("--authenticate=site_users:absent") as (server, _):
        assert server.wait(60) == 2
