"""Reading a cell's source on the host, without running it."""

from __future__ import annotations

import ast
import functools
import re
import warnings
from collections.abc import Iterator

_MAGIC = re.compile(r"^([ \t]*+)(?:([\w, ]++=)[ \t]*)?(?:%{1,2}[A-Za-z]|![^=]).*", re.M)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MUTATORS = ("append", "extend", "insert", "add", "update", "setdefault")


def parse_python(source: str) -> ast.Module:
    """The tree of plain Python. Raises `SyntaxError` for anything else."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A doubtful escape is for the kernel to warn of.
        try:
            return ast.parse(source)
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(str(error) or "too deeply nested") from None


@functools.lru_cache(maxsize=64)
def parse_cell(source: str) -> ast.Module | None:
    """The cell's tree, line for line, with a call in place of each magic. `None` if it is not valid.

    Callers share the tree, and must not change it.
    """
    for text in (source, _MAGIC.sub(r"\1\2get_ipython()", source)):
        try:
            return parse_python(text)
        except SyntaxError:
            continue
    return None


def split_imports(source: str) -> tuple[str, str]:
    """The imports that open a cell, and the rest.

    Later imports stay where they are, since the lines above may be what makes them work.
    """
    tree = parse_cell(source)
    end = 0
    for statement in tree.body if tree else ():
        if isinstance(statement, ast.Import | ast.ImportFrom):
            end = statement.end_lineno or end
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            end = 0 if statement.lineno == end else end  # As in `import os; os.getcwd()`.
            break
    lines = source.split("\n")
    return "\n".join(lines[:end]).strip(), "\n".join(lines[end:]).strip("\n")


def imported(source: str) -> list[tuple[str, str]]:
    """What a cell imports at its top level: each module, with the name that is taken from it or ""."""
    tree = parse_cell(source)
    found = []
    for statement in tree.body if tree else ():
        if isinstance(statement, ast.Import):
            found += [(alias.name, "") for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            found += [(statement.module, alias.name) for alias in statement.names]
    return found


def fingerprint(source: str) -> str:
    """Equal for cells that differ only in comments and layout."""
    try:
        return ast.dump(parse_python(source))
    except (SyntaxError, RecursionError):
        return " ".join(source.split())


def names(source: str) -> tuple[set[str], set[str]]:
    """The names that a cell binds, and those that it needs from elsewhere."""
    tree = parse_cell(source)
    bound: set[str] = set()
    needed: set[str] = set()
    needed_when_called: set[str] = set()
    for statement in tree.body if tree else ():
        reads, writes = _reads_and_writes(statement)
        if isinstance(statement, _DEFINITIONS):
            needed_when_called |= reads - writes
            bound.add(statement.name)
            continue
        if isinstance(statement, ast.AugAssign):
            needed |= (reads | writes) - bound
        elif isinstance(statement, ast.Assign):
            needed |= reads - bound - _reads_and_writes(statement.value)[1]
        else:
            needed |= reads - bound - writes
        bound |= writes
    return bound, needed | (needed_when_called - bound)


def assigned(code: str | ast.stmt) -> set[str]:
    """The variables that a cell or a statement binds, or changes through an item, an attribute or a list's method."""
    found: set[str] = set()
    tree = parse_cell(code) if isinstance(code, str) else code
    pending: list[ast.AST] = [tree] if tree else []
    while pending:
        node = pending.pop()
        if isinstance(node, _DEFINITIONS):
            found.add(node.name)
            found.update(
                name for each in ast.walk(node) if isinstance(each, ast.Global) for name in each.names
            )
            continue
        pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(getattr(node, "ctx", None), ast.Store) or getattr(node, "attr", "") in _MUTATORS:
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            found.update([node.id] if isinstance(node, ast.Name) else [])
    return found


def compared(source: str) -> list[str]:
    """The variables that a cell compares by size, outside its loops and definitions."""
    tree = parse_cell(source)
    found = []
    pending: list[ast.AST] = [tree] if tree else []
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            found += [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
        elif not isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.For, ast.While)):
            pending += ast.iter_child_nodes(node)
    return sorted(set(found))


def typed_tables(source: str) -> set[str]:
    """The variables that a cell sets to a DataFrame whose values it spells out."""
    tree = parse_cell(source)
    literals: set[str] = set()
    found: set[str] = set()

    def is_literal(node: ast.AST) -> bool:
        if isinstance(node, ast.Dict | ast.List | ast.Tuple):
            return any(map(is_literal, node.values if isinstance(node, ast.Dict) else node.elts))
        return isinstance(node, ast.Constant) or getattr(node, "id", "") in literals

    for statement in tree.body if tree else ():
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="DataFrame"), [data, *_])):
                found.update([name] * is_literal(data))
            case ast.Assign([ast.Name(name)], ast.Dict() | ast.List() as value) if is_literal(value):
                literals.add(name)
    return found


def main_function(source: str) -> str | None:
    """The last top-level function that no other one uses."""
    tree = parse_cell(source)
    functions = [each for each in (tree.body if tree else ()) if isinstance(each, ast.FunctionDef)]
    functions = [each for each in functions if each.name != "main" and not each.name.startswith("test")]
    helpers = {name for each in functions for name in _reads_and_writes(each)[0] - {each.name}}
    functions.sort(key=lambda each: each.name not in helpers)
    return functions[-1].name if functions else None


def without_rivals(tests: str, solution: str) -> str:
    """The tests without their own versions of the solution's functions and classes, which they would test instead."""
    try:
        tree = parse_python(tests)
    except SyntaxError:
        return tests
    program = parse_cell(solution)
    defined = {each.name for each in (program.body if program else ()) if isinstance(each, _DEFINITIONS)}
    defined = {name for name in defined if not name.lower().startswith("test")}
    for statement in list(tree.body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            statement.names = [each for each in statement.names if (each.asname or each.name) not in defined]
            if not statement.names:
                tree.body.remove(statement)
        elif isinstance(statement, (*_DEFINITIONS, ast.Assign)) and _bound_by(statement) & defined:
            tree.body.remove(statement)
    return ast.unparse(tree)


def _bound_by(statement: ast.Assign | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> set[str]:
    if isinstance(statement, ast.Assign):
        return {target.id for target in statement.targets if isinstance(target, ast.Name)}
    return {statement.name}


def outline(source: str) -> str:
    """What a cell defines, with `...` for every value and body."""
    tree = parse_cell(source)
    return "\n".join(dict.fromkeys(_outline(tree.body if tree else [])))


def _outline(statements: list[ast.stmt]) -> Iterator[str]:
    for statement in statements:
        match statement:
            case ast.FunctionDef(name, arguments):
                yield f"def {name}({ast.unparse(arguments)}): ..."
            case ast.ClassDef(name, body=body):
                yield "\n    ".join([f"class {name}:", *(list(_outline(body)) or ["..."])])
            case ast.Assign([ast.Name(name)]):
                yield f"{name} = ..."


def _reads_and_writes(tree: ast.AST) -> tuple[set[str], set[str]]:
    reads: set[str] = set()
    writes: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            (reads if isinstance(node.ctx, ast.Load) else writes).add(node.id)
        elif isinstance(node, ast.alias):
            writes.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            writes.add(node.arg)
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
            writes.add(node.name)
    return reads, writes
