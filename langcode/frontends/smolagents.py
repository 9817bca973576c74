"""Run the code of a smolagents `CodeAgent` in a langcode session."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from typing import Any

from langcode._kernel.frameworks.steps import IMAGE_KEY
from langcode._support.arguments import Duration
from langcode._support.clear_errors import needs_extra
from langcode._support.loops import callers
from langcode.frontends._code_tool import fitted
from langcode.frontends._steps import CodeSteps
from langcode.jupyter import AsyncJupyter, ImageString, Jupyter

with needs_extra("smolagents", "langcode.frontends.smolagents"):
    from PIL import Image
    from smolagents.agent_types import AgentImage, AgentText
    from smolagents.local_python_executor import CodeOutput, InterpreterError, PythonExecutor

__all__ = ["Executor"]


class Executor(PythonExecutor):  # type: ignore[misc]
    """A smolagents executor, to pass as `executor=`. The agent's code runs in the kernel, and its tools on the host.

    Args:
        jupyter: An open session, which stays yours to close.
        rollback: Undo a step that fails, and tell the model so.
        timeout: For each step. Default: the session's, or else a minute.
    """

    def __init__(
        self, jupyter: Jupyter | AsyncJupyter, *, rollback: bool = False, timeout: Duration | None = None
    ) -> None:
        self._steps = CodeSteps(jupyter, rollback, timeout, "final_answer")
        self._images: list[ImageString] = []
        self.state = {"_print_outputs": ""}
        """After a step fails, smolagents reads what the step printed from here."""

    def send_tools(self, tools: dict[str, Any]) -> None:
        """Let the code call these tools and managed agents, in place of those sent before."""
        calls = {name: (functools.partial(_call, tool), tool.description) for name, tool in tools.items()}
        callers.run(self._steps.set_tools, calls)

    def send_variables(self, variables: dict[str, Any]) -> None:
        """Give the kernel a copy of each variable. Raises `WorkspaceError` if a value cannot be copied."""
        for name, value in variables.items():
            callers.run(self._steps.jupyter.set, name, _for_kernel(value))

    def __call__(self, code_action: str) -> CodeOutput:
        """Run one step. Raises smolagents' `InterpreterError` if it fails, times out or crashes."""
        self.state["_print_outputs"], self._images = "", []
        step = callers.run(self._steps.step, code_action)
        self._images = step.result.images
        if step.result.error:
            printed = step.result.stdout if step.output.startswith(step.result.stdout) else ""
            self.state["_print_outputs"] = printed
            raise InterpreterError(step.output.removeprefix(printed))
        return CodeOutput(output=step.value, logs=step.output, is_final_answer=step.is_final)

    def show_images(self, step: Any) -> None:
        """Show the model each step's plots. Pass this method in `step_callbacks`, if the model can see images."""
        images, note = fitted(self._images)
        self._images = []
        if note:
            step.observations = "\n".join(filter(None, [step.observations, note]))
        if images:
            shown = [Image.open(io.BytesIO(each.to_bytes()), formats=["PNG", "JPEG"]) for each in images]
            step.observations_images = [*(step.observations_images or ()), *shown]


def _call(tool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _for_kernel(tool(*_with_images(args), **_with_images(kwargs)))


def _for_kernel(value: Any) -> Any:
    """Unwrap smolagents' own types for images and text, since the kernel may not have smolagents installed."""
    if isinstance(value, AgentImage):
        return value.to_raw()
    return "".join(value.to_raw()) if isinstance(value, AgentText) else value


def _with_images(value: Any) -> Any:
    """Rebuild the Pillow images in a tool's arguments, which the kernel sent as pixels."""
    if type(value) in (list, tuple):
        return type(value)(map(_with_images, value))
    if type(value) is not dict:
        return value
    if IMAGE_KEY not in value:
        return {key: _with_images(item) for key, item in value.items()}
    mode, (width, height), pixels = value[IMAGE_KEY]
    if width * height > len(pixels):  # Pillow would allocate the claimed size before checking it.
        raise ValueError("The image has fewer pixels than its size says.")
    return Image.frombytes(mode, (width, height), pixels)
