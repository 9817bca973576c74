"""Surveys the variables before some code runs, and reads them again afterwards. `differences.py` compares the two.

A survey is JSON data, so it can be compared in another kernel. It never contains the text of a string variable.
"""

from __future__ import annotations

import collections
import contextlib
import math
import re
import sys
import time
import types
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

from ..databases import duckdb, finding
from ..introspection import is_a, is_import, library_class, provided, user_variables
from ..reachability import EVERYTHING, REFLECTIVE, ValueSearch, inert_arguments, search_reachable, words_in
from ..tables import columns_of, is_polars, is_table, table_classes
from ..time_limits import Overdue, time_limits
from ..transfer.summaries import SHOWN_WHOLE, cut
from . import database_contents, differences, large_arrays, tables
from .differences import Entry, Reading, VariableComparison
from .fingerprints import QUICK_VALUES, Fingerprint, LeaveOut, Place
from .large_arrays import ArrayWatch, Pieces

MAX_SECONDS = 20
"""How long one request may read values in full. Later values are sampled, and so are not known to be unchanged."""
_SAMPLE_SECONDS = 2
_UNITS = {str: "character", bytes: "byte", bytearray: "byte"} | dict.fromkeys(
    (list, tuple, set, frozenset, dict, collections.deque), "item"
)
_DEFAULTS_TO_FIVE_ROWS = re.compile(r"\.(head|tail|nlargest|nsmallest)\(")
"""Calls that ask for five rows without the code containing the number."""

_NOT_LISTED = re.compile(r"_+|__\w+__")


@inert_arguments
def survey(namespace: dict[str, Any], code: str, has_checkpoint: bool = False) -> Reading:
    """Record the variables as they are before `code` runs.

    The variables that the code mentions, directly or through functions, are read in full, and the others are
    sampled. If `code` is empty, every variable is read in full.

    `has_checkpoint` says that an exact checkpoint has these same values, and can be asked by `finish`. Large arrays
    are then not read yet.
    """
    variables, entries = _compared(namespace), {}
    watch = ArrayWatch() if has_checkpoint else None
    deadline = time.monotonic() + MAX_SECONDS
    with time_limits.enforced():
        searches, words = search_reachable(namespace, code or EVERYTHING, _is_searched_for)
        reached = _reached(variables, searches)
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
                    read_whole[id(variables[name])] = _first_entry(variables[name], deadline, mentions, watch)
            pending = mentions - named
        for name, value in variables.items():
            entries[name] = {**(read_whole.get(id(value)) or _sampled(value)), "reached": name in reached}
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
        "watch": watch and watch.name,
    }


@inert_arguments
def compare(namespace: dict[str, Any], before: Reading) -> VariableComparison:
    """Compare the variables with a survey that was taken `before`."""
    old, variables = before["entries"], _compared(namespace)
    watch, deadline = ArrayWatch.end(before["watch"]), time.monotonic() + MAX_SECONDS
    with time_limits.enforced():
        holders = (name for name, value in variables.items() if _may_hold_database(old.get(name), value))
        handles = {name: _handles(ValueSearch(variables[name], _is_searched_for)) for name in holders}
        contents = _summarise_databases(handles, with_default=before["default"] is not None)
        entries: dict[str, Entry] = {}
        read_whole: dict[tuple[int, int], Entry] = {}
        for name, value in variables.items():
            if name in old and old[name]["exact"]:
                if (key := (old[name]["id"], id(value))) not in read_whole:
                    read_whole[key] = _second_entry(value, deadline, old[name], watch)
                entry = read_whole[key]
            elif name in old:
                entry = _sampled(value)
            else:  # What a new table has lost is worth a longer count.
                entry = _sampled(value, max_values=tables.COUNTED_VALUES)
            entries[name] = {**entry, "databases": contents.get(name, [])}
        value = None  # `_held_by` counts references, and this one would mislead it.
        after: Reading = {"entries": entries, "default": contents.get(""), "overlaps": []}
        for name, columns in differences.counts_needed(before, after).items():
            # An untouched table still has the old counts, so its checkpoint need not be asked.
            if _is_untouched(old[name], entries.get(name, {})):
                with _trying_until(deadline):
                    tables.count_missing(old[name]["table"], variables[name], columns)
        after["overlaps"] = _overlaps(namespace, before, after)
    return differences.between(before, after)


@inert_arguments
def finish(namespace: dict[str, Any], before: Reading, after: Reading) -> VariableComparison:
    """In a fork of the survey's checkpoint, settle what `compare` left `unfinished`, which is `after`."""
    old, deadline = before["entries"], time.monotonic() + MAX_SECONDS
    needed = differences.counts_needed(before, after)
    # A table's counts may be needed for another's sake, even if it has been removed.
    names = [name for name in old if name in needed or after["entries"].get(name, {}).get("pieces")]
    with time_limits.enforced():
        for name in names:
            if name not in namespace or id(namespace[name]) != old[name]["id"]:
                continue
            with _trying_until(deadline):
                if (new := after["entries"].get(name, {})).get("pieces"):
                    new["rewritten"] = _rewritten(namespace[name], old[name], new["pieces"])
                    del new["pieces"]
                if name in needed:
                    tables.count_missing(old[name]["table"], namespace[name], needed[name])
    return differences.between(before, after)


def sample(namespace: dict[str, Any], names: Container[str] | None) -> dict[str, Entry]:
    """Record these variables, or all of them, from samples. A connection's entry has its database's tables."""
    variables = {
        name: value for name, value in _compared(namespace).items() if names is None or name in names
    }
    handles = {name: [value] for name, value in variables.items() if finding.is_connection(type(value))}
    contents = _summarise_databases(handles, with_default=False)
    return {
        name: {**_sampled(value), "reached": False, "databases": contents.get(name, [])}
        for name, value in variables.items()
    }


def reached_by(namespace: dict[str, Any], code: str) -> set[str]:
    """Return the names of the variables that `code` can reach. If it is empty, those are all of them."""
    if not code:
        return set(_compared(namespace))
    return _reached(_compared(namespace), search_reachable(namespace, code, _is_searched_for)[0])


def _reached(variables: dict[str, Any], searches: dict[str, ValueSearch]) -> set[str]:
    seen = [each.seen for each in searches.values()]
    return {name for name, value in variables.items() if any(id(value) in ids for ids in seen)} | {*searches}


@contextlib.contextmanager
def _trying_until(deadline: float) -> Iterator[None]:
    """Wrap work that settles a doubt. If it fails or takes too long, the doubt stays, and is listed as unknown."""
    with contextlib.suppress(Overdue, Exception), time_limits.limit(deadline - time.monotonic()):
        yield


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


def _overlaps(namespace: dict[str, Any], before: Reading, after: Reading) -> list[tuple[str, str, bool]]:
    """Find the sampled variables that hold one that may have been edited, or that share memory with it."""
    old, new, found = before["entries"], after["entries"], differences.between(before, after)
    listed, unknown = {row[0] for row in found["changes"]}, {row[0] for row in found["unknown"]}
    kept = [name for name in new if name in old and old[name]["id"] == new[name]["id"]]
    edited = [name for name in kept if name in listed or new[name].get("pieces")]
    sampled = [name for name in new if name not in listed and name not in unknown and new[name]["is_sample"]]
    if not edited or not sampled:
        return []
    held = _held_by(namespace, edited, sampled)
    return [
        (name, other, (name, other) in held)
        for name in sampled
        for other in edited
        if (name, other) in held or _share_memory(namespace[name], namespace[other])
    ]


def _sampled(value: Any, mentions: set[str] | None = None, max_values: int = QUICK_VALUES) -> Entry:
    """Record a value from a sample of it. `max_values` is as in `tables.measure`.

    The names that the value's functions mention are added to `mentions`.
    """
    entry = _bare_entry(value, exact=False)
    try:
        with time_limits.limit(_SAMPLE_SECONDS):
            entry.update(_outline(value, max_values))
            fingerprint = Fingerprint(value, exact=False)
    except Overdue:
        return {**entry, "why_unsure": "reading it takes too long"}
    except Exception:  # A user's subclass can break any operation.
        return {**entry, "why_unsure": "reading it failed"}
    if mentions is not None:
        mentions |= fingerprint.mentions
    return {**entry, **_checksums(fingerprint)}


def _in_full(
    value: Any, deadline: float, read: Callable[[], Entry], mentions: set[str] | None = None
) -> Entry:
    """Record a value with `read` if that meets the deadline, and otherwise from a sample."""
    if (seconds := deadline - time.monotonic()) > 0:
        entry = _bare_entry(value, exact=True)
        try:
            with time_limits.limit(seconds):
                return {**entry, **read()}
        except Overdue:
            pass
        except Exception:
            return {**entry, "why_unsure": "reading it failed"}
    return _sampled(value, mentions)


def _first_entry(value: Any, deadline: float, mentions: set[str], watch: ArrayWatch | None) -> Entry:
    """Record a value in full, apart from the large arrays that the watch takes on."""

    def read() -> Entry:
        fingerprint = Fingerprint(value, exact=True, leave_out=watch.leave_out if watch else None)
        mentions.update(fingerprint.mentions)
        left_out = [(place, large_arrays.layout_of(array)) for place, array in fingerprint.left_out.items()]
        outline = _outline(value, uncounted=_columns_at(fingerprint.left_out))
        return {**outline, **_checksums(fingerprint), "left_out": left_out}

    return _in_full(value, deadline, read, mentions)


def _second_entry(value: Any, deadline: float, old: Entry, watch: ArrayWatch | None) -> Entry:
    """Record a value in full, but of the arrays that `old` left out, read only what may have been written."""

    def read() -> Entry:
        fingerprint = Fingerprint(value, exact=True, leave_out=_as_in(old))
        entry, layouts = _checksums(fingerprint), {tuple(place): layout for place, layout in old["left_out"]}
        # Where the rest of a value or a column differs already, its arrays need not be read.
        alike = {
            place: array for place, array in fingerprint.left_out.items() if _is_alike(old, entry, place)
        }
        found = [large_arrays.read_again(place, alike[place], layouts[place], watch) for place in alike]
        entry["pieces"] = [pieces for pieces in found if pieces["rows"]]
        uncounted = _columns_at(alike) - _may_have_lost_values(value, entry["pieces"])
        return {**_outline(value, uncounted=uncounted), **entry}

    return _in_full(value, deadline, read)


def _rewritten(value: Any, old: Entry, found: list[Pieces]) -> list[Any]:
    """Return the places at which the checkpoint's value differs from the pieces that were read after the code."""
    arrays = Fingerprint(value, exact=True, leave_out=_as_in(old)).left_out
    return [each["place"] for each in found if large_arrays.differs(arrays[tuple(each["place"])], each)]


def _as_in(old: Entry) -> LeaveOut | None:
    """Leave out the arrays at the same places as an earlier entry did, so that the checksums can be compared."""
    places = {tuple(place) for place, _ in old["left_out"]}
    return (lambda place, _: place in places) if places else None


def _is_alike(old: Entry, new: Entry, place: Place) -> bool:
    """Whether the checksum of the value is the same, or in a table that of the column or aspect with this place."""
    if place[0] in ("columns", "aspects"):
        return bool(old[place[0]][place[1]] == new[place[0]][place[1]])
    return bool(old["checksum"] == new["checksum"])


def _is_untouched(old: Entry, new: Entry) -> bool:
    return new.get("pieces") == [] and old["checksum"] == new["checksum"]


def _columns_at(places: Iterable[Sequence[Any]]) -> set[str]:
    return {place[1] for place in places if place[0] == "columns"}


def _may_have_lost_values(value: Any, found: list[Pieces]) -> set[str]:
    """Return the columns in which so much may have been written that their missing values must be counted."""
    rows: Counter[str] = Counter()
    for pieces in found:
        for name in _columns_at([pieces["place"]]):
            rows[name] += sum(stop - start for start, stop, _ in pieces["rows"])
    columns = columns_of(value) if rows else {}
    return {name for name in rows if tables.may_have_lost_values(columns[name], rows[name])}


def _bare_entry(value: Any, *, exact: bool) -> Entry:
    kind = cut(type(value).__name__, 60)
    return {
        "type": kind,
        "id": id(value),
        "exact": exact,
        "is_sample": False,
        "why_unsure": "",
        "left_out": [],
    }


def _checksums(fingerprint: Fingerprint) -> Entry:
    parts = {"columns": fingerprint.columns, "aspects": fingerprint.aspects} if fingerprint.aspects else {}
    doubts = {"is_sample": fingerprint.is_sample, "why_unsure": fingerprint.why_unsure}
    return {"checksum": fingerprint.checksum, **parts, **doubts}


def _outline(value: Any, max_values: float = math.inf, uncounted: Container[str] = ()) -> Entry:
    """Return what can safely be shown of a value. `repr` is never used, as it may be slow or reveal a secret."""
    if table := tables.measure(value, max_values=max_values, uncounted=uncounted):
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


def _is_array_or_table(kind: type) -> bool:
    """Whether a class is that of a NumPy array or of a table."""
    return issubclass(kind, (library_class("numpy", "ndarray"), *table_classes()))


def _held_by(namespace: dict[str, Any], changed: list[str], sampled: list[str]) -> set[tuple[str, str]]:
    """Return the pairs of a `sampled` variable and a `changed` variable whose value it contains.

    Searching is slow, so it is done only if a changed value has more references than the namespace accounts for.
    """
    known = Counter(map(id, [*namespace.values(), *provided(namespace).values()]))
    probe = {"": object()}
    own = sys.getrefcount(probe[""]) - 1
    shared = [name for name in changed if sys.getrefcount(namespace[name]) - own > known[id(namespace[name])]]
    if not shared:
        return set()
    searches = ((name, ValueSearch(namespace[name], _is_array_or_table).seen) for name in sampled)
    return {(name, other) for name, seen in searches for other in shared if id(namespace[other]) in seen}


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
