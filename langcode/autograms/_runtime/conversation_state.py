"""The state of one conversation (call stack, variables and history), and how calls change it.

Each scope's variables are a real dict, which the program's Python gets as its globals. That way lambdas,
comprehensions and classes can see those variables. Python looks up any other name in the dict's
`__builtins__`, which we set to an `OuterScope` that supplies top-level variables, functions and built-ins.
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

from langcode.autograms._program.linking import LinkedNode, Program, Return, reachable
from langcode.autograms._program.nodes import TEMPORARY, Scope, is_in_statement
from langcode.errors import AutogramError, UsageError

Variables = dict[str, Any]

SEES_TOP = "<top>"
SEES_DEFINITIONS = "<definitions>"


class RunningTurn(Protocol):
    """The part of `NodeRunner` that a program's own code can use, through names such as `_last_error`."""

    caught: BaseException | None
    names: Mapping[str, object]

    def is_on_this_thread(self) -> bool: ...
    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...
    def debug(self) -> None: ...
    def open_stack(self) -> contextlib.ExitStack: ...


@dataclass(frozen=True)
class Turn:
    """One exchange in the history.

    `agent` is None if the user was answered inside a function, whose turns were dropped when it returned.
    """

    user: str | None = None
    instruction: str | None = None
    agent: str | None = None
    is_thought: bool = False
    category: str = ""


@dataclass
class Frame:
    """One entry of the call stack: the top level, or a call in progress. Saved memories hold these fields."""

    variables: Variables
    prompt: str
    user_prompt: str
    current: LinkedNode | None = None
    """The node that is running, or that is waiting for the user or for a call to return."""
    function: str | None = None
    scope: Scope = "global_function"
    first_visible_turn: int = 0
    """The index of the first turn of the history that the model is shown in this frame."""
    first_own_turn: int = 0
    """The length of the history when the call began."""
    pending: str | None = None
    """The user's latest reply, until a chat or a thought in this frame adds it to the history."""
    replies_at_call: int = 0
    set_aside: Variables | None = None
    """This frame's temporaries, kept here while it calls a global function, which shares `variables`."""


@dataclass(frozen=True)
class Definition:
    """How a class or a decorated function was made, so that a saved memory can make it again.

    Attributes:
        made: The class or function.
        node_key: The node whose statement defined it.
        scope: The variables that the statement ran in.
        inputs: The values that the statement read, such as base classes.
    """

    made: object
    node_key: str
    scope: Variables
    inputs: Variables


class ForLoop:
    """The position of a `for` loop. Saved memories hold its two attributes by name."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.iterator = iter(items)
        self.item = None

    def advance(self) -> bool:
        for self.item in self.iterator:  # noqa: B020
            return True
        return False


class FunctionValue:
    """An autogram function as a Python callable, which a program can keep in a variable or pass as `key=`."""

    def __init__(self, state: ConversationState, name: str) -> None:
        self._state = state
        self.__name__ = self.__qualname__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._state.running().call(self.__name__, args, kwargs)

    def __repr__(self) -> str:
        return f"<autogram function {self.__name__}>"


class OuterScope(dict[str, Any]):
    """Supplies the names that are not among a scope's own variables. It is the scope's `__builtins__`.

    `kind` says which top-level variables the scope sees. `SEES_TOP` is all of them, and `SEES_DEFINITIONS` is
    only imports and definitions. A function's name means all but those that its local variables hide.
    """

    def __init__(self, state: ConversationState, kind: str) -> None:
        # CPython looks these two up directly, without calling `__missing__`.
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
    """For each node with `required_revisit`: the visit counts of the required nodes at its last call."""
    output: Any = None
    last_state: str | None = None
    last_user_reply: str | None = None
    last_code: str | None = None
    last_code_ok: bool | None = None
    binders: dict[str, Callable[..., Variables]] = field(default_factory=dict)
    """For each function, a lambda that matches arguments to parameters. It holds the default values."""
    imported: dict[str, Variables] = field(default_factory=dict)
    """For each import node that has run, the names that it imported and their values."""
    module_name: str = "__main__"

    def __post_init__(self) -> None:
        config = self.program.config
        self.runner: RunningTurn | None = None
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

    def running(self) -> RunningTurn:
        if self.runner is None or not self.runner.is_on_this_thread():
            raise AutogramError(
                "An autogram function was called outside its conversation's turn, or from another thread. "
                "Use apply_fn."
            )
        return self.runner

    def define(self, name: str) -> None:
        """Evaluate a function's default values, as Python does when it runs a `def`."""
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
        """Return the value of `$name`, or None if it is not set.

        Built-in functions and provided modules do not count, so `$id` is unset until the program assigns
        `id`.
        """
        variables = self.frames[-1].variables
        try:
            value = variables[name] if name in variables else variables["__builtins__"][name]
        except (KeyError, UnboundLocalError):
            return None
        is_provided = value is self.program.namespace.get(name) and name not in variables
        return None if is_provided and (callable(value) or isinstance(value, ModuleType)) else value

    def drop_spent_temporaries(self) -> None:
        """Delete the temporaries that no later node reads. They may hold values that cannot be saved."""
        for frame in self.frames:
            held = frame.variables if frame.set_aside is None else frame.set_aside
            for name in list(filter(TEMPORARY.fullmatch, held)):
                if frame.current is None or frame.current.index not in self.program.lifetimes.get(name, ()):
                    del held[name]


def definition_of(value: object) -> Definition | None:
    """Return how the value was defined, if it is a class or a decorated function of the program's."""
    definition = getattr(value, "__autogram__", None) if callable(value) else None
    return definition if isinstance(definition, Definition) and definition.made is value else None


def mark_definition(linked: LinkedNode, scope: Variables, name: str, inputs: Variables) -> None:
    """Record on `scope[name]` how it was defined, for `definition_of` to find."""
    # A decorator may return an object that takes no attributes.
    with contextlib.suppress(AttributeError, TypeError):
        scope[name].__autogram__ = Definition(scope[name], linked.key, scope, inputs)


def _optional(setting: str, name: str) -> Callable[[ConversationState], object]:
    """Return a getter for `self` or `memory_object`, which the program has only if `setting` is on."""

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
    # The compiler's output uses these. They have dunder names so that a program's variables do not hide them.
    "__bind__": lambda state: state.binder,
    "__define__": lambda state: state.define,
    "__loop__": lambda _: ForLoop,
    "__stack__": lambda state: state.running().open_stack,
    "__exc_info__": lambda _: sys.exc_info,
    "__isinstance__": lambda _: isinstance,
}


def push_frame(state: ConversationState, name: str, scope: Scope, arguments: Variables) -> None:
    """Start a call. The scope decides which of the caller's variables, history and prompts the function sees."""
    config = state.program.config
    caller, entry = state.frames[-1], state.program.functions[name].entry
    if len(state.frames) > config.max_call_depth:
        raise RecursionError(f"calls are nested more than {config.max_call_depth:,} deep (max_call_depth)")
    prompt, user_prompt, first_visible = caller.prompt, caller.user_prompt, caller.first_visible_turn
    if scope == "local_function":
        variables = {
            "__builtins__": state.outer_scope(name if entry.node.def_type == "def" else SEES_DEFINITIONS)
        }
        prompt, user_prompt, first_visible = (
            config.default_prompt,
            config.default_user_prompt,
            len(state.turns),
        )
    elif scope == "global_function":
        variables = caller.variables
        caller.set_aside = _take_temporaries(variables)
    elif caller.variables is state.top:
        variables = {"__builtins__": state.top["__builtins__"]}
    else:
        variables = caller.variables.copy()
    variables.update(arguments)
    state.frames.append(
        Frame(
            variables=variables,
            prompt=prompt,
            user_prompt=user_prompt,
            current=entry,
            function=name,
            scope=scope,
            first_visible_turn=first_visible,
            first_own_turn=len(state.turns),
            pending=caller.pending,
            replies_at_call=state.replies,
        )
    )


def pop_frame(state: ConversationState) -> None:
    """End the current call. Only a global function leaves its variables, turns and prompts to its caller."""
    frame, caller = state.frames.pop(), state.frames[-1]
    if frame.scope == "global_function":
        _take_temporaries(caller.variables)
        caller.variables.update(caller.set_aside or {})
        caller.set_aside, caller.pending = None, frame.pending
        caller.prompt, caller.user_prompt = frame.prompt, frame.user_prompt
        return
    del state.turns[frame.first_own_turn :]
    # The function's turns were just dropped. If the user replied during the call, the caller must see the
    # latest reply as unanswered.
    if state.replies != frame.replies_at_call:
        if caller.pending is not None:
            state.turns.append(Turn(user=caller.pending))
        caller.pending = state.last_user_reply or None


def unwind_to(state: ConversationState, depth: int) -> None:
    """End calls until `depth` frames remain."""
    while len(state.frames) > depth:
        pop_frame(state)


def available_interjections(state: ConversationState) -> list[LinkedNode]:
    """Return the interjections that can be jumped to now: those of the top level and of calls in progress."""
    return [linked for linked in state.program.interjections if _depth_for(state, linked)]


def _depth_for(state: ConversationState, linked: LinkedNode) -> int:
    """Return how many frames remain after a jump to the node, or 0 if its function is not running."""
    frames = state.frames
    if linked.owner is not None:
        depths = (depth for depth in range(len(frames), 1, -1) if frames[depth - 1].function == linked.owner)
        return next(depths, 0)
    # This node belongs to no function. If it leads to a `return`, it runs in whichever function is current.
    # Otherwise it runs at the top level.
    returns = any(isinstance(target, Return) for each in reachable(linked) for target in each.targets)
    if not returns:
        return 1
    return len(frames) if len(frames) > 1 else 0


def jump_to(state: ConversationState, linked: LinkedNode) -> None:
    """Go to a node for an interjection or `set_state`, ending any calls that the node is not inside."""
    depth = _depth_for(state, linked)
    if not depth or is_in_statement(linked.node):
        raise UsageError(
            f"Cannot go to {linked.node.place}: it is in a loop, or a function that is not running."
        )
    unwind_to(state, depth)
    state.frames[-1].current = linked


def _take_temporaries(variables: Variables) -> Variables:
    return {name: variables.pop(name) for name in list(filter(TEMPORARY.fullmatch, variables))}
