"""Telling whether two classes from cells have the same definition, though they were made in different kernels."""

from __future__ import annotations

import enum
import hashlib
from types import CodeType, FunctionType
from typing import Any

from .variables import is_a


def digest_of_definition(kind: type) -> str:
    """Covers a class's name, fields and code. Its other attributes are data, which a load replaces."""
    members = dict(vars(kind))
    slots = members.get("__slots__", ())
    outline = [
        kind.__qualname__,
        type(kind).__qualname__,
        list(members.get("__annotations__", ())),
        members.get("_fields"),
        [slots] if isinstance(slots, str) else sorted(slots),
        [(each.name, repr(each.value)) for each in kind] if issubclass(kind, enum.Enum) else None,
        [(name, code) for name in sorted(members) if (code := _code_of(members[name]))],
    ]
    return hashlib.sha256(repr(outline).encode(errors="replace")).hexdigest()


def _code_of(member: Any) -> list[Any]:
    if is_a(member, (classmethod, staticmethod)):
        return _code_of(member.__func__)
    if is_a(member, property):
        return [_code_of(each) for each in (member.fget, member.fset, member.fdel)]
    if type(member) is FunctionType and member.__module__ == "__main__":
        return [_outline(member.__code__), *_code_of(vars(member).get("__wrapped__"))]
    return []


def _outline(constant: Any) -> Any:
    """Leaves out what depends on the process, or on where in which cell the code stood."""
    if type(constant) is CodeType:
        return [constant.co_code, constant.co_names, constant.co_varnames, *map(_outline, constant.co_consts)]
    return sorted(map(repr, constant)) if type(constant) is frozenset else repr(constant)
