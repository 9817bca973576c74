"""All that one conversation has: its call stack, variables and history.

A scope is a real dict that Python code runs in as its globals, so lambdas, comprehensions and classes see
its variables as they would a function's. What lies beyond a scope is served by its `__builtins__`.
"""

from __future__ import annotations

import builtins
import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from langcode.autograms._nodes import TEMPORARY, Scope
from langcode.autograms._program import Program, Step
from langcode.errors import AutogramError

if TYPE_CHECKING:
    from langcode.autograms._machine import Machine

Variables = dict[str, Any]

SEES_TOP = "<top>"
SEES_DEFINITIONS = "<definitions>"


@dataclass(frozen=True)
class Turn:
    """What the user said, and what came of it. Without `agent`, a function went on from there."""

    user: str | None = None
    instruction: str | None = None
    agent: str | None = None
    is_thought: bool = False
    category: str = ""


@dataclass
class Frame:
    variables: Variables
    prompt: str
    user_prompt: str
    step: Step | None = None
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


class Loop:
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

    def __init__(self, state: State, name: str) -> None:
        self._state = state
        self.__name__ = self.__qualname__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._state.running().call(self.__name__, args, kwargs)

    def __repr__(self) -> str:
        return f"<autogram function {self.__name__}>"


class Beyond(dict[str, Any]):
    """What a scope sees besides its own variables. `kind` is a `SEES_` constant or a function's name."""

    def __init__(self, state: State, kind: str) -> None:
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
class State:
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
        self.machine: Machine | None = None
        self._beyond: dict[str, Beyond] = {}
        self._function_values: dict[str, FunctionValue] = {}
        self.top["__builtins__"] = self.beyond(SEES_TOP)
        self.frames.append(Frame(self.top, config.default_prompt, config.default_user_prompt))

    def beyond(self, kind: str) -> Beyond:
        if kind not in self._beyond:
            self._beyond[kind] = Beyond(self, kind)
        return self._beyond[kind]

    def function_value(self, name: str) -> FunctionValue:
        if name not in self._function_values:
            self._function_values[name] = FunctionValue(self, name)
        return self._function_values[name]

    def is_definition(self, name: str) -> bool:
        return name in self.program.definitions or any(name in names for names in self.imported.values())

    def running(self) -> Machine:
        if self.machine is None or not self.machine.is_on_this_thread():
            raise AutogramError(
                "An autogram function was called outside its conversation's turn, or from another thread. "
                "Use apply_fn."
            )
        return self.machine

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
        """They would only be in the way of saving."""
        for frame in self.frames:
            held = frame.variables if frame.set_aside is None else frame.set_aside
            for name in list(filter(TEMPORARY.fullmatch, held)):
                if frame.step is None or frame.step.index not in self.program.lifetimes.get(name, ()):
                    del held[name]


def definition_of(value: object) -> Definition | None:
    definition = getattr(value, "__autogram__", None) if callable(value) else None
    return definition if isinstance(definition, Definition) and definition.made is value else None


def mark_definition(step: Step, scope: Variables, name: str, inputs: Variables) -> None:
    with contextlib.suppress(AttributeError, TypeError):  # A decorator may return anything.
        scope[name].__autogram__ = Definition(scope[name], step.key, scope, inputs)


def _optional(setting: str, value: Callable[[Machine], object], name: str) -> Callable[[State], object]:
    def get(state: State) -> object:
        return (
            value(state.running())
            if getattr(state.program.config, setting)
            else state.program.namespace[name]
        )

    return get


_LANGUAGE: dict[str, Callable[[State], object]] = {
    "_last_variable_output": lambda state: state.output,
    "_last_state": lambda state: state.last_state,
    "_last_user_reply": lambda state: state.last_user_reply,
    "_last_code": lambda state: state.last_code,
    "_last_code_ok": lambda state: state.last_code_ok,
    "_last_error": lambda state: state.running().caught,
    "debug_checkpoint": lambda state: state.running().debug,
    "self": _optional("self_referential", lambda machine: machine.autogram, "self"),
    "memory_object": _optional("reference_memory_object", lambda machine: machine.memory, "memory_object"),
    "__name__": lambda state: state.module_name,
    # For compiled code, under names that a program's variables do not hide.
    "__bind__": lambda state: state.binder,
    "__define__": lambda state: state.define,
    "__loop__": lambda _: Loop,
    "__stack__": lambda state: state.running().open_stack,
    "__exc_info__": lambda _: sys.exc_info,
    "__isinstance__": lambda _: isinstance,
}
