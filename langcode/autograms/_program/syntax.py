"""Questions about Python syntax trees that the compiler and the linker both ask."""

import ast
import re
import textwrap
from collections.abc import Iterable, Iterator

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_OWN_SCOPE = (*DEFINITIONS, ast.Lambda)


def walk_scope(roots: Iterable[ast.AST], stop: tuple[type, ...] = _OWN_SCOPE) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it does not look inside the nodes that `stop` names."""
    stack = list(roots)
    while stack:
        node = stack.pop()
        yield node
        if not isinstance(node, stop):
            stack += ast.iter_child_nodes(node)


def bound_names(roots: Iterable[ast.AST]) -> set[str]:
    """The names that these statements or parameters bind in their own scope."""
    nodes = list(walk_scope(roots))
    targets = [node.target for node in nodes if isinstance(node, ast.comprehension)]
    private = set(walk_scope(targets))
    names = set()
    for node in nodes:
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()) if node not in private:
                names.add(node.id)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.arg(arg=name) | ast.MatchMapping(rest=str(name)):
                names.add(name)
            case _ if isinstance(node, (*DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
                names.add(node.name or "")
    return names - {""}


def parameters_of(arguments: ast.arguments) -> list[ast.arg]:
    return [each for each in ast.iter_child_nodes(arguments) if isinstance(each, ast.arg)]


def declared_global(roots: Iterable[ast.AST]) -> set[str]:
    return {name for node in walk_scope(roots) if isinstance(node, ast.Global) for name in node.names}


def called_name(node: ast.AST) -> str | None:
    """`f` for `f(...)`."""
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def name(identifier: str) -> ast.Name:
    return ast.Name(identifier, ast.Load())


def unindented(source: str) -> str:
    """Source in a triple-quoted string is often indented with the code around it."""
    return textwrap.dedent(source) if re.match(r"(?:[ \t]*\n)*[ \t]+\S", source) else source
