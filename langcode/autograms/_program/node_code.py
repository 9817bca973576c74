"""Compiles the Python inside a node: an instruction, a call, a condition or a returned value.

The functions at the top answer questions about syntax trees. `_compiler/` uses them too.
"""

from __future__ import annotations
import __future__

import ast
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal

from langcode.autograms._program.templates import CodeTemplate, Lookup, TemplateError

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_OWN_SCOPE = (*DEFINITIONS, ast.Lambda)

Shape = Literal["statements", "call", "expression"]


def walk_scope(roots: Iterable[ast.AST], stop: tuple[type, ...] = _OWN_SCOPE) -> Iterator[ast.AST]:
    """Like `ast.walk`, but do not look inside the types in `stop`. By default, that is functions and classes."""
    stack = list(roots)
    while stack:
        node = stack.pop()
        yield node
        if not isinstance(node, stop):
            stack += ast.iter_child_nodes(node)


def bound_names(roots: Iterable[ast.AST]) -> set[str]:
    """Return the names that these statements or parameters assign or delete in their own scope."""
    nodes = list(walk_scope(roots))
    targets = [node.target for node in nodes if isinstance(node, ast.comprehension)]
    comprehension_variables = set(walk_scope(targets))
    names = set()
    for node in nodes:
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()) if node not in comprehension_variables:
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
    """Return "f" if the node is a call `f(...)`, and otherwise None."""
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def name(identifier: str) -> ast.Name:
    return ast.Name(identifier, ast.Load())


def unindented(source: str) -> str:
    """Dedent source whose first line is indented, as it often is inside a triple-quoted string."""
    return textwrap.dedent(source) if re.match(r"(?:[ \t]*\n)*[ \t]+\S", source) else source


@dataclass(slots=True)
class CompiledCode:
    """A node's Python, compiled, with what the runner and the linker need to know about it."""

    main: CodeType
    """Evaluates to the node's output. For a call, it evaluates to a dict of the arguments by name."""
    variable: str | None = None
    """The variable in which the runner stores the output."""
    unpack: CodeType | None = None
    """Code that stores a call's output, if the target is not a plain name, as in `a, b = f()`."""
    output_variable: str | None = None
    """If `main` does its own assignment, as in `x += 1`, the variable whose new value is the node's output."""
    callee: str = ""
    """For a call, the name of the autogram function."""
    global_names: tuple[str, ...] = ()
    """The variables that the code declares `global`."""
    defines: str | None = None
    """The name of the class or decorated function that the code defines."""
    is_import: bool = False
    is_definition: bool = False
    binds: set[str] = field(default_factory=set)
    definition_inputs: set[str] = field(default_factory=set)
    """The names that a definition reads as it runs, such as base classes. Function bodies are left out."""
    calls: set[str] = field(default_factory=set)
    """The names that `main` calls as plain Python."""


class NodeCode:
    """A node's Python. It is compiled once, or at each visit if it has `$` variables to fill in.

    Attributes:
        fixed: The compiled code, or None if it has `$` variables.
        outline: The code compiled with a dummy value for each `$` variable. The linker's checks use it.
        is_spliced: Whether a `$` variable is outside any string, so that its text becomes code.
    """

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

    def compile(self, lookup: Lookup) -> CompiledCode:
        return _compile(self._source.render(lookup), self._shape)


def _compile(text: str, shape: Shape) -> CompiledCode:
    body = ast.parse(text, "<autogram>").body
    compiled = _call(body) if shape == "call" else _statements(body, shape)
    compiled.global_names = tuple(declared_global(body))
    compiled.binds = bound_names(_without_futures(body)) - set(compiled.global_names)
    compiled.calls = {called for each in body for node in ast.walk(each) if (called := called_name(node))}
    return compiled


def _statements(body: list[ast.stmt], shape: Shape) -> CompiledCode:
    match body:
        case [ast.Expr(value=value)]:
            return CompiledCode(_expression(value))
        case _ if shape == "expression":
            raise SyntaxError("one expression is needed here")
        case [ast.Assign(targets=[ast.Name(id=variable)], value=value)]:
            return CompiledCode(_expression(value), variable)
        case []:
            raise SyntaxError("the instruction is empty")
    compiled = CompiledCode(_module(body))
    last = body[-1]
    match last:
        case (
            ast.Assign(targets=[ast.Name(id=output_variable), *_])
            | ast.AugAssign(target=ast.Name(id=output_variable))
        ):
            compiled.output_variable = output_variable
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
                compiled.definition_inputs = _read_when_defined(last)
    return compiled


def _read_when_defined(tree: ast.AST) -> set[str]:
    if isinstance(tree, ast.Name):
        return {tree.id}
    later = tree.body if isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef) else []
    return {
        n for child in ast.iter_child_nodes(tree) if child not in later for n in _read_when_defined(child)
    }


def _call(body: list[ast.stmt]) -> CompiledCode:
    match body:
        case [ast.Expr(value=ast.Call() as call) | ast.Assign(value=ast.Call() as call)] if called_name(call):
            callee = str(called_name(call))
        case _:
            raise SyntaxError("a call is written f(x) or result = f(x)")
    call.func = ast.Call(name("__bind__"), [ast.Constant(callee)], [])
    compiled = CompiledCode(_expression(call), callee=callee)
    match body[0]:
        case ast.Assign(targets=[ast.Name(id=variable)]):
            compiled.variable = variable
        case ast.Assign(targets=targets):
            compiled.unpack = _module([ast.Assign(targets, name("_last_variable_output"))])
    return compiled


def binder(parameters: ast.arguments) -> CodeType:
    """Compile a lambda that has these parameters, and returns a dict of their values.

    Calling it lets Python itself match arguments to parameters, with the usual defaults and errors.
    """
    names = sorted(bound_names(parameters_of(parameters)))
    by_name = ast.Dict([ast.Constant(each) for each in names], [name(each) for each in names])
    return _expression(ast.Lambda(parameters, by_name))


def _expression(tree: ast.expr) -> CodeType:
    return compile(ast.fix_missing_locations(ast.Expression(tree)), "<autogram>", "eval", dont_inherit=True)


def _module(body: list[ast.stmt]) -> CodeType:
    # `from __future__ import annotations` is passed as a flag, because running the import would leave a
    # variable called `annotations` behind. No other `__future__` import has any effect.
    statements = _without_futures(body)
    flags = __future__.annotations.compiler_flag if statements != body else 0
    tree = ast.fix_missing_locations(ast.Module(statements, []))
    code: CodeType = compile(tree, "<autogram>", "exec", flags, dont_inherit=True)
    return code


def _without_futures(body: list[ast.stmt]) -> list[ast.stmt]:
    return [each for each in body if not (isinstance(each, ast.ImportFrom) and each.module == "__future__")]
