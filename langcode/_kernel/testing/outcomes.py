"""Describing how a test ended. An `Outcome` is a dict with the fields of the host's `TestResult`."""

from __future__ import annotations

import ast
import dis
import linecache
import sys
import traceback
from types import FrameType
from typing import Any

from ..inspecting import asserts
from ..text import shared_start
from .scope import Scope

Outcome = dict[str, Any]

INSTALL_PYTEST = (
    """To get pytest 7 or later, call `jupyter.install("pytest>=7")` before the tests run, """
    "or add it to the kernel's environment in the way that its other packages were added."
)

_VALUE_CHARS = 300
_MESSAGE_CHARS = 4000


def passed() -> Outcome:
    return {"status": "passed"}


def left_out(reason: str) -> Outcome:
    """The outcome of a test that its author meant to be skipped here. It does not fail the program."""
    return {"status": "passed", "message": f"Not run: {reason}", "ran": False}


def refused(reason: str) -> Outcome:
    """The outcome of a test that should run but cannot. It fails the program."""
    return {"status": "error", "message": reason, "ran": False}


def lacks_pytest(verb: str = "import") -> Outcome:
    """The outcome of a test that cannot run because the kernel has no pytest, or one that is too old."""
    return refused(f"The tests {verb} pytest, which is not installed in the kernel. {INSTALL_PYTEST}")


def is_failed_pytest_import(error: BaseException) -> bool:
    return isinstance(error, ModuleNotFoundError) and error.name in ("pytest", "_pytest")


def of_error(error: BaseException, scope: Scope) -> Outcome:
    """The outcome of a test that raised an exception. An interrupt from the host is raised again instead.

    Any exception from inside the solution is an error, even `SkipTest`, so that a solution cannot skip its tests.
    """
    if isinstance(error, KeyboardInterrupt) and not _is_raised_by_code(error, scope):
        raise error
    sys.last_value = error  # `inspecting/hints.py` looks there.
    kind = type(error).__name__
    message = _shorten("".join(traceback.format_exception_only(type(error), error)).strip(), _MESSAGE_CHARS)
    steps = list(traceback.walk_tb(error.__traceback__))
    in_solution = [(frame, line) for frame, line in steps if frame.f_globals is scope.user_ns]
    if in_solution:
        places = [
            f"In {frame.f_code.co_name}: {linecache.getline(frame.f_code.co_filename, line).strip()}"
            for frame, line in in_solution[-3:]
        ]
        return {"status": "error", "message": "\n".join([*dict.fromkeys(places), message])}
    if kind in ("SkipTest", "Skipped"):
        return left_out(str(error) or "it was skipped.")
    if is_failed_pytest_import(error):
        return lacks_pytest()
    if isinstance(error, AssertionError) and steps[-1][0].f_globals is scope:
        return _of_assert(error, *steps[-1]) or {"status": "failed", "message": message}
    # The assert functions of unittest and NumPy explain themselves, as do pytest.fail and pytest.raises.
    return {
        "status": "failed" if isinstance(error, AssertionError) or kind == "Failed" else "error",
        "message": message,
    }


def _is_raised_by_code(error: BaseException, scope: Scope) -> bool:
    """Whether the exception came from a `raise` statement in the solution or the tests, rather than from a signal."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or isinstance(error.__context__, KeyboardInterrupt):
        return False
    is_theirs = last.tb_frame.f_globals is scope or last.tb_frame.f_globals is scope.user_ns
    return is_theirs and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _of_assert(error: BaseException, frame: FrameType, line: int) -> Outcome | None:
    """The outcome of a failed `assert` in the tests, with the values in it. None if the line is not an assert."""
    # The host reformats the tests with `ast.unparse`, so each assert is exactly one line.
    source = linecache.getline(frame.f_code.co_filename, line).strip()
    if not source.startswith("assert "):
        return None
    test = ast.parse(source).body[0].test  # type: ignore[attr-defined]
    variables = dict(frame.f_locals)
    values = asserts.kept_values(variables, are_global=False)
    outcome, lines = {"status": "failed"}, [f"assert {ast.unparse(test)}"]
    if asserts.ACTUAL in values and asserts.EXPECTED in values:
        actual, expected = _repr(values.pop(asserts.ACTUAL)), _repr(values.pop(asserts.EXPECTED))
        outcome.update(actual=_shorten(actual), expected=_shorten(expected))
        lines.append(f"got {outcome['actual']}, expected {outcome['expected']}")
        if actual != expected and outcome["actual"] == outcome["expected"]:
            start = shared_start(actual, expected) - 20
            lines.append(f"They differ at ...{actual[start:][:80]}... and ...{expected[start:][:80]}...")
    names = [node.id for node in ast.walk(test) if isinstance(node, ast.Name)]
    variables = {**frame.f_globals, **variables}
    values.update((name, variables[name]) for name in names if name in variables)
    for label, value in values.items():
        if not callable(value) and not isinstance(value, type(sys)):
            shown = _shorten(_repr(value))
            if shown != label:
                lines.append(f"{label} is {shown}")
    if error.args:
        lines.append(str(error))
    return {**outcome, "message": _shorten("\n".join(lines), _MESSAGE_CHARS)}


def _repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def _shorten(text: str, limit: int = _VALUE_CHARS) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
