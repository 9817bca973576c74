"""Which names in a namespace are the user's variables, and which objects belong to modules."""

from __future__ import annotations

import gc
import os
import re
import sys
import types
import typing
from collections.abc import Iterable
from itertools import compress
from typing import Any

_MODULE_NAMES = {
    f"__{name}__"
    for name in (
        "annotations",
        "builtin",
        "builtins",
        "doc",
        "loader",
        "name",
        "package",
        "spec",
        "warningregistry",
    )
} | {"_exit_code", "__conditional_annotations__", "__annotate__"}
MACHINERY = {"IPython", "ipykernel", "traitlets", "zmq", "tornado", "logging", "typing"}
"""Packages whose objects lead to the whole process."""
OUTPUT_NAME = re.compile(r"_{1,3}|_\d+|Out|_oh")
"""The names under which IPython keeps the results of cells."""


def get_shell() -> Any:
    """The IPython shell, or None where code runs without one."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def provided(namespace: dict[str, Any]) -> dict[str, Any]:
    """What IPython and the session put in the namespace, such as `Out` and exposed functions."""
    shell = get_shell()
    return shell.user_ns_hidden if shell is not None and shell.user_ns is namespace else {}


def user_variables(namespace: dict[str, Any]) -> dict[str, Any]:
    """All that cells have bound, imports included."""
    hidden = provided(namespace)
    if hidden:  # IPython does not list these until a cell has had a result.
        hidden = {
            **{name: getattr(get_shell().displayhook, name, None) for name in ("_", "__", "___")},
            **hidden,
        }
    return {
        name: value
        for name, value in list(namespace.items())
        if type(name) is str and name not in _MODULE_NAMES and not (name in hidden and hidden[name] is value)
    }


def listed_variables(namespace: dict[str, Any]) -> dict[str, Any]:
    """The variables that a person wants to hear about: no imports, and no names with a leading underscore."""
    return {
        name: value
        for name, value in user_variables(namespace).items()
        if name[:1] != "_"
        and not is_a(value, types.ModuleType)
        and not (name in typing.__all__ and vars(typing).get(name) is value)
    }


def library_class(module: str, name: str) -> Any:
    """A class for `is_a`, without importing its library. Nothing is an instance if that is not loaded."""
    return getattr(sys.modules.get(module), name, ())


def is_a(value: Any, kind: Any) -> bool:
    """`isinstance` would ask a lazy proxy for its `__class__`, which sets it to work."""
    return issubclass(type(value), kind)


def package_of(kind: type) -> str:
    """The top package of the module that defines a class."""
    return str(kind.__module__).partition(".")[0]


def is_importable(definition: Any) -> bool:
    """Whether a function or a class can be found again by its module and its name."""
    module = getattr(definition, "__module__", None)
    found = sys.modules.get(module) if isinstance(module, str) and module != "__main__" else None
    for part in getattr(definition, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is definition


def find_inside(values: Iterable[Any], kinds: Any) -> list[Any]:
    """The instances of `kinds` among the values and in all that they hold. Modules are not looked into."""
    found: list[Any] = []
    seen = {id(getattr(module, "__dict__", None)) for module in list(sys.modules.values())}
    array, level = library_class("numpy", "ndarray"), list(values)
    while level:
        present = {kind for kind in set(map(type, level)) if _may_hold(kind)}
        level = list(compress(level, map(present.__contains__, map(type, level))))
        unseen = dict(zip(map(id, level), level))
        level = [each for key, each in unseen.items() if key not in seen]
        seen.update(unseen)
        if any(issubclass(kind, (type, types.FunctionType)) for kind in present):
            level = [each for each in level if not _is_from_module(each)]
        if any(issubclass(kind, kinds) for kind in present):
            found += [each for each in level if is_a(each, kinds)]
        boxes = [each for each in level if type(each) is array and each.dtype.kind == "O"]
        level = gc.get_referents(*level) + [item for box in boxes for item in box.flat]
    return found


def _may_hold(kind: type) -> bool:
    is_plain = kind in (str, bytes, int, float, bool, type(None), types.CodeType, types.ModuleType)
    return not is_plain and package_of(kind) not in MACHINERY


def _is_from_module(value: Any) -> bool:
    return is_a(value, (type, types.FunctionType)) and is_importable(value)


def portable_path(path: str, root: str) -> str:
    """A path in the session's folder is made relative to it, since the next session's may be elsewhere."""
    is_inside = (path + os.sep).startswith(os.path.join(root, ""))
    return os.path.relpath(path, root).replace(os.sep, "/") if is_inside else path


def session_folder(root: str | None) -> str:
    """The real path of the session's folder. `root` is given where the host knows it."""
    return os.path.realpath(root or get_shell().starting_dir)


class ModuleObjects:
    """Finds the objects that their own class's module holds, such as `os.environ` and sentinels."""

    def __init__(self) -> None:
        self._names: dict[str, dict[int, str]] = {"__main__": {}, "builtins": {}}

    def name_of(self, value: Any) -> str | None:
        """The name that the value has in the module of its class, if it has one."""
        module = str(type(value).__module__)
        if module not in self._names:
            members = list(getattr(sys.modules.get(module), "__dict__", {}).items())
            self._names[module] = {id(member): name for name, member in members}
        return self._names[module].get(id(value))
