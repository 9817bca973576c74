"""Reading the pickles that `pickling.py` writes.

They call the functions in `HELPERS` as members of a module "langcode", which only this unpickler knows. Saved
states hold such calls, so each helper's name and arguments are a stored format: add new ones, and change none.
"""

from __future__ import annotations

import functools
import io
import linecache
import marshal
import os
import pickle
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from ..databases import reconnecting
from . import connections, open_files
from .classes import digest_of_definition
from .variables import get_shell, is_a

MODULE = "langcode"


class Context:
    """What a pickle is being read for. Helpers that need to know take it as their first argument.

    Attributes:
        root: The session's folder.
        purpose: "restore" in the session that the copy is of, "fork" in another, "load" for a saved state, or
            "trial" to see whether the pickle can be read, which must change nothing.
        handles: The database handles that are open here, or have been made, by the id that a pickle has for each.
        losses: What the handles that have been made lack.
    """

    def __init__(self, root: str, purpose: str) -> None:
        self.root, self.purpose = root, purpose
        self.handles: dict[int, Any] = {}
        self.losses: list[str] = []

    def find(self, module: str, name: str, find_elsewhere: Callable[[str, str], Any]) -> Any:
        """What a name in a pickle stands for."""
        if module != MODULE:
            return find_elsewhere(module, name)
        if name == "fill_class" and self.purpose == "trial":  # The class is the live one.
            return lambda target, state: None
        return {"namespace": get_shell().user_ns, "context": self, **HELPERS}[name]


def make_code(marshalled: bytes, lines: list[str]) -> types.CodeType:
    """`lines` is the source. In another kernel, the name of its cell would lead a traceback to other lines."""
    code: types.CodeType = marshal.loads(marshalled)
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
    """`scope` is the function's globals, or the name of the module that has them."""
    scope = vars(import_module(scope)) if isinstance(scope, str) else scope
    return types.FunctionType(code, scope, closure=closure)


def make_cell() -> Any:
    """An empty cell of a closure. It is filled afterwards, since it may hold its own function."""
    return types.CellType()


def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    """Fill in a function or a cell."""
    for name, value in attributes.items():
        setattr(target, name, value)


def set_state(target: Any, state: tuple[Any, dict[str, Any]]) -> None:
    """Give an object its own state, and then the attributes that this leaves out."""
    own, attributes = state
    if own is not None:
        target.__setstate__(own)
    vars(target).update(attributes)


def fill_collection(target: Any, state: tuple[Any, list[Any], dict[str, Any]]) -> None:
    """Fill a subclass of list, dict or set, without calling its own methods."""
    builtin, items, attributes = state
    getattr(target, "__dict__", {}).update(attributes)
    (list.extend if builtin is list else builtin.update)(target, items)


def make_class(context: Context, name: str, digest: str, bases: Any, make: Any, arguments: Any) -> Any:
    """A load uses the session's own class if it has the same definition, so that old and new objects are alike."""
    first, *rest = name.split(".")
    own = get_shell().user_ns.get(first) if context.purpose in ("load", "trial") else None
    for part in rest:
        own = getattr(own, part, None)
    is_candidate = is_a(own, type) and own.__module__ == "__main__" and getattr(own, "__bases__", ()) == bases
    return own if is_candidate and digest_of_definition(own) == digest else make(*arguments)  # type: ignore[arg-type]


def fill_class(target: type, state: tuple[Any, Any, list[str]]) -> None:
    """A class that this kernel still has is used again, so what has been added to it must go."""
    fill, content, names = state
    for name in vars(target).keys() - {*names, "__dict__", "__weakref__", "__slotnames__"}:
        if type(vars(target)[name]) is not types.MemberDescriptorType:  # A rebuilt class has no slots.
            delattr(target, name)
    fill(target, content)


def make_cached(function: Any, maxsize: int | None, typed: bool) -> Any:
    """A function under `lru_cache`, with nothing cached."""
    return functools.lru_cache(maxsize, typed)(function)


def make_array(memory: Any, dtype: Any, shape: Any, strides: Any, offset: int, writeable: bool) -> Any:
    """A NumPy array on a buffer, or on the array that it is a view of."""
    array = import_module("numpy").ndarray(shape, dtype, memory, offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def make_polars_frame(buffers: list[Any]) -> Any:
    """Each buffer has some rows as Arrow streams, each after its length, and is emptied once it is read."""
    polars, slices = import_module("polars"), []
    for buffer in buffers:
        start = 0
        while start < len(buffer):
            end = start + 8 + int.from_bytes(bytes(buffer[start : start + 8]), "little")
            slices.append(polars.read_ipc_stream(bytes(buffer[start + 8 : end])))
            start = end
        if isinstance(buffer, bytearray):
            buffer.clear()
        elif not isinstance(buffer, memoryview):  # That one is needed again.
            buffer.resize(0, refcheck=False)
    return polars.concat(slices, rechunk=False)


def reopen_file(context: Context, *fields: Any) -> Any:
    """An open file. Only checkpoints have these."""
    described = open_files.OpenFile(*fields)
    return open_files.reopen(described, context.root, may_overwrite=context.purpose == "restore")


def reconnect(context: Context, key: int, description: dict[str, Any], losses: list[str]) -> Any:
    """A database handle: the very one if it is still open here, or else a new one. No file is written."""
    if key not in context.handles:
        if description.get("path"):
            description = connections.at_path(description, os.path.join(context.root, description["path"]))
        context.handles[key] = reconnecting.reconnect(description)
        context.losses += losses
    return context.handles[key]


def make_closed_file(name: Any, mode: str) -> Any:
    """What a `with open(...) as file` leaves behind."""
    with open(os.devnull, mode.replace("x", "w")) as file:
        raw: Any = getattr(file, "buffer", file)
        getattr(raw, "raw", raw).name = name
    return file


def find_provided(name: str) -> Any:
    """Something that the session puts in each kernel, such as an exposed function."""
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
    )
}


class _PieceStream(io.RawIOBase):
    """Lets go of each piece once it is read, so that a large pickle and its value are not both in memory."""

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
    context: Context

    def find_class(self, module: str, name: str) -> Any:
        return self.context.find(module, name, super().find_class)


def reader_of(pieces: Iterable[bytes]) -> Any:
    """A file with these bytes. A deque is emptied as it is read."""
    return io.BufferedReader(_PieceStream(pieces if isinstance(pieces, deque) else deque(pieces)))


def load(pieces: Iterable[bytes], buffers: list[Any], context: Context, *, as_cell: bool = False) -> Any:
    """The value of a pickle, which arrives in pieces. Arrays in it use the buffers' memory.

    With `as_cell`, an object that looks names up in its caller's frame finds the variables. A statsmodels fit
    does that, to evaluate its formula again.
    """
    unpickler = _Unpickler(reader_of(pieces), buffers=buffers)
    unpickler.context = context
    if as_cell:
        return eval("lambda _load: _load()", get_shell().user_ns)(unpickler.load)
    return unpickler.load()
