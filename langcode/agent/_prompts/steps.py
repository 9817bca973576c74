"""Making one program of a reply's blocks of Python. Only their code decides, and never the prose between them.

- A block that only quotes a few earlier lines, or that is the output which the model imagines, is left out.
- A block that repeats an earlier one, or defines the same things again, replaces it.
- Any other block is a further step, unless it could as well be a correction and running both might do harm.
  `pay(900)` followed by `pay(9)` is such a pair. Then there is no program, and the model is asked for one block.
"""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Collection, Iterator, Sequence

from langcode.agent._source import DEFINITIONS, assigned, bound_and_needed_names, needed_names, parse_cell

_LINE_OF_CODE = re.compile(r"""^\s*(import |from \S+ import |def |class |[\w.\[\]'"]+(\(| \S?= ))""", re.M)
_NAME_IN_OUTPUT = re.compile(
    r"np|array|dtype|nan|inf|(u?int|float)\d+|str_|True_|False_|NaN|Timestamp|Decimal|Counter"
)
_ONLY_SHOWS = ("print", "pprint", "display", "plt", "sns")
_COMMAND = "get_ipython"
"""What `parse_cell` calls in place of a magic or a `!command`."""
_QUOTED_LINES = 3
_COMPARED_CHARS = 2_000


class UnclearBlocks(Exception):
    """The code does not tell whether a block corrects an earlier one or follows it."""


def program(blocks: Sequence[str]) -> str:
    """Join the blocks that are steps of one program. Raises `UnclearBlocks`."""
    steps: list[str] = []
    for block in blocks:
        if steps and (is_output(block, steps[-1]) or _is_quotation(block, steps)):
            continue
        harmless = _harmless_functions([*steps, block])
        kept: list[str] = []
        for earlier in reversed(steps):
            if not _replaces(block, earlier, kept, harmless):
                kept.insert(0, earlier)
        steps = [*kept, block]
    return "\n\n".join(steps)


def is_output(block: str, code: str) -> bool:
    """Whether a block is the model's guess at what the code before it prints."""
    if (tree := parse_cell(block)) is None:
        return _LINE_OF_CODE.search(block) is None
    return bool(tree.body) and all(_is_printed(statement, code) for statement in tree.body)


def changes_something(source: str) -> bool:
    """Whether code may do more than compute new values and show them, as `rows.clear()` and `df = df[:9]` do."""
    return bool(_effects(_statements(source).values(), ()) or assigned(source) & needed_names(source))


def _is_printed(statement: ast.stmt, code: str) -> bool:
    """Whether a statement is really output, such as `[1, 2]`, `np.float64(3.5)`, `Point(x=1)` or `Total: 15`."""
    match statement:
        case ast.AnnAssign(value=None):
            return True
        case ast.Assign([ast.Name(name)], ast.Constant()):  # As from `print(f"mean = {mean}")`.
            return f'"{name} =' in code.replace("'", '"')
        case ast.Expr(ast.Call(ast.Name(name), [], [_, *_] as fields)) if name[0].isupper():
            return all(_is_printed(ast.Expr(each.value), code) for each in fields)
        case ast.Expr():
            names = (getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(statement))
            return all(map(_NAME_IN_OUTPUT.fullmatch, filter(None, names)))
    return False


def _is_quotation(block: str, steps: Sequence[str]) -> bool:
    """Whether a block only repeats a few earlier lines to explain them, or shows a session at the `>>>` prompt."""
    lines = {line.strip() for line in block.splitlines()}
    seen = {line.strip() for each in steps for line in each.splitlines()}
    if block.startswith(">>>"):
        return True
    if len(lines) > _QUOTED_LINES or not lines <= seen:
        return False
    if block in steps and changes_something(block):
        raise UnclearBlocks  # It may be meant to happen twice.
    return len(steps) == 1 or not _only_prints(block)


def _replaces(later: str, earlier: str, between: Sequence[str], harmless: Collection[str]) -> bool:
    """Whether `later` is a new version of `earlier`, so that `earlier` should not run. Raises `UnclearBlocks`.

    Args:
        later: The newest block.
        earlier: A block before it.
        between: The steps that stay between the two.
        harmless: The reply's own functions that change nothing.
    """
    if parse_cell(earlier) is None or parse_cell(later) is None:
        return difflib.SequenceMatcher(None, earlier[:_COMPARED_CHARS], later[:_COMPARED_CHARS]).ratio() > 0.7
    old, new = _statements(earlier), _statements(later)
    dropped = [statement for key, statement in old.items() if key not in new]
    old_effects, new_effects = _effects(old.values(), harmless), _effects(new.values(), harmless)
    # `rows.sort()` changes `rows`, so a block that reads `rows` builds on it.
    changed = assigned(earlier) | {effect.partition(".")[0] for effect in old_effects if "." in effect}
    if not dropped and not (
        between and (_only_prints(earlier) or changed & needed_names("\n".join(between)))
    ):
        return True
    if changed & needed_names("\n".join([*between, later])):
        if old_effects & new_effects:
            raise UnclearBlocks
        return False

    bound = bound_and_needed_names(later)[0]
    defined = {each.name for each in old.values() if isinstance(each, DEFINITIONS)}
    made = {
        name
        for each in dropped
        if not isinstance(each, ast.Import | ast.ImportFrom)
        for name in assigned(each)
    }
    is_redefined = bool(defined and defined <= bound) or bool(made and made <= bound)
    if is_redefined and not _effects(dropped, harmless):
        starts_over = bool(defined) or any(assigned(old[key]) for key in old if key in new)
        if starts_over or "print(" not in earlier:
            return True
        # Two blocks that each set and print `result` may be two results, or two tries at one.
        if not needed_names(earlier) & set(harmless):
            raise UnclearBlocks
    elif (old_effects & new_effects) or (old_effects - {_COMMAND} and (is_redefined or new_effects)):
        raise UnclearBlocks
    return False


def _statements(source: str) -> dict[str, ast.stmt]:
    """Return a block's statements, each under a key that ignores comments and layout."""
    tree, lines = parse_cell(source), source.split("\n")
    found = {}
    for statement in tree.body if tree else ():
        try:
            key = ast.dump(statement)
        except RecursionError:
            key = _COMMAND
        found["\n".join(lines[statement.lineno - 1 : statement.end_lineno]) if _COMMAND in key else key] = (
            statement
        )
    return found


def _effects(statements: Collection[ast.stmt], harmless: Collection[str]) -> set[str]:
    """Name what the statements do besides setting variables and showing things: "pay", "rows.sort" or "df['a']"."""
    found = set()
    for node in _nodes_that_run(statements):
        match node:
            case ast.Expr(ast.Call(function) | ast.Await(ast.Call(function))):
                name = _dotted_name(function)
                if name.partition(".")[0] not in (*_ONLY_SHOWS, *harmless):
                    found.add(name)
            case ast.Subscript(value, ast.Constant(key), ast.Store() | ast.Del()):
                found.add(f"{_dotted_name(value)}[{key!r}]")
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
                found.add(_dotted_name(node))
            case ast.AugAssign(ast.Name(name)) | ast.Name(name, ast.Del()):
                found.add(name)
    return found


def _dotted_name(node: ast.expr) -> str:
    """Return "df.plot" for `df["a"].plot`."""
    parts = []
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        if isinstance(node, ast.Attribute):
            parts.append(node.attr)
        node = node.func if isinstance(node, ast.Call) else node.value
    return ".".join([getattr(node, "id", ""), *reversed(parts)])


def _nodes_that_run(statements: Collection[ast.stmt]) -> Iterator[ast.AST]:
    pending: list[ast.AST] = list(statements)
    while pending:
        if not isinstance(node := pending.pop(), DEFINITIONS):
            yield node
            pending += ast.iter_child_nodes(node)


def _harmless_functions(blocks: Sequence[str]) -> set[str]:
    """Return the functions that the blocks define, and that change nothing but their own variables."""
    found: set[str] = set()
    for tree in filter(None, map(parse_cell, blocks)):
        for function in tree.body:
            if isinstance(function, ast.FunctionDef):
                # In a function, a name that is assigned is local, unless it is declared global.
                nodes = list(ast.walk(function))
                own = {
                    each.id
                    for each in nodes
                    if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
                }
                own -= {name for each in nodes if isinstance(each, ast.Global) for name in each.names}
                changed = {re.split(r"[.\[]", effect)[0] for effect in _effects(function.body, found)}
                if changed <= {function.name, *own}:
                    found.add(function.name)
    return found


def _only_prints(source: str) -> bool:
    return all(line.startswith(("print(", "display(", "#")) for line in source.splitlines())
