"""How far a cell got before it failed or was interrupted, so that an export can run that much of it again."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Sequence

from langcode.jupyter._output.events import ExecutionEvent

Position = tuple[int, int]
"""A line of a cell, counted from 1, and a column, counted from 0."""

# The frame of a cell's top level, in langcode's tracebacks and in IPython's. Since Python 3.11, the former may
# have a row of carets under the line of source.
_CELL_FRAME = re.compile(
    r'File "<cell \d+>", line (\d+), in <module>(?:\n    .*\n    ( *)[~^]+$)?|^Cell In\[\d+\], line (\d+)$',
    re.M,
)


def failure_position(events: Sequence[ExecutionEvent]) -> Position | None:
    """Return where the cell was when an exception or an interrupt ended it, or None if no traceback says."""
    traceback = next((event.content for event in reversed(events) if event.msg_type == "error"), "")
    if not (frames := _CELL_FRAME.findall(traceback)):
        return None
    line, indent, ipython_line = frames[-1]
    return int(line or ipython_line), len(indent)


def split_at_failure(code: str, position: Position | None) -> tuple[str, str]:
    """Split a cell into the statements that finished, and those that may have begun. The rest are dropped.

    The lines `a = 1`, `b = 1 / 0` and `c = 3` give `("a = 1", "b = 1 / 0")`. Without a position, no statement is
    known to have finished. Magics come back as calls of `get_ipython()`.
    """
    from IPython.core.inputtransformer2 import TransformerManager

    statements: list[ast.stmt] = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            source = str(TransformerManager().transform_cell(code))  # A traceback counts the lines of this.
            for statement in ast.parse(source).body:
                # IPython compiles one statement at a time, so a stray `return` fails only when its turn comes.
                module = ast.Module([statement], [])
                compile(module, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
                statements.append(statement)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    ends = [(each.end_lineno or 0, each.end_col_offset or 0) for each in statements]
    count = sum(end <= position for end in ends) if position else 0
    unfinished = [each for each in statements[count:] if position is None or each.lineno <= position[0]]
    return _up_to(source, ends[count - 1]) if count else "", "\n".join(map(ast.unparse, unfinished))


def _up_to(source: str, end: Position) -> str:
    *lines, last = source.encode().splitlines(keepends=True)[: end[0]]
    return b"".join([*lines, last[: end[1]]]).decode()
