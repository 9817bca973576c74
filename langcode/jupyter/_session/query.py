"""Queries: expressions that a kernel evaluates silently, and whose values come back as JSON."""

import json
import sys
from typing import Any, TypeVar

from langcode._support.kernel_calls import KernelCall
from langcode.errors import EvaluationError, KernelError, NoAnswerError
from langcode.jupyter._backends.interface import Kernel
from langcode.jupyter._limits import Limits
from langcode.jupyter._session.cell import Cell

T = TypeVar("T")

QUERY_SECONDS = 120.0

_LIMITS = Limits(output_bytes=1 << 20, code_bytes=sys.maxsize)

# A silent request can return data only as a "user expression", of which the kernel sends the repr. This subclass of
# str is its own repr, so JSON text arrives unchanged.
_VERBATIM = "(lambda b: b.type('Answer', (b.str,), {'__repr__': b.str.__str__}))(__import__('builtins'))"


def query_cell(source: str, *, seconds: float | None) -> Cell:
    """A cell that evaluates the expression `source`."""
    expression = f"{_VERBATIM}(__import__('json').dumps(({source}\n)))"
    return Cell("", _LIMITS, timeout=seconds, expression=expression)


async def evaluate_in(kernel: Kernel, source: str, *, seconds: float | None) -> Any:
    """Evaluate an expression in a kernel that is not a session's current one."""
    cell = query_cell(source, seconds=seconds)
    await cell.run(kernel)
    return read_answer(cell)


async def call_in(kernel: Kernel, call: KernelCall[T], *, seconds: float | None) -> T:
    """Call a kernel-side function in a kernel that has just started or is about to end."""
    return await call.run(lambda source: evaluate_in(kernel, source, seconds=seconds), is_first=True)


def read_answer(cell: Cell, *, state_lost: bool = False) -> Any:
    """Return the value of a query that has ended, or raise `EvaluationError` or `NoAnswerError`."""
    if cell.trouble is not None or cell.reply is None:
        raise NoAnswerError(f"{cell.trouble}.", cell.stopping == "timeout", state_lost)
    answer = (cell.reply.get("user_expressions") or {}).get("result") or cell.reply
    if answer["status"] != "ok":
        raise EvaluationError(answer.get("ename", "an error"), answer.get("evalue", ""))
    try:
        return json.loads(answer["data"]["text/plain"])
    except (KeyError, ValueError, RecursionError) as error:
        raise KernelError(
            f"The kernel's answer to langcode's own request is unreadable: {error!r}"
        ) from error
