"""Pickling variables so that they come back as they were. `rebuilding.py` reads the result.

This adds to cloudpickle: functions stay bound to the live namespace, views stay views, large buffers are not
copied, and whatever owns something outside the process is refused.
"""

from __future__ import annotations

import contextlib
import copyreg
import dis
import functools
import io
import itertools
import linecache
import marshal
import math
import mmap
import pickle
import re
import sys
import time
import types
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

import cloudpickle

from ..databases.reconnecting import is_handle
from ..transfer.wire import Refusal, explain
from . import connections, open_files, rebuilding, reducing
from .classes import digest_of_definition
from .mentions import all_code
from .variables import OUTPUT_NAME, ModuleObjects, is_a, is_importable, library_class, package_of, provided
from .watchdog import Overdue, watchdog

MAX_BYTES = 16 << 30
MAX_SECONDS = 60
MAX_REDUCE_SECONDS = 2
"""For one object of a class that a cell defined. A library's may be turning gigabytes into bytes."""
_MAX_STREAM_BYTES = 2 << 30
"""Of small objects, whose pickle is built in memory."""
_LARGE_BYTES = 1 << 17
"""More than a frame of the pickle protocol."""
_SLICE_BYTES = 40 << 20
"""Of a Polars frame. Memory in blocks of this size goes back to the system as soon as it is freed."""
_MAX_TRIAL_BYTES = 256 << 20
_TRUSTED = {
    "builtins", "abc", "collections", "datetime", "decimal", "enum", "functools", "pathlib", "re", "types", "typing",
    "numpy", "pandas", "polars", "pyarrow", "scipy", "sklearn", "torch",
}  # fmt: skip
"""Packages whose pickles are known to load."""
_CONTEXT = object()
"""Stands for the `Context` in which a pickle will be read."""
_CACHED_FUNCTION = type(functools.lru_cache(len))
_FUNCTION_ATTRIBUTES = ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "annotations", "dict")

# The helpers and the namespace are put in the pickler's memo, and this puts them in the unpickler's. So no
# pickle names this package, whose name changes with each version.
_PREFIX = b"".join(
    pickle.GLOBAL + f"{rebuilding.MODULE}\n{name}\n".encode() + pickle.MEMOIZE + pickle.POP
    for name in ("namespace", "context", *rebuilding.HELPERS)
)
_too_slow: weakref.WeakSet[type] = weakref.WeakSet()


class Pickled:
    """A pickle, and the large buffers that go with it. It shares their memory with the values.

    Attributes:
        parts: The pickle and then each buffer, each as a list of blocks of bytes or a function that makes one.
        has_code: Whether it holds bytecode, which only this version of Python can run.
        files: The open files among its values.
        handles: The database handles among them.
        losses: What those would lack in a new kernel.
        kinds: The classes of its objects, apart from Python's simplest.
    """

    def __init__(self) -> None:
        self.parts: list[Any] = [[bytearray(_PREFIX)]]
        self.has_code = False
        self.files: list[open_files.OpenFile] = []
        self.handles: list[Any] = []
        self.losses: list[str] = []
        self.kinds: set[type] = set()
        self._bytes = self._stream_bytes = 0
        self._deferred: dict[int, Callable[[], list[Any]]] = {}

    def defer(self, make: Callable[[], list[Any]], size: int) -> pickle.PickleBuffer:
        """A buffer of about this size, whose bytes are made only when their turn comes."""
        self._count(size)
        self._deferred[id(token := bytearray(1))] = make
        return pickle.PickleBuffer(token)

    def write(self, data: Any) -> None:
        """Take the pickler's output. A large string gets a block to itself, so that it is always cut alike."""
        view, stream = pickle.PickleBuffer(data).raw(), self.parts[0]
        if len(view) >= _LARGE_BYTES:
            stream += [view, bytearray()]
        else:
            stream[-1] += view
            self._stream_bytes += len(view)
        self._count(len(view))

    def add_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Take a large buffer. True tells the pickler to put a small one in the pickle itself."""
        view = buffer.raw()
        if make := self._deferred.pop(id(view.obj), None):
            self.parts.append(make)
            return False
        if len(view) < _LARGE_BYTES:
            return True
        self.parts.append([view])
        self._count(len(view))
        return False

    def needs_trial(self) -> bool:
        """Whether it might not load, and can be loaded here cheaply and without a trace."""
        packages = set(map(package_of, self.kinds))
        leaves_traces = "matplotlib" in packages or any(map(_cleans_up, self.kinds))  # pyplot adopts figures.
        is_doubtful = bool(packages - _TRUSTED - {"__main__"}) or any(
            _has_own_pickling(kind) or hasattr(kind, "__setstate__")
            for kind in self.kinds
            if kind.__module__ == "__main__"
        )
        is_cheap = self._bytes <= _MAX_TRIAL_BYTES and not any(map(callable, self.parts))
        return is_doubtful and is_cheap and not leaves_traces and not self.handles

    def _count(self, size: int) -> None:
        self._bytes += size
        watchdog.step_deadline = math.inf
        if self._bytes > MAX_BYTES or self._stream_bytes > _MAX_STREAM_BYTES:
            raise Refusal(
                f"it takes over {MAX_BYTES >> 30} GiB, or {_MAX_STREAM_BYTES >> 30} GiB in small objects"
            )


class Pickling:
    """Pickles values from one namespace, while no cell runs.

    Attributes:
        root: The session's folder.
        is_saved: Whether the pickles are for a saved state. That has no open files, which may be anything by the
            time that it is loaded, and its doubtful values are unpickled once, to name those that fail.
        describe: Gives what to pickle for a database handle.
    """

    def __init__(self, namespace: dict[str, Any], root: str, *, is_saved: bool = False) -> None:
        self.namespace, self.root, self.is_saved = namespace, root, is_saved
        self.describe: Callable[[Any], connections.Described] = connections.last_described
        self.module_objects = ModuleObjects()
        self.provided = {
            id(value): name for name, value in provided(namespace).items() if not OUTPUT_NAME.fullmatch(name)
        }

    def dump(self, value: Any, refused: dict[int, str] | None = None) -> Pickled:
        """Pickle a value. Raises `Refusal` with the reason why it cannot be copied.

        `refused` has, by id, objects that it must not hold, each with the reason.
        """
        pickled = Pickled()
        pickler = _Pickler(self, pickled) if refused is None else _RefusingPickler(self, pickled, refused)
        try:
            with watchdog.limit(MAX_SECONDS):
                pickler.dump(value)
                if self.is_saved and pickled.needs_trial():
                    self._try_loading(pickled)
        except Overdue:
            if time.monotonic() > watchdog.step_deadline:
                _too_slow.add(pickler.latest)
                raise _slow(pickler.latest) from None
            raise Refusal(f"copying it takes more than {MAX_SECONDS} s") from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Even SystemExit, from someone's `__reduce__`.
            is_deep = RecursionError in (type(error), type(error.__cause__))
            raise Refusal("it is nested too deeply" if is_deep else reason_for(error)) from None
        return pickled

    def _try_loading(self, pickled: Pickled) -> None:
        watchdog.step_deadline = math.inf
        stream, *buffers = (bytearray().join(part) for part in pickled.parts)
        try:
            rebuilding.load([bytes(stream)], buffers, rebuilding.Context(self.root, "trial"), as_cell=True)
        except Exception as error:
            raise Refusal(could_not_rebuild(error)) from None

    def dump_variables(self, names: list[str]) -> tuple[list[str], Pickled, dict[str, str]]:
        """The names that can be copied, the pickle of a list of their values, and why not for the others."""
        values = {name: self.namespace[name] for name in names if name in self.namespace}
        uncopied = {}
        try:
            return list(values), self.dump(list(values.values())), {}
        except Refusal as refusal:
            reason = str(refusal)
        if len(values) > 1:
            for name in list(values):
                try:
                    self.dump([values[name]])
                except Refusal as refusal:
                    uncopied[name] = str(refusal)
                    del values[name]
        if uncopied:
            with contextlib.suppress(Refusal):
                return list(values), self.dump(list(values.values())), uncopied
        return [], Pickled(), {**dict.fromkeys(values, reason), **uncopied}


def reason_for(error: BaseException) -> str:
    """An error in one short line, even if its class is broken."""
    try:
        return " ".join(explain(error).split())[:300].encode(errors="replace").decode()
    except Exception:
        return type(error).__name__


def could_not_rebuild(error: BaseException) -> str:
    """The reason why a variable is missing, from the error that unpickling raised."""
    return str(error) if isinstance(error, Refusal) else f"it could not be rebuilt ({reason_for(error)})"


def _slow(kind: type) -> Refusal:
    return Refusal(f"pickling a {kind.__name__} takes more than {MAX_REDUCE_SECONDS} s")


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, pickling: Pickling, pickled: Pickled) -> None:
        super().__init__(pickled, protocol=5, buffer_callback=pickled.add_buffer)
        known = (pickling.namespace, _CONTEXT, *rebuilding.HELPERS.values())
        self.memo = {id(each): (index, each) for index, each in enumerate(known)}
        self._pickling, self._pickled = pickling, pickled
        self._reducers: dict[type, Any] = {}
        self._unshared: set[int] = set()
        self.latest: type = object

    def reducer_override(self, value: Any) -> Any:
        kind = self.latest = type(value)
        is_from_cell = kind.__module__ == "__main__"
        watchdog.step_deadline = time.monotonic() + MAX_REDUCE_SECONDS if is_from_cell else math.inf
        if name := self._pickling.provided.get(id(value)):
            return rebuilding.find_provided, (name,)
        if (
            not is_from_cell
            and (name := self._pickling.module_objects.name_of(value))
            and not callable(value)
        ):
            return getattr, (sys.modules[kind.__module__], name)
        if kind not in self._reducers:
            self._reducers[kind] = self._choose_reducer(kind)
            self._pickled.kinds.add(kind)
        reducer = self._reducers[kind]
        return NotImplemented if reducer is None else reducer(self, value)

    @staticmethod
    def _choose_reducer(kind: type) -> Any:
        if kind in _too_slow:
            raise _slow(kind)
        if is_handle(kind):
            return _Pickler._reduce_handle
        if issubclass(kind, (io.IOBase, mmap.mmap, library_class("numpy", "memmap"))):
            return None if kind in (io.BytesIO, io.StringIO) else _Pickler._reduce_file
        if kind is weakref.finalize or (_cleans_up(kind) and not _has_own_pickling(kind)):
            raise Refusal("it cleans something up when it is deleted, which a copy would do too")
        if kind is memoryview:
            raise Refusal("it holds a memoryview")
        if issubclass(kind, type):
            return _Pickler._reduce_class
        if issubclass(kind, library_class("pandas._libs.internals", "Block")):
            return _Pickler._reduce_block
        if issubclass(kind, BaseException) and kind.__module__ == "__main__":
            return _Pickler._reduce_error if kind.__reduce__ is BaseException.__reduce__ else None
        own = {
            types.FunctionType: _Pickler._reduce_function,
            types.CodeType: _Pickler._reduce_code,
            types.CellType: _Pickler._reduce_cell,
            types.ModuleType: _Pickler._reduce_module,
            _CACHED_FUNCTION: _Pickler._reduce_cached_function,
            functools.cached_property: _Pickler._reduce_cached_property,
            library_class("numpy", "ndarray"): _Pickler._reduce_array,
            re.Match: _Pickler._reduce_match,
            library_class("typing", "NewType"): _Pickler._reduce_new_type,
            library_class("matplotlib.cbook", "CallbackRegistry"): _Pickler._reduce_callbacks,
            library_class("polars", "DataFrame"): _Pickler._reduce_polars,
        }.get(kind)
        if own is None and (reduce := reducing.choose(kind)):
            return lambda _, value: reduce(value)
        return own

    def _reduce_module(self, module: types.ModuleType) -> Any:
        _check_is_not_ours(module.__name__)
        return (import_module, (module.__name__,)) if module.__name__ in sys.modules else NotImplemented

    def _reduce_class(self, kind: type) -> Any:
        _check_is_not_ours(kind.__module__)
        reduced = super().reducer_override(kind)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, content, _, _, fill = reduced
        if kind.__module__ == "__main__":
            definition = kind.__qualname__, digest_of_definition(kind), kind.__bases__
            make, arguments = rebuilding.make_class, (_CONTEXT, *definition, make, arguments)
        return make, arguments, (fill, content, sorted(vars(kind))), None, None, rebuilding.fill_class

    def _reduce_function(self, function: types.FunctionType) -> Any:
        scope: Any = function.__globals__
        _check_is_not_ours(scope.get("__name__"))
        if is_importable(function):
            return NotImplemented
        if scope is not self._pickling.namespace:
            if getattr(sys.modules.get(scope.get("__name__")), "__dict__", None) is not scope:
                return super().reducer_override(function)
            scope = function.__globals__["__name__"]
        attributes = {f"__{name}__": getattr(function, f"__{name}__") for name in _FUNCTION_ATTRIBUTES}
        arguments = function.__code__, scope, function.__closure__
        return rebuilding.make_function, arguments, attributes, None, None, rebuilding.set_attributes

    def _reduce_code(self, code: types.CodeType) -> Any:
        self._pickled.has_code = True
        lines = linecache.getlines(code.co_filename) if code.co_filename in linecache.cache else []
        # Later versions of marshal write different bytes for the same code, as its reference counts change.
        return rebuilding.make_code, (
            marshal.dumps(code, 2),
            lines[code.co_firstlineno - 1 : _last_line(code)],
        )

    def _reduce_cell(self, cell: Any) -> Any:
        try:
            content = {"cell_contents": cell.cell_contents}
        except ValueError:
            content = {}
        return rebuilding.make_cell, (), content, None, None, rebuilding.set_attributes

    def _reduce_cached_function(self, function: Any) -> Any:
        if is_importable(function):
            return NotImplemented
        return rebuilding.make_cached, (function.__wrapped__, *function.cache_parameters().values())

    def _reduce_cached_property(self, member: Any) -> Any:
        """Before Python 3.12 it holds a lock."""
        return functools.cached_property, (member.func,), {"attrname": member.attrname}

    def _reduce_error(self, error: BaseException) -> Any:
        """Pickle would call `__init__` with `args`, which need not be what it takes."""
        return copyreg.__newobj__, (type(error), *error.args), vars(error)  # type: ignore[attr-defined]

    def _reduce_match(self, match: Any) -> Any:
        """Matching again at the same place gives the same groups."""
        where = match.string, match.start(), match.endpos
        for method in (match.re.match, match.re.fullmatch):
            if (again := method(*where)) and again.regs == match.regs:
                return method, where
        return NotImplemented

    def _reduce_new_type(self, new_type: Any) -> Any:
        if is_importable(new_type):
            return NotImplemented
        return type(new_type), (new_type.__name__, new_type.__supertype__), vars(new_type)

    def _reduce_callbacks(self, registry: Any) -> Any:
        """Matplotlib advances a counter when it is pickled, so a figure would never seem unchanged."""
        reduced = registry.__reduce_ex__(5)
        if isinstance(count := reduced[2].get("_cid_gen"), int):
            registry._cid_gen = itertools.count(count)
        return reduced

    def _reduce_file(self, file: Any) -> Any:
        for name in ("stdin", "stdout", "stderr"):
            if file is getattr(sys, name):
                return getattr, (sys, name)
        if type(file) in open_files.PLAIN and file.closed and isinstance(getattr(file, "mode", None), str):
            return rebuilding.make_closed_file, (file.name, file.mode)
        if type(file) not in open_files.PLAIN or self._pickling.is_saved:
            raise Refusal(open_files.OPEN_FILE)
        self._pickled.files.append(described := open_files.describe(file, self._pickling.root))
        return rebuilding.reopen_file, (_CONTEXT, *described)

    def _reduce_handle(self, handle: Any) -> Any:
        watchdog.step_deadline = math.inf
        described = self._pickling.describe(handle)
        self._pickled.handles.append(handle)
        self._pickled.losses += described.losses
        description = connections.for_pickle(described, self._pickling.root)
        return rebuilding.reconnect, (_CONTEXT, id(handle), description, described.losses)

    def _reduce_block(self, block: Any) -> Any:
        """pandas copies shared columns before it writes to them. Unpickled, it would not know them for shared."""
        make, (values, *rest) = block.__reduce__()
        if not hasattr(block, "refs") or block.refs.has_reference():
            values = values.view() if is_a(values, library_class("numpy", "ndarray")) else values.copy()
            self._unshared.add(id(values))
        return make, (values, *rest)

    def _reduce_polars(self, frame: Any) -> Any:
        """Polars' own way would turn the whole frame into bytes at once, and so double its memory."""
        size, types_used = int(frame.estimated_size()), str(frame.dtypes)
        if size < _SLICE_BYTES or "Object" in types_used or "Categorical" in types_used:
            return reducing.with_attributes(frame)
        rows = math.ceil(len(frame) * _SLICE_BYTES / size)
        slices = (functools.partial(_as_arrow, each) for each in frame.iter_slices(rows))
        buffers = [self._pickled.defer(make, _SLICE_BYTES) for make in slices]
        return reducing.with_attributes(frame, (rebuilding.make_polars_frame, (buffers,)))

    def _reduce_array(self, array: Any) -> Any:
        if array.dtype.hasobject or not array.nbytes:
            return NotImplemented
        whole = array
        while type(whole.base) is type(array):
            whole = whole.base
        if is_a(whole.base, (mmap.mmap, library_class("numpy", "memmap"))):
            raise Refusal(open_files.OPEN_FILE)
        if (
            whole is not array
            and id(array) not in self._unshared
            and whole.flags.forc
            and not whole.dtype.hasobject
        ):
            memory = whole
            offset = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
        elif array.flags.forc:
            memory, offset = pickle.PickleBuffer(array.ravel("K").view("u1")), 0
        else:
            return NotImplemented
        layout = array.dtype, array.shape, array.strides, offset
        return rebuilding.make_array, (memory, *layout, array.flags.writeable)


class _RefusingPickler(_Pickler):
    def __init__(self, pickling: Pickling, pickled: Pickled, refused: dict[int, str]) -> None:
        super().__init__(pickling, pickled)
        self._refused = refused

    def persistent_id(self, value: Any) -> None:
        """Unlike `reducer_override`, this is called for lists and dictionaries too."""
        if id(value) in self._refused:
            raise Refusal(self._refused[id(value)])


def _as_arrow(frame: Any) -> list[Any]:
    """Short streams, each after its length. Their memory is used again, which is quicker than getting more."""
    blocks = []
    for rows in frame.iter_slices(len(frame) // 20 + 1):
        rows.write_ipc_stream(stream := io.BytesIO())
        blocks += [stream.tell().to_bytes(8, "little"), stream.getvalue()]
    return blocks


def _cleans_up(kind: type) -> bool:
    return isinstance(getattr(kind, "__del__", None), types.FunctionType)


def _has_own_pickling(kind: type) -> bool:
    return any(
        getattr(kind, name, None) is not getattr(object, name, None)
        for name in ("__reduce__", "__reduce_ex__", "__getstate__")
    )


def _check_is_not_ours(module: object) -> None:
    if str(module).startswith("_langcode"):
        raise Refusal("it holds a part of langcode itself")


def _last_line(code: types.CodeType) -> int:
    return max(line or 0 for each in all_code(code) for _, line in dis.findlinestarts(each))
