"""The built-in checks that doubt a result although no code failed. Each has the name that `checks=` knows it by.

They are guesses, so none of them fails a run. They only warn the caller and the model.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.text import clip
from langcode.agent._checks.context import CheckContext
from langcode.agent._checks.returns import holds_nan_or_infinity
from langcode.agent._records import Attempt, Solution, has_value
from langcode.agent._source import compared_variables, needed_names, typed_tables

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)?\.?\d*+(?<=\d)(?:[eE][-+]?\d{1,3}(?!\d))?"
_SCALES = {"%": 0.01, "percent": 0.01, "k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "billion": 1e9}
_NUMBER_IN_ANSWER = re.compile(
    rf"(?<![\w.])(?=\.?\d)(?P<number>{_NUMBER})(?!\d|\.\d|st\b|nd\b|rd\b|th\b)"
    r"(?: ?(?P<scale>%|(?:percent|k|thousand|m|million|billion)\b))?",
    re.I,
)
_NUMBER_IN_SOURCE = re.compile(rf"(?=\.?\d){_NUMBER}")
_NOT_A_CLAIM = re.compile(
    r"^ *(`{3,}).*?^ *\1|^[ \t>#*]*(?:Step )?\d+[.):]\**(?= +\S)|https?://\S+", re.M | re.S
)
"""Matches a block of code, the number of a list's item, or a URL."""
_FLOAT_SLACK = 1 + 1e-9
_NUMBERS_TOLD = 10


async def lost_data(attempt: Attempt, context: CheckContext) -> list[str]:
    """Warn if the program lost much of a table's rows or values.

    The kernel names the call that did it, such as `df.dropna()`, if it watched that call. Other losses, such as
    that of `df = df[df.n > 9]`, show only in the changes to the variables.
    """
    assert attempt.solution is not None and attempt.changes is not None
    if calls := await context.findings("lost_data"):
        return calls
    # Only variables that the program read count. Neither `big = df[df.n > 9]` nor loading another table into
    # `df` is a loss.
    needed = needed_names(attempt.solution.source)
    shrunk = [each for each in attempt.changes.variables if each.loses_data and each.name in needed]
    return [f"The cell lost data in {each}." for each in shrunk]


async def typed_table(attempt: Attempt, context: CheckContext) -> list[str]:
    """Warn if the program replaced a real table with sample data, as in `orders = pd.DataFrame({"net": [1, 2]})`."""
    assert attempt.solution is not None and attempt.changes is not None
    typed = typed_tables(attempt.solution.source) - needed_names(attempt.solution.source)
    return [
        f"The code replaced the table `{each.name}` with data that it typed in."
        for each in attempt.changes.variables
        if each.loses_data and each.name in typed
    ]


async def nan_comparison(attempt: Attempt, context: CheckContext) -> list[str]:
    """Warn if the program compared a NaN, as in `p < 0.05`, which gives a believable False and no error."""
    assert attempt.solution is not None
    call = nan_call(attempt.solution, context)
    nans = await context.ask(call, []) if call else []
    return [f"`{name}` is NaN, so comparing it tells nothing. The data may have gaps." for name in nans]


def nan_call(solution: Solution, context: CheckContext) -> KernelCall[list[str]] | None:
    """The call that `nan_comparison` makes, if it needs one."""
    variables = compared_variables(solution.source) if context.result else []
    return KernelCall(kernel_side.inspecting.cell.nan_variables, variables) if variables else None


async def typed_value(attempt: Attempt, context: CheckContext) -> list[str]:
    """Warn if the value for `returns=` holds a constant from the program's source, as in `answer = 41`."""
    assert attempt.solution is not None
    returns = context.returns
    if returns is None or not has_value(attempt) or not (typed := returns.typed_in(attempt.solution.source)):
        return []
    listed = clip(", ".join(map(repr, typed)), 200)
    return [f"`{returns.name}` holds {listed}, which the code did not compute: it was typed in."]


async def nan_value(attempt: Attempt, context: CheckContext) -> list[str]:
    """Warn if the value for `returns=` holds NaN or infinity."""
    returns = context.returns
    if returns is None or not has_value(attempt) or not holds_nan_or_infinity(attempt.value):
        return []
    return [f"`{returns.name}` holds NaN or infinity. The data may have gaps, or no rows may have matched."]


@dataclass(frozen=True)
class ChatAnswer:
    """An answer in a chat, with what is needed to judge it.

    Attributes:
        text: What the model states on its own word: its prose, or the constants that it typed into a value.
        sources: The texts whose numbers the answer may repeat, which are the questions and the cells' outputs.
        is_about_file: Whether the question names a data file that exists.
        has_run_code: Whether any cell has passed for this question.
    """

    text: str
    sources: Sequence[str]
    is_about_file: bool
    has_run_code: bool


@dataclass(frozen=True)
class Doubt:
    """A reason not to trust a chat's answer.

    Attributes:
        feedback: What the model is told, when it is given its one chance to run code and answer again.
        warning: What goes into the reply's `warnings`, if the final answer still has this fault.
        unsupported: What goes into the reply's `unsupported`, if the final answer still has this fault.
    """

    feedback: str
    warning: str = ""
    unsupported: Sequence[str] = ()


def unread_file(answer: ChatAnswer) -> Doubt | None:
    """Doubt an answer about a data file if no code has run, since the model has seen only the file's first rows."""
    if not answer.is_about_file or answer.has_run_code:
        return None
    return Doubt(
        "You have run no code, and have seen only the start of the file.",
        warning="The question names a file, but no code ran to answer it.",
    )


def unsupported_numbers(answer: ChatAnswer) -> Doubt | None:
    """Doubt an answer that states numbers which are in no output and no question."""
    if not (numbers := find_unsupported(answer.text, answer.sources)):
        return None
    return Doubt(f"No output shows {', '.join(numbers[:_NUMBERS_TOLD])}.", unsupported=numbers)


def find_unsupported(answer: str, sources: Iterable[str]) -> list[str]:
    """Return the numbers in the answer, as written, that appear in none of the sources.

    A source's 0.1249 supports "0.12" and "12.5%". Signs are ignored, since "fell by 3" reports -3. The numbers of a
    list's items, and digits in names and code, are not looked at.
    """
    shown = {text for source in sources for text in _NUMBER_IN_SOURCE.findall(source)}
    # "[1,200]" may be one number or two.
    known = sorted({float(part) for text in shown for part in (text.replace(",", ""), *text.split(","))})

    def is_known(value: float, rounding: float) -> bool:
        at = bisect.bisect_left(known, value - rounding * _FLOAT_SLACK)
        return at < len(known) and known[at] <= value + rounding * _FLOAT_SLACK

    found = []
    for stated in _NUMBER_IN_ANSWER.finditer(_NOT_A_CLAIM.sub("", answer)):
        digits, _, exponent = stated["number"].replace(",", "").lower().partition("e")
        value = float(f"{digits}e{exponent or 0}")
        # Half a unit of the last digit: 0.005 for "34.65".
        rounding = float(f"0.5e{int(exponent or 0) - len(digits.partition('.')[2])}")
        scales = (1, _SCALES.get((stated["scale"] or "").lower(), 1))
        if not any(is_known(value * scale, rounding * scale) for scale in scales):
            found.append(stated["number"])
    return list(dict.fromkeys(found))
