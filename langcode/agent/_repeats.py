"""Recognising an attempt that is nothing new: it has the code of an earlier failure, or it fails in the same way."""

from __future__ import annotations

import re
from collections.abc import Hashable

from langcode.agent._records import Attempt, Solution
from langcode.agent._source import fingerprint

_ADDRESS = re.compile(r"\b0x[0-9a-f]{6,}\b")


def is_same_code(first: Solution | None, second: Solution | None) -> bool:
    """Whether two solutions differ only in comments and layout."""
    return (
        first is not None and second is not None and fingerprint(first.source) == fingerprint(second.source)
    )


def fails_alike(first: Attempt, second: Attempt) -> bool:
    """Whether two attempts fail with the same exception, or give the same wrong values to the same tests.

    This catches a program that was only reworded, as with other names, or a loop in place of a comprehension.
    """
    return first.failure is not None and _symptom(first) == _symptom(second)


def _symptom(attempt: Attempt) -> Hashable:
    """How an attempt failed, without the traceback, which quotes the code."""
    if (failure := attempt.failure) is None:
        return None
    exception = attempt.result.exception if attempt.result else None
    if failure.tests:
        outcomes = [f"{test.status} {test.actual or _last_line(test.message)}" for test in failure.tests]
    elif exception is not None:
        outcomes = [exception.name, exception.message]
    else:
        outcomes = [failure.feedback]
    return failure.check, *(_ADDRESS.sub("", each) for each in outcomes)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
