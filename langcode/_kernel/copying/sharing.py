"""Finding which variables share objects, and whether anything else refers to those objects.

The references that a walk meets are counted. An object whose reference count is higher is also held from
outside, by a library or a thread, and can change without its variable being mentioned.
"""

from __future__ import annotations

import datetime as dt
import decimal
import enum
import gc
import pathlib
import re
import sys
import types
import weakref
from collections import Counter
from collections.abc import Iterable
from itertools import compress
from operator import add, not_
from typing import Any

from ..databases.reconnecting import is_handle
from .mentions import EVERYTHING, Mentions, all_code, names_in, nested_code
from .variables import MACHINERY, ModuleObjects, get_shell, is_a, is_importable, library_class, package_of

_MAX_DEPTH = 5000
"""More than can be pickled."""
_SHORT_INDEX = 10_000
"""Frames derived from one another share their column labels, which is no reason to copy them together."""
_HEAP_TYPE = 1 << 9

_SCALARS = {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
_IMMUTABLE = (dt.date, dt.time, dt.timedelta, dt.tzinfo, decimal.Decimal, pathlib.PurePath, re.Pattern)
_NOT_ENTERED = (types.FrameType, types.TracebackType, types.GenericAlias)
# fmt: off
_TRANSPARENT = {
    "builtins", "collections", "_collections", "functools", "itertools", "operator", "types", "array", "datetime",
    "_abc", "_io", "_random", "_thread", "re", "weakref", "numpy", "pandas", "pydantic_core", "polars",
}
# fmt: on
"""Packages whose compiled classes hide no mutable memory that another object could write to."""


class Group:
    """Variables that share objects, and so are pickled together.

    Attributes:
        ids: The id of each variable's value, by name.
        mentions: The names that the group's functions mention.
        code: The ids of those functions' code.
        is_exposed: Whether it can change without being mentioned.
        lends: Whether something unseen holds one of its arrays.
        borrows: Whether it may be that unseen holder.
        record: What `taking.py` made of it, while that is up to date.
    """

    def __init__(self, name: str, value: Any) -> None:
        self.ids = {name: id(value)}
        self.mentions: set[str] = set()
        self.code: set[int] = set()
        self.is_exposed = self.lends = self.borrows = False
        self.record: dict[str, Any] | None = None

    def absorb(self, other: Group) -> None:
        """Take over another group's variables."""
        self.ids.update(other.ids)
        self.mentions |= other.mentions
        self.code |= other.code
        self.is_exposed |= other.is_exposed
        self.lends |= other.lends
        self.borrows |= other.borrows


def _counts(objects: list[Any]) -> list[int]:
    return list(map(add, map(sys.getrefcount, objects), map(weakref.getweakrefcount, objects)))


_IN_A_LIST = _counts([object()])[0]
"""The count of an object that only the list holds. It depends on the version of Python."""


class SharingSearch:
    """One search through some variables.

    It takes a whole level of objects at a time, and keeps no note of those with a single reference, so that
    millions of small objects are handled at the speed of built-in functions.
    """

    def __init__(self, mentions: Mentions, ignored: Iterable[int], harmless: Counter[int]) -> None:
        """`ignored` has the ids of objects to stop at. `harmless` counts, by id, references that are known."""
        self._mentions, self._ignored, self._references = mentions, set(ignored), harmless
        self._shell = shell = get_shell()
        ways_in = (
            shell,
            shell.user_ns,
            shell.user_module,
            shell.user_ns_hidden.get("Out", shell),
            sys.modules,
        )
        self._ways_in = {*map(id, ways_in), *map(id, (globals, locals, vars, eval, exec))}
        self._module_objects = ModuleObjects()
        self._groups: dict[str, Group] = {}
        self._shared: list[Any] = []
        self._owners: dict[int, str] = {}
        self._treatments: dict[type, str] = {}
        self._array = library_class("numpy", "ndarray")

    def add(self, name: str, value: Any) -> None:
        """Walk from one variable."""
        self._groups[name] = Group(name, value)
        if type(value) in (str, bytes, tuple, frozenset) and value:
            self._join(name, self._owners.setdefault(-id(value), name))
        if type(value) in _SCALARS:
            return
        try:
            level = self._children(name, self._unseen(name, [value]))
            for _ in range(_MAX_DEPTH):
                if not level:
                    return
                level = self._mutable(level)
                is_single = list(map((_IN_A_LIST + 1).__eq__, _counts(level)))
                shared = list(compress(level, map(not_, is_single)))
                self._references.update(map(id, shared))
                level = self._children(name, [*compress(level, is_single), *self._unseen(name, shared)])
                del shared
        except Exception:  # A class can break anything, even its own hash.
            pass
        self._groups[name].is_exposed = True

    def groups(self) -> list[Group]:
        """End the walk. By now the caller must hold no reference to the variables' values."""
        self._treatments.clear()  # It refers to classes.
        counts = list(map(sys.getrefcount, self._shared))
        for value, count in zip(self._shared, counts):
            owner = self._owners[id(value)]
            if count - _IN_A_LIST != self._references[id(value)]:
                self._groups[owner].is_exposed = True
                self._groups[owner].lends |= is_a(value, (self._array, bytearray))
            if weakref.getweakrefcount(value) and not is_a(value, (type, types.CodeType, self._index)):
                for reference in weakref.getweakrefs(value):
                    self._groups[owner].is_exposed |= id(reference) not in self._owners
                    self._join(owner, self._owners.get(id(reference), owner))
        return list({id(group): group for group in self._groups.values()}.values())

    @property
    def _index(self) -> Any:
        return library_class("pandas", "Index")

    def _join(self, name: str, other: str) -> None:
        kept, merged = self._groups[name], self._groups[other]
        if kept is not merged:
            if len(kept.ids) < len(merged.ids):
                kept, merged = merged, kept
            kept.absorb(merged)
            self._groups.update(dict.fromkeys(merged.ids, kept))

    def _mutable(self, level: list[Any]) -> list[Any]:
        wanted = {kind for kind in set(map(type, level)) if self._treatment(kind) != "constant"}
        return list(compress(level, map(wanted.__contains__, map(type, level))))

    def _unseen(self, name: str, shared: list[Any]) -> list[Any]:
        """Note objects that have several references, and return those that are still to be entered."""
        unseen = []
        for key, value in dict(zip(map(id, shared), shared)).items():
            if key in self._owners:
                self._join(name, self._owners[key])
            elif key in self._ways_in:
                self._groups[name].mentions.add(EVERYTHING)
            elif self._treatment(type(value)) in ("borrower", "weak"):
                unseen.append(value)
            elif key not in self._ignored and not self._is_outside(value):
                self._owners[key] = name
                self._shared.append(value)
                unseen.append(value)
        return unseen

    def _is_outside(self, value: Any) -> bool:
        """Whether a copy would only name the object, or nobody could tell a copy of it from the original."""
        kind = type(value)
        if kind in (list, dict, set):
            return False
        if kind in (tuple, frozenset):
            return all(type(item) in _SCALARS or self._is_outside(item) for item in value)
        if kind is types.MappingProxyType:  # Every field of a dataclass has the same empty one.
            return not value
        if kind is types.CodeType:
            return not any(id(code) in self._mentions.code for code in all_code(value))
        if kind is types.BuiltinFunctionType:
            return self._is_outside(value.__self__)
        if is_a(value, (type, types.FunctionType)):
            return (is_a(value, type) and not value.__flags__ & _HEAP_TYPE) or is_importable(value)
        return self._treatment(kind) in ("constant", "machinery") or bool(self._module_objects.name_of(value))

    def _children(self, name: str, level: list[Any]) -> list[Any]:
        group, kinds = self._groups[name], set(map(type, level))
        group.is_exposed |= any(self._treatment(kind) == "opaque" for kind in kinds)
        special = {kind for kind in kinds if self._treatment(kind) not in ("plain", "opaque")}
        if not special:
            return gc.get_referents(*level)
        is_special = list(map(special.__contains__, map(type, level)))
        children = gc.get_referents(*compress(level, map(not_, is_special)))
        for value in compress(level, is_special):
            children += self._special_children(name, value)
        return children

    def _special_children(self, name: str, value: Any) -> list[Any]:
        group, treatment = self._groups[name], self._treatment(type(value))
        if treatment == "function":
            if value.__globals__ is self._shell.user_ns:
                self._mentions.remember(value.__code__)
            scopes = id(value.__globals__), id(getattr(value, "__builtins__", None))
            return [child for child in gc.get_referents(value) if id(child) not in scopes]
        if treatment == "code":
            group.code.add(id(value))
            group.mentions |= names_in(value)
            return nested_code(value)
        if treatment == "array":  # NumPy tells the garbage collector nothing.
            children, array = gc.get_referents(value), self._array.view(value, self._array)
            if value.base is not None:
                return [*children, value.base]
            group.is_exposed |= array.dtype.hasobject and array.dtype.kind == "V"
            return [*children, *array.flat] if array.dtype.kind == "O" else children
        if treatment == "index" and len(value) > _SHORT_INDEX and type(value).__name__ != "RangeIndex":
            return gc.get_referents(value)
        if treatment == "weak":
            self._join(name, self._owners.setdefault(id(value), name))
        group.borrows |= treatment == "borrower"
        return []

    def _treatment(self, kind: type) -> str:
        if kind not in self._treatments:
            self._treatments[kind] = self._choose_treatment(kind)
        return self._treatments[kind]

    def _choose_treatment(self, kind: type) -> str:
        package = package_of(kind)
        constants = (
            *_IMMUTABLE,
            enum.Enum,
            *(
                library_class("numpy", name)
                for name in ("dtype", "number", "bool_", "character", "datetime64")
            ),
            library_class("pandas.api.extensions", "ExtensionDtype"),
            library_class("pandas.tseries.offsets", "BaseOffset"),
        )
        if kind in _SCALARS or (package != "__main__" and issubclass(kind, constants)):
            return "constant"
        if is_handle(kind):  # Its database changes unseen.
            return "opaque"
        if package in MACHINERY or issubclass(kind, (types.ModuleType, *_NOT_ENTERED)):
            return "machinery"
        kinds: Any
        for treatment, kinds in (
            ("function", types.FunctionType),
            ("code", types.CodeType),
            ("array", self._array),
            ("index", self._index),
            ("weak", (weakref.ref, *weakref.ProxyTypes)),
        ):
            if issubclass(kind, kinds):
                return treatment
        compiled = {
            package_of(parent)
            for parent in kind.__mro__
            if type(vars(parent).get("__new__")) is types.BuiltinFunctionType
        }
        if package == "pyarrow" or kind.__name__ in ("PyDataFrame", "PySeries"):
            return (
                "borrower"  # Arrow and Polars never write to shared memory, but may be built on an array's.
            )
        return "plain" if compiled <= _TRANSPARENT else "opaque"
