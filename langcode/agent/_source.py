"""Finding out what a cell's source imports, binds and reads. This parses it on the host, and never runs it."""

from __future__ import annotations

import ast
import functools
import re
import warnings
from collections.abc import Iterator

_MAGIC = re.compile(r"^([ \t]*+)(?:([\w, ]++=)[ \t]*)?(?:%{1,2}[A-Za-z]|![^=]).*", re.M)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MUTATORS = ("append", "extend", "insert", "add", "update", "setdefault")


def parse_python(source: str) -> ast.Module:
    """Parse plain Python. Raises `SyntaxError` for anything else, including source that is too deeply nested."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The kernel will give any warning, such as for an invalid escape.
        try:
            return ast.parse(source)
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(str(error) or "too deeply nested") from None


@functools.lru_cache(maxsize=64)
def parse_cell(source: str) -> ast.Module | None:
    """Parse a cell, or return None if it is invalid. Each magic or `!command` becomes a call on the same line.

    The tree is cached, so callers must not change it.
    """
    for text in (source, _MAGIC.sub(r"\1\2get_ipython()", source)):
        try:
            return parse_python(text)
        except SyntaxError:
            continue
    return None


def split_imports(source: str) -> tuple[str, str]:
    """Split a cell into the imports at its top, and the rest.

    Later imports stay in the rest, since they may depend on the lines above them, such as a change to `sys.path`.
    """
    tree = parse_cell(source)
    end = 0
    for statement in tree.body if tree else ():
        if isinstance(statement, ast.Import | ast.ImportFrom):
            end = statement.end_lineno or end
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            if statement.lineno == end:  # A line such as `import os; os.getcwd()` cannot be split.
                end = 0
            break
    lines = source.split("\n")
    return "\n".join(lines[:end]).strip(), "\n".join(lines[end:]).strip("\n")


def imported(source: str) -> list[tuple[str, str]]:
    """List a cell's top-level imports, as `("os", "")` for `import os` and `("os", "sep")` for an import from it."""
    tree = parse_cell(source)
    found = []
    for statement in tree.body if tree else ():
        if isinstance(statement, ast.Import):
            found += [(alias.name, "") for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            found += [(statement.module, alias.name) for alias in statement.names]
    return found


def fingerprint(source: str) -> str:
    """Return a text that is the same for cells that differ only in comments and layout."""
    try:
        return ast.dump(parse_python(source))
    except (SyntaxError, RecursionError):
        return " ".join(source.split())


def needed_names(source: str) -> set[str]:
    """Return the names that a cell reads before it has bound them, so that they must exist already."""
    return bound_and_needed_names(source)[1]


def bound_and_needed_names(source: str) -> tuple[set[str], set[str]]:
    """Return the names that a cell binds, and those that must exist already. `y = x + 1` gives `({"y"}, {"x"})`."""
    tree = parse_cell(source)
    bound: set[str] = set()
    needed: set[str] = set()
    needed_when_called: set[str] = set()
    for statement in tree.body if tree else ():
        reads, writes = _reads_and_writes(statement)
        if isinstance(statement, DEFINITIONS):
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
    """Return the variables that a cell or a statement sets or changes, as `x = 1`, `x[0] = 1` and `x.append(1)` do."""
    found: set[str] = set()
    tree = parse_cell(code) if isinstance(code, str) else code
    pending: list[ast.AST] = [tree] if tree else []
    while pending:
        node = pending.pop()
        if isinstance(node, DEFINITIONS):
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
            if isinstance(node, ast.Name):
                found.add(node.id)
    return found


def compared_variables(source: str) -> list[str]:
    """Return the variables that a cell compares with `<`, `<=`, `>` or `>=`, outside its loops and definitions."""
    tree = parse_cell(source)
    found = []
    pending: list[ast.AST] = [tree] if tree else []
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            found += [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
        elif not isinstance(node, (*DEFINITIONS, ast.Lambda, ast.For, ast.While)):
            pending += ast.iter_child_nodes(node)
    return sorted(set(found))


def typed_tables(source: str) -> set[str]:
    """Return the variables that a cell sets to a DataFrame of literal values, such as `pd.DataFrame({"a": [1, 2]})`."""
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
                if is_literal(data):
                    found.add(name)
            case ast.Assign([ast.Name(name)], ast.Dict() | ast.List() as value) if is_literal(value):
                literals.add(name)
    return found


def main_function(source: str) -> str | None:
    """Guess which function HumanEval's `check(candidate)` should test: the last one that no other function uses."""
    tree = parse_cell(source)
    functions = [each for each in (tree.body if tree else ()) if isinstance(each, ast.FunctionDef)]
    functions = [each for each in functions if each.name != "main" and not each.name.startswith("test")]
    helpers = {name for each in functions for name in _reads_and_writes(each)[0] - {each.name}}
    functions.sort(key=lambda each: each.name not in helpers)
    return functions[-1].name if functions else None


def without_redefinitions(tests: str, solution: str) -> str:
    """Remove the tests' own definitions and imports of the solution's functions and classes.

    A model that writes tests often solves the task again. Its tests would then test that copy, and not the
    solution.
    """
    try:
        tree = parse_python(tests)
    except SyntaxError:
        return tests
    program = parse_cell(solution)
    defined = {each.name for each in (program.body if program else ()) if isinstance(each, DEFINITIONS)}
    defined = {name for name in defined if not name.lower().startswith("test")}
    for statement in list(tree.body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            statement.names = [each for each in statement.names if (each.asname or each.name) not in defined]
            if not statement.names:
                tree.body.remove(statement)
        elif isinstance(statement, (*DEFINITIONS, ast.Assign)) and _bound_by(statement) & defined:
            tree.body.remove(statement)
    return ast.unparse(tree)


def _bound_by(statement: ast.Assign | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> set[str]:
    if isinstance(statement, ast.Assign):
        return {target.id for target in statement.targets if isinstance(target, ast.Name)}
    return {statement.name}


def outline(source: str) -> str:
    """List what a cell defines, with `...` for every value and body, as in `def area(radius): ...`."""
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
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
            writes.add(node.name)
    return reads, writes
