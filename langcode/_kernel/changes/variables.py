"""Surveying the variables before some code runs, and saying afterwards what it changed.

A survey is JSON data, so that it can be compared in another kernel. It never holds a string's content.
"""

from __future__ import annotations

import collections
import re
import time
import types
import typing
from typing import Any

from ..copying.mentions import EVERYTHING, REFLECTIVE, words_in
from ..copying.variables import is_a, library_class, user_variables
from ..copying.watchdog import Overdue, watchdog
from ..databases import duckdb, finding
from ..databases.reaching import ConnectionSearch, reach
from ..transfer.summaries import SHOWN_WHOLE, count, cut
from . import databases, overlaps, tables
from .fingerprints import Fingerprint

MAX_SECONDS = 20
"""For reading values whole, in one request. After that they are sampled, and so are not known to be unchanged."""
_SAMPLE_SECONDS = 2
_UNITS = {str: "character", bytes: "byte", bytearray: "byte"} | dict.fromkeys(
    (list, tuple, set, frozenset, dict, collections.deque), "item"
)
_TAKES_FIVE = re.compile(r"\.(head|tail|nlargest|nsmallest)\(")

_NOT_LISTED = re.compile(r"_+|__\w+__")

Entry = dict[str, Any]
"""JSON data: a variable's `type`, `id` and outline, its `checksum`, whether that is `exact` or `is_sample`, any
`gap` in it, whether the code has `reached` the variable, and if so its `databases`."""


def survey(namespace: dict[str, Any], code: str) -> dict[str, Any]:
    """The variables that `code` mentions, itself or through functions, are read whole. Others are sampled.

    Without any code, every variable may be reached.
    """
    variables, entries = _compared(namespace), {}
    deadline = time.monotonic() + MAX_SECONDS
    with watchdog.running():
        walks, words = reach(namespace, code or EVERYTHING, _is_noted)
        reached = {
            name
            for name, value in variables.items()
            if any(id(value) in each.seen for each in walks.values())
        }
        reached |= walks.keys()
        named: set[str] = set()
        pending = set(words_in(code)) | reached
        read_whole: dict[int, Entry] = {}
        while pending:
            if pending & REFLECTIVE - {"__main__"}:
                pending |= variables.keys() - named
            named |= pending
            mentions: set[str] = set()
            for name in pending & variables.keys():
                if id(variables[name]) not in read_whole:
                    read_whole[id(variables[name])] = _entry(variables[name], deadline, mentions)
            pending = mentions - named
        for name, value in variables.items():
            entries[name] = {**(read_whole.get(id(value)) or _entry(value)), "reached": name in reached}
        handles = {
            name: _handles(walks.get(name) or ConnectionSearch(variables[name], _is_noted))
            for name in named & variables.keys()
        }
        may_use_default = (
            not code or finding.DEFAULT in words or any(each.meets_duckdb for each in walks.values())
        )
        noted = _note_databases(handles, with_default=may_use_default)
    for name in handles.keys() & noted.keys():
        entries[name]["databases"] = noted[name]
    counts = re.findall(r"\b\d{1,12}\b", code)
    if _TAKES_FIVE.search(code):
        counts.append("5")
    return {
        "entries": entries,
        "sources": sorted(named & variables.keys()) if code else None,
        "counts": counts,
        "default": noted.get(""),
    }


def compare(namespace: dict[str, Any], before: dict[str, Any]) -> dict[str, list[list[Any]]]:
    """How the variables differ from the survey.

    Returns:
        The `changes`, each a name, the kind of change, a summary and whether data was lost. And the `unknown`
        variables, which the code could reach and which cannot be compared, each with the reason.
    """
    old, variables = before["entries"], _compared(namespace)
    changes: list[list[Any]] = []
    unknown: dict[str, str] = {}
    deadline = time.monotonic() + MAX_SECONDS
    with watchdog.running():
        holders = (name for name, value in variables.items() if _may_hold_database(old.get(name), value))
        handles = {name: _handles(ConnectionSearch(variables[name], _is_noted)) for name in holders}
        noted = _note_databases(handles, with_default=before["default"] is not None)
        entries: dict[str, Entry] = {}
        read_whole: dict[int, Entry] = {}
        for name, value in variables.items():
            if name in old and old[name]["exact"]:
                entry = read_whole[id(value)] = read_whole.get(id(value)) or _entry(value, deadline)
            else:
                entry = _entry(value)
            entries[name] = entry = {**entry, "databases": noted.get(name, [])}
            if name not in old:
                changes.append([name, "added", *_addition(entry, before)])
            elif difference := _difference(old[name], entry):
                changes.append([name, "changed", *difference])
            elif _may_differ(old[name], entry) and (gap := _gap(old[name], entry)):
                unknown[name] = gap
        value = None  # A reference that `overlaps` could not explain.
        _add_overlaps(namespace, old, entries, changes, unknown)
    if before["default"] is not None:
        summary, loses_data, gap = databases.difference(before["default"], noted[""])
        if summary:
            changes.append([finding.DEFAULT, "changed", summary, loses_data])
        elif gap:
            unknown[finding.DEFAULT] = gap
    changes += [
        [name, "removed", f"removed ({_describe(old[name])})", False] for name in old if name not in variables
    ]
    return {"changes": changes, "unknown": [[name, reason] for name, reason in unknown.items()]}


def _compared(namespace: dict[str, Any]) -> dict[str, Any]:
    """The variables, but for imports, `_` and names such as `__file__`."""
    return {
        name: value
        for name, value in user_variables(namespace).items()
        if not _NOT_LISTED.fullmatch(name)
        and not is_a(value, types.ModuleType)
        and not (name in typing.__all__ and vars(typing).get(name) is value)
    }


def _is_noted(kind: type) -> bool:
    return finding.is_connection(kind) or overlaps.is_array_or_table(kind)


def _handles(walk: ConnectionSearch) -> list[Any]:
    return [each for each in walk.found if finding.is_connection(type(each))]


def _may_hold_database(old: Entry | None, value: Any) -> bool:
    """A new variable is not searched, so that a large one costs nothing more."""
    return finding.is_connection(type(value)) if old is None else "databases" in old


def _note_databases(handles: dict[str, list[Any]], *, with_default: bool) -> dict[str, list[databases.Note]]:
    """By variable. That of `duckdb.sql` is under "" alone, if it is asked for or one of the variables holds it."""
    kinds = {type(handle) for held in handles.values() for handle in held}
    may_be_held = library_class("duckdb", "DuckDBPyConnection") in kinds
    default = duckdb.default_connection() if with_default or may_be_held else None
    found = finding.databases_of({"": [] if default is None else [default], **handles})
    defaults = found.pop("", [])
    own = {name: [each for each in held if each not in defaults] for name, held in found.items()}
    if with_default or own != found:
        own[""] = defaults
    notes = {each: databases.note(each) for each in set().union(*own.values())}
    noted = {name: [notes[each] for each in held] for name, held in own.items() if held}
    if with_default and not defaults:
        noted[""] = [databases.EMPTY]
    return noted


def _add_overlaps(
    namespace: dict[str, Any],
    old: dict[str, Entry],
    new: dict[str, Entry],
    changes: list[list[Any]],
    unknown: dict[str, str],
) -> None:
    """A sampled value changes too when a part of it, or a view of it, is changed under another name."""
    listed = {change[0] for change in changes}
    edited = [name for name in new if name in listed and name in old and old[name]["id"] == new[name]["id"]]
    sampled = [name for name in new if name not in listed and name not in unknown and new[name]["is_sample"]]
    if not edited or not sampled:
        return
    holders = overlaps.holders(namespace, edited, sampled)
    changes += [[name, "changed", f"{_describe(new[name])}, changed", False] for name in holders]
    for name in sampled:
        for other in edited:
            if name not in holders and overlaps.share_memory(namespace[name], namespace[other]):
                unknown[name] = f"only a sample of it was read, and it shares memory with `{other}`"


def _entry(value: Any, deadline: float | None = None, mentions: set[str] | None = None) -> Entry:
    """The value is read whole if there is a `deadline` and that can be met. Otherwise it is sampled."""
    entry: Entry = {"type": cut(type(value).__name__, 60), "id": id(value), "is_sample": False, "gap": ""}
    seconds = 0.0 if deadline is None else deadline - time.monotonic()
    entry["exact"] = exact = seconds > 0
    try:
        with watchdog.limit(seconds if exact else _SAMPLE_SECONDS):
            entry.update(_outline(value, exact))
            fingerprint = Fingerprint(value, exact=exact)
    except Overdue:
        return _entry(value, None, mentions) if exact else {**entry, "gap": "reading it takes too long"}
    except Exception:  # A subclass can break anything.
        return {**entry, "gap": "reading it failed"}
    entry.update(checksum=fingerprint.checksum, is_sample=fingerprint.is_sample, gap=fingerprint.gap)
    if fingerprint.aspects:
        entry.update(columns=fingerprint.columns, aspects=fingerprint.aspects)
    if mentions is not None:
        mentions |= fingerprint.mentions
    return entry


def _may_differ(old: Entry, new: Entry) -> bool:
    """Whether the code could reach a variable's value, or has bound its name to another."""
    return bool(old["reached"] or (old["exact"] and old["id"] != new["id"]))


def _gap(old: Entry, new: Entry) -> str:
    """Why a variable in which no difference was seen may have changed all the same, or ""."""
    if old["is_sample"] or new["is_sample"] or old["exact"] != new["exact"]:
        return "only a sample of it could be read"
    return str(
        old["gap"] or new["gap"] or databases.difference(old.get("databases", []), new["databases"])[2]
    )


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
    if held := databases.describe(entry["databases"]):
        return f"{summary} with {held}", False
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


def _differing(old: Entry, new: Entry, part: str) -> list[str]:
    """The columns, or the aspects, that both tables have and that are not the same."""
    was, now = old.get(part, {}), new.get(part, {})
    return [name for name in now if was.get(name, now[name]) != now[name]]


def _difference(old: Entry, new: Entry) -> tuple[str, bool] | None:
    summary, loses_data, _ = databases.difference(old.get("databases", []), new["databases"])
    if summary:
        return summary, loses_data
    is_comparable = "checksum" in old and "checksum" in new and old["exact"] == new["exact"]
    is_same = not is_comparable or old["checksum"] == new["checksum"]
    if (
        is_same
        and old["exact"]
        and old["gap"]
        and old["id"] != new["id"]
        and _describe(old) == _describe(new)
    ):
        return f"{_describe(new)}, replaced", False
    if "table" in old and "table" in new and old["type"] == new["type"]:
        rewritten = _differing(old, new, "columns") if is_comparable else []
        phrases = tables.differences(old["table"], new["table"], rewritten)
        if is_same and not phrases:
            return None
        if not phrases:
            phrases = [f"{aspect} changed" for aspect in _differing(old, new, "aspects") or ["values"]]
        return ", ".join(phrases), bool(tables.loss(old["table"], new["table"]))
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
