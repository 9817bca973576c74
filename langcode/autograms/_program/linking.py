"""`Program`: an autogram's graph, ready to run, with its code compiled and its transitions resolved."""

from __future__ import annotations

import ast
import builtins
import functools
import math
import operator
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from langcode._support.text import clip
from langcode.autograms._config import AutogramConfig
from langcode.autograms._program.node_code import NodeCode, Shape, binder, bound_names, parameters_of
from langcode.autograms._program.nodes import (
    CHATS,
    LETTERS,
    PYTHON_ACTIONS,
    RETURN,
    SCOPES,
    STATE_LISTS,
    TEMPORARY,
    Node,
    candidates,
    check_node,
    owner_of,
    suggest,
)
from langcode.autograms._program.templates import CodeTemplate, TemplateError, TextTemplate
from langcode.errors import AutogramError, UsageError


@dataclass(eq=False, slots=True, repr=False)
class LinkedNode:
    """A `Node` that is ready to run: its text is compiled, and its transitions point to other linked nodes."""

    node: Node
    key: str
    index: int
    text: TextTemplate | CodeTemplate | None = None
    code: NodeCode | None = None
    variable: str | None = None
    condition: NodeCode | None = None
    question: TextTemplate | None = None
    handling: tuple[str, ...] = ()
    """In `except` and `finally` blocks, the temporaries that may hold the current exception, innermost first."""
    targets: list[Target] = field(default_factory=list)
    on_error: LinkedNode | None = None
    owner: str | None = None
    """The name of the function that the node is in, or None at the top level."""

    def codes(self) -> Iterator[NodeCode]:
        returned = (target.value for target in self.targets if isinstance(target, Return))
        return filter(None, (self.code, self.condition, *returned))

    def successors(self) -> Iterator[LinkedNode]:
        for target in (*self.targets, self.on_error):
            if isinstance(target, LinkedNode):
                yield target
            elif isinstance(target, Wildcard):
                yield from target.linked_nodes


@dataclass(slots=True)
class Wildcard:
    """The transition `x.*`, which picks one of `x.a`, `x.b`, ..., or `x.n` (`in_turn`), which takes each in turn."""

    linked_nodes: list[LinkedNode]
    in_turn: bool


@dataclass(slots=True)
class Return:
    """The transition `return`, or `return EXPRESSION`."""

    value: NodeCode | None


@dataclass(slots=True)
class VariableTarget:
    """The transition `$variable`, which goes to the node that the variable names."""

    variable: str


class Quit:
    """The transition `quit`, which ends the conversation."""


Target = LinkedNode | Wildcard | Return | VariableTarget | Quit


@dataclass
class AutogramFunction:
    """A function whose body is nodes, so that it can wait for the user.

    Attributes:
        entry: Its first node.
        binder: Code that evaluates to a function which matches arguments to parameters.
        default_names: The names that the parameters' default values read.
        variables: Its parameters and local variables.
        reads_top: Whether it may read something that the top level sets.
    """

    name: str
    entry: LinkedNode
    binder: CodeType
    parameters: set[str]
    default_names: set[str]
    variables: frozenset[str] = frozenset()
    reads_top: bool = False
    mentions: set[str] = field(default_factory=set)
    """The autogram functions whose names appear in its nodes, and which it may therefore call."""


class Program:
    """The linked graph, which all of an autogram's conversations share.

    Nodes are added but never removed, so a conversation's `LinkedNode` stays valid when the graph grows.
    """

    def __init__(self, config: AutogramConfig) -> None:
        self.config = config
        self.origin = ""
        """The start of error messages, such as "cafe.py, ". It is empty if the program is not from a file."""
        self.linked_nodes: dict[str, LinkedNode] = {}
        self.functions: dict[str, AutogramFunction] = {}
        self.provided = _provided_names(config)
        allowed = vars(builtins) if config.python_built_ins is None else config.python_built_ins
        if unknown := [name for name in allowed if not hasattr(builtins, name)]:
            raise UsageError(f"python_built_ins has {unknown[0]!r}, which is not one of Python's built-ins.")
        self.namespace = {name: getattr(builtins, name) for name in allowed} | self.provided
        self.start: LinkedNode | None = None
        self.interjections: list[LinkedNode] = []
        self.definitions: frozenset[str] = frozenset()
        """The names that the top level imports or defines as plain Python. Even a local function sees these."""
        self.lifetimes: dict[str, range] = {}
        """For each temporary, the indexes from the first node that uses it to the last."""
        self._variables: set[str] = set()
        self._is_linked = False
        self._editing = threading.Lock()

    def add(self, node: Node) -> None:
        with self._editing:
            self._add(node)

    def _add(self, node: Node) -> None:
        check_node(node)
        if earlier := self.linked_nodes.get(node.key):
            raise node.fault(f"the name is already taken ({earlier.node.place}).")
        linked = LinkedNode(node, node.key, len(self.linked_nodes), owner=owner_of(node))
        linked.handling = tuple(reversed(re.findall(r"/except (\w+)", node.block)))
        try:
            self._compile_text(linked)
            if node.function:
                self.functions[node.function] = _function(node.function, linked)
        except SyntaxError as error:
            raise node.fault(f"{_excerpt(error)}is not valid here: {error.msg}.") from None
        except TemplateError as error:
            raise node.fault(str(error)) from None
        if self._is_linked or self.start:
            self.linked_nodes = (
                self.linked_nodes.copy()
            )  # Running conversations may be iterating over the old dict.
        self.linked_nodes[linked.key] = linked
        self._is_linked = False

    def _code(self, text: str, shape: Shape) -> NodeCode:
        return NodeCode(text, shape, self.config.allow_code_injection)

    def _compile_text(self, linked: LinkedNode) -> None:
        node = linked.node
        if node.action in PYTHON_ACTIONS:
            linked.code = self._code(node.instruction, "call" if node.action in SCOPES else "statements")
        else:
            linked.variable, text = node.split_instruction()
            linked.text = CodeTemplate(text) if node.action == "run_code" else TextTemplate(text)
        if node.boolean_condition:
            linked.condition = self._code(node.boolean_condition, "expression")
        if node.transition_question:
            linked.question = TextTemplate(node.transition_question)
        for template in (*node.user_instruction_transitions, node.user_interjection):
            TextTemplate(template)  # Only to report a faulty template now.

    def link(self) -> None:
        """Resolve and check every transition and call, unless no node has been added since the last time."""
        with self._editing:
            if not self._is_linked:
                self._link()

    def _link(self) -> None:
        if not self.linked_nodes:
            raise AutogramError("this autogram has no nodes.")
        linked_nodes = list(self.linked_nodes.values())
        for linked in linked_nodes:
            self._link_node(linked)
        self.interjections = [linked for linked in linked_nodes if linked.node.condition_interjection]
        if len(self.interjections) >= len(LETTERS):
            raise self.interjections[-1].node.fault(f"the limit is {len(LETTERS) - 1} interjections.")
        self._find_owners(linked_nodes)
        self._survey_variables(linked_nodes)
        self._check_calls(linked_nodes)
        self._is_linked = True

    def _link_node(self, linked: LinkedNode) -> None:
        node = linked.node
        linked.targets = [self.resolve(node, target) for target in node.transitions]
        if node.on_error:
            linked.on_error = self.linked_nodes[candidates(node, node.on_error, self.linked_nodes)[0]]
        for key in (key for name in STATE_LISTS for key in getattr(node, name)):
            if key not in self.linked_nodes:
                raise node.fault(f"there is no node {key!r}.{suggest(key, self.linked_nodes)}")

    def resolve(self, node: Node, target: str) -> Target:
        """Return what one of the node's transitions leads to, or raise `AutogramError`."""
        if target == "quit":
            return Quit()
        if target == "next":
            raise node.fault("'next' is only for autograms written as Python source. Name the node.")
        if re.fullmatch(r"\$\w+", target):
            return VariableTarget(target[1:])
        if returned := RETURN.fullmatch(target):
            try:
                return Return(self._code(returned[1], "expression") if returned[1] else None)
            except (SyntaxError, TemplateError) as error:
                raise node.fault(f"`{target}` is not valid: {error.args[0]}") from None
        linked_nodes = [self.linked_nodes[key] for key in candidates(node, target, self.linked_nodes)]
        if len(linked_nodes) == 1:
            return linked_nodes[0]
        if len({linked.condition is None for linked in linked_nodes[:-1]}) > 1 or (
            linked_nodes[-1].condition and not linked_nodes[0].condition
        ):
            raise node.fault(
                f"of the targets of {target!r}, all but the last need a boolean_condition, or none."
            )
        return Wildcard(linked_nodes, in_turn=target.endswith(".n"))

    def _find_owners(self, linked_nodes: list[LinkedNode]) -> None:
        """Set each node's `owner`, and the program's `start`.

        A compiled node's `block` names its function. Any other node belongs to the first function that can
        reach it, unless the start node can reach it too.
        """
        named = self.config.start_state
        if named is not None and named not in self.linked_nodes:
            raise AutogramError(
                f"start_state is {named!r}, and there is no such node.{suggest(named, self.linked_nodes)}"
            )
        owners: dict[LinkedNode, str] = {}
        for function in self.functions.values():
            if not function.entry.node.def_type:
                owners = dict.fromkeys(reachable(function.entry), function.name) | owners
        if not linked_nodes[0].node.function:
            # The first node is top-level even if a function leads back to it.
            owners.pop(linked_nodes[0], None)
        outside = (linked for linked in linked_nodes if not (owner_of(linked.node) or linked in owners))
        start = self.linked_nodes.get(named or "start1") or next(outside, None)
        for linked in reachable(start) if start else ():
            if any(isinstance(target, Return) for target in linked.targets) and linked not in owners:
                raise linked.node.fault("'return' is outside a function. To end the program, use 'quit'.")
            owners.pop(linked, None)
        for linked in linked_nodes:
            linked.owner = owner_of(linked.node) or owners.get(linked)
        self.start = start

    def _survey_variables(self, linked_nodes: list[LinkedNode]) -> None:
        """Work out which variables each function sets and reads, and how long each temporary is needed."""
        bound: defaultdict[str | None, set[str]] = defaultdict(set)
        mentioned: defaultdict[str | None, set[str]] = defaultdict(set)
        definitions: set[str] = set()
        lifetimes: dict[str, range] = {}
        for linked in linked_nodes:
            node = linked.node
            bound[linked.owner].update(filter(None, [linked.variable]))
            for code in linked.codes():
                bound[linked.owner] |= code.outline.binds
                if linked.owner is None and code.outline.is_definition:
                    definitions |= code.outline.binds
            texts = (node.name, node.instruction, node.boolean_condition, node.transition_question)
            words = set(re.findall(r"\w+", " ".join([*texts, *node.transitions])))
            mentioned[linked.owner] |= words
            for temporary in filter(TEMPORARY.fullmatch, words):
                lifetimes[temporary] = range(lifetimes.get(temporary, [linked.index])[0], linked.index + 1)
        for name, function in self.functions.items():
            function.variables = frozenset(function.parameters | bound[name])
            function.reads_top = "*" in definitions or not bound[None].isdisjoint(
                (mentioned[name] - function.variables) | function.default_names
            )
            function.mentions = mentioned[name] & self.functions.keys()
        self.definitions, self.lifetimes = frozenset(definitions), lifetimes
        self._variables = bound[None].union(*(function.variables for function in self.functions.values()))

    def needs_top_level(self, name: str) -> bool:
        """Whether the function, or one that it may call, may read something that the top level sets."""
        found = [name]
        for each in found:
            found += self.functions[each].mentions.difference(found)
        return any(self.functions[each].reads_top for each in found)

    def _check_calls(self, linked_nodes: list[LinkedNode]) -> None:
        """Refuse a call of an unknown autogram function, or a call from plain Python of one that may chat."""
        first_chat = functools.cache(self._first_chat)
        for linked in linked_nodes:
            for code in linked.codes():
                outline = code.outline
                if outline.callee and outline.callee not in self.functions and not code.is_spliced:
                    raise linked.node.fault(
                        f"there is no autogram function {outline.callee!r}."
                        + (suggest(outline.callee, self.functions) or " Call Python with python_function.")
                    )
                for called in sorted((outline.calls & self.functions.keys()) - self._variables):
                    if chat := first_chat(called):
                        raise linked.node.fault(
                            f"{called}() waits for the user ({chat.node.place}), and plain Python cannot. "
                            "Call it from a node of its own, or from source outside any class, lambda or "
                            "generator expression. A list comprehension works."
                        )

    def _first_chat(self, function: str) -> LinkedNode | None:
        chats = reachable(self.functions[function].entry, self.functions)
        return next((linked for linked in chats if linked.node.action in CHATS), None)


def reachable(start: LinkedNode, functions: dict[str, AutogramFunction] | None = None) -> list[LinkedNode]:
    """Return `start` and the nodes that can follow it. If `functions` is given, calls are followed too."""
    found, seen = [start], {start}
    for linked in found:
        called = functions.get(linked.code.outline.callee) if functions and linked.code else None
        for successor in (*linked.successors(), *([called.entry] if called else [])):
            if successor not in seen:
                seen.add(successor)
                found.append(successor)
    return found


def _function(name: str, entry: LinkedNode) -> AutogramFunction:
    definition = ast.parse(f"def {entry.node.name}: pass").body[0]
    assert isinstance(definition, ast.FunctionDef)
    parameters = parameters_of(definition.args)
    for parameter in parameters:
        parameter.annotation = None
    in_defaults = {each.id for each in ast.walk(definition.args) if isinstance(each, ast.Name)}
    return AutogramFunction(name, entry, binder(definition.args), bound_names(parameters), in_defaults)


def _excerpt(error: SyntaxError) -> str:
    return f"`{clip(error.text.strip(), 80)}` " if error.text else "its Python "


def _provided_names(config: AutogramConfig) -> dict[str, Any]:
    """Return the names that a program has without importing them, apart from the built-ins."""
    names: dict[str, Any] = {"math": math, "operator": operator, "functools": functools, "ast": ast}
    for statement in config.python_imports:
        try:
            if not all(isinstance(each, ast.Import | ast.ImportFrom) for each in ast.parse(statement).body):
                raise SyntaxError("write a whole import statement, such as 'import json'")
            exec(statement, {}, names)
        except (SyntaxError, ImportError) as error:
            raise UsageError(f"python_imports has {statement!r}: {error.msg}.") from error
    return names | dict(config.python_modules)
