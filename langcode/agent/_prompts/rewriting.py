"""Whether a failed program is shown to the model for repair, or left out and asked for afresh.

A model that is shown its wrong answer tends to copy it. So the code is shown where it is worth keeping: it is
long, it nearly works, or a traceback points at the line to change.
"""

from collections.abc import Sequence

from langcode.agent._records import Attempt, progress

_NEAR_MISS = 0.75
"""A program that passes more than this share of the tests nearly works."""
_WRONG_INTERFACE = ("AttributeError", "ImportError", "ModuleNotFoundError", "NameError", "TypeError")


def is_better_rewritten(attempts: Sequence[Attempt], short_lines: int, *, has_docs: bool) -> bool:
    *_, last = attempts
    if last.solution is None or last.passed:
        return False
    # However short its programs, a long run has a repair after every third attempt.
    is_short = last.solution.source.count("\n") < short_lines and last.number % 3 != 0
    is_misconceived = _gives_wrong_values(last) or (has_docs and _misuses_library(last))
    return (is_short and is_misconceived) or _is_stuck(attempts)


def _gives_wrong_values(attempt: Attempt) -> bool:
    statuses = [test.status for test in attempt.tests]
    is_only_wrong = "failed" in statuses and set(statuses) <= {"passed", "failed"}
    return is_only_wrong and statuses.count("passed") <= _NEAR_MISS * len(statuses)


def _misuses_library(attempt: Attempt) -> bool:
    if attempt.failure is not None and attempt.failure.check == "imports":
        return True
    exception = attempt.result.exception if attempt.result else None
    return exception is not None and exception.name.endswith(_WRONG_INTERFACE)


def _is_stuck(attempts: Sequence[Attempt]) -> bool:
    """The code runs but fails tests, and a second try has brought it no further."""
    *earlier, last = attempts
    before = [progress(each) for each in earlier if each.number < last.number and each.tests]
    # Every other time, so that a fresh answer gets one repair of its own.
    return bool(last.tests and before) and last.number % 2 == 0 and progress(last) <= max(before)
