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
from importlib import import_module
from typing import Any

from .variables import get_shell

MODULE = "langcode"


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


def fill_class(target: type, state: tuple[Any, Any, list[str]]) -> None:
    """A class that this kernel still has is used again, so what has been added to it must go."""
    fill, content, names = state
    for name in vars(target).keys() - {*names, "__dict__", "__weakref__", "__slotnames__"}:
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
        else:
            buffer.resize(0, refcheck=False)
    return polars.concat(slices, rechunk=False)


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
    )
}


class _Stream(io.RawIOBase):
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
    def find_class(self, module: str, name: str) -> Any:
        if module == MODULE and name == "namespace":
            return get_shell().user_ns
        return HELPERS[name] if module == MODULE else super().find_class(module, name)


def load(pieces: deque[bytes], buffers: list[Any]) -> Any:
    """The value of a pickle, which arrives in pieces. Arrays in it use the buffers' memory."""
    return _Unpickler(io.BufferedReader(_Stream(pieces)), buffers=buffers).load()
