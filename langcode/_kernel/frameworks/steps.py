"""Makes a kernel behave as smolagents and DSPy expect. `frontends/_steps.py` is the host's side.

Calling the final-answer tool ends the cell at once, images can be passed to tools, and the value of a cell's last
expression reaches the host as data.
"""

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
"""An image is sent to the host as `{IMAGE_KEY: [mode, size, pixels]}`."""
VALUE_KEY = "langcode_value"
"""The key, in a result's metadata, of the last expression's value as JSON."""
_VALUE_CHARS = 100_000
_VALUE_ITEMS = 10_000


class FinalAnswer(BaseException):
    """Raised to end the cell. It is a `BaseException`, so that the cell's `except Exception` does not catch it."""


def prepare(namespace: dict[str, Any], tools: list[str], final: str) -> None:
    """Install the hooks, and wrap the exposed functions named in `tools`. Calling `final` ends a cell."""
    shell = sys.modules["IPython"].get_ipython()
    if _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)
        shell.set_custom_exc((FinalAnswer,), lambda *_, **__: [])  # Show no traceback for it.
        hook = shell.displayhook
        hook.compute_format_data = functools.partial(_with_value, hook.compute_format_data)
    for name in tools:
        vars(namespace[name])["around"] = functools.partial(_call, is_final=name == final)


def _with_value(format_data: Callable[[Any], Any], value: Any) -> Any:
    """Format a cell's last value, and add it to the metadata as JSON if it is small and JSON keeps it unchanged."""
    data, metadata = format_data(value)
    with contextlib.suppress(Exception):
        if type(value) not in (list, dict) or len(value) <= _VALUE_ITEMS:
            text = json.dumps(value, allow_nan=False)
            if len(text) <= _VALUE_CHARS and json.loads(text) == value:
                return data, {**metadata, VALUE_KEY: text}
    return data, metadata


def _after_cell(result: Any) -> None:
    """Make a cell that gave a final answer count as a success."""
    if result is not None and isinstance(result.error_in_exec, FinalAnswer):
        result.error_in_exec = None


def _call(send: Callable[..., Any], args: Any, kwargs: Any, is_final: bool) -> Any:
    value = send(_portable(args, is_final), _portable(kwargs, is_final))
    if is_final:
        raise FinalAnswer
    return value


def _portable(value: Any, is_final: bool) -> Any:
    """Convert a tool's argument into something that can be sent to the host.

    Figures and images become their pixels. A final answer that cannot be sent becomes its `str`, because the agent
    could otherwise never finish.
    """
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
    """`isinstance`, for a class whose module we do not want to import."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
