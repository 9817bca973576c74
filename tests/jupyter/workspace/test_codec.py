"""The data-only format, without a kernel."""

import collections
import dataclasses
import datetime as dt
import enum
import json
import pickle
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from langcode._kernel.transfer import codec
from langcode._kernel.transfer.wire import CHUNK_BYTES, Refusal, chunks

PARIS = ZoneInfo("Europe/Paris")


def through(value, arrow=True):
    return codec.decode(bytearray().join(codec.encode(value, arrow=arrow)))


def forged(tree, data=b""):
    text = json.dumps(tree).encode()
    head = len(text).to_bytes(8, "big") + text
    return bytearray(head + bytes(-len(head) % 64) + data)


scalars = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(st.characters()), st.binary()),
    *(st.decimals(), st.dates(), st.times(), st.timedeltas(), st.uuids(), st.fractions()),
    st.datetimes(timezones=st.sampled_from([None, dt.UTC, PARIS, dt.timezone(dt.timedelta(hours=-3.5))])),
)
keys = st.integers() | st.text() | st.dates() | st.tuples(st.integers(), st.binary())
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@given(values)
def test_plain_data_comes_back_exactly(value):
    assert repr(through(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        *({1, 2}, frozenset("a"), bytearray(b"a"), 1 - 2j, range(1, 10**30, 3), Path("a/b"), "\ud800"),
        *(collections.Counter("abb"), collections.OrderedDict(b=1, a=2), collections.deque([1])),
        *(["json", 1], {"tag": ["bytes", 3]}, [uuid.UUID(int=1)], [Fraction(1, 3)], [Decimal("1.10")] * 2),
        *(np.float32(0.1), np.float64(2), np.int8(-1), np.True_, np.str_("é"), np.str_(""), np.bytes_(b"")),
        *(np.datetime64("2024-01-02"), np.timedelta64(3, "h"), np.complex64(1j)),
        *(pd.NA, pd.NaT, pd.Timestamp("2024-01-01 00:00:00.000000001", tz=PARIS), pd.Timedelta(5)),
        *(pd.Period("2024Q1"), pd.Interval(0, 1.5), pd.Index([1, 2], name="n"), pd.array([1, None])),
        pd.Categorical(["a", "b"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_other_values_keep_their_type(value):
    back = through(value)
    assert (type(back), repr(back)) == (type(value), repr(value))


def test_integers_too_long_for_json():
    assert through([10**9000, 1, {"n": -(10**9000)}, [10**9000]]) == [
        10**9000,
        1,
        {"n": -(10**9000)},
        [10**9000],
    ]


def test_subclasses_arrive_as_what_they_extend():
    point = collections.namedtuple("Point", "x y")(1, 2)
    level, colour = enum.IntEnum("Level", "LOW").LOW, enum.Enum("Colour", {"RED": "red"}, type=str).RED
    back = through([point, collections.defaultdict(list, a=[1]), level, colour, {1: 2}.items()])
    assert repr(back) == "[(1, 2), {'a': [1]}, 1, 'red', [(1, 2)]]"


def test_dateutil_zones():
    moment = dt.datetime(2024, 7, 1, tzinfo=dateutil.tz.gettz("Europe/Paris"))
    assert through(moment) == moment
    assert through(moment.astimezone(dateutil.tz.tzoffset(None, 60))) == moment


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24).reshape(2, 3, 4).T,
        np.arange(10.0)[::-3],
        np.zeros((0, 3)),
        np.array(7, ">i2"),
        np.array(["a", "éé"]),
        *([np.array(["a", "éé"], "T")] if hasattr(np.dtypes, "StringDType") else []),
        np.array(["2024-01-01", "NaT"], "M8[s]"),
        np.array([(1, [2.0, 3.0])], [("a", "i1"), ("b", "f8", 2)]),
        np.array([[1, "a"], [None, (1, 2)]], object),
        np.ma.masked_less([1, 5], 2),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_arrays(array):
    _, back = through([b"odd", array])
    assert (type(back), back.dtype, back.shape, repr(back)) == (
        type(array),
        array.dtype,
        array.shape,
        repr(array),
    )
    assert back.flags.writeable and back.flags.aligned


def every_dtype():
    days = pd.date_range("2024-03-30", periods=3)
    frame = pd.DataFrame(
        {
            "int": np.array([1, 2, 3], "u2"),
            "float": [0.1, np.nan, np.inf],
            "bool": [True, False, True],
            "str": ["é", None, ""],
            "string": pd.array(["a", None, "c"], "string"),
            "objects": pd.array(["a", None, "c"], object),
            "mixed": [1, "a", {"k": [Decimal("1.0")]}],
            "dates": days.date,
            "naive": days.as_unit("s"),
            "zoned": days.tz_localize(PARIS).insert(1, pd.NaT)[:3],
            "spans": days - days[0],
            "period": days.to_period("M"),
            "cut": pd.cut([1, 5, np.nan], [0, 2, 9]),
            "interval": pd.interval_range(0, 3),
            "category": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
            "Int": pd.array([2**62 + 1, None, 3], "Int64"),
            "Float": pd.array([0.5, None, 3], "Float32"),
            "boolean": pd.array([True, None, False]),
            "sparse": pd.arrays.SparseArray([0, 0, 1]),
            "arrow": pd.array([1, None, 3], "int32[pyarrow]"),
            "arrow bool": pd.array([True, None, False], "bool[pyarrow]"),
            "arrow list": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
        }
    )
    frame.attrs["unit"] = "kg"
    return frame


@pytest.mark.parametrize("arrow", [True, False])
@pytest.mark.parametrize(
    "shape",
    [
        lambda frame: frame,
        lambda frame: frame[1:],
        lambda frame: frame[:0],
        lambda frame: frame[[]],
        lambda frame: pd.concat([frame, frame]),
        lambda frame: frame[["int", "int", "str"]],
        lambda frame: frame.set_index(["category", "zoned"]),
        lambda frame: frame.set_index("objects"),
        lambda frame: frame.set_index(pd.date_range("2024-01-01", periods=3, freq="ME", tz="UTC")),
        lambda frame: frame.groupby("bool")[["int", "float"]].agg(["sum", "max"]),
        lambda frame: frame[["int", "Int"]].describe().T,
    ],
)
def test_frames_keep_their_types(shape, arrow):
    frame = shape(every_dtype())
    back = through(frame, arrow)
    pd.testing.assert_frame_equal(back, frame, check_exact=True, check_index_type=True)
    assert back.attrs == frame.attrs
    for _, column in frame.items():
        pd.testing.assert_series_equal(through(column, arrow), column, check_exact=True)


def test_a_frame_can_be_changed():
    back = through(pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}))
    back.loc[0] = 5, "z"
    assert back.to_dict("list") == {"a": [5, 2], "b": ["z", "y"]}


def test_the_head_of_a_frame_does_not_bring_the_rest():
    frame = pd.DataFrame({"text": ["some words"] * 50_000})
    assert sum(map(len, codec.encode(frame.head(), arrow=True))) < 2000


def test_what_is_not_data_is_named():
    cycle = []
    cycle += [cycle, cycle]
    for value, reason in [
        ({"a": [len]}, "builtin_function_or_method is not data"),
        (pd.DataFrame({"a": [dataclasses.make_dataclass("Row", [])()]}), "Row is not data"),
        (cycle, "contains itself"),
    ]:
        with pytest.raises(Refusal, match=reason):
            codec.encode(value)


COLUMN = ["numpy", ["|u1", [1], 1]]
NO_NAME, NO_ATTRS = ["json", [None]], ["dict", ["json", []], ["json", []]]


@pytest.mark.parametrize(
    "message",
    [
        bytearray(),
        bytearray(pickle.dumps([1])),
        forged(["pickle", 8], bytes(8)),
        forged(["bytes", 10**15]),
        forged(["bytes", -1]),
        forged(["ndarray", ["|O", [1], 8]], b"A" * 8),
        forged(["ndarray", ["<f8", [10**12], 8]], bytes(8)),
        forged(["ndarray", ["|V0", [10**12], 0]]),
        forged(["series", COLUMN, ["range", NO_NAME, [0, 10**12, 1]], None, NO_ATTRS], b"1"),
        forged(["datetime", "2024-01-01", "../../etc/passwd", 0]),
        bytearray((200_000).to_bytes(8, "big") + b"[" * 200_000),
    ],
    ids=range(11),
)
def test_a_malformed_message_is_refused(message):
    with pytest.raises(Refusal, match="cannot be read"):
        codec.decode(message)


def test_arrow_offsets_are_checked():
    texts = pd.Series(["abc", "defgh"], dtype="string[pyarrow]")
    message = bytearray().join(codec.encode(texts, arrow=True))
    offsets = np.array([0, 3, 8]).tobytes()
    assert offsets in message
    with pytest.raises(Refusal, match="cannot be read"):
        codec.decode(message.replace(offsets, np.array([0, 1 << 40, 8]).tobytes()))


@pytest.mark.parametrize(
    "sizes", [[], [0], [CHUNK_BYTES], [1, CHUNK_BYTES], [CHUNK_BYTES, 0, 2 * CHUNK_BYTES]]
)
def test_only_the_last_chunk_is_short(sizes):
    parts = [bytes([number]) * size for number, size in enumerate(sizes)]
    *whole, (last, more) = chunks(parts)
    assert all((len(chunk), follows) == (CHUNK_BYTES, True) for chunk, follows in whole) and not more
    assert b"".join(chunk for chunk, _ in whole) + last == b"".join(parts)
