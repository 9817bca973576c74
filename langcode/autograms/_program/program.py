"""The graph, ready to run: each node's text compiled, and each transition resolved and checked."""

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
from langcode.autograms._program.code import Code, Shape, binder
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
from langcode.autograms._program.syntax import bound_names, parameters_of
from langcode.autograms._program.templates import CodeTemplate, Prose, TemplateError
from langcode.errors import AutogramError, UsageError


@dataclass(eq=False, slots=True, repr=False)
class LinkedNode:
    """A node in the form that runs: its text compiled, and its transitions pointing at other steps."""

    node: Node
    key: str
    index: int
    text: Prose | CodeTemplate | None = None
    code: Code | None = None
    variable: str | None = None
    condition: Code | None = None
    question: Prose | None = None
    handling: tuple[str, ...] = ()
    """The variables that may hold the exception being handled here, innermost first."""
    targets: list[Target] = field(default_factory=list)
    on_error: LinkedNode | None = None
    owner: str | None = None
    """The function that it is in."""

    def codes(self) -> Iterator[Code]:
        returned = (target.value for target in self.targets if isinstance(target, Return))
        return filter(None, (self.code, self.condition, *returned))

    def successors(self) -> Iterator[LinkedNode]:
        for target in (*self.targets, self.on_error):
            if isinstance(target, LinkedNode):
                yield target
            elif isinstance(target, Wildcard):
                yield from target.steps


@dataclass(slots=True)
class Wildcard:
    """`x.*`, or `x.n` if `in_turn`."""

    steps: list[LinkedNode]
    in_turn: bool


@dataclass(slots=True)
class Return:
    value: Code | None


@dataclass(slots=True)
class Named:
    """`$variable`."""

    variable: str


class Quit:
    pass


Target = LinkedNode | Wildcard | Return | Named | Quit


@dataclass
class Function:
    name: str
    entry: LinkedNode
    binder: CodeType
    parameters: set[str]
    default_names: set[str]
    variables: frozenset[str] = frozenset()
    reads_top: bool = False
    mentions: set[str] = field(default_factory=set)
    """The functions that it names."""


class Program:
    """Nodes are only ever added, so a `LinkedNode` stays valid for the conversations that hold it."""

    def __init__(self, config: AutogramConfig) -> None:
        self.config = config
        self.origin = ""
        """What goes before a place in a message: the file's name, if there is one."""
        self.steps: dict[str, LinkedNode] = {}
        self.functions: dict[str, Function] = {}
        self.provided = _provided_names(config)
        allowed = vars(builtins) if config.python_built_ins is None else config.python_built_ins
        if unknown := [name for name in allowed if not hasattr(builtins, name)]:
            raise UsageError(f"python_built_ins has {unknown[0]!r}, which is not one of Python's built-ins.")
        self.namespace = {name: getattr(builtins, name) for name in allowed} | self.provided
        self.start: LinkedNode | None = None
        self.interjections: list[LinkedNode] = []
        self.definitions: frozenset[str] = frozenset()
        """The top level's imports and classes, which even a local function sees."""
        self.lifetimes: dict[str, range] = {}
        """For each of the compiler's variables, the indexes of the steps during which it is needed."""
        self._variables: set[str] = set()
        self._is_linked = False
        self._editing = threading.Lock()

    def add(self, node: Node) -> None:
        with self._editing:
            self._add(node)

    def _add(self, node: Node) -> None:
        check_node(node)
        if earlier := self.steps.get(node.key):
            raise node.fault(f"the name is already taken ({earlier.node.place}).")
        step = LinkedNode(node, node.key, len(self.steps), owner=owner_of(node))
        step.handling = tuple(reversed(re.findall(r"/except (\w+)", node.block)))
        try:
            self._read_text(step)
            if node.function:
                self.functions[node.function] = _function(node.function, step)
        except SyntaxError as error:
            raise node.fault(f"{_excerpt(error)}is not valid here: {error.msg}.") from None
        except TemplateError as error:
            raise node.fault(str(error)) from None
        if self._is_linked or self.start:
            self.steps = self.steps.copy()  # Conversations may be reading it.
        self.steps[step.key] = step
        self._is_linked = False

    def _code(self, text: str, shape: Shape) -> Code:
        return Code(text, shape, self.config.allow_code_injection)

    def _read_text(self, step: LinkedNode) -> None:
        node = step.node
        if node.action in PYTHON_ACTIONS:
            step.code = self._code(node.instruction, "call" if node.action in SCOPES else "statements")
        else:
            step.variable, text = node.split_instruction()
            step.text = CodeTemplate(text) if node.action == "run_code" else Prose(text)
        if node.boolean_condition:
            step.condition = self._code(node.boolean_condition, "expression")
        if node.transition_question:
            step.question = Prose(node.transition_question)
        for template in (*node.user_instruction_transitions, node.user_interjection):
            Prose(template)

    def link(self) -> None:
        """Resolve and check every transition and call, unless no node has been added since the last time."""
        with self._editing:
            if not self._is_linked:
                self._link()

    def _link(self) -> None:
        if not self.steps:
            raise AutogramError("this autogram has no nodes.")
        steps = list(self.steps.values())
        for step in steps:
            self._link_step(step)
        self.interjections = [step for step in steps if step.node.condition_interjection]
        if len(self.interjections) >= len(LETTERS):
            raise self.interjections[-1].node.fault(f"the limit is {len(LETTERS) - 1} interjections.")
        self._find_owners(steps)
        self._survey_variables(steps)
        self._check_calls(steps)
        self._is_linked = True

    def _link_step(self, step: LinkedNode) -> None:
        node = step.node
        step.targets = [self.resolve(node, target) for target in node.transitions]
        if node.on_error:
            step.on_error = self.steps[candidates(node, node.on_error, self.steps)[0]]
        for key in (key for name in STATE_LISTS for key in getattr(node, name)):
            if key not in self.steps:
                raise node.fault(f"there is no node {key!r}.{suggest(key, self.steps)}")

    def resolve(self, node: Node, target: str) -> Target:
        if target == "quit":
            return Quit()
        if target == "next":
            raise node.fault("'next' is only for autograms written as Python source. Name the node.")
        if re.fullmatch(r"\$\w+", target):
            return Named(target[1:])
        if returned := RETURN.fullmatch(target):
            try:
                return Return(self._code(returned[1], "expression") if returned[1] else None)
            except (SyntaxError, TemplateError) as error:
                raise node.fault(f"`{target}` is not valid: {error.args[0]}") from None
        steps = [self.steps[key] for key in candidates(node, target, self.steps)]
        if len(steps) == 1:
            return steps[0]
        if len({step.condition is None for step in steps[:-1]}) > 1 or (
            steps[-1].condition and not steps[0].condition
        ):
            raise node.fault(
                f"of the targets of {target!r}, all but the last need a boolean_condition, or none."
            )
        return Wildcard(steps, in_turn=target.endswith(".n"))

    def _find_owners(self, steps: list[LinkedNode]) -> None:
        """A compiled node says which function it is in. For the others, the graph's shape does."""
        named = self.config.start_state
        if named is not None and named not in self.steps:
            raise AutogramError(
                f"start_state is {named!r}, and there is no such node.{suggest(named, self.steps)}"
            )
        owners: dict[LinkedNode, str] = {}
        for function in self.functions.values():
            if not function.entry.node.def_type:
                owners = dict.fromkeys(reachable(function.entry), function.name) | owners
        if not steps[0].node.function:
            owners.pop(steps[0], None)  # A function may lead back to the start.
        outside = (step for step in steps if not (owner_of(step.node) or step in owners))
        start = self.steps.get(named or "start1") or next(outside, None)
        for step in reachable(start) if start else ():
            if any(isinstance(target, Return) for target in step.targets) and step not in owners:
                raise step.node.fault("'return' is outside a function. To end the program, use 'quit'.")
            owners.pop(step, None)
        for step in steps:
            step.owner = owner_of(step.node) or owners.get(step)
        self.start = start

    def _survey_variables(self, steps: list[LinkedNode]) -> None:
        bound: defaultdict[str | None, set[str]] = defaultdict(set)
        mentioned: defaultdict[str | None, set[str]] = defaultdict(set)
        definitions: set[str] = set()
        lifetimes: dict[str, range] = {}
        for step in steps:
            node = step.node
            bound[step.owner].update(filter(None, [step.variable]))
            for code in step.codes():
                bound[step.owner] |= code.outline.binds
                if step.owner is None and code.outline.is_definition:
                    definitions |= code.outline.binds
            texts = (node.name, node.instruction, node.boolean_condition, node.transition_question)
            words = set(re.findall(r"\w+", " ".join([*texts, *node.transitions])))
            mentioned[step.owner] |= words
            for temporary in filter(TEMPORARY.fullmatch, words):
                lifetimes[temporary] = range(lifetimes.get(temporary, [step.index])[0], step.index + 1)
        for name, function in self.functions.items():
            function.variables = frozenset(function.parameters | bound[name])
            function.reads_top = "*" in definitions or not bound[None].isdisjoint(
                (mentioned[name] - function.variables) | function.default_names
            )
            function.mentions = mentioned[name] & self.functions.keys()
        self.definitions, self.lifetimes = frozenset(definitions), lifetimes
        self._variables = bound[None].union(*(function.variables for function in self.functions.values()))

    def needs_top_level(self, name: str) -> bool:
        """Whether a function, or one that it may call, names something that the top level sets."""
        found = [name]
        for each in found:
            found += self.functions[each].mentions.difference(found)
        return any(self.functions[each].reads_top for each in found)

    def _check_calls(self, steps: list[LinkedNode]) -> None:
        pauses = functools.cache(self._first_chat)
        for step in steps:
            for code in step.codes():
                outline = code.outline
                if outline.callee and outline.callee not in self.functions and not code.is_spliced:
                    raise step.node.fault(
                        f"there is no autogram function {outline.callee!r}."
                        + (suggest(outline.callee, self.functions) or " Call Python with python_function.")
                    )
                for called in sorted((outline.calls & self.functions.keys()) - self._variables):
                    if chat := pauses(called):
                        raise step.node.fault(
                            f"{called}() waits for the user ({chat.node.place}), and plain Python cannot. "
                            "Call it from a node of its own, or from source outside any class, lambda or "
                            "generator expression. A list comprehension works."
                        )

    def _first_chat(self, function: str) -> LinkedNode | None:
        chats = reachable(self.functions[function].entry, self.functions)
        return next((step for step in chats if step.node.action in CHATS), None)


def reachable(start: LinkedNode, functions: dict[str, Function] | None = None) -> list[LinkedNode]:
    """The steps that can follow `start`: by transitions, and by calls of `functions`."""
    found, seen = [start], {start}
    for step in found:
        called = functions.get(step.code.outline.callee) if functions and step.code else None
        for successor in (*step.successors(), *([called.entry] if called else [])):
            if successor not in seen:
                seen.add(successor)
                found.append(successor)
    return found


def _function(name: str, entry: LinkedNode) -> Function:
    definition = ast.parse(f"def {entry.node.name}: pass").body[0]
    assert isinstance(definition, ast.FunctionDef)
    parameters = parameters_of(definition.args)
    for parameter in parameters:
        parameter.annotation = None
    in_defaults = {each.id for each in ast.walk(definition.args) if isinstance(each, ast.Name)}
    return Function(name, entry, binder(definition.args), bound_names(parameters), in_defaults)


def _excerpt(error: SyntaxError) -> str:
    return f"`{clip(error.text.strip(), 80)}` " if error.text else "its Python "


def _provided_names(config: AutogramConfig) -> dict[str, Any]:
    names: dict[str, Any] = {"math": math, "operator": operator, "functools": functools, "ast": ast}
    for statement in config.python_imports:
        try:
            if not all(isinstance(each, ast.Import | ast.ImportFrom) for each in ast.parse(statement).body):
                raise SyntaxError("write a whole import statement, such as 'import json'")
            exec(statement, {}, names)
        except (SyntaxError, ImportError) as error:
            raise UsageError(f"python_imports has {statement!r}: {error.msg}.") from error
    return names | dict(config.python_modules)
