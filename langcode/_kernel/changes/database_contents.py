"""Summarises what SQLite and DuckDB databases hold, and describes table by table how that has changed."""

from __future__ import annotations

import zlib
from typing import Any

from ..databases.database import Database
from ..transfer.summaries import count, cut
from ..transfer.wire import Refusal

_PHRASES_SHOWN = 8
_MAX_CACHED = 16

Contents = dict[str, Any]
"""A database's summary, as JSON data: its `version`, and its `items` or else `why_unsure` if they were not read.

`items` maps a label such as "table `t`" to a list: a checksum of its definition, its row count, and its rows'
digest.
"""

EMPTY: Contents = {"version": None, "items": {}}

_items_by_version: dict[str, dict[str, list[Any]]] = {}


def summarise(database: Database) -> Contents:
    """Summarise a database. Its rows are read only if it is small, and has changed since they were last read."""
    try:
        if database.is_large():  # DuckDB's version would itself need every row to be read.
            version = database.version() if database.kind == "sqlite" else None
            return {"version": version, "why_unsure": "its database is too large to compare by table"}
        version = database.version()
        items = _items_by_version.get(version or "")
        if items is None:
            items = {
                label: [zlib.crc32(ascii(item.definition).encode()), item.rows, item.digest]
                for label, item in database.contents().items()
            }
    except Refusal as refusal:
        return {"version": None, "why_unsure": str(refusal)}
    if version is not None:
        if len(_items_by_version) >= _MAX_CACHED:
            _items_by_version.clear()
        _items_by_version[version] = items
    return {"version": version, "items": items}


def describe(databases: list[Contents]) -> str:
    """List the tables of some databases, as in "table `t` of 3 rows"."""
    items = [pair for each in databases for pair in each.get("items", {}).items()]
    return _listed([f"{label} of {count(item[1], 'row')}" for label, item in items if item[1] is not None])


def difference(before: list[Contents], after: list[Contents]) -> tuple[str, bool, str]:
    """Compare the databases of one variable at two moments.

    Returns:
        A description of the changes, or "". Whether a table lost more than a third of its rows. And the reason
        why a change cannot be ruled out, or "".
    """
    phrases: list[str] = []
    loses_data, why_unsure = False, ""
    for old, new in zip(before, after):
        if "items" in old and "items" in new:
            phrases += _phrases(old["items"], new["items"])
            for label, (_, rows, _) in old["items"].items():
                left = new["items"].get(label, [0, 0])[1] or 0
                loses_data |= bool(rows) and left < rows * 2 / 3
        elif old["version"] is None or old["version"] != new["version"]:
            why_unsure = old.get("why_unsure") or new["why_unsure"]
    return _listed(phrases), loses_data, why_unsure


def _phrases(old: dict[str, list[Any]], new: dict[str, list[Any]]) -> list[str]:
    phrases = []
    for label in {**old, **new}:
        shown = cut(label, 100)
        if label not in new:
            phrases.append(f"{shown} removed")
        elif label not in old:
            rows = new[label][1]
            phrases.append(f"{shown} added" if rows is None else f"{shown} added ({count(rows, 'row')})")
        elif old[label][1] != new[label][1] and None not in (old[label][1], new[label][1]):
            phrases.append(f"{shown}: {old[label][1]:,} → {count(new[label][1], 'row')}")
        elif old[label][0] != new[label][0]:
            phrases.append(f"{shown} changed" if old[label][1] is None else f"{shown}: definition changed")
        elif old[label] != new[label]:
            phrases.append(f"{shown}: values changed")
    # SQLite's internal tables change along with the user's, so mention them only if nothing else changed.
    return [phrase for phrase in phrases if "`sqlite_" not in phrase] or phrases


def _listed(phrases: list[str]) -> str:
    if len(phrases) > _PHRASES_SHOWN:
        return f"{', '.join(phrases[:_PHRASES_SHOWN])} and {len(phrases) - _PHRASES_SHOWN:,} more"
    return ", ".join(phrases)
