"""Python values as JSON, with their types, sharing and cycles.

Text, small numbers, truth values and null stand for themselves. Anything else is an array that opens with
a tag. Objects are taken apart as for pickle, but JSON can name only what `References` knows, and holds no
code: a lambda or a class is a pointer into the program.
"""

from __future__ import annotations

import base64
import collections
import copyreg
import enum
import io
import itertools
import math
import re
import zoneinfo
from collections.abc import Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, GeneratorType, MethodType
from typing import Any

from langcode.autograms._memory.references import REBUILDERS, References
from langcode.autograms._program.program import Program
from langcode.autograms._runtime.state import (
    ConversationState,
    FunctionValue,
    OuterScope,
    definition_of,
    mark_definition,
)

_SAFE_IN_JSON = 2**53
MAX_DEPTH = 150
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]


class UnsavableError(Exception):
    def __init__(self, value: object) -> None:
        kind = value if isinstance(value, type) else type(value)
        if kind.__name__ == "_tee":  # What a snapshot puts around an iterator that it cannot copy.
            kind = GeneratorType
        module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
        named = f" {value.__qualname__}" if isinstance(value, FunctionType | BuiltinMethodType) else ""
        super().__init__(
            f"{'the class' if kind is value else 'a value of type'} {module}{kind.__qualname__}{named}"
        )


def _functions_in(program: Program) -> dict[str, CodeType]:
    """The code of every lambda and plain function in the program, by a name that every process agrees on."""

    def inside(code: CodeType) -> Iterator[CodeType]:
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield constant
                yield from inside(constant)

    found: dict[str, CodeType] = {}
    for key, step in program.steps.items():
        roots = [code.fixed.main for code in step.codes() if code.fixed]
        roots += [program.functions[step.node.function].binder] if step.node.function else []
        for code in (code for root in roots for code in inside(root)):
            names = (f"{key} {code.co_name} {number}" for number in range(len(found) + 1))
            found[next(name for name in names if name not in found)] = code
    return found


class Encoder:
    def __init__(self, state: ConversationState) -> None:
        self._references = References(state)
        self._code_names = {code: name for name, code in _functions_in(state.program).items()}
        # Each value is kept too, or a short-lived one's id could be used again.
        self._seen: dict[int, tuple[int, object]] = {id(state.top): (0, state.top)}
        self._depth = 0
        self.variable = ""
        """The variable that was last entered, for naming what cannot be saved."""

    def scope(self, variables: dict[str, Any]) -> list[Any]:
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
            # Some JSON stores would hand a whole float back as an int.
            return value if math.isfinite(value) and not value.is_integer() else ["float", repr(value)]
        if kind is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if id(value) in self._seen:
            return ["same", self._seen[id(value)][0]]
        if path := self._references.path(value):
            return ["name", *path]
        if kind is OuterScope:
            return ["beyond", value.kind]
        if kind is FunctionValue:
            return ["function", value.__name__]
        # Loading takes more of Python's stack than saving does, and what is saved must load.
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
        self._seen[id(value)] = len(self._seen), value
        return len(self._seen) - 1

    def _object(self, value: Any) -> Any:
        maker, arguments, state, items, pairs = _padded(*self._take_apart(value))
        encoded = [self.encode(argument) for argument in arguments]
        if id(value) in self._seen:  # Its own arguments led back to it.
            return ["last", *encoded, self.encode(value)]
        head = [maker, self._number(value), *encoded]
        if state is None and items is None and pairs is None:
            return head
        state, items = self.encode(state), [self.encode(item) for item in items or ()]
        return ["fill", head, state, items, [[self.encode(k), self.encode(v)] for k, v in pairs or ()]]

    def _take_apart(self, value: Any) -> tuple[Any, ...]:
        """A maker's tag and its arguments, then as `__reduce__` gives them any state, items and pairs."""
        if type(value) is tuple:
            return "tuple", value
        if definition := definition_of(value):
            return (
                "definition",
                (definition.step, definition.scope, definition.inputs),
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
        if isinstance(value, io.IOBase) and value.closed:  # As `with open(...) as file` leaves behind.
            return "closed", ()
        if isinstance(value, zoneinfo.ZoneInfo):
            return "call", (zoneinfo.ZoneInfo, value.key)
        if isinstance(value, type | FunctionType) or type(value).__module__ == "itertools":
            raise UnsavableError(value)
        try:
            maker, arguments, *rest = value.__reduce_ex__(3)
        except (TypeError, ValueError):
            raise UnsavableError(value) from None
        if maker is _NEW and (self._references.knows_class(type(value)) or isinstance(value, tuple)):
            return "new", arguments, *rest
        if isinstance(value, BaseException) and isinstance(maker.__init__, FunctionType):
            # Its own __init__ need not take what it passed on as `args`.
            return "new", (type(value), *value.args), vars(value) | {"args": value.args}
        if may_call(maker):
            return "call", (maker, *arguments), *rest
        raise UnsavableError(value)


def _padded(
    maker: str, arguments: Any, state: Any = None, items: Any = None, pairs: Any = None
) -> tuple[Any, ...]:
    return maker, arguments, state, items, pairs


def _is_method(value: Any) -> bool:
    owner = value.__self__
    is_module = type(owner).__name__ == "module"
    return (
        not is_module
        and not value.__name__.startswith("__")
        and getattr(owner, value.__name__, None) == value
    )


def may_call(maker: object) -> bool:
    if isinstance(maker, type) and (issubclass(maker, BaseException | enum.Enum) or definition_of(maker)):
        return True
    return any(maker is each for each in REBUILDERS.values())


def class_data(cls: object) -> dict[str, Any]:
    """The attributes that a program may have changed since the class statement ran."""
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
    def __init__(self, state: ConversationState) -> None:
        self._state = state
        self._references = References(state)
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
                return self._references.find(*path)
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
        """Run a class statement again, on the values that it read the first time."""
        step = self._state.program.steps[key]
        if not (step.code and step.code.fixed and (name := step.code.fixed.defines)):
            raise ValueError(f"the node {key!r} defines nothing")
        before = scope.copy()
        scope.update(inputs)
        exec(step.code.fixed.main, scope)
        mark_definition(step, scope, name, inputs)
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
