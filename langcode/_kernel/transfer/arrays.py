"""Encodes NumPy and pandas values for `codec.py`, column by column.

Arrow's own stream format is not used: it would need pyarrow on both sides, and it cannot hold a column of mixed types
or two columns of one name.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any, Protocol

from .wire import Refusal


class NodeWriter(Protocol):
    """What this module uses of `codec.Writer`."""

    arrow: bool

    def buffer(self, data: Any) -> int: ...
    def node(self, value: Any) -> Any: ...
    def items(self, values: Iterable[Any]) -> list[Any]: ...
    def zone(self, zone: Any, moment: Any = None) -> Any: ...


class NodeReader(Protocol):
    """What this module uses of `codec.Reader`."""

    def buffer(self, size: int) -> memoryview: ...
    def value(self, node: Any) -> Any: ...
    def items(self, node: list[Any]) -> list[Any]: ...
    def zone(self, node: Any) -> Any: ...


class _Library:
    """Stands for a module, and imports it at first use, since the host or the kernel may not have it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


np, pd, pa = _Library("numpy"), _Library("pandas"), _Library("pyarrow")

_MASKED = {"b": "BooleanArray", "i": "IntegerArray", "u": "IntegerArray", "f": "FloatingArray"}


def write(out: NodeWriter, value: Any) -> list[Any] | None:
    """Return the node for a NumPy or pandas value, or None for any other value."""
    if type(value).__module__ in ("builtins", "datetime", "decimal"):
        return None
    if "numpy" in sys.modules:
        if isinstance(value, np.generic):
            return ["numpy scalar", _write_ndarray(out, np.array(value))]
        if isinstance(value, np.ndarray):
            node = _write_ndarray(out, np.asarray(value))
            if type(value) is not np.ndarray and np.ma.isMaskedArray(value):
                return ["masked array", node, _write_ndarray(out, np.ma.getmaskarray(value))]
            return ["ndarray", node]
    return _write_pandas(out, value) if "pandas" in sys.modules else None


def _write_pandas(out: NodeWriter, value: Any) -> list[Any] | None:
    if isinstance(value, pd.DataFrame):
        columns = [_write_column(out, column) for _, column in value.items()]
        axes = _write_index(out, value.index), _write_index(out, value.columns)
        return ["frame", columns, *axes, out.node(value.attrs)]
    if isinstance(value, pd.Series):
        column, index = _write_column(out, value), _write_index(out, value.index)
        return ["series", column, index, out.node(value.name), out.node(value.attrs)]
    if isinstance(value, pd.Index):
        return ["index", _write_index(out, value)]
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return ["pandas array", _write_column(out, pd.Series(value))]
    if value is pd.NA or value is pd.NaT:
        return ["missing", value is pd.NA]
    if isinstance(value, pd.Timestamp):
        return ["timestamp", out.node(value.asm8), out.zone(value.tz, value)]
    if isinstance(value, pd.Timedelta):
        return ["duration", out.node(value.asm8)]
    if isinstance(value, pd.Period):
        return ["period", value.ordinal, value.freqstr]
    if isinstance(value, pd.Interval):
        return ["interval", out.items([value.left, value.right, value.closed])]
    return None


def read(source: NodeReader, tag: str, fields: list[Any]) -> Any:
    """Return the value of a node that `write` made. Raises `ValueError` for an unknown tag."""
    first = fields[0]
    if tag == "ndarray":
        return _read_ndarray(source, first)
    if tag == "numpy scalar":
        return _read_ndarray(source, first)[()]
    if tag == "masked array":
        return np.ma.MaskedArray(_read_ndarray(source, first), _read_ndarray(source, fields[1]))
    if tag == "frame":
        columns = [_read_column(source, column) for column in first]
        index = _read_index(source, fields[1])
        rows = pd.RangeIndex(len(index))
        series = {number: _series(column, rows) for number, column in enumerate(columns)}
        frame = pd.DataFrame(series, index=rows, copy=False)
        frame.index, frame.columns = index, _read_index(source, fields[2])
        frame.attrs = _attrs(source, fields)
        return frame
    if tag == "series":
        single = _series(_read_column(source, first), _read_index(source, fields[1]))
        single.name, single.attrs = source.value(fields[2]), _attrs(source, fields)
        return single
    if tag == "index":
        return _read_index(source, first)
    if tag == "pandas array":
        column = _read_column(source, first)
        return pd.array(column, dtype=column.dtype)
    if tag == "missing":
        return pd.NA if first else pd.NaT
    if tag == "timestamp":
        return _in_zone(pd.Timestamp(source.value(first)), source.zone(fields[1]))
    if tag == "duration":
        return pd.Timedelta(source.value(first))
    if tag == "period":
        return pd.Period(ordinal=first, freq=fields[1])
    if tag == "interval":
        return pd.Interval(*source.items(first))
    raise ValueError(f"unknown tag {tag!r}")


def _attrs(source: NodeReader, fields: list[Any]) -> dict[Any, Any]:
    return {**source.value(fields[-1])}


def _series(column: Any, index: Any) -> Any:
    if len(column) != len(index):  # pandas would repeat a single value for as long as the index says.
        raise ValueError("a column and its index differ in length")
    return pd.Series(column, index=index, dtype=column.dtype, copy=False)


def _in_zone(utc: Any, zone: Any) -> Any:
    return utc if zone is None else utc.tz_localize("UTC").tz_convert(zone)


def _write_ndarray(out: NodeWriter, array: Any) -> list[Any]:
    if array.dtype.kind in "OT":
        return [array.dtype.kind, array.shape, out.items(array.ravel().tolist())]
    if array.dtype.hasobject:
        raise Refusal("a structured array with Python objects in it is not data. Make it a DataFrame")
    layout = out.node(np.lib.format.dtype_to_descr(array.dtype))
    return [layout, array.shape, out.buffer(np.ascontiguousarray(array).reshape(-1).view("u1"))]


def _read_ndarray(source: NodeReader, node: list[Any]) -> Any:
    layout, shape, data = node
    if layout in ("O", "T"):
        items = source.items(data)
        flat = np.fromiter(items, object, len(items)).astype(layout, copy=False)
    else:  # frombuffer refuses a dtype that holds pointers.
        dtype = np.lib.format.descr_to_dtype(source.value(layout))
        flat = np.frombuffer(source.buffer(data), dtype)
    return flat.reshape(shape)


def _write_index(out: NodeWriter, index: Any) -> list[Any]:
    names = out.items(index.names)
    if isinstance(index, pd.RangeIndex):
        return ["range", names, [int(index.start), int(index.stop), int(index.step)]]
    if isinstance(index, pd.MultiIndex):
        pairs = zip(index.levels, index.codes)
        return ["levels", names, [[_write_column(out, v), _write_ndarray(out, codes)] for v, codes in pairs]]
    frequency = None
    if isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)):
        frequency = index.freqstr
    return ["labels", names, _write_column(out, index), frequency]


def _read_index(source: NodeReader, node: list[Any]) -> Any:
    tag, names, data = node[0], source.items(node[1]), node[2]
    if tag == "range":
        return pd.RangeIndex(*data, name=names[0])
    if tag == "levels":
        levels, codes = zip(*((_read_labels(source, v), _read_ndarray(source, codes)) for v, codes in data))
        return pd.MultiIndex(levels, codes, names=names)
    index = _read_labels(source, data)
    index.name = names[0]
    if node[3] is not None:
        # The name of a frequency may be incomplete, as with custom holidays, or unknown to this version of pandas.
        with contextlib.suppress(ValueError):
            index.freq = node[3]
    return index


def _read_labels(source: NodeReader, node: list[Any]) -> Any:
    column = _read_column(source, node)
    return pd.Index(column, dtype=column.dtype, tupleize_cols=False)


def _write_column(out: NodeWriter, column: Any) -> list[Any]:
    """Return the node for the values of a Series or an Index."""
    dtype, array = column.dtype, column.array
    if isinstance(dtype, np.dtype):
        return ["numpy", _write_ndarray(out, column.to_numpy())]
    if isinstance(dtype, pd.CategoricalDtype):
        return [
            "category",
            _write_ndarray(out, array.codes),
            _write_column(out, dtype.categories),
            dtype.ordered,
        ]
    if isinstance(dtype, pd.DatetimeTZDtype):
        return ["zoned", _write_ndarray(out, array.tz_convert(None).to_numpy()), out.zone(dtype.tz)]
    if isinstance(dtype, pd.PeriodDtype):
        return ["period", _write_ndarray(out, array.asi8), array.freqstr]
    if isinstance(dtype, pd.IntervalDtype):
        return ["interval", _write_column(out, array.left), _write_column(out, array.right), array.closed]
    if isinstance(dtype, pd.SparseDtype):
        return ["sparse", _write_ndarray(out, array.to_dense()), out.node(dtype.fill_value)]
    if type(array).__name__ in _MASKED.values():
        values = array.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return ["nullable", _write_ndarray(out, values), _write_ndarray(out, array.isna())]
    if isinstance(dtype, pd.StringDtype):
        name = "string" if dtype.na_value is pd.NA else "str"
        if out.arrow and dtype.storage != "python":
            return ["arrow text", _write_arrow(out, array), name]
        return ["text", out.items(array.to_numpy(object, na_value=None).tolist()), name]
    if isinstance(dtype, getattr(pd, "ArrowDtype", ())):
        return ["arrow", _write_arrow(out, array)]
    raise Refusal(f"a column of dtype {dtype} is not data. Convert it with astype()")


def _read_column(source: NodeReader, node: list[Any]) -> Any:
    tag, first = node[:2]
    if tag == "arrow":
        return pd.arrays.ArrowExtensionArray(_read_arrow(source, first))
    if tag in ("text", "arrow text"):
        dtype = pd.api.types.pandas_dtype("string" if node[2] == "string" else "str")
        if isinstance(dtype, np.dtype):  # Before pandas 3, ordinary text is held as objects.
            dtype = np.dtype(object)
        if tag == "text":
            return pd.Series(source.items(first), dtype=dtype).values
        texts = pa.chunked_array([_read_arrow(source, first)])
        return texts.to_numpy() if isinstance(dtype, np.dtype) else dtype.__from_arrow__(texts)
    if tag == "interval":
        return pd.arrays.IntervalArray.from_arrays(
            _read_column(source, first), _read_column(source, node[2]), node[3]
        )
    values = _read_ndarray(source, first)
    if values.ndim != 1:
        raise ValueError("a column is not one-dimensional")
    if tag == "category":
        return pd.Categorical.from_codes(values, _read_labels(source, node[2]), node[3])
    if tag == "zoned":
        return _in_zone(pd.DatetimeIndex(values), source.zone(node[2])).array
    if tag == "period":
        return pd.arrays.PeriodArray(values, dtype=pd.PeriodDtype(node[2]))
    if tag == "sparse":
        return pd.arrays.SparseArray(values, fill_value=source.value(node[2]))
    if tag == "nullable":
        return getattr(pd.arrays, _MASKED[values.dtype.kind])(values, _read_ndarray(source, node[2]))
    return values


def _write_arrow(out: NodeWriter, column: Any) -> list[Any]:
    whole = column.__arrow_array__()
    # Concatenating also copies a slice out of its parent, whose whole buffers would otherwise be sent.
    array = pa.concat_arrays(whole.chunks or [pa.array([], whole.type)])
    schema = out.buffer(pa.schema([("", array.type)]).serialize())
    if not _is_flat(array.type):
        return [schema, None, out.items(array.to_pylist())]
    return [schema, len(array), [None if part is None else out.buffer(part) for part in array.buffers()]]


def _read_arrow(source: NodeReader, node: list[Any]) -> Any:
    schema, length, data = bytes(source.buffer(node[0])), node[1], node[2]
    # Reading an extension type runs its class's code, which in old versions of pyarrow unpickles.
    if b"ARROW:extension" in schema:
        raise ValueError("an Arrow extension type is not data; convert it with astype()")
    kind = pa.ipc.read_schema(pa.py_buffer(schema)).field(0).type
    if "fixed_size" in str(kind):  # Each null would take as much memory as the type says.
        raise ValueError(f"the Arrow type {kind} is not supported; convert it with astype()")
    if length is None or not _is_flat(kind):
        return pa.array(source.items(data), kind)
    buffers = [None if size is None else pa.py_buffer(source.buffer(size)) for size in data]
    array = pa.Array.from_buffers(kind, length, buffers)
    array.validate(full=True)
    return array


def _is_flat(kind: Any) -> bool:
    """Whether an Arrow type has no child arrays, so that its buffers can be sent as they are."""
    texts = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
    return not pa.types.is_null(kind) and (
        pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or kind in texts
    )
