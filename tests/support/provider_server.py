"""A loopback server that speaks Anthropic's Messages API and Gemini's, whole or streamed.

It takes the same answers as `OpenAIServer`, and `Rich` for what those cannot say.
"""

import json
from dataclasses import dataclass

from tests.support.openai_server import Answer, OpenAIServer, Raw, Refuse, _Handler, _pieces

ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error"}


@dataclass
class Rich(Answer):
    thinking: str = ""
    cached: int = 0  # These two are part of `usage`.
    reasoning: int = 0


class ProviderServer(OpenAIServer):
    def __enter__(self):
        super().__enter__()
        self._http.RequestHandlerClass = _ProviderHandler
        self.url = self.url.removesuffix("/v1")
        return self


class _ProviderHandler(_Handler):
    protocol_version = "HTTP/1.1"  # Connections stay open, as they do with the real servers.

    def _reply(self, owner, body):
        is_anthropic = self.path.startswith("/v1/messages")
        answer = owner.answer(body)
        if isinstance(answer, Refuse):
            kind = (
                {"type": ERROR_TYPES.get(answer.status, "api_error")}
                if is_anthropic
                else {"code": answer.status}
            )
            return self._send(answer.status, Raw(json.dumps({"error": {"message": answer.message, **kind}})))
        if isinstance(answer, Raw):
            return self._send(200, answer)
        if answer.hold:
            owner.closing.wait()
        whole, events = (_anthropic if is_anthropic else _gemini)(Rich(**vars(answer)), body)
        if not (body.get("stream") or "streamGenerateContent" in self.path):
            return self._send(200, Raw(json.dumps(whole)))
        return self._send(200, events_of(*events[: 3 if is_anthropic else 1] if answer.drop else events))


def events_of(*events):
    """A stream of these JSON events, named by their types."""
    names = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
    lines = [f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events, strict=True)]
    return Raw("".join(lines), "text/event-stream")


def _anthropic(answer, body):
    blocks, events = [], []

    def add(block, key, empty, delta_type, delta_key, text):
        index = len(blocks)
        blocks.append(block)
        events.append({"type": "content_block_start", "index": index, "content_block": block | {key: empty}})
        for piece in _pieces(text):
            delta = {"type": delta_type, delta_key: piece}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})

    if thinking := answer.thinking:
        block = {"type": "thinking", "thinking": thinking, "signature": "s"}
        add(block, "thinking", "", "thinking_delta", "thinking", thinking)
    if answer.text:
        add({"type": "text", "text": answer.text}, "text", "", "text_delta", "text", answer.text)
    if arguments := answer.tool_arguments:
        block = {
            "type": "tool_use",
            "id": "t1",
            "name": body["tools"][0]["name"],
            "input": json.loads(arguments),
        }
        add(block, "input", {}, "input_json_delta", "partial_json", arguments)
    stop = "tool_use" if arguments else "end_turn"
    reason = {"stop": stop, "length": "max_tokens"}.get(answer.finish, answer.finish)
    read, written = answer.usage
    usage = {
        "input_tokens": read - answer.cached,
        "cache_read_input_tokens": answer.cached,
        "output_tokens": 0,
    }
    output = {"output_tokens": written, "output_tokens_details": {"thinking_tokens": answer.reasoning}}
    head = {"id": "m1", "type": "message", "role": "assistant", "model": f"{body['model']}-001"}
    return head | {"content": blocks, "stop_reason": reason, "usage": usage | output}, [
        {"type": "message_start", "message": head | {"content": [], "usage": usage}},
        *events,
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": output},
        {"type": "message_stop"},
    ]


def _gemini(answer, body):
    parts = [{"text": answer.thinking, "thought": True}] if answer.thinking else []
    parts += [{"text": piece} for piece in _pieces(answer.text)]
    if answer.tool_arguments:
        name = body["tools"][0]["functionDeclarations"][0]["name"]
        parts.append({"functionCall": {"name": name, "args": json.loads(answer.tool_arguments)}})
    read, written = answer.usage
    usage = {
        "promptTokenCount": read,
        "cachedContentTokenCount": answer.cached,
        "candidatesTokenCount": written - answer.reasoning,
        "thoughtsTokenCount": answer.reasoning,
        "totalTokenCount": read + written,
    }
    reason = {"stop": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}.get(answer.finish, "OTHER")

    def chunk(parts, **end):
        candidate = {"content": {"role": "model", "parts": parts}, **end}
        return {"candidates": [candidate], "modelVersion": "m-001", "usageMetadata": usage}

    return chunk(parts, finishReason=reason), [
        *(chunk([part]) for part in parts),
        chunk([], finishReason=reason),
    ]
