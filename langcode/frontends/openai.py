"""Offer a session as a tool in your own OpenAI tool-calling loop, with the Responses API or chat completions."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from langcode._support.arguments import Duration
from langcode._support.loops import call_user, callers
from langcode.errors import UsageError, UsageTypeError
from langcode.frontends._code_tool import (
    CODE_DESCRIPTION,
    DEFAULT_TIMEOUT,
    DESCRIPTION,
    NAME,
    for_model,
    run_to_result,
)
from langcode.jupyter import AsyncJupyter, ExecutionResult, Jupyter

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletion
    from openai.types.responses import Response

__all__ = ["arun_calls", "run_calls", "tool_definition", "tool_messages"]

_Api = Literal["responses", "chat"]


def tool_definition(api: _Api = "responses") -> Any:
    """Return the definition of the `run_code` tool, to put in a request's `tools`. `api` is "responses" or "chat"."""
    function = {
        "name": NAME,
        "description": DESCRIPTION,
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"code": {"type": "string", "description": CODE_DESCRIPTION}},
            "required": ["code"],
            "additionalProperties": False,
        },
    }
    if _is_chat(api):
        return {"type": "function", "function": function}
    return {"type": "function", **function}


def tool_messages(results: Mapping[str, ExecutionResult], api: _Api = "responses") -> list[Any]:
    """Turn the results of one turn's calls into messages to add to the conversation.

    Args:
        results: Each call's result, by its call id.
        api: "responses" or "chat".

    Returns:
        One message for each call. In chat completions a tool's message cannot hold images, so any images follow
        in one user message.
    """
    if not isinstance(results, Mapping):
        raise UsageTypeError(f"tool_messages takes {{call_id: result}}, not {type(results).__name__}.")
    is_chat = _is_chat(api)
    messages: list[Any] = []
    pictures: list[Any] = []
    for call_id, result in results.items():
        text, images = for_model(result)
        if is_chat:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
            if images:
                pictures.append({"type": "text", "text": f"The images from tool call {call_id}:"})
            pictures += [{"type": "image_url", "image_url": {"url": image.data_url}} for image in images]
        else:
            parts = [{"type": "input_image", "image_url": each.data_url, "detail": "auto"} for each in images]
            output = [{"type": "input_text", "text": text}, *parts] if parts else text
            messages.append({"type": "function_call_output", "call_id": call_id, "output": output})
    return [*messages, {"role": "user", "content": pictures}] if pictures else messages


def run_calls(
    jupyter: Jupyter | AsyncJupyter, response: Response | ChatCompletion, timeout: Duration | None = None
) -> list[Any]:
    """Run a response's `run_code` calls in order. Calls of other tools are left alone.

    Args:
        jupyter: The session to run the calls in.
        response: What `responses.create` or `chat.completions.create` returned.
        timeout: For each cell. Default: the session's, or else a minute.

    Returns:
        The messages to add to the conversation, as from `tool_messages`. If a cell times out, or a call's
        arguments cannot be read, its message tells the model so.

    Raises:
        UsageTypeError: If `response` is neither a `Response` nor a `ChatCompletion`.
    """
    return callers.run(arun_calls, jupyter, response, timeout)


async def arun_calls(
    jupyter: Jupyter | AsyncJupyter, response: Response | ChatCompletion, timeout: Duration | None = None
) -> list[Any]:
    """The async form of `run_calls`, for asyncio and trio."""
    session = jupyter.as_async()
    if timeout is None and session.timeout is None:
        timeout = DEFAULT_TIMEOUT
    api, calls = _calls_in(response)
    results = {name: await _run(session, arguments, timeout) for name, arguments in calls}
    return await call_user(tool_messages, results, api)  # Scaling an image can take a second.


def _calls_in(response: Any) -> tuple[_Api, list[tuple[str, str]]]:
    """Return the API that a response came from, and the id and the arguments of each `run_code` call in it."""
    if hasattr(response, "output"):
        calls = [item for item in response.output if item.type == "function_call" and item.name == NAME]
        return "responses", [(call.call_id, call.arguments) for call in calls]
    if getattr(response, "choices", None):
        calls = [call for call in response.choices[0].message.tool_calls or () if call.type == "function"]
        return "chat", [(call.id, call.function.arguments) for call in calls if call.function.name == NAME]
    raise UsageTypeError(
        f"This {type(response).__name__} has neither `output` nor `choices`. Pass the whole of what "
        "responses.create or chat.completions.create returned."
    )


async def _run(jupyter: AsyncJupyter, arguments: str, timeout: Duration | None) -> ExecutionResult:
    try:
        code = json.loads(arguments, strict=False)["code"]  # Small models put real line breaks in strings.
    except (ValueError, LookupError, TypeError, RecursionError):
        code = None
    if not isinstance(code, str):
        return ExecutionResult(
            [], True, 'Nothing ran. The arguments must be JSON like {"code": "1 + 1"}.', []
        )
    return await run_to_result(jupyter, code, timeout)


def _is_chat(api: _Api) -> bool:
    if api not in ("responses", "chat"):
        raise UsageError(f"api must be 'responses' or 'chat', not {api!r}.")
    return api == "chat"
