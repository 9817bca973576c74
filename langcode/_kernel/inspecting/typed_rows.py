"""Noticing a program that works on rows which the model typed in, in place of the real file or table.

The model is shown a file's first rows, and a small one may copy them into its code. Literal data is fine beside a
real read, as a lookup table is. It is also fine if the question gave it, or if it is only saved to a new file.
"""

from __future__ import annotations

import ast
import fnmatch
import os
import re
from collections.abc import Collection, Iterator, Sequence
from types import ModuleType
from typing import Any

from .. import tables
from .flow import Flow, called_name

_CONTAINERS = (ast.List, ast.Tuple, ast.Dict)
_WORD = re.compile(r"\d+(?:\.\d+)?(?!\w)|\w+")
_FILE_NAME = re.compile(r"[\w-]+\.[A-Za-z]\w+")
_WRAPS_DATA = re.compile(r"DataFrame|Series|StringIO|BytesIO|array|dumps|from_\w+")
_WRITES = re.compile(
    r"(to|write|sink)_(csv|excel|parquet|json|ndjson|sql|text)|write|writerows?|dump|save\w*"
)
_READS = re.compile(r"(read|scan|load)(_\w+|txt)?|genfromtxt|open|connect")
_OPENS_TO_WRITE = re.compile(r"[wax][bt+]*")
_ROWS_COMPARED = 3
_MAX_TABLES = 20
_MAX_WRAPPERS = 3

Words = tuple[str, ...]
"""A value as its words and numbers, so that 7, 7.0 and "7" are equal."""


def find(
    tree: ast.AST,
    flow: Flow,
    namespace: dict[str, Any],
    needed: Sequence[str],
    question: str,
    files: Sequence[str],
) -> str:
    """Return what to tell the model if the program works on typed rows, or else an empty string.

    Args:
        tree: The program, which has not run yet.
        flow: The flow of that tree.
        namespace: The cells' variables.
        needed: The variables that the program reads without setting them first.
        question: What the caller asked.
        files: What the model was told about each data file that the question names.
    """
    if any(_may_hold_data(namespace[name]) for name in needed if name in namespace):
        return ""
    frames = {
        name: each for name, each in list(namespace.items()) if tables.is_frame(each) and name[:1] != "_"
    }
    literals = list(_literals(tree)) if files or frames else []
    if not literals:
        return ""
    shown = "\n".join(files)
    file_names = [name for name in _FILE_NAME.findall(question) if name in shown]
    written = _paths_written(tree, flow)
    read = _paths_read(tree, flow, file_names)
    if read - written:
        return ""
    overwrites = any(name == os.path.basename(path) for name in file_names for path in written)
    asked, seen = set(_words(question)), set(_words(shown))
    for literal in literals:
        series = [
            each for each in _series(literal) if not {word for value in each for word in value} <= asked
        ]
        is_copy = _copies_rows(series, seen)
        uses = list(_uses_of_data(literal, flow))
        if not series or (not read and any(map(_writes, uses)) and not (is_copy and overwrites)):
            continue
        # A table with the real columns and made-up values is as wrong, once something is computed from it.
        is_only_shown = all(
            isinstance(each, ast.Expr) or called_name(each) in ("print", "display") for each in uses
        )
        columns = [] if is_only_shown else _column_names(literal)
        if is_copy or (columns and all(repr(column) in shown for column in columns)):
            return (
                "The code works on rows that it typed in, and never reads the real file. You were shown only how "
                "the file begins. Type in no data and do not write to that file: read it whole, and compute from that."
            )
        for name, frame in list(frames.items())[-_MAX_TABLES:]:
            is_imitation = columns and set(columns) <= set(frame.columns) and asked & {name, *columns}
            if is_imitation or _copies_frame(literal, name, frame, asked):
                return (
                    f"The code works on rows that it typed in. The real table is the variable `{name}`, with "
                    f"{len(frame):,} rows. Type in no data: compute from `{name}`, which is loaded already."
                )
    return ""


def _may_hold_data(value: object) -> bool:
    """Whether a variable may give real data. A function may, if it is the user's own or a tool."""
    if callable(value):
        return str(getattr(value, "__module__", "")).startswith(("__main__", "_langcode"))
    return not isinstance(value, (ModuleType, int, float))


def _words(value: object) -> Words:
    return tuple(re.sub(r"\.0+$", "", word) for word in _WORD.findall(str(value)))


def _literals(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield the outermost lists, tuples and dicts, and the texts of several lines, apart from those in asserts."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, _CONTAINERS) or "\n" in _text(node).strip():
            yield node
        elif not (isinstance(node, ast.Assert) or (isinstance(node, ast.Expr) and _text(node.value))):
            pending += ast.iter_child_nodes(node)


def _text(node: ast.AST | None) -> str:
    value = node.value if isinstance(node, ast.Constant) else None
    return (
        value.decode(errors="replace")
        if isinstance(value, bytes)
        else value
        if isinstance(value, str)
        else ""
    )


def _series(literal: ast.AST) -> Iterator[list[Words]]:
    """Yield each row or column in a literal: the constants of an innermost container, or the words of a line."""
    for node in ast.walk(literal):
        if isinstance(node, _CONTAINERS):
            items = node.values if isinstance(node, ast.Dict) else node.elts
            items = [each.operand if isinstance(each, ast.UnaryOp) else each for each in items]
            if len(items) > 1 and all(isinstance(each, ast.Constant) for each in items):
                yield [_words(each.value) for each in items if isinstance(each, ast.Constant)]
        elif "\n" in _text(node).strip():
            yield from (list(map(_words, _words(line))) for line in _text(node).splitlines() if _words(line))


def _only_counts(values: Sequence[Words]) -> bool:
    """Whether the values begin 0, 1 or 1, 2, which any example may share with a table by chance."""
    return list(values[:2]) in ([("0",), ("1",)], [("1",), ("2",)])


def _copies_rows(series: Sequence[list[Words]], seen: set[str]) -> bool:
    """Whether the rows or columns begin with values that the model has seen. A single list of names does not count."""
    starts = [each[:2] for each in series if not _only_counts(each)]
    copied = [each for each in starts if all(value and set(value) <= seen for value in each)]
    return len(copied) > 1 or any(value[0][0].isdigit() for each in copied for value in each)


def _column_names(literal: ast.AST) -> list[str]:
    """Return the keys of a list of dicts or a dict of lists, if there are several."""
    if isinstance(literal, ast.List) and len(literal.elts) > 1 and isinstance(literal.elts[0], ast.Dict):
        keys = literal.elts[0].keys
    elif isinstance(literal, ast.Dict) and all(isinstance(each, ast.List) for each in literal.values):
        keys = literal.keys
    else:
        return []
    return list(map(_text, keys)) if len(keys) > 1 else []


def _copies_frame(literal: ast.AST, name: str, frame: Any, asked: set[str]) -> bool:
    """Whether a literal has the first values of two of a table's columns, or of one that the question is about."""
    typed = {value for each in _series(literal) for value in each}
    typed |= {_words(each.value) for each in ast.walk(literal) if isinstance(each, ast.Constant)}
    copied = 0
    for label, column in tables.columns_of(frame).items():
        is_labelled = _words(label) in typed
        first = [_words(value) for value in tables.first_values(column, _ROWS_COMPARED - is_labelled)]
        if len(set(first)) > 1 and set(first) <= typed and (is_labelled or not _only_counts(first)):
            is_asked_about = name in asked or set(_words(label)) <= asked
            copied += 2 if is_asked_about else 1
    return copied > 1


def _uses_of_data(value: ast.AST, flow: Flow, depth: int = 0) -> Iterator[ast.AST]:
    """Yield what is done with the data as it was typed. Calls such as `DataFrame(data)` only pass it on."""
    for _, parent in flow.uses(value):
        use = flow.parents[parent] if isinstance(parent, (ast.Attribute, ast.keyword)) else parent
        if depth < _MAX_WRAPPERS and _WRAPS_DATA.fullmatch(called_name(use)):
            yield from _uses_of_data(use, flow, depth + 1)
        else:
            yield use if isinstance(use, ast.Call) else parent


def _writes(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    arguments = [*node.args, *(each.value for each in node.keywords)]
    if called_name(node) == "open":
        return any(_OPENS_TO_WRITE.fullmatch(_text(each)) for each in arguments)
    return bool(arguments and _WRITES.fullmatch(called_name(node)))


def _texts_in_calls(tree: ast.AST, flow: Flow) -> Iterator[tuple[str, ast.Call]]:
    """Yield each string with each call that is given it, directly or through a variable."""
    for node in ast.walk(tree):
        for _, parent in flow.uses(node) if _text(node) else ():
            if isinstance(parent, (ast.keyword, ast.JoinedStr)):
                parent = flow.parents[parent]
            if isinstance(parent, ast.Call):
                yield _text(node), parent


def _paths_written(tree: ast.AST, flow: Flow) -> set[str]:
    return {text for text, call in _texts_in_calls(tree, flow) if _writes(call)}


def _paths_read(tree: ast.AST, flow: Flow, file_names: Collection[str]) -> set[str]:
    """Return the paths of the real files that the program may read, with "?" for one that it works out as it runs."""
    written, found, given_text = _paths_written(tree, flow), set(), set()
    for text, call in _texts_in_calls(tree, flow):
        given_text.add(call)
        is_named = any(name in text or fnmatch.fnmatch(name, text[:200]) for name in file_names)
        if _writes(call) or called_name(call) in ("print", "StringIO", "title", "set_title"):
            continue
        if is_named or text in written or os.path.isfile(os.path.expanduser(text)):
            found.add(text)
    has_text_file = any(called_name(node) in ("StringIO", "BytesIO") for node in ast.walk(tree))
    for node in ast.walk(tree):
        is_read = _READS.fullmatch(called_name(node)) and not _writes(node) and node not in given_text
        if is_read and not has_text_file and not written:
            found.add("?")
    return found
