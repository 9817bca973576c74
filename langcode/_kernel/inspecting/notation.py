"""Recognising numbers and dates that are written as text, and which readings of them fit.

"80,5" has a decimal comma and "1,200.5" a decimal point, but "1,200" fits both. So does "04.03.2024" fit both
orders of day and month. A column's other values often settle it. Where they do not, both readings are given.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

_PLAIN = re.compile(r"\s*[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)\s*", re.A | re.I)
_SPACES = " \xa0\u202f\u2009"
_GROUPING = f"{_SPACES}'\u2019"
_UNITS = "$€£¥₹%"
_MINUS = "\u2212"
_DECORATED = re.compile(
    rf"(?P<before>[-+({_MINUS}{_UNITS}{_SPACES}]{{0,4}})"
    rf"(?P<digits>[.,]?[0-9](?:[0-9.,{_GROUPING}]{{0,40}}[0-9])?(?:[eE][-+]?[0-9]+)?)"
    rf"(?P<after>[-){_UNITS}{_SPACES}]{{0,4}})"
)
_SIGNS = ("", "+", "-", _MINUS, "()")
_DIGITS = {
    # Groups of two digits are India's: 12,34,567.
    ".": re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([,{_GROUPING}]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})(\.\d+)?([eE].+)?"
    ),
    ",": re.compile(rf"(\d*|[1-9]\d{{0,2}}([.{_GROUPING}]\d{{3}})+)(,\d+)?([eE].+)?"),
}
"""How the digits of a number may be written, for each decimal mark."""

_DATE = re.compile(
    r"\s*(\d{4}-\d\d\b|\d{1,4}([-/.])\d\d?\2\d{1,4}(?![.\d])|(\d\d?[ -])?[A-Z][a-z]{2,8}[ -]\d\d?,? ?\d{2,4}\b"
    r"|\d\d?[ -][A-Z][a-z]{2}[ -]\d\d\b)"
)
_YEAR_LAST = re.compile(r"\s*(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b")


def is_plain_number(text: str) -> bool:
    """Whether pandas reads the text as a number without being told how."""
    return bool(_PLAIN.fullmatch(text))


def is_number(text: str) -> bool:
    """Whether the text is a number in any notation, such as "1.234,5", "$12" or "(80)"."""
    return is_plain_number(text) or bool(decimal_marks(text))


def is_date(text: str) -> bool:
    """Whether the text begins with a date."""
    return bool(_DATE.match(text))


def decimal_marks(text: str) -> str:
    """Return the decimal marks with which the text is a number: ".", ",", both or neither."""
    parts = _DECORATED.fullmatch(text.strip())
    if parts is None or _sign(parts) not in _SIGNS:
        return "." if is_plain_number(text) else ""
    return "".join(mark for mark, digits in _DIGITS.items() if digits.fullmatch(parts["digits"]))


def shared_decimal_marks(numbers: Iterable[str]) -> str:
    """Return the decimal marks that fit every one of the numbers."""
    shared = ".,"
    for text in numbers:
        if "," in text or ("." in text and "," in shared):  # No other text can rule a mark out.
            shared = "".join(mark for mark in decimal_marks(text) if mark in shared)
    return shared


def first_with_mark(numbers: Iterable[str]) -> str:
    """Return the first of the numbers that has a point or a comma, or else an empty string."""
    return next((text for text in numbers if "." in text or "," in text), "")


def to_number(text: str, decimal: str) -> float | None:
    """Read the text with this decimal mark. None if it is no number with that mark."""
    parts = _DECORATED.fullmatch(text.strip())
    if parts is None or decimal not in decimal_marks(text):
        return None
    size = float(re.sub(rf"[^-+\deE{decimal}]", "", parts["digits"]).replace(",", "."))
    return size if _sign(parts) in ("", "+") else -size


def _sign(parts: re.Match[str]) -> str:
    return re.sub(f"[{_UNITS}{_SPACES}]", "", parts["before"] + parts["after"])


def conversion_advice(numbers: Sequence[str], *, is_all_text: bool) -> str:
    """Say which replacements turn these numbers into plain ones, or why none would. Empty if none are needed.

    Args:
        numbers: Texts for which `is_number` is true.
        is_all_text: Whether their column holds only text. `.str` would turn any real number in it into a gap.
    """
    signs = set("".join(text.strip() for text in numbers))
    units = signs & set(_UNITS)
    if len(units) > 1 or ("%" in units and not (is_all_text and all("%" in text for text in numbers))):
        return "they are not all in one unit"

    def replace(old: str, new: str) -> str:
        if is_all_text:
            return f".str.replace({old!r}, {new!r})"
        return f".replace({f'[{old}]'!r}, {new!r}, regex=True)"

    changes = {**dict.fromkeys(f"{_GROUPING}{_UNITS})", ""), "(": "-", _MINUS: "-"}
    tidy = "".join(replace(old, new) for old, new in changes.items() if old in signs)
    if any(text.rstrip(_UNITS + _SPACES).endswith("-") for text in numbers):
        tidy += r".replace(r'(.+)-\s*$', r'-\1', regex=True)"
    with_point = tidy + (replace(",", "") if "," in signs else "")
    with_comma = tidy + "".join(replace(old, new) for old, new in ((".", ""), (",", ".")) if old in signs)
    marks = shared_decimal_marks(numbers)
    if not marks:
        return "some have a decimal point and some a decimal comma"
    if marks == ",":
        return f"the comma is a decimal point: apply {with_comma} before converting"
    if marks == ".," and (example := first_with_mark(numbers)):
        mark = "comma" if "," in example else "point"
        as_thousands, as_decimal = (with_point, with_comma) if mark == "comma" else (with_comma, with_point)
        return (
            f"two readings fit: if the {mark} separates thousands, apply {as_thousands} before converting; "
            f"if it is a decimal point, apply {as_decimal or 'nothing'}"
        )
    return f"apply {with_point} before converting" if with_point else ""


def date_order(dates: Sequence[str]) -> str:
    """Say whether the day or the month comes first in these dates. Empty if their form leaves no doubt."""
    found = [parts for parts in map(_YEAR_LAST.match, dates) if parts]
    if not found:
        return ""
    is_day_first = any(int(parts[1]) > 12 for parts in found)
    is_month_first = any(int(parts[2]) > 12 for parts in found)
    if (is_day_first and is_month_first) or len(found) < len(dates):
        return "in more than one format"
    if is_month_first:
        return "with the month first"
    if not is_day_first:
        return "that fit two readings: month first, or day first with dayfirst=True"
    if all(len(parts[3]) == 2 for parts in found):
        return "with the day first (parse with dayfirst=True), unless that is the year"
    return "with the day first (parse with dayfirst=True)"
