"""What `OpenAIModel` sends and reads beyond the text, such as phases, cache breakpoints and images."""

import base64
import dataclasses
import io
import json

import pytest
from PIL import Image

from langcode.errors import ModelError
from langcode.models import ModelRequest, OpenAIModel, ScriptedModel, Usage, as_model
from tests.models.test_openai import HELLO, ask, both_apis, both_ways
from tests.support.openai_server import OpenAIServer, Raw, Refuse, stream_of
from tests.test_fit_images import as_url

TURNS = [
    ("system", "Rules"),
    ("user", "A"),
    ("assistant", "B"),
    ("user", "C"),
    ("assistant", "D"),
    ("user", "E"),
]
CHAT = ModelRequest([{"role": role, "content": content} for role, content in TURNS])


def marked(body):
    return [
        item["content"][0]["text"] for item in body["input"] if "prompt_cache_breakpoint" in json.dumps(item)
    ]


def test_answers_go_back_with_their_phase_until_a_server_refuses_it():
    with OpenAIServer(["ok", Refuse(400, "Unknown parameter: 'input[2].phase'."), "ok", "ok"]) as server:
        model = OpenAIModel("m", base_url=server.url, api="responses")
        assert [ask(model, CHAT).text for _ in range(3)] == ["ok"] * 3
    phases = [[item.get("phase") for item in body["input"]] for body in server.requests]
    assert phases == [[None, None, "final_answer", None, "final_answer", None]] * 2 + [[None] * 6] * 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gpt-6.2-sol", ["Rules", "C"]), ("gpt-5.6", ["Rules", "C"]), ("gpt-5.5", []), ("gpt-35-turbo", [])],
)
def test_what_repeats_is_marked_for_the_models_that_take_marks(name, expected):
    with OpenAIServer("ok") as server:
        ask(OpenAIModel(name, base_url=server.url, api="responses"), CHAT)
    assert marked(server.requests[0]) == expected


def test_marks_that_a_server_refuses_are_left_out():
    with OpenAIServer([Refuse(400, "Unknown parameter: prompt_cache_breakpoint"), "ok", "ok"]) as server:
        model = OpenAIModel("gpt-6-luna", base_url=server.url, api="responses")
        assert [ask(model, CHAT).text for _ in range(2)] == ["ok"] * 2
    assert list(map(marked, server.requests)) == [["Rules", "C"], [], []]


@both_apis
def test_a_variation_raises_the_temperature_and_moves_the_seed(api):
    with OpenAIServer("ok") as server:
        for settings in [{"temperature": 0, "seed": 5}, {"temperature": 1.2}, {}]:
            model = OpenAIModel("m", base_url=server.url, api=api, **settings)
            ask(model, dataclasses.replace(HELLO, variation=2))
            ask(model)
    sent = [(body.get("temperature"), body.get("seed")) for body in server.requests]
    assert sent == [(0.8, 7), (0, 5), (1.2, None), (1.2, None), (None, None), (None, None)]


@both_ways
@pytest.mark.parametrize(
    ("counts", "usage"),
    [({"completion_tokens": 18}, Usage(15, 3160, None, 3142)), ({}, Usage(15, 3160, None, 3160))],
)
def test_geminis_compatible_endpoint(streamed, counts, usage):
    answer = {
        "choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}],
        "usage": {"prompt_tokens": 15, "total_tokens": 3175, **counts},
    }
    with OpenAIServer(stream_of(answer) if streamed else Raw(json.dumps(answer))) as server:
        reply = ask(OpenAIModel("m", base_url=server.url), streamed=streamed)
    assert (reply.finish, reply.usage, reply.usage.total_tokens) == ("refusal", usage, 3175)


def test_an_image_is_scaled_for_our_model_and_for_a_users_own():
    class Own:
        async def generate(self, request, on_text=None):
            return await scripted.generate(request)

    scripted = ScriptedModel(["ok"])
    tall = ModelRequest(
        [{"role": "user", "content": "Look", "images": [as_url(Image.new("L", (3, 12_000)))]}]
    )
    with OpenAIServer("ok") as server:
        ask(OpenAIModel("m", base_url=server.url), tall)
    ask(as_model(Own()), tall)
    text, image = server.requests[0]["messages"][0]["content"]
    url = image["image_url"]["url"]
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (2, 8000)
    assert "scaled from 3 x 12000" in text["text"]
    assert scripted.requests[0].messages == [{"role": "user", "content": text["text"], "images": [url]}]
    assert tall.messages[0]["content"] == "Look"


@pytest.mark.parametrize(
    ("variable", "name", "line"),
    [
        ("ANTHROPIC_API_KEY", None, "anthropic:claude-sonnet-5-6"),
        ("ANTHROPIC_API_KEY", "claude-haiku-4-5", "anthropic:claude-haiku-4-5"),
        ("GEMINI_API_KEY", None, "google:gemini-3.8-flash"),
    ],
)
def test_another_providers_key_gets_the_line_that_works(variable, name, line, monkeypatch):
    monkeypatch.setenv(variable, "a-private-key")
    with pytest.raises(
        ModelError, match=f"{variable} is set. To use it, run: export LANGCODE_MODEL={line}\n"
    ) as caught:
        as_model(name).check_key()
    assert "private" not in str(caught.value)
    monkeypatch.setenv("LANGCODE_MODEL", line)
    as_model(None).check_key()


def test_a_scripted_model_keeps_a_requests_variation():
    model = ScriptedModel(["ok"])
    ask(model, dataclasses.replace(HELLO, variation=3))
    assert model.requests[0].variation == 3
