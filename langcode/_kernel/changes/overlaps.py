"""Whether a change to one variable is also a change to another, of which only a sample was read."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

from ..copying.variables import is_a, library_class, provided
from ..databases.reaching import ConnectionSearch
from . import tables


def is_array_or_table(kind: type) -> bool:
    """Whether this is the class of a NumPy array or of a table."""
    return issubclass(kind, (library_class("numpy", "ndarray"), *tables.table_classes()))


def holders(namespace: dict[str, Any], changed: list[str], sampled: list[str]) -> list[str]:
    """Those of the `sampled` variables that hold the very object of one that has `changed`.

    They are searched only for an object that has more references than the namespace explains.
    """
    known = Counter(map(id, [*namespace.values(), *provided(namespace).values()]))
    probe = {"": object()}
    own = sys.getrefcount(probe[""]) - 1
    shared = {
        id(namespace[name])
        for name in changed
        if sys.getrefcount(namespace[name]) - own > known[id(namespace[name])]
    }
    if not shared:
        return []
    return [
        name
        for name in sampled
        if not shared.isdisjoint(ConnectionSearch(namespace[name], is_array_or_table).seen)
    ]


def share_memory(one: Any, other: Any) -> bool:
    """Whether writing to an array or a pandas table may have written to another."""
    if tables.is_table(one) and tables.is_table(other) and not _has_writable_views():
        return False
    numpy = sys.modules.get("numpy")
    return numpy is not None and any(
        numpy.may_share_memory(a, b) for a in _arrays(one) for b in _arrays(other)
    )


def _has_writable_views() -> bool:
    """Since version 3, pandas copies what two tables share before it writes."""
    return str(getattr(sys.modules.get("pandas"), "__version__", "")).startswith(("1.", "2."))


def _arrays(value: Any) -> list[Any]:
    is_pandas = tables.is_table(value) and not tables.is_polars(value)
    parts = [block.values for block in value._mgr.blocks] if is_pandas else [value]
    return [part for part in parts if is_a(part, library_class("numpy", "ndarray"))]
