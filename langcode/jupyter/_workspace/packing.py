"""Turns a value into bytes for a kernel: as a pickle, or as plain data. `_kernel/transfer/unpacking.py` reads them."""

import contextlib
import dataclasses
import enum
import functools
import importlib.util
import operator
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from langcode._kernel.introspection import LAZY_IMPORT, is_a, is_importable, is_module_member, library_class
from langcode._kernel.transfer import codec
from langcode._kernel.transfer.unpacking import RECORD_KEY
from langcode._kernel.transfer.wire import Refusal, check_size, explain

_PROTOCOL = 5
"""The newest pickle protocol that Python 3.9 reads."""


@dataclasses.dataclass(frozen=True)
class Packed:
    """A value as a list of buffers. `form` says how to read them, as `unpacking.unpack` describes."""

    form: str
    parts: list[Any]


@functools.cache
def reads_arrow() -> bool:
    """Whether the host has pyarrow, so that a kernel may send columns of text in Arrow's format."""
    return importlib.util.find_spec("pyarrow") is not None


def as_pickle(value: Any) -> Packed:
    """Pickle a value. If the pickle holds bytecode, its form names this version of Python. Raises `Refusal`."""
    import cloudpickle

    parts: list[Any] = []
    form, lazy_kinds = "pickle", _lazy_kinds()

    def keep(part: bytes | pickle.PickleBuffer) -> None:
        """Collect the pickler's output without joining it, so that a large array is not copied."""
        parts.append(part.raw() if isinstance(part, pickle.PickleBuffer) else part)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            nonlocal form
            if isinstance(item, types.CodeType):
                form = sys.implementation.cache_tag
            if is_a(item, (type, types.FunctionType)):
                return _reduce_definition(item, super().reducer_override)
            if type(item) in lazy_kinds:
                return lazy_kinds[type(item)](item)
            return super().reducer_override(item)

    try:
        Pickler(types.SimpleNamespace(write=keep), _PROTOCOL).dump(value)
    except Exception as error:
        raise Refusal(f"it does not pickle ({explain(error)})") from error
    check_size(sum(map(len, parts)))
    return Packed(form, parts)


def _lazy_kinds() -> dict[Any, Callable[[Any], Any]]:
    """Return reducers for the objects that Python evaluates lazily. A kernel gets their values."""
    return {
        LAZY_IMPORT: lambda lazy: (operator.getitem, ([lazy.resolve()], 0)),
        library_class("typing", "TypeAliasType"): _reduce_alias,
        # A forward reference holds its module's globals, which must not reach the kernel.
        library_class("annotationlib", "ForwardRef"): lambda name: (type(name), (name.__forward_arg__,)),
    }


def _reduce_alias(alias: Any) -> Any:
    if is_module_member(alias):
        return NotImplemented
    kind: Any = type(alias)
    make = functools.partial(kind, type_params=alias.__type_params__)
    return make, (alias.__name__, alias.__value__)


def _reduce_definition(definition: Any, reduce: Callable[[Any], Any]) -> Any:
    """Reduce a class or a function as cloudpickle's `reduce` does, but with its annotations.

    From Python 3.14, cloudpickle drops those of a class, and fails if a function's use a name that is not defined.
    """
    if sys.version_info >= (3, 14) and not is_importable(definition):
        from annotationlib import Format, get_annotations

        from langcode._kernel.copying.lazy_types import without_annotations

        is_class = is_a(definition, type)
        reduced = reduce(definition if is_class else without_annotations(definition))
        if reduced is not NotImplemented and len(reduced) > 2:
            members, slots = reduced[2]
            # A `NamedTuple` keeps this, with all that its body defined.
            members.pop("__classdictcell__", None)
            attributes = members if is_class else slots
            attributes["__annotations__"] = get_annotations(definition, format=Format.FORWARDREF)
            if definition.__type_params__:
                attributes["__type_params__"] = definition.__type_params__
        return reduced
    return reduce(definition)


def as_data(value: Any) -> Packed:
    """Encode a value as plain data. Raises `Refusal` if it is not data.

    This is for a kernel that cannot load the pickle, as when it lacks a class or has another version of pandas.
    """
    try:
        return Packed("data", codec.encode(value))
    except Refusal as refusal:
        try:
            return Packed("records", codec.encode(_with_records(value)))
        except RecursionError:
            raise refusal from None


def as_pickle_or_data(value: Any) -> Packed:
    try:
        return as_pickle(value)
    except Refusal as refusal:
        # A pydantic model with a client in a private attribute does not pickle, but its fields are data.
        with contextlib.suppress(Refusal):
            return as_data(value)
        raise refusal from None


def _with_records(value: Any) -> Any:
    """Return a copy in which each pydantic model and dataclass is a dict of its fields and its class's name."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return _with_records(value.value)
    if isinstance(value, dict):
        return {_with_records(key): _with_records(item) for key, item in value.items()}
    for collection in (list, tuple, set, frozenset):
        if isinstance(value, collection):
            items = list(map(_with_records, value))
            if collection is not tuple and any(isinstance(item, dict) for item in items):
                return items  # A set cannot hold dicts.
            return collection(items)
    if getattr(kind, "__pydantic_root_model__", False):
        return _with_records(value.root)
    if hasattr(kind, "model_computed_fields"):
        names = [name for name, field in kind.model_fields.items() if not field.exclude]
        fields = {name: getattr(value, name) for name in (*names, *kind.model_computed_fields)}
        fields |= value.model_extra or {}
    elif dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    else:  # URLs and IP addresses go as text. So do pydantic's secrets, whose text is a row of stars.
        return str(value) if kind.__module__.startswith(("pydantic", "ipaddress")) else value
    return {RECORD_KEY: kind.__name__, **_with_records(fields)}
