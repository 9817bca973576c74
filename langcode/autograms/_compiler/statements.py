"""Compiles Python statements into nodes: functions, branches, loops and exception handlers."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from langcode.autograms._compiler.builder import Exit, GraphBuilder
from langcode.autograms._compiler.expressions import ExpressionCompiler, fault
from langcode.autograms._program.node_code import (
    DEFINITIONS,
    bound_names,
    declared_global,
    name,
    parameters_of,
    walk_scope,
)
from langcode.autograms._program.nodes import (
    LETTERS,
    RETURN,
    SCOPES,
    TEMPORARY,
    Node,
    Scope,
    candidates,
    check_entry,
    check_exit,
    is_in_statement,
    owner_of,
)
from langcode.errors import AutogramError

_PART_OF_THE_LANGUAGE = SCOPES | {"exec_node", "debug_checkpoint"}
_NEVER_PLAIN = (
    *(ast.Return, ast.Break, ast.Continue, ast.For, ast.While),
    *(ast.Import, ast.ImportFrom, ast.Global, *DEFINITIONS),
)


def parse(source: str) -> ast.Module:
    try:
        tree = ast.parse(source, "<autogram>")
        # Some errors, such as `break` outside a loop, are found only by compiling.
        compile(tree, "<autogram>", "exec", dont_inherit=True)
    except SyntaxError as error:
        raise AutogramError(f"line {error.lineno or 1}: this is not valid Python: {error.msg}.") from None
    except (RecursionError, MemoryError, ValueError) as error:
        raise AutogramError(f"Python cannot compile this source: {error or 'it is too deep'}.") from None
    return tree


def compile_module(tree: ast.Module) -> list[Node]:
    compiler = _Compiler(tree)
    try:
        return compiler.compile()
    except (RecursionError, ValueError) as error:
        raise AutogramError(
            f"line {compiler.graph.line}: this statement is too intricate ({error}). Split it."
        ) from None


@dataclass
class _LoopJumps:
    """A loop that is being compiled: where `continue` goes, and the exits of its `break` statements."""

    again: Exit
    breaks: list[Exit] = field(default_factory=list)


@dataclass
class _FinallyBlock:
    """A `try` with a `finally` that is being compiled.

    Attributes:
        outcome: The temporary that records how the `try` ended: 0 for normally, an exception, or the number
            (from 1) of an item of `jumps`.
        jumps: Each `return`, `break` or `continue` that must run the `finally` first: its source, and a
            function that compiles the rest of the jump.
        exits: The transitions that lead into the `finally`.
    """

    outcome: str
    jumps: list[tuple[str, Callable[[], None]]] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)


class _Compiler:
    """Compiles one module: its top level first, and then each autogram function."""

    def __init__(self, tree: ast.Module) -> None:
        self.graph = GraphBuilder()
        self._tree = tree
        self._autogram_functions = [
            each for each in tree.body if isinstance(each, ast.FunctionDef) and _is_autogram_function(each)
        ]
        self._functions = {
            each.name: _scope_of(each) or "local_function" for each in self._autogram_functions
        }
        stored = (each for each in ast.walk(tree) if isinstance(each, ast.Name | ast.arg))
        self._code = ExpressionCompiler(self.graph, self._functions, bound_names(stored))
        self._locals: set[str] = set()
        self._enclosing: list[_LoopJumps | _FinallyBlock] = []
        self._futures = ""

    def compile(self) -> list[Node]:
        self._check_names()
        self._body(self._tree.body)
        self.graph.go_to("quit")
        for definition in self._autogram_functions:
            self._function(definition)
        nodes = self.graph.nodes()
        self._check_jumps({node.key: node for node in nodes})
        return nodes

    def _check_names(self) -> None:
        """Refuse a variable that is named like a temporary, or like one of the autogram functions."""
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Name) and TEMPORARY.fullmatch(node.id):
                raise fault(node, f"names like {node.id} belong to the compiler. Choose another.")
        by_name = {definition.name: definition for definition in self._autogram_functions}
        for statement in self._tree.body:
            shared = (n for each in ast.walk(statement) if isinstance(each, ast.Global) for n in each.names)
            for bound in bound_names([statement]).union(shared):
                if by_name.get(bound, statement) is not statement:
                    raise fault(
                        statement,
                        f"{bound} is also the function on line {by_name[bound].lineno}. Functions are read "
                        "before anything runs, so their names cannot be used again.",
                    )

    def _check_jumps(self, nodes: dict[str, Node]) -> None:
        """Check the transitions and interjections that the author wrote in `exec_node` calls."""
        for source in self._code.written:
            if source.condition_interjection and is_in_statement(source):
                raise source.fault("an interjection cannot go into a loop or a handler. Move it outside.")
            for target in filter(None, [*source.transitions, source.on_error]):
                if target == "quit" or RETURN.fullmatch(target):
                    check_exit(source, "")
                    if target != "quit" and not owner_of(source):
                        raise source.fault("'return' is outside a function. To end the program, use 'quit'.")
                elif target != "next" and not target.startswith("$"):
                    for key in candidates(source, target, nodes):
                        check_entry(source, nodes[key])
                        check_exit(source, nodes[key].block)

    def _function(self, definition: ast.FunctionDef) -> None:
        graph, code = self.graph, self._code
        code.globals = declared_global(definition.body)
        parameters = _without_annotations(definition.args)
        self._locals = bound_names([*definition.body, *parameters_of(parameters)]) - code.globals
        code.functions = {key: scope for key, scope in self._functions.items() if key not in self._locals}
        graph.function, graph.line = definition.name, definition.lineno
        with graph.inside(f"{definition.name}()"):
            entry = Node(
                name=f"{definition.name}({ast.unparse(parameters)})",
                action="transition",
                def_type=_scope_of(definition) or "def",
                notes=ast.get_docstring(definition) or "",
            )
            graph.add(entry)
            self._body(definition.body)
        for exit in graph.detach():
            # A function that ends with an `exec_node` returns that node's output. Any other returns None, as
            # in Python.
            exit.target = "return" if exit.written else "return None"

    def _body(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.graph.line = statement.lineno
            self.graph.statement = _first_line(statement)
            self._statement(statement)

    def _statement(self, statement: ast.stmt) -> None:
        code = self._code
        match statement:
            case ast.Pass() | ast.Global() | ast.AnnAssign(value=None):
                pass
            case ast.Expr():
                code.evaluate(statement.value)
            case (
                ast.Assign(targets=[target], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                code.assign(target, value)
            case ast.Assign() | ast.AugAssign() | ast.Assert() if not code.needs_nodes(statement):
                code.python(statement)
            case ast.Assign():
                held = code.hold(code.value(statement.value))
                for target in statement.targets:
                    code.assign(target, held)
            case ast.AugAssign():
                self._augmented(statement)
            case ast.Assert():
                label = f"assert {self.graph.as_written(ast.unparse(statement.test))}"
                holds = self.graph.fork(
                    code.text(ast.UnaryOp(ast.Not(), statement.test)), label, is_negated=True
                )
                failure = ast.Assert(ast.Constant(False), statement.msg and code.value(statement.msg))
                code.python(failure, shown_as="the assert fails")
                self.graph.open += holds
            case ast.Delete():
                if shared := bound_names([statement]) & code.globals:
                    raise fault(
                        statement, f"a function cannot delete the global {min(shared)}. Set it to None."
                    )
                for target in statement.targets:
                    code.python(ast.Delete([code.value(target)]))
            case ast.Raise():
                code.python(code.with_operands(statement))
            case ast.Import() | ast.ImportFrom():
                self._import(statement)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._definition(statement)
            case ast.If():
                self._if(statement)
            case ast.While() | ast.For():
                self._loop(statement)
            case ast.Break() | ast.Continue():
                self._leave_loop(isinstance(statement, ast.Break))
            case ast.Return():
                value = code.value(statement.value or ast.Constant(None))
                guarded = any(isinstance(block, _FinallyBlock) for block in self._enclosing)
                self._return(code.source(code.hold(value) if guarded else value))
            case ast.Try() | ast.TryStar() | ast.With() | ast.Match() if self._is_plain(statement):
                code.python(statement)
            case ast.Try():
                self._try(statement)
            case ast.With():
                self._with(statement)
            case ast.Match():
                self._match(statement)
            case _:
                is_star = isinstance(statement, ast.TryStar)
                kind = "except* around loops, jumps or nodes" if is_star else _first_line(statement)
                raise fault(statement, f"`{kind}` is not supported. Move it to a module in python_modules.")

    def _is_plain(self, statement: ast.stmt) -> bool:
        """Whether the whole compound statement can run as plain Python, in one node."""
        return not (
            self._code.needs_nodes(statement) or any(isinstance(n, _NEVER_PLAIN) for n in ast.walk(statement))
        )

    def _augmented(self, statement: ast.AugAssign) -> None:
        code = self._code
        target = copy.copy(statement.target)
        if not isinstance(target, ast.Name):
            target.value = code.hold(code.value(target.value))
        if isinstance(target, ast.Subscript):
            target.slice = code.hold(code.value(target.slice))
        total = name(self.graph.temporary(ast.unparse(statement.target)))
        code.python(f"{total.id} = {code.source(target)}")
        code.python(ast.AugAssign(total, statement.op, code.value(statement.value)))
        self.graph.shown_as[total.id] = "the result"
        code.assign(target, total)

    def _import(self, statement: ast.Import | ast.ImportFrom) -> None:
        if isinstance(statement, ast.ImportFrom):
            if statement.level:
                raise fault(statement, "an autogram is in no package, so an import cannot be relative.")
            if statement.module == "__future__":
                if any(alias.name == "annotations" for alias in statement.names):
                    self._futures = "from __future__ import annotations\n"
                return
            if statement.module == "langcode.autograms":
                for alias in statement.names:
                    if alias.name in _PART_OF_THE_LANGUAGE and alias.asname not in (None, alias.name):
                        raise fault(
                            statement, f"{alias.name} is part of the language, and cannot be renamed."
                        )
                names = [each for each in statement.names if each.name not in _PART_OF_THE_LANGUAGE | {"*"}]
                statement = ast.ImportFrom(statement.module, names, 0)
        if statement.names:
            self._code.python(statement)

    def _definition(self, statement: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        if isinstance(statement, ast.FunctionDef) and statement in self._autogram_functions:
            defaults = [*statement.args.defaults, *filter(None, statement.args.kw_defaults)]
            self._code.source(ast.Tuple(defaults))  # Raises if a default value has an `exec_node`.
            if not all(isinstance(default, ast.Constant) for default in defaults):
                self._code.python(f"__define__({statement.name!r})")
            return
        for node in ast.walk(statement):
            if isinstance(node, ast.FunctionDef) and _scope_of(node):
                raise fault(node, f"@{_scope_of(node)} goes alone, on a top-level function without yield.")
            if isinstance(node, ast.Global) and self.graph.function:
                raise fault(node, "`global` is not supported in a function or class inside a function.")
        # An autogram function's variables are the globals of the plain Python inside it, so a `nonlocal` that
        # names one must become `global`.
        statement = _NonlocalToGlobal(self._locals).visit(copy.deepcopy(statement))
        if self._futures and statement.name not in self._code.globals:
            self._code.python(self._futures + self._code.source(statement))
        else:
            self._code.python(statement)

    def _if(self, statement: ast.If) -> None:
        """Compile an `if` and its `elif`s as one wildcard.

        A new wildcard starts when the letters run out, or when a condition needs nodes of its own.
        """
        graph, done = self.graph, []
        rest: list[ast.stmt] = [statement]
        while len(rest) == 1 and isinstance(rest[0], ast.If):
            graph.line = line = rest[0].lineno
            condition = self._code.text(rest[0].test)
            stem = graph.wildcard("if")
            letters = iter(LETTERS)
            for letter in letters:
                arm = cast(ast.If, rest[0])
                graph.line = arm.lineno
                graph.arm(f"{stem}.{letter}", condition)
                self._body(arm.body)
                done += graph.detach()
                rest = arm.orelse
                match rest:
                    case [ast.If(test=test)] if letter < "y" and not self._code.needs_nodes(test):
                        condition = self._code.source(test)
                    case _:
                        break
            graph.line = line
            graph.arm(f"{stem}.{next(letters)}")
        self._body(rest)
        graph.open += done

    def _loop(self, statement: ast.While | ast.For) -> None:
        graph = self.graph

        def body(again: Exit) -> list[Exit]:
            self._enclosing.append(loop := _LoopJumps(again))
            self._body(statement.body)
            self._enclosing.pop()
            return loop.breaks

        if isinstance(statement, ast.For):
            with self._code.loop(statement.target, statement.iter) as again:
                breaks = body(again)
        else:
            again = graph.bookmark()
            condition = self._code.text(statement.test)
            stem = graph.wildcard("while")
            with graph.inside(f"loop {graph.number('loop')}"):
                graph.arm(f"{stem}.a", condition)
                breaks = body(again)
                graph.go_to(again.target)
            graph.line = statement.lineno
            graph.arm(f"{stem}.b")
        self._body(statement.orelse)
        graph.open += breaks

    def _leave_loop(self, is_break: bool) -> None:
        block = self._enclosing[-1]
        if isinstance(block, _FinallyBlock):
            self._through_finally(block, lambda: self._leave_loop(is_break))
        elif is_break:
            block.breaks += self.graph.detach()
        else:
            self.graph.go_to(block.again.target)

    def _return(self, value: str) -> None:
        guards = [block for block in self._enclosing if isinstance(block, _FinallyBlock)]
        if guards:
            self._through_finally(guards[-1], lambda: self._return(value))
        else:
            self.graph.add(Node(action="transition", transitions=[f"return {value}"]))

    def _through_finally(self, guard: _FinallyBlock, jump: Callable[[], None]) -> None:
        """Compile a jump out of a `try`: go to its `finally` first, after which `_try` compiles the `jump`."""
        guard.jumps.append((self.graph.statement, jump))
        self._code.python(f"{guard.outcome} = {len(guard.jumps)}", shown_as=self.graph.statement)
        guard.exits += self.graph.detach()

    def _try(self, statement: ast.Try) -> None:
        if not statement.finalbody:
            return self._try_except(statement)
        graph, code = self.graph, self._code
        guard, catch = _FinallyBlock(graph.temporary()), graph.fresh_name("try")
        code.python(f"{guard.outcome} = 0", shown_as="try")
        self._enclosing.append(guard)
        with graph.inside(f"guard {guard.outcome}", on_error=catch):
            if statement.handlers:
                self._try_except(statement)
            else:
                self._body(statement.body)
        self._enclosing.pop()
        guard.exits += graph.detach()
        graph.line = statement.lineno
        code.python(f"{guard.outcome} = _last_error", name=catch, shown_as="on an exception")
        graph.open += guard.exits
        with graph.inside(f"except {guard.outcome}"):
            self._body(statement.finalbody)
        for number, (written, jump) in enumerate(guard.jumps, 1):
            graph.statement = written
            otherwise = graph.fork(f"{guard.outcome} == {number}", f"after {written}")
            jump()
            graph.open = otherwise
        otherwise = graph.fork(f"{guard.outcome} != 0", "after an exception")
        code.python(f"raise {guard.outcome}", shown_as="raise")
        graph.open += otherwise
        return None

    def _try_except(self, statement: ast.Try) -> None:
        """Compile the body, `except` clauses and `else` of a `try`, without its `finally`."""
        graph, code = self.graph, self._code
        error, catch = graph.temporary("the exception"), graph.fresh_name("try")
        with graph.inside(on_error=catch):
            self._body(statement.body)
        self._body(statement.orelse)
        done = graph.detach()
        graph.line = statement.lineno
        code.python(f"{error} = _last_error", name=catch, shown_as="on an exception")
        with graph.inside(f"except {error}"):
            for handler in statement.handlers:
                graph.line = handler.lineno
                kind = handler.type and f"__isinstance__({error}, {code.text(handler.type)})"
                written = f"except {ast.unparse(handler.type)}" if handler.type else "except"
                otherwise = graph.fork(kind or "True", written)
                if handler.name:
                    code.assign(ast.Name(handler.name, ast.Store()), name(error))
                self._body(handler.body)
                if handler.name and graph.open:
                    code.python(f"{handler.name} = None; del {handler.name}", shown_as="end of except")
                done += graph.open
                graph.open = otherwise
            code.python(f"raise {error}", shown_as="raise")
        graph.open += done

    def _with(self, statement: ast.With) -> None:
        """Compile a `with` as a `try` around an `ExitStack`."""
        stack = self.graph.temporary()
        self._code.python(f"{stack} = __stack__()", shown_as="start of with")
        self.graph.shown_as |= {
            f"{stack}.enter_context": _first_line(statement),
            f"{stack}.__exit__": "with passes it on",
            f"{stack}.close": "end of with",
        }
        template = (
            f"try: pass\nexcept:\n if not {stack}.__exit__(*__exc_info__()): raise\nfinally: {stack}.close()"
        )
        guarded = cast(ast.Try, ast.parse(template).body[0])
        guarded.body = []
        for item in statement.items:
            enter = ast.Call(ast.Attribute(name(stack), "enter_context"), [item.context_expr], [])
            guarded.body.append(
                ast.Assign([item.optional_vars], enter) if item.optional_vars else ast.Expr(enter)
            )
        for node in ast.walk(guarded):
            if isinstance(node, ast.stmt | ast.ExceptHandler):
                node.lineno = statement.lineno
        guarded.body += statement.body
        self._try(guarded)

    def _match(self, statement: ast.Match) -> None:
        """Compile a `match`: plain Python finds the number of the matching case, and nodes branch on it."""
        graph, chosen = self.graph, self.graph.temporary()
        chooser = ast.Match(self._code.value(statement.subject), [])
        for number, case in enumerate(statement.cases, 1):
            chooser.cases.append(
                ast.match_case(case.pattern, case.guard, ast.parse(f"{chosen} = {number}").body)
            )
        self._code.python(f"{chosen} = 0", shown_as="start of match")
        self._code.python(chooser, shown_as=_first_line(statement))
        done = []
        for number, case in enumerate(statement.cases, 1):
            graph.line = case.pattern.lineno
            guard = f" if {ast.unparse(case.guard)}" if case.guard else ""
            otherwise = graph.fork(f"{chosen} == {number}", f"case {ast.unparse(case.pattern)}{guard}")
            self._body(case.body)
            done += graph.open
            graph.open = otherwise
        graph.open += done


class _NonlocalToGlobal(ast.NodeTransformer):
    """Turns `nonlocal` into `global` for the variables of an autogram function."""

    def __init__(self, variables: set[str]) -> None:
        self._variables = variables

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer = self._variables
        declared = {n for each in walk_scope(node.body) if isinstance(each, ast.Nonlocal) for n in each.names}
        self._variables = outer - (bound_names([*node.body, *parameters_of(node.args)]) - declared)
        self.generic_visit(node)
        self._variables = outer
        return node

    def visit_Nonlocal(self, node: ast.Nonlocal) -> list[ast.stmt]:
        return [ast.Global([n]) if n in self._variables else ast.Nonlocal([n]) for n in node.names]


def _first_line(statement: ast.stmt) -> str:
    header: Any = copy.copy(statement)
    header.body = header.orelse = header.handlers = header.finalbody = header.cases = []
    return ast.unparse(header).partition("\n")[0].removesuffix(":")


def _scope_of(definition: ast.FunctionDef) -> Scope | None:
    """Return the function's scope decorator, such as "local_function", or None. `@function()` counts too."""
    for decorator in definition.decorator_list:
        if (written := ast.unparse(decorator).removesuffix("()")) in SCOPES:
            return cast(Scope, written)
    return None


def _is_autogram_function(definition: ast.FunctionDef) -> bool:
    """Whether a top-level function becomes nodes. A generator, or one with another decorator, does not."""
    if len(definition.decorator_list) > (1 if _scope_of(definition) else 0):
        return False
    return not any(isinstance(node, ast.Yield | ast.YieldFrom) for node in walk_scope(definition.body))


def _without_annotations(arguments: ast.arguments) -> ast.arguments:
    arguments = copy.deepcopy(arguments)
    for parameter in parameters_of(arguments):
        parameter.annotation = None
    return arguments
