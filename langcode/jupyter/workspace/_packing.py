"""Packing values for a kernel. `kernel/workspace/unpacking.py` opens them."""

import functools
import importlib.util
import pickle
import sys
import types
from dataclasses import dataclass
from typing import Any

from langcode.jupyter.kernel.workspace import codec
from langcode.jupyter.kernel.workspace.wire import Refusal, check_size, explain

_PROTOCOL = 5
"""The newest that Python 3.9 reads."""


@dataclass(frozen=True)
class Packed:
    form: str
    parts: list[Any]


@functools.cache
def reads_arrow() -> bool:
    return importlib.util.find_spec("pyarrow") is not None


def as_pickle(value: Any) -> Packed:
    import cloudpickle

    parts: list[Any] = []
    form = "pickle"

    def keep(part: bytes | pickle.PickleBuffer) -> None:
        """Large buffers come as they are, so an array is not copied."""
        parts.append(part.raw() if isinstance(part, pickle.PickleBuffer) else part)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            nonlocal form
            if isinstance(item, types.CodeType):
                form = sys.implementation.cache_tag
            return super().reducer_override(item)

    try:
        Pickler(types.SimpleNamespace(write=keep), _PROTOCOL).dump(value)
    except Exception as error:
        raise Refusal(f"it does not pickle ({explain(error)})") from error
    check_size(sum(map(len, parts)))
    return Packed(form, parts)


def as_data(value: Any) -> Packed:
    """For a kernel that cannot load the pickle, as when its NumPy or pandas is of another version."""
    return Packed("data", codec.encode(value))
