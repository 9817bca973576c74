"""Queries: langcode's own Python, run silently in a kernel, with JSON going in and coming out.

The source runs in a private namespace that has its arguments and `user_ns`, and answers by assigning `result`.
"""

import json
import sys
from typing import Any

from langcode.errors import KernelError
from langcode.jupyter._cell import Cell
from langcode.jupyter._limits import Limits
from langcode.jupyter.backends._interface import Kernel

QUERY_SECONDS = 120.0

_LIMITS = Limits(output_bytes=1 << 20, code_bytes=sys.maxsize)

# A user expression is the one thing that a silent request answers with, and it comes back as its repr.
_RUNNER = """
import json, sys
scope = json.loads(arguments)
scope["user_ns"] = sys.modules["IPython"].get_ipython().user_ns
exec(compile(source, "<langcode>", "exec", dont_inherit=True), scope)
class Answer(str):
    __repr__ = str.__str__
answer = Answer(json.dumps(scope.get("result")))
"""


class QueryError(KernelError):
    """The query raised an exception called `name`, with this `message`."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(f"The kernel answered with {name}: {message}")
        self.name, self.message = name, message


def query_cell(source: str, arguments: dict[str, Any], *, seconds: float | None) -> Cell:
    scope = f"{{'source': {source!r}, 'arguments': {json.dumps(arguments)!r}}}"
    expression = (
        f"(lambda scope: __import__('builtins').exec({_RUNNER!r}, scope) or scope.pop('answer'))({scope})"
    )
    return Cell("", _LIMITS, timeout=seconds, expression=expression)


async def ask_kernel(kernel: Kernel, source: str, arguments: dict[str, Any], *, seconds: float | None) -> Any:
    """For a kernel that is not yet a session's."""
    cell = query_cell(source, arguments, seconds=seconds)
    await cell.run(kernel)
    return read_answer(cell)


def read_answer(cell: Cell) -> Any:
    if cell.trouble is not None or cell.reply is None:
        raise KernelError(f"The kernel did not answer langcode's own request. {cell.trouble}.")
    answer = (cell.reply.get("user_expressions") or {}).get("result") or cell.reply
    if answer["status"] != "ok":
        raise QueryError(answer.get("ename", "an error"), answer.get("evalue", ""))
    try:
        return json.loads(answer["data"]["text/plain"])
    except (KeyError, ValueError, RecursionError) as error:
        raise KernelError(
            f"The kernel's answer to langcode's own request is unreadable: {error!r}"
        ) from error
