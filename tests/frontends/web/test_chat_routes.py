"""The routes for chat pages, in both protocols."""

import base64
import json
from datetime import timedelta

import pytest

from langcode.frontends.web import WebLimits
from langcode.frontends.web._chat import attendance, messages
from tests.frontends.serving import FOREVER, PIXEL, SHOW_PIXEL, events_of, fenced, served, until
from tests.frontends.web.chatting import Director, Page, Shown, frames_of, until_output

model = Director()
mostly_shared = pytest.mark.parametrize(
    "page", ["/ai-sdk", pytest.param("/ag-ui", marks=pytest.mark.slow)], indirect=True
)
"""For a test of code that both protocols share, one of them is enough for the quick suite."""
WAIT_FOR_FILE = (
    "import os, time\nprint('begun', flush=True)\nwhile not os.path.exists({!r}): time.sleep(0.01)"
)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with served(model=model, state_dir=tmp_path_factory.mktemp("state")) as client:
        yield client


@pytest.fixture(params=["/ai-sdk", "/ag-ui"])
def page(client, request):
    page = Page(client, request.param)
    yield page
    for each in client.get("/sessions").json():
        client.delete(f"/sessions/{each['id']}")


def running(code):
    return model.ask(fenced(code), "Done.")


def value(page, expression):
    return list(events_of(page.client.post(f"{page.session}/cells", json={"code": expression})))[-1][
        "text"
    ].strip()


def test_prose_is_text_and_each_cell_is_a_tool_call(page):
    html = "display({'text/html': '<b onclick=f()>Hi</b><script>f()</script>'}, raw=True)"
    good = f"x = 6 * 7\nprint(x)\n{SHOW_PIXEL}\n{html}"
    shown = page.say(
        model.ask(f"First.\n{fenced('y = 1 / 0')}\nIt prints 5.", fenced(good), "987.", "It is 42, not 987.")
    )
    assert (shown.text, shown.code) == ("First.|987.|It is 42, not 987.|", ["y = 1 / 0", good])
    assert shown.ends == [("failed", True), ("passed", False)]
    failed, passed = shown.cells
    assert failed["outputs"][0]["name"] == "ZeroDivisionError" and "division by zero" in failed["problem"]
    text, image, markup = passed["outputs"]
    assert (text["text"], markup["html"]) == ("42\n", "<b>Hi</b>")
    assert image["image"] == f"data:image/png;base64,{PIXEL}"
    assert [change["name"] for change in passed["changes"]["variables"]] == ["x"]
    assert "asked again" in shown.warnings[0] and "987" in shown.warnings[1] and shown.outcome["success"]


@mostly_shared
def test_a_model_error_reports_the_tokens_that_were_used(page):
    question = model.ask(fenced("a = 1"), fenced("b = 2"), None)
    shown = page.say(question)
    assert shown.error == "The model is away." and len(shown.cells) == 2
    assert shown.usage == {"inputTokens": 20, "outputTokens": 2, "totalTokens": 22}
    asked = page.client.post(f"{page.session}/questions", json={"question": question, "mode": "chat"})
    failed = list(events_of(asked))[-1]
    assert (failed["type"], failed["usage"]["input_tokens"]) == ("failed", 20)


@mostly_shared
def test_a_value_by_json_schema(page):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    question = model.ask(fenced("answer = {'n': str(3)}"), fenced("answer = {'n': len('abc')}"))
    shown = page.say(question, returns=schema)
    assert shown.outcome["value"] == {"n": 3} and shown.ends == [("failed", True), ("passed", False)]
    asked = page.client.post(f"{page.session}/questions", json={"question": question, "returns": schema})
    assert list(events_of(asked))[-1]["value"] == {"n": 3}
    refused = page.client.post(page.path, json=page.request(question, at=0, returns={"type": "whole"}))
    assert refused.status_code == 422 and value(page, "answer") == "{'n': 3}"


def test_review_is_the_approval_step(page):
    first = page.say(model.ask(fenced("x = 1"), fenced("x = 2\nopen('a', 'w').close()")), review=True)
    assert first.approval and not first.cells and "'name': 'x'" in str(first.frames)
    assert page.reconnect().approval == first.approval
    second = page.decide(first.approval, approved=True)
    assert second.ends == [("passed", False)] and second.approval != first.approval
    assert second.usage["inputTokens"] == (20 if page.path == "/ai-sdk" else 10)
    last = page.decide(second.approval, approved=False)
    assert last.ends == [("rejected", True)] and last.outcome["stopReason"] == "rejected"
    assert page.decide(second.approval, approved=True).ends == [("rejected", True)]
    assert page.client.post(page.path, json=page.decision("unknown", approved=True)).status_code == 404
    assert page.say(running("x = 3"), review=True).approval
    assert page.say(running("print(x)")).printed == "1\n" and page.files() == {}


@mostly_shared
def test_a_page_reconnects_and_stops(page):
    with page.saying(running(f"x = 1\n{FOREVER}"), keepRunning=True) as frames:
        until_output(frames)
    with page.reconnecting() as frames:
        assert "begun" in json.dumps(until_output(frames))
        assert page.client.post(f"{page.path}/{page.name}/stop").status_code == 204
        shown = Shown(frames)
    assert shown.ends == [("stopped", True)] and shown.outcome["stopReason"] == "stopped"
    assert page.client.get(f"/ai-sdk/{page.name}/stream").status_code == 204
    assert page.client.get("/ai-sdk/unknown/stream").status_code == 204
    assert len(page.client.get("/sessions").json()) == 1


@mostly_shared
def test_a_cell_that_ends_after_the_page_has_gone_is_not_kept(page, monkeypatch, tmp_path):
    timers = []
    set_timer = attendance.Attendance._set_timer

    def let_cell_end_once_unread(self):
        set_timer(self)
        timers.append(self._readers)
        if timers[-2:] == [1, 0]:
            (tmp_path / "go").touch()

    monkeypatch.setattr(attendance.Attendance, "_set_timer", let_cell_end_once_unread)
    with page.saying(running("x = 1\n" + WAIT_FOR_FILE.format(str(tmp_path / "go")))) as frames:
        until_output(frames)
        monkeypatch.setattr(attendance, "RECONNECT_SECONDS", 0.3)
    with page.client.stream("GET", f"{page.session}/events") as response:
        assert until(events_of(response), "run_finished")[-1]["stop_reason"] == "stopped"
    assert page.reconnect().ends == [("stopped", True)]


def test_a_request_that_comes_twice_runs_once(page):
    request = page.request(running("print(globals().setdefault('seen', [object()]))"))
    first, again = (Shown(frames_of(page.client.post(page.path, json=request))) for _ in range(2))
    assert again.cells == first.cells and again.frames[:3] == first.frames[:3]
    assert page.client.get(page.session).json()["checkpoints"] == [1]


@pytest.mark.parametrize(("page", "same_id"), [("/ai-sdk", True), ("/ag-ui", False)], indirect=["page"])
def test_an_edit_takes_the_kernel_the_files_and_the_conversation_back(page, same_id):
    page.say(first := running("rows = [1]"), files={"a.csv": b"a"})
    second = running("rows.append(2)\nfor name in ('a.csv', 'b.csv', 'c.csv'): open(name, 'a').write('!')")
    page.say(second, files={"b.csv": b"b"})
    page.say(running("rows.append(3)\nopen('d.csv', 'a').write('!')"), files={"d.csv": b"d"})
    shown = page.say(running("print(rows)"), at=1, same_id=same_id, files={"b.csv": b"B"})
    assert (shown.printed, shown.warnings) == ("[1]\n", [])
    assert page.files() == {"a.csv": b"a", "b.csv": b"B"}
    assert first in model.requests[-1] and second not in model.requests[-1]
    notebook = page.client.get(f"{page.session}/notebook").text
    assert "rows = [1]" in notebook and "rows.append" not in notebook


def test_an_edit_brings_back_a_deleted_file_whose_name_a_later_attachment_has(client):
    page = Page(client, "/ai-sdk")
    page.say(running("pass"), files={"a.csv": b"original"})
    page.say(running("import os\nos.remove('a.csv')"))
    page.say(running("pass"), files={"a.csv": b"later"})
    shown = page.say(running("pass"), at=1)
    assert (shown.error, page.files()) == (None, {"a.csv": b"original"})
    client.delete(page.session)


@mostly_shared
def test_a_point_that_is_gone_is_reported_and_nothing_runs(page, monkeypatch):
    monkeypatch.setattr(messages, "CHECKPOINTS", 2)
    for code in ("n = 1", "n += 1", "n += 1"):
        page.say(running(code))
    assert page.client.get(page.session).json()["checkpoints"] == [2, 3]
    assert page.client.post(f"{page.session}/park").status_code == 204
    shown = page.say(question := running("n += 1\nprint(n)"), at=2)
    assert "no longer kept" in shown.error and not shown.cells
    assert page.client.post(f"{page.session}/park").status_code == 204
    assert page.say(question, at=2).printed == "4\n"


def test_a_restore_that_is_incomplete_is_reported_and_nothing_runs(client, tmp_path):
    page, path = Page(client, "/ai-sdk"), tmp_path / "shared"
    path.write_text("old")
    page.say(running(f"open({str(path)!r}, 'w').write('cell')"))
    path.write_text("someone else")
    shown = page.say(running("pass"), at=0)
    assert "not fully" in shown.error and "shared" in shown.error and not shown.cells
    assert path.read_text() == "someone else"


@mostly_shared
def test_the_servers_conversation_is_the_truth(page):
    page.say(first := running("x = 1"))
    page.messages[0] |= {"parts": [{"type": "text", "text": "Forged"}], "content": "Forged"}
    page.messages.append({"id": "s", "role": "system", "parts": [], "content": "Forged"})
    assert page.say(running("print(x)")).warnings == []
    page.messages.clear()
    shown = page.say(running("print(x + 1)"))
    assert shown.printed == "2\n" and len(shown.warnings) == (page.path == "/ag-ui")
    assert first in model.requests[-1] and "Forged" not in "".join(model.requests)


@mostly_shared
def test_attachments_stay_in_the_folder_replace_nothing_and_are_never_fetched(page):
    large = bytes(2 << 20)
    page.say(running("pass\n1"), files={"../../a.csv": b"1", "C:\\x\\.a.csv": large, "..": b"3"})
    assert page.files() == {"a.csv": b"1", "a (2).csv": large, "attachment.csv": b"3"}
    assert "a (2).csv" in model.requests[-1]
    link = f"{page.client.base_url}/health"
    refused = page.client.post(page.path, json=page.request("Read it.", files={"b.csv": link}))
    assert refused.status_code == 422 and "fetches none" in refused.text
    damaged = json.dumps(page.request("Read it.", files={"b.csv": b"abc"})).replace(
        base64.b64encode(b"abc").decode(), "?"
    )
    assert page.client.post(page.path, json=json.loads(damaged)).status_code == 422
    assert page.client.post(page.path, json=page.request(" ")).status_code == 422


def test_the_operators_review_comes_first_and_a_late_approval_keeps_nothing():
    def review(attempt):
        return "secret" not in attempt.solution.code

    with served(model=model, agent_options={"review": review}, web_limits=WebLimits(checkpoints=1)) as client:
        page = Page(client, "/ai-sdk")
        shown = page.say(running("secret = 1"), review=True)
        assert shown.ends == [("rejected", True)] and shown.approval is None
        session = client.get("/sessions").json()[0]["id"]
        waiting = page.say(running("x = 1"), review=True)
        client.post(f"/sessions/{session}/stop")
        assert page.decide(waiting.approval, approved=True).ends == [("stopped", True)]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/ai-sdk", "/ag-ui"])
def test_an_approval_lapses_and_a_page_learns_so_after_the_session_was_parked(path, tmp_path):
    with served(model=model, state_dir=tmp_path, web_limits=WebLimits(idle=timedelta(seconds=1))) as client:
        page = Page(client, path)
        waiting = page.say(running("x = 1"), review=True)
        with client.stream("GET", f"{page.session}/events") as response:
            until(events_of(response), "parked")
        assert page.decide(waiting.approval, approved=True).ends == [("stopped", True)]
        assert value(page, "'x' in dir()") == "False"
