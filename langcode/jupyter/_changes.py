"""The public description of what cells changed, as data and as a report in text or HTML."""

from __future__ import annotations

import html
from dataclasses import dataclass
from typing import Literal

from langcode._support.text import printable

_LISTED = 30
_SIGNS = {"added": "+", "changed": "~", "removed": "-"}
_COLOURS = {"+": "#2da44e", "~": "#bf8700", "-": "#e5534b"}


@dataclass(frozen=True)
class Change:
    """One variable or file that was added, changed or removed.

    Attributes:
        name: The variable's name, or the file's path relative to the working folder.
        kind: What happened to the variable or file.
        summary: One short line, such as "1,200 → 1,143 rows, column `net` added".
        diff: For a text file, the changed lines as a unified diff.
        loses_data: Whether a table lost a large part of its rows or values.
    """

    name: str
    kind: Literal["added", "changed", "removed"]
    summary: str = ""
    diff: str = ""
    loses_data: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {self.summary or self.kind}"


@dataclass(frozen=True)
class Changes:
    """Everything that some cells changed. `bool` says whether any change was seen, and `str` gives a report.

    Attributes:
        variables: The variables that were added, changed or removed.
        files: The files that were added, changed or removed.
        calls: The exposed functions that were called and are not read-only. Such calls cannot be undone.
        unknown: A sentence for each thing that may have changed unseen, such as a value that cannot be compared.
    """

    variables: tuple[Change, ...] = ()
    files: tuple[Change, ...] = ()
    calls: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.variables or self.files or self.calls)

    def _lines(self) -> list[tuple[str, str]]:
        """Return the report's lines, each after the sign ("+", "~" or "-") that decides its colour, if it has one."""
        lines = []
        for title, changes in (("Variables", self.variables), ("Files", self.files)):
            if changes:
                lines.append(("", title))
            for change in changes[:_LISTED]:
                lines.append(
                    (_SIGNS[change.kind], f"  {_SIGNS[change.kind]} {' '.join(str(change).splitlines())}")
                )
                lines += [(line[:1], f"      {line}") for line in change.diff.splitlines()]
            if len(changes) > _LISTED:
                lines.append(("", f"  and {len(changes) - _LISTED:,} more"))
        if self.calls:
            lines.append(("-", f"Calls that cannot be undone: {', '.join(self.calls)}"))
        if not self:
            lines.append(("", "No change was seen." if self.unknown else "Nothing changed."))
        lines += [("", sentence) for sentence in self.unknown]
        return [(sign, printable(text).encode(errors="backslashreplace").decode()) for sign, text in lines]

    def __str__(self) -> str:
        return "\n".join(text for _, text in self._lines())

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        shown = (
            f'<span style="color: {_COLOURS.get(sign, "inherit")}">{html.escape(text)}</span>'
            for sign, text in self._lines()
        )
        return {"text/plain": str(self), "text/html": "<pre>{}</pre>".format("\n".join(shown))}
