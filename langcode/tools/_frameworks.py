"""The tools of LangChain, smolagents and pydantic-ai, as plain functions. No framework is imported here."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import anyio

from langcode._kernel.introspection import read_signature
from langcode._support.loops import call_user, callers, is_async
from langcode._support.text import identifiers
from langcode.errors import ToolError
from langcode.tools._schemas import SchemaFunction, parameter_notes


def function_of(tool: Any, *, is_approved: bool) -> Any:
    """Turn a framework's tool into a function with its name, description and parameters. Return anything else as it
    is.
    """
    if _is_a(tool, "langchain_core.tools.base", "BaseTool"):
        return _from_langchain(tool)
    if _is_a(tool, "smolagents.tools", "Tool"):
        return _from_smolagents(tool)
    if _is_a(tool, "pydantic_ai.tools", "Tool"):
        return _from_pydantic_ai(tool, is_approved)
    return tool


def _is_a(tool: object, module: str, name: str) -> bool:
    return isinstance(tool, getattr(sys.modules.get(module), name, ()))


def _from_langchain(tool: Any) -> SchemaFunction:
    schema = tool.tool_call_schema
    if not isinstance(schema, dict):
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema.schema()
    if tool.args_schema is None and "tool_input" in tool.args:  # The older kind, which takes one string.
        schema = {"properties": tool.args, "required": ["tool_input"]}

    async def run(arguments: dict[str, Any]) -> Any:
        # For a sync tool, `ainvoke` would queue in asyncio's small thread pool.
        if getattr(tool, "coroutine", True) is None:
            return await call_user(tool.invoke, arguments)
        if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:  # LangChain cannot run under trio.
            return await callers.arun(tool.ainvoke, arguments)
        return await tool.ainvoke(arguments)

    return SchemaFunction(run, tool.name, tool.description, schema)


def _from_smolagents(tool: Any) -> Callable[..., Any]:
    """A smolagents tool may take any Python objects, so its arguments are not checked against a JSON Schema."""
    declared = read_signature(tool.forward, keep_types=True)
    parameters = [each for each in declared.parameters.values() if each.name in tool.inputs]
    if len(parameters) < len(tool.inputs):  # It wraps another tool, and takes whatever it is given.
        parameters = [
            Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None if optional else Parameter.empty)
            for optional, name in sorted(
                ((bool(each.get("nullable")), name) for name, each in tool.inputs.items()),
                key=lambda it: it[0],
            )
        ]
    notes = "\n".join(f"{name} ({each['type']}): {each['description']}" for name, each in tool.inputs.items())
    function = _renamed(tool, tool.name, f"{tool.description}\n\n{notes}")
    function.__signature__ = declared.replace(parameters=parameters)
    return function  # type: ignore[no-any-return]


def _from_pydantic_ai(tool: Any, is_approved: bool) -> Callable[..., Any]:
    if tool.takes_ctx or getattr(tool, "args_validator", None):
        raise ToolError(
            f"The tool {tool.name} needs a RunContext, which exists only in a run of pydantic-ai. "
            "Pass a function that takes what it needs from elsewhere."
        )
    if tool.requires_approval and not is_approved:
        raise ToolError(f"The tool {tool.name} requires approval. Pass as_tool(tool, approve=...).")
    schema, description = tool.function_schema.json_schema, tool.description or ""
    kinds = {each.kind for each in read_signature(tool.function).parameters.values()}
    if kinds == {Parameter.VAR_KEYWORD}:  # Made by `Tool.from_schema`.
        return SchemaFunction(lambda given: call_user(tool.function, **given), tool.name, description, schema)
    told = {name: {"description": each.get("description")} for name, each in schema["properties"].items()}
    function = _renamed(tool.function, tool.name, f"{description}\n\n{parameter_notes(told)}")
    function.__wrapped__ = tool.function
    return function  # type: ignore[no-any-return]


def _renamed(function: Callable[..., Any], name: str, description: str) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    renamed = acall if is_async(function) else call
    renamed.__name__, renamed.__doc__ = identifiers([name])[name], description.strip()
    return renamed
