"""Puts the author's expressions back in place of the compiler's temporaries, for the labels of a drawn graph."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from langcode.autograms._program.nodes import TEMPORARY


def without_temporaries(code: str, meanings: Mapping[str, str]) -> str:
    """Replace each temporary with its meaning. If `__1` means `a or b`, then `not __1` gives `not (a or b)`."""
    if not TEMPORARY.search(code):
        return code
    try:
        return ast.unparse(_Substitution(meanings).visit(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError):  # Such as an instruction in prose, or a loop's header.
        return TEMPORARY.sub(lambda it: meanings.get(it[0], it[0]), code)


class _Substitution(ast.NodeTransformer):
    """Replaces the temporaries in a tree, and removes what `ExpressionCompiler.hold` wrapped their values in."""

    def __init__(self, meanings: Mapping[str, str]) -> None:
        self._meanings = meanings

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self._meanings:
            return node
        try:
            return ast.parse(self._meanings[node.id], mode="eval").body
        except SyntaxError:  # A meaning in words, such as "the exception".
            return ast.Name(self._meanings[node.id])

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        match self.generic_visit(node):
            case ast.Starred(value=ast.List(elts=[ast.Starred() as inner])):
                return inner
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        match self.generic_visit(node):
            case ast.FormattedValue(value=ast.JoinedStr(values=[inner]), conversion=-1, format_spec=None):
                return inner
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        self.generic_visit(node)
        node.values = [
            value if key else _unwrapped(value) for key, value in zip(node.keys, node.values, strict=True)
        ]
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        self.generic_visit(node)
        node.value = node.value if node.arg else _unwrapped(node.value)
        return node


def _unwrapped(mapping: ast.expr) -> ast.expr:
    """Turn `{**options}` into `options`."""
    return mapping.values[0] if isinstance(mapping, ast.Dict) and mapping.keys == [None] else mapping
