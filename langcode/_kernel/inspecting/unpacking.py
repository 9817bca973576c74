"""Noticing a named tuple that is unpacked against its own field names, as in `p_value, _ = pearsonr(x, y)`."""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_STARRED = "*"
_SHORTEST_ABBREVIATION = 3
_MAX_MISTAKES = 5

mistakes: list[str] = []
"""A text for each such unpacking in the last program."""


def target_names(target: ast.AST) -> tuple[str, ...]:
    """Return the names in a target such as `r, p`, or nothing if it does not unpack."""
    parts = target.elts if isinstance(target, (ast.Tuple, ast.List)) else []
    return tuple(
        _STARRED if isinstance(part, ast.Starred) else getattr(part, "id", getattr(part, "attr", "_"))
        for part in parts
    )


def watch(value: Any, names: Sequence[str]) -> Any:
    """Return the value that is about to be unpacked into these names, and note if they are in the wrong order."""
    if type(value) is not tuple and issubclass(type(value), tuple) and len(mistakes) < _MAX_MISTAKES:
        with contextlib.suppress(Exception):  # Watching must never fail the cell.
            if (mistake := _find_mistake(value, names)) and mistake not in mistakes:
                mistakes.append(mistake)
    return value


def watch_first(values: Iterable[Any], names: Sequence[str]) -> Iterator[Any]:
    """Like `watch`, for the first item of a loop."""
    rest = iter(values)
    return itertools.chain((watch(first, names) for first in itertools.islice(rest, 1)), rest)


def _find_mistake(value: Any, names: Sequence[str]) -> str:
    fields = getattr(value, "_fields", None) or value.__match_args__
    targets = list(names)
    if _STARRED in targets:
        at = targets.index(_STARRED)
        targets[at : at + 1] = ["_"] * (len(fields) - len(targets) + 1)
    if len(targets) != len(fields):
        return ""
    # An item may have a second name, as the `statistic` of `pearsonr` is also its `correlation`.
    others = getattr(value, "__dict__", {})
    known_as = [
        [field, *(name for name, other in others.items() if other is item and name not in fields)]
        for field, item in zip(fields, value)
    ]

    def fits(name: str, position: int) -> bool:
        return any(_means(name, field) for field in known_as[position])

    for at, name in enumerate(targets):
        meant = [other for other in range(len(fields)) if fits(name, other)]
        if meant and at not in meant and not any(fits(targets[other], other) for other in meant):
            return (
                f"`{name}` got the `{fields[at]}` of a {type(value).__name__}, not its `{fields[meant[0]]}`. "
                f"The order is `{', '.join(fields)}`. Unpack it in that order, or take `.{fields[meant[0]]}`."
            )
    return ""


def _means(name: str, field: str) -> bool:
    """Whether a variable is named after a field. `p`, `p_val` and `age_p_value` are all named after `pvalue`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    field = field.replace("_", "").lower()
    if words and field in ("".join(words), "".join(words) + "value"):
        return True
    runs = ("".join(words[start:end]) for start, end in itertools.combinations(range(len(words) + 1), 2))
    return any(len(run) >= _SHORTEST_ABBREVIATION and field.startswith(run) for run in runs)
