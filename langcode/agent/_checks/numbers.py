"""Finding the numbers in a prose answer that no output and no question holds."""

import bisect
import re
from collections.abc import Iterable

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)?\.?\d*+(?<=\d)(?:[eE][-+]?\d{1,3}(?!\d))?"
_SCALES = {"%": 0.01, "percent": 0.01, "k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "billion": 1e9}
_STATED = re.compile(
    rf"(?<![\w.])(?=\.?\d)(?P<number>{_NUMBER})(?!\d|\.\d|st\b|nd\b|rd\b|th\b)"
    r"(?: ?(?P<scale>%|(?:percent|k|thousand|m|million|billion)\b))?",
    re.I,
)
_NOT_A_CLAIM = re.compile(
    r"^ *(`{3,}).*?^ *\1|^[ \t>#*]*(?:Step )?\d+[.):]\**(?= +\S)|https?://\S+", re.M | re.S
)
_SHOWN = re.compile(rf"(?=\.?\d){_NUMBER}")
_SLACK = 1 + 1e-9


def unsupported(answer: str, sources: Iterable[str]) -> list[str]:
    """The answer's numbers, as written, that are no number of the sources, even rounded or as a percentage.

    Signs are ignored, since "fell by 3" reports -3. So are the numbers of lists, and those in names and code.
    """
    shown = {text for source in sources for text in _SHOWN.findall(source)}
    # "[1,200]" may be one number or two.
    known = sorted({float(part) for text in shown for part in (text.replace(",", ""), *text.split(","))})

    def is_known(value: float, error: float) -> bool:
        at = bisect.bisect_left(known, value - error * _SLACK)
        return at < len(known) and known[at] <= value + error * _SLACK

    found = []
    for stated in _STATED.finditer(_NOT_A_CLAIM.sub("", answer)):
        digits, _, exponent = stated["number"].replace(",", "").lower().partition("e")
        value = float(f"{digits}e{exponent or 0}")
        error = float(f"0.5e{int(exponent or 0) - len(digits.partition('.')[2])}")
        scales = (1, _SCALES.get((stated["scale"] or "").lower(), 1))
        if not any(is_known(value * scale, error * scale) for scale in scales):
            found.append(stated["number"])
    return list(dict.fromkeys(found))
