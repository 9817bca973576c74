"""For agents that answer in code: a final answer ends the cell, and pictures can be given to tools."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import sys
from collections.abc import Callable
from typing import Any

from ..transfer import codec
from ..transfer.wire import Refusal

IMAGE_KEY = "\0image"
"""Marks a dict that stands for a picture. Its value is the mode, the size and the pixels."""
VALUE_KEY = "langcode_value"
_VALUE_CHARS = 100_000
_VALUE_ITEMS = 10_000


class FinalAnswer(BaseException):
    """Ends the cell, past any `except Exception`."""


def prepare(namespace: dict[str, Any], tools: list[str], final: str) -> None:
    """Wrap the proxies of these exposed functions."""
    shell = sys.modules["IPython"].get_ipython()
    if _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)
        shell.set_custom_exc((FinalAnswer,), lambda *_, **__: [])
        hook = shell.displayhook
        hook.compute_format_data = functools.partial(_with_value, hook.compute_format_data)
    for name in tools:
        vars(namespace[name])["around"] = functools.partial(_call, is_final=name == final)


def _with_value(format_data: Callable[[Any], Any], value: Any) -> Any:
    """The value of a cell's last expression travels with its display, if it is small and survives JSON."""
    data, metadata = format_data(value)
    with contextlib.suppress(Exception):
        if type(value) not in (list, dict) or len(value) <= _VALUE_ITEMS:
            text = json.dumps(value, allow_nan=False)
            if len(text) <= _VALUE_CHARS and json.loads(text) == value:
                return data, {**metadata, VALUE_KEY: text}
    return data, metadata


def _after_cell(result: Any) -> None:
    if result is not None and isinstance(result.error_in_exec, FinalAnswer):
        result.error_in_exec = None


def _call(send: Callable[..., Any], args: Any, kwargs: Any, is_final: bool) -> Any:
    value = send(_portable(args, is_final), _portable(kwargs, is_final))
    if is_final:
        raise FinalAnswer
    return value


def _portable(value: Any, is_final: bool) -> Any:
    """A final answer that is not data goes as its text, since the run must be able to end."""
    if type(value) in (list, tuple):
        return type(value)(_portable(item, is_final) for item in value)
    if type(value) is dict:
        return {key: _portable(item, is_final) for key, item in value.items()}
    if _is_a(value, "matplotlib.figure", "Figure"):
        file = io.BytesIO()
        value.savefig(file, format="png")
        value = sys.modules["PIL.Image"].open(file)
    if _is_a(value, "PIL.Image", "Image"):
        image = value if value.mode in ("L", "RGB", "RGBA") else value.convert("RGBA")
        return {IMAGE_KEY: [image.mode, image.size, image.tobytes()]}
    is_record = hasattr(type(value), "__dataclass_fields__") or hasattr(type(value), "model_computed_fields")
    if is_final and not is_record and type(value) not in (str, int, float):
        try:
            codec.encode(value)
        except Refusal:
            return str(value)
    return value


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
