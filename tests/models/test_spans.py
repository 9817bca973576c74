"""The spans of model calls, and of the agents that make them."""

import pytest

from langcode._support.telemetry import CAPTURE_VARIABLE
from langcode.autograms import read_autogram
from langcode.coa import CoAAgent
from langcode.models import OpenAIModel
from tests.coa.kit import add
from tests.support.openai_server import OpenAIServer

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
