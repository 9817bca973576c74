"""The ways in which real servers differ from one another, through the SDK."""

import json

import pytest

from langcode.errors import ModelError
from langcode.models import ModelRequest, OpenAIModel, Usage, _calls
from tests.models.test_openai import HELLO, ask, both_apis, both_ways
from tests.support.openai_server import Answer, OpenAIServer, Raw, Refuse, stream_of


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(_calls, "_FIRST_RETRY_SECONDS", 0)


def message(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


def delta(**fields):
    return {"choices": [{"delta": fields}]}


@both_ways
def test_only_a_known_finish_reason_is_whole(streamed):
    finishes = {
        "tool_calls": "stop",
        "eos": "stop",
        "STOP": "stop",
        "model_length": "length",
        "content_filter": "refusal",
        "error": "error",
        "insufficient_system_resource": "error",
        "something_new": "error",
    }
    with OpenAIServer([Answer("print(", finish=reason) for reason in finishes]) as server:
        replies = [ask(OpenAIModel("m", base_url=server.url), streamed=streamed) for _ in finishes]
    assert [reply.finish for reply in replies] == list(finishes.values())
    assert [reply.is_whole for reply in replies] == [True] * 3 + [False] * 5
    assert [reply.problem is None for reply in replies] == [True] * 3 + [False] * 5


def test_a_response_that_is_called_completed_at_the_limit_was_cut_off():
    with OpenAIServer(Answer("1, 2,", usage=(10, 5))) as server:
        models = [OpenAIModel("m", base_url=server.url, api="responses", max_tokens=n) for n in (5, 6)]
        assert [ask(model).finish for model in models] == ["length", "stop"]


def test_a_cancelled_response_is_not_whole():
    with OpenAIServer(Raw(json.dumps({"status": "cancelled", "output": [message("x")]}))) as server:
        assert ask(OpenAIModel("m", base_url=server.url, api="responses")).finish == "error"


def test_responses_takes_a_second_turn():
    turns = ModelRequest([*HELLO.messages, {"role": "assistant", "content": "Hi"}, *HELLO.messages])
    with OpenAIServer("ok") as server:
        assert ask(OpenAIModel("m", base_url=server.url, api="responses"), turns).text == "ok"


def test_commentary_is_not_the_answer():
    items = [message("Let me see.", phase="commentary"), message("42", phase="final_answer")]
    events = []
    for item in items:
        events.append({"type": "response.output_item.added", "item": item | {"content": []}})
        events.append({"type": "response.output_text.delta", "delta": item["content"][0]["text"]})
    done = {"type": "response.completed", "response": {"status": "completed", "output": items}}
    with OpenAIServer(stream_of(*events, done)) as server:
        heard = []
        reply = ask(OpenAIModel("m", base_url=server.url, api="responses"), streamed=True, heard=heard)
    assert (reply.text, reply.thinking, heard) == ("42", "Let me see.", ["42"])


def test_a_limit_spent_on_thinking_is_named_and_counted():
    chat = {
        "choices": [{"message": {"content": None, "reasoning_content": "Hmm"}, "finish_reason": "length"}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 7}},
    }
    responses = {
        "status": "incomplete",
        "output": [{"type": "reasoning", "summary": []}],
        "usage": {"input_tokens": 9, "output_tokens": 5, "output_tokens_details": {"reasoning_tokens": 5}},
    }
    answers = [Raw(json.dumps(chat)), Raw(json.dumps(responses)), Answer("<think>Hmm", finish="length")]
    with OpenAIServer(answers) as server:
        replies = [
            ask(OpenAIModel("m", base_url=server.url, api=api)) for api in ("chat", "responses", "chat")
        ]
    assert all("whole token limit thinking" in reply.problem for reply in replies)
    assert sum((reply.usage for reply in replies), Usage(0, 0)) == Usage(28, 15, 7, 5)


@pytest.mark.parametrize(
    "refusal",
    [
        Refuse(400, "Not with this model.", "max_tokens", "unsupported_parameter"),
        Refuse(400, "Use max_completion_tokens."),
    ],
)
def test_max_tokens_gets_the_name_that_the_server_wants(refusal):
    with OpenAIServer(lambda body: refusal if "max_tokens" in body else "ok") as server:
        model = OpenAIModel("m", base_url=server.url, max_tokens=50)
        assert [ask(model, streamed=True).text for _ in range(2)] == ["ok", "ok"]
    assert [body.get("max_completion_tokens") for body in server.requests] == [None, 50, 50]


@pytest.mark.parametrize(
    ("api", "failure"),
    [
        ("chat", stream_of({"error": {"message": "Wait.", "code": "rate_limit_exceeded"}})),
        ("chat", stream_of(delta(content="<think>So"), {"error": {"message": "Wait.", "code": 429}})),
        ("chat", Raw('{"error": {"message": "Wait.", "code": 429}}')),
        ("responses", stream_of({"type": "error", "code": "rate_limit_exceeded", "message": "Wait."})),
        (
            "responses",
            stream_of(
                {
                    "type": "response.failed",
                    "response": {"error": {"code": "rate_limit_exceeded", "message": "Wait."}},
                }
            ),
        ),
    ],
)
def test_a_rate_limit_inside_the_answer_is_retried(api, failure):
    with OpenAIServer([failure, "ok", failure, failure]) as server:
        model, heard = OpenAIModel("m", base_url=server.url, api=api, max_retries=1), []
        assert (ask(model, streamed=True, heard=heard).text, heard) == ("ok", ["ok"])
        with pytest.raises(ModelError, match="Wait") as caught:
            ask(model, streamed=True)
    assert (caught.value.status, len(server.requests)) == (429, 4)


def test_nothing_is_retried_once_text_was_delivered():
    failure = stream_of(delta(content="print("), {"error": {"message": "Wait.", "code": 429}})
    with OpenAIServer([failure, "ok"]) as server, pytest.raises(ModelError, match="Wait"):
        ask(OpenAIModel("m", base_url=server.url), streamed=True)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"api_key": "sk-proj-Zq81hhT0pLm3x9Kd"}, "sk-pr****x9Kd"),
        ({"api_key": "sk-proj-Zq81hhT0pLm3x9Kd"}, "sk-...x9Kd"),
        ({"api_key": "x9Kd"}, "x9Kd"),
        ({"extra_headers": {"api-key": "Zq81hhT0pLm3x9Kd"}}, "Zq81hhT0pLm3x9Kd"),
    ],
)
def test_a_401_keeps_its_reason_without_the_key(options, shown):
    refusal = Refuse(401, f"The key {shown} is not allowed from this address.")
    with OpenAIServer(refusal) as server, pytest.raises(ModelError, match="from this address") as caught:
        ask(OpenAIModel("m", base_url=server.url, **options))
    assert "x9Kd" not in str(caught.value)


@pytest.mark.parametrize(
    ("refusal", "bad"),
    [
        (Refuse(400, "Too big.", code="image_too_large"), "B" * 99),
        (Refuse(413, "Request Entity Too Large"), "B" * 99),
        (Refuse(400, "Bad request"), "B"),
    ],
)
def test_only_the_refused_image_is_dropped(refusal, bad):
    def request(*images):
        urls = [f"data:image/png;base64,{image}" for image in images]
        return ModelRequest([{"role": "user", "content": "Look", "images": urls}])

    def sent():
        return [part["image_url"]["url"][22:] for part in server.requests[-1]["messages"][0]["content"][1:]]

    with OpenAIServer(lambda body: refusal if "base64,B" in json.dumps(body) else "ok") as server:
        model = OpenAIModel("m", base_url=server.url)
        ask(model, request("AAAA", bad), streamed=True)
        assert sent() == ["AAAA"]
        count = len(server.requests)
        ask(model, request("AAAA", bad, "CCCC"), streamed=True)
    assert (sent(), len(server.requests)) == (["AAAA", "CCCC"], count + 1)
    assert "stream_options" in server.requests[-1]


@both_apis
def test_a_base_url_with_a_query(api):
    with OpenAIServer("ok") as server:
        ask(
            OpenAIModel("m", base_url=f"{server.url}?api-version=2025-04-01", api=api, extra_query={"a": "b"})
        )
    path = "responses" if api == "responses" else "chat/completions"
    assert server.paths == [f"/v1/{path}?api-version=2025-04-01&a=b"]


def test_a_prompt_that_the_server_cut_is_noticed():
    prose = ModelRequest([{"role": "user", "content": "one more word " * 5000}])
    padded = ModelRequest([{"role": "user", "content": f"7{' ' * 200}\n" * 1000}])
    with OpenAIServer([Answer("ok", usage=(count, 1)) for count in (4096, 15_010, 3000)]) as server:
        model = OpenAIModel("m", base_url=server.url)
        with pytest.warns(RuntimeWarning, match="read only 4,096 tokens"):
            assert ask(model, prose).prompt_was_cut
        assert not ask(model, prose).prompt_was_cut and not ask(model, padded).prompt_was_cut
