"""Reducers for objects whose usual pickling would lose something, such as an added attribute.

A reducer returns what `__reduce__` would. Those here need nothing from the pickler; the others are in
`pickling.py`.
"""

from __future__ import annotations

import ast
import collections
import copyreg
import gc
import io
import itertools
import threading
import types
from typing import Any

import cloudpickle

from ..introspection import LAZY_IMPORT, get_shell, is_a, library_class, package_of
from . import rebuilding

_VIEWS: dict[type, Any] = {
    type(method(kind())): method
    for kind in (dict, collections.OrderedDict)
    for method in (kind.keys, kind.values, kind.items)
}
_FILLING = {list: ("append", "extend"), dict: ("__setitem__",), set: ("__init__",)}
"""The methods by which unpickling fills a collection. It calls them before the object has its attributes."""


def choose(kind: type) -> Any:
    """Return the reducer for a class, or None if its usual pickling will do."""
    if kind in _VIEWS or kind is types.MappingProxyType:
        return _reduce_view
    if kind is itertools.count:
        return _reduce_count
    if kind is LAZY_IMPORT:
        return _reduce_lazy_import
    if kind in (library_class("typing", "ParamSpecArgs"), library_class("typing", "ParamSpecKwargs")):
        return lambda value: (kind, (value.__origin__,))
    if issubclass(kind, (library_class("polars", "LazyFrame"), library_class("polars", "Expr"))):
        return _reduce_polars_plan
    lose_attributes = (
        library_class("pandas.core.generic", "NDFrame"),
        library_class("pandas", "Index"),
        library_class("polars", "Series"),
        library_class("numpy", "ndarray"),
    )
    if issubclass(kind, lose_attributes):
        return with_attributes
    for builtin, methods in _FILLING.items():
        is_overridden = any(type(getattr(kind, name, None)) is types.FunctionType for name in methods)
        if issubclass(kind, builtin) and is_overridden and _is_pickled_as(kind, builtin):
            return _reduce_collection
    return None


def with_attributes(value: Any, reduced: Any = NotImplemented) -> Any:
    """Extend the pickling of a table or an array with the attributes that cells have set, as in `df.source = "x"`.

    `reduced` is the reduction to extend. By default it is the value's own.
    """
    internal = {"_attrs", *getattr(value, "_metadata", ()), *getattr(value, "_internal_names_set", ())}
    lists_its_internals = is_a(value, library_class("pandas.core.generic", "NDFrame"))
    added = {
        name: each
        for name, each in getattr(value, "__dict__", {}).items()
        if (lists_its_internals or name[:1] != "_")
        and name not in internal
        and not hasattr(type(value), name)
        # patsy attaches objects that refuse to be pickled to the tables of a statsmodels fit.
        and package_of(type(each)) != "patsy"
    }
    if not added:
        return reduced
    make, arguments, state = (*(value.__reduce_ex__(5) if reduced is NotImplemented else reduced), None)[:3]
    return make, arguments, (state, added), None, None, rebuilding.set_state


def _reduce_view(view: Any) -> Any:
    """Keep a view such as `d.keys()` linked to its dictionary. cloudpickle would give it a dictionary of its own."""
    return _VIEWS.get(type(view), types.MappingProxyType), (gc.get_referents(view)[0],)


def _reduce_count(counter: Any) -> Any:
    """Read an `itertools.count` of plain numbers from its `repr`. From Python 3.14, it has no pickling of its own."""
    try:
        return itertools.count, ast.literal_eval(repr(counter).removeprefix("count")[:-1] + ",)")
    except (ValueError, SyntaxError):
        return NotImplemented


def _reduce_lazy_import(value: Any) -> Any:
    """Pickle a `lazy import` as its statement, so that the module is still not imported.

    The object refers to its source, a name, and for `from` a tuple of names. In `from a import b` and in
    `import a.b as c`, the source is another such object, which stands for the module.
    """
    source, name, *_ = gc.get_referents(value)
    if type(source) is not LAZY_IMPORT:
        return rebuilding.make_lazy_import, (f"lazy import {name}",)
    while type(source) is LAZY_IMPORT:
        source, module, *rest = gc.get_referents(source)
    is_from = tuple in map(type, rest)
    statement = f"lazy from {module} import {name}" if is_from else f"lazy import {module} as module"
    return rebuilding.make_lazy_import, (statement,)


def _is_pickled_as(kind: type, builtin: type) -> bool:
    """Whether a subclass is pickled just as its built-in base class is."""
    names = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__new__")
    is_inherited = all(getattr(kind, name, None) is getattr(builtin, name, None) for name in names)
    return is_inherited and not any(vars(parent).get("__slots__") for parent in kind.__mro__)


def _reduce_collection(value: Any) -> Any:
    """Pickle a subclass of list, dict or set so that it is filled without calling its own methods.

    Bokeh's lists, for example, notify their owner on each `append`, and have no owner yet while they are
    unpickled.
    """
    builtin: Any = next(each for each in _FILLING if is_a(value, each))
    items = list(dict.items(value) if builtin is dict else builtin.__iter__(value))
    state = builtin, items, getattr(value, "__dict__", {})
    return copyreg.__newobj__, (type(value),), state, None, None, rebuilding.fill_collection  # type: ignore[attr-defined]


def _reduce_polars_plan(plan: Any) -> Any:
    """Pickle a lazy frame or an expression so that its Python functions keep using the live namespace.

    Polars passes those functions to `cloudpickle.dumps`, which would freeze their globals. So that is replaced
    briefly.
    """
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
    """Keeps a cell's function bound to the live namespace, without `rebuilding.py`: Polars reads this pickle itself."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _Namespace:
            return eval, ("vars(__import__('__main__'))",)
        if type(value) is not types.FunctionType or value.__globals__ is not get_shell().user_ns:
            return super().reducer_override(value)
        arguments = value.__code__, _Namespace(), value.__name__, value.__defaults__, value.__closure__
        return types.FunctionType, arguments, (vars(value), {"__kwdefaults__": value.__kwdefaults__})


class _Namespace:
    """A placeholder that becomes the namespace of whichever kernel reads the pickle."""
