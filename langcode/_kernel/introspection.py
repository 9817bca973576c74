"""Looks at the cells' variables and at what their values hold, without running any of the values' code."""

from __future__ import annotations

import functools
import gc
import inspect
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any, Literal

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
"""Names that Python or IPython puts in the namespace, and that are not the user's variables."""
INFRASTRUCTURE_PACKAGES = {
    "IPython",
    "ipykernel",
    "traitlets",
    "zmq",
    "tornado",
    "logging",
    "typing",
    "annotationlib",
}
"""Packages whose objects refer, step by step, to most of the process. Walks through values do not enter them."""
OUTPUT_NAME = re.compile(r"_{1,3}|_\d+|Out|_oh")
"""The names under which IPython keeps the results of cells."""
HEAP_TYPE = 1 << 9
"""The bit of `type.__flags__` that is set for a class made at run time, as every class written in Python is."""
CACHED_FUNCTION = type(functools.lru_cache(len))
LAZY_IMPORT: Any = getattr(types, "LazyImportType", ())
"""The class of what `lazy import` binds until the name is first used. Before Python 3.15, an empty tuple."""
_HOLD_NOTHING = (str, bytes, int, float, bool, type(None), types.CodeType, types.ModuleType)

Treatment = Literal["skip", "plain", "special"]
"""What `walk_values` does with an object: ignore it, enter all that it refers to, or ask for its children."""


def get_shell() -> Any:
    """Return the IPython shell, or None if the code runs without one."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def provided(namespace: dict[str, Any]) -> dict[str, Any]:
    """Return what IPython and the session have put in the namespace, such as `Out` and exposed functions."""
    shell = get_shell()
    return shell.user_ns_hidden if shell is not None and shell.user_ns is namespace else {}


def user_variables(namespace: dict[str, Any]) -> dict[str, Any]:
    """Return everything that cells have bound, including imports."""
    hidden = provided(namespace)
    if hidden:  # IPython does not list `_`, `__` and `___` as its own until a cell has had a result.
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
    """Return the variables to show to a person: no imports, and no names with a leading underscore."""
    variables = user_variables(namespace)
    return {
        name: value for name, value in variables.items() if name[:1] != "_" and not is_import(name, value)
    }


def is_import(name: str, value: Any) -> bool:
    """Whether a variable is a module, a `lazy import` that has not run, or a name that was imported from `typing`."""
    return is_a(value, (types.ModuleType, LAZY_IMPORT)) or (
        name in typing.__all__ and vars(typing).get(name) is value
    )


def library_class(module: str, name: str) -> Any:
    """Return a library's class for `is_a`, without importing the library.

    If the library has not been imported, this returns an empty tuple, which nothing is an instance of.
    """
    return getattr(sys.modules.get(module), name, ())


def is_a(value: Any, kind: Any) -> bool:
    """Like `isinstance`, but never reads `value.__class__`, which would make a lazy proxy load its target."""
    return issubclass(type(value), kind)


def package_of(kind: type) -> str:
    """Return the top-level package that defines a class, such as "pandas". For a cell's class it is "__main__"."""
    return str(kind.__module__).partition(".")[0]


def is_importable(definition: Any) -> bool:
    """Whether a function or a class can be found again by its module and its name."""
    module = getattr(definition, "__module__", None)
    found = sys.modules.get(module) if isinstance(module, str) and module != "__main__" else None
    for part in getattr(definition, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is definition


def is_module_member(value: Any) -> bool:
    """Like `is_importable`, for an object that has a plain `__name__`, such as a `type` alias or a `TypeVar`."""
    return (
        value.__module__ != "__main__"
        and getattr(sys.modules.get(value.__module__), value.__name__, None) is value
    )


def read_signature(
    function: Any, *, follow_wrapped: bool = True, keep_types: bool = False
) -> inspect.Signature:
    """Like `inspect.signature`, but an annotation may use a name that is not defined, as it can from Python 3.14.

    If one does, all the annotations are text. With `keep_types`, only that name is replaced, by a `ForwardRef`.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        try:
            return inspect.signature(function, follow_wrapped=follow_wrapped)
        except (NameError, AttributeError):
            form = Format.FORWARDREF if keep_types else Format.STRING
            return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=form)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def walk_values(
    values: Iterable[Any],
    seen: set[int],
    treatment_of: Callable[[type], Treatment],
    children_of: Callable[[Any], Iterable[Any]],
) -> None:
    """Visit the values and everything that they hold, each object once.

    The walk handles a whole level of objects at a time, so that millions go at the speed of built-in functions.

    Args:
        values: Where to start.
        seen: The ids of objects that are not to be visited. The id of each visited object is added.
        treatment_of: Is called once for each class, and says what to do with its instances.
        children_of: Is called for each "special" object, and returns the objects to visit next.
    """
    treatments: dict[int, Treatment] = {}
    level = list(values)
    while level:
        kinds = {id(kind): kind for kind in _distinct_types(level)}
        treatments.update({key: treatment_of(kinds[key]) for key in kinds.keys() - treatments.keys()})
        entered = {key for key in kinds if treatments[key] != "skip"}
        if not entered:
            return
        if len(entered) < len(kinds):
            level = _instances_of(entered, level)
        unseen = dict(zip(map(id, level), level))
        for key in seen.intersection(unseen):
            del unseen[key]
        seen.update(unseen)
        plain, special = list(unseen.values()), []
        if special_kinds := {key for key in entered if treatments[key] == "special"}:
            plain, special = (
                _instances_of(entered - special_kinds, plain),
                _instances_of(special_kinds, plain),
            )
        level = gc.get_referents(*plain)
        for value in special:
            level += children_of(value)


def _distinct_types(values: list[Any]) -> Iterable[type]:
    try:
        return set(map(type, values))
    except TypeError:  # A metaclass has made its classes unhashable.
        return map(type, values)


def _instances_of(class_ids: set[int], values: list[Any]) -> list[Any]:
    return list(compress(values, map(class_ids.__contains__, map(id, map(type, values)))))


def find_inside(values: Iterable[Any], kinds: Any) -> list[Any]:
    """Return the instances of `kinds` among the values and in everything that they hold.

    Modules and imported functions and classes are not entered. Unlike `reachability.ValueSearch`, this enters
    tables and arrays, and also the objects that it finds, as a NumPy `RandomState` holds a `BitGenerator`.
    """
    found: list[Any] = []
    array = library_class("numpy", "ndarray")

    def treatment_of(kind: type) -> Treatment:
        if kind in _HOLD_NOTHING or package_of(kind) in INFRASTRUCTURE_PACKAGES:
            return "skip"
        return "special" if kind is array or issubclass(kind, (type, types.FunctionType, kinds)) else "plain"

    def children_of(value: Any) -> list[Any]:
        if is_a(value, (type, types.FunctionType)) and is_importable(value):
            return []
        if is_a(value, kinds):
            found.append(value)
        if type(value) is array and value.dtype.kind == "O":  # The garbage collector does not see its items.
            return list(value.flat)
        return gc.get_referents(value)

    module_globals = {id(getattr(module, "__dict__", None)) for module in list(sys.modules.values())}
    walk_values(values, module_globals, treatment_of, children_of)
    return found


def portable_path(path: str, root: str) -> str:
    """Make a path relative if it is in the session's folder `root`, since another session's folder may be elsewhere."""
    is_inside = (path + os.sep).startswith(os.path.join(root, ""))
    return os.path.relpath(path, root).replace(os.sep, "/") if is_inside else path


def session_folder(root: str | None) -> str:
    """Return the real path of the session's folder: `root` if the host gave it, or else where the kernel started."""
    return os.path.realpath(root or get_shell().starting_dir)


class ModuleObjects:
    """Recognises objects that are members of their own class's module, such as `os.environ` and sentinels.

    A pickle refers to such an object by name, so that a restore does not make a second one.
    """

    def __init__(self) -> None:
        self._names: dict[str, dict[int, str]] = {"__main__": {}, "builtins": {}}

    def name_of(self, value: Any) -> str | None:
        """Return the value's name in the module of its class, or None if it has none there."""
        module = str(type(value).__module__)
        if module not in self._names:
            members = list(getattr(sys.modules.get(module), "__dict__", {}).items())
            self._names[module] = {id(member): name for name, member in members}
        return self._names[module].get(id(value))
