"""`ProviderModel`, through pydantic-ai and the real SDKs, against servers on loopback."""

import asyncio
import dataclasses
import json
import math
import pickle
import socket
import sys
import traceback
from datetime import timedelta

import httpx2
import pytest
from PIL import Image
from pydantic_ai import direct, messages
from pydantic_ai.models import Model
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from langcode._support.loops import callers
from langcode.errors import MissingExtraError, ModelError, UsageError
from langcode.models import (
    ModelReply,
    ModelRequest,
    OpenAIModel,
    ProviderModel,
    ToolRefusedError,
    Usage,
    _calls,
    as_model,
)
from tests.models.test_openai import HELLO, KEY, WITH_IMAGE, WITH_TOOL, ask, both_ways
from tests.support.openai_server import Answer, Raw, Refuse
from tests.support.provider_server import ProviderServer, Rich, events_of
from tests.test_fit_images import as_url

both_providers = pytest.mark.parametrize("prefix", ["anthropic", "google"])
CHAT = ModelRequest(
    [
        {"role": "system", "content": "Rules"},
        {"role": "user", "content": "First"},
        {"role": "assistant", "content": "One"},
        {"role": "user", "content": "Second"},
    ]
)


def named(prefix, server, **settings):
    return as_model(f"{prefix}:m", base_url=server.url, **{"max_tokens": 50} | settings)


def native(prefix, server, settings=None, **options):
    model, provider = {
        "anthropic": (AnthropicModel, AnthropicProvider),
        "google": (GoogleModel, GoogleProvider),
    }[prefix]
    return model("m", provider=provider(api_key=KEY, base_url=server.url, **options), settings=settings)


def temperatures(server):
    return [body.get("generationConfig", body).get("temperature") for body in server.requests]


@both_providers
def test_streams_with_thinking_and_usage_from_one_loop_after_another(prefix):
    answer = Rich(
        "A reply in several pieces", usage=(100, 30), thinking="Hmm, let me see.", cached=80, reasoning=20
    )
    with ProviderServer(answer) as server:
        model = named(prefix, server)
        for backend, streamed in [("asyncio", True), ("trio", True), ("trio", False)]:
            heard = []
            reply = ask(model, streamed=streamed, backend=backend, heard=heard)
            assert reply == ModelReply(answer.text, usage=Usage(100, 30, 80, 20), thinking=answer.thinking)
            assert reply.model == "m-001"
            assert (len(heard) > 1, "".join(heard)) == (streamed, answer.text * streamed)


@both_providers
@both_ways
def test_kinds_of_reply(prefix, streamed):
    answers = [
        Answer("print(", finish="length"),
        Answer(finish="refusal"),
        Answer("Half", finish="pause_turn"),
    ]
    with ProviderServer(
        [*answers, "<think>No.</think>Yes.", Answer(tool_arguments='{"code": "1"}')]
    ) as server:
        model, heard = named(prefix, server), []
        assert [ask(model, HELLO, streamed).finish for _ in answers] == ["length", "refusal", "error"]
        reply = ask(model, HELLO, streamed, heard=heard)
        assert (reply.text, reply.thinking, "".join(heard)) == ("Yes.", "No.", "Yes." * streamed)
        reply = ask(model, WITH_TOOL, streamed)
    assert (json.loads(reply.tool_arguments), reply.finish) == ({"code": "1"}, "stop")
    if prefix == "anthropic":
        assert server.requests[-1]["tool_choice"]["type"] in ("any", "tool")
    else:
        assert server.requests[-1]["toolConfig"]["functionCallingConfig"]["mode"] == "ANY"


def test_a_tool_is_only_offered_to_a_model_that_cannot_be_forced_while_it_thinks():
    with ProviderServer(Answer(tool_arguments="{}")) as server:
        model = as_model("anthropic:claude-haiku-4-5", base_url=server.url, reasoning_effort="low")
        assert ask(model, WITH_TOOL).tool_arguments == "{}"
    [body] = server.requests
    assert (body["thinking"]["type"], body["tool_choice"]["type"]) == ("enabled", "auto")


def test_what_repeats_is_marked_for_anthropics_cache():
    def marked(body):
        blocks = [*body["tools"], *body["system"], *(b for each in body["messages"] for b in each["content"])]
        return [b.get("text") or b["name"] for b in blocks if isinstance(b, dict) and "cache_control" in b]

    request = dataclasses.replace(CHAT, tool=WITH_TOOL.tool)
    with ProviderServer("ok") as server:
        ask(named("anthropic", server), request)
        ask(named("anthropic", server, cache=False), request)
    assert list(map(marked, server.requests)) == [["solution", "Rules", "One", "Second"], []]
    assert "cache_control" not in server.requests[0]  # That would be a fifth mark, and the API takes four.


@both_providers
def test_a_conversation_may_have_blank_messages_and_end_with_the_start_of_a_reply(prefix):
    turns = [("system", "Rules"), ("user", ""), ("assistant", ""), ("user", "Go"), ("assistant", "Agent:")]
    with ProviderServer("ok") as server:
        assert (
            ask(named(prefix, server), ModelRequest([{"role": r, "content": c} for r, c in turns])).text
            == "ok"
        )
    sent = json.dumps(server.requests)
    assert '"text": ""' not in sent and "Rules" in sent and "Agent:" in sent


@both_providers
def test_an_image_is_scaled_to_fit_and_one_that_is_refused_is_left_out(prefix):
    tall = ModelRequest(
        [{"role": "user", "content": "Look", "images": [as_url(Image.new("L", (3, 12_000)))]}]
    )
    with ProviderServer(["ok", Refuse(400, "Could not process image"), "ok", "ok"]) as server:
        model = named(prefix, server)
        assert [ask(model, request).text for request in (tall, WITH_IMAGE, WITH_IMAGE)] == ["ok"] * 3
    scaled, *later = map(json.dumps, server.requests)
    assert "to 2 x 8000 pixels" in scaled and "image/png" in scaled
    assert [("QUJD" in body, "left out" in body) for body in later] == [
        (True, False),
        (False, True),
        (False, True),
    ]


@both_providers
def test_a_variation_changes_our_settings_and_an_objects_own(prefix):
    again = dataclasses.replace(HELLO, variation=2)
    with ProviderServer("ok") as server:
        cold = native(prefix, server, {"temperature": 0, "seed": 5})
        for model in [named(prefix, server, temperature=0), cold, FallbackModel(WrapperModel(cold))]:
            ask(as_model(model))
            ask(as_model(model), again)
        ask(named(prefix, server), again)
    assert temperatures(server) == [0, 0.8, 0, 0.8, 0, 0.8, None]
    assert cold.settings == {"temperature": 0, "seed": 5}
    if prefix == "google":
        assert [body["generationConfig"]["seed"] for body in server.requests[2:4]] == [5, 7]


@both_providers
@pytest.mark.parametrize(
    ("refusal", "kind", "said"),
    [
        (
            Refuse(401, f"Bad key {KEY}"),
            ModelError,
            r"refused the API key \(401\). Set \w+_API_KEY.*Bad key \[key\]",
        ),
        (Refuse(404, "No such model"), ModelError, "gave 404 for the model 'm'"),
        (Refuse(400, "prompt is too long"), ModelError, "too long for the context"),
        (Refuse(400, "max_tokens: too many"), ModelError, "refused the setting max_tokens"),
        (Refuse(400, "Tools are not supported"), ToolRefusedError, "Tools are not supported"),
        (Refuse(500, "Broken"), ModelError, "gave 500 for the model 'm': Broken"),
        (Raw(f"<html>{KEY}</html>", "text/html"), ModelError, "The server at .* failed"),
    ],
    ids=["key", "name", "length", "setting", "tool", "server", "html"],
)
def test_an_error_names_its_cause_and_never_the_key(prefix, refusal, kind, said):
    with ProviderServer(refusal) as server, pytest.raises(ModelError, match=said) as caught:
        ask(named(prefix, server, api_key=KEY, max_retries=0), WITH_TOOL)
    assert (type(caught.value), caught.value.status) == (kind, getattr(refusal, "status", None))
    assert KEY not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


@both_providers
def test_the_keys_of_objects_are_hidden_too(prefix):
    with ProviderServer(Refuse(403, f"Bad key {KEY}")) as server:
        client = httpx2.AsyncClient(timeout=60, headers={"Connection": "close"})
        for model in [FallbackModel(native(prefix, server)), native(prefix, server, http_client=client)]:
            with pytest.raises(ModelError, match=r"Bad key \[key\]"):
                ask(as_model(model))


@pytest.mark.slow
@both_providers
def test_a_server_that_is_down_silent_or_cut_off(prefix):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ModelError, match=r"connection to the model server at .* failed"):
            ask(as_model(f"{prefix}:m", base_url=url, max_retries=0))
    with ProviderServer(Answer("Late", hold=True)) as server, pytest.raises(ModelError, match="in time"):
        ask(named(prefix, server, timeout=timedelta(milliseconds=50), max_retries=0))
    with (
        ProviderServer(Answer("Half of a reply", drop="cleanly")) as server,
        pytest.raises(ModelError, match=r"(?i)stream"),
    ):
        ask(named(prefix, server, timeout=math.inf), streamed=True)


def test_an_overload_inside_a_stream_is_retried(monkeypatch):
    monkeypatch.setattr(_calls, "_FIRST_RETRY_SECONDS", 0)
    overloaded = events_of({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
    with ProviderServer([overloaded, Refuse(529), "ok", *[overloaded] * 3, "unused"]) as server:
        assert ask(named("anthropic", server), streamed=True).text == "ok"
        with pytest.raises(ModelError, match="Overloaded"):
            ask(named("anthropic", server), streamed=True)


@both_providers
def test_a_pickle_works_and_holds_no_key_from_the_environment(prefix, monkeypatch):
    variable, header = {
        "anthropic": ("ANTHROPIC_API_KEY", "authorization"),
        "google": ("GEMINI_API_KEY", "x-goog-api-key"),
    }[prefix]
    with ProviderServer("ok") as server:
        models = [named(prefix, server), as_model(FallbackModel(native(prefix, server)))]
        assert ask(pickle.loads(pickle.dumps(models[1]))).text == "ok"
        monkeypatch.setenv(variable, KEY)
        pickles = list(map(pickle.dumps, models))
        monkeypatch.setenv(variable, "the-workers-key")
        for each in pickles:
            assert KEY.encode() not in each
            assert ask(pickle.loads(each)).text == "ok"
        with pytest.raises(UsageError, match="cannot be sent to another process"):
            pickle.dumps(as_model(native(prefix, server, http_client=httpx2.AsyncClient(timeout=60))))
    assert [headers[header].removeprefix("Bearer ") for headers in server.headers] == [
        KEY,
        "the-workers-key",
        "the-workers-key",
    ]


def test_an_object_can_serve_its_owners_loop_as_well():
    async def main(model):
        question = [messages.ModelRequest.user_text_prompt("Hello")]
        async with model:
            texts = [(await direct.model_request(model, question)).text]
            # This loop is blocked, as a notebook's is, so its open connection could not be read.
            texts.append(callers.run(as_model(model, timeout=5000, max_retries=0).generate, HELLO).text)
            return [*texts, (await direct.model_request(model, question)).text]

    with ProviderServer(["1", "2", "3"]) as server:
        assert asyncio.run(main(native("anthropic", server))) == ["1", "2", "3"]


def test_an_openai_object_gets_its_phase_back_and_its_breakpoints():
    with ProviderServer(Refuse(400, "Enough")) as server, pytest.raises(ModelError, match="Enough"):
        ask(as_model(OpenAIResponsesModel("gpt-6.2-sol", provider=OpenAIProvider(server.url, KEY))), CHAT)
    items = server.requests[0]["input"]
    assert [item.get("phase") for item in items] == [None, None, "final_answer", None]
    assert ["prompt_cache_breakpoint" in json.dumps(item) for item in items] == [True, True, False, True]


def test_commentary_is_thinking_and_a_model_without_a_connection_works():
    def answer(history, info):
        aside = messages.TextPart(
            "Let me look.", provider_name="function", provider_details={"phase": "commentary"}
        )
        return messages.ModelResponse([aside, messages.TextPart(f"{info.instructions}, {len(history)}")])

    reply = ask(as_model(FunctionModel(answer)), CHAT)
    assert (reply.text, reply.thinking, reply.is_whole, reply.finish_is_known) == (
        "Rules, 3",
        "Let me look.",
        True,
        False,
    )


def test_a_model_that_cannot_stream_gives_its_text_at_once():
    class Whole(Model):
        model_name = system = "whole"

        async def request(self, *_):
            return messages.ModelResponse([messages.TextPart("All of it")])

    heard = []
    assert ask(as_model(Whole()), streamed=True, heard=heard).text == "All of it"
    assert heard == ["All of it"]


def test_names(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://user:secret@127.0.0.1:9")
    monkeypatch.setenv("LANGCODE_MODEL", "anthropic:a:b")
    assert repr(as_model(None)) == "ProviderModel('anthropic:a:b', base_url='http://127.0.0.1:9')"
    assert as_model(None, top_k=3, max_tokens=None, extra_headers={"key": KEY}).settings == {"top_k": 3}
    for name in ("mistral:7b", "openai:gpt", "google/gemma:2b", "anthropic"):
        assert (type(as_model(name)), as_model(name).name) == (OpenAIModel, name)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: as_model("anthropic:"), "name after the colon"),
        (lambda: as_model("anthropic:m", max_token=5), "'max_token' is not one of"),
        (lambda: as_model("anthropic:m", base_url="localhost:80"), "must look like"),
        (lambda: as_model(FunctionModel(print), api_key="k"), "go with a name"),
        (lambda: as_model(print, temperature=0), "takes settings"),
        (lambda: ProviderModel("mistral:7b"), "not 'mistral:7b'"),
    ],
)
def test_bad_arguments(make, said):
    with pytest.raises(UsageError, match=said):
        make()


@both_providers
def test_a_missing_or_mangled_key_is_found_without_a_request(prefix):
    with pytest.raises(ModelError, match=r"needs a key. Set (ANTHROPIC|GEMINI)_API_KEY"):
        as_model(f"{prefix}:m").check_key()
    with pytest.raises(ModelError, match="Copy it again"):
        as_model(f"{prefix}:m", api_key="ab\ncd").check_key()


@pytest.mark.parametrize("missing", ["anthropic", "pydantic_ai.models.anthropic"])
def test_a_missing_extra_gives_the_install_command(missing, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(MissingExtraError, match=r"pip install .*\[providers\]"):
        as_model("anthropic:m")
