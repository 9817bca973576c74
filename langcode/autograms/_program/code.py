"""The Python in a node, compiled by CPython: an instruction, a call, a condition or a returned value."""

from __future__ import annotations
import __future__

import ast
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal

from langcode.autograms._program.syntax import (
    DEFINITIONS,
    bound_names,
    called_name,
    declared_global,
    name,
    parameters_of,
    unindented,
)
from langcode.autograms._program.templates import CodeTemplate, Lookup, TemplateError

Shape = Literal["statements", "call", "expression"]


@dataclass(slots=True)
class Compiled:
    main: CodeType
    """Evaluates to the node's output, or for a call to the callee's arguments by name."""
    variable: str | None = None
    """Where the output is stored."""
    unpack: CodeType | None = None
    """Stores a call's output, where the target is more than a name."""
    shown: str | None = None
    """The variable that holds the output once `main` has run."""
    callee: str = ""
    exports: tuple[str, ...] = ()
    """Variables declared `global`."""
    defines: str | None = None
    """The class or decorated function that this statement makes."""
    is_import: bool = False
    is_definition: bool = False
    binds: set[str] = field(default_factory=set)
    reads_at_once: set[str] = field(default_factory=set)
    """What a definition reads outside the bodies of its functions."""
    calls: set[str] = field(default_factory=set)
    """The names that `main` calls as plain Python."""


class Code:
    """Compiled once, or at each visit if it has `$` variables. `outline` is what can be known beforehand."""

    def __init__(self, text: str, shape: Shape, allow_injection: bool = False) -> None:
        self._source = CodeTemplate(unindented(text).strip())
        self._shape = shape
        if self._source.spliced and not allow_injection:
            spliced = self._source.spliced[0]
            raise TemplateError(
                f"${spliced} outside a string would run the variable's text as Python on this machine. "
                f"Write {spliced} for its value, or '${spliced}' for its text. To run it as code, use the "
                "run_code action, or set allow_code_injection=True."
            )
        try:
            self.outline = self.compile(lambda name: "_")
        except SyntaxError:
            if not self._source.spliced:
                raise
            self.outline = _compile("None", "expression")
        self.is_spliced = bool(self._source.spliced)
        self.fixed = self.outline if self._source.is_fixed else None

    def compile(self, lookup: Lookup) -> Compiled:
        return _compile(self._source.render(lookup), self._shape)


def _compile(text: str, shape: Shape) -> Compiled:
    body = ast.parse(text, "<autogram>").body
    compiled = _call(body) if shape == "call" else _statements(body, shape)
    compiled.exports = tuple(declared_global(body))
    compiled.binds = bound_names(_without_futures(body)) - set(compiled.exports)
    compiled.calls = {called for each in body for node in ast.walk(each) if (called := called_name(node))}
    return compiled


def _statements(body: list[ast.stmt], shape: Shape) -> Compiled:
    match body:
        case [ast.Expr(value=value)]:
            return Compiled(_expression(value))
        case _ if shape == "expression":
            raise SyntaxError("one expression is needed here")
        case [ast.Assign(targets=[ast.Name(id=variable)], value=value)]:
            return Compiled(_expression(value), variable)
        case []:
            raise SyntaxError("the instruction is empty")
    compiled = Compiled(_module(body))
    last = body[-1]
    match last:
        case ast.Assign(targets=[ast.Name(id=shown), *_]) | ast.AugAssign(target=ast.Name(id=shown)):
            compiled.shown = shown
        case ast.Import() | ast.ImportFrom():
            compiled.is_import = all(
                isinstance(each, ast.Import | ast.ImportFrom | ast.Global) for each in body
            )
            compiled.is_definition = True
        case _ if isinstance(last, DEFINITIONS):
            compiled.is_definition = True
            alone = all(isinstance(each, ast.ImportFrom | ast.Global) for each in body[:-1])
            if alone and (isinstance(last, ast.ClassDef) or last.decorator_list):
                compiled.defines = last.name
                compiled.reads_at_once = _read_at_once(last)
    return compiled


def _read_at_once(tree: ast.AST) -> set[str]:
    if isinstance(tree, ast.Name):
        return {tree.id}
    later = tree.body if isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef) else []
    return {n for child in ast.iter_child_nodes(tree) if child not in later for n in _read_at_once(child)}


def _call(body: list[ast.stmt]) -> Compiled:
    match body:
        case [ast.Expr(value=ast.Call() as call) | ast.Assign(value=ast.Call() as call)] if called_name(call):
            callee = str(called_name(call))
        case _:
            raise SyntaxError("a call is written f(x) or result = f(x)")
    call.func = ast.Call(name("__bind__"), [ast.Constant(callee)], [])
    compiled = Compiled(_expression(call), callee=callee)
    match body[0]:
        case ast.Assign(targets=[ast.Name(id=variable)]):
            compiled.variable = variable
        case ast.Assign(targets=targets):
            compiled.unpack = _module([ast.Assign(targets, name("_last_variable_output"))])
    return compiled


def binder(parameters: ast.arguments) -> CodeType:
    """Evaluates to a function with these parameters that returns them by name, so CPython binds each call."""
    names = sorted(bound_names(parameters_of(parameters)))
    by_name = ast.Dict([ast.Constant(each) for each in names], [name(each) for each in names])
    return _expression(ast.Lambda(parameters, by_name))


def _expression(tree: ast.expr) -> CodeType:
    return compile(ast.fix_missing_locations(ast.Expression(tree)), "<autogram>", "eval", dont_inherit=True)


def _module(body: list[ast.stmt]) -> CodeType:
    # As a flag, since the import itself would leave a variable behind. No other future has any effect.
    statements = _without_futures(body)
    flags = __future__.annotations.compiler_flag if statements != body else 0
    tree = ast.fix_missing_locations(ast.Module(statements, []))
    code: CodeType = compile(tree, "<autogram>", "exec", flags, dont_inherit=True)
    return code


def _without_futures(body: list[ast.stmt]) -> list[ast.stmt]:
    return [each for each in body if not (isinstance(each, ast.ImportFrom) and each.module == "__future__")]
