"""Pickling the objects whose own way of being pickled would lose something, such as an attribute or a link."""

from __future__ import annotations

import collections
import copyreg
import gc
import io
import threading
import types
from typing import Any

import cloudpickle

from . import rebuilding
from .variables import get_shell, is_a, library_class, package_of

_VIEWS: dict[type, Any] = {
    type(method(kind())): method
    for kind in (dict, collections.OrderedDict)
    for method in (kind.keys, kind.values, kind.items)
}
_FILLING = {list: ("append", "extend"), dict: ("__setitem__",), set: ("__init__",)}
"""The methods that unpickling calls before an object has its attributes."""


def choose(kind: type) -> Any:
    """A function that gives what `__reduce__` would, or None where the class's own way will do."""
    if kind in _VIEWS or kind is types.MappingProxyType:
        return _reduce_view
    if issubclass(kind, (library_class("polars", "LazyFrame"), library_class("polars", "Expr"))):
        return _reduce_polars_plan
    forgetful = (
        library_class("pandas.core.generic", "NDFrame"),
        library_class("pandas", "Index"),
        library_class("polars", "Series"),
        library_class("numpy", "ndarray"),
    )
    if issubclass(kind, forgetful):
        return with_attributes
    for builtin, methods in _FILLING.items():
        is_guarded = any(type(getattr(kind, name, None)) is types.FunctionType for name in methods)
        if issubclass(kind, builtin) and is_guarded and _is_pickled_as(kind, builtin):
            return _reduce_collection
    return None


def with_attributes(value: Any, reduced: Any = NotImplemented) -> Any:
    """Add what a cell has set on a table or an array, as in `df.source = "x"`."""
    internal = {"_attrs", *getattr(value, "_metadata", ()), *getattr(value, "_internal_names_set", ())}
    knows_its_own = is_a(value, library_class("pandas.core.generic", "NDFrame"))
    added = {
        name: each
        for name, each in getattr(value, "__dict__", {}).items()
        if (knows_its_own or name[:1] != "_")
        and name not in internal
        and not hasattr(type(value), name)
        and package_of(type(each))
        != "patsy"  # It leaves its notes on a model's tables, and refuses pickling.
    }
    if not added:
        return reduced
    make, arguments, state = (*(value.__reduce_ex__(5) if reduced is NotImplemented else reduced), None)[:3]
    return make, arguments, (state, added), None, None, rebuilding.set_state


def _reduce_view(view: Any) -> Any:
    """cloudpickle would give a view of a dictionary of its own."""
    return _VIEWS.get(type(view), types.MappingProxyType), (gc.get_referents(view)[0],)


def _is_pickled_as(kind: type, builtin: type) -> bool:
    names = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__new__")
    is_inherited = all(getattr(kind, name, None) is getattr(builtin, name, None) for name in names)
    return is_inherited and not any(vars(parent).get("__slots__") for parent in kind.__mro__)


def _reduce_collection(value: Any) -> Any:
    """A list that tells its owner of each `append`, as Bokeh's do, has no owner yet while it is unpickled."""
    builtin: Any = next(each for each in _FILLING if is_a(value, each))
    items = list(dict.items(value) if builtin is dict else builtin.__iter__(value))
    state = builtin, items, getattr(value, "__dict__", {})
    return copyreg.__newobj__, (type(value),), state, None, None, rebuilding.fill_collection  # type: ignore[attr-defined]


def _reduce_polars_plan(plan: Any) -> Any:
    """Polars hands a plan's functions to `cloudpickle.dumps`, which would freeze the variables that they use."""
    dumps, thread = cloudpickle.dumps, threading.get_ident()

    def dumps_linked(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return dumps(function, *args, **kwargs)
        _LinkingPickler(file := io.BytesIO()).dump(function)
        return file.getvalue()

    cloudpickle.dumps = dumps_linked
    try:
        state = plan.__getstate__()
    finally:
        cloudpickle.dumps = dumps
    return with_attributes(plan, (copyreg.__newobj__, (type(plan),), state))  # type: ignore[attr-defined]


class _LinkingPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Keeps a cell's function bound to the live namespace. Polars reads the pickle, so it can use no helper."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _Namespace:
            return eval, ("vars(__import__('__main__'))",)
        if type(value) is not types.FunctionType or value.__globals__ is not get_shell().user_ns:
            return super().reducer_override(value)
        arguments = value.__code__, _Namespace(), value.__name__, value.__defaults__, value.__closure__
        return types.FunctionType, arguments, (vars(value), {"__kwdefaults__": value.__kwdefaults__})


class _Namespace:
    """Stands for the namespace of whichever kernel reads the pickle."""
