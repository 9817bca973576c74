"""Sorts the variables into groups that share objects, and works out which groups may have changed.

Each group is one pickle, so that shared objects are still shared after a restore. A group is pickled again only
if one of these is true:

- Code has mentioned one of its variables, directly or through a function (`activity.py` records the names).
- One of its variables has been rebound or deleted.
- Something outside the group, such as a library or a thread, refers to one of its objects. `SharingSearch` finds
  this out by counting the references that it meets, and comparing that with the object's reference count.
- It has an object whose content cannot be seen, such as a database connection.

This never reads a value to see whether it did change. It only rules changes out, so that a checkpoint after `x =
1` costs the same however large the other variables are. `changes/fingerprints.py` has the opposite job: it reads
values, to tell a person what changed.

`SharingSearch` does not use `walk_values`, which visits each object once and remembers them all. This search has
to count every reference, and must not hold any extra reference while it counts.
"""

from __future__ import annotations

import datetime as dt
import decimal
import enum
import functools
import gc
import pathlib
import re
import sys
import traceback
import types
import weakref
from collections import Counter
from collections.abc import Iterable
from itertools import compress
from operator import add, not_
from typing import Any

from ..databases.reconnecting import is_handle
from ..introspection import (
    HEAP_TYPE,
    INFRASTRUCTURE_PACKAGES,
    LAZY_IMPORT,
    OUTPUT_NAME,
    ModuleObjects,
    get_shell,
    is_a,
    is_importable,
    is_module_member,
    library_class,
    package_of,
    user_variables,
)
from ..reachability import EVERYTHING, REFLECTIVE, all_code, names_in, nested_code
from .activity import CodeListener

OUTPUT = "<output>"
"""The prefix of the made-up name under which a cell's result, such as `Out[3]`, is a member of a group.

A result may be a variable's value or a view of it, so code that mentions `_` or `Out` may change that variable.
"""

_MAX_DEPTH = 5000
"""The search gives up at this depth. A value that is nested so deeply cannot be pickled anyway."""
_MAX_IGNORED_INDEX = 10_000
"""A pandas index up to this length is not entered. Sharing column labels is no reason to pickle frames together."""

_SCALARS = {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
_IMMUTABLE = (dt.date, dt.time, dt.timedelta, dt.tzinfo, decimal.Decimal, pathlib.PurePath, re.Pattern)
_NOT_ENTERED = (types.FrameType, types.TracebackType, LAZY_IMPORT)
_NAMED_ONCE = (library_class("typing", "TypeAliasType"), library_class("builtins", "sentinel"))
"""Each pickle makes its own copy of a `type` alias or a sentinel, so all that hold one must be in one group."""
_COMPOSED_TYPES = (types.GenericAlias, library_class("types", "UnionType"))
"""The classes of `list[int]` and `int | None`. The search enters them, since they may hold a `type` alias."""
# fmt: off
_TRANSPARENT = {
    "builtins", "collections", "_collections", "functools", "itertools", "operator", "types", "array", "datetime",
    "_abc", "_io", "_random", "_thread", "re", "weakref", "numpy", "pandas", "pydantic_core", "polars",
}
# fmt: on
"""Packages whose compiled classes have no hidden memory that could be changed through another object."""


class Group:
    """Variables that share objects, and so are pickled together.

    Attributes:
        ids: The id of each variable's value, by the variable's name.
        mentions: The names that the functions in the group mention. Calling them may change those variables.
        code: The ids of the code objects of those functions.
        may_change_unmentioned: Whether the values can change although no code mentions the variables, as when a
            thread holds one of them.
        has_array_held_outside: Whether something that the search did not see refers to one of the group's NumPy
            arrays or bytearrays.
        may_wrap_array: Whether the group has an Arrow or Polars object. That may use the memory of another
            group's array, through a reference that the search cannot see.
        record: The group's record in the latest copy, or None if the group has to be pickled again.
    """

    def __init__(self, name: str, value: Any) -> None:
        self.ids = {name: id(value)}
        self.mentions: set[str] = set()
        self.code: set[int] = set()
        self.may_change_unmentioned = self.has_array_held_outside = self.may_wrap_array = False
        self.record: dict[str, Any] | None = None

    def absorb(self, other: Group) -> None:
        """Merge another group into this one."""
        self.ids.update(other.ids)
        self.mentions |= other.mentions
        self.code |= other.code
        self.may_change_unmentioned |= other.may_change_unmentioned
        self.has_array_held_outside |= other.has_array_held_outside
        self.may_wrap_array |= other.may_wrap_array


def _counts(objects: list[Any]) -> list[int]:
    """Return the number of strong and weak references to each object."""
    return list(map(add, map(sys.getrefcount, objects), map(weakref.getweakrefcount, objects)))


_COUNT_IN_A_LIST = _counts([object()])[0]
"""What `_counts` gives for an object that only the list refers to. It depends on the version of Python."""


class SharingSearch:
    """Walks through the values of some variables, and sorts the variables into groups.

    Call `add` for each variable, and then `groups`. The walk handles a whole level of objects at a time, and does
    not remember objects that have a single reference. So millions of small objects go at the speed of built-in
    functions.
    """

    def __init__(
        self, listener: CodeListener, ignored: Iterable[int], known_references: Counter[int]
    ) -> None:
        """Prepare a search.

        Args:
            listener: Is told of the cells' functions that the search finds.
            ignored: The ids of objects that are not to be entered.
            known_references: By object id, how many references from outside the values are harmless, such as the
                namespace's own.
        """
        self._listener, self._ignored, self._references = listener, set(ignored), known_references
        self._shell = shell = get_shell()
        accessors = (
            shell,
            shell.user_ns,
            shell.user_module,
            shell.user_ns_hidden.get("Out", shell),
            sys.modules,
        )
        self._namespace_accessors = {*map(id, accessors), *map(id, (globals, locals, vars, eval, exec))}
        self._module_objects = ModuleObjects()
        self._groups: dict[str, Group] = {}
        self._shared: list[Any] = []
        self._owners: dict[int, str] = {}
        self._treatments: dict[type, str] = {}
        self._array = library_class("numpy", "ndarray")

    def add(self, name: str, value: Any) -> None:
        """Walk through one variable's value, and merge its group with any other that it shares an object with."""
        self._groups[name] = Group(name, value)
        if type(value) in (str, bytes, tuple, frozenset) and value:
            self._join(name, self._owners.setdefault(-id(value), name))
        if type(value) in _SCALARS:
            return
        try:
            level = self._children(name, self._note_shared(name, [value]))
            for _ in range(_MAX_DEPTH):
                if not level:
                    return
                level = self._mutable(level)
                is_single = list(map((_COUNT_IN_A_LIST + 1).__eq__, _counts(level)))
                shared = list(compress(level, map(not_, is_single)))
                self._references.update(map(id, shared))
                level = self._children(name, [*compress(level, is_single), *self._note_shared(name, shared)])
                del shared
        except Exception:  # A user's class can break any operation, even hashing the class.
            pass
        self._groups[name].may_change_unmentioned = True

    def groups(self) -> list[Group]:
        """Finish the search, and return the groups.

        This reads reference counts, so the caller must no longer hold any reference to the variables' values.
        """
        self._treatments.clear()  # Its keys would add to the reference counts of classes.
        counts = list(map(sys.getrefcount, self._shared))
        for value, count in zip(self._shared, counts):
            owner = self._owners[id(value)]
            if count - _COUNT_IN_A_LIST != self._references[id(value)]:
                self._groups[owner].may_change_unmentioned = True
                self._groups[owner].has_array_held_outside |= is_a(value, (self._array, bytearray))
            if weakref.getweakrefcount(value) and not is_a(value, (type, types.CodeType, self._index)):
                for reference in weakref.getweakrefs(value):
                    self._groups[owner].may_change_unmentioned |= id(reference) not in self._owners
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

    def _note_shared(self, name: str, shared: list[Any]) -> list[Any]:
        """Record which variable holds each of these objects with several references. Returns those to enter next."""
        unseen = []
        for key, value in dict(zip(map(id, shared), shared)).items():
            if key in self._owners:
                self._join(name, self._owners[key])
            elif key in self._namespace_accessors:
                self._groups[name].mentions.add(EVERYTHING)
            elif self._treatment(type(value)) in ("arrow", "weak"):
                unseen.append(value)
            elif key not in self._ignored and not self._is_safe_to_share(value):
                self._owners[key] = name
                self._shared.append(value)
                unseen.append(value)
        return unseen

    def _is_safe_to_share(self, value: Any) -> bool:
        """Whether variables can share this object without being in one group.

        They can if the object is immutable, or if a pickle holds only its name, as for an imported function.
        """
        kind = type(value)
        if kind in (list, dict, set):
            return False
        if kind in (tuple, frozenset):
            return all(type(item) in _SCALARS or self._is_safe_to_share(item) for item in value)
        if kind in _COMPOSED_TYPES:
            return self._is_safe_to_share(tuple(gc.get_referents(value)))
        # All the fields of dataclasses share one empty mapping as their metadata.
        if kind in (types.MappingProxyType, library_class("builtins", "frozendict")):
            return not value
        # From Python 3.15, all classes share the descriptors of `__dict__` and `__weakref__`.
        if kind is types.GetSetDescriptorType:
            return self._is_safe_to_share(value.__objclass__)
        if kind is types.CodeType:
            return not any(id(code) in self._listener.live_code for code in all_code(value))
        if kind is types.BuiltinFunctionType:
            return self._is_safe_to_share(value.__self__)
        if is_a(value, (type, types.FunctionType)):
            return (is_a(value, type) and not value.__flags__ & HEAP_TYPE) or is_importable(value)
        if kind in _NAMED_ONCE:
            return is_module_member(value)
        if self._treatment(kind) in ("constant", "infrastructure"):
            return True
        return bool(self._module_objects.name_of(value))

    def _children(self, name: str, level: list[Any]) -> list[Any]:
        group, kinds = self._groups[name], set(map(type, level))
        group.may_change_unmentioned |= any(self._treatment(kind) == "opaque" for kind in kinds)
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
                self._listener.track_code(value.__code__)
            scopes = id(value.__globals__), id(getattr(value, "__builtins__", None))
            return [child for child in gc.get_referents(value) if id(child) not in scopes]
        if treatment == "code":
            group.code.add(id(value))
            group.mentions |= names_in(value)
            return nested_code(value)
        if treatment == "array":  # The garbage collector does not see an array's base or items.
            children, array = gc.get_referents(value), self._array.view(value, self._array)
            if value.base is not None:
                return [*children, value.base]
            group.may_change_unmentioned |= array.dtype.hasobject and array.dtype.kind == "V"
            return [*children, *array.flat] if array.dtype.kind == "O" else children
        if treatment == "index" and len(value) > _MAX_IGNORED_INDEX and type(value).__name__ != "RangeIndex":
            return gc.get_referents(value)
        if treatment == "weak":
            self._join(name, self._owners.setdefault(id(value), name))
        group.may_wrap_array |= treatment == "arrow"
        return []

    def _treatment(self, kind: type) -> str:
        if kind not in self._treatments:
            self._treatments[kind] = self._choose_treatment(kind)
        return self._treatments[kind]

    def _choose_treatment(self, kind: type) -> str:
        """Decide how the search handles the instances of a class.

        Returns:
            "constant" or "infrastructure" for objects that are not entered. "plain" if the garbage collector sees
            all that they hold, and "opaque" if they may hold more. Any other word is a case in
            `_special_children`.
        """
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
        if is_handle(kind):  # Its database can change without any Python object changing.
            return "opaque"
        if kind in _NAMED_ONCE or kind in _COMPOSED_TYPES:
            return "plain"
        if package in INFRASTRUCTURE_PACKAGES or issubclass(kind, (types.ModuleType, *_NOT_ENTERED)):
            return "infrastructure"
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
        # Arrow and Polars never write to shared memory, but they may wrap a NumPy array that a cell writes to.
        if package == "pyarrow" or kind.__name__ in ("PyDataFrame", "PySeries"):
            return "arrow"
        return "plain" if compiled <= _TRANSPARENT else "opaque"


def variables_of(group: Group) -> list[str]:
    """Return the sorted names of a group's variables, without the results of cells."""
    return sorted(name for name in group.ids if not name.startswith(OUTPUT))


def reachable_names(groups: list[Group], mentioned: set[str]) -> set[str]:
    """Return the mentioned names, and all the names that they lead to through shared objects and functions."""
    names = set(mentioned)
    reached = _reached_groups(groups, names)
    return names.union(*(group.ids for group in reached))


def _reached_groups(
    groups: list[Group], names: set[str], changed: Iterable[Group] = (), wrappers: Iterable[Group] = ()
) -> set[Group]:
    """Return the groups that code could have changed, if it mentioned these names.

    Args:
        groups: All the groups.
        names: The mentioned names. Those that the functions of reached groups mention are added to this set.
        changed: Groups that count as reached in any case.
        wrappers: Groups that may use the memory of another group's array. They are reached as soon as a group
            with `has_array_held_outside` is mentioned.
    """
    by_name: dict[str, list[Group]] = {}
    for group in groups:
        for name in group.ids:
            by_name.setdefault(OUTPUT if name.startswith(OUTPUT) else name, []).append(group)
    reached: set[Group] = set()
    pending, new_names = set(changed), set(names)
    while new_names or pending:
        for name in new_names:
            named = by_name.pop(name, [])
            if OUTPUT_NAME.fullmatch(name):
                named += by_name.pop(OUTPUT, [])
            pending.update(named)
            if any(group.has_array_held_outside for group in named):
                pending.update(wrappers)
                wrappers = ()
        new_names = set().union(*(group.mentions for group in pending - reached)) - names
        names |= new_names
        reached |= pending
        pending = set()
    return set(groups) if names & REFLECTIVE else reached


class VariableGroups:
    """Keeps the groups of a kernel's variables from one copy to the next."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._groups: list[Group] = []
        self.listener = CodeListener(shell)

    def current(self) -> list[Group]:
        """Return all the groups as they are now. Those that may have changed are made anew, and so have no `record`."""
        listener = self.listener
        self._groups = self._unchanged_groups()
        if listener.names & REFLECTIVE:
            listener.track_all_functions()
        # Live code that no variable holds belongs to a callback or a thread. It may run and be gone before the
        # next copy, so its names count as mentioned from now on.
        loose = {key: names_in(code) for key, code in self._code_outside_groups()}
        listener.names = set().union(*loose.values())
        self._groups += self._search_ungrouped().groups()
        for group in self._groups:
            for key in group.code:
                loose.pop(key, None)
        listener.names = set().union(*loose.values())
        return self._groups

    def _code_outside_groups(self) -> list[tuple[int, Any]]:
        """Return `(id, code)` for each of the cells' live code objects that is in no group."""
        held = set().union(*(group.code for group in self._groups))
        return [(key, code) for key, code in list(self.listener.live_code.items()) if key not in held]

    def _unchanged_groups(self) -> list[Group]:
        """Return the groups that cannot have changed. The listener's `names` gain all that they lead to."""
        ids = {name: id(value) for name, value in self._roots().items()}
        changed = []
        for group in self._groups:
            # A result that IPython has dropped leaves its group without changing the other members.
            group.ids = {n: key for n, key in group.ids.items() if n in ids or not n.startswith(OUTPUT)}
            if (
                group.may_change_unmentioned
                or not group.ids
                or any(ids.get(n) != key for n, key in group.ids.items())
            ):
                changed.append(group)
        wrappers = [group for group in self._groups if group.may_wrap_array]
        reached = _reached_groups(self._groups, self.listener.names, changed, wrappers)
        return [group for group in self._groups if group not in reached]

    def _roots(self) -> dict[str, Any]:
        """Return the values to sort into groups, by name: the variables, and the results of cells."""
        hidden = self._shell.user_ns_hidden
        results = [value for name, value in hidden.items() if name[:1] == "_" and OUTPUT_NAME.fullmatch(name)]
        outputs = {f"{OUTPUT}{id(value)}": value for value in [*results, *self._results()]}
        outputs.pop(f"{OUTPUT}{id(hidden.get('_oh'))}", None)
        return {**user_variables(self._shell.user_ns), **outputs}

    def _results(self) -> list[Any]:
        """Return a cell's result once for each reference that IPython keeps to it outside the namespace."""
        shell = self._shell
        latest = [getattr(shell.displayhook, name, None) for name in ("_", "__", "___")]
        last = getattr(shell.last_execution_result, "result", None)
        return [*shell.history_manager.output_hist.values(), *latest, last]

    def _search_ungrouped(self) -> SharingSearch:
        """Search the variables that are in no group. The references that this takes are gone once it has returned."""
        shell, roots = self._shell, self._roots()
        known = [
            *shell.user_ns.values(),
            *shell.user_ns_hidden.values(),
            *self._results(),
            *held_by_last_error(),
        ]
        ignored = set(map(id, shell.user_ns_hidden.values())) - set(map(id, roots.values()))
        search = SharingSearch(self.listener, ignored, Counter(map(id, known)))
        for name in roots.keys() - set().union(*(group.ids for group in self._groups)):
            search.add(name, roots[name])
        return search


def held_by_last_error() -> list[Any]:
    """Return what the frames of the last error's traceback refer to.

    After a failed `df["typo"]`, the traceback holds `df`. That reference is harmless, as only a debugger can use
    it.
    """
    error = getattr(sys, "last_value", None)
    frames = {frame for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None))}
    return gc.get_referents(*frames)


@functools.cache
def kernel_groups() -> VariableGroups:
    """Return this kernel's one `VariableGroups`."""
    return VariableGroups(get_shell())
