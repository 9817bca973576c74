"""Pickles annotations, `type` aliases and type parameters, without evaluating them.

Python keeps each of these as a hidden function, which it calls on first use: aliases and the bounds of type
parameters since 3.12, and annotations since 3.14. Calling one early could fail on a name that is not defined yet,
or fix a value that a later cell would have changed. So a pickle holds the function, and its result too if Python
has already asked for that.

The reducers come first. The functions from `fill_function` on are called by pickles, so they are a stored format
(see `rebuilding.py`).
"""

from __future__ import annotations

import contextlib
import gc
import sys
import types
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from cloudpickle.cloudpickle import _get_or_create_tracker_id, _lookup_class_or_track

PARAMETER_PREFIXES = {"TypeVar": "", "TypeVarTuple": "*", "ParamSpec": "**"}
"""The classes of type parameters, each with what stands before such a parameter's name in `def f[...]`."""
_CLASS_SCOPE = "__classdict__"
"""The closure variable through which a hidden function in a class sees the class's attributes."""
_SYNTAX = {
    "__bound__": ": [{}]",
    "__constraints__": ": ([{}],)",
    "__default__": " = [{}]",
    "__value__": " = [{}]",
}
"""How each lazy attribute is written in source. The braces take the names of its closure variables."""
_STAND_IN = (lambda *_, result: result).__code__


def reduce_function(function: Any, reduce: Callable[[Any], Any]) -> Any:
    """Add a function's type parameters and annotations to what `reduce` returns for it.

    `reduce` gets a twin that has neither, since its reading of `__annotations__` would evaluate them.
    """
    annotate, parameters = getattr(function, "__annotate__", None), getattr(function, "__type_params__", ())
    if annotate is None and not parameters and _CLASS_SCOPE not in function.__code__.co_freevars:
        return reduce(function)
    make, arguments, state, _, _, fill = reduce(without_annotations(function))
    is_lazy = type(annotate) is types.FunctionType
    evaluated = (
        _if_evaluated(function, "__annotations__", [annotate]) if is_lazy else [function.__annotations__]
    )
    extended = fill, state, parameters, annotate if is_lazy else None, evaluated
    return make, arguments, extended, None, None, fill_function


def without_annotations(function: Any) -> Any:
    """Return a twin of a function that has no annotations and no type parameters."""
    twin = types.FunctionType(function.__code__, function.__globals__, closure=_closure_of(function))
    for name in ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict"):
        setattr(twin, f"__{name}__", getattr(function, f"__{name}__"))
    return twin


def _closure_of(function: Any) -> tuple[Any, ...]:
    """Return a function's closure, with a class's attributes cut down to those that the code names.

    The whole dictionary belongs to one class object, and holds parts of it that cannot be pickled.
    """
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    if _CLASS_SCOPE in cells:
        members, code = cells[_CLASS_SCOPE].cell_contents, function.__code__
        named = {name: members[name] for name in (*code.co_names, *code.co_freevars) if name in members}
        cells[_CLASS_SCOPE] = types.CellType(named)
    return tuple(cells.values())


def add_class_annotations(kind: type, arguments: Any, attributes: dict[str, Any]) -> None:
    """Add what cloudpickle loses from Python 3.14 to the arguments and attributes that it gives for a class."""
    members = vars(kind)
    if "__annotate_func__" in members:
        attributes["__annotate_func__"] = members["__annotate_func__"]
    if sys.version_info >= (3, 14) and "__annotations__" in members and type(arguments[3]) is dict:
        # As under `from __future__ import annotations`. Setting the attribute later would store it by another name.
        arguments[3].setdefault("__annotations__", {})


def reduce_forward_reference(reference: Any, scope_of: Callable[[Any], Any]) -> Any:
    """Reduce what stands for a name that was not defined when an annotation was read, as in a dataclass's field.

    It is made in one step, because a union that holds it needs its hash at once.
    """
    text = reference.__forward_arg__
    caches = ("__weakref__", "__code__", "__ast_node__", "__resolved_str_cache__")
    slots = {name: getattr(reference, name) for name in type(reference).__slots__ if name not in caches}
    if type(cells := slots["__cell__"]) is dict:  # It finds a class's attributes through its owner too.
        slots["__cell__"] = {name: cell for name, cell in cells.items() if name != _CLASS_SCOPE}
    scope = slots.pop("__globals__")
    return make_forward_reference, (type(reference), text, scope and scope_of(scope), slots)


def reduce_type(value: Any, scope_of: Callable[[Any], Any]) -> Any:
    """Reduce an alias or a type parameter. `scope_of` returns what to pickle for a function's globals."""
    kind, functions = type(value), _hidden_functions(value)
    is_alias = kind.__name__ not in PARAMETER_PREFIXES
    if not functions:
        arguments, options = _alias_arguments(value) if is_alias else _parameter_arguments(value)
        key = None if is_alias else _get_or_create_tracker_id(value)
        return make_in_module, (kind, value.__module__, arguments, options, key)
    members = [value, *value.__type_params__] if is_alias else [value]
    outlines, contents = [], []
    for member in members:
        parts = _lazy_parts(member)
        sizes = {attribute: len(code.co_freevars) for attribute, (code, _, _) in parts.items()}
        outlines.append((PARAMETER_PREFIXES.get(type(member).__name__), member.__name__, sizes))
        contents.append(parts)
    scope = scope_of(functions[0].__globals__)
    return make_lazy_type, (scope, outlines), contents, None, None, fill_lazy_type


def own_parameters(value: Any) -> tuple[Any, ...]:
    """Return the type parameters that unpickling makes together with this object. Only a `type` statement has any."""
    return getattr(value, "__type_params__", ()) if _hidden_functions(value) else ()


def _alias_arguments(alias: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (alias.__name__, alias.__value__), {"type_params": alias.__type_params__}


def _parameter_arguments(parameter: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names = ["bound", "covariant", "contravariant"]
    if hasattr(type(parameter), "__infer_variance__"):
        names.append("infer_variance")
    options = {name: value for name in names if (value := getattr(parameter, f"__{name}__", None))}
    if _has_default(parameter):
        options["default"] = parameter.__default__
    return (parameter.__name__, *getattr(parameter, "__constraints__", ())), options


def _has_default(parameter: Any) -> bool:
    return hasattr(type(parameter), "has_default") and parameter.has_default()


def _hidden_functions(value: Any) -> list[Any]:
    """Return the functions of an alias or a type parameter. No attribute gives them before Python 3.14."""
    held = gc.get_referents(value) if sys.version_info >= (3, 12) else []
    return [each for each in held if type(each) is types.FunctionType and each.__name__ == value.__name__]


def _lazy_parts(value: Any) -> dict[str, tuple[types.CodeType, dict[int, Any], list[Any]]]:
    """For each lazy attribute, return its code, the values in its closure by position, and `_if_evaluated`."""
    functions = _hidden_functions(value)
    if type(value).__name__ not in PARAMETER_PREFIXES:
        attributes = ["__value__"]
    else:
        attributes = ["__default__"] if _has_default(value) else []
        if len(functions) > len(attributes):
            has_bound = _if_evaluated(value, "__constraints__", functions) == [()]
            attributes.insert(0, "__bound__" if has_bound else "__constraints__")
    parts = {}
    for attribute, function in zip(attributes, functions):
        closure = {}
        for position, cell in enumerate(_closure_of(function)):
            with contextlib.suppress(ValueError):  # The cell is empty.
                closure[position] = cell.cell_contents
        parts[attribute] = function.__code__, closure, _if_evaluated(value, attribute, functions)
    return parts


def _if_evaluated(owner: Any, attribute: str, functions: list[Any]) -> list[Any]:
    """Return a list with an attribute's value, or an empty list if Python would have to call one of the functions."""
    with contextlib.ExitStack() as stack:
        for function in functions:
            stack.enter_context(_standing_in(function))
        try:
            return [getattr(owner, attribute)]
        except TypeError:
            return []


@contextlib.contextmanager
def _standing_in(function: Any, **result: Any) -> Iterator[None]:
    """Make a hidden function return `result` for a moment, or without one raise `TypeError`.

    Python has no other way to set a lazy attribute and keep its function, or to ask whether it has been evaluated.
    """
    code, defaults = function.__code__, function.__kwdefaults__
    try:
        function.__code__, function.__kwdefaults__ = _STAND_IN.replace(co_freevars=code.co_freevars), result
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults


def _set_evaluated(owner: Any, attribute: str, function: Any, evaluated: list[Any]) -> None:
    for result in evaluated:
        with _standing_in(function, result=result):
            getattr(owner, attribute)


def globals_of(scope: Any) -> Any:
    """Return the globals that a pickle gave either as a dictionary or as the name of a module."""
    return vars(import_module(scope)) if isinstance(scope, str) else scope


def fill_function(function: Any, state: tuple[Any, Any, tuple[Any, ...], Any, list[Any]]) -> None:
    """Set a function's attributes, and then its type parameters and annotations."""
    fill, attributes, parameters, annotate, evaluated = state
    fill(function, attributes)
    function.__type_params__ = parameters
    if annotate is None:
        (function.__annotations__,) = evaluated
    else:
        function.__annotate__ = annotate
        _set_evaluated(function, "__annotations__", annotate, evaluated)


def make_forward_reference(kind: Any, text: str, scope: Any, slots: dict[str, Any]) -> Any:
    """Rebuild an `annotationlib.ForwardRef`."""
    reference = kind(text)
    for name, value in {**slots, "__globals__": globals_of(scope)}.items():
        setattr(reference, name, value)
    return reference


def make_in_module(kind: Any, module: str, arguments: Any, options: dict[str, Any], key: str | None) -> Any:
    """Call a class such as `TypeVar`, which takes its instance's `__module__` from the code that calls it.

    Pickles with the same `key` share one instance, as cloudpickle arranges for classes.
    """
    make = eval("lambda kind, arguments, options: kind(*arguments, **options)", {"__name__": module})
    return _lookup_class_or_track(key, make(kind, arguments, options))


def make_lazy_type(scope: Any, outlines: list[tuple[str | None, str, dict[str, int]]]) -> Any:
    """Make an alias or a type parameter whose hidden functions are still to be filled in.

    No constructor makes a lazy one, so this runs a statement such as `type Pair[T: [_cell0]] = [_cell1]`.

    Args:
        scope: The globals of the hidden functions.
        outlines: For the object and then each of its parameters: the prefix (None for an alias), the name, and
            the size of each lazy attribute's closure.
    """
    cells: list[str] = []
    written = []
    for prefix, name, sizes in outlines:
        parts = ""
        for attribute, size in sizes.items():
            own = [f"_cell{len(cells) + number}" for number in range(size)]
            cells += own
            parts += _SYNTAX[attribute].format(", ".join(own))
        written.append((f"{prefix or ''}{name}", parts))
    (name, parts), *rest = written
    if outlines[0][0] is None:
        parameters = f"[{', '.join(map(''.join, rest))}]" if rest else ""
        body = f"type {name}{parameters}{parts}; return {name}"
    else:
        body = f"type Holder[{name}{parts}] = None; return Holder.__type_params__[0]"
    made: dict[str, Any] = {}
    exec(f"def make({', '.join(cells)}): {body}", globals_of(scope), made)
    return made["make"](*cells)


def fill_lazy_type(value: Any, contents: list[dict[str, Any]]) -> None:
    """Give the hidden functions of what `make_lazy_type` made their code, closures and results."""
    for member, parts in zip([value, *own_parameters(value)], contents):
        for function, (attribute, (code, closure, evaluated)) in zip(
            _hidden_functions(member), parts.items()
        ):
            function.__code__ = code
            for position, cell in enumerate(function.__closure__ or ()):
                del cell.cell_contents
                if position in closure:
                    cell.cell_contents = closure[position]
            _set_evaluated(member, attribute, function, evaluated)


def find_parameter(alias: Any, position: int) -> Any:
    """Return one of an alias's type parameters."""
    return alias.__type_params__[position]
