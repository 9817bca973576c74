"""Compiles expressions and assignments into nodes.

An `exec_node`, or a call of an autogram function, may wait for the user, so it needs a node of its own. The
expression around it is split up in Python's order of evaluation, with temporaries for the values in between.
For example, `total = price + ask()` becomes three nodes:

    __1 = price
    __2 = ask()
    total = __1 + __2

An expression with no such call is left whole.
"""

from __future__ import annotations

import ast
import builtins
import copy
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from langcode.autograms._compiler.builder import Exit, GraphBuilder
from langcode.autograms._program.node_code import COMPREHENSIONS, bound_names, called_name, name, walk_scope
from langcode.autograms._program.nodes import (
    COMPILER_FIELDS,
    PYTHON_ACTIONS,
    TEMPORARY,
    Node,
    Scope,
    make_node,
)
from langcode.autograms._program.templates import escape
from langcode.errors import AutogramError

T = TypeVar("T", bound=ast.AST)


def fault(where: Any, problem: str) -> AutogramError:
    return AutogramError(f"line {where.lineno}: {problem}")


class ExpressionCompiler:
    """Adds the nodes that expressions and assignments need to a graph."""

    def __init__(self, graph: GraphBuilder, functions: Mapping[str, Scope], variables: set[str]) -> None:
        self.graph = graph
        self.functions = functions
        """The autogram functions that the current scope can call, each with its kind of scope."""
        self.globals: set[str] = set()
        """The names that the current function declares `global`."""
        self.written: list[Node] = []
        """The nodes that the author wrote with `exec_node`. Their transitions still have to be checked."""
        self._variables = variables
        """Every name that the program assigns anywhere."""

    def python(self, code: str | ast.stmt, **fields: Any) -> None:
        """Add one node that runs a statement as plain Python."""
        if isinstance(code, ast.stmt):
            exported = sorted(bound_names([code]) & self.globals)
            code = (f"global {', '.join(exported)}\n" if exported else "") + self.source(code)
        self.graph.add(Node(action="python_function", instruction=code, **fields))

    def source(self, tree: ast.AST) -> str:
        """Return the tree as the text of an instruction. The tree must have no `exec_node` left in it."""
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id == "exec_node":
                raise fault(
                    node,
                    "exec_node must be called at the top level or in a top-level function, and not in a "
                    "class, lambda, generator, nested function or `case` guard. Those run as plain Python.",
                )
        if isinstance(tree, ast.Assign):
            tree.lineno = self.graph.line
        return escape(ast.unparse(tree))

    def needs_nodes(self, tree: ast.AST) -> bool:
        """Whether the tree has an `exec_node`, a call of an autogram function, or a `:=` to a global."""
        return any(
            self._is_node_call(node) or (isinstance(node, ast.NamedExpr) and node.target.id in self.globals)
            for node in walk_scope([tree], stop=(ast.Lambda, ast.GeneratorExp))
        )

    def _is_node_call(self, tree: ast.AST) -> bool:
        return (called := called_name(tree)) == "exec_node" or called in self.functions

    def text(self, tree: ast.expr) -> str:
        """Like `value`, but return the remaining expression as source text."""
        return self.source(self.value(tree))

    def value(self, tree: ast.expr) -> ast.expr:
        """Add the nodes that an expression needs, and return a plain Python expression for its value."""
        if not self.needs_nodes(tree):
            return tree
        _refuse_template_string(tree)
        if isinstance(tree, ast.NamedExpr) and tree.target.id in self.globals:
            held: ast.expr = self.hold(self.value(tree.value))
            self.assign(tree.target, held)
            if isinstance(held, ast.Name):
                self.graph.stands_for(held.id, ast.unparse(tree))
            return held
        is_chain = isinstance(tree, ast.Compare) and len(tree.ops) > 1
        if is_chain or self._is_node_call(tree) or isinstance(tree, (ast.BoolOp, ast.IfExp, *COMPREHENSIONS)):
            result = self.graph.temporary(ast.unparse(tree))
            self._compute(result, tree)
            return name(result)
        return self.with_operands(tree)

    def evaluate(self, tree: ast.expr) -> None:
        """Compile an expression whose value is not used."""
        if isinstance(tree, ast.Call) and self._is_node_call(tree):
            self._add_call_node("", tree)
        elif not _is_settled(rest := self.value(tree)):
            self.python(ast.Expr(rest))

    def assign(self, target: ast.expr, tree: ast.expr) -> None:
        if isinstance(target, ast.Name) and target.id not in self.globals:
            if isinstance(tree, ast.Call) and self._is_node_call(tree):
                return self._add_call_node(target.id, tree)
        elif self.needs_nodes(target):
            return self._assign_in_steps(target, self.hold(self.value(tree)))
        return self.python(ast.Assign([target], self.value(tree)))

    def _assign_in_steps(self, target: ast.expr, held: ast.expr) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            return self.python(ast.Assign([self.value(target)], held))
        items = [(item, name(self.graph.temporary())) for item in target.elts]
        pattern = ast.Tuple(
            [ast.Starred(slot) if isinstance(item, ast.Starred) else slot for item, slot in items]
        )
        self.python(ast.Assign([pattern], held))
        for item, slot in items:
            self.assign(item.value if isinstance(item, ast.Starred) else item, slot)
        return None

    def hold(self, tree: Any) -> Any:
        """Add a node that stores the expression's value in a temporary, and return an expression that reads it.

        This fixes the value before a later call can change the variables that it came from.
        """
        match tree:
            case _ if tree is None or _is_settled(tree):
                return tree
            case ast.Starred():
                return ast.Starred(self.hold(ast.List([tree])))
            case ast.Slice():
                return ast.Slice(self.hold(tree.lower), self.hold(tree.upper), self.hold(tree.step))
            case ast.Tuple():
                return ast.Tuple([self.hold(item) for item in tree.elts])
            case ast.FormattedValue():
                return ast.FormattedValue(self.hold(ast.JoinedStr([tree])), -1, None)
        source = self.source(tree)
        result = self.graph.temporary(source)
        self.python(f"{result} = {source}")
        return name(result)

    def with_operands(self, tree: T) -> T:
        """Add the nodes that the tree's operands need, and return a copy of it that is plain Python.

        Operands to the left of the last one that needs nodes go into temporaries, to keep Python's order.
        """
        tree = _copy(tree)
        operands = list(_operands(tree))
        last = max((i for i, operand in enumerate(operands) if self.needs_nodes(operand[0])), default=-1)
        for index, (operand, replace, is_mapping) in enumerate(operands[: last + 1]):
            operand = self.value(operand)
            if index < last and not (isinstance(tree, ast.Call) and index == 0 and self._is_library(operand)):
                operand = self.hold(ast.Dict([None], [operand]) if is_mapping else operand)
            replace(operand)
        return tree

    def _is_library(self, callee: ast.expr) -> bool:
        """Whether the callee is a name such as `print` or `os.path.join`, which the program never assigns.

        It needs no temporary, so a memory that is saved during the call does not have to hold it.
        """
        root = callee
        while isinstance(root, ast.Attribute):
            root = root.value
        if not isinstance(root, ast.Name) or root.id in self._variables or TEMPORARY.match(root.id):
            return False
        return root is not callee or root.id in self.functions or hasattr(builtins, root.id)

    def _compute(self, result: str, tree: ast.expr) -> None:
        """Add nodes that store in `result` a call, a comprehension, or an expression that short-circuits."""
        graph, target = self.graph, name(result)
        done: list[Exit] = []
        match tree:
            case ast.Call():
                self._add_call_node(result, tree)
            case ast.BoolOp():
                is_or = isinstance(tree.op, ast.Or)
                self.assign(target, tree.values[0])
                for tested, operand in itertools.pairwise(tree.values):
                    label = f"if {graph.as_written(ast.unparse(tested))}"
                    done += graph.fork(f"not {result}" if is_or else result, label, is_negated=is_or)
                    self.assign(target, operand)
            case ast.IfExp():
                otherwise = graph.fork(self.text(tree.test))
                self.assign(target, tree.body)
                done, graph.open = graph.open, otherwise
                self.assign(target, tree.orelse)
            case ast.Compare():
                left = self.hold(self.value(tree.left))
                compared = None
                for operator, operand in zip(tree.ops, tree.comparators, strict=True):
                    if compared:
                        done += graph.fork(result, f"if {graph.as_written(ast.unparse(compared))}")
                    right = self.hold(self.value(operand))
                    compared = ast.Compare(left, [operator], [right])
                    self.assign(target, compared)
                    left = right
            case ast.ListComp() | ast.SetComp() | ast.DictComp():
                self._comprehension(result, copy.deepcopy(tree))
        graph.open += done

    @contextmanager
    def loop(self, target: ast.expr, iterable: ast.expr) -> Iterator[Exit]:
        """Compile a `for` loop, whose body the caller adds inside the `with`.

        Yields the exit that `continue` jumps to. Afterwards, the open transition is the loop's normal end.
        """
        graph = self.graph
        header = f"for {ast.unparse(target)} in {ast.unparse(iterable)}"
        line, items = graph.line, graph.temporary()
        self.python(f"{items} = __loop__({self.text(iterable)})", shown_as="start of the loop")
        again = graph.bookmark()
        stem = graph.wildcard("for")
        item = ast.Attribute(name(items), "item")
        first = self.graph.temporary() if self.needs_nodes(target) else None
        with graph.inside(f"loop {graph.number('loop')}"):
            takes_item = ast.Assign([name(first) if first else target], item)
            self.python(
                takes_item,
                name=f"{stem}.a",
                boolean_condition=f"{items}.advance()",
                shown_as=graph.as_written(header),
            )
            if first:
                self.assign(target, name(first))
            yield again
            graph.go_to(again.target)
        graph.line = line
        self.python(f"del {items}", name=f"{stem}.b", shown_as="end of the loop")

    def _comprehension(self, result: str, tree: ast.ListComp | ast.SetComp | ast.DictComp) -> None:
        self._rename_loop_variables(tree)
        empty = {ast.ListComp: "[]", ast.SetComp: "{*()}", ast.DictComp: "{}"}[type(tree)]
        self.python(f"{result} = {empty}", shown_as=self.graph.as_written(result))

        def collect(method: str, item: ast.expr) -> None:
            text = self.text(item)
            self.python(f"{result}.{method}({text})", shown_as=f"collect {self.graph.as_written(text)}")

        def nest(depth: int) -> None:
            if depth < len(tree.generators):
                generator = tree.generators[depth]
                with self.loop(generator.target, generator.iter):
                    skipped = [exit for test in generator.ifs for exit in self.graph.fork(self.text(test))]
                    nest(depth + 1)
                    self.graph.open += skipped
            elif isinstance(
                tree, ast.DictComp
            ):  # From Python 3.15, `{**each for ...}` has a key and no value.
                collect(
                    "update",
                    ast.Dict([tree.key], [tree.value]) if tree.value else ast.Dict([None], [tree.key]),
                )
            elif isinstance(tree.elt, ast.Starred):
                collect("extend" if isinstance(tree, ast.ListComp) else "update", tree.elt.value)
            else:
                collect("append" if isinstance(tree, ast.ListComp) else "add", tree.elt)

        nest(0)

    def _rename_loop_variables(self, tree: ast.ListComp | ast.SetComp | ast.DictComp) -> None:
        """Rename a comprehension's variables to temporaries, so that they do not overwrite the scope's own."""
        targets = sorted(bound_names(generator.target for generator in tree.generators))
        names = {target: self.graph.temporary(target) for target in targets}
        outside = set(ast.walk(tree.generators[0].iter))

        def rename(match: re.Match[str]) -> str:
            return f"${names.get(match[1], match[1])}"

        for node in ast.walk(tree):
            if node in outside:
                continue
            _refuse_template_string(node)
            if isinstance(node, ast.Name):
                node.id = names.get(node.id, node.id)
            elif isinstance(node, ast.arg):
                node.arg = names.get(node.arg, node.arg)
            elif isinstance(node, ast.Call) and called_name(node) == "exec_node":
                for keyword in node.keywords:
                    value = _literal(keyword.value, keyword.arg)
                    if keyword.arg == "action" and value in PYTHON_ACTIONS:
                        raise fault(node, "in a comprehension, write Python as itself, not as an exec_node.")
                    if keyword.arg in ("instruction", "transition_question") and isinstance(value, str):
                        keyword.value = ast.Constant(re.sub(r"(?<!\\)\$(\w+)", rename, value))

    def _add_call_node(self, variable: str, call: ast.Call) -> None:
        """Add the node for an `exec_node` or a call of an autogram function. Its output goes to `variable`."""
        if (callee := called_name(call) or "") in self.functions:
            instruction = self.source(self.with_operands(call))
            instruction = f"{variable} = {instruction}" if variable else instruction
            self.graph.add(Node(action=self.functions[callee], instruction=instruction))
            return
        if call.args or any(keyword.arg is None for keyword in call.keywords):
            raise fault(
                call, "exec_node takes keywords only, as in exec_node(action='chat', instruction='...')."
            )
        fields = {str(keyword.arg): _literal(keyword.value, keyword.arg) for keyword in call.keywords}
        if reserved := COMPILER_FIELDS.intersection(fields):
            raise fault(call, f"the compiler sets {min(reserved)}. Leave it out.")
        node = make_node(fields, call.lineno)
        if node.function:
            raise fault(call, f"the name {node.name!r} would declare a function. Write it with def.")
        if variable:
            node = dataclasses.replace(node, instruction=f"{variable}={_assignable(node)}")
        line, self.graph.line = self.graph.line, call.lineno
        added = self.graph.add(node, written=True)
        self.written.append(dataclasses.replace(added, on_error=node.on_error))
        self.graph.line = line


def _refuse_template_string(tree: ast.AST) -> None:
    """A `t"..."` string shows its reader the source of each expression, so the compiler cannot rewrite those."""
    if type(tree).__name__ == "TemplateStr":
        raise fault(
            tree,
            "a t-string cannot call exec_node or an autogram function, or be in a comprehension that does. "
            "Make the call in a statement of its own.",
        )


def _assignable(node: Node) -> str:
    """Return the node's instruction in a form that can follow `variable=`."""
    if node.action not in PYTHON_ACTIONS:
        return f" {node.instruction}" if node.instruction.startswith("=") else node.instruction
    try:
        statements = ast.parse(node.instruction.strip().replace("\\$", "").replace("$", "")).body
    except SyntaxError:
        # The linker reports the error, unless the code is valid once its `$` variables are filled in.
        return node.instruction
    if len(statements) != 1 or not isinstance(statements[0], ast.Expr | ast.Assign):
        raise fault(node, "this instruction is not one expression, so it has no value to assign.")
    return node.instruction.strip()


def _literal(tree: ast.expr, field: str | None) -> Any:
    """Return the value of an `exec_node` argument, which must be a literal or a sum of literals."""
    try:
        match tree:
            case ast.BinOp(op=ast.Add()):
                return _literal(tree.left, field) + _literal(tree.right, field)
            case ast.JoinedStr() if all(isinstance(part, ast.Constant) for part in tree.values):
                return "".join(map(ast.literal_eval, tree.values))
        return ast.literal_eval(tree)
    except (ValueError, TypeError):
        raise fault(
            tree,
            f"{field} must be known when the program is compiled, and `{ast.unparse(tree)}` is not. "
            "To insert a variable into an instruction, write $name inside the string.",
        ) from None


def _is_settled(tree: ast.expr) -> bool:
    """Whether the expression is a constant or a temporary, whose value no later call can change."""
    return isinstance(tree, ast.Constant) or (isinstance(tree, ast.Name) and bool(TEMPORARY.match(tree.id)))


def _copy(tree: T) -> T:
    """Copy a syntax node just deeply enough that replacing its operands leaves the original unchanged."""
    tree = copy.copy(tree)
    for field, value in ast.iter_fields(tree):
        if isinstance(value, list):
            setattr(
                tree, field, [copy.copy(item) if isinstance(item, ast.keyword) else item for item in value]
            )
    return tree


def _operands(tree: ast.AST) -> Iterator[tuple[ast.expr, Callable[[ast.expr], None], bool]]:
    """Yield each operand in order of evaluation, with a function to replace it and whether `**` unpacks it."""

    def in_list(items: list[Any], index: int, is_mapping: bool = False) -> Any:
        return items[index], lambda new: items.__setitem__(index, new), is_mapping

    def in_field(owner: ast.AST, field: str, is_mapping: bool = False) -> Any:
        return getattr(owner, field), lambda new: setattr(owner, field, new), is_mapping

    if isinstance(tree, ast.Dict):
        for index, key in enumerate(tree.keys):
            if key is not None:
                yield in_list(tree.keys, index)
            yield in_list(tree.values, index, key is None)
        return
    for field, value in ast.iter_fields(tree):
        if isinstance(value, ast.expr) and field != "target":
            yield in_field(tree, field)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, ast.keyword):
                    yield in_field(item, "value", item.arg is None)
                elif isinstance(item, ast.expr):
                    yield in_list(value, index)
