"""What the library tells operators: its logger, and OpenTelemetry spans that follow the conventions for generative AI.

Nothing here imports OpenTelemetry. Spans are made only once the application has set a tracer provider.
"""

import bisect
import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from langcode._support.text import clip

log = logging.getLogger("langcode")
"""It records starts, deaths, restores and retries, and never code, output or secrets."""
log.addHandler(logging.NullHandler())

CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CAPTURING = ("true", "span_only", "span_and_event")
_CONTENT_CHARS = 40_000
_SHORTEST_TEXT = 20


class Span:
    """A span in progress. Its methods do nothing while tracing is off."""

    def __init__(self, native: Any = None) -> None:
        self._native = native if native is not None and native.is_recording() else None

    def set(self, attributes: Mapping[str, Any]) -> None:
        """Record facts that hold no code, output or prompt. Values of None are left out."""
        if self._native is not None:
            self._native.set_attributes({key: it for key, it in attributes.items() if it is not None})

    @property
    def wants_content(self) -> bool:
        """Whether the user has asked for code, output and prompts to be recorded."""
        return self._native is not None and os.environ.get(CAPTURE_VARIABLE, "").lower() in _CAPTURING

    def content(self, key: str, value: Any) -> None:
        """Record code, output or a prompt, if the user has asked for that. Anything but text goes as JSON."""
        if self.wants_content:
            try:
                text = value if isinstance(value, str) else _as_json(value)
            except (
                TypeError,
                ValueError,
                RecursionError,
            ):  # A key that is not text, or a value that holds itself.
                text = repr(value)
            self.set({key: clip(text, _CONTENT_CHARS).encode(errors="backslashreplace").decode()})

    def usage(self, input_tokens: int | None, output_tokens: int | None) -> None:
        """Record the tokens of a model call, or of a whole run."""
        self.set({"gen_ai.usage.input_tokens": input_tokens, "gen_ai.usage.output_tokens": output_tokens})

    def cell_ended(self, code: str, result: Any) -> None:
        """Record a cell's `ExecutionResult`."""
        if self._native is not None:
            self.set({"langcode.cell.status": result.status, "langcode.cell.state_lost": result.state_lost})
            self.content("langcode.cell.code", code)
            self.content("langcode.cell.output", result.text)
            if result.error:
                raised = result.exception if result.status == "error" else None
                self.fail(raised.name if raised else result.status)

    def fail(self, kind: str) -> None:
        """Mark the span as failed. `kind` is a class's name or a status, never a message."""
        if self._native is not None:
            self._native.set_attribute("error.type", kind)
            self._native.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR)


def _as_json(value: Any) -> str:
    """JSON within the limit. What is inside the value is shortened, since cutting the text would leave it invalid."""
    data = json.loads(json.dumps(value, default=repr), parse_constant=str)  # JSON has no NaN.
    if len(text := json.dumps(data)) <= _CONTENT_CHARS:
        return text
    limits = range(_SHORTEST_TEXT, _CONTENT_CHARS)
    fitting = bisect.bisect(
        limits, _CONTENT_CHARS, key=lambda limit: len(json.dumps(_shortened(data, limit)))
    )
    return json.dumps(_shortened(data, limits[fitting - 1]) if fitting else clip(text, _CONTENT_CHARS // 4))


def _shortened(data: Any, limit: int) -> Any:
    """JSON data with at most `limit` characters in each text, and `limit` items in each list or dict."""
    if isinstance(data, str):
        return clip(data, limit)
    if not isinstance(data, list | dict):
        return data
    items = list(data.items()) if isinstance(data, dict) else data
    if len(items) > limit:
        items = items[: limit // 2] + items[-(limit // 2) :]
    if isinstance(data, dict):
        return {clip(key, limit): _shortened(item, limit) for key, item in items}
    return [_shortened(item, limit) for item in items]


_OFF = contextlib.nullcontext(Span())
Tracing = contextlib.AbstractContextManager[Span]


def trace_run(agent: str) -> Tracing:
    """The span of one run or turn of an agent, such as "CodeAgent"."""
    return _operation("invoke_agent", agent, {"gen_ai.agent.name": agent})


def trace_attempt(number: int) -> Tracing:
    """The span of one attempt within a run."""
    return _span("attempt", {"langcode.attempt.number": number})


def trace_model_call(model: str, provider: str) -> Tracing:
    """The span of one request to a model, with its retries."""
    attributes = {"gen_ai.request.model": model, "gen_ai.provider.name": provider}
    return _operation("chat", model, attributes, kind="CLIENT")


def trace_cell(session_id: str, cell_id: str) -> Tracing:
    """The span of one cell."""
    return _span("run_cell", {"langcode.session.id": session_id, "langcode.cell.id": cell_id})


def trace_tool_call(name: str) -> Tracing:
    """The span of one call of a tool."""
    return _operation("execute_tool", name, {"gen_ai.tool.name": name, "gen_ai.tool.type": "function"})


def _operation(operation: str, subject: str, attributes: dict[str, Any], kind: str = "INTERNAL") -> Tracing:
    return _span(f"{operation} {subject}", {"gen_ai.operation.name": operation, **attributes}, kind)


def _span(name: str, attributes: dict[str, Any], kind: str = "INTERNAL") -> Tracing:
    trace: Any = sys.modules.get("opentelemetry.trace")
    if not hasattr(trace, "get_tracer_provider"):  # Not imported, or still being imported by another thread.
        return _OFF
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return _OFF
    return _recording(trace, name, attributes, kind)


@contextlib.contextmanager
def _recording(trace: Any, name: str, attributes: dict[str, Any], kind: str) -> Iterator[Span]:
    # An exception's message can quote code or output, so only its class is recorded.
    with trace.get_tracer("langcode").start_as_current_span(
        name,
        kind=trace.SpanKind[kind],
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as native:
        span = Span(native)
        try:
            yield span
        except Exception as error:
            span.fail(type(error).__name__)
            raise
