"""What cells did to the variables, over any executor. `kernel/changes/` does the work."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from langcode._text import clip
from langcode.errors import KernelError
from langcode.jupyter.changes._records import Change

Call = Callable[[str, dict[str, Any]], Awaitable[Any]]
"""Calls a kernel-side function with its arguments, as `_inject.call` does."""

_SUMMARY_CHARS = 1000
_UNKNOWN_LISTED = 10


async def survey_variables(call: Call, code: str = "") -> Any:
    """Note the variables as they are, for `compare_variables`.

    Args:
        call: The way to the kernel.
        code: What is about to run. The variables that it can reach are read whole, and of any other large value
            only a sample. Without it, every variable is read whole.

    Returns:
        JSON data, which can also be compared in a fork of the kernel or after a restore.
    """
    return await call("jupyter.kernel.changes.variables:survey", {"code": code})


async def compare_variables(call: Call, survey: Any) -> tuple[list[Change], list[str]]:
    """List the variables that were added, changed or removed since the survey. Imports are left out.

    Returns:
        The changes, and sentences that name the variables which the code could reach and which cannot be compared.

    Raises:
        KernelError: The kernel gave no usable answer.
    """
    answer = await call("jupyter.kernel.changes.variables:compare", {"before": survey})
    try:
        return [_change(*row) for row in answer["changes"]], _unknown(answer["unknown"])
    except (TypeError, ValueError, KeyError) as error:
        raise KernelError("The kernel's list of changed variables is malformed.") from error


def _unknown(rows: list[list[object]]) -> list[str]:
    sentences = [clip(f"`{name}` could not be compared: {reason}.", _SUMMARY_CHARS) for name, reason in rows]
    if len(rows) > _UNKNOWN_LISTED:
        names = ", ".join(f"`{name}`" for name, _ in rows[_UNKNOWN_LISTED:])
        sentences[_UNKNOWN_LISTED:] = [clip(f"Nor could {names}.", _SUMMARY_CHARS)]
    return sentences


def _change(name: object, kind: Any, summary: object, loses_data: object) -> Change:
    if kind not in ("added", "changed", "removed"):
        raise ValueError(kind)
    return Change(str(name), kind, clip(str(summary), _SUMMARY_CHARS), loses_data=bool(loses_data))
