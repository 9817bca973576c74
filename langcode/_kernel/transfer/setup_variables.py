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
_DATA = (str, bytes, numbers.Number, list, tuple, set, dict, collections.deque)

_set_aside: dict[str, Any] = {}


@inert_arguments
def lacks_any(namespace: dict[str, Any], names: list[str]) -> bool:
    return any(name not in namespace for name in names)


def run(namespace: dict[str, Any], code: str, given: list[str]) -> dict[str, list[int]]:
    """Run the code. Return the id and the checksum of each variable that it made, and of those `given`.

    It does not run as a cell, so that its source is in no history and in no traceback.
    """
    before = user_variables(namespace)
    exec(compile(code, "<set-up>", "exec", dont_inherit=True), namespace)
    namespace[_MARKER] = True
    return {
        name: [id(value), Fingerprint(value, exact=True).checksum]
        for name, value in user_variables(namespace).items()
        if name in given or name not in before or before[name] is not value
    }


def unchanged(namespace: dict[str, Any], made: dict[str, list[int]]) -> list[str]:
    """Return the variables that cells have neither replaced nor edited. `made` is what `run` returned.

    An object such as a client changes whenever it is used, so only data can count as edited. Imports are left out,
    since a cell may have made the same import, and they hold no secret.
    """
    names = []
    for name in made.keys() & namespace.keys():
        value, (identity, checksum) = namespace[name], made[name]
        if is_a(value, types.ModuleType):
            continue
        is_data = is_table(value) or is_a(value, (*_DATA, library_class("numpy", "ndarray")))
        if (id(value) == identity and not is_data) or Fingerprint(value, exact=True).checksum == checksum:
            names.append(name)
    return names


def set_aside(namespace: dict[str, Any], names: list[str]) -> list[str]:
    """Take these variables out of the namespace until `put_back`, and return the names of those that were there."""
    taken = {name: namespace.pop(name) for name in names if name in namespace}
    _set_aside.update(taken)
    return list(taken)


def put_back(namespace: dict[str, Any], names: list[str]) -> None:
    namespace.update({name: _set_aside.pop(name) for name in names if name in _set_aside})
