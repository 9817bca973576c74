"""Runs the set-up of a web session, and keeps its variables out of a saved state.

`frontends/web/_session_setup.py` is the host's side.
"""

from __future__ import annotations

import collections
import numbers
import types
from typing import Any

from ..changes.fingerprints import Fingerprint
from ..introspection import is_a, library_class, user_variables
from ..reachability import inert_arguments
from ..tables import is_table

_MARKER = "_langcode_setup"
"""A variable that every set-up makes, so that its absence shows a new kernel even if the set-up made no other."""
_DATA = (str, bytes, numbers.Number, list, tuple, set, dict, collections.deque, types.FunctionType, type)

Original = tuple[int, str, int]
"""The id, the class and the checksum of a value, as the set-up made it."""

_set_aside: dict[str, Any] = {}


@inert_arguments
def lacks_any(namespace: dict[str, Any], names: list[str]) -> bool:
    return any(name not in namespace for name in names)


def run(namespace: dict[str, Any], code: str, given: list[str]) -> dict[str, Original]:
    """Run the code. Return a record of each variable that it made, and of those `given`.

    It does not run as a cell, so that its source is in no history and in no traceback.
    """
    before = user_variables(namespace)
    exec(compile(code, "<set-up>", "exec", dont_inherit=True), namespace)
    namespace[_MARKER] = True
    return {
        name: (id(value), type(value).__qualname__, _checksum(value))
        for name, value in user_variables(namespace).items()
        if name in given or name not in before or before[name] is not value
    }


def not_to_save(namespace: dict[str, Any], made: dict[str, Original]) -> dict[str, bool]:
    """Return the variables that are still the set-up's, each with whether a cell may have replaced its value.

    Data that cells have changed is the user's. An object such as a client changes whenever it is used, and a restore
    may replace it by a copy, so it is the set-up's as long as it has the same class. Imports are saved, since a
    cell may have made the same one, and they hold no secret.
    """
    found = {}
    for name in made.keys() & namespace.keys():
        value, (identity, kind, checksum) = namespace[name], made[name]
        if is_a(value, types.ModuleType) or type(value).__qualname__ != kind:
            continue
        if not is_table(value) and not is_a(value, (*_DATA, library_class("numpy", "ndarray"))):
            found[name] = id(value) != identity
        elif _checksum(value) == checksum:
            found[name] = False
    return found


def _checksum(value: Any) -> int:
    return Fingerprint(value, exact=True).checksum


def set_aside(namespace: dict[str, Any], names: list[str]) -> list[str]:
    """Take these variables out of the namespace until `put_back`, and return the names of those that were there."""
    taken = {name: namespace.pop(name) for name in names if name in namespace}
    _set_aside.update(taken)
    return list(taken)


def put_back(namespace: dict[str, Any], names: list[str]) -> None:
    namespace.update({name: _set_aside.pop(name) for name in names if name in _set_aside})
