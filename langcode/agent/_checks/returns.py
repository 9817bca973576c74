"""`returns=`: describing the wanted type to the model, reading the value from the kernel, and validating it."""

from __future__ import annotations

import ast
import base64
import importlib.util
import json
import math
import reprlib
import typing
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaError, to_jsonable_python

from langcode._kernel.transfer import codec
from langcode._kernel.transfer.wire import Refusal
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import call_user
from langcode._support.text import clip
from langcode.agent._checks.json_schemas import ValueSchema
from langcode.agent._source import assigned, bound_and_needed_names, parse_cell
from langcode.errors import UsageTypeError

_ERRORS_SHOWN = 5
_TEXT_CHARS = 2_000
_TYPE_NAMES = {"number": "float", "integer": "int", "string": "str", "boolean": "bool", "null": "None"}
_BOUNDS = {"minimum": ">=", "maximum": "<=", "exclusiveMinimum": ">", "exclusiveMaximum": "<"}
_CONVERSIONS = ("round", "float", "int", "str", "bool", "dict", "list", "tuple")


class WrongValue(Exception):
    """The value in the kernel is missing, is not plain data, or has the wrong type. The message is for the model."""


class _SchemaWithTables(GenerateJsonSchema):
    """Lets a JSON Schema name a class of pandas, Polars or NumPy, under the made-up type "class"."""

    def is_instance_schema(self, schema: Any) -> dict[str, Any]:
        kind = schema["cls"]
        library = kind.__module__.partition(".")[0]
        if library not in ("pandas", "polars", "numpy"):
            raise UsageTypeError(f"returns cannot hold a {kind.__name__}, since only data leaves the kernel.")
        return {"type": "class", "title": kind.__name__, "library": library}


class Returns:
    """The type of value that the caller asked for.

    The program gives the value by setting the variable called `name`. For a type with fields, it may instead set
    one variable for each field.

    Attributes:
        json_schema: What was asked for, if that is a JSON Schema and not a type.
    """

    def __init__(self, kind: Any) -> None:
        self.name = "answer"
        self.json_schema = ValueSchema(kind) if isinstance(kind, Mapping) else None
        if self.json_schema is not None:
            self._definitions, self._schema = {}, self.json_schema.schema
            return
        if not (
            isinstance(kind, type) or typing.get_origin(kind) or type(kind).__module__.startswith("typing")
        ):
            raise UsageTypeError(
                f"returns must be a type, such as float or a pydantic model, or a JSON Schema, not {kind!r:.80}."
            )
        try:
            # The type is wrapped in a tuple, because pydantic refuses a config for a model, dataclass or TypedDict.
            self._adapter = TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True))
            whole = self._adapter.json_schema(schema_generator=_SchemaWithTables)
        except (PydanticUserError, SchemaError) as error:
            raise UsageTypeError(f"returns must be a type that pydantic can validate: {error}") from error
        self._definitions = whole.get("$defs", {})
        self._schema = self._resolved(whole["prefixItems"][0])

    @property
    def request(self) -> str:
        """The text that tells the model which variable to set, and to what."""
        lead = f"End the code by setting the variable `{self.name}` to the computed result"
        if "properties" not in self._schema:
            return f"{lead}: {self._describe_field(self._schema)}."
        fields = self._schema["properties"].items()
        lines = "".join(
            f"    {json.dumps(key)}: ...,  # {self._describe_field(each)}\n" for key, each in fields
        )
        return f"{lead}, as a dict with these keys:\n{self.name} = {{\n{lines}}}"

    def stale_variables(self, source: str) -> list[str]:
        """Return the variable to delete before this program runs, if the program sets it without reading it.

        Otherwise, if the line that sets it is never reached, an earlier question's value would pass for this one's.
        """
        bound, needed = bound_and_needed_names(source)
        return [self.name] if self.name in bound - needed else []

    def typed_in(self, source: str) -> list[Any]:
        """Return the constants that the program puts straight into the value, such as 41 in `answer = round(41, 2)`."""
        tree, variables = parse_cell(source), self.variables_set_by(source)
        if tree is None or not variables:
            return []
        roots = variables if isinstance(variables, list) else [variables]
        constants = [each for name in roots for each in _constants(ast.Name(name), tree, set())]
        # A string that the program also uses elsewhere, such as a column's name, is a label and not a guess.
        others = [
            node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in constants
        ]
        return [
            each.value for each in constants if not (isinstance(each.value, str) and each.value in others)
        ]

    def variables_set_by(self, source: str) -> str | list[str]:
        """Return `name` if the program sets it, or else the fields that it sets, or [] if a required one is missing."""
        changed = assigned(source)
        if self.name in changed:
            return self.name
        fields = [key for key in self._schema.get("properties", ()) if key in changed]
        return fields if set(fields) >= set(self._schema.get("required", ())) else []

    def reading_call(self, variables: str | list[str]) -> KernelCall[dict[str, str]]:
        """The call that `read` makes."""
        schema = self._schema | {"$defs": self._definitions}
        has_arrow = importlib.util.find_spec("pyarrow") is not None
        return KernelCall(kernel_side.inspecting.answer.read, variables, schema, arrow=has_arrow)

    async def read(
        self, variables: str | list[str], call: Callable[[KernelCall[Any]], Awaitable[Any]]
    ) -> Any:
        """Fetch the value from the kernel, and validate it. Raises `WrongValue`.

        Args:
            variables: What `variables_set_by` returned.
            call: Calls a kernel-side function.
        """
        found = await call(self.reading_call(variables))
        if "problem" in found:
            raise WrongValue(found["problem"])
        try:
            return await call_user(self._validated, found["value"])
        except Refusal as refusal:
            raise WrongValue(str(refusal)) from None
        except ValidationError as error:
            raise WrongValue("; ".join(map(self._explain_error, error.errors()[:_ERRORS_SHOWN]))) from None

    def _validated(self, encoded: str) -> Any:
        value = codec.decode(bytearray(base64.b64decode(encoded)))
        if self.json_schema is None:
            return self._adapter.validate_python((value,))[0]
        try:
            return self.json_schema.validated(value, self.name)
        except ValueError as error:
            raise WrongValue(str(error)) from None

    def _explain_error(self, error: Mapping[str, Any]) -> str:
        place = self.name + "".join(f"[{part!r}]" for part in error["loc"][1:])
        if error["type"] == "missing":
            return f"{place} is missing"
        # pydantic's own message would ask for an instance of a class that the kernel does not have.
        wanted = "it should be a dict" if error["type"] in ("model_type", "dataclass_type") else error["msg"]
        return f"{place} is {reprlib.repr(error['input'])} ({type(error['input']).__name__}), but {wanted}"

    def _resolved(self, schema: Any) -> dict[str, Any]:
        """Follow the schema's `$ref`, if it has one."""
        if not isinstance(schema, dict):
            return {}
        rest = {key: value for key, value in schema.items() if key != "$ref"}
        return self._definitions[schema["$ref"].rpartition("/")[2]] | rest if "$ref" in schema else schema

    def _describe_field(self, schema: Any, depth: int = 4) -> str:
        """Describe a schema as a type with its bounds and description, such as "float (>= 0, in euros)"."""
        schema = self._resolved(schema)
        notes = [f"{sign} {schema[key]}" for key, sign in _BOUNDS.items() if key in schema]
        notes += [
            " ".join(str(schema[key]).split())
            for key in ("format", "pattern", "description")
            if key in schema
        ]
        return self._describe_type(schema, depth) + (f" ({', '.join(notes)})" if notes else "")

    def _describe_type(self, schema: dict[str, Any], depth: int) -> str:
        def inner(part: Any) -> str:
            return self._describe_field(part, depth - 1) if depth else "..."

        match schema:
            case {"enum": values}:
                return " or ".join(map(repr, values))
            case {"const": value}:
                return repr(value)
            case {"anyOf": choices} | {"oneOf": choices}:
                return " or ".join(map(inner, choices))
            case {"properties": fields}:
                return (
                    "{" + ", ".join(f"{json.dumps(key)}: {inner(each)}" for key, each in fields.items()) + "}"
                )
            case {"prefixItems": items}:
                return f"tuple[{', '.join(map(inner, items))}]"
            case {"type": [*kinds]}:
                return " or ".join(self._describe_type(schema | {"type": each}, depth) for each in kinds)
            case {"allOf": parts} if "type" not in schema:
                return " and ".join(map(inner, parts))
            case {"type": "array"}:
                return f"list[{inner(schema['items'])}]" if schema.get("items") else "list"
            case {"type": "object", "additionalProperties": dict(values)}:
                return f"dict of {inner(values)}"
            case {"type": "class", "library": library, "title": title}:
                return f"a {library} {title}"
        return _TYPE_NAMES.get(schema.get("type", ""), "dict" if "type" in schema else "any value")


def as_text(value: Any) -> str:
    """Write a value as short text, for a chat's `answer` or for the model."""
    is_plain = isinstance(value, str) or hasattr(value, "shape")
    return clip(str(value) if is_plain else json.dumps(_as_data(value), ensure_ascii=False), _TEXT_CHARS)


def holds_nan_or_infinity(value: Any) -> bool:
    """Whether a value is NaN or infinite, or has such a float among its items or fields."""
    return any(isinstance(leaf, float) and not math.isfinite(leaf) for leaf in _leaves(_as_data(value)))


def _as_data(value: Any) -> Any:
    return to_jsonable_python(value, fallback=str, bytes_mode="base64")


def _leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _leaves(item)
    else:
        yield data


def _constants(node: ast.AST, cell: ast.Module, followed: set[str]) -> Iterator[ast.Constant]:
    """Yield the constants that certainly end up in an expression's value, with no computation on the way.

    Variables are traced back to their assignments in the cell. `followed` has those that were traced already.
    """
    parts: list[ast.expr] = []
    match node:
        case ast.Constant(value=str() | int() | float()):
            yield node
        case ast.UnaryOp(ast.USub(), operand):
            parts = [operand]
        case ast.Dict(values=items) | ast.List(items) | ast.Tuple(items) | ast.Set(items):
            parts = items
        case ast.Call(ast.Name(function), arguments, keywords) if function in _CONVERSIONS:
            parts = [*arguments[:1], *(each.value for each in keywords if function == "dict")]
        case ast.Name(name) if name not in followed:
            followed.add(name)
            parts = _last_assignments(name, cell)
    for part in parts:
        yield from _constants(part, cell, followed)


def _last_assignments(name: str, cell: ast.Module) -> list[ast.expr]:
    """Return the expressions that the cell's top-level statements last assign to a variable and to its items.

    The list is empty if other code, such as a loop or an `if`, changes the variable afterwards.
    """
    values: dict[str, ast.expr] = {}
    for statement in cell.body:
        match statement:
            case ast.Assign([ast.Name(target)], value) if target == name:
                values = {name: value}
            case ast.Assign([ast.Subscript(ast.Name(target), key)], value) if target == name:
                # `answer = {"n": 0}` may be only a placeholder for `answer["n"] = ...`, so it no longer counts.
                values = {**{k: v for k, v in values.items() if k != name}, ast.dump(key): value}
            case _ if name in assigned(statement):
                values = {}
    return list(values.values())
