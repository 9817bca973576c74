"""The real clients from npm, and the example page in a browser."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.frontends.serving import FOREVER, TOKEN, fenced, needs_sandbox, served
from tests.frontends.web.chatting import Director
from tests.support.browser import browser, page  # noqa: F401
from tests.support.openai_server import OpenAIServer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed"),
]
EXAMPLE = Path(__file__).parents[3] / "examples" / "chat"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A copy of the example, with its packages and AG-UI's client."""
    copy = tmp_path_factory.mktemp("example") / "chat"
    shutil.copytree(EXAMPLE, copy, ignore=shutil.ignore_patterns("node_modules", "dist", ".sessions"))
    shutil.copy(Path(__file__).with_name("real_clients.mjs"), copy)
    install = ["npm", "install", "--no-audit", "--no-fund", "--prefer-offline", "@ag-ui/client@1"]
    subprocess.run(install, cwd=copy, check=True)
    return copy


@pytest.mark.parametrize("client", ["aiSdk", "agUi"])
def test_a_real_client(folder, client):
    model = Director()
    reading = fenced("rows = open('a.csv').readlines()")
    questions = {
        "first": model.ask("Let me look.\n" + fenced("open('b.csv')"), reading, "It has two lines."),
        "grow": model.ask(fenced("rows.append('')\nprint(len(rows))"), "Done."),
        "count": model.ask(fenced("print(len(rows))"), "Done."),
        "forever": model.ask("Wait.\n" + fenced(f"rows.clear()\n{FOREVER}")),
        "error": model.ask(fenced("x = 1"), None),
    }
    with served(model=model) as server:
        arguments = ["node", "real_clients.mjs", str(server.base_url).rstrip("/"), client]
        given = json.dumps(questions | {"token": TOKEN})
        done = subprocess.run(arguments, cwd=folder, input=given, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


PLOT = """import pandas as pd
sales = pd.read_csv('sales.csv')
display(sales)
display({'text/html': '<img src=x onerror="document.title = 1"><b>Inert</b>'}, raw=True)
sales.plot.bar(x='region', y='net', figsize=(5, 2.5));"""
DOUBLE = "sales['net'] *= 2\nprint('total', sales.net.sum())"
REPLIES = [
    *(f"I will read the file.\n{fenced('sales.head()')}", fenced(PLOT), "**North** sold the most."),
    *(fenced(DOUBLE), "Doubled.", fenced(DOUBLE), "Doubled anew."),
    *(fenced("print('total', sales.net.sum())"), "Unchanged."),
    fenced("sales = sales.head(1)"),
    fenced(f"del sales\n{FOREVER}"),
    *(fenced("print('rows', len(sales))"), "All there."),
]


@needs_sandbox
def test_the_example_page(folder, page):  # noqa: F811
    def send(text):
        page.get_by_label("Message").fill(text)
        page.get_by_role("button", name="Send", exact=True).click()

    def press(name):
        page.get_by_role("button", name=name, exact=True).last.click()

    def shows(text):
        expect(page.locator(".assistant").last).to_contain_text(text, timeout=30_000)

    with OpenAIServer(REPLIES) as model:
        environ = os.environ | {"OPENAI_BASE_URL": model.url, "LANGCODE_MODEL": "mock"}
        arguments = [sys.executable, folder / "server.py", "--port=0"]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environ) as server:
            try:
                page.goto(server.stdout.readline())
                content = b"region,net\nnorth,30\nsouth,12\n"
                page.get_by_label("Attach").set_input_files(
                    {"name": "sales.csv", "mimeType": "text/csv", "buffer": content}
                )
                expect(page.locator(".draft")).to_contain_text("sales.csv")
                send("Which region sold the most?")
                shows("North sold the most.")
                expect(page.locator(".cell h2")).to_have_text(["Failed, and undone", "Ran"])
                expect(page.locator(".cell td").first).to_have_text("north")
                expect(page.locator(".cell > img")).to_be_visible()
                expect(page.locator(".html").last).to_have_text("Inert")
                expect(page).to_have_title("Chat with your data")

                send("Double the sales.")
                shows(re.compile("total 84.*Doubled.", re.S))
                press("Regenerate")
                shows(re.compile("total 84.*Doubled anew.", re.S))
                press("Edit")
                send("What is the total?")
                shows(re.compile("total 42.*Unchanged.", re.S))
                expect(page.locator(".user")).to_have_count(2)

                page.get_by_label("Review each cell").check()
                send("Keep only the first row.")
                shows("Waiting for you")
                page.reload()
                press("Undo")
                shows("Rejected, and undone")
                expect(page.get_by_label("Review each cell")).to_be_checked()
                page.get_by_label("Review each cell").uncheck()

                send("Wait.")
                shows(re.compile(r"wait\(\)begun"))
                page.reload()
                press("Stop")
                shows("Stopped, and undone")
                send("How many rows are there?")
                shows(re.compile("rows 2.*All there.", re.S))
                press("New chat")
                expect(page.locator("article")).to_have_count(0)
            finally:
                server.terminate()
