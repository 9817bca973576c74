"""Encodes values in a format that holds only data, so that decoding runs no code. The host imports this too.

Pickle is not used, because the host decodes what an untrusted kernel sends.

A message has three parts: the length of a JSON tree, the tree, and the binary buffers that the tree refers to, in the
order in which it refers to them. A node of the tree is a JSON scalar, or a list of a tag and its fields. For example,
`{1, 2}` is `["set", ["json", [1, 2]]]`, and `b"abc"` is `["bytes", 3]` with a buffer of three bytes.
"""

from __future__ import annotations

import collections
import datetime as dt
import decimal
import fractions
import json
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable, Iterable, MappingView
from typing import Any

from . import arrays
from .wire import Refusal, check_size

MAX_DEPTH = 100
_ALIGNMENT = 64
_LENGTH_BYTES = 8
_JSON_TYPES = {type(None), bool, int, float, str}
_JSON_INT_BITS = 2000
"""Longer integers go in hexadecimal, since Python refuses to convert very long integers to or from decimal."""

_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "int": (int, hex, lambda text: int(text, 16)),
    "complex": (complex, complex.__repr__, complex),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "date": (dt.date, dt.date.toordinal, dt.date.fromordinal),
    "timedelta": (dt.timedelta, lambda v: (v.days, v.seconds, v.microseconds), lambda v: dt.timedelta(*v)),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "path": (pathlib.PurePath, str, pathlib.Path),
}
_SCALAR_TAGS = {kind: tag for tag, (kind, _, _) in _SCALARS.items() if kind is not int}
_COLLECTIONS: dict[str, type] = {k.__name__: k for k in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS: dict[str, type] = {k.__name__: k for k in (collections.Counter, collections.OrderedDict, dict)}


def encode(value: Any, *, arrow: bool = False) -> list[Any]:
    """Return a value's message as a list of buffers, which share the value's memory.

    `arrow` says that the reader has pyarrow. Raises `Refusal` if the value is not data or is too large.
    """
    writer = Writer(arrow)
    tree = json.dumps(writer.node(value), separators=(",", ":"), check_circular=False).encode()
    head = len(tree).to_bytes(_LENGTH_BYTES, "big") + tree
    check_size(len(head) + writer.size)
    return [head, bytes(-len(head) % _ALIGNMENT), *writer.parts]


def decode(message: bytearray) -> Any:
    """Return the value in a message. Its arrays share the message's memory. Raises `Refusal` if it is malformed."""
    try:
        reader = Reader(message)
        length = int.from_bytes(message[:_LENGTH_BYTES], "big")
        return reader.value(json.loads(bytes(reader.buffer(_LENGTH_BYTES + length)[_LENGTH_BYTES:])))
    except ImportError as error:
        raise Refusal(f"it needs {error.name}, which is not installed where it is going") from None
    except Exception as error:
        raise Refusal(f"its data cannot be read ({type(error).__name__}: {str(error)[:200]})") from None


class Writer:
    """Turns a value into a tree of nodes, and collects the buffers that the tree uses in `parts`."""

    def __init__(self, arrow: bool) -> None:
        self.arrow = arrow
        self.parts: list[Any] = []
        self.size = self._depth = 0

    def buffer(self, data: Any) -> int:
        """Add a buffer without copying it, and return its length."""
        view = memoryview(data)
        self.parts += [view.cast("B") if view.nbytes else b"", bytes(-view.nbytes % _ALIGNMENT)]
        self.size += view.nbytes
        check_size(self.size)
        return view.nbytes

    def node(self, value: Any) -> Any:
        """Return the node for a value. Raises `Refusal` if the value is not data."""
        kind = type(value)
        if kind in _JSON_TYPES and (kind is not int or value.bit_length() < _JSON_INT_BITS):
            return value
        if self._depth >= MAX_DEPTH:
            raise Refusal(f"it contains itself, or is nested more than {MAX_DEPTH} deep")
        self._depth += 1
        node = arrays.write(self, value) or self._standard(value)
        self._depth -= 1
        return node

    def items(self, values: Iterable[Any]) -> list[Any]:
        """Return the node for a sequence. If the items have simple types, they are listed without a node for each."""
        values = list(values)
        kinds = set(map(type, values))
        if kinds <= _JSON_TYPES and (
            int not in kinds or max(v.bit_length() for v in values if type(v) is int) < _JSON_INT_BITS
        ):
            return ["json", values]
        if len(kinds) == 1 and (tag := _SCALAR_TAGS.get(kinds.pop())):
            return [tag, list(map(_SCALARS[tag][1], values))]
        return ["nodes", list(map(self.node, values))]

    def zone(self, zone: Any, moment: Any = None) -> Any:
        """Return the node for a time zone: its name in zoneinfo, pytz or dateutil, or else its seconds from UTC."""
        if zone is None:
            return None
        name = getattr(zone, "key", None) or getattr(zone, "zone", None)
        name = name or getattr(zone, "_filename", "").partition("zoneinfo/")[2]
        offset = zone.utcoffset(moment)
        if not name and offset is None:
            raise Refusal(f"the time zone {zone!r} has neither a name nor a fixed offset")
        return name or offset.total_seconds()

    def _standard(self, value: Any) -> list[Any]:
        """Return the node for a value of a standard type. An instance of a subclass is encoded as its base type."""
        for tag, kind in _MAPPINGS.items():
            if isinstance(value, kind):
                return [tag, self.items(value.keys()), self.items(value.values())]  # type: ignore[attr-defined]
        for tag, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return [tag, self.items(value)]  # type: ignore[arg-type]
        if isinstance(value, MappingView):
            return ["list", self.items(value)]  # type: ignore[arg-type]
        if isinstance(value, (dt.datetime, dt.time)):
            tag, moment = ("datetime", value) if isinstance(value, dt.datetime) else ("time", None)
            return [tag, value.replace(tzinfo=None).isoformat(), self.zone(value.tzinfo, moment), value.fold]
        for tag, (kind, write, _) in _SCALARS.items():
            if isinstance(value, kind):
                return [tag, write(value)]
        if isinstance(value, (bytes, bytearray, memoryview)):
            return ["bytearray" if isinstance(value, bytearray) else "bytes", self.buffer(bytes(value))]
        if isinstance(value, (str, float)):
            return ["json", value]
        if isinstance(value, fractions.Fraction):
            return ["fraction", self.items([value.numerator, value.denominator])]
        if isinstance(value, range):
            return ["range", self.items([value.start, value.stop, value.step])]
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        raise Refusal(
            f"{name.removeprefix('builtins.').removeprefix('__main__.')} is not data. Convert it to plain "
            "values, NumPy arrays or pandas objects, or save it to a file"
        )


class Reader:
    """Turns a tree of nodes back into a value. Each method reads what the matching method of `Writer` wrote.

    A short message must not be able to claim much memory. So each buffer is used only once, and nothing is allocated
    from a count alone.
    """

    def __init__(self, message: bytearray) -> None:
        self._rest = memoryview(message)

    def buffer(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._rest):
            raise ValueError("a buffer is cut short")
        data, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        return data

    def items(self, node: list[Any]) -> list[Any]:
        tag, values = node
        return list(
            values if tag == "json" else map(self.value if tag == "nodes" else _SCALARS[tag][2], values)
        )

    def zone(self, node: Any) -> dt.tzinfo | None:
        if isinstance(node, str):
            return zoneinfo.ZoneInfo(node)
        return None if node is None else dt.timezone(dt.timedelta(seconds=node))

    def value(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        tag, first = node[:2]
        if tag in _MAPPINGS:
            pairs = dict(zip(self.items(first), self.items(node[2])))
            return pairs if tag == "dict" else _MAPPINGS[tag](pairs)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.items(first))
        if tag in _SCALARS:
            return _SCALARS[tag][2](first)
        if tag in ("datetime", "time"):
            return getattr(dt, tag).fromisoformat(first).replace(tzinfo=self.zone(node[2]), fold=node[3])
        if tag in ("bytes", "bytearray"):
            return (bytes if tag == "bytes" else bytearray)(self.buffer(first))
        if tag == "fraction":
            numerator, denominator = self.items(first)
            return fractions.Fraction(numerator, denominator)
        if tag == "range":
            return range(*self.items(first))
        return first if tag == "json" else arrays.read(self, tag, node[1:])
