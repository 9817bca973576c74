"""Counting the candidates' values for `returns=`, and telling the caller where they differ."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from langcode._support.text import clip
from langcode.agent._checks.returns import as_text
from langcode.agent._records import Attempt, has_value

_TOLERANCE = 1e-9
"""Floats this close, relative to their size, are one value. Summing in another order changes the last digits."""
_VALUE_CHARS = 300


def tally(candidates: Sequence[Attempt]) -> list[list[Attempt]]:
    """Group the candidates that gave a value by that value. The winner is the first of the first group.

    Larger groups come first. Within a group, and between groups of one size, a candidate that no check doubts
    comes before one that is doubted, and then the earlier before the later.
    """
    groups: list[list[Attempt]] = []
    for attempt in sorted(filter(has_value, candidates), key=lambda each: (_doubt(each), each.candidate)):
        if group := next((each for each in groups if is_same_value(each[0].value, attempt.value)), None):
            group.append(attempt)
        else:
            groups.append([attempt])
    return sorted(groups, key=len, reverse=True)


def _doubt(attempt: Attempt) -> tuple[bool, bool]:
    return attempt.failure is not None, bool(attempt.warnings)


def describe_disagreement(winner: Attempt, groups: Sequence[Sequence[Attempt]]) -> list[str]:
    """Return a warning that gives every value with its votes, or no warning if all agree with the winner."""
    if len(groups) < 2 or not has_value(winner):
        return []
    own, *others = sorted(groups, key=lambda group: not any(each is winner for each in group))
    rest = "; ".join(f"{len(each)} gave {clip(as_text(each[0].value), _VALUE_CHARS)}" for each in others)
    return [f"The candidates disagree: {len(own)} of {sum(map(len, groups))} gave this value, but {rest}."]


def is_same_value(first: Any, second: Any) -> bool:
    """Whether two validated values are equal, apart from floats' last digits. NaN equals NaN."""
    first, second = _opened(first), _opened(second)
    match first, second:
        case (bool(), _) | (_, bool()):
            return first is second
        case (float(), int() | float()) | (int(), float()):
            is_nan = first != first and second != second
            with contextlib.suppress(OverflowError):
                return is_nan or math.isclose(first, second, rel_tol=_TOLERANCE)
        case Mapping(), Mapping():
            return first.keys() == second.keys() and all(is_same_value(first[k], second[k]) for k in first)
        case list() | tuple(), list() | tuple():
            return len(first) == len(second) and all(map(is_same_value, first, second))
    # pandas' NA is equal to nothing, and refuses to be a bool.
    return first is second or (first == second) is True


def _opened(value: Any) -> Any:
    """Turn a record, a table or an array into the dicts and lists that it holds, one level deep."""
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if hasattr(value, "iloc"):
        return [*map(list, value.axes), value.to_numpy(dtype=object)]
    if hasattr(value, "iter_columns"):  # A Polars DataFrame.
        return [value.columns, *value.iter_columns()]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.to_list() if hasattr(value, "to_list") else value
