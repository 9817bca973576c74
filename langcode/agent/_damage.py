"""Follows a loss of data from variable to variable, so that later answers which rest on it are warned of.

If a cell lost rows in `df`, then `by_region = df.groupby(...)` is damaged too, and `df = pd.read_csv(...)` is sound
again. This reads the cells' source, so it does not see data that travels through files or `globals()`.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import re
from collections.abc import Iterable, Iterator
from types import UnionType

from langcode.agent._records import Attempt
from langcode.agent._source import assigned, parse_cell
from langcode.jupyter._adapter import TranscriptEntry

Warnings = frozenset[TranscriptEntry]

_NONE: Warnings = frozenset()
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)


class Damage:
    """Knows which variables hold damaged data, after the cells that it has followed.

    Attributes:
        variables: The warnings that bear on each variable.
    """

    def __init__(self) -> None:
        self.variables: dict[str, Warnings] = {}
        self._read_by: dict[str, set[str]] = {}
        """The variables that each function or class reads when it is called."""
        self._read = _NONE
        self._origins: dict[ast.AST, Warnings] = {}

    def follow(self, entry: TranscriptEntry) -> None:
        if entry.kind == "warning":
            for name in entry.names:
                self.variables[name] = self.variables.get(name, _NONE) | {entry}
        elif entry.kind == "set":
            self.variables.pop(entry.names[0], None)
        elif self.variables or re.search(r"\b(def|class|lambda)\b", entry.code):
            # A cell that failed may not have reached the line that loads the table again.
            self._follow_cell(entry.code, is_certain=entry.status == "ok")

    def read_by(self, source: str) -> Warnings:
        """Return the warnings about the variables that a cell would read."""
        trial = copy.copy(self)
        trial.variables, trial._read_by, trial._read = dict(self.variables), dict(self._read_by), _NONE
        trial._follow_cell(source)
        return trial._read

    @classmethod
    def caused_by(cls, attempt: Attempt) -> Iterator[TranscriptEntry]:
        """Yield an entry for each of the attempt's warnings that is about lost data, with the variables it left so."""
        assert attempt.solution is not None
        tree = parse_cell(attempt.solution.source)
        changes = attempt.changes.variables if attempt.changes else ()
        for text in attempt.warnings:
            words = set(re.findall(r"\w+", text))
            shrunk = {each.name for each in changes if each.loses_data and each.name in words}
            # A warning about a watched call begins with the end of that call's source.
            call, is_about_call, _ = text.partition(" lost data: ")
            damage, mark = cls(), frozenset([TranscriptEntry("warning")])
            for node in ast.walk(tree) if tree else ():
                is_call = is_about_call and isinstance(node, ast.Call) and ast.unparse(node).endswith(call)
                if is_call or _names([node], ast.Store) & shrunk:
                    damage._origins[node] = mark
            damage._follow_cell(attempt.solution.source, tree=tree)
            if names := shrunk | damage.variables.keys():
                yield TranscriptEntry("warning", text=text, names=tuple(sorted(names)))

    def _follow_cell(self, source: str, *, is_certain: bool = True, tree: ast.Module | None = None) -> None:
        if tree := tree or parse_cell(source):
            with contextlib.suppress(RecursionError):
                self._follow_block(tree.body, _NONE, is_certain=is_certain)

    def _follow_block(self, block: Iterable[ast.AST], condition: Warnings, *, is_certain: bool) -> None:
        """`condition` has the warnings about the variables that decide whether the block runs."""
        before = {} if is_certain else dict(self.variables)
        for statement in block:
            self._follow_statement(statement, condition)
        for name, warnings in before.items():
            self.variables[name] = self.variables.get(name, _NONE) | warnings

    def _follow_statement(self, statement: ast.AST, condition: Warnings) -> None:
        match statement:
            case (
                ast.FunctionDef(name)
                | ast.AsyncFunctionDef(name)
                | ast.ClassDef(name)
                | ast.Assign([ast.Name(name)], ast.Lambda())
            ):
                nodes = list(ast.walk(statement))
                self._bind(name, self._origins_in(nodes))
                self._read_by[name] = _names(nodes, ast.Load) - _names(nodes, ast.Store) - _parameters(nodes)
                return
        children = list(ast.iter_child_nodes(statement))
        nodes = [node for child in children if not isinstance(child, _BLOCKS) for node in ast.walk(child)]
        local = _parameters(nodes)
        rebound = _names(nodes, ast.Store | ast.Del) - local
        reads = (_names(nodes, ast.Load) - local) | (
            rebound if isinstance(statement, ast.AugAssign) else set()
        )
        warnings = self._warnings_about(reads) | self._origins_in(nodes) | condition
        self._read |= warnings
        for name in rebound:
            self._bind(name, _NONE if isinstance(statement, ast.Delete) else warnings)
        if blocks := [child for child in children if isinstance(child, _BLOCKS)]:
            always_runs = isinstance(statement, ast.With | ast.AsyncWith | ast.Try)
            self._follow_block(blocks, warnings, is_certain=always_runs)
        elif warnings and isinstance(statement, ast.stmt):
            for name in (assigned(statement) | _changed_in_place(nodes)) - rebound - local:
                self.variables[name] = self.variables.get(name, _NONE) | warnings

    def _bind(self, name: str, warnings: Warnings) -> None:
        self._read_by.pop(name, None)
        self.variables.pop(name, None)
        if warnings:
            self.variables[name] = warnings

    def _origins_in(self, nodes: list[ast.AST]) -> Warnings:
        return _NONE.union(*(self._origins[node] for node in nodes if node in self._origins))

    def _warnings_about(self, names: set[str]) -> Warnings:
        """The warnings about these variables, and about those that the functions among them read."""
        found, pending = set(names), list(names)
        while pending:
            new = self._read_by.get(pending.pop(), set()) - found
            found |= new
            pending += new
        return _NONE.union(*(self.variables.get(name, _NONE) for name in found))


def _names(nodes: list[ast.AST], context: type | UnionType) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def _parameters(nodes: list[ast.AST]) -> set[str]:
    """The names that belong to a function, a lambda or a comprehension."""
    targets = [
        each for node in nodes if isinstance(node, ast.comprehension) for each in ast.walk(node.target)
    ]
    return _names(targets, ast.Store) | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _changed_in_place(nodes: list[ast.AST]) -> set[str]:
    """The tables in calls such as `df.dropna(inplace=True)`."""
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    in_place = [call for call in calls if any(each.arg == "inplace" for each in call.keywords)]
    return _names([node for call in in_place for node in ast.walk(call.func)], ast.Load)
