"""An autogram: a graph, and the ways to hold conversations with it."""

from __future__ import annotations

import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from langcode._concurrency import AsyncStream, Emit, Stream, callers, discard
from langcode.autograms._actions import World
from langcode.autograms._calls import open_interjections
from langcode.autograms._config import AutogramConfig
from langcode.autograms._machine import Machine
from langcode.autograms._memory import MemoryObject, load, save
from langcode.autograms._nodes import SCOPES, Node, Scope, make_node, suggest
from langcode.autograms._program import Program
from langcode.autograms._state import State
from langcode.autograms._threads import in_thread
from langcode.autograms._undo import Snapshot
from langcode.errors import LangcodeError, UsageError, UsageTypeError
from langcode.models import Model, ModelLike, as_model

if TYPE_CHECKING:
    from langcode.jupyter import AsyncJupyter, Jupyter

    Kernels = Jupyter | AsyncJupyter | Callable[[], Jupyter]

P = ParamSpec("P")
T = TypeVar("T")
Reply = tuple[str | None, MemoryObject]


def _takes_fields_of(node: Callable[P, Node]) -> Callable[[Any], Callable[Concatenate[Autogram, P], None]]:
    return lambda method: method


class Autogram:
    """A graph of nodes. It holds no conversation itself, so it can serve any number at once.

    `jupyter` is for the `run_code` and `code_agent` actions: a session that all conversations share, or a
    function that opens one for each. By default each conversation gets a local kernel when it needs one.
    """

    def __init__(
        self,
        autogram_config: AutogramConfig | None = None,
        *,
        model: ModelLike | None = None,
        jupyter: Kernels | None = None,
    ) -> None:
        if not isinstance(autogram_config, AutogramConfig | None):
            raise UsageTypeError(f"autogram_config must be an AutogramConfig, not {autogram_config!r}.")
        self._program = Program(autogram_config or AutogramConfig())
        # A name is looked up at first use, so that a program with no model calls needs no key.
        self._model_like = model if isinstance(model, str | None) else as_model(model)
        self._jupyter = jupyter
        self._editing = threading.Lock()

    def __repr__(self) -> str:
        return f"<Autogram of {len(self._program.steps)} nodes>"

    def _repr_html_(self) -> str | None:
        from langcode.autograms._picture import as_frame, draw

        try:
            return as_frame(draw(self, "autogram"))
        except LangcodeError:  # Without the extra, or with an unfinished graph, the plain repr will do.
            return None

    @property
    def config(self) -> AutogramConfig:
        return self._program.config

    @property
    def nodes(self) -> Mapping[str, Node]:
        """The nodes by name, in order, with their fields as attributes. A function's first is `f()`."""
        return MappingProxyType({key: step.node for key, step in self._program.steps.items()})

    @_takes_fields_of(Node)
    def add_node(self, **fields: Any) -> None:
        """Add a node. Its targets may be added later."""
        self._add([make_node(fields, sys._getframe(1).f_lineno)])

    def _add(self, nodes: Iterable[Node]) -> None:
        with self._editing:
            for node in nodes:
                self._program.add(node)

    def update(self) -> None:
        """Check that the graph is whole. Anything that runs or draws it does so first."""
        with self._editing:
            if not self._program.is_linked:
                self._program.link()

    def reply(
        self, user_reply: str = "", memory_object: MemoryObject | None = None, *, set_state: str | None = None
    ) -> Reply:
        """Run to the next chat node, and give its text and the memory. At the end, the text is `None`.

        `set_state` names a node to go on from. If the turn fails, the memory is as it was.
        """
        return self._reply(user_reply, memory_object, set_state).run()

    async def areply(
        self, user_reply: str = "", memory_object: MemoryObject | None = None, *, set_state: str | None = None
    ) -> Reply:
        return await self._reply(user_reply, memory_object, set_state).arun()

    def stream(
        self, user_reply: str = "", memory_object: MemoryObject | None = None, *, set_state: str | None = None
    ) -> Stream[str, Reply]:
        """The text of `reply` in pieces. At the end, `result` is what `reply` returns."""
        return Stream(self._reply(user_reply, memory_object, set_state).arun)

    def astream(
        self, user_reply: str = "", memory_object: MemoryObject | None = None, *, set_state: str | None = None
    ) -> AsyncStream[str, Reply]:
        return AsyncStream(self._reply(user_reply, memory_object, set_state).arun)

    def apply_fn(
        self,
        name: str,
        args: Sequence[Any] = (),
        memory_object: MemoryObject | None = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        function_type: str | None = None,
    ) -> Any:
        """Call one of the autogram's functions, which may think but not chat, and give its value."""
        return self._apply(name, args, memory_object, kwargs, function_type).run()

    async def aapply_fn(
        self,
        name: str,
        args: Sequence[Any] = (),
        memory_object: MemoryObject | None = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        function_type: str | None = None,
    ) -> Any:
        return await self._apply(name, args, memory_object, kwargs, function_type).arun()

    def simulate_user(
        self, memory_object: MemoryObject, max_turns: int = 40, *, rng: random.Random | None = None
    ) -> tuple[str, str, bool]:
        """Have the model answer as the user. Gives the text, the target aimed at, and if there is text."""
        return self._simulate(memory_object, max_turns, rng).run()

    async def asimulate_user(
        self, memory_object: MemoryObject, max_turns: int = 40, *, rng: random.Random | None = None
    ) -> tuple[str, str, bool]:
        return await self._simulate(memory_object, max_turns, rng).arun()

    def _reply(self, user_reply: str, memory: MemoryObject | None, set_state: str | None) -> _Turn[Reply]:
        if not isinstance(user_reply, str):
            raise UsageTypeError(f"user_reply must be a string, not {type(user_reply).__name__}.")
        return _Turn(self, memory, lambda machine: (machine.reply(user_reply, set_state), machine.memory))

    def _apply(
        self,
        name: str,
        args: Sequence[Any],
        memory: MemoryObject | None,
        kwargs: Mapping[str, Any] | None,
        function_type: str | None,
    ) -> _Turn[Any]:
        name, functions = name.partition("(")[0].strip(), self._program.functions
        if name not in functions:
            raise UsageError(f"There is no autogram function {name!r}.{suggest(name, functions)}")
        if not isinstance(args, list | tuple):
            raise UsageTypeError(f"args is a list of the function's arguments, as in [{args!r}].")
        scope = f"{function_type}_function" if function_type in ("local", "global") else function_type
        if scope is not None and scope not in SCOPES:
            raise UsageError(f"function_type is 'local', 'global' or 'function', not {function_type!r}.")

        def apply(machine: Machine) -> Any:
            if memory is None and self._program.start and self._program.needs_top_level(name):
                machine.prepare()
            return machine.call(name, args, kwargs or {}, cast(Scope | None, scope))

        return _Turn(self, memory, apply)

    def _simulate(
        self, memory: MemoryObject, max_turns: int, rng: random.Random | None
    ) -> _Turn[tuple[str, str, bool]]:
        chance = rng or random.Random()
        return _Turn(
            self, memory, lambda m: m.actions.simulate_user(open_interjections(m.state), max_turns, chance)
        )

    @cached_property
    def _model(self) -> Model:
        return as_model(self._model_like)

    def _kernel(self, memory: MemoryObject) -> AsyncJupyter:
        from langcode.jupyter import Jupyter
        from langcode.jupyter.client import as_async

        if not (self._jupyter is None or callable(self._jupyter)):
            return as_async(self._jupyter)
        if memory._kernel is None:
            session = (self._jupyter or Jupyter.local)()
            memory._kernel, memory._close_kernel = as_async(session), weakref.finalize(memory, session.close)
        return memory._kernel


class _Turn(Generic[T]):
    """One piece of work on one memory: all of it happens, or none."""

    def __init__(self, autogram: Autogram, memory: MemoryObject | None, work: Callable[[Machine], T]) -> None:
        if not isinstance(memory, MemoryObject | None):
            raise UsageTypeError(
                f"memory_object must be a MemoryObject, not {type(memory).__name__}. "
                "To load a saved one, use MemoryObject.from_json(text, autogram)."
            )
        autogram.update()
        self._autogram, self._work = autogram, work
        self._is_new = memory is None
        self._memory = memory or MemoryObject(State(autogram._program))
        self._machine: Machine | None = None
        self._is_cancelled = False

    async def arun(self, emit: Emit[str] = discard) -> T:
        return await in_thread(lambda wait_for: self.run(wait_for, emit), self._cancel)

    def _cancel(self) -> None:
        self._is_cancelled = True
        if self._machine is not None:
            self._machine.cancel()

    def run(self, wait_for: Callable[..., Any] = callers.run, emit: Emit[str] = discard) -> T:
        autogram, memory = self._autogram, self._memory
        with memory._held():
            if memory._state.program is not autogram._program:
                memory._state = load(save(memory._state), autogram._program)
            state = memory._state
            before = None if self._is_new else Snapshot(state)
            world = World(wait_for, lambda: autogram._model, lambda: autogram._kernel(memory), emit)
            state.machine = self._machine = machine = Machine(state, world, autogram, memory)
            try:
                if self._is_cancelled:
                    machine.cancel()
                outcome = self._work(machine)
                machine.check_not_halted()
            except BaseException as error:
                explained = machine.explain(error)
                if before is not None:
                    before.restore()
                raise explained from explained.__cause__
            finally:
                state.machine = self._machine = None
                if memory.finished or (self._is_new and state.status == "new"):
                    memory.close()
            return outcome
