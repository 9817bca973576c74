"""One request through pydantic-ai's model layer: langcode's messages as its own, and its response as a reply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic_ai import direct, messages
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.tools import ToolDefinition

from langcode.models._protocol import Finish, Message, ModelReply, ModelRequest, OnText, Usage

_FINISHES: dict[str | None, Finish] = {
    "stop": "stop",
    "tool_call": "stop",
    "length": "length",
    "content_filter": "refusal",
}


async def exchange(
    model: Model, request: ModelRequest, settings: dict[str, Any], marks_cache: bool, on_text: OnText | None
) -> ModelReply | None:
    """Send the request, and return the reply, or None if its stream ended early. Raises pydantic-ai's errors."""
    parameters = ModelRequestParameters()
    if (tool := request.tool) is not None:
        # An output tool is forced where the model allows that, and only offered where it does not, as while thinking.
        definition = ToolDefinition(
            name=tool.name,
            description=tool.description,
            parameters_json_schema=tool.parameters,
            kind="output",
        )
        parameters = ModelRequestParameters(
            output_mode="tool", output_tools=[definition], allow_text_output=False
        )
    if marks_cache:  # This marks the system prompt and the tool. `_history` marks the messages.
        settings = settings | {"cache": {"messages": False}}
    history = _history(request.messages, model.system, marks_cache)
    options: dict[str, Any] = {
        "model_settings": settings,
        "model_request_parameters": parameters,
        "instrument": False,
    }
    if on_text is None:
        return _reply(await direct.model_request(model, history, **options))

    async with direct.model_request_stream(model, history, **options) as stream:
        answers = set()
        async for event in stream:
            text = ""
            if isinstance(event, messages.PartStartEvent) and (answer := _as_answer(event.part)):
                answers.add(event.index)
                text = answer.content
            elif isinstance(event, messages.PartDeltaEvent) and isinstance(
                event.delta, messages.TextPartDelta
            ):
                text = event.delta.content_delta if event.index in answers else ""
            if text:
                await on_text(text)
        response = stream.get()
    return None if response.state == "incomplete" else _reply(response)


def _history(conversation: Sequence[Message], system: str, marks_cache: bool) -> list[messages.ModelMessage]:
    instructions = "\n\n".join(each["content"] for each in conversation if each["role"] == "system") or None
    history: list[messages.ModelMessage] = []
    asked: list[list[messages.UserContent]] = []
    for message in conversation:
        text = message["content"] if message["content"].strip() else "(empty)"  # The APIs refuse blank text.
        if message["role"] == "assistant":
            # OpenAI wants each message's phase back. A reply's text is never commentary.
            part = messages.TextPart(text, provider_name=system, provider_details={"phase": "final_answer"})
            history.append(messages.ModelResponse([part]))
        elif message["role"] == "user":
            asked.append([text, *map(_image, message.get("images", ()))])
            history.append(
                messages.ModelRequest([messages.UserPromptPart(asked[-1])], instructions=instructions)
            )
    if marks_cache and asked:
        asked[-1].append(messages.CachePoint())
        if len(asked) > 1 and system == "anthropic":
            asked[-1].insert(0, messages.CachePoint())  # This marks the end of the message before.
        elif len(asked) > 1:  # The other APIs can mark only a user's message.
            asked[-2].append(messages.CachePoint())
    return history


def _image(url: str) -> messages.UserContent:
    return messages.BinaryContent.from_data_uri(url) if url.startswith("data:") else messages.ImageUrl(url)


def _as_answer(part: object) -> messages.TextPart | None:
    """The part, if it is text of the answer, and not commentary on the way to it."""
    if isinstance(part, messages.TextPart) and (part.provider_details or {}).get("phase") != "commentary":
        return part
    return None


def _reply(response: messages.ModelResponse) -> ModelReply:
    written = [part for part in response.parts if isinstance(part, messages.TextPart | messages.ThinkingPart)]
    # pydantic-ai has no finish reason both for a model that gives none, and for one that it does not know.
    has_reason = bool(response.finish_reason or (response.provider_details or {}).get("finish_reason"))
    counts, usage = response.usage, Usage()
    if counts.total_tokens:
        usage = Usage(
            counts.input_tokens,
            counts.output_tokens,
            counts.cache_read_tokens or None,
            counts.output_reasoning_tokens or None,
        )
    return ModelReply(
        text="".join(part.content for part in written if _as_answer(part)),
        tool_arguments=next((call.args_as_json_str() for call in response.tool_calls), None),
        finish=_FINISHES.get(response.finish_reason, "error") if has_reason else "stop",
        usage=usage,
        finish_is_known=has_reason,
        thinking="\n".join(part.content for part in written if not _as_answer(part)),
        model=response.model_name,
    )
