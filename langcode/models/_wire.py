"""The JSON of OpenAI's two APIs, chat completions and Responses: building a request, and reading the reply."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from langcode.models._protocol import Finish, Message, ModelReply, ModelRequest, Usage

Json = dict[str, Any]

# The words that servers use for why a reply ended. A reply with any other word is treated as an error.
_FINISHES: dict[Finish, str] = {
    "stop": "stop tool_calls function_call tool_use eos eos_token stop_sequence end end_turn complete completed",
    "length": "length model_length max_tokens max_output_tokens model_context_window_exceeded",
    "refusal": "content_filter content_filtered refusal safety recitation prohibited_content sensitive",
}


class ErrorInAnswer(Exception):
    """A response with status 200 holds an error instead of a reply. `body` is that error."""

    def __init__(self, body: object) -> None:
        self.body = body or "It gave no reason."


def _finish(reason: str) -> Finish:
    word = (
        reason.partition(":")[0].strip().lower()
    )  # Gemini adds a detail, as in "content_filter: RECITATION".
    return next((finish for finish, words in _FINISHES.items() if word in words.split()), "error")


def _usage(counts: Json, input_name: str, output_name: str) -> Usage:
    read, written, total = counts.get(input_name), counts.get(output_name), counts.get("total_tokens")
    thought = (counts.get(f"{output_name}_details") or {}).get("reasoning_tokens")
    # Gemini counts thinking only in the total, and leaves the output's count out if there was only thinking.
    if isinstance(read, int) and isinstance(total, int) and total > read + (written or 0):
        written, thought = total - read, thought or total - read - (written or 0)
    return Usage(read, written, (counts.get(f"{input_name}_details") or {}).get("cached_tokens"), thought)


def _model(answer: Json) -> str | None:
    return str(answer["model"]) if answer.get("model") else None


class ChatExchange:
    """One request to chat completions."""

    path = "/chat/completions"

    def __init__(self) -> None:
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._arguments: list[str] = []
        self._refused = False
        self._finish: str | None = None
        self._finish_is_known = True
        self._usage = Usage()
        self._model: str | None = None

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
        """Add an answer that was not streamed, and return its text."""
        if answer.get("error"):
            raise ErrorInAnswer(answer["error"])
        choice = answer["choices"][0]
        self._finish_is_known = bool(choice.get("finish_reason"))
        finish = choice.get("finish_reason") or "stop"
        # Gemini sends no message with a reply that was filtered or cut off before it began.
        message = choice["message"] if _finish(str(finish)) == "stop" else choice.get("message")
        return self.take_event(answer | {"choices": [{"delta": message, "finish_reason": finish}]})

    def take_event(self, event: Json) -> str:
        """Add one streamed event, and return the text that it brought."""
        if usage := event.get("usage"):
            self._usage = _usage(usage, "prompt_tokens", "completion_tokens")
        self._model = _model(event) or self._model
        choice: Json = next((each for each in event.get("choices") or () if not each.get("index")), {})
        self._finish = choice.get("finish_reason") or self._finish
        delta = choice.get("delta") or {}
        for call in (delta.get("tool_calls") or ())[:1]:
            if not call.get("index"):
                arguments = (call.get("function") or {}).get("arguments") or ""
                self._arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        self._refused |= bool(delta.get("refusal"))
        self._thinking.append(str(delta.get("reasoning_content") or delta.get("reasoning") or ""))
        text = delta.get("content") or delta.get("refusal") or ""
        if not isinstance(text, str):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        self._text.append(text)
        return text

    def reply(self) -> ModelReply | None:
        """`None` if the answer never reached its end."""
        if self._finish is None:
            return None
        return ModelReply(
            "".join(self._text),
            "".join(self._arguments) if self._arguments else None,
            "refusal" if self._refused else _finish(str(self._finish)),
            self._usage,
            self._finish_is_known,
            "".join(self._thinking),
            model=self._model,
        )


class ResponsesExchange:
    """One request to Responses.

    Args:
        phase: Whether to label the assistant's messages. They are all final answers, since a reply's text holds no
            commentary.
        breakpoints: Whether to mark where the parts that later requests repeat end.
    """

    path = "/responses"

    def __init__(self, *, phase: bool, breakpoints: bool) -> None:
        self._phase, self._breakpoints = phase, breakpoints
        self._reply: ModelReply | None = None
        self._limit: int | None = None
        self._in_commentary = False

    def body(self, request: ModelRequest, settings: Json) -> Json:
        # The server marks the last message itself, and an assistant's message cannot be marked.
        markable = [at for at, message in enumerate(request.messages[:-1]) if message["role"] != "assistant"]
        marked = {*markable[:1], *markable[-1:]} if self._breakpoints else set()
        body: Json = {
            "input": [self._message(each, at in marked) for at, each in enumerate(request.messages)]
        }
        if request.tool is not None:
            # With `strict` as None, the server enforces the schema wherever it can.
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
        self._limit = body.get("max_output_tokens")
        return body

    def _message(self, message: Message, is_marked: bool) -> Json:
        content: Any = message["content"]
        if (images := message.get("images", [])) or is_marked:
            content = [{"type": "input_text", "text": content}]
            content += [{"type": "input_image", "image_url": url, "detail": "auto"} for url in images]
        if is_marked:
            content[-1]["prompt_cache_breakpoint"] = {"mode": "explicit"}
        phase = {"phase": "final_answer"} if self._phase and message["role"] == "assistant" else {}
        # OpenAI can do without the type, but llama.cpp cannot on an assistant's message.
        return {"type": "message", "role": message["role"], "content": content, **phase}

    def take_whole(self, answer: Json) -> str:
        """Take the finished response, and return its text."""
        if answer.get("status") == "failed" or answer.get("error"):
            raise ErrorInAnswer(answer.get("error"))
        parts: list[Json] = []
        thoughts: list[Json] = []
        for item in answer["output"]:
            if item["type"] == "reasoning" or item.get("phase") == "commentary":
                thoughts += item.get("content") or item.get("summary") or ()
            elif item["type"] == "message":
                parts += item["content"]
        calls = [item["arguments"] for item in answer["output"] if item["type"] == "function_call"]
        usage = _usage(answer.get("usage") or {}, "input_tokens", "output_tokens")
        finish = _finish(answer.get("status") or "completed")
        if any(part["type"] == "refusal" for part in parts):
            finish = "refusal"
        elif answer.get("status") == "incomplete":
            finish = _finish((answer.get("incomplete_details") or {}).get("reason") or "length")
        elif self._limit and (usage.output_tokens or 0) >= self._limit:
            finish = "length"  # llama.cpp calls a response "completed" even when the limit cut it off.
        self._reply = ModelReply(
            "".join(part.get("text") or part.get("refusal") or "" for part in parts),
            calls[0] if calls else None,
            finish,
            usage,
            thinking="\n".join(part.get("text") or "" for part in thoughts),
            model=_model(answer),
        )
        return self._reply.text

    def take_event(self, event: Json) -> str:
        """Add one streamed event, and return the text that it brought."""
        match event["type"]:
            case "response.output_item.added":
                self._in_commentary = event["item"].get("phase") == "commentary"
            case "response.output_text.delta" | "response.refusal.delta" if not self._in_commentary:
                return str(event["delta"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self.take_whole(event["response"])
            case "error":
                raise ErrorInAnswer(event)
        return ""

    def reply(self) -> ModelReply | None:
        """`None` if the answer never reached its end."""
        return self._reply
