"""All that one conversation has: its call stack, variables and history.

A scope is a real dict that Python code runs in as its globals, so lambdas, comprehensions and classes see
its variables as they would a function's. Every other name is served by the scope's `__builtins__`.
"""

from __future__ import annotations

import builtins
import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, Protocol

from langcode.autograms._program.nodes import TEMPORARY, Scope
from langcode.autograms._program.program import LinkedNode, Program
from langcode.errors import AutogramError

Variables = dict[str, Any]

SEES_TOP = "<top>"
SEES_DEFINITIONS = "<definitions>"


class Running(Protocol):
    """What a program's own code can reach of the interpreter that is running it."""

    caught: BaseException | None
    names: Mapping[str, object]

    def is_on_this_thread(self) -> bool: ...
    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...
    def debug(self) -> None: ...
    def open_stack(self) -> contextlib.ExitStack: ...


@dataclass(frozen=True)
class Turn:
    """One exchange of the history. `agent` is None where a function answered, and its turns are gone."""

    user: str | None = None
    instruction: str | None = None
    agent: str | None = None
    is_thought: bool = False
    category: str = ""


@dataclass
class Frame:
    """The top level, or one call that is under way."""

    variables: Variables
    prompt: str
    user_prompt: str
    step: LinkedNode | None = None
    function: str | None = None
    scope: Scope = "global_function"
    first_visible_turn: int = 0
    first_own_turn: int = 0
    pending: str | None = None
    """The user's reply, until a chat or a thought in this scope takes it."""
    replies_at_call: int = 0
    set_aside: Variables | None = None
    """The compiler's variables, while a global function shares this scope."""


@dataclass(frozen=True)
class Definition:
    """How to make a class, or a decorated function, again in another process."""

    made: object
    step: str
    scope: Variables
    inputs: Variables


class ForLoop:
    """Where a `for` loop has got to."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.iterator = iter(items)
        self.item = None

    def advance(self) -> bool:
        for self.item in self.iterator:  # noqa: B020
            return True
        return False


class FunctionValue:
    """An autogram function as Python sees it, to keep in a variable or to pass as `key=`."""

    def __init__(self, state: ConversationState, name: str) -> None:
        self._state = state
        self.__name__ = self.__qualname__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._state.running().call(self.__name__, args, kwargs)

    def __repr__(self) -> str:
        return f"<autogram function {self.__name__}>"


class OuterScope(dict[str, Any]):
    """What a scope sees besides its own variables. `kind` is a `SEES_` constant or a function's name."""

    def __init__(self, state: ConversationState, kind: str) -> None:
        # CPython reads these two without asking `__missing__`.
        super().__init__(__import__=builtins.__import__, __build_class__=builtins.__build_class__)
        self.kind = kind
        self._state = state
        function = state.program.functions.get(kind)
        self._own = function.variables if function else frozenset()

    def __missing__(self, name: str) -> Any:
        state = self._state
        if name in self._own:
            raise UnboundLocalError(
                f"cannot access local variable {name!r} where it is not associated with a value"
            )
        if name in state.top and (self.kind != SEES_DEFINITIONS or state.is_definition(name)):
            return state.top[name]
        if name in state.program.functions:
            return state.function_value(name)
        if name in _LANGUAGE:
            return _LANGUAGE[name](state)
        return state.program.namespace[name]


@dataclass(eq=False, repr=False)
class ConversationState:
    """Everything that must be remembered from one turn to the next."""

    program: Program
    status: Literal["new", "waiting", "finished"] = "new"
    top: Variables = field(default_factory=dict)
    frames: list[Frame] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    replies: int = 0
    """How many times the user has answered."""
    visits: Counter[str] = field(default_factory=Counter)
    visits_at_call: dict[str, list[int]] = field(default_factory=dict)
    """For each node with `required_revisit`, those nodes' visits when it last made its call."""
    output: Any = None
    last_state: str | None = None
    last_user_reply: str | None = None
    last_code: str | None = None
    last_code_ok: bool | None = None
    binders: dict[str, Callable[..., Variables]] = field(default_factory=dict)
    """A function's default values live in its binder."""
    imported: dict[str, Variables] = field(default_factory=dict)
    """What each import node has bound."""
    module_name: str = "__main__"

    def __post_init__(self) -> None:
        config = self.program.config
        self.interpreter: Running | None = None
        self._outer_scopes: dict[str, OuterScope] = {}
        self._function_values: dict[str, FunctionValue] = {}
        self.top["__builtins__"] = self.outer_scope(SEES_TOP)
        self.frames.append(Frame(self.top, config.default_prompt, config.default_user_prompt))

    def outer_scope(self, kind: str) -> OuterScope:
        if kind not in self._outer_scopes:
            self._outer_scopes[kind] = OuterScope(self, kind)
        return self._outer_scopes[kind]

    def function_value(self, name: str) -> FunctionValue:
        if name not in self._function_values:
            self._function_values[name] = FunctionValue(self, name)
        return self._function_values[name]

    def is_definition(self, name: str) -> bool:
        return name in self.program.definitions or any(name in names for names in self.imported.values())

    def running(self) -> Running:
        if self.interpreter is None or not self.interpreter.is_on_this_thread():
            raise AutogramError(
                "An autogram function was called outside its conversation's turn, or from another thread. "
                "Use apply_fn."
            )
        return self.interpreter

    def define(self, name: str) -> None:
        """Evaluate a function's default values."""
        binder = eval(self.program.functions[name].binder, self.top)
        binder.__qualname__ = name
        self.binders[name] = binder

    def binder(self, name: str) -> Callable[..., Variables]:
        if name not in self.binders:
            if name not in self.program.functions:
                raise NameError(f"there is no autogram function {name!r}")
            self.define(name)
        return self.binders[name]

    def lookup(self, name: str) -> object:
        """The value of `$name`. A built-in or a module is no variable: `$id` is undefined until it is set."""
        variables = self.frames[-1].variables
        try:
            value = variables[name] if name in variables else variables["__builtins__"][name]
        except (KeyError, UnboundLocalError):
            return None
        is_provided = value is self.program.namespace.get(name) and name not in variables
        return None if is_provided and (callable(value) or isinstance(value, ModuleType)) else value

    def drop_spent_temporaries(self) -> None:
        """Delete the compiler's variables that no later node reads, since they might not be savable."""
        for frame in self.frames:
            held = frame.variables if frame.set_aside is None else frame.set_aside
            for name in list(filter(TEMPORARY.fullmatch, held)):
                if frame.step is None or frame.step.index not in self.program.lifetimes.get(name, ()):
                    del held[name]


def definition_of(value: object) -> Definition | None:
    definition = getattr(value, "__autogram__", None) if callable(value) else None
    return definition if isinstance(definition, Definition) and definition.made is value else None


def mark_definition(step: LinkedNode, scope: Variables, name: str, inputs: Variables) -> None:
    with contextlib.suppress(AttributeError, TypeError):  # A decorator may return anything.
        scope[name].__autogram__ = Definition(scope[name], step.key, scope, inputs)


def _optional(setting: str, name: str) -> Callable[[ConversationState], object]:
    """A name that the language provides only if a setting is on."""

    def get(state: ConversationState) -> object:
        is_on = getattr(state.program.config, setting)
        return (state.running().names if is_on else state.program.namespace)[name]

    return get


_LANGUAGE: dict[str, Callable[[ConversationState], object]] = {
    "_last_variable_output": lambda state: state.output,
    "_last_state": lambda state: state.last_state,
    "_last_user_reply": lambda state: state.last_user_reply,
    "_last_code": lambda state: state.last_code,
    "_last_code_ok": lambda state: state.last_code_ok,
    "_last_error": lambda state: state.running().caught,
    "debug_checkpoint": lambda state: state.running().debug,
    "self": _optional("self_referential", "self"),
    "memory_object": _optional("reference_memory_object", "memory_object"),
    "__name__": lambda state: state.module_name,
    # For compiled code, under names that a program's variables do not hide.
    "__bind__": lambda state: state.binder,
    "__define__": lambda state: state.define,
    "__loop__": lambda _: ForLoop,
    "__stack__": lambda state: state.running().open_stack,
    "__exc_info__": lambda _: sys.exc_info,
    "__isinstance__": lambda _: isinstance,
}
