"""Pickles variables so that they come back as they were. `rebuilding.py` reads the pickles.

This builds on cloudpickle, and differs from it in five ways:

- A cell's function uses the live namespace after a restore, and not a frozen copy of its globals.
- Annotations, aliases and type parameters stay as lazy as they were (`lazy_types.py`).
- A view of a NumPy array is still a view of that array.
- Large buffers are passed on without being copied.
- An object that owns something outside the process, such as a temporary folder, is refused.
"""

from __future__ import annotations

import contextlib
import copyreg
import dis
import functools
import io
import itertools
import linecache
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
from ..introspection import (
    CACHED_FUNCTION,
    OUTPUT_NAME,
    ModuleObjects,
    is_a,
    is_importable,
    is_module_member,
    library_class,
    package_of,
    provided,
)
from ..reachability import all_code
from ..time_limits import Overdue, time_limits
from ..transfer.wire import Refusal, explain
from . import connections, lazy_types, open_files, rebuilding, reducers
from .rebuilding import digest_of_definition

MAX_BYTES = 16 << 30
MAX_SECONDS = 60
MAX_REDUCE_SECONDS = 2
"""The limit for one object of a cell's class. Libraries' objects are exempt, as one may hold gigabytes."""
_MAX_STREAM_BYTES = 2 << 30
"""The limit for the pickle itself, without its large buffers. It has to be built in memory."""
_LARGE_BYTES = 1 << 17
"""A string or buffer of this size is not copied into the pickle. It is more than a frame of the pickle protocol."""
_SLICE_BYTES = 40 << 20
"""The size of one slice of a large Polars frame. A block this large goes back to the system once it is freed."""
_MAX_TRIAL_BYTES = 256 << 20
_TRUSTED = {
    "builtins", "abc", "collections", "datetime", "decimal", "enum", "functools", "pathlib", "re", "types", "typing",
    "numpy", "pandas", "polars", "pyarrow", "scipy", "sklearn", "torch",
}  # fmt: skip
"""Packages whose pickles are known to load, and so need no trial."""
_CONTEXT = object()
"""A placeholder that becomes the `UnpicklingContext` when the pickle is read."""
_FUNCTION_ATTRIBUTES = ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "annotations", "dict")
_NAMED_TYPES = {"TypeAliasType", *lazy_types.PARAMETER_PREFIXES}

# Every pickle starts with these opcodes. They put the namespace, the context and the helpers in the unpickler's
# memo, at the indexes that `_Pickler` gives them in its own memo. So a pickle never names this package, whose
# name in a kernel changes with each version of langcode.
_PREFIX = b"".join(
    pickle.GLOBAL + f"{rebuilding.MODULE}\n{name}\n".encode() + pickle.MEMOIZE + pickle.POP
    for name in ("namespace", "context", *rebuilding.HELPERS)
)
_slow_classes: weakref.WeakSet[type] = weakref.WeakSet()
"""Classes whose pickling has run out of time. They are refused at once from then on."""


class Pickled:
    """A pickle and its large buffers. The buffers are the values' own memory, so use them before any cell runs.

    Attributes:
        parts: The pickle, and then each buffer. A part is a list of blocks of bytes, or a function that returns
            one.
        has_code: Whether the pickle has bytecode, which only this version of Python can run.
        files: The open files that were found in the values.
        handles: The database handles that were found in the values.
        losses: What those handles would lack in a new kernel.
        kinds: The classes of the pickled objects, apart from plain built-in ones such as `int` and `list`.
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
        """Return a placeholder for a buffer of about `size` bytes, which `make` produces only when it is to be sent."""
        self._count(size)
        self._deferred[id(token := bytearray(1))] = make
        return pickle.PickleBuffer(token)

    def write(self, data: Any) -> None:
        """Take the pickler's output. A large string gets its own block, so it is always cut into the same pieces."""
        view, stream = pickle.PickleBuffer(data).raw(), self.parts[0]
        if len(view) >= _LARGE_BYTES:
            stream += [view, bytearray()]
        else:
            stream[-1] += view
            self._stream_bytes += len(view)
        self._count(len(view))

    def add_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Keep a large buffer as a part of its own. For a small one, return True to have it put in the pickle."""
        view = buffer.raw()
        if make := self._deferred.pop(id(view.obj), None):
            self.parts.append(make)
            return False
        if len(view) < _LARGE_BYTES:
            return True
        self.parts.append([view])
        self._count(len(view))
        return False

    def needs_trial_load(self) -> bool:
        """Whether the pickle might fail to load, and can be test-loaded cheaply and without side effects."""
        packages = set(map(package_of, self.kinds))
        leaves_traces = "matplotlib" in packages or any(
            map(_has_finalizer, self.kinds)
        )  # pyplot registers each figure that is unpickled, and a `__del__` would run on the trial's objects.
        is_doubtful = bool(packages - _TRUSTED - {"__main__"}) or any(
            _has_own_pickling(kind) or hasattr(kind, "__setstate__")
            for kind in self.kinds
            if kind.__module__ == "__main__"
        )
        is_cheap = self._bytes <= _MAX_TRIAL_BYTES and not any(map(callable, self.parts))
        return is_doubtful and is_cheap and not leaves_traces and not self.handles

    def _count(self, size: int) -> None:
        self._bytes += size
        time_limits.step_deadline = math.inf
        if self._bytes > MAX_BYTES or self._stream_bytes > _MAX_STREAM_BYTES:
            raise Refusal(
                f"it takes over {MAX_BYTES >> 30} GiB, or {_MAX_STREAM_BYTES >> 30} GiB in small objects"
            )


class VariablePickler:
    """Pickles values from one namespace. It caches what it learns of modules, so make a new one after any cell.

    Attributes:
        root: The session's folder.
        is_saved: Whether the pickles are for a saved state. Open files are then refused, since anything may
            happen to them before the load. Values that might not load are unpickled once, so that `save` can
            report them.
        describe: Returns what to pickle in the place of a database handle.
    """

    def __init__(self, namespace: dict[str, Any], root: str, *, is_saved: bool = False) -> None:
        self.namespace, self.root, self.is_saved = namespace, root, is_saved
        self.describe: Callable[[Any], connections.DescribedHandle] = connections.last_described
        self.module_objects = ModuleObjects()
        self.provided = {
            id(value): name for name, value in provided(namespace).items() if not OUTPUT_NAME.fullmatch(name)
        }

    def dump(self, value: Any, refused: dict[int, str] | None = None) -> Pickled:
        """Pickle a value, or raise `Refusal` with the reason why it cannot be copied.

        `refused` maps the ids of objects that the value must not hold to the reason to give.
        """
        pickled = Pickled()
        pickler = _Pickler(self, pickled) if refused is None else _RefusingPickler(self, pickled, refused)
        try:
            with time_limits.limit(MAX_SECONDS):
                pickler.dump(value)
                if self.is_saved and pickled.needs_trial_load():
                    self._try_loading(pickled)
        except Overdue:
            if time.monotonic() > time_limits.step_deadline:
                _slow_classes.add(pickler.latest)
                raise _too_slow_refusal(pickler.latest) from None
            raise Refusal(f"copying it takes more than {MAX_SECONDS} s") from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A user's `__reduce__` may even raise SystemExit.
            is_deep = RecursionError in (type(error), type(error.__cause__))
            raise Refusal("it is nested too deeply" if is_deep else reason_for(error)) from None
        return pickled

    def _try_loading(self, pickled: Pickled) -> None:
        time_limits.step_deadline = math.inf
        stream, *buffers = (bytearray().join(part) for part in pickled.parts)
        try:
            rebuilding.load(
                [bytes(stream)], buffers, rebuilding.UnpicklingContext(self.root, "trial"), as_cell=True
            )
        except Exception as error:
            raise Refusal(could_not_rebuild(error)) from None

    def dump_variables(self, names: list[str]) -> tuple[list[str], Pickled, dict[str, str]]:
        """Pickle a group's variables as one list, leaving out those that cannot be pickled.

        Returns:
            The names of the variables in the list, the pickle, and the reason for each variable that was left
            out.
        """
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
    """Describe an error in one short line, even if its `__str__` fails."""
    try:
        return " ".join(explain(error).split())[:300].encode(errors="replace").decode()
    except Exception:
        return type(error).__name__


def could_not_rebuild(error: BaseException) -> str:
    """Return the reason to report for a variable whose unpickling raised this error."""
    return str(error) if isinstance(error, Refusal) else f"it could not be rebuilt ({reason_for(error)})"


def _too_slow_refusal(kind: type) -> Refusal:
    return Refusal(f"pickling a {kind.__name__} takes more than {MAX_REDUCE_SECONDS} s")


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Writes one pickle. Each `_reduce_*` method returns what `__reduce__` would, for one kind of object."""

    def __init__(self, owner: VariablePickler, pickled: Pickled) -> None:
        super().__init__(pickled, protocol=5, buffer_callback=pickled.add_buffer)
        known = (owner.namespace, _CONTEXT, *rebuilding.HELPERS.values())
        self.memo = {id(each): (index, each) for index, each in enumerate(known)}
        self._owner, self._pickled = owner, pickled
        self._reducers: dict[type, Any] = {}
        self._unshared: set[int] = set()
        self._alias_parameters: dict[int, tuple[Any, int]] = {}
        self.latest: type = object

    def reducer_override(self, value: Any) -> Any:
        kind = self.latest = type(value)
        is_from_cell = kind.__module__ == "__main__"
        time_limits.step_deadline = time.monotonic() + MAX_REDUCE_SECONDS if is_from_cell else math.inf
        if name := self._owner.provided.get(id(value)):
            return rebuilding.find_provided, (name,)
        if not is_from_cell and (name := self._owner.module_objects.name_of(value)) and not callable(value):
            return getattr, (sys.modules[kind.__module__], name)
        if kind not in self._reducers:
            self._reducers[kind] = self._choose_reducer(kind)
            self._pickled.kinds.add(kind)
        reducer = self._reducers[kind]
        return NotImplemented if reducer is None else reducer(self, value)

    @staticmethod
    def _choose_reducer(kind: type) -> Any:
        """Return the function that reduces a class's instances, or None for the usual way. May raise `Refusal`."""
        if kind in _slow_classes:
            raise _too_slow_refusal(kind)
        if is_handle(kind):
            return _Pickler._reduce_handle
        if issubclass(kind, (io.IOBase, mmap.mmap, library_class("numpy", "memmap"))):
            return None if kind in (io.BytesIO, io.StringIO) else _Pickler._reduce_file
        if kind is weakref.finalize or (_has_finalizer(kind) and not _has_own_pickling(kind)):
            raise Refusal("it cleans something up when it is deleted, which a copy would do too")
        if kind is memoryview:
            raise Refusal("it holds a memoryview")
        if issubclass(kind, type):
            return _Pickler._reduce_class
        if issubclass(kind, library_class("pandas._libs.internals", "Block")):
            return _Pickler._reduce_block
        if issubclass(kind, BaseException) and kind.__module__ == "__main__":
            return _Pickler._reduce_error if kind.__reduce__ is BaseException.__reduce__ else None
        if package_of(kind) in ("typing", "typing_extensions") and kind.__name__ in _NAMED_TYPES:
            return _Pickler._reduce_named_type
        own = {
            types.FunctionType: _Pickler._reduce_function,
            types.CodeType: _Pickler._reduce_code,
            types.CellType: _Pickler._reduce_cell,
            types.ModuleType: _Pickler._reduce_module,
            CACHED_FUNCTION: _Pickler._reduce_cached_function,
            functools.cached_property: _Pickler._reduce_cached_property,
            library_class("numpy", "ndarray"): _Pickler._reduce_array,
            re.Match: _Pickler._reduce_match,
            library_class("typing", "NewType"): _Pickler._reduce_new_type,
            library_class("builtins", "sentinel"): _Pickler._reduce_sentinel,
            library_class("annotationlib", "ForwardRef"): _Pickler._reduce_forward_reference,
            library_class("matplotlib.cbook", "CallbackRegistry"): _Pickler._reduce_callbacks,
            library_class("polars", "DataFrame"): _Pickler._reduce_polars,
        }.get(kind)
        if own is None and (reduce := reducers.choose(kind)):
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
        if type(kind).__name__ == "_TypedDictMeta":
            if name := self._owner.module_objects.name_of(
                kind
            ):  # The hidden base class of every `TypedDict`.
                return getattr, (sys.modules[type(kind).__module__], name)
            # Before Python 3.12, a subclass gives `dict` as its base, which the metaclass would refuse.
            bases = tuple(base for base in arguments[2] if base is not dict)
            arguments = (*arguments[:2], bases, *arguments[3:])
        lazy_types.add_class_annotations(kind, arguments, content[0])
        if kind.__module__ == "__main__":
            definition = kind.__qualname__, digest_of_definition(kind), kind.__bases__
            make, arguments = rebuilding.make_class, (_CONTEXT, *definition, make, arguments)
        return make, arguments, (fill, content, sorted(vars(kind))), None, None, rebuilding.fill_class

    def _reduce_function(self, function: types.FunctionType) -> Any:
        _check_is_not_ours(function.__globals__.get("__name__"))
        if is_importable(function):
            return NotImplemented
        return lazy_types.reduce_function(function, self._reduce_plain_function)

    def _reduce_plain_function(self, function: types.FunctionType) -> Any:
        scope = self._scope_of(function.__globals__)
        if type(scope) is not str and scope is not self._owner.namespace:
            return self._dynamic_function_reduce(function)
        attributes = {f"__{name}__": getattr(function, f"__{name}__") for name in _FUNCTION_ATTRIBUTES}
        arguments = function.__code__, scope, function.__closure__
        return rebuilding.make_function, arguments, attributes, None, None, rebuilding.set_attributes

    def _scope_of(self, scope: dict[str, Any]) -> Any:
        """Return what to pickle for some globals: a module's name if they are that module's, or else themselves."""
        name: Any = scope.get("__name__")
        is_module = getattr(sys.modules.get(name), "__dict__", None) is scope
        return name if is_module and scope is not self._owner.namespace else scope

    def _reduce_named_type(self, value: Any) -> Any:
        if id(value) in self._alias_parameters:
            return lazy_types.find_parameter, self._alias_parameters[id(value)]
        if is_module_member(value):
            return NotImplemented
        for position, parameter in enumerate(lazy_types.own_parameters(value)):
            self._alias_parameters[id(parameter)] = value, position
        return lazy_types.reduce_type(value, self._scope_of)

    def _reduce_forward_reference(self, reference: Any) -> Any:
        return lazy_types.reduce_forward_reference(reference, self._scope_of)

    def _reduce_sentinel(self, sentinel: Any) -> Any:
        if is_module_member(sentinel):
            return NotImplemented
        options = {} if repr(sentinel) == sentinel.__name__ else {"repr": repr(sentinel)}
        arguments = type(sentinel), sentinel.__module__, (sentinel.__name__,), options, None
        return lazy_types.make_in_module, arguments

    def _reduce_code(self, code: types.CodeType) -> Any:
        self._pickled.has_code = True
        lines = linecache.getlines(code.co_filename) if code.co_filename in linecache.cache else []
        return rebuilding.make_code, (
            rebuilding.marshal_code(code),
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
        """Leave out the lock that a `cached_property` has before Python 3.12."""
        return functools.cached_property, (member.func,), {"attrname": member.attrname}

    def _reduce_error(self, error: BaseException) -> Any:
        """Rebuild an exception without calling `__init__`, whose parameters need not match the exception's `args`."""
        return copyreg.__newobj__, (type(error), *error.args), vars(error)  # type: ignore[attr-defined]

    def _reduce_match(self, match: Any) -> Any:
        """Rebuild a `re.Match` by matching again at the same place, if that gives the same groups."""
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
        """Undo matplotlib's advancing of a counter on pickling, which would make a figure differ in every copy."""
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
        if type(file) not in open_files.PLAIN or self._owner.is_saved:
            raise Refusal(open_files.OPEN_FILE)
        self._pickled.files.append(described := open_files.describe(file, self._owner.root))
        return rebuilding.reopen_file, (_CONTEXT, *described)

    def _reduce_handle(self, handle: Any) -> Any:
        time_limits.step_deadline = math.inf
        described = self._owner.describe(handle)
        self._pickled.handles.append(handle)
        self._pickled.losses += described.losses
        description = connections.for_pickle(described, self._owner.root)
        return rebuilding.reconnect, (_CONTEXT, id(handle), description, described.losses)

    def _reduce_block(self, block: Any) -> Any:
        """Give a pandas block its own copy of any data that it shares with other frames.

        pandas copies shared data before writing to it, but after unpickling it would not know that the data is
        shared.
        """
        make, (values, *rest) = block.__reduce__()
        if not hasattr(block, "refs") or block.refs.has_reference():
            values = values.view() if is_a(values, library_class("numpy", "ndarray")) else values.copy()
            self._unshared.add(id(values))
        return make, (values, *rest)

    def _reduce_polars(self, frame: Any) -> Any:
        """Pickle a large Polars frame in slices. Polars would turn it into bytes all at once, doubling its memory."""
        size, types_used = int(frame.estimated_size()), str(frame.dtypes)
        if size < _SLICE_BYTES or "Object" in types_used or "Categorical" in types_used:
            return reducers.with_attributes(frame)
        rows = math.ceil(len(frame) * _SLICE_BYTES / size)
        slices = (functools.partial(_as_arrow, each) for each in frame.iter_slices(rows))
        buffers = [self._pickled.defer(make, _SLICE_BYTES) for make in slices]
        return reducers.with_attributes(frame, (rebuilding.make_polars_frame, (buffers,)))

    def _reduce_array(self, array: Any) -> Any:
        """Pickle a NumPy array as a layout over memory: its own, or that of the array that it is a view of."""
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
    """A pickler that raises `Refusal` when it meets one of some given objects."""

    def __init__(self, owner: VariablePickler, pickled: Pickled, refused: dict[int, str]) -> None:
        super().__init__(owner, pickled)
        self._refused = refused

    def persistent_id(self, value: Any) -> None:
        """Check an object. Unlike `reducer_override`, this hook is called for lists and dictionaries too."""
        if id(value) in self._refused:
            raise Refusal(self._refused[id(value)])


def _as_arrow(frame: Any) -> list[Any]:
    """Write a Polars frame as about twenty Arrow streams, each preceded by its length.

    The allocator reuses the memory of short streams, which is faster than getting new memory for one long stream.
    """
    blocks = []
    for rows in frame.iter_slices(len(frame) // 20 + 1):
        rows.write_ipc_stream(stream := io.BytesIO())
        blocks += [stream.tell().to_bytes(8, "little"), stream.getvalue()]
    return blocks


def _has_finalizer(kind: type) -> bool:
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
