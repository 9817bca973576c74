"""The spans of model calls, and of the agents that make them."""

import json

import pytest

from langcode._support.telemetry import CAPTURE_VARIABLE
from langcode.autograms import read_autogram
from langcode.coa import CoAAgent
from langcode.models import ModelRequest, OpenAIModel, as_model
from tests.coa.kit import add
from tests.models.test_openai import HELLO, ask
from tests.support.openai_server import OpenAIServer
from tests.support.provider_server import ProviderServer, Rich

trace = pytest.importorskip("opentelemetry.trace")
sdk = pytest.importorskip("opentelemetry.sdk.trace")


@pytest.fixture
def spans(monkeypatch):
    ended = []

    class Keeper(sdk.SpanProcessor):
        def on_end(self, span):
            ended.append(span)

    provider = sdk.TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(Keeper())
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # The public setter works once in a process.
    return ended


def parents(spans):
    names = {span.context.span_id: span.name for span in spans}
    return {(span.name, span.parent and names[span.parent.span_id]) for span in spans}


def test_a_plan_holds_its_model_calls_and_no_prompt(spans):
    with OpenAIServer(["[FUNC add(1, 2) = y1]", "Three."]) as server:
        CoAAgent(OpenAIModel("m", base_url=server.url, max_tokens=50), [add]).run("A private question?")
    run = "invoke_agent CoAAgent"
    assert parents(spans) == {
        (run, None),
        ("attempt", run),
        ("chat m", "attempt"),
        ("execute_tool add", "attempt"),
        ("chat m", run),
    }
    call, whole = (span.attributes for span in spans[-2:])
    assert (call["gen_ai.request.max_tokens"], call["gen_ai.response.finish_reasons"]) == (50, ("stop",))
    assert (call["gen_ai.usage.input_tokens"], whole["gen_ai.usage.input_tokens"]) == (10, 20)
    assert "private" not in "".join(span.to_json() for span in spans)


def test_a_streamed_turn_holds_its_model_call_and_its_text_if_asked(spans, monkeypatch):
    monkeypatch.setenv(CAPTURE_VARIABLE, "true")
    with OpenAIServer("Good day.") as server:
        list(read_autogram("exec_node(action='chat')", OpenAIModel("m", base_url=server.url)).stream())
    assert parents(spans) == {("invoke_agent Autogram", None), ("chat m", "invoke_agent Autogram")}
    assert "Good day." in spans[0].attributes["gen_ai.output.messages"]


@pytest.mark.parametrize(("count", "text"), [(3, 'é"\n' * 30_000), (5_000, "Short")], ids=["long", "many"])
def test_a_large_request_is_recorded_as_valid_json(spans, monkeypatch, count, text):
    monkeypatch.setenv(CAPTURE_VARIABLE, "true")
    request = ModelRequest([{"role": "user", "content": f"{number} {text} end"} for number in range(count)])
    with OpenAIServer("ok") as server:
        ask(OpenAIModel("m", base_url=server.url), request)
    recorded = spans[0].attributes["gen_ai.input.messages"]
    assert 30_000 < len(recorded) <= 40_000
    first, *_, last = (message["parts"][0]["content"] for message in json.loads(recorded))
    assert first.startswith("0 ") and last.startswith(f"{count - 1} ") and last.endswith(" end")
    assert spans[0].attributes["gen_ai.response.model"] == "m"


def test_a_providers_call_has_a_span_with_its_cached_tokens_and_its_model(spans):
    with ProviderServer(Rich("ok", usage=(100, 30), cached=80, reasoning=20)) as server:
        model = as_model("anthropic:m", base_url=server.url, temperature=0, max_tokens=50)
        ask(model, ModelRequest(HELLO.messages, variation=1))
    [span] = [span for span in spans if span.instrumentation_scope.name == "langcode"]
    assert (span.name, dict(span.attributes)) == (
        "chat m",
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "anthropic",
            "gen_ai.request.model": "m",
            "gen_ai.request.max_tokens": 50,
            "gen_ai.request.temperature": 0.8,
            "gen_ai.response.model": "m-001",
            "gen_ai.response.finish_reasons": ("stop",),
            "gen_ai.usage.input_tokens": 100,
            "gen_ai.usage.output_tokens": 30,
            "gen_ai.usage.cache_read.input_tokens": 80,
            "gen_ai.usage.reasoning.output_tokens": 20,
        },
    )
    # Anthropic's SDK makes a span too, inside ours.
    assert all(other.parent.span_id == span.context.span_id for other in spans if other is not span)
