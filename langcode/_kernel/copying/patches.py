"""Tracks and undoes what cells change in modules and imported classes.

Examples are `config.RATE = 2` and `config.PRICES["tea"] = 3`. Neither changes a variable, so no group's pickle
would have them. The module or class that has the attribute is called its *owner* here.

Libraries change their own modules all the time, and undoing that would break them. So only the attributes that a
cell's statement names are watched, and only in the modules and classes that the statement names.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..introspection import is_a, is_importable
from ..reachability import all_code, names_in

Key = tuple[int, str]
"""Identifies a watched thing: `(id(owner), name)` for an attribute, or `(id(collection), "")` for a content."""

_SETTERS = {"setattr", "delattr", "patch", "__dict__", "vars"}
"""Code that mentions one of these names may set any attribute."""
_STORES = {dis.opmap["STORE_ATTR"], dis.opmap["DELETE_ATTR"]}
_COLLECTIONS = (list, dict, set)
_NEVER_WATCHED = {
    "sys": {"modules", "path", "meta_path", "path_hooks", "path_importer_cache", "stdin", "stdout", "stderr"},
    "warnings": {"filters"},
    "builtins": {"_", "input"},
}
"""By module, attributes that the import system, the kernel or `settings.py` looks after."""
_ABSENT, _UNKNOWN = object(), object()


class Patch(NamedTuple):
    """A change to one attribute, in a form that another kernel can apply.

    Attributes:
        action: "set" or "delete" for the attribute itself. "fill" replaces the content of the list, dict or set
            in the attribute with that of `value`.
    """

    owner: Any
    name: str
    action: str
    value: Any = None


class PatchTracker:
    """Looks at modules before and after each statement of a cell, and remembers what every change replaced."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._watched: dict[Key, tuple[Any, Any]] = {}
        """Each owner or collection, with the attribute's value or the content from before any cell changed it."""
        self._collections: dict[Key, tuple[Any, str]] = {}
        """For each watched collection, the owner and the attribute in which it was found."""
        self._names: set[str] = set()
        self._stored: set[str] = set()
        self._before: list[tuple[Any, dict[str, Any]]] = []
        self._unloaded: list[str] = []

    def before_statement(self, code: CodeType) -> None:
        """Record the state of the modules and classes that a statement names, directly or through cells' functions."""
        self.after_statement()
        self._names, self._stored, owners = self._follow(code)
        for owner in owners:
            for name in self._names & vars(owner).keys():
                self._watch_collection(owner, name)
        if self._stored or self._names & _SETTERS:
            self._before = [(owner, dict(vars(owner))) for owner in owners]
            self._unloaded = [name for name in self._names if name not in sys.modules]

    def after_statement(self) -> None:
        """Start watching the attributes that the last statement changed."""
        before, unloaded, self._before, self._unloaded = self._before, self._unloaded, [], []
        for owner, old in before:
            now = dict(vars(owner))
            names = set(self._stored)
            if self._names & _SETTERS:
                names.update(name for name in {*old, *now} if name[:1] != "_" or name in self._names)
            for name in names:
                if now.get(name, _ABSENT) is not old.get(name, _ABSENT) and _is_watchable(owner, name):
                    self._watched.setdefault((id(owner), name), (owner, old.get(name, _ABSENT)))
        # The statement imported the module too, so the original values were never seen.
        for module in filter(None, map(sys.modules.get, unloaded)):
            for name in self._stored & vars(module).keys():
                self._watched.setdefault((id(module), name), (module, _UNKNOWN))

    def read(self) -> dict[Key, Any]:
        """Return the present value of each watched attribute, and a shallow copy of each watched collection."""
        self.after_statement()
        return {
            key: vars(owner).get(key[1], _ABSENT) if key[1] else owner.copy()
            for key, (owner, _) in self._watched.items()
        }

    def named_by(self, code: CodeType) -> dict[str, Any]:
        """Return the present value of each attribute that a statement could change, by a name such as "config.RATE"."""
        names, stored, owners = self._follow(code)
        return {
            f"{owner.__name__}.{name}": value
            for owner in owners
            for name, value in list(vars(owner).items())
            if name in stored
            or (name in names and name[:1] != "_" and (names & _SETTERS or type(value) in _COLLECTIONS))
            if _is_watchable(owner, name)
        }

    def watch_past_cell(self, source: str) -> None:
        """Watch what a cell assigned to before tracking began, going by its source. The old values are unknown."""
        for node in ast.walk(ast.parse(source)):
            if not isinstance(node, (ast.Attribute, ast.Subscript)) or isinstance(node.ctx, ast.Load):
                continue
            attribute = node.value if isinstance(node, ast.Subscript) else node
            if not isinstance(attribute, ast.Attribute) or not self._is_owner(
                owner := self._find(attribute.value)
            ):
                continue
            if attribute is not node:
                self._watch_collection(owner, attribute.attr, is_changed=True)
            elif _is_watchable(owner, attribute.attr):
                self._watched.setdefault((id(owner), attribute.attr), (owner, _UNKNOWN))

    def changed(self) -> dict[str, Patch]:
        """Return a patch for everything that differs from its original, by a name such as "config.RATE"."""
        patches = {}
        for key, value in self.read().items():
            owner, original = self._watched[key]
            if original is not _UNKNOWN and _is_same(key, value, original):
                continue
            if not key[1]:
                patches[self._name(key)] = Patch(*self._collections[key], "fill", value)
            elif value is _ABSENT:
                patches[self._name(key)] = Patch(owner, key[1], "delete")
            else:
                patches[self._name(key)] = Patch(owner, key[1], "set", value)
        return patches

    def apply(self, patch: Patch) -> bool:
        """Apply a patch from another kernel, and return whether that worked."""
        owner, name = patch.owner, patch.name
        present = vars(owner).get(name, _ABSENT)
        if patch.action == "fill":
            self._watch_collection(owner, name)
            return _put(present, "", patch.value)
        self._watched.setdefault((id(owner), name), (owner, present))
        value = _ABSENT if patch.action == "delete" else patch.value
        return value is present or _put(owner, name, value)

    def write(self, state: dict[Key, Any]) -> list[str]:
        """Go back to a state that `read` returned. Returns the names of the attributes that could not be restored."""
        failed = []
        for key, present in self.read().items():
            owner, original = self._watched[key]
            wanted = state.get(key, original)
            if wanted is _UNKNOWN or not (_is_same(key, present, wanted) or _put(owner, key[1], wanted)):
                failed.append(self._name(key))
        return failed

    def _name(self, key: Key) -> str:
        owner, name = self._collections.get(key) or (self._watched[key][0], key[1])
        return f"{owner.__name__}.{name}"

    def _is_owner(self, value: Any) -> bool:
        """Whether a value is an imported module or class. `__main__` and the cells' classes are copied as variables."""
        if is_a(value, type):
            return is_importable(value)
        return is_a(value, ModuleType) and vars(value) is not self._namespace

    def _find(self, node: ast.expr) -> Any:
        """Return the object that a dotted name stands for, or None if only running code would tell."""
        if isinstance(node, ast.Attribute) and self._is_owner(owner := self._find(node.value)):
            return vars(owner).get(node.attr)
        return self._namespace.get(node.id) if isinstance(node, ast.Name) else None

    def _follow(self, code: CodeType) -> tuple[set[str], set[str], list[Any]]:
        """Return the names that code mentions, the attributes that it changes, and the owners that it names.

        The cells' functions and methods that those names lead to count as part of the code.
        """
        names, stored, owners, seen, pending = set[str](), set[str](), [], set[int](), [code]
        while pending:
            for each in pending:
                names |= names_in(each) | {name for name in each.co_names if "." in name}
                stored |= _stored_in(each)
            pending, level = [], [*map(self._namespace.get, names), *map(sys.modules.get, names)]
            while level:
                value: Any = level.pop()
                if id(value) in seen:
                    continue
                seen.add(id(value))
                if is_a(value, (classmethod, staticmethod)):
                    level.append(value.__func__)
                elif type(value) is FunctionType:
                    if value.__globals__ is self._namespace:
                        pending.append(value.__code__)
                elif is_a(value, (ModuleType, type)):
                    if self._is_owner(value):
                        owners.append(value)
                    level += map(vars(value).get, {*names, "__init__"})
                elif type(value).__module__ == "__main__":
                    level.append(type(value))
            if pending:  # The new functions' names may lead further into the owners, so visit those again.
                seen -= set(map(id, owners))
                owners = []
        return names, stored, owners

    def _watch_collection(self, owner: Any, name: str, *, is_changed: bool = False) -> None:
        value: Any = vars(owner).get(name)
        is_public = type(value) in _COLLECTIONS and not name.startswith("_")
        if is_public and (key := (id(value), "")) not in self._watched and _is_watchable(owner, name):
            self._watched[key] = value, _UNKNOWN if is_changed else value.copy()
            self._collections[key] = owner, name


def _stored_in(code: CodeType) -> set[str]:
    """Return the names of the attributes that code assigns or deletes."""
    storing = [each for each in all_code(code) if not _STORES.isdisjoint(each.co_code[::2])]
    steps = (step for each in storing for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opcode in _STORES}


def _is_watchable(owner: Any, name: str) -> bool:
    """Whether a change to an attribute may be undone. A submodule's may not, as only its first import sets it."""
    is_submodule = vars(owner).get(name, _ABSENT) is sys.modules.get(f"{owner.__name__}.{name}")
    return not is_submodule and name not in _NEVER_WATCHED.get(owner.__name__, ())


def _is_same(key: Key, one: Any, other: Any) -> bool:
    if key[1]:
        return one is other
    return len(one) == len(other) and _item_ids(one) == _item_ids(other)


def _item_ids(collection: Any) -> Any:
    if isinstance(collection, dict):
        return [*map(id, collection), *map(id, collection.values())]
    return (set if isinstance(collection, set) else list)(map(id, collection))


def _put(owner: Any, name: str, value: Any) -> bool:
    """Set or delete an attribute, or with an empty `name` refill a collection. Returns whether that worked."""
    with contextlib.suppress(Exception):
        if not name:
            owner.clear()
            (owner.extend if isinstance(owner, list) else owner.update)(value)
        elif value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
        return True
    return False
