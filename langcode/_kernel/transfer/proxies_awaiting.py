"""Lets a cell await an exposed function, although a plain call of one gives its value.

Where a cell uses a call as an awaitable, `price(item)` is compiled as `price.aio(item)`.
"""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator

_TAKE_AWAITABLES = {"gather", "create_task", "ensure_future", "wait_for", "as_completed", "shield"}


class AwaitedCalls(ast.NodeTransformer):
    """One of IPython's `ast_transformers`. `exposed` holds the variables that are proxies, or modules of them."""

    def __init__(self, exposed: Container[str]) -> None:
        self._exposed = exposed

    def visit(self, node: ast.AST) -> ast.AST:
        nodes = list(ast.walk(node))
        if not any(isinstance(each, ast.Await) for each in nodes):
            return node
        awaited = [part for each in nodes for place in _awaited(each) for part in _elements(place)]
        variables = {each.id for each in awaited if isinstance(each, ast.Name)}
        for each in nodes:  # As in `calls = [price(item) for item in items]`, which is then gathered.
            if isinstance(each, ast.Assign) and getattr(each.targets[0], "id", None) in variables:
                awaited += _elements(each.value)
        for call in awaited:
            if isinstance(call, ast.Call) and self._is_proxy(call.func):
                # The name may hold something else by the time that this runs.
                arguments = [call.func, ast.Constant("aio"), call.func]
                call.func = ast.copy_location(ast.Call(ast.Name("getattr", ast.Load()), arguments, []), call)
        return node

    def _is_proxy(self, function: ast.expr) -> bool:
        root = function.value if isinstance(function, ast.Attribute) else function
        return isinstance(root, ast.Name) and root.id in self._exposed


def _awaited(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Await):
        return [node.value]
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if name in _TAKE_AWAITABLES:
            return node.args if name == "gather" else node.args[:1]
    return []


def _elements(node: ast.expr) -> Iterator[ast.expr]:
    """The expression itself, or those that make up the collection that it writes out."""
    if isinstance(node, ast.Starred):
        yield from _elements(node.value)
    elif isinstance(node, (ast.ListComp, ast.GeneratorExp)):
        yield node.elt
    elif isinstance(node, (ast.List, ast.Tuple)):
        yield from node.elts
    else:
        yield node
