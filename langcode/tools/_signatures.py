"""Reading a function's signature and docstring."""

from __future__ import annotations

import inspect
import re
import typing
from collections.abc import Callable
from inspect import Parameter
from itertools import pairwise
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import Field
from pydantic.fields import FieldInfo

from langcode._kernel.introspection import read_signature
from langcode._kernel.transfer.wire import Verbatim

_MODULE_PREFIX = re.compile(r"""('[^']*'|"[^"]*")|\b(?:[A-Za-z_]\w*\.|<locals>\.)+(?=[A-Za-z_])""")


def docstring_of(function: Any) -> str:
    """Return a function's docstring. For a callable object, it may be on the class or on `__call__`."""
    return (
        inspect.getdoc(function) or (inspect.ismethod(function.__call__) and function.__call__.__doc__) or ""
    )


def signature_of(
    function: Callable[..., Any], inner: Any, hidden: set[str]
) -> tuple[inspect.Signature, dict[str, FieldInfo]]:
    """Return the signature with its annotations resolved, and the pydantic `Field` of each parameter that has one.

    `inner` is the function inside a partial, and `hidden` names the parameters to leave out. In the signature, a
    default such as `Field(1)` is replaced by its value.
    """
    try:
        signature = read_signature(function, keep_types=True)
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
    # `a=Field(1), b=Field()` gives a required parameter after one with a default, so it must become keyword-only.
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
    """Resolve one annotation, or drop it if it uses an unknown name, such as one imported only for type checking."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["it"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Parameter.empty


def shown(annotation: Any) -> Any:
    """An annotation whose `repr` is short: without module names, and without `Annotated`'s extras."""
    if annotation is Parameter.empty:
        return annotation
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    text = inspect.formatannotation(None if annotation is type(None) else annotation)
    return Verbatim(_MODULE_PREFIX.sub(lambda match: match[1] or "", text))
