"""Unpickles what `pickling.py` wrote, and has the helper functions that those pickles call.

A pickle refers to the functions in `HELPERS` as members of a module "langcode", which only this unpickler
provides. Saved states contain those calls, so the name and the parameters of each helper are a stored format. Add
new helpers, and never rename or change one.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import io
import linecache
import marshal
import os
import pickle
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, Literal

from ..databases import reconnecting
from ..introspection import get_shell, is_a
from . import connections, lazy_types, open_files

MODULE = "langcode"
"""The module name that pickles use for the helpers. It is part of the stored format."""

Purpose = Literal["restore", "fork", "load", "trial"]


class UnpicklingContext:
    """The circumstances in which pickles are read. Helpers that depend on them take this as their first argument.

    Attributes:
        root: The session's folder.
        purpose: "restore" for a copy in the session that took it, "fork" for a copy in another session, "load"
            for a saved state, or "trial" for a test of whether a pickle loads, which must change nothing.
        handles: The database handles that are still open or have been made anew, by the id that the pickles give
            them.
        losses: What the handles that were made anew lack.
    """

    def __init__(self, root: str, purpose: Purpose) -> None:
        self.root, self.purpose = root, purpose
        self.handles: dict[int, Any] = {}
        self.losses: list[str] = []

    def find(self, module: str, name: str, find_elsewhere: Callable[[str, str], Any]) -> Any:
        """Return the object that a pickle names. `find_elsewhere` looks up the names that are not langcode's."""
        if module != MODULE:
            return find_elsewhere(module, name)
        # A trial gets the session's own class, and must not change it.
        if name == "fill_class" and self.purpose == "trial":
            return lambda target, state: None
        return {"namespace": get_shell().user_ns, "context": self, **HELPERS}[name]


def marshal_code(code: types.CodeType) -> bytes:
    """Return the bytes for `make_code`.

    They are in version 2 of the format, because later ones give different bytes for the same code as reference
    counts change. That version has no slices, which can be constants from Python 3.14. So each is written as
    `(StopIteration, start, stop, step)`, which no source gives as a constant.
    """
    return marshal.dumps(_map_constants(code, _slice_as_tuple), 2)


def _slice_as_tuple(value: Any) -> Any:
    return (StopIteration, value.start, value.stop, value.step) if type(value) is slice else value


def _tuple_as_slice(value: Any) -> Any:
    return slice(*value[1:]) if type(value) is tuple and value and value[0] is StopIteration else value


def _map_constants(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert the constants of some code at every depth. Before Python 3.14, none needs that."""
    if sys.version_info >= (3, 14):
        if type(value) is types.CodeType:
            return value.replace(co_consts=tuple(_map_constants(each, convert) for each in value.co_consts))
        if type(value) is tuple:
            value = tuple(_map_constants(each, convert) for each in value)
    return convert(value)


def make_code(marshalled: bytes, lines: list[str]) -> types.CodeType:
    """Rebuild a code object, and make sure that tracebacks show its source `lines`.

    In another kernel, the code's file name may belong to a different cell. The code then gets a new file name.
    """
    code: types.CodeType = _map_constants(marshal.loads(marshalled), _tuple_as_slice)
    start = code.co_firstlineno - 1
    if linecache.getlines(code.co_filename)[start : start + len(lines)] == lines:
        return code
    name = f"<cell restored-{zlib.crc32(marshalled):08x}>"
    linecache.cache[name] = (0, None, ["\n"] * start + lines, name)
    return _renamed(code, name)


def _renamed(code: types.CodeType, name: str) -> types.CodeType:
    constants = (
        _renamed(each, name) if isinstance(each, types.CodeType) else each for each in code.co_consts
    )
    return code.replace(co_filename=name, co_consts=tuple(constants))


def make_function(code: types.CodeType, scope: Any, closure: Any) -> types.FunctionType:
    """Rebuild a function. `scope` is its globals, or the name of the module whose globals it uses."""
    return types.FunctionType(code, lazy_types.globals_of(scope), closure=closure)


def make_cell() -> Any:
    """Return an empty closure cell. It is filled later, since it may hold the function that it belongs to."""
    return types.CellType()


def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    """Set the attributes of a rebuilt function or closure cell."""
    for name, value in attributes.items():
        setattr(target, name, value)


def set_state(target: Any, state: tuple[Any, dict[str, Any]]) -> None:
    """Call an object's `__setstate__`, and then add the attributes that its own state leaves out."""
    own, attributes = state
    if own is not None:
        target.__setstate__(own)
    vars(target).update(attributes)


def fill_collection(target: Any, state: tuple[Any, list[Any], dict[str, Any]]) -> None:
    """Fill a subclass of list, dict or set, without calling its own methods."""
    builtin, items, attributes = state
    getattr(target, "__dict__", {}).update(attributes)
    (list.extend if builtin is list else builtin.update)(target, items)


def make_class(
    context: UnpicklingContext, name: str, digest: str, bases: Any, make: Any, arguments: Any
) -> Any:
    """Rebuild a class that a cell defined.

    A load reuses the session's class of that name if its definition is the same, so that `isinstance` holds for
    both loaded and existing objects.
    """
    first, *rest = name.split(".")
    own = get_shell().user_ns.get(first) if context.purpose in ("load", "trial") else None
    for part in rest:
        own = getattr(own, part, None)
    is_candidate = is_a(own, type) and own.__module__ == "__main__" and getattr(own, "__bases__", ()) == bases
    return own if is_candidate and digest_of_definition(own) == digest else make(*arguments)  # type: ignore[arg-type]


def digest_of_definition(kind: type) -> str:
    """Return a digest of a class's name, fields and code, which is the same in every kernel.

    Other class attributes are left out. They are data, which a load overwrites. Saved states contain these
    digests.
    """
    members = dict(vars(kind))
    slots = members.get("__slots__", ())
    # From Python 3.14, annotations are code. That of a `TypedDict` is not the cell's, so its keys stand for it.
    keys = sorted({*members.get("__required_keys__", ()), *members.get("__optional_keys__", ())})
    outline = [
        kind.__qualname__,
        type(kind).__qualname__,
        list(members.get("__annotations__", keys)),
        members.get("_fields"),
        [slots] if isinstance(slots, str) else sorted(slots),
        [(each.name, repr(each.value)) for each in kind] if issubclass(kind, enum.Enum) else None,
        [(name, code) for name in sorted(members) if (code := _code_of(members[name]))],
    ]
    return hashlib.sha256(repr(outline).encode(errors="replace")).hexdigest()


def _code_of(member: Any) -> list[Any]:
    """Return an outline of the code of a method or a property that a cell defined, and otherwise an empty list."""
    if is_a(member, (classmethod, staticmethod)):
        return _code_of(member.__func__)
    if is_a(member, property):
        return [_code_of(each) for each in (member.fget, member.fset, member.fdel)]
    if type(member) is types.FunctionType and member.__module__ == "__main__":
        return [_outline(member.__code__), *_code_of(vars(member).get("__wrapped__"))]
    return []


def _outline(constant: Any) -> Any:
    """Reduce a code object or a constant to what does not depend on the process, the cell or the line number."""
    if type(constant) is types.CodeType:
        return [constant.co_code, constant.co_names, constant.co_varnames, *map(_outline, constant.co_consts)]
    return sorted(map(repr, constant)) if type(constant) is frozenset else repr(constant)


def fill_class(target: type, state: tuple[Any, Any, list[str]]) -> None:
    """Set a class's attributes. If the kernel's existing class is being reused, first delete those added since."""
    fill, content, names = state
    for name in vars(target).keys() - {*names, "__dict__", "__weakref__", "__slotnames__"}:
        # Slots stay. The pickle of a class that was itself rebuilt does not list them.
        if type(vars(target)[name]) is not types.MemberDescriptorType:
            delattr(target, name)
    fill(target, content)


def make_cached(function: Any, maxsize: int | None, typed: bool) -> Any:
    """Wrap a function in `lru_cache`, with an empty cache."""
    return functools.lru_cache(maxsize, typed)(function)


def make_array(memory: Any, dtype: Any, shape: Any, strides: Any, offset: int, writeable: bool) -> Any:
    """Rebuild a NumPy array over `memory`, which is a buffer or the array that it is a view of."""
    array = import_module("numpy").ndarray(shape, dtype, memory, offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def make_polars_frame(buffers: list[Any]) -> Any:
    """Rebuild a Polars frame from buffers of Arrow streams, each of which is preceded by its length.

    Each buffer is emptied once it has been read, so that the frame is not in memory twice.
    """
    polars, slices = import_module("polars"), []
    for buffer in buffers:
        start = 0
        while start < len(buffer):
            end = start + 8 + int.from_bytes(bytes(buffer[start : start + 8]), "little")
            slices.append(polars.read_ipc_stream(bytes(buffer[start + 8 : end])))
            start = end
        if isinstance(buffer, bytearray):
            buffer.clear()
        elif not isinstance(buffer, memoryview):  # Salvaging passes memoryviews, and needs their bytes again.
            buffer.resize(0, refcheck=False)
    return polars.concat(slices, rechunk=False)


def reopen_file(context: UnpicklingContext, *fields: Any) -> Any:
    """Return an open file from the fields of an `OpenFile`. Only checkpoints call this, and saved states do not."""
    described = open_files.OpenFile(*fields)
    return open_files.reopen(described, context.root, may_overwrite=context.purpose == "restore")


def reconnect(context: UnpicklingContext, key: int, description: dict[str, Any], losses: list[str]) -> Any:
    """Return the original database handle if it is still open here, or else a new one. No file is written."""
    if key not in context.handles:
        if description.get("path"):
            description = connections.with_path(description, os.path.join(context.root, description["path"]))
        context.handles[key] = reconnecting.reconnect(description)
        context.losses += losses
    return context.handles[key]


def make_closed_file(name: Any, mode: str) -> Any:
    """Return a closed file object, such as the one that `with open(...) as file` leaves in `file`."""
    with open(os.devnull, mode.replace("x", "w")) as file:
        raw: Any = getattr(file, "buffer", file)
        getattr(raw, "raw", raw).name = name
    return file


def make_lazy_import(statement: str) -> Any:
    """Run a `lazy import` statement, and return what it binds."""
    bound: dict[str, Any] = {}
    exec(statement, bound)
    return bound.popitem()[1]


def find_provided(name: str) -> Any:
    """Return an object that the session puts in each kernel, such as an exposed function."""
    hidden = get_shell().user_ns_hidden
    if name not in hidden:
        raise LookupError(f"it needs {name}(), which this session has not exposed")
    return hidden[name]


HELPERS = {
    helper.__name__: helper
    for helper in (
        make_code,
        make_function,
        make_cell,
        set_attributes,
        fill_class,
        make_cached,
        make_array,
        make_polars_frame,
        make_closed_file,
        find_provided,
        set_state,
        fill_collection,
        make_class,
        reopen_file,
        reconnect,
        make_lazy_import,
        lazy_types.fill_function,
        lazy_types.make_forward_reference,
        lazy_types.make_in_module,
        lazy_types.make_lazy_type,
        lazy_types.fill_lazy_type,
        lazy_types.find_parameter,
    )
}


class _PieceStream(io.RawIOBase):
    """Reads a deque of pieces and drops each one, so that a large pickle and its value are not both in memory."""

    def __init__(self, pieces: deque[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._rest and self._pieces:
            self._rest = memoryview(self._pieces.popleft())
        size = min(len(target), len(self._rest))
        target[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


class _Unpickler(pickle.Unpickler):
    context: UnpicklingContext

    def find_class(self, module: str, name: str) -> Any:
        return self.context.find(module, name, super().find_class)


def reader_of(pieces: Iterable[bytes]) -> Any:
    """Return a binary file that reads these pieces. If they are in a deque, reading empties it."""
    return io.BufferedReader(_PieceStream(pieces if isinstance(pieces, deque) else deque(pieces)))


def load(
    pieces: Iterable[bytes], buffers: list[Any], context: UnpicklingContext, *, as_cell: bool = False
) -> Any:
    """Unpickle a value. Its arrays use the memory of `buffers`, without copying.

    With `as_cell`, the unpickler is called from a frame whose globals are the cells' variables. A statsmodels fit
    needs that: it evaluates its formula again, and looks the names up in its caller's frame.
    """
    unpickler = _Unpickler(reader_of(pieces), buffers=buffers)
    unpickler.context = context
    if as_cell:
        return eval("lambda _load: _load()", get_shell().user_ns)(unpickler.load)
    return unpickler.load()
