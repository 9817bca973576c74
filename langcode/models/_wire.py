"""OpenAI's two APIs as JSON: the body of a request, and the reply that its answer adds up to. No I/O."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, Literal

from langcode.errors import ModelError
from langcode.models._protocol import Message, ModelReply, ModelRequest, Usage

Json = dict[str, Any]
Finish = Literal["stop", "length", "refusal"]


class ChatExchange:
    """One request to chat completions."""

    path = "/chat/completions"

    def __init__(self) -> None:
        self._text: list[str] = []
        self._arguments: list[str] = []
        self._refused = False
        self._finish: str | None = None
        self._usage = Usage()

    def body(self, request: ModelRequest, settings: Json) -> Json:
        body: Json = {"messages": [self._message(message) for message in request.messages]}
        if request.tool is not None:
            body["tools"] = [{"type": "function", "function": dataclasses.asdict(request.tool)}]
            body["tool_choice"] = {"type": "function", "function": {"name": request.tool.name}}
        return body | settings

    @staticmethod
    def _message(message: Message) -> Json:
        content: Any = message["content"]
        if images := message.get("images"):
            content = [{"type": "text", "text": content}]
            content += [{"type": "image_url", "image_url": {"url": url}} for url in images]
        return {"role": message["role"], "content": content}

    def take_whole(self, answer: Json) -> str:
        choice = answer["choices"][0]
        whole = {"delta": choice["message"], "finish_reason": choice.get("finish_reason") or "stop"}
        return self.take_event({"choices": [whole], "usage": answer.get("usage")})

    def take_event(self, event: Json) -> str:
        """Add one streamed event, and give the text that it brought."""
        if usage := event.get("usage"):
            self._usage = Usage(usage.get("prompt_tokens"), usage.get("completion_tokens"))
        choice: Json = next((each for each in event.get("choices") or () if not each.get("index")), {})
        self._finish = choice.get("finish_reason") or self._finish
        delta = choice.get("delta") or {}
        for call in (delta.get("tool_calls") or ())[:1]:
            if not call.get("index"):
                arguments = (call.get("function") or {}).get("arguments") or ""
                self._arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        self._refused |= bool(delta.get("refusal"))
        text = delta.get("content") or delta.get("refusal") or ""
        if not isinstance(text, str):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        self._text.append(text)
        return text

    def reply(self) -> ModelReply | None:
        """`None` if the answer never reached its end."""
        if self._finish is None:
            return None
        finish: Finish = "stop"
        if self._finish == "length":
            finish = "length"
        elif self._refused or self._finish == "content_filter":
            finish = "refusal"
        arguments = "".join(self._arguments) if self._arguments else None
        return ModelReply("".join(self._text), arguments, finish, self._usage)


class ResponsesExchange:
    """One request to Responses."""

    path = "/responses"

    def __init__(self) -> None:
        self._reply: ModelReply | None = None

    def body(self, request: ModelRequest, settings: Json) -> Json:
        body: Json = {"input": [self._message(message) for message in request.messages]}
        if request.tool is not None:
            # Unset, the server is strict wherever the schema allows it.
            body["tools"] = [{"type": "function", "strict": None, **dataclasses.asdict(request.tool)}]
            body["tool_choice"] = {"type": "function", "name": request.tool.name}
        # Users know these settings by their chat names, and need not know which API is in use.
        for name, value in settings.items():
            if name in ("max_tokens", "max_completion_tokens"):
                body["max_output_tokens"] = value
            elif name == "reasoning_effort":
                body["reasoning"] = {"effort": value}
            else:
                body[name] = value
        return body

    @staticmethod
    def _message(message: Message) -> Json:
        content: Any = message["content"]
        if images := message.get("images"):
            content = [{"type": "input_text", "text": content}]
            content += [{"type": "input_image", "image_url": url, "detail": "auto"} for url in images]
        return {"role": message["role"], "content": content}

    def take_whole(self, answer: Json) -> str:
        if answer.get("status") == "failed":
            raise ModelError((answer.get("error") or {}).get("message") or "It gave no reason.")
        output = answer["output"]
        parts = [part for item in output if item["type"] == "message" for part in item["content"]]
        calls = [item["arguments"] for item in output if item["type"] == "function_call"]
        reason = (answer.get("incomplete_details") or {}).get("reason")
        finish: Finish = "stop"
        if reason == "content_filter" or any(part["type"] == "refusal" for part in parts):
            finish = "refusal"
        elif answer.get("status") == "incomplete":
            finish = "length"
        usage = answer.get("usage") or {}
        self._reply = ModelReply(
            "".join(part.get("text") or part.get("refusal") or "" for part in parts),
            calls[0] if calls else None,
            finish,
            Usage(usage.get("input_tokens"), usage.get("output_tokens")),
        )
        return self._reply.text

    def take_event(self, event: Json) -> str:
        match event["type"]:
            case "response.output_text.delta" | "response.refusal.delta":
                return str(event["delta"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self.take_whole(event["response"])
            case "error":
                raise ModelError(event["message"])
        return ""

    def reply(self) -> ModelReply | None:
        return self._reply
