"""The inner kernel's side of `%%ask` in the langcode kernel: it reads the settings, and calls a model that lives here.

The front's side is `frontends/_notebook/live_settings.py`.
"""

from __future__ import annotations

import asyncio
import inspect
import json
import os
import re
from importlib import import_module
from typing import Any

from ..event_loop import outside_event_loop
from ..introspection import get_shell


def settings(
    namespace: dict[str, Any], names: list[str], tests: str | None, variables: str
) -> dict[str, Any]:
    """Return the settings as data, and the environment variables whose names match the pattern `variables`."""
    model, options, kernel_options = map(_setting, ("model", "agent_options", "kernel_options"))
    options, kernel_options = dict(options or {}), dict(kernel_options or {})
    kind = (
        "name" if model is None or isinstance(model, str) else "function" if _is_function(model) else "object"
    )
    test_source = namespace.get(tests) if tests else None
    return {
        "model_kind": kind,
        "model_name": model if kind == "name" else None,
        "prefers_tool": kind == "object" and _model_call().prefers_tool(model),
        "timeout": None if (timeout := _setting("timeout")) is None else str(timeout),
        "agent_options": {key: value for key, value in options.items() if _is_data(value)},
        "object_options": [key for key, value in options.items() if not _is_data(value)],
        "kernel_options": [key for key, value in kernel_options.items() if value],
        "environ": {name: value for name, value in os.environ.items() if re.fullmatch(variables, name)},
        "missing": [name for name in filter(None, [*names, tests]) if name not in namespace],
        "tests": test_source if isinstance(test_source, str) else None,
    }


def call_function(messages: list[dict[str, str]]) -> Any:
    """Call the model, which is a function. This needs no langcode in the kernel's environment."""
    with outside_event_loop():
        text = _setting("model")(messages)
        if inspect.isawaitable(text):
            text = asyncio.run(_awaited(text))
    if text is not None and not isinstance(text, str):
        raise TypeError(f"A model function must return a string, not {type(text).__name__}.")
    return text


def call_object(request: dict[str, Any]) -> Any:
    """Call the model, which is a `Model` or a pydantic-ai model."""
    with outside_event_loop():
        return _model_call().generate(_setting("model"), request)


def _setting(name: str) -> Any:
    """Without `%load_ext langcode` there are no magics to configure, but the shell still keeps what `%config` says."""
    shell = get_shell()
    magics = shell.magics_manager.registry.get("Langcode")
    return shell.config.get("Langcode", {}).get(name) if magics is None else getattr(magics, name)


def _is_function(model: Any) -> bool:
    return callable(model) and not hasattr(model, "generate")


def _is_data(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


async def _awaited(awaitable: Any) -> Any:
    return await awaitable


def _model_call() -> Any:
    try:
        return import_module("langcode.frontends._notebook.model_call")
    except ModuleNotFoundError:
        raise TypeError(
            "Langcode.model is an object, which needs the latest langcode in the kernel's environment. "
            "Install it there, or use a model's name or a function."
        ) from None
