"""A Python function for a tool that is described by a JSON Schema."""

from __future__ import annotations

import functools
import inspect
import json
import operator
from collections.abc import Awaitable, Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from langcode._support.text import clip, identifiers
from langcode.errors import ToolError

Schema = Mapping[str, Any]

_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "null": type(None),
    "object": dict,
}
_MAX_DEPTH = 8
"""How deep to follow a schema, which may refer to itself."""
_SAID_BY_THE_SIGNATURE = {"type", "title", "description", "default", "enum"}
_SCHEMA_CHARS = 4_000


class SchemaFunction:
    """An async function with a typed signature. It hands its arguments to `run` as one JSON object."""

    def __init__(
        self,
        run: Callable[[dict[str, Any]], Awaitable[Any]],
        name: str,
        description: str,
        schema: Schema,
        returns: Schema | None = None,
    ) -> None:
        self._run, self._schema = run, schema
        properties, required = schema.get("properties") or {}, schema.get("required") or []
        properties = dict.fromkeys(required, True) | properties
        self._names = identifiers(properties)
        """The Python parameter for each property of the schema."""
        self._originals = {parameter: name for name, parameter in self._names.items()}
        self._optional = {self._names[name] for name in properties if name not in required}
        parameters = [
            _parameter(self._names[name], properties[name], schema, is_required=name in required)
            for name in sorted(properties, key=lambda name: name not in required)
        ]
        if schema.get("additionalProperties", "properties" not in schema) or "patternProperties" in schema:
            rest = identifiers([*self._originals, "more*"])["more*"]
            parameters.append(Parameter(rest, Parameter.VAR_KEYWORD))
        result = Parameter.empty if returns is None else _annotation(returns, returns)
        self.__signature__ = inspect.Signature(parameters, return_annotation=result)
        self.__name__ = identifiers([name])[name]
        notes = parameter_notes({self._names[name]: each for name, each in properties.items()})
        if schema.get("$defs"):
            notes += f"\n$defs: {_compact(schema['$defs'])}"
        if returns is not None and (detail := _note(returns)):
            notes += f"\nReturns: {detail}"
        self.__doc__ = f"{inspect.cleandoc(description)}\n\n{notes.strip()}".strip()

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self._run(self._object(self.__signature__.bind(*args, **kwargs)))

    def as_json(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments as JSON data. A keyword may be spelt as the schema spells it."""
        named = {self._names.get(name, name): value for name, value in kwargs.items()}
        try:
            return to_jsonable_python(args, fallback=_listed), to_jsonable_python(named, fallback=_listed)
        except (TypeError, ValueError) as error:
            raise ToolError(f"The arguments of {self.__name__}() must be JSON data: {error}.") from None

    def faults(self, bound: inspect.BoundArguments) -> list[str]:
        """Validate the arguments against the schema, and return a line for each fault."""
        from jsonschema import Draft202012Validator, validators
        from referencing import Registry

        kind = validators.validator_for(self._schema, Draft202012Validator)
        # The default registry would fetch any address that the schema refers to.
        errors = kind(self._schema, registry=Registry()).iter_errors(self._object(bound))
        return [
            f"{'.'.join(map(str, error.path)) or 'arguments'}: {clip(error.message, 200)}" for error in errors
        ]

    def _object(self, bound: inspect.BoundArguments) -> dict[str, Any]:
        given = {}
        for name, value in bound.arguments.items():
            parameter = self.__signature__.parameters[name]
            if parameter.kind is Parameter.VAR_KEYWORD:
                given.update(value)
            elif not (value is None and name in self._optional and self._refuses_null(name)):
                given[self._originals[name]] = value
        return given

    def _refuses_null(self, name: str) -> bool:
        """Whether the schema does not allow null for this parameter. None then means that the argument is left out."""
        kind = _annotation(self._schema["properties"][self._originals[name]], self._schema)
        return kind is Any or kind != kind | None


def parameter_notes(properties: Mapping[str, Any]) -> str:
    """A line for each parameter whose schema says more than a signature can."""
    return "\n".join(f"{name}: {note}" for name, each in properties.items() if (note := _note(each)))


def _note(schema: Any) -> str:
    if not isinstance(schema, Mapping):
        return ""
    rest = {key: value for key, value in schema.items() if key not in _SAID_BY_THE_SIGNATURE}
    if all(each.keys() <= {"type"} for each in rest.get("anyOf", ()) if isinstance(each, Mapping)):
        rest.pop("anyOf", None)
    return f"{schema.get('description') or ''} {_compact(rest) if rest else ''}".strip()


def _compact(schema: Any) -> str:
    """Return a schema as short JSON. Titles are dropped, since pydantic's only repeat the names."""

    def untitled(pairs: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in pairs.items() if key != "title" or not isinstance(value, str)}

    lean = json.loads(json.dumps(schema, default=str), object_hook=untitled)
    return clip(json.dumps(lean, ensure_ascii=False), _SCHEMA_CHARS)


def _parameter(name: str, schema: Any, root: Schema, *, is_required: bool) -> Parameter:
    kind = _annotation(schema, root)
    if is_required:
        return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
    default = schema.get("default") if isinstance(schema, Mapping) else None
    if default is None and kind is not Any:
        kind = kind | None
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=kind)


def _annotation(schema: Any, root: Schema, depth: int = 0) -> Any:
    """Return the Python type that is closest to the schema. It may allow more values than the schema, but never
    fewer.
    """
    if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
        return Any
    if "$ref" in schema:
        section, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
        return _annotation(root.get(section, {}).get(name), root, depth + 1)
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices and all(isinstance(choice, str | int | None) for choice in choices):
        return Literal[tuple(choices)]
    kind = schema.get("type")
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(kind, list):
        options = [{**schema, "type": each} for each in kind]
    if options:
        kinds = [_annotation(option, root, depth + 1) for option in options]
        return Any if Any in kinds else functools.reduce(operator.or_, kinds)
    if kind == "array":
        item = _annotation(None if "prefixItems" in schema else schema.get("items"), root, depth + 1)
        return list if item is Any else list[item]  # type: ignore[valid-type]
    return _TYPES.get(kind, Any) if isinstance(kind, str) else Any


def _listed(value: Any) -> Any:
    """Turn a NumPy or pandas value into plain numbers or lists."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} is not")
    return value.tolist()
