"""Errors as plain Python shows them: quick to make, short, and without the kernel's own frames."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from typing import Any

from IPython.core import interactiveshell
from IPython.core.error import UsageError

_MACHINERY = (os.path.dirname(os.path.dirname(__file__)), "<langcode>", *sys.modules["IPython"].__path__)
_MAX_CHARS = 200_000


def install(shell: Any) -> None:
    def show(exc_tuple: Any = None, *_: object, **__: object) -> None:
        error = (exc_tuple or sys.exc_info())[1] or getattr(sys, "last_value", None)
        if error is None:
            return
        if isinstance(error, UsageError):
            shell.show_usage_error(error)
            return
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        shell._showtraceback(type(error), describe(error), _format(error))

    shell.showtraceback = show
    shell.showsyntaxerror = shell.showindentationerror = lambda *_, **__: show()
    shell._format_exception_for_storage = lambda error: {}  # It would format each error again, slowly.

    def warn_unless_about_exit(message: Any, *args: Any, **kwargs: Any) -> None:
        if not str(message).startswith("To exit:"):
            warnings.warn(message, *args, **kwargs)

    vars(interactiveshell)["warn"] = warn_unless_about_exit


def describe(error: BaseException) -> str:
    """The error's message. The host reads an exit code from that of `SystemExit`."""
    if isinstance(error, SystemExit):
        code = error.code
        return str(int(code or 0)) if isinstance(code, (int, type(None))) else repr(code)
    try:
        return _shorten(str(error))
    except Exception:
        return "<exception str() failed>"


def _format(error: BaseException) -> list[str]:
    report = traceback.TracebackException.from_exception(error)
    if isinstance(error, SystemExit):  # Which line asked to exit is all that matters.
        report.stack[:] = [frame for frame in report.stack if frame.filename.startswith("<cell")]
    pending: list[Any] = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_MACHINERY)]
        pending += filter(
            None, [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ())]
        )
    return _shorten("".join(report.format())).splitlines()


def _shorten(text: str) -> str:
    half = _MAX_CHARS // 2
    if len(text) > _MAX_CHARS:
        text = f"{text[:half]}\n[{len(text) - _MAX_CHARS:,} characters left out]\n{text[-half:]}"
    return text.encode("utf-8", "backslashreplace").decode()
