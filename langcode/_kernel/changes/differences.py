"""Says in words how two readings of the variables differ. `variables.py` takes the readings."""

from __future__ import annotations

from typing import Any, TypedDict

from ..databases import finding
from ..transfer.summaries import count
from . import database_contents, tables

_NEEDS_CHECKPOINT = "its earlier content is in a checkpoint that could not be read"

Entry = dict[str, Any]
"""What a reading records of one variable, as JSON data.

- `type` and `id`: the name of the value's class, and the value's id. `variables._outline` adds a description.
- `checksum`, `is_sample`, `why_unsure`, `columns` and `aspects`: as in `Fingerprint`.
- `exact`: whether the value was to be read in full.
- `reached`: whether the code could reach the variable.
- `databases`: the `Contents` of the databases that it holds, if the code could reach it.

A value with large arrays (`large_arrays.py`) has more:

- `left_out`, in the first reading: the place and the layout of each array that is not in the checksums.
- `pieces`, in the second: the `Pieces` that have yet to be compared with the checkpoint.
- `rewritten`, once they have been: the places of the arrays that differ.
"""

Reading = dict[str, Any]
"""The variables at one moment, as JSON data.

- `entries`: an `Entry` for each variable.
- `default`: the contents of DuckDB's default database, if the code may use it.
- `sources` and `counts`, in the first reading: the variables that the code mentions, and the numbers in it.
- `watch`, in the first: the name of its `ArrayWatch`, if it has one.
- `overlaps`, in the second: rows of a sampled variable, one that may have been edited, and whether the first holds the
  second. If it does not, the two share memory.
"""


class VariableComparison(TypedDict):
    """How the variables differ from a survey.

    Attributes:
        changes: For each change, the variable's name, the kind of change, a summary, and whether data was lost.
        unknown: The name of each variable that the code could reach and that cannot be compared, with the reason.
        unfinished: The second reading, if the checkpoint can settle some of `unknown`. Otherwise None.
    """

    changes: list[list[Any]]
    unknown: list[list[str]]
    unfinished: Reading | None


def between(before: Reading, after: Reading) -> VariableComparison:
    """List the differences between two readings."""
    old, new = before["entries"], after["entries"]
    changes: list[list[Any]] = []
    unknown: dict[str, str] = {}
    for name, entry in new.items():
        if name not in old:
            changes.append([name, "added", *_addition(entry, before)])
        elif difference := _difference(old[name], entry):
            changes.append([name, "changed", *difference])
        elif _may_differ(old[name], entry) and (why_unsure := _why_unsure(old[name], entry)):
            unknown[name] = why_unsure
    _add_overlaps(after, changes, unknown)
    unsettled = [*(name for name in new if new[name].get("pieces")), *counts_needed(before, after)]
    unknown.update(dict.fromkeys(unsettled, _NEEDS_CHECKPOINT))
    if before["default"] is not None:
        summary, loses_data, why_unsure = database_contents.difference(before["default"], after["default"])
        if summary:
            changes.append([finding.DEFAULT, "changed", summary, loses_data])
        elif why_unsure:
            unknown[finding.DEFAULT] = why_unsure
    changes += [
        [name, "removed", f"removed ({_describe(old[name])})", False] for name in old if name not in new
    ]
    return {
        "changes": changes,
        "unknown": [[name, reason] for name, reason in unknown.items()],
        "unfinished": after if unsettled else None,
    }


def counts_needed(before: Reading, after: Reading) -> dict[str, set[str]]:
    """For each table of the first reading, the columns whose missing values must be counted to tell what was lost."""
    old, needed = before["entries"], dict[str, set[str]]()
    for name, entry in after["entries"].items():
        source = name if name in old else _source_of(entry, before)
        if source is not None and "table" in entry and "table" in old[source]:
            needed.setdefault(source, set()).update(
                tables.counts_needed(old[source]["table"], entry["table"])
            )
    return {name: columns for name, columns in needed.items() if columns}


def _add_overlaps(after: Reading, changes: list[list[Any]], unknown: dict[str, str]) -> None:
    """Add the sampled variables that were changed through another variable, where the sample missed the change.

    One that holds the changed object goes in `changes`. One that only shares memory with it goes in `unknown`.
    """
    changed = {change[0] for change in changes}
    overlaps = [row for row in after["overlaps"] if row[1] in changed]
    holders = dict.fromkeys(name for name, _, holds_it in overlaps if holds_it)
    changes += [[name, "changed", f"{_describe(after['entries'][name])}, changed", False] for name in holders]
    for name, other, _ in overlaps:
        if name not in holders:
            unknown[name] = f"only a sample of it was read, and it shares memory with `{other}`"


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


def _describe(entry: Entry) -> str:
    if "table" in entry:
        rows = count(entry["table"]["rows"], "row")
        return f"{entry['type']} of {rows if entry['type'] == 'Series' else tables.describe(entry['table'])}"
    if "length" in entry:
        return f"{entry['type']} of {count(entry['length'], entry['unit'])}"
    return str(f"array, {entry['shape']}" if "shape" in entry else entry.get("shown", entry["type"]))


def _source_of(entry: Entry, before: Reading) -> str | None:
    """Return the table that a new variable must be compared with, to see whether data was lost in making it.

    If a cell makes `clean` from `orders`, that is `orders`. Of several tables that it could have come from, the
    smallest is used. There is none if the code asks for the new table's row count, as in `head(10)`.
    """
    if not (table := entry.get("table")):
        return None
    names = before["entries"] if before["sources"] is None else before["sources"]
    measures = {name: before["entries"][name].get("table") for name in names}
    rows = {name: each["rows"] for name, each in measures.items() if each and tables.is_derived(each, table)}
    if not rows:
        return None
    name: str = min(rows, key=rows.__getitem__)
    is_asked_for = 0 < table["rows"] < rows[name] and str(table["rows"]) in before["counts"]
    return None if is_asked_for else name


def _addition(entry: Entry, before: Reading) -> tuple[str, bool]:
    """Describe a new variable, and say whether data was lost in making it."""
    summary = _describe(entry)
    if held := database_contents.describe(entry["databases"]):
        return f"{summary} with {held}", False
    name = _source_of(entry, before)
    if name is not None and (lost := tables.loss(before["entries"][name]["table"], entry["table"])):
        return f"{summary} (from `{name}`: {lost})", True
    return summary, False


def _differing(old: Entry, new: Entry, part: str) -> list[str]:
    """Return the names of the "columns" or "aspects" (as `part` says) that both tables have, and that differ."""
    was, now = old.get(part, {}), new.get(part, {})
    rewritten = {place[1] for place in new.get("rewritten", ()) if place[0] == part}
    return [name for name in now if was.get(name, now[name]) != now[name] or name in rewritten]


def _difference(old: Entry, new: Entry) -> tuple[str, bool] | None:
    """Return a summary of how a variable changed and whether it lost data, or None if no change was seen."""
    summary, loses_data, _ = database_contents.difference(old.get("databases", []), new["databases"])
    if summary:
        return summary, loses_data
    is_comparable = "checksum" in old and "checksum" in new and old["exact"] == new["exact"]
    is_same = not is_comparable or (old["checksum"] == new["checksum"] and not new.get("rewritten"))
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
