"""A kernel as a tool in your own OpenAI tool-calling loop, for Responses or chat completions."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from langcode._support.arguments import Duration
from langcode._support.loops import callers
from langcode.errors import CellTimeoutError, UsageError, UsageTypeError
from langcode.frontends._code_tool import CODE_DESCRIPTION, DEFAULT_TIMEOUT, DESCRIPTION, NAME, for_model
from langcode.jupyter import AsyncJupyter, ExecutionResult, Jupyter

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletion
    from openai.types.responses import Response

__all__ = ["arun_calls", "run_calls", "tool_definition", "tool_messages"]

_Api = Literal["responses", "chat"]


def tool_definition(api: _Api = "responses") -> Any:
    """Return the `run_code` tool, for a request's `tools`. `api` is "responses" or "chat"."""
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
    return {"type": "function", **({"function": function} if _is_chat(api) else function)}


def tool_messages(results: Mapping[str, ExecutionResult], api: _Api = "responses") -> list[Any]:
    """Turn the results of one turn's calls into messages to add to the conversation.

    Args:
        results: Each call's result, by its call id.
        api: "responses" or "chat".

    Returns:
        One message for each call. Chat completions take no image from a tool, so there the images follow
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
            pictures += [{"type": "text", "text": f"The images from tool call {call_id}:"}] if images else []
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
        jupyter: The session to run them in.
        response: What `responses.create` or `chat.completions.create` returned.
        timeout: For each cell. Default: the session's, or else a minute.

    Returns:
        Their `tool_messages`. A timeout, or arguments that cannot be read, go back to the model in them.

    Raises:
        UsageTypeError: If `response` is neither of those.
    """
    return callers.run(arun_calls, jupyter, response, timeout)


async def arun_calls(
    jupyter: Jupyter | AsyncJupyter, response: Response | ChatCompletion, timeout: Duration | None = None
) -> list[Any]:
    """`run_calls`, for asyncio and trio."""
    session = jupyter.as_async()
    if timeout is None and session.timeout is None:
        timeout = DEFAULT_TIMEOUT
    api, calls = _calls_in(response)
    return tool_messages({name: await _run(session, arguments, timeout) for name, arguments in calls}, api)


def _calls_in(response: Any) -> tuple[_Api, list[tuple[str, str]]]:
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
    try:
        return await jupyter.run_cell(code, timeout)
    except CellTimeoutError as error:
        result: ExecutionResult = error.result
        return result


def _is_chat(api: _Api) -> bool:
    if api not in ("responses", "chat"):
        raise UsageError(f"api must be 'responses' or 'chat', not {api!r}.")
    return api == "chat"
