import json
import pickle
import socket
import subprocess
import sys
import traceback
from datetime import timedelta

import anyio
import pytest

from langcode.errors import ModelError, UsageError
from langcode.models import ForcedTool, ModelReply, ModelRequest, OpenAIModel, ToolRefusedError, Usage
from tests.support.openai_server import Answer, OpenAIServer, Raw, Refuse

HELLO = ModelRequest([{"role": "user", "content": "Hello"}])
WITH_TOOL = ModelRequest(HELLO.messages, ForcedTool("solution", "Give it.", {"type": "object"}))
IMAGE = "data:image/png;base64,QUJD"
WITH_IMAGE = ModelRequest([{"role": "user", "content": "Look", "images": [IMAGE]}])
KEY = "sk-very-secret-key"

both_apis = pytest.mark.parametrize("api", ["chat", "responses"])
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


def ask(model, request=HELLO, streamed=False, backend="asyncio", heard=None):
    async def hear(text):
        if heard is not None:
            heard.append(text)

    return anyio.run(model.generate, request, hear if streamed else None, backend=backend)


@both_apis
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_streams_text_with_usage_from_one_loop_after_another(api, backend):
    with OpenAIServer("A reply in several pieces") as server:
        model = OpenAIModel("m", base_url=server.url, api=api)
        for _ in range(2):
            heard = []
            reply = ask(model, streamed=True, backend=backend, heard=heard)
            assert reply == ModelReply("A reply in several pieces", usage=Usage(10, 5))
            assert len(heard) > 1 and "".join(heard) == reply.text


@both_apis
@both_ways
@pytest.mark.parametrize(
    "answer",
    [
        Answer(tool_arguments='{"code": "print(1)"}'),
        Answer("print(", finish="length"),
        Answer("I will not.", finish="refusal"),
        Answer(None),
        Answer("No usage", usage=None),
    ],
)
def test_kinds_of_reply(api, streamed, answer):
    with OpenAIServer(answer) as server:
        reply = ask(OpenAIModel("m", base_url=server.url, api=api), WITH_TOOL, streamed)
    usage = Usage(*answer.usage or ())
    assert reply == ModelReply(answer.text or "", answer.tool_arguments, answer.finish, usage)


def test_requests_fit_the_sdk_types():
    from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionNamedToolChoiceParam
    from openai.types.responses import FunctionToolParam, ToolChoiceFunctionParam
    from pydantic import TypeAdapter

    with OpenAIServer("ok") as server:
        for api in ("chat", "responses"):
            ask(OpenAIModel("m", base_url=server.url, api=api), WITH_TOOL)
    chat, responses = server.requests
    for kind, value in [
        (ChatCompletionFunctionToolParam, chat["tools"][0]),
        (ChatCompletionNamedToolChoiceParam, chat["tool_choice"]),
        (FunctionToolParam, responses["tools"][0]),
        (ToolChoiceFunctionParam, responses["tool_choice"]),
    ]:
        assert TypeAdapter(kind).validate_python(value) == value


def test_only_given_settings_are_sent():
    with OpenAIServer("ok") as server:
        ask(OpenAIModel("m", base_url=server.url, temperature=None))
        given = {"max_tokens": 9, "reasoning_effort": "low", "top_k": 3}
        ask(OpenAIModel("m", base_url=server.url, api_key=KEY, extra_headers={"X-Team": "a"}, **given))
        ask(OpenAIModel("m", base_url=server.url, api="responses", **given))
    plain, chat, responses = server.requests
    assert plain == {"model": "m", "messages": HELLO.messages}
    assert chat == plain | given
    assert (server.headers[1]["Authorization"], server.headers[1]["X-Team"]) == (f"Bearer {KEY}", "a")
    assert (responses["max_output_tokens"], responses["reasoning"]) == (9, {"effort": "low"})


@both_ways
@pytest.mark.parametrize("setting", ["temperature", "stop", "max_tokens"])
def test_a_refused_setting_is_named(setting, streamed):
    with OpenAIServer(Refuse(400, "Unsupported value.", param=setting)) as server:
        model = OpenAIModel("m", base_url=server.url, seed=1, **{setting: 1})
        with pytest.raises(ModelError, match=f"refused the setting {setting}\\."):
            ask(model, WITH_TOOL, streamed)
    assert len(server.requests) == 1


@both_apis
def test_images_go_as_parts(api):
    with OpenAIServer("ok") as server:
        ask(OpenAIModel("m", base_url=server.url, api=api), WITH_IMAGE)
    text, image = server.requests[0]["messages" if api == "chat" else "input"][0]["content"]
    assert text["text"] == "Look"
    assert image["image_url"] == ({"url": IMAGE} if api == "chat" else IMAGE)


@pytest.mark.parametrize("refusal", [Refuse(400, "Bad request"), Refuse(500, "image input is not supported")])
def test_refused_images_become_a_placeholder_from_then_on(refusal):
    with OpenAIServer(lambda body: refusal if "base64" in json.dumps(body) else "ok") as server:
        model = OpenAIModel("m", base_url=server.url, max_retries=0)
        assert [ask(model, WITH_IMAGE).text for _ in range(2)] == ["ok", "ok"]
    assert len(server.requests) == 3
    assert "image was left out" in server.requests[-1]["messages"][0]["content"]


@pytest.mark.parametrize("field", ["stream_options", "stream"])
def test_refused_streaming_is_done_without(field):
    with OpenAIServer(lambda body: Refuse(400, f"No {field} here") if field in body else "ok") as server:
        heard = []
        assert ask(OpenAIModel("m", base_url=server.url), streamed=True, heard=heard).text == "ok"
    assert heard == ["ok"]


def test_a_server_that_ignores_stream_is_understood():
    with OpenAIServer(Raw('{"choices": [{"message": {"content": "ok"}}]}')) as server:
        assert ask(OpenAIModel("m", base_url=server.url), streamed=True).text == "ok"


@pytest.mark.parametrize("refusal", [Refuse(400, "Bad"), Refuse(404, "No endpoint supports tool use")])
def test_a_refused_tool_is_told_apart(refusal):
    with OpenAIServer(refusal) as server, pytest.raises(ToolRefusedError):
        ask(OpenAIModel("m", base_url=server.url), WITH_TOOL)


def test_retries_are_logged(caplog):
    with OpenAIServer([Refuse(429), Refuse(503), "ok"]) as server, caplog.at_level("INFO", "langcode"):
        assert ask(OpenAIModel("m", base_url=server.url)).text == "ok"
    logged = [record.getMessage() for record in caplog.records if record.name == "langcode"]
    assert logged == [f"Asking the model 'm' again, after {status}." for status in (429, 503)]


@both_apis
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Refuse(429, f"Slow down, {KEY}"), "429.*Slow down"),
        (Refuse(500, "Out of memory"), "500.*Out of memory"),
        (Refuse(401, f"Incorrect key {KEY[:12]}***. It expired."), "refused the API key.*It expired"),
        (Refuse(400, "This model's maximum context length is 8192 tokens"), "too long for the context"),
        (Refuse(404, "Unknown"), "Check the name"),
        (Answer("A long enough reply", drop="cleanly"), "before the reply was whole"),
        (Answer("A long enough reply", drop="abruptly"), "connection .* failed"),
        (Raw("{}"), "no model's reply"),
        (Raw("{"), "no model's reply"),
        (Raw('data: {"error": {"message": "Overloaded"}}\n\n', "text/event-stream"), "Overloaded"),
    ],
)
def test_failures_name_their_cause_and_never_the_key(api, answer, cause):
    with OpenAIServer(answer) as server, pytest.raises(ModelError, match=cause) as caught:
        ask(OpenAIModel("m", base_url=server.url, api_key=KEY, api=api), WITH_TOOL, streamed=True)
    assert type(caught.value) is ModelError
    assert caught.value.status == getattr(answer, "status", None)
    assert KEY[:12] not in "".join(traceback.format_exception(caught.value))


def test_an_unreachable_server():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://me:hunter2@127.0.0.1:{reserved.getsockname()[1]}/v1"
        with pytest.raises(ModelError, match="Check that it is running") as caught:
            ask(OpenAIModel("m", base_url=url, max_retries=0))
    assert "hunter2" not in str(caught.value)


def test_timeout():
    with OpenAIServer(Answer("slow", hold=True)) as server, pytest.raises(ModelError, match="in time"):
        ask(OpenAIModel("m", base_url=server.url, timeout=timedelta(milliseconds=50), max_retries=0))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancelling_in_mid_stream(backend):
    async def main(model):
        with anyio.CancelScope() as scope:

            async def hear(_):
                scope.cancel()
                await anyio.sleep_forever()

            await model.generate(HELLO, hear)
        return scope.cancelled_caught

    with OpenAIServer(Answer("A long enough reply", hold=True)) as server:
        assert anyio.run(main, OpenAIModel("m", base_url=server.url), backend=backend)


def test_defaults(monkeypatch):
    assert (OpenAIModel().api, OpenAIModel().prefers_tool) == ("responses", True)
    with pytest.raises(ModelError, match=r"OPENAI_API_KEY.*\n.*OPENAI_BASE_URL"):
        OpenAIModel().check_key()
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    monkeypatch.setenv("LANGCODE_MODEL", "small")
    model = OpenAIModel()
    assert (model.name, model.api, model.prefers_tool) == ("small", "chat", False)


@pytest.mark.parametrize(
    "options",
    [{"api": "v2"}, {"base_url": "localhost:80"}, {"base_url": "http://h:x"}, {"stream": True}, {"x": {1}}],
)
def test_bad_arguments(options):
    with pytest.raises(UsageError):
        OpenAIModel("m", **options)


def test_a_used_model_pickles_and_shows_no_key():
    with OpenAIServer("ok") as server:
        model = OpenAIModel("m", base_url=server.url, api_key=KEY)
        ask(model)
        assert ask(pickle.loads(pickle.dumps(model))).text == "ok"
    assert KEY not in repr(model)


def test_the_sdk_loads_at_first_use():
    code = "import sys, langcode.models as m; m.OpenAIModel(); sys.exit('openai' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
