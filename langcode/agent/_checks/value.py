"""`returns=`: asking for a value of a type, reading it from the kernel, and validating it."""

from __future__ import annotations

import ast
import base64
import importlib.util
import json
import math
import reprlib
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaError, to_jsonable_python

from langcode._kernel.transfer import codec
from langcode._kernel.transfer.wire import Refusal
from langcode._support.kernel_calls import Call, kernel_side
from langcode._support.loops import call_user
from langcode._support.text import clip
from langcode.agent._checks.context import CheckContext, KernelCallFailed
from langcode.agent._checks.kinds import Check
from langcode.agent._records import Solution, Verdict
from langcode.agent._source import assigned, names, parse_cell
from langcode.errors import UsageTypeError

_MISFITS_SHOWN = 5
_TEXT_CHARS = 2_000
_TYPE_NAMES = {"number": "float", "integer": "int", "string": "str", "boolean": "bool", "null": "None"}
_BOUNDS = {"minimum": ">=", "maximum": "<=", "exclusiveMinimum": ">", "exclusiveMaximum": "<"}
_CONVERSIONS = ("round", "float", "int", "str", "bool", "dict", "list", "tuple")


class _SchemaWithTables(GenerateJsonSchema):
    def is_instance_schema(self, schema: Any) -> dict[str, Any]:
        kind = schema["cls"]
        library = kind.__module__.partition(".")[0]
        if library not in ("pandas", "polars", "numpy"):
            raise UsageTypeError(f"returns cannot hold a {kind.__name__}, since only data leaves the kernel.")
        return {"type": "class", "title": kind.__name__, "library": library}


class Returns:
    """The type that a caller asked for. The code gives its value by setting the variable called `name`."""

    def __init__(self, kind: Any) -> None:
        if not (
            isinstance(kind, type) or typing.get_origin(kind) or type(kind).__module__.startswith("typing")
        ):
            raise UsageTypeError(
                f"returns must be a type, such as float or a pydantic model, not {kind!r:.80}."
            )
        try:
            # In a tuple, because pydantic refuses a config for a type that could carry its own.
            self._adapter = TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True))
            whole = self._adapter.json_schema(schema_generator=_SchemaWithTables)
        except (PydanticUserError, SchemaError) as error:
            raise UsageTypeError(f"returns must be a type that pydantic can validate: {error}") from error
        self._definitions = whole.get("$defs", {})
        self._schema = self._resolved(whole["prefixItems"][0])
        self.name = "answer"

    @property
    def request(self) -> str:
        """Tells the model which variable to set, and to what."""
        lead = f"End the code by setting the variable `{self.name}` to the computed result"
        if "properties" not in self._schema:
            return f"{lead}: {self._described(self._schema)}."
        fields = self._schema["properties"].items()
        lines = "".join(f"    {json.dumps(key)}: ...,  # {self._described(each)}\n" for key, each in fields)
        return f"{lead}, as a dict with these keys:\n{self.name} = {{\n{lines}}}"

    def check(self, *, is_required: bool) -> Check:
        """The check that reads the value. Unless `is_required`, it has no verdict on a cell that sets none."""

        async def judge(solution: Solution, context: CheckContext) -> Verdict | None:
            if variables := self._variables(solution.source):
                return await self._read(variables, context)
            return (
                Verdict(False, f"The code did not set `{self.name}`. {self.request}") if is_required else None
            )

        return Check("value", judge)

    def stale(self, source: str) -> list[str]:
        """The variable, if this cell makes it anew. An earlier value must not pass for the cell's own."""
        bound, needed = names(source)
        return [self.name] if self.name in bound - needed else []

    def doubts(self, source: str, value: Any) -> list[str]:
        """A sentence for each sign that a value of the right type is no real result."""
        found = []
        if typed := self.typed_in(source):
            listed = clip(", ".join(map(repr, typed)), 200)
            found.append(f"`{self.name}` holds {listed}, which the code did not compute: it was typed in.")
        if any(isinstance(leaf, float) and not math.isfinite(leaf) for leaf in _leaves(_as_data(value))):
            found.append(
                f"`{self.name}` holds NaN or infinity. The data may have gaps, or no rows may have matched."
            )
        return found

    def typed_in(self, source: str) -> list[Any]:
        """The constants that the cell puts straight into the value."""
        tree, variables = parse_cell(source), self._variables(source)
        if tree is None or not variables:
            return []
        roots = variables if isinstance(variables, list) else [variables]
        constants = [each for name in roots for each in _constants(ast.Name(name), tree, set())]
        # A string that the code also uses, such as a column's name, is a label.
        others = [
            node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in constants
        ]
        return [
            each.value for each in constants if not (isinstance(each.value, str) and each.value in others)
        ]

    def _variables(self, source: str) -> str | list[str]:
        """Where the cell leaves the value: in `name`, or else in a variable for each field."""
        changed = assigned(source)
        if self.name in changed:
            return self.name
        fields = [key for key in self._schema.get("properties", ()) if key in changed]
        return fields if set(fields) >= set(self._schema.get("required", ())) else []

    async def _read(self, variables: str | list[str], context: CheckContext) -> Verdict:
        schema, has_arrow = (
            self._schema | {"$defs": self._definitions},
            bool(importlib.util.find_spec("pyarrow")),
        )
        try:
            found = await context.call(
                Call(kernel_side.inspecting.answer.read, variables, schema, arrow=has_arrow)
            )
            if "problem" not in found:
                context.value = await call_user(self._validated, found["value"])
                return Verdict(True)
            problem = found["problem"]
        except (KernelCallFailed, Refusal) as failure:
            problem = str(failure)
        except ValidationError as error:
            problem = "; ".join(map(self._misfit, error.errors()[:_MISFITS_SHOWN]))
        return Verdict(False, f"`{self.name}` is not what was asked for: {problem}.\n{self.request}")

    def _validated(self, encoded: str) -> Any:
        return self._adapter.validate_python((codec.decode(bytearray(base64.b64decode(encoded))),))[0]

    def _misfit(self, error: Mapping[str, Any]) -> str:
        place = self.name + "".join(f"[{part!r}]" for part in error["loc"][1:])
        if error["type"] == "missing":
            return f"{place} is missing"
        # pydantic's own words would name a class that the kernel does not have.
        wanted = "it should be a dict" if error["type"] in ("model_type", "dataclass_type") else error["msg"]
        return f"{place} is {reprlib.repr(error['input'])} ({type(error['input']).__name__}), but {wanted}"

    def _resolved(self, schema: Any) -> dict[str, Any]:
        if not isinstance(schema, dict):
            return {}
        rest = {key: value for key, value in schema.items() if key != "$ref"}
        return self._definitions[schema["$ref"].rpartition("/")[2]] | rest if "$ref" in schema else schema

    def _described(self, schema: Any, depth: int = 4) -> str:
        schema = self._resolved(schema)
        notes = [f"{sign} {schema[key]}" for key, sign in _BOUNDS.items() if key in schema]
        notes += [
            " ".join(str(schema[key]).split())
            for key in ("format", "pattern", "description")
            if key in schema
        ]
        return self._type(schema, depth) + (f" ({', '.join(notes)})" if notes else "")

    def _type(self, schema: dict[str, Any], depth: int) -> str:
        def inner(part: Any) -> str:
            return self._described(part, depth - 1) if depth else "..."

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
            case {"type": "array"}:
                return f"list[{inner(schema['items'])}]" if schema.get("items") else "list"
            case {"type": "object", "additionalProperties": dict(values)}:
                return f"dict of {inner(values)}"
            case {"type": "class", "library": library, "title": title}:
                return f"a {library} {title}"
        return _TYPE_NAMES.get(schema.get("type", ""), "dict" if "type" in schema else "any value")


def as_text(value: Any) -> str:
    """A value as the answer of a chat."""
    is_plain = isinstance(value, str) or hasattr(value, "shape")
    return clip(str(value) if is_plain else json.dumps(_as_data(value), ensure_ascii=False), _TEXT_CHARS)


def _as_data(value: Any) -> Any:
    return to_jsonable_python(value, fallback=str, bytes_mode="base64")


def _leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _leaves(item)
    else:
        yield data


def _constants(node: ast.AST, cell: ast.Module, followed: set[str]) -> Iterator[ast.Constant]:
    """The constants that reach an expression's value unchanged, and under no condition."""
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
            parts = _only_assignments(name, cell)
    for part in parts:
        yield from _constants(part, cell, followed)


def _only_assignments(name: str, cell: ast.Module) -> list[ast.expr]:
    """What top-level statements last assign to a variable and its items, unless other code changes it after."""
    values: dict[str, ast.expr] = {}
    for statement in cell.body:
        match statement:
            case ast.Assign([ast.Name(target)], value) if target == name:
                values = {name: value}
            case ast.Assign([ast.Subscript(ast.Name(target), key)], value) if target == name:
                # The item may replace a placeholder in the first value.
                values = {**{k: v for k, v in values.items() if k != name}, ast.dump(key): value}
            case _ if name in assigned(statement):
                values = {}
    return list(values.values())
