"""A plain function as a tool: its signature for a model, and validation of the arguments it is given."""

from __future__ import annotations

import functools
import inspect
import json
import keyword
import re
import reprlib
import textwrap
import typing
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from itertools import pairwise
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import SchemaError

from langcode._concurrency import call_user
from langcode.errors import ToolError

__all__ = ["Tool", "as_tool"]

_MISFITS_SHOWN = 5
_MODULE_PREFIX = re.compile(r"""('[^']*'|"[^"]*")|\b(?:[A-Za-z_]\w*\.|<locals>\.)+(?=[A-Za-z_])""")


class Tool:
    """A sync or async function with the name and description that a model knows it by. See `as_tool`."""

    def __init__(
        self, function: Callable[..., Any], name: str | None = None, description: str | None = None
    ) -> None:
        if not callable(function):
            raise ToolError(f"A tool is a function, not {reprlib.repr(function)}.")
        inner = function.func if isinstance(function, functools.partial) else function
        self.function = function
        self.name: str = getattr(inner, "__name__", type(inner).__name__) if name is None else name
        if not isinstance(self.name, str) or not self.name.isidentifier() or keyword.iskeyword(self.name):
            raise ToolError(
                f"A tool's name must be a Python identifier, not {self.name!r}. "
                'Give it one with as_tool(function, name="...").'
            )
        self.description = inspect.cleandoc(_docstring(inner) if description is None else description)
        # What a partial has fixed, such as a key, is not for a model to see or to change.
        self._fixed = set(function.keywords if isinstance(function, functools.partial) else ())
        self.signature, self._fields = _signature(function, inner, self._fixed)
        self._adapters = {name: self._adapter(each) for name, each in self.signature.parameters.items()}

    def __repr__(self) -> str:
        return f"<Tool {self._heading}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function directly, so that `@as_tool` leaves it usable."""
        return self.function(*args, **kwargs)

    @functools.cached_property
    def stub(self) -> str:
        """The tool as a model sees it: a Python signature and a docstring."""
        notes = "\n".join(filter(None, map(self._note, self.signature.parameters.values())))
        text = "\n\n".join(filter(None, [self.description, notes])).replace('"""', r"\"\"\"")
        end = "\n" if "\n" in text or text.endswith(('"', "\\")) else ""
        body = f'"""{text}{end}"""' if text else "..."
        return f"def {self._heading}:\n{textwrap.indent(body, '    ')}"

    async def call(self, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        """Validate the arguments and run the function, a sync one in a worker thread.

        Arguments that do not fit raise `ToolError`. The function's own exceptions pass through.
        """
        bound = self._validate(args, kwargs or {})
        return await call_user(self.function, *bound.args, **bound.kwargs)

    def _validate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        if fixed := self._fixed.intersection(kwargs):
            raise ToolError(f"Bad arguments for {self._heading}: {min(fixed)!r} cannot be given.")
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ToolError(f"Bad arguments for {self._heading}: {error}.") from None
        misfits: list[str] = []
        for name, value in bound.arguments.items():
            try:
                (bound.arguments[name],) = self._adapters[name].validate_python((value,))
            except ValidationError as error:
                misfits += (
                    f"{'.'.join(map(str, (name, *misfit['loc'][1:])))}: {misfit['msg']}, "
                    f"got {reprlib.repr(misfit['input'])}"
                    for misfit in error.errors()
                )
        if misfits:
            raise ToolError(f"Bad arguments for {self._heading}: {'; '.join(misfits[:_MISFITS_SHOWN])}.")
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
            each.replace(annotation=_shown(each.annotation)) for each in self.signature.parameters.values()
        ]
        returns = _shown(self.signature.return_annotation)
        return f"{self.name}{self.signature.replace(parameters=parameters, return_annotation=returns)}"

    def _note(self, parameter: Parameter) -> str:
        """What a type's name does not tell: a model's fields, an enum's values, a `Field`'s bounds."""
        try:
            whole = self._adapters[parameter.name].json_schema()
        except PydanticUserError:  # An arbitrary class has no schema.
            return ""
        if "$defs" not in whole and typing.get_origin(parameter.annotation) is not Annotated:
            return ""
        schema = whole["prefixItems"][0] | {key: whole[key] for key in whole.keys() & {"$defs"}}
        return f"{parameter.name}: {json.dumps(schema, ensure_ascii=False)}"


def as_tool(
    function_or_tool: Callable[..., Any] | Tool, name: str | None = None, description: str | None = None
) -> Tool:
    """A function as a `Tool`. The name and description default to the function's name and docstring."""
    if not isinstance(function_or_tool, Tool):
        return Tool(function_or_tool, name, description)
    tool = function_or_tool
    if name is None and description is None:
        return tool
    return Tool(
        tool.function,
        tool.name if name is None else name,
        tool.description if description is None else description,
    )


def _docstring(function: Any) -> str:
    """A callable object may describe itself on its class or on its `__call__`."""
    return (
        inspect.getdoc(function) or (inspect.ismethod(function.__call__) and function.__call__.__doc__) or ""
    )


def _signature(
    function: Callable[..., Any], inner: Any, hidden: set[str]
) -> tuple[inspect.Signature, dict[str, FieldInfo]]:
    """The signature with its annotations resolved, and each `= Field(...)`, which is taken out of it."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some builtins publish none.
        signature = inspect.signature(lambda *args, **kwargs: None)
    inner = inspect.unwrap(inner)
    names = getattr(inner, "__globals__", None) or getattr(inspect.getmodule(inner), "__dict__", {})
    parameters: list[Parameter] = []
    fields = {}
    for parameter in signature.parameters.values():
        if parameter.name in hidden:
            continue
        annotation, default = _resolve(parameter.annotation, names), parameter.default
        if isinstance(default, FieldInfo):
            field = fields[parameter.name] = default
            kind = Any if annotation is Parameter.empty else annotation
            annotation = Annotated[kind, Field(description=field.description), *field.metadata]
            default = Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)
        parameters.append(parameter.replace(annotation=annotation, default=default))
    # `a=Field(1), b=Field()` leaves a required parameter after a default, which only a keyword can be.
    for index, (before, parameter) in enumerate(pairwise(parameters), 1):
        if (
            before.default is not Parameter.empty
            and parameter.default is Parameter.empty
            and parameter.name in fields
        ):
            parameters[index:] = map(_by_keyword, parameters[index:])
    returns = _resolve(signature.return_annotation, names)
    return signature.replace(parameters=parameters, return_annotation=returns), fields


def _by_keyword(parameter: Parameter) -> Parameter:
    either = parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
    return parameter.replace(kind=Parameter.KEYWORD_ONLY) if either else parameter


def _resolve(annotation: Any, names: dict[str, Any]) -> Any:
    """One annotation at a time, so that a name imported only for type checking costs the others nothing."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["it"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Parameter.empty


class _Verbatim(str):
    __repr__ = str.__str__


def _shown(annotation: Any) -> Any:
    if annotation is Parameter.empty:
        return annotation
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    text = inspect.formatannotation(None if annotation is type(None) else annotation)
    return _Verbatim(_MODULE_PREFIX.sub(lambda match: match[1] or "", text))
