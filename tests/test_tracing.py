import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from langcode._support.telemetry import CAPTURE_VARIABLE
from langcode.agent import CodeAgent
from langcode.models import OpenAIModel
from tests.support.openai_server import OpenAIServer


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # `set_tracer_provider` cannot be undone.
    monkeypatch.delenv(CAPTURE_VARIABLE, raising=False)
    return exporter.get_finished_spans


def price(item: str) -> float:
    return {"sencha": 2.5}[item]


def ask(jupyter):
    replies = [f"```python\nprint(price('{item}'))\n```" for item in ("oolong", "sencha")]
    with OpenAIServer(replies) as server:
        model = OpenAIModel("tiny", base_url=server.url, api_key="none")
        assert CodeAgent(model, jupyter, tools=[price]).run("What does sencha cost?").success


def test_a_run_is_a_tree_of_spans_without_its_content(jupyter, spans):
    ask(jupyter)
    by_id = {span.context.span_id: span for span in spans()}

    def path(span):
        return [*(path(by_id[span.parent.span_id]) if span.parent else ()), span.name]

    calls = [span for span in spans() if span.name == "execute_tool price"]
    assert [path(span) for span in calls] == [
        ["invoke_agent CodeAgent", "attempt", "run_cell", "execute_tool price"]
    ] * 2
    assert [span.attributes.get("error.type") for span in calls] == ["KeyError", None]
    assert [by_id[span.parent.span_id].status.is_ok for span in calls] == [False, True]
    chats = [span for span in spans() if span.name == "chat tiny"]
    assert [path(span)[1] for span in chats] == ["attempt"] * 2
    assert chats[0].kind == trace.SpanKind.CLIENT and chats[0].attributes["gen_ai.operation.name"] == "chat"
    used = "gen_ai.usage.input_tokens"
    assert spans()[-1].attributes[used] == sum(span.attributes[used] for span in chats) > 0
    everything = "".join(span.to_json() for span in spans())
    assert "sencha" not in everything and "oolong" not in everything


def test_content_is_recorded_when_asked_for(jupyter, spans, monkeypatch):
    monkeypatch.setenv(CAPTURE_VARIABLE, "true")
    ask(jupyter)
    last = {span.name: span.attributes for span in spans()}
    assert last["execute_tool price"]["gen_ai.tool.call.arguments"] == '{"item": "sencha"}'
    assert last["execute_tool price"]["gen_ai.tool.call.result"] == "2.5"
    assert "price('sencha')" in last["run_cell"]["langcode.cell.code"]
    assert last["run_cell"]["langcode.cell.output"].strip() == "2.5"
    assert "What does sencha cost?" in last["chat tiny"]["gen_ai.input.messages"]


def test_nothing_of_opentelemetry_is_imported_unasked():
    code = (
        "import sys; from langcode import Jupyter\n"
        "with Jupyter.local() as jupyter: jupyter.expose(abs); jupyter.run_cell('abs(-1)')\n"
        "sys.exit('opentelemetry' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
