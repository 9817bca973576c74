"""What an executor may promise beyond `run_cell`, and the tag that ties a case to such a promise."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

CAPABILITIES: Mapping[str, str] = {
    "details": "Results have `stdout`, `stderr` and `exception`, beside `text`.",
    "ipython": "Cells may use magics and top-level `await`, and a last expression's value is shown.",
    "images": "A displayed PNG or JPEG is in `images`.",
    "events": "`events` has every output, with all its MIME types, and `text` is what a notebook would end up with.",
    "interrupt": "A timeout interrupts the cell, and keeps its output and the variables.",
    "kill": "A cell that ignores its timeout is killed, with `state_lost`, and the next cell runs.",
    "crash": 'A kernel that dies gives `status="died"` and `state_lost`, and the next cell runs.',
    "scripts": "Cells behave as unattended scripts do, and cannot break the cells after them.",
}
"""The names that `ExecutorSuite.capabilities` can hold, each with the promise that it stands for."""

METHODS = ("stream_cell", "stop_execution", "checkpoint", "variables", "expose")
"""These are capabilities too. Nobody declares them, since the suite sees whether the executor has the method."""


def needs(*capabilities: str) -> Callable[[F], F]:
    """Tag a case, so that it is skipped for an executor that lacks any of these capabilities.

    Args:
        capabilities: Names from `CAPABILITIES`, or those of optional methods, such as "checkpoint".

    Returns:
        A decorator for a method of an `ExecutorSuite`. It leaves the names in the method's `needs`.
    """

    def tag(case: F) -> F:
        vars(case)["needs"] = frozenset(capabilities)
        return case

    return tag
