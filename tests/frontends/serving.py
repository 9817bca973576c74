"""The web app on a real loopback server, and a client for it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading

import httpx2
import pytest
import uvicorn

TOKEN = "a-token-for-these-tests"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
SHOW_PIXEL = f"display({{'image/png': '{PIXEL}'}}, raw=True)"
FOREVER = "print('begun', flush=True)\nimport threading\nthreading.Event().wait()"
AUTH = {"Authorization": f"Bearer {TOKEN}"}
needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


@contextlib.contextmanager
def serving(app):
    """Serve an app in a thread, and yield its address."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=2))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            httpx2.get(url, timeout=60, trust_env=False)
            yield url
        finally:
            server.should_exit = True
            thread.join()


def user_of(request):
    return request.headers.get("X-User")


def connect(url, user=None):
    """A client with the server's token, or with the header that `user_of` reads."""
    headers = AUTH if user is None else {"X-User": user}
    return httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False)


@contextlib.contextmanager
def served(**options):
    """Serve a new app, and yield a client for it."""
    from langcode.frontends.web import create_app

    with serving(create_app(TOKEN, **options)) as url, connect(url) as client:
        yield client


@contextlib.contextmanager
def command(*flags, **variables):
    """Run `langcode serve`, and yield its process and its address. `variables` are for its environment."""
    arguments = [sys.executable, "-m", "langcode", "serve", "--port=0", *map(str, flags)]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as state_dir,
        subprocess.Popen(
            arguments,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"LANGCODE_TOKEN": TOKEN, "LANGCODE_STATE_DIR": state_dir} | variables,
            start_new_session=True,
        ) as server,
    ):
        try:
            yield server, server.stdout.readline().strip()
        finally:
            server.kill()


def types(events):
    return [event["type"] for event in events]


def events_of(response):
    """Yield the events of a streaming response, each with its SSE id under the key "id"."""
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"].startswith("text/event-stream")
    for line in response.iter_lines():
        if line.startswith("id: "):
            number = int(line[4:])
        elif line.startswith("data: "):
            yield json.loads(line[6:]) | {"id": number}


def printed(events):
    return "".join(event["content"] for event in events if event.get("stream") == "stdout")


class Session:
    def __init__(self, client, **options):
        self.client = client
        created = client.post("/sessions", json=options or None)
        assert created.status_code == 201, created.text
        self.state = created.json()
        self.path = f"/sessions/{self.state['id']}"

    def post(self, path, **body):
        return self.client.post(f"{self.path}/{path}", json=body or None)

    def value(self, code):
        return self.run(code)[-1]["text"]

    def history(self):
        """Every event so far."""
        last = self.client.get(self.path).json()["last_event_id"]
        with self.stream("events?full=true") as events:
            taken = [next(events)]
            while taken[-1]["id"] < last:
                taken.append(next(events))
        return taken

    def run(self, code, **body):
        return list(events_of(self.post("cells", code=code, **body)))

    def ask(self, question, **body):
        return list(events_of(self.post("questions", question=question, **body)))

    @contextlib.contextmanager
    def stream(self, path, after=None, **body):
        headers = {} if after is None else {"Last-Event-ID": str(after)}
        method = "POST" if body else "GET"
        with self.client.stream(
            method, f"{self.path}/{path}", json=body or None, headers=headers
        ) as response:
            yield events_of(response)


def until(events, kind):
    """Read events up to and including the first of this type."""
    taken = []
    while not taken or taken[-1]["type"] != kind:
        taken.append(next(events))
    return taken


def fenced(code):
    return f"```python\n{code}\n```"
