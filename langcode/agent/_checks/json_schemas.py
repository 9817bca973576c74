"""`returns=` as a JSON Schema, which may come from a stranger: checking the schema, and a value against it.

The work that a schema can cause is bounded. It has a limited size once its references are written out, nothing is
fetched for it, and its patterns are matched in linear time.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import StringConstraints, TypeAdapter, ValidationError
from pydantic_core import SchemaError, to_json

from langcode._support.text import clip
from langcode.errors import UsageError

MAX_PARTS, MAX_DEPTH, MAX_PATTERNS = 2_000, 40, 50
_PART_CHARS = 100
"""Long text counts as one part for each so many characters."""
MAX_VALUE_BYTES = 4 << 20
_UNSUPPORTED = ("$dynamicRef", "patternProperties", "unevaluatedItems", "unevaluatedProperties")
_LEFT_OUT = ("$schema", "$id", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
"""The keywords whose values are data, and not schemas."""
_BY_NAME = ("properties", "dependentSchemas", "dependentRequired")
"""The keywords whose values have names for keys, and not keywords."""


class ValueSchema:
    """A JSON Schema of draft 2020-12. Raises `UsageError` for one that is invalid, too large or unsupported.

    Attributes:
        schema: The schema, with each reference replaced by what it refers to.
    """

    def __init__(self, schema: Mapping[str, Any]) -> None:
        import jsonschema  # It is slow to import.
        from referencing import Registry
        from referencing.jsonschema import DRAFT202012

        unnamed = {key: value for key, value in schema.items() if key != "$id"}
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(unnamed))
        self._parts = 0
        self._patterns: dict[str, TypeAdapter[str]] = {}
        self.schema: dict[str, Any] = self._written_out(schema, 0)
        try:
            jsonschema.Draft202012Validator.check_schema(self.schema, jsonschema.FormatChecker(()))
        except jsonschema.SchemaError as error:
            raise UsageError(f"returns is not a valid JSON Schema: {clip(error.message, 200)}") from None

        def match(_: object, pattern: str, value: object, __: object) -> Iterator[jsonschema.ValidationError]:
            try:
                if isinstance(value, str):
                    self._patterns[pattern].validate_python(value)
            except ValidationError:
                yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")

        kind = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"pattern": match})  # type: ignore[no-untyped-call]
        self._validator = kind(self.schema, registry=Registry())

    def validated(self, value: Any, name: str) -> Any:
        """Return the value as JSON data, with null for NaN. Raises `ValueError`, with a message for the model."""
        try:
            text = to_json(value, inf_nan_mode="null")
        except ValueError as error:
            raise ValueError(f"{name} must be JSON data: {clip(str(error), 200)}") from None
        if len(text) > MAX_VALUE_BYTES:
            raise ValueError(f"as JSON, {name} is larger than the limit of {MAX_VALUE_BYTES >> 20} MiB")
        data = json.loads(text)
        faults = [
            f"{name}{''.join(f'[{part!r}]' for part in error.path)}: {clip(error.message, 300)}"
            for error in itertools.islice(self._validator.iter_errors(data), 5)
        ]
        if faults:
            raise ValueError("; ".join(faults))
        return data

    def _written_out(self, part: Any, depth: int) -> Any:
        self._count(part if isinstance(part, str) else "", depth)
        if isinstance(part, list):
            return [self._written_out(each, depth + 1) for each in part]
        if not isinstance(part, Mapping):
            return part
        written = {}
        for key, value in part.items():
            if key in _UNSUPPORTED:
                raise UsageError(f"The JSON Schema in returns cannot use {key}.")
            if key in _BY_NAME and isinstance(value, Mapping):
                self._count("".join(value), depth)
                written[key] = {name: self._written_out(each, depth + 1) for name, each in value.items()}
            elif key in _DATA:
                self._count(repr(value), depth)
                written[key] = value
            elif key not in ("$ref", *_LEFT_OUT):
                written[key] = self._written_out(value, depth + 1)
        if isinstance(pattern := part.get("pattern"), str) and pattern not in self._patterns:
            self._compile(pattern)
        if "$ref" not in part:
            return written
        target = self._written_out(self._look_up(part["$ref"]), depth + 1)
        if isinstance(target, dict) and written.keys() <= {"title", "description", "default"}:
            return target | written
        return {"allOf": [target, written]}

    def _count(self, text: str, depth: int) -> None:
        self._parts += 1 + len(text) // _PART_CHARS
        if self._parts > MAX_PARTS or depth > MAX_DEPTH:
            raise UsageError(
                f"The JSON Schema in returns refers to itself, or has more than {MAX_PARTS:,} parts or "
                f"{MAX_DEPTH} levels."
            )

    def _look_up(self, reference: Any) -> Any:
        from referencing.exceptions import Unresolvable

        try:
            return self._resolver.lookup(reference).contents
        except (Unresolvable, AttributeError, TypeError, ValueError):
            raise UsageError(
                f"The JSON Schema in returns refers to {reference!r:.200}, which is not a part of it."
            ) from None

    def _compile(self, pattern: str) -> None:
        """Python's own `re` can take hours over one string, and holds the GIL meanwhile. pydantic's cannot."""
        if len(self._patterns) == MAX_PATTERNS:
            raise UsageError(f"The JSON Schema in returns has more than {MAX_PATTERNS} patterns.")
        try:
            self._patterns[pattern] = TypeAdapter(Annotated[str, StringConstraints(pattern=pattern)])
        except (SchemaError, ValueError):
            raise UsageError(
                f"The pattern {pattern!r:.200} in returns is invalid, or has a look-around or a backreference."
            ) from None
