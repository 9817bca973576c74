"""Values that belong to the program rather than to one conversation: a memory holds only their names."""

from __future__ import annotations

import builtins
import collections
import datetime
import decimal
import fractions
import logging
import pathlib
import random
import re
import types
import uuid
import zoneinfo
from typing import Any

from langcode import errors
from langcode.autograms._runtime.state import ConversationState, ForLoop, definition_of

ATOMS = frozenset({type(None), bool, int, float, str, bytes})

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
"""What loading a memory may call, besides the classes that the program has."""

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


class References:
    """A path is a source (`""` for the standard values, `"<config>"`, or an import node) and names."""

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
        return id(cls) in self._paths or definition_of(cls) is not None
