"""Surveying the variables before some code runs, and saying afterwards what it changed.

A survey is JSON data, so that it can be compared in another kernel. It never holds a string's content.
"""

from __future__ import annotations

import collections
import contextlib
import re
import types
from typing import Any

from ..copying.mentions import REFLECTIVE, words_in
from ..copying.variables import is_a, library_class, listed_variables
from ..copying.watchdog import Overdue, watchdog
from ..workspace.summaries import SHOWN_WHOLE, count, cut
from . import tables
from .fingerprints import Fingerprint

MAX_SECONDS = 20
"""For one variable. After that, only its type and its size are compared."""
_UNITS = {str: "character", bytes: "byte", bytearray: "byte"} | dict.fromkeys(
    (list, tuple, set, frozenset, dict, collections.deque), "item"
)
_TAKES_FIVE = re.compile(r"\.(head|tail|nlargest|nsmallest)\(")

Entry = dict[str, Any]


def survey(namespace: dict[str, Any], code: str) -> dict[str, Any]:
    """The variables that `code` mentions, itself or through functions, are read whole. Others are sampled."""
    variables, entries = listed_variables(namespace), {}
    named: set[str] = set()
    pending = set(words_in(code))
    with watchdog.running():
        while pending:
            if pending & REFLECTIVE - {"__main__"}:
                pending |= variables.keys() - named
            named |= pending
            mentions: set[str] = set()
            for name in pending & variables.keys():
                entries[name] = _entry(variables[name], True, mentions)
            pending = mentions - named
        read_whole = {id(variables[name]): entry for name, entry in entries.items()}
        entries = {
            name: read_whole.get(id(each)) or _entry(each, False, set()) for name, each in variables.items()
        }
    counts = [*re.findall(r"\b\d{1,12}\b", code), *["5"] * bool(_TAKES_FIVE.search(code))]
    return {
        "entries": entries,
        "sources": sorted(named & variables.keys()) if code else None,
        "counts": counts,
    }


def compare(namespace: dict[str, Any], before: dict[str, Any]) -> list[list[Any]]:
    """For each variable that differs from the survey: its name, the kind of change, a summary, and any loss."""
    old, changes = before["entries"], []
    variables = listed_variables(namespace)
    with watchdog.running():
        for name, value in variables.items():
            if name not in old:
                changes.append([name, "added", *_addition(_entry(value, False, set()), before)])
                continue
            entry = _entry(value, old[name]["exact"], set())
            if difference := _difference(old[name], entry):
                changes.append([name, "changed", *difference])
    gone = [name for name in old if name not in variables]
    return changes + [[name, "removed", f"removed ({_describe(old[name])})", False] for name in gone]


def _entry(value: Any, exact: bool, mentions: set[str]) -> Entry:
    entry: Entry = {"type": cut(type(value).__name__, 60), "exact": exact}
    with (
        contextlib.suppress(Exception, Overdue),
        watchdog.limit(MAX_SECONDS),
    ):  # A subclass can break anything.
        entry.update(_outline(value, exact))
        fingerprint = Fingerprint(value, exact=exact)
        entry["checksum"] = fingerprint.checksum
        if fingerprint.columns:
            entry["columns"] = fingerprint.columns
        mentions |= fingerprint.mentions
    return entry


def _outline(value: Any, exact: bool) -> Entry:
    """What may be said of a value. The `repr` of an unknown class may be slow, or show a secret."""
    if table := tables.measure(value, exact=exact):
        return {"table": table}
    if is_a(value, library_class("numpy", "ndarray")):
        return {"shape": f"shape {value.shape} of {cut(str(value.dtype), 40)}"}
    if is_a(value, (library_class("numpy", "number"), library_class("numpy", "bool_"))):
        return {"shown": str(value)}
    if type(value) in (*SHOWN_WHOLE, bool) or type(value).__name__ in ("datetime", "Timestamp", "Timedelta"):
        return {"shown": cut(str(value), 60)} if type(value) is not int or value.bit_length() < 200 else {}
    if is_a(value, (type, types.FunctionType)):
        return {"type": "class" if is_a(value, type) else "function"}
    for kind, unit in _UNITS.items():
        if is_a(value, kind):
            return {"length": kind.__len__(value), "unit": unit}  # type: ignore[attr-defined]
    return {}


def _describe(entry: Entry) -> str:
    if "table" in entry:
        rows = count(entry["table"]["rows"], "row")
        return f"{entry['type']} of {rows if entry['type'] == 'Series' else tables.describe(entry['table'])}"
    if "length" in entry:
        return f"{entry['type']} of {count(entry['length'], entry['unit'])}"
    return str(f"array, {entry['shape']}" if "shape" in entry else entry.get("shown", entry["type"]))


def _addition(entry: Entry, before: dict[str, Any]) -> tuple[str, bool]:
    """A new table is held against the one that it most likely came from: the smallest that it could have."""
    summary, table = _describe(entry), entry.get("table")
    names = before["entries"] if before["sources"] is None else before["sources"]
    measures = {name: before["entries"][name].get("table") for name in names}
    sources = {
        name: each for name, each in measures.items() if table and each and tables.is_derived(each, table)
    }
    if table and sources:
        name = min(sources, key=lambda name: sources[name]["rows"])
        is_asked_for = 0 < table["rows"] < sources[name]["rows"] and str(table["rows"]) in before["counts"]
        if not is_asked_for and (lost := tables.loss(sources[name], table)):
            return f"{summary} (from `{name}`: {lost})", True
    return summary, False


def _difference(old: Entry, new: Entry) -> tuple[str, bool] | None:
    is_same = "checksum" not in old or "checksum" not in new or old["checksum"] == new["checksum"]
    if "table" in old and "table" in new and old["type"] == new["type"]:
        was, now = old.get("columns", {}), new.get("columns", {})
        rewritten = [name for name in now if was.get(name, now[name]) != now[name]]
        phrases = tables.differences(old["table"], new["table"], rewritten)
        if is_same and not phrases:
            return None
        return ", ".join(phrases) or "labels or values changed", bool(tables.loss(old["table"], new["table"]))
    if (
        old["type"] == new["type"]
        and old.get("length") != new.get("length")
        and "length" in old.keys() & new.keys()
    ):
        return f"{old['length']:,} → {count(new['length'], new['unit'])}", False
    if _describe(old) != _describe(new):
        return f"{_describe(old)} → {_describe(new)}", "table" in old and new.get("shown") == "None"
    if old["type"] != new["type"]:
        return f"{old['type']} → {new['type']}", False
    return None if is_same else (f"{_describe(new)}, changed", False)
