"""A tool that runs Python in a kernel."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from langcode.errors import ToolError, WorkspaceError
from langcode.tools import Tool, as_tool

if TYPE_CHECKING:
    from langcode.jupyter import AsyncJupyter, Jupyter


class KernelCode:
    """Run Python code, and return the value of its last expression, or else what it printed.

    Placeholders such as y1 are variables in the code, and so are keyword arguments.
    """

    def __init__(self, jupyter: Jupyter | AsyncJupyter) -> None:
        from langcode.jupyter.client import as_async

        self._jupyter = as_async(jupyter)

    async def __call__(self, code: str, **variables: Any) -> Any:
        async with self._jupyter.hold() as kernel:
            for name, value in variables.items():
                await kernel.set(name, value)
            result = await kernel.run_cell(code)
            if result.error:
                raise ToolError(result.text)
            if any(event.msg_type == "execute_result" for event in result.events):
                # By its number, because IPython stops updating `_` once any code has assigned to it.
                number = await kernel.evaluate("__import__('builtins').max(_oh, default=0)")
                with suppress(WorkspaceError):  # A value that cannot leave the kernel is given as its text.
                    return await kernel.get(f"_{number}")
            return result.text.strip()


def python_tool(
    jupyter: Jupyter | AsyncJupyter, name: str = "python", description: str | None = None
) -> Tool:
    """A tool that runs a model's code in `jupyter`. The session stays the caller's to close."""
    return as_tool(KernelCode(jupyter), name, description)
