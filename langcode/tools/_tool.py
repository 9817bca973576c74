"""A function as a tool."""

from __future__ import annotations

import functools
import inspect
import json
import keyword
import reprlib
import textwrap
import typing
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Annotated, Any

from aiologic import Lock
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaError

from langcode._support.loops import call_user
from langcode._support.telemetry import trace_tool_call
from langcode.errors import ToolError
from langcode.tools._frameworks import function_of
from langcode.tools._schemas import SchemaFunction
from langcode.tools._signatures import docstring_of, shown, signature_of

_FAULTS_SHOWN = 5


@dataclass(frozen=True)
class ToolCall:
    """A call that waits for approval.

    Attributes:
        name: The tool's name.
        arguments: The validated arguments by parameter name, with defaults filled in.
    """

    name: str
    arguments: dict[str, Any]


Approver = Callable[[ToolCall], object]
"""A sync or async function that sees a call before it runs. A false answer refuses the call."""

_turns: weakref.WeakValueDictionary[int, Lock] = weakref.WeakValueDictionary()
"""A lock for each approver, by its id. It is asked about one call at a time, since it may ask a person."""


class Tool:
    """A sync or async function with the name and description that a model knows it by. See `as_tool`.

    Attributes:
        function: What a call runs.
        name: A Python identifier.
        description: What the model is told.
        signature: The parameters that a model may give, with their annotations resolved.
        approve: Sees each call first, if it is not None.
        read_only: Whether a call changes nothing, so that a preview may make it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        description: str | None = None,
        *,
        approve: Approver | None = None,
        read_only: bool = False,
    ) -> None:
        if not callable(function):
            raise ToolError(f"A tool is a function, not {reprlib.repr(function)}.")
        if approve is not None and not callable(approve):
            raise ToolError(f"approve must be a function of one call, not {reprlib.repr(approve)}.")
        if not isinstance(read_only, bool):
            raise ToolError(f"read_only must be True or False, not {reprlib.repr(read_only)}.")
        inner = function.func if isinstance(function, functools.partial) else function
        self.function, self.approve, self.read_only = function, approve, read_only
        self.name: str = getattr(inner, "__name__", type(inner).__name__) if name is None else name
        if not isinstance(self.name, str) or not self.name.isidentifier() or keyword.iskeyword(self.name):
            raise ToolError(
                f"A tool's name must be a Python identifier, not {self.name!r}. "
                'Give it one with as_tool(function, name="...").'
            )
        self.description = inspect.cleandoc(docstring_of(inner) if description is None else description)
        # A model must not see or change the arguments that a partial has fixed, such as a key.
        self._fixed = set(function.keywords if isinstance(function, functools.partial) else ())
        self.signature, self._fields = signature_of(function, inner, self._fixed)
        self._adapters = {name: self._adapter(each) for name, each in self.signature.parameters.items()}

    def __repr__(self) -> str:
        return f"<Tool {self._heading}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function directly, without validation or approval, so that `@as_tool` leaves it usable."""
        return self.function(*args, **kwargs)

    @functools.cached_property
    def stub(self) -> str:
        """The tool as a model sees it: a Python signature and a docstring."""
        notes = "\n".join(filter(None, map(self._note, self.signature.parameters.values())))
        text = "\n\n".join(filter(None, [self.description, notes])).replace('"""', r"\"\"\"")
        end = "\n" if "\n" in text or text.endswith(('"', "\\")) else ""
        body = f'"""{text}{end}"""' if text else "..."
        return f"def {self._heading}:\n{textwrap.indent(body, '    ')}"

    async def call(
        self,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        on_start: Callable[[], object] | None = None,
    ) -> Any:
        """Validate the arguments, ask for approval if the tool needs it, and run the function.

        Args:
            args: The positional arguments.
            kwargs: The keyword arguments.
            on_start: Called just before the function, and so not for a call that is refused.

        Returns:
            What the function returns. A sync one runs in a worker thread. Its exceptions pass through.

        Raises:
            ToolError: If the arguments do not fit.
            PermissionError: If `approve` refused the call.
        """
        with trace_tool_call(self.name) as span:
            bound = self._validate(args, kwargs or {})
            span.content("gen_ai.tool.call.arguments", bound.arguments)
            if self.approve is not None:
                await self._ask(self.approve, bound)
            if on_start is not None:
                on_start()
            result = await call_user(self.function, *bound.args, **bound.kwargs)
            span.content("gen_ai.tool.call.result", result)
            return result

    async def _ask(self, approve: Approver, bound: inspect.BoundArguments) -> None:
        whole = inspect.BoundArguments(self.signature, bound.arguments.copy())
        whole.apply_defaults()
        async with _turns.setdefault(id(approve), Lock()):
            if not await call_user(approve, ToolCall(self.name, whole.arguments)):
                raise PermissionError(f"This call of {self.name}() was not approved, and did not run.")

    def _validate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        if fixed := self._fixed.intersection(kwargs):
            raise ToolError(f"Bad arguments for {self._heading}: {min(fixed)!r} cannot be given.")
        described = self.function if isinstance(self.function, SchemaFunction) else None
        if described is not None:
            args, kwargs = described.as_json(args, kwargs)
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ToolError(f"Bad arguments for {self._heading}: {error}.") from None
        faults: list[str] = []
        for name, value in bound.arguments.items():
            try:
                (bound.arguments[name],) = self._adapters[name].validate_python((value,))
            except ValidationError as error:
                faults += (
                    f"{'.'.join(map(str, (name, *fault['loc'][1:])))}: {fault['msg']}, "
                    f"got {reprlib.repr(fault['input'])}"
                    for fault in error.errors()
                )
        if described is not None and not faults:
            faults = described.faults(bound)
        if faults:
            raise ToolError(f"Bad arguments for {self._heading}: {'; '.join(faults[:_FAULTS_SHOWN])}.")
        for name in self._fields.keys() - bound.arguments.keys():
            bound.arguments[name] = self._fields[name].get_default(call_default_factory=True)
        return bound

    def _adapter(self, parameter: Parameter) -> TypeAdapter[tuple[Any]]:
        kind: Any = Any if parameter.annotation is Parameter.empty else parameter.annotation
        if parameter.kind is Parameter.VAR_POSITIONAL:
            kind = tuple[kind, ...]
        elif parameter.kind is Parameter.VAR_KEYWORD:
            kind = typing.get_args(kind)[0] if typing.get_origin(kind) is typing.Unpack else dict[str, kind]
        try:
            # In a tuple, because pydantic refuses a config for a type that could carry its own.
            return TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True))
        except SchemaError:  # A protocol, which isinstance cannot test.
            return TypeAdapter(tuple[Any])
        except PydanticUserError as error:
            raise ToolError(f"{self.name}'s {parameter.name!r} cannot be validated: {error}") from error

    @property
    def _heading(self) -> str:
        parameters = [
            each.replace(annotation=shown(each.annotation)) for each in self.signature.parameters.values()
        ]
        returns = shown(self.signature.return_annotation)
        return f"{self.name}{self.signature.replace(parameters=parameters, return_annotation=returns)}"

    def _note(self, parameter: Parameter) -> str:
        """Return a line with the parameter's JSON Schema, if that adds to its type: an enum's values, for example."""
        try:
            whole = self._adapters[parameter.name].json_schema()
        except PydanticUserError:  # An arbitrary class has no schema.
            return ""
        if "$defs" not in whole and typing.get_origin(parameter.annotation) is not Annotated:
            return ""
        schema = whole["prefixItems"][0] | {key: whole[key] for key in whole.keys() & {"$defs"}}
        return f"{parameter.name}: {json.dumps(schema, ensure_ascii=False)}"


def as_tool(
    function_or_tool: object,
    name: str | None = None,
    description: str | None = None,
    *,
    approve: Approver | None = None,
    read_only: bool | None = None,
) -> Tool:
    """Make a `Tool`.

    Args:
        function_or_tool: A sync or async function, a `Tool`, or a tool of LangChain, smolagents or pydantic-ai.
        name: Default: its own name.
        description: Default: its docstring or its own description.
        approve: Sees each call's validated arguments first. If its answer is false, the call never runs.
        read_only: True says that a call changes nothing, so that a preview may make it. Default: what a `Tool`
            says of itself. Anything else may write.

    Raises:
        ToolError: If this cannot serve as a tool.
    """
    if not isinstance(function_or_tool, Tool):
        function = function_of(function_or_tool, is_approved=approve is not None)
        read_only = False if read_only is None else read_only
        return Tool(function, name, description, approve=approve, read_only=read_only)
    tool = function_or_tool
    if name is None and description is None and approve is None and read_only is None:
        return tool
    return Tool(
        tool.function,
        tool.name if name is None else name,
        tool.description if description is None else description,
        approve=tool.approve if approve is None else approve,
        read_only=tool.read_only if read_only is None else read_only,
    )
