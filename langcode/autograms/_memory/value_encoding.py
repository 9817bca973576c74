"""Converts Python values to JSON and back, keeping their types, shared references and cycles.

Strings, most numbers, booleans and None are stored as themselves. Any other value is an array that starts
with a tag. For example, `[1, 2]` is `["list", 5, 1, 2]`, where 5 numbers the object, so that a second
reference to it can be `["same", 5]`. The tags and names are part of the stored format, and must not change.

Objects are taken apart with `__reduce__`, as pickle does. Unlike a pickle, the JSON holds no code, and can
name only what `NamedValues` knows. A lambda or a class is stored as a reference to its place in the program.
"""

from __future__ import annotations

import base64
import builtins
import collections
import copyreg
import datetime
import decimal
import enum
import fractions
import io
import itertools
import logging
import math
import pathlib
import random
import re
import types
import uuid
import zoneinfo
from collections.abc import Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, GeneratorType, MethodType
from typing import Any

from langcode import errors
from langcode.autograms._program.linking import Program
from langcode.autograms._runtime.conversation_state import (
    ConversationState,
    ForLoop,
    FunctionValue,
    OuterScope,
    definition_of,
    mark_definition,
)

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
"""The immutable types whose values are stored by value, and never by name."""

REBUILDERS: dict[str, Any] = {
    each.__qualname__: each
    for each in (
        *(bytearray, complex, dict, enumerate, filter, frozenset, iter, list, map, range, reversed, set),
        *(slice, tuple, zip, types.SimpleNamespace),
        *(decimal.Decimal, fractions.Fraction, uuid.UUID, random.Random),
        *(collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque),
        *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
        *(pathlib.Path, pathlib.PurePosixPath, pathlib.PureWindowsPath, type(pathlib.Path())),
        *(logging.getLogger, re.compile, zoneinfo.ZoneInfo),
    )
}
"""The functions and classes that loading a memory may call, apart from the program's own classes."""

_HARMLESS = (
    "abs all any bool bytes chr divmod float int len max min object ord pow print repr round sorted str sum"
)
_STANDARD: dict[str, Any] = {
    **REBUILDERS,
    **{name: getattr(builtins, name) for name in _HARMLESS.split()},
    **{
        name: value
        for name, value in (vars(builtins) | vars(errors)).items()
        if isinstance(value, type) and issubclass(value, BaseException)
    },
    "Ellipsis": ...,
    "Loop": ForLoop,
}

_SAFE_IN_JSON = 2**53
MAX_DEPTH = 150
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]


class NamedValues:
    """The values that belong to the program and not to one conversation. A memory stores only their names.

    Each has a path: a source, a name, and for a module's member the attribute too. The source is "" for the
    standard values above, "<config>" for those that the config provides, or the key of an import node.
    """

    def __init__(self, state: ConversationState) -> None:
        self._sources = {"": _STANDARD, "<config>": state.program.provided, **state.imported}
        self._paths: dict[int, tuple[str, ...]] = {}
        modules = []
        for source, names in self._sources.items():
            for name, value in names.items():
                self._note(value, source, name)
                if isinstance(value, types.ModuleType):
                    modules.append((source, name, value))
        for source, name, module in modules:
            for attribute, value in list(vars(module).items()):
                if not attribute.startswith("_"):
                    self._note(value, source, name, attribute)

    def _note(self, value: object, *path: str) -> None:
        if type(value) not in ATOMS and type(value) is not tuple:
            self._paths.setdefault(id(value), path)

    def path(self, value: object) -> tuple[str, ...] | None:
        return self._paths.get(id(value))

    def find(self, source: str, name: str, attribute: str | None = None) -> Any:
        value = self._sources[source][name]
        if attribute is None:
            return value
        if attribute.startswith("_") or not isinstance(value, types.ModuleType):
            raise KeyError(attribute)
        return vars(value)[attribute]

    def knows_class(self, cls: type) -> bool:
        """Whether a memory can refer to the class, by name or because the program defines it."""
        return id(cls) in self._paths or definition_of(cls) is not None


class UnsavableError(Exception):
    """A value cannot be saved. The message describes it, such as "a value of type generator"."""

    def __init__(self, value: object) -> None:
        kind = value if isinstance(value, type) else type(value)
        # `undo.py` wraps a generator in `itertools.tee`. Name the type that the author knows.
        if kind.__name__ == "_tee":
            kind = GeneratorType
        module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
        named = f" {value.__qualname__}" if isinstance(value, FunctionType | BuiltinMethodType) else ""
        super().__init__(
            f"{'the class' if kind is value else 'a value of type'} {module}{kind.__qualname__}{named}"
        )


def _functions_in(program: Program) -> dict[str, CodeType]:
    """Return the code of each lambda and plain function in the program, by a name that is the same in every process."""

    def inside(code: CodeType) -> Iterator[CodeType]:
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield constant
                yield from inside(constant)

    found: dict[str, CodeType] = {}
    for key, linked in program.linked_nodes.items():
        roots = [code.fixed.main for code in linked.codes() if code.fixed]
        roots += [program.functions[linked.node.function].binder] if linked.node.function else []
        for code in (code for root in roots for code in inside(root)):
            names = (f"{key} {code.co_name} {number}" for number in range(len(found) + 1))
            found[next(name for name in names if name not in found)] = code
    return found


class Encoder:
    """Converts the values of one conversation to JSON data."""

    def __init__(self, state: ConversationState) -> None:
        self._named_values = NamedValues(state)
        self._code_names = {code: name for name, code in _functions_in(state.program).items()}
        # The number of each object that was encoded, by `id`. The object is kept alive too, so that Python
        # cannot give its `id` to another.
        self._seen: dict[int, tuple[int, object]] = {id(state.top): (0, state.top)}
        self._depth = 0
        self.variable = ""
        """The variable that is being encoded, for the message if its value cannot be saved."""

    def scope(self, variables: dict[str, Any]) -> list[Any]:
        """Encode a scope as pairs of a name and a value. Dunder names other than `__builtins__` are skipped."""
        pairs = []
        for name, value in variables.items():
            if name == "__builtins__" or not (name.startswith("__") and name.endswith("__")):
                outer, self.variable = self.variable, name
                pairs.append([name, self.encode(value)])
                self.variable = outer
        return pairs

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is str:
            return value
        if kind is int:
            return value if abs(value) < _SAFE_IN_JSON else ["int", hex(value)]
        if kind is float:
            # A float such as 2.0 is tagged, because some JSON databases would return it as the int 2.
            return value if math.isfinite(value) and not value.is_integer() else ["float", repr(value)]
        if kind is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if id(value) in self._seen:
            return ["same", self._seen[id(value)][0]]
        if path := self._named_values.path(value):
            return ["name", *path]
        if kind is OuterScope:
            return ["beyond", value.kind]
        if kind is FunctionValue:
            return ["function", value.__name__]
        # Loading needs more of Python's stack than saving does. The limit ensures that whatever is saved can
        # be loaded.
        if self._depth == MAX_DEPTH:
            raise RecursionError
        self._depth += 1
        encoded = self._compound(value)
        self._depth -= 1
        return encoded

    def _compound(self, value: Any) -> Any:
        kind = type(value)
        if kind is list or kind is set:
            return [kind.__name__, self._number(value), *map(self.encode, value)]
        if kind is dict and isinstance(value.get("__builtins__"), OuterScope):
            return ["dict", self._number(value), *self.scope(value)]
        if kind is dict:
            return [
                "dict",
                self._number(value),
                *([self.encode(k), self.encode(v)] for k, v in value.items()),
            ]
        return self._object(value)

    def _number(self, value: object) -> int:
        """Give the object the next number, by which later references to it are encoded."""
        self._seen[id(value)] = len(self._seen), value
        return len(self._seen) - 1

    def _object(self, value: Any) -> Any:
        maker, arguments, state, items, pairs = _padded(*self._take_apart(value))
        encoded = [self.encode(argument) for argument in arguments]
        if id(value) in self._seen:  # The arguments contain the object itself, so it was encoded among them.
            return ["last", *encoded, self.encode(value)]
        head = [maker, self._number(value), *encoded]
        if state is None and items is None and pairs is None:
            return head
        state, items = self.encode(state), [self.encode(item) for item in items or ()]
        return ["fill", head, state, items, [[self.encode(k), self.encode(v)] for k, v in pairs or ()]]

    def _take_apart(self, value: Any) -> tuple[Any, ...]:
        """Return a tag for `Decoder._make` and its arguments, then any state, items and pairs, as `__reduce__` does."""
        if type(value) is tuple:
            return "tuple", value
        if definition := definition_of(value):
            return (
                "definition",
                (definition.node_key, definition.scope, definition.inputs),
                (None, class_data(value)),
            )
        if isinstance(value, enum.Enum):
            return "call", (type(value), value.value)
        if isinstance(value, type) and issubclass(value, tuple) and "_field_defaults" in vars(value):
            return "namedtuple", (value.__name__, value._fields, tuple(value._field_defaults.values()))  # type: ignore[attr-defined]
        if isinstance(value, FunctionType) and value.__code__ in self._code_names:
            parts = {
                name: getattr(value, name) for name in ("__defaults__", "__kwdefaults__", "__qualname__")
            }
            arguments = self._code_names[value.__code__], value.__globals__, value.__closure__
            return "lambda", arguments, (vars(value), parts)
        if isinstance(value, CellType):
            try:
                return "cell", (), (None, {"cell_contents": value.cell_contents})
            except ValueError:
                return "cell", ()
        if isinstance(value, MethodType | BuiltinMethodType) and _is_method(value):
            return "method", (value.__self__, value.__name__)
        if isinstance(value, re.Pattern):
            return "call", (re.compile, value.pattern, value.flags)
        if isinstance(value, re.Match):
            return "match", (value.re, value.string, value.pos, value.endpos, value.regs)
        # `with open(...) as file` leaves such a variable behind.
        if isinstance(value, io.IOBase) and value.closed:
            return "closed", ()
        if isinstance(value, zoneinfo.ZoneInfo):
            return "call", (zoneinfo.ZoneInfo, value.key)
        if isinstance(value, type | FunctionType) or type(value).__module__ == "itertools":
            raise UnsavableError(value)
        try:
            maker, arguments, *rest = value.__reduce_ex__(3)
        except (TypeError, ValueError):
            raise UnsavableError(value) from None
        if maker is _NEW and (self._named_values.knows_class(type(value)) or isinstance(value, tuple)):
            return "new", arguments, *rest
        if isinstance(value, BaseException) and isinstance(maker.__init__, FunctionType):
            # An exception's own `__init__` may not accept its `args`, so it is rebuilt without that call.
            return "new", (type(value), *value.args), vars(value) | {"args": value.args}
        if may_call(maker):
            return "call", (maker, *arguments), *rest
        raise UnsavableError(value)


def _padded(
    maker: str, arguments: Any, state: Any = None, items: Any = None, pairs: Any = None
) -> tuple[Any, ...]:
    """Fill in None for the parts that `_take_apart` left out."""
    return maker, arguments, state, items, pairs


def _is_method(value: Any) -> bool:
    """Whether the value is a bound method that can be found again as an attribute of its object."""
    owner = value.__self__
    is_module = type(owner).__name__ == "module"
    return (
        not is_module
        and not value.__name__.startswith("__")
        and getattr(owner, value.__name__, None) == value
    )


def may_call(maker: object) -> bool:
    """Whether loading a memory may call this function or class to rebuild a value."""
    if isinstance(maker, type) and (issubclass(maker, BaseException | enum.Enum) or definition_of(maker)):
        return True
    return any(maker is each for each in REBUILDERS.values())


def class_data(cls: object) -> dict[str, Any]:
    """Return a class's data attributes, which the program may have changed since the class was defined."""
    if not isinstance(cls, type) or issubclass(cls, enum.Enum):
        return {}
    return {
        name: value
        for name, value in vars(cls).items()
        if not (
            name.startswith(("__", "_abc_")) or isinstance(value, type) or hasattr(type(value), "__get__")
        )
    }


class Decoder:
    """Rebuilds the values that `Encoder` wrote."""

    def __init__(self, state: ConversationState) -> None:
        self._state = state
        self._named_values = NamedValues(state)
        self._code = _functions_in(state.program)
        self._seen: dict[int, Any] = {0: state.top}

    def decode(self, data: Any) -> Any:
        if isinstance(data, dict):
            raise ValueError("a value is an object where an array should be")
        if not isinstance(data, list):
            return data
        value: Any
        match data:
            case ["same", number]:
                return self._seen[number]
            case ["list", number, *items]:
                self._seen[number] = value = []
                value.extend(map(self.decode, items))
            case ["dict", number, *pairs]:
                self._seen[number] = value = {}
                self.fill(value, pairs)
            case ["set", number, *items]:
                self._seen[number] = value = set()
                value.update(map(self.decode, items))
            case ["int", digits]:
                return int(digits, 16)
            case ["float", digits]:
                return float(digits)
            case ["bytes", text]:
                return base64.b64decode(text, validate=True)
            case ["name", *path]:
                return self._named_values.find(*path)
            case ["beyond", kind]:
                return self._state.outer_scope(kind)
            case ["function", name]:
                return self._state.function_value(name)
            case ["last", *values]:
                return [self.decode(each) for each in values][-1]
            case ["fill", head, state, items, pairs]:
                value, state = self.decode(head), self.decode(state)
                for item in items:
                    value.append(self.decode(item))
                self.fill(value, pairs)
                _set_state(value, state)
            case [maker, number, *arguments]:
                self._seen[number] = value = self._make(maker, [self.decode(each) for each in arguments])
            case _:
                raise ValueError(f"{data!r} is not a value")
        return value

    def fill(self, mapping: Any, pairs: list[Any]) -> None:
        for key, value in pairs:
            key = self.decode(key)
            mapping[key] = self.decode(value)

    def _make(self, maker: str, arguments: list[Any]) -> Any:
        match maker, arguments:
            case "tuple", _:
                return tuple(arguments)
            case "new", [type() as cls, *rest]:
                return _NEW(cls, *rest)
            case "call", [function, *rest] if may_call(function):
                return function(*rest)
            case "method", [owner, str(name)] if not name.startswith("__") and callable(getattr(owner, name)):
                return getattr(owner, name)
            case "match", [re.Pattern() as pattern, *where, spans]:
                matches = itertools.chain([pattern.fullmatch(*where)], pattern.finditer(*where))
                return next(match for match in matches if match and match.regs == spans)
            case "closed", []:
                with io.StringIO() as file:
                    return file
            case "cell", []:
                return CellType()
            case "lambda", [code, scope, cells]:
                return FunctionType(self._code[code], scope, None, None, cells)
            case "namedtuple", [name, fields, defaults]:
                return collections.namedtuple(name, fields, defaults=defaults)
            case "definition", [key, scope, inputs]:
                return self._define(key, scope, inputs)
        raise ValueError(f"{maker!r} is not a way to make a value")

    def _define(self, key: str, scope: dict[str, Any], inputs: dict[str, Any]) -> Any:
        """Run a class or function definition again, with the values that it read the first time."""
        linked = self._state.program.linked_nodes[key]
        if not (linked.code and linked.code.fixed and (name := linked.code.fixed.defines)):
            raise ValueError(f"the node {key!r} defines nothing")
        before = scope.copy()
        scope.update(inputs)
        exec(linked.code.fixed.main, scope)
        mark_definition(linked, scope, name, inputs)
        made = scope[name]
        scope.clear()
        scope.update(before)
        return made


def _set_state(value: Any, state: Any) -> None:
    if state is not None and hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        if attributes:
            vars(value).update(attributes)
        for name, item in (slots or {}).items():
            setattr(value, name, item)
