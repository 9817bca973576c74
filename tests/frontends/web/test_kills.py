"""What a user finds on another worker, after the one that ran their chat was killed."""

import contextlib
import subprocess
import sys

import pytest

from langcode.frontends.web import SessionSetup
from tests.frontends.serving import connect, events_of, fenced, needs_sandbox, served, until, user_of
from tests.frontends.web.chatting import Page, Shown, frames_of

pytestmark = [pytest.mark.slow, needs_sandbox]

WORKER = """
import sys
from langcode.frontends._cli.servers import listen
from langcode.frontends.web import create_app
from langcode.frontends.web._shutdown import DrainingServer
from tests.frontends.serving import TOKEN
from tests.frontends.web.test_kills import OPTIONS

listener, url = listen("127.0.0.1", 0)
print(url, flush=True)
DrainingServer(create_app(TOKEN, state_dir=sys.argv[1], **OPTIONS)).run([listener])
"""
PROMPTS = []


def model(messages):
    """Run the code that follows "Run: " in a message."""
    PROMPTS.append(str(messages))
    last = messages[-1]["content"]
    return fenced(last.partition("Run: ")[2].partition("\n")[0]) if "Run: " in last else "Done."


def setup(user):
    return SessionSetup({"rows": [user]}, "import sqlite3; db = sqlite3.connect(':memory:')")


OPTIONS = {"model": model, "authenticate": user_of, "setup": setup}


@contextlib.contextmanager
def worker_process(state_dir, root):
    arguments = [sys.executable, "-c", WORKER, state_dir]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, cwd=root) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.mark.parametrize("path", ["/ai-sdk", "/ag-ui"])
def test_a_users_chat_goes_on_after_its_worker_is_killed_during_an_approval(path, tmp_path, pytestconfig):
    with (
        worker_process(tmp_path, pytestconfig.rootpath) as (doomed, url),
        connect(url, "alice") as direct,
        served(state_dir=tmp_path, **OPTIONS) as operator,
        connect(operator.base_url, "alice") as alice,
        connect(operator.base_url, "bob") as bob,
    ):
        page = Page(direct, path)
        page.say("Run: x = 1")
        direct.post(f"{page.session}/park")
        direct.get(page.session)

        page.client = alice  # From here on, the other worker passes her requests on.
        page.say("Run: rows.append(2); del db")
        edited = page.say(
            "Run: y = 2; print(rows, db.total_changes, file=open('kept', 'w'), flush=True)", at=1
        )
        assert edited.ends == [("passed", False)]
        request = page.request("Run: open('unapproved', 'w').close()", review=True)
        approval = Shown(frames_of(alice.post(path, json=request))).approval
        assert bob.post(path, json=page.decision(approval, approved=True)).status_code == 404
        assert [each["parked"] for each in alice.get("/sessions").json()] == [False]

        doomed.kill()
        doomed.wait()
        assert [each["parked"] for each in alice.get("/sessions").json()] == [True]
        assert alice.patch(page.session, json={"title": "Kept"}).json()["parked"]
        for late in (page.decision(approval, approved=True), request):
            shown = Shown(frames_of(alice.post(path, json=late)))
            assert "server stopped" in shown.error and shown.ends == [("failed", None)]
        assert page.files() == {"kept": b"['alice'] 0\n"}

        shown = page.say("Run: print(x, 'y' in dir(), rows)")
        assert shown.printed.startswith("1 False ['alice']\n") and "without saving" in shown.warnings[0]
        order = [PROMPTS[-1].index(text) for text in ("Run: y = 2", "variables is lost", "Run: print(x")]
        assert order == sorted(order) and "del db" not in PROMPTS[-1]
        with alice.stream("GET", f"{page.session}/events?full=true") as response:
            events = events_of(response)
            saved = until(events, "parked")[-2]["id"]
            assert [until(events, "resumed")[-1]["lost_after"] for _ in range(2)] == [None, saved]
