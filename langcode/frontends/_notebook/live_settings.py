"""The settings of `%%ask` in the langcode kernel. They are in the inner kernel, and reach the front only as data.

A model that has a name is called from the front. A function or an object stays in the inner kernel, and is called
there.
"""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from langcode._support.kernel_calls import KernelCall, KernelCallError, kernel_side
from langcode.errors import EvaluationError, KernelError, ModelError, NoAnswerError, UsageError
from langcode.jupyter import AsyncJupyter
from langcode.models import ModelLike, ModelReply, ModelRequest, OnText, ToolRefusedError

T = TypeVar("T")
Shape = TypeVar("Shape", bound=BaseModel)

_MODEL_VARIABLES = (
    r"LANGCODE_MODEL|(OPENAI|ANTHROPIC|GOOGLE|GEMINI)_\w+|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)"
)
"""The environment variables that say which model to ask, where, and with which key."""


class LiveSettings(BaseModel):
    """What `settings` in `_kernel/shell/asking.py` returns.

    Attributes:
        agent_options: Those that are JSON data.
        object_options: The keys of the other agent options.
        kernel_options: The keys of those that are set.
        missing: The names on the magic's first line that are no variables.
    """

    model_kind: Literal["name", "function", "object"]
    model_name: str | None
    prefers_tool: bool
    timeout: str | None
    agent_options: dict[str, Any]
    object_options: list[str]
    kernel_options: list[str]
    environ: dict[str, str]
    missing: list[str]
    tests: str | None

    def model(self, jupyter: AsyncJupyter) -> ModelLike | None:
        if self.model_kind == "name":
            return self.model_name
        if self.model_kind == "object":
            return _ModelInKernel(jupyter, self.prefers_tool)

        async def function(messages: list[Any]) -> Any:
            return await _call_model(jupyter, KernelCall(kernel_side.shell.asking.call_function, messages))

        return function

    @contextlib.contextmanager
    def environment(self, *, is_confined: bool) -> Iterator[None]:
        """Within the block, the front has the inner kernel's variables for the model, so far as that is safe."""
        own = _model_variables(os.environ)
        wanted = _model_variables(self.environ) if self.model_kind == "name" else own
        try:
            _set_model_variables(own | _allowed_from_sandbox(wanted, own) if is_confined else wanted)
            yield
        finally:
            _set_model_variables(own)


async def read_settings(jupyter: AsyncJupyter, names: list[str], tests: str | None) -> LiveSettings:
    call = KernelCall(kernel_side.shell.asking.settings, names, tests, _MODEL_VARIABLES)
    try:
        return _checked(LiveSettings, await _call(jupyter, call))
    except KernelCallError as error:
        raise UsageError(f"The settings of %%ask cannot be used: {error.reason}") from None


def _model_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if re.fullmatch(_MODEL_VARIABLES, name)}


def _set_model_variables(variables: Mapping[str, str]) -> None:
    for name in _model_variables(os.environ).keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _allowed_from_sandbox(wanted: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """A sandboxed cell may name the model, and give a key where the front has none.

    With an address, it could have the front send its key, or the notebook's data, anywhere. With a key that replaced
    the user's, it could have that data stored in a stranger's account.
    """
    has_key = any(name.endswith("_API_KEY") and value for name, value in own.items())
    for name, value in wanted.items():
        if name.endswith(("_BASE_URL", "_API_KEY") if has_key else "_BASE_URL") and value != own.get(name):
            raise UsageError(
                f"A cell has set {name}, which a sandboxed kernel may not choose for %%ask. "
                f"Set it where Jupyter is started, and run `del os.environ[{name!r}]` here."
            )
    return {name: value for name, value in wanted.items() if name.endswith(("_API_KEY", "LANGCODE_MODEL"))}


class _ModelAnswer(BaseModel):
    """What `generate` in `model_call.py` returns."""

    reply: ModelReply | None = None
    failure: str = ""
    refuses_tool: bool = False


@dataclasses.dataclass
class _ModelInKernel:
    """Stands for the object in `Langcode.model`. Its reply comes whole, and is not streamed."""

    jupyter: AsyncJupyter
    prefers_tool: bool

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        call = KernelCall(kernel_side.shell.asking.call_object, dataclasses.asdict(request))
        answer = _checked(_ModelAnswer, await _call_model(self.jupyter, call))
        if answer.reply is None:
            raise (ToolRefusedError if answer.refuses_tool else ModelError)(answer.failure)
        if on_text is not None and answer.reply.text:
            await on_text(answer.reply.text)
        return answer.reply


async def _call_model(jupyter: AsyncJupyter, call: KernelCall[T]) -> T:
    try:
        return await _call(jupyter, call)
    except (EvaluationError, NoAnswerError) as error:
        raise ModelError(f"The model in Langcode.model failed. {error}") from None


async def _call(jupyter: AsyncJupyter, call: KernelCall[T]) -> T:
    return await call.run(lambda expression: jupyter.evaluate(expression, timeout=math.inf))


def _checked(shape: type[Shape], answer: object) -> Shape:
    try:
        return shape.model_validate(answer)
    except ValidationError:
        raise KernelError("The kernel's answer to %%ask is malformed.") from None
