"""`python_tool`, which lets a plan run Python code in a kernel."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from langcode.errors import EvaluationError, ToolError, WorkspaceError
from langcode.tools import Tool, as_tool

if TYPE_CHECKING:
    from langcode.jupyter import Executor
    from langcode.jupyter._adapter import ExecutorAdapter


# This class's docstring is the tool's default description, which is sent to the model.
class KernelCode:
    """Run Python code, and return the value of its last expression, or else what it printed.

    Placeholders such as y1 are variables in the code, and so are keyword arguments.
    """

    def __init__(self, jupyter: Executor) -> None:
        from langcode.jupyter._adapter import ExecutorAdapter

        self._jupyter = ExecutorAdapter(jupyter)

    async def __call__(self, code: str, **variables: Any) -> Any:
        async with self._jupyter.hold() as kernel:
            for name, value in variables.items():
                await _set_variable(kernel, name, value)
            result = await kernel.run_cell(code)
            if result.error:
                raise ToolError(result.text)
            if any(event.msg_type == "execute_result" for event in result.events):
                # If the value cannot be transferred to the host, the cell's text is returned instead.
                with suppress(WorkspaceError, EvaluationError):
                    # Read the value as `_7` and not as `_`, which IPython stops updating once code assigns to
                    # it.
                    name = f"_{await kernel.evaluate('''__import__('builtins').max(_oh, default=0)''')}"
                    return await (kernel.invoke("get", name) if kernel.has("get") else kernel.evaluate(name))
            return result.text.strip()


async def _set_variable(kernel: ExecutorAdapter, name: str, value: Any) -> None:
    if kernel.has("set"):
        await kernel.invoke("set", name, value)
        return
    try:
        text = json.dumps({name: value})
    except (TypeError, ValueError) as error:
        raise ToolError(
            f"{name} is not JSON data, which is all that this executor can take: {error}."
        ) from None
    await kernel.evaluate(f"__import__('builtins').globals().update(__import__('json').loads({text!r}))")


def python_tool(jupyter: Executor, name: str = "python", description: str | None = None) -> Tool:
    """Make a tool that runs a model's code in a kernel.

    Args:
        jupyter: A session, or any other object with `run_cell`. The tool does not close it.
        name: What plans call the tool.
        description: What the model is told about the tool, in place of the default.

    Raises:
        UsageTypeError: `jupyter` has no `run_cell`.
    """
    return as_tool(KernelCode(jupyter), name, description)
