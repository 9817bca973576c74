"""Surveys the variables before some code runs, and says afterwards what the code changed.

A survey is JSON data, so it can be compared in another kernel. It never contains the text of a string variable.
"""

from __future__ import annotations

import collections
import re
import sys
import time
import types
from collections import Counter
from typing import Any, TypedDict

from ..databases import duckdb, finding
from ..introspection import is_a, is_import, library_class, provided, user_variables
from ..reachability import EVERYTHING, REFLECTIVE, ValueSearch, inert_arguments, search_reachable, words_in
from ..tables import is_polars, is_table, table_classes
from ..time_limits import Overdue, time_limits
from ..transfer.summaries import SHOWN_WHOLE, count, cut
from . import database_contents, tables
from .fingerprints import Fingerprint

MAX_SECONDS = 20
"""How long one request may read values in full. Later values are sampled, and so are not known to be unchanged."""
_SAMPLE_SECONDS = 2
_UNITS = {str: "character", bytes: "byte", bytearray: "byte"} | dict.fromkeys(
    (list, tuple, set, frozenset, dict, collections.deque), "item"
)
_DEFAULTS_TO_FIVE_ROWS = re.compile(r"\.(head|tail|nlargest|nsmallest)\(")
"""Calls that ask for five rows without the code containing the number."""

_NOT_LISTED = re.compile(r"_+|__\w+__")

Entry = dict[str, Any]
"""What a survey records of one variable, as JSON data.

- `type` and `id`: the name of the value's class, and the value's id. `_outline` adds a description.
- `checksum`, `is_sample`, `why_unsure`, `columns` and `aspects`: as in `Fingerprint`.
- `exact`: whether the value was to be read in full.
- `reached`: whether the code could reach the variable.
- `databases`: the `Contents` of the databases that it holds, if the code could reach it.
"""


class VariableComparison(TypedDict):
    """How the variables differ from a survey.

    Attributes:
        changes: For each change, the variable's name, the kind of change, a summary, and whether data was lost.
        unknown: The name of each variable that the code could reach and that cannot be compared, with the reason.
    """

    changes: list[list[Any]]
    unknown: list[list[str]]


@inert_arguments
def survey(namespace: dict[str, Any], code: str) -> dict[str, Any]:
    """Record the variables as they are before `code` runs.

    The variables that the code mentions, directly or through functions, are read in full, and the others are
    sampled. If `code` is empty, every variable is read in full.

    Returns:
        `entries` has an `Entry` for each variable. `sources` has the variables that the code mentions, and
        `counts` the numbers in it, both for `_addition`. `default` has the contents of DuckDB's default database,
        if the code may use it.
    """
    variables, entries = _compared(namespace), {}
    deadline = time.monotonic() + MAX_SECONDS
    with time_limits.enforced():
        searches, words = search_reachable(namespace, code or EVERYTHING, _is_searched_for)
        reached = {
            name
            for name, value in variables.items()
            if any(id(value) in each.seen for each in searches.values())
        }
        reached |= searches.keys()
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
            name: _handles(searches.get(name) or ValueSearch(variables[name], _is_searched_for))
            for name in named & variables.keys()
        }
        may_use_default = (
            not code
            or finding.DEFAULT in words
            or any(each.may_use_duckdb_default for each in searches.values())
        )
        contents = _summarise_databases(handles, with_default=may_use_default)
    for name in handles.keys() & contents.keys():
        entries[name]["databases"] = contents[name]
    counts = re.findall(r"\b\d{1,12}\b", code)
    if _DEFAULTS_TO_FIVE_ROWS.search(code):
        counts.append("5")
    return {
        "entries": entries,
        "sources": sorted(named & variables.keys()) if code else None,
        "counts": counts,
        "default": contents.get(""),
    }


@inert_arguments
def compare(namespace: dict[str, Any], before: dict[str, Any]) -> VariableComparison:
    """Compare the variables with a survey that was taken `before`."""
    old, variables = before["entries"], _compared(namespace)
    changes: list[list[Any]] = []
    unknown: dict[str, str] = {}
    deadline = time.monotonic() + MAX_SECONDS
    with time_limits.enforced():
        holders = (name for name, value in variables.items() if _may_hold_database(old.get(name), value))
        handles = {name: _handles(ValueSearch(variables[name], _is_searched_for)) for name in holders}
        contents = _summarise_databases(handles, with_default=before["default"] is not None)
        entries: dict[str, Entry] = {}
        read_whole: dict[int, Entry] = {}
        for name, value in variables.items():
            if name in old and old[name]["exact"]:
                entry = read_whole[id(value)] = read_whole.get(id(value)) or _entry(value, deadline)
            else:
                entry = _entry(value)
            entries[name] = entry = {**entry, "databases": contents.get(name, [])}
            if name not in old:
                changes.append([name, "added", *_addition(entry, before)])
            elif difference := _difference(old[name], entry):
                changes.append([name, "changed", *difference])
            elif _may_differ(old[name], entry) and (why_unsure := _why_unsure(old[name], entry)):
                unknown[name] = why_unsure
        value = None  # `_holders_of` counts references, and this one would mislead it.
        _add_overlaps(namespace, old, entries, changes, unknown)
    if before["default"] is not None:
        summary, loses_data, why_unsure = database_contents.difference(before["default"], contents[""])
        if summary:
            changes.append([finding.DEFAULT, "changed", summary, loses_data])
        elif why_unsure:
            unknown[finding.DEFAULT] = why_unsure
    changes += [
        [name, "removed", f"removed ({_describe(old[name])})", False] for name in old if name not in variables
    ]
    return {"changes": changes, "unknown": [[name, reason] for name, reason in unknown.items()]}


def _compared(namespace: dict[str, Any]) -> dict[str, Any]:
    """Return the variables whose changes are listed: all but imports, `_`, and names such as `__file__`."""
    return {
        name: value
        for name, value in user_variables(namespace).items()
        if not _NOT_LISTED.fullmatch(name) and not is_import(name, value)
    }


def _is_searched_for(kind: type) -> bool:
    return finding.is_connection(kind) or _is_array_or_table(kind)


def _handles(search: ValueSearch) -> list[Any]:
    return [each for each in search.found if finding.is_connection(type(each))]


def _may_hold_database(old: Entry | None, value: Any) -> bool:
    """Whether to search a variable for databases. A new one must itself be a connection, as searching may be slow."""
    return finding.is_connection(type(value)) if old is None else "databases" in old


def _summarise_databases(
    handles: dict[str, list[Any]], *, with_default: bool
) -> dict[str, list[database_contents.Contents]]:
    """Summarise the databases behind each variable's handles.

    DuckDB's default database is listed only under the name "", so that its changes are reported once. It is
    included if `with_default` is set, or if one of the variables holds it.
    """
    kinds = {type(handle) for held in handles.values() for handle in held}
    may_be_held = library_class("duckdb", "DuckDBPyConnection") in kinds
    default = duckdb.default_connection() if with_default or may_be_held else None
    found = finding.databases_of({"": [] if default is None else [default], **handles})
    defaults = found.pop("", [])
    own = {name: [each for each in held if each not in defaults] for name, held in found.items()}
    if with_default or own != found:
        own[""] = defaults
    notes = {each: database_contents.summarise(each) for each in set().union(*own.values())}
    contents = {name: [notes[each] for each in held] for name, held in own.items() if held}
    if with_default and not defaults:
        contents[""] = [database_contents.EMPTY]
    return contents


def _add_overlaps(
    namespace: dict[str, Any],
    old: dict[str, Entry],
    new: dict[str, Entry],
    changes: list[list[Any]],
    unknown: dict[str, str],
) -> None:
    """Add the sampled variables that were changed through another variable, where the sample missed the change.

    One that holds the changed object goes in `changes`. One that only shares memory with it goes in `unknown`.
    """
    listed = {change[0] for change in changes}
    edited = [name for name in new if name in listed and name in old and old[name]["id"] == new[name]["id"]]
    sampled = [name for name in new if name not in listed and name not in unknown and new[name]["is_sample"]]
    if not edited or not sampled:
        return
    holders = _holders_of(namespace, edited, sampled)
    changes += [[name, "changed", f"{_describe(new[name])}, changed", False] for name in holders]
    for name in sampled:
        for other in edited:
            if name not in holders and _share_memory(namespace[name], namespace[other]):
                unknown[name] = f"only a sample of it was read, and it shares memory with `{other}`"


def _entry(value: Any, deadline: float | None = None, mentions: set[str] | None = None) -> Entry:
    """Record one value. It is read in full if a `deadline` is given and can be met, and is otherwise sampled.

    The names that its functions mention are added to `mentions`.
    """
    entry: Entry = {
        "type": cut(type(value).__name__, 60),
        "id": id(value),
        "is_sample": False,
        "why_unsure": "",
    }
    seconds = 0.0 if deadline is None else deadline - time.monotonic()
    entry["exact"] = exact = seconds > 0
    try:
        with time_limits.limit(seconds if exact else _SAMPLE_SECONDS):
            entry.update(_outline(value, exact))
            fingerprint = Fingerprint(value, exact=exact)
    except Overdue:
        return (
            _entry(value, None, mentions) if exact else {**entry, "why_unsure": "reading it takes too long"}
        )
    except Exception:  # A user's subclass can break any operation.
        return {**entry, "why_unsure": "reading it failed"}
    entry.update(
        checksum=fingerprint.checksum, is_sample=fingerprint.is_sample, why_unsure=fingerprint.why_unsure
    )
    if fingerprint.aspects:
        entry.update(columns=fingerprint.columns, aspects=fingerprint.aspects)
    if mentions is not None:
        mentions |= fingerprint.mentions
    return entry


def _may_differ(old: Entry, new: Entry) -> bool:
    """Whether the code could reach a variable's value, or has bound the variable to another object."""
    return bool(old["reached"] or (old["exact"] and old["id"] != new["id"]))


def _why_unsure(old: Entry, new: Entry) -> str:
    """Return why a variable may have changed although no difference was seen, or "" if it surely has not."""
    if old["is_sample"] or new["is_sample"] or old["exact"] != new["exact"]:
        return "only a sample of it could be read"
    return str(
        old["why_unsure"]
        or new["why_unsure"]
        or database_contents.difference(old.get("databases", []), new["databases"])[2]
    )


def _outline(value: Any, exact: bool) -> Entry:
    """Return what can safely be shown of a value. `repr` is never used, as it may be slow or reveal a secret."""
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
    """Describe a new variable, and say whether data was lost in making it.

    If a cell makes `clean` from `orders`, the two tables are compared to see whether rows or values were lost. Of
    several tables that it could have come from, the smallest is used. A row count that the code asks for, as in
    `head(10)`, is no loss.
    """
    summary, table = _describe(entry), entry.get("table")
    if held := database_contents.describe(entry["databases"]):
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
    """Return the names of the "columns" or "aspects" (as `part` says) that both tables have, and that differ."""
    was, now = old.get(part, {}), new.get(part, {})
    return [name for name in now if was.get(name, now[name]) != now[name]]


def _difference(old: Entry, new: Entry) -> tuple[str, bool] | None:
    """Return a summary of how a variable changed and whether it lost data, or None if no change was seen."""
    summary, loses_data, _ = database_contents.difference(old.get("databases", []), new["databases"])
    if summary:
        return summary, loses_data
    is_comparable = "checksum" in old and "checksum" in new and old["exact"] == new["exact"]
    is_same = not is_comparable or old["checksum"] == new["checksum"]
    if (
        is_same
        and old["exact"]
        and old["why_unsure"]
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


def _is_array_or_table(kind: type) -> bool:
    """Whether a class is that of a NumPy array or of a table."""
    return issubclass(kind, (library_class("numpy", "ndarray"), *table_classes()))


def _holders_of(namespace: dict[str, Any], changed: list[str], sampled: list[str]) -> list[str]:
    """Return those of the `sampled` variables that contain the value of a `changed` variable.

    Searching is slow, so it is done only if a changed value has more references than the namespace accounts for.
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
        if not shared.isdisjoint(ValueSearch(namespace[name], _is_array_or_table).seen)
    ]


def _share_memory(one: Any, other: Any) -> bool:
    """Whether writing to one array or pandas table may have written to the other."""
    if is_table(one) and is_table(other) and not _has_writable_views():
        return False
    numpy = sys.modules.get("numpy")
    return numpy is not None and any(
        numpy.may_share_memory(a, b) for a in _arrays(one) for b in _arrays(other)
    )


def _has_writable_views() -> bool:
    """Whether writing to a pandas table can change another. From version 3 on, pandas copies shared data first."""
    return str(getattr(sys.modules.get("pandas"), "__version__", "")).startswith(("1.", "2."))


def _arrays(value: Any) -> list[Any]:
    is_pandas = is_table(value) and not is_polars(value)
    parts = [block.values for block in value._mgr.blocks] if is_pandas else [value]
    return [part for part in parts if is_a(part, library_class("numpy", "ndarray"))]
