"""Calls a `Model` object inside the langcode kernel's inner kernel, for `_kernel/shell/asking.py`."""

import dataclasses
from typing import Any

import anyio

from langcode._support.loops import callers
from langcode.errors import ModelError
from langcode.models import ForcedTool, Model, ModelReply, ModelRequest, ToolRefusedError, as_model


def prefers_tool(model: Any) -> bool:
    return bool(getattr(as_model(model), "prefers_tool", False))


def generate(model: Any, request: dict[str, Any]) -> dict[str, Any]:
    """Take a `ModelRequest` as JSON data, and return the reply or the failure as JSON data."""
    tool = ForcedTool(**request["tool"]) if request["tool"] else None

    wrapped: Model = as_model(model)

    async def ask() -> ModelReply:
        with callers.without_thread():
            return await wrapped.generate(ModelRequest(request["messages"], tool, request["variation"]))

    try:
        return {"reply": dataclasses.asdict(anyio.run(ask))}
    except ModelError as error:
        return {"failure": str(error), "refuses_tool": isinstance(error, ToolRefusedError)}
