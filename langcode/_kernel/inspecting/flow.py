"""Following a value through a cell's syntax tree: from an expression to the places where it is used."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator


class Flow:
    """Knows each node's parent, and where each variable is read. Scopes and the order of lines are ignored."""

    def __init__(self, tree: ast.AST) -> None:
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self._reads: dict[str, list[ast.AST]] = defaultdict(list)
        for node in self.parents:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._reads[node.id].append(node)

    def uses(self, value: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Yield each node that stands for the value, with its parent. `x = value` gives every read of `x`."""
        pending, followed = [value], set()
        while pending:
            node = pending.pop()
            parent = self.parents[node]
            target = None
            if isinstance(parent, ast.Assign) and len(parent.targets) == 1:
                target = parent.targets[0]
            elif isinstance(parent, ast.AnnAssign):
                target = parent.target
            elif isinstance(parent, ast.withitem):
                target = parent.optional_vars
            if not isinstance(target, ast.Name):
                yield node, parent
            elif target.id not in followed:
                followed.add(target.id)
                pending += self._reads[target.id]


def called_name(node: ast.AST) -> str:
    """Return "read_csv" for `pd.read_csv(path)` or `read_csv(path)`, and an empty string for what is not a call."""
    return getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""
