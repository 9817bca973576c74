"""An autogram, and the memory of one conversation with it."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast

from langcode._support.loops import callers
from langcode._support.streams import AsyncStream, Stream
from langcode.autograms._config import AutogramConfig
from langcode.autograms._conversation import LiveConversation, Transaction
from langcode.autograms._memory.json import load, save
from langcode.autograms._picture.page import as_frame, draw
from langcode.autograms._program.nodes import SCOPES, Node, Scope, make_node, suggest
from langcode.autograms._program.program import Program
from langcode.autograms._runtime.calls import open_interjections
from langcode.autograms._runtime.interpreter import NodeRunner
from langcode.autograms._runtime.state import ConversationState
from langcode.errors import CheckpointError, LangcodeError, UsageError, UsageTypeError
from langcode.models import Model, ModelLike, as_model

if TYPE_CHECKING:
    from langcode.autograms._conversation import Kernels

P = ParamSpec("P")
T = TypeVar("T")


class MemoryObject:
    """Where a conversation has got to. `Autogram.reply` makes one, and updates it in place."""

    def __init__(self, state: ConversationState) -> None:
        self._conversation = LiveConversation(state)

    def __repr__(self) -> str:
        return f"<MemoryObject: {self._conversation.state.status}, last node {self.get_last_state()!r}>"

    @property
    def finished(self) -> bool:
        """Whether the program has ended."""
        return self._conversation.state.status == "finished"

    def get_last_state(self) -> str | None:
        """Return the name of the last node that ran."""
        return self._conversation.state.last_state

    def get_variable_dict(self) -> dict[str, Any]:
        """Return the variables of the scope that the program is in."""
        variables = self._conversation.state.frames[-1].variables
        return {name: value for name, value in variables.items() if not name.startswith("__")}

    def to_json(self) -> str:
        """Return the conversation as JSON. Its kernel's variables are saved apart, by `save_kernel`.

        Raises:
            AutogramError: A variable holds something that cannot be saved. The message names it.
            UsageError: A turn is under way.
        """
        with self._conversation.locked():
            return save(self._conversation.state)

    @classmethod
    def from_json(cls, text: str | bytes, autogram: Autogram) -> Self:
        """Resume a conversation.

        Args:
            text: What `to_json` returned.
            autogram: The same program as then. Its wording may have been edited.

        Raises:
            AutogramError: The program's code or transitions have changed. The message names the nodes.
            DataError: The text is not a saved memory.
        """
        autogram.update()
        memory = cls(load(text, autogram._program))
        memory._conversation.kernels = autogram._jupyter
        return memory

    def save_kernel(self, path: str | os.PathLike[str]) -> Mapping[str, str]:
        """Write the variables of the conversation's kernel to a file, as `Jupyter.save` does.

        A conversation that has finished has no kernel, and nothing is written.

        Returns:
            The names that were left out, each with the reason.

        Raises:
            CheckpointError: The executor has no `save`.
            WorkspaceError: The file cannot be written.
            UsageError: A turn is under way.
        """
        return callers.run(self.asave_kernel, path)

    async def asave_kernel(self, path: str | os.PathLike[str]) -> Mapping[str, str]:
        """The async form of `save_kernel`."""
        return await self._call_kernel("save", path)

    def load_kernel(self, path: str | os.PathLike[str]) -> Mapping[str, str]:
        """Give the conversation's kernel the variables that `save_kernel` wrote, as `Jupyter.load` does.

        The file holds pickles, so loading it runs its author's code in the kernel.

        Returns:
            The names that are missing, each with the reason.

        Raises:
            CheckpointError: The executor has no `load`.
            DataError: The file is damaged, or is from an incompatible Python.
            UsageError: A turn is under way.
        """
        return callers.run(self.aload_kernel, path)

    async def aload_kernel(self, path: str | os.PathLike[str]) -> Mapping[str, str]:
        """The async form of `load_kernel`."""
        return await self._call_kernel("load", path)

    async def _call_kernel(self, method: str, path: str | os.PathLike[str]) -> Mapping[str, str]:
        with self._conversation.locked():
            if self.finished:
                return {}
            kernel = await self._conversation.kernel()
            if not kernel.has(method):
                raise CheckpointError(f"The executor {type(kernel.executor).__name__} has no {method}().")
            return await kernel.invoke(method, path) or {}

    def close(self) -> None:
        """End the conversation's own kernel, if it has one, as finishing or dropping the memory does."""
        self._conversation.close()


Reply = tuple[str | None, MemoryObject]


def _takes_fields_of(node: Callable[P, Node]) -> Callable[[Any], Callable[Concatenate[Autogram, P], None]]:
    return lambda method: method


class Autogram:
    """A conversational agent as a graph of nodes. It holds no conversation, so it can serve many at once.

    Args:
        autogram_config: Its prompts, limits and other settings.
        model: What writes its replies and thoughts, and makes its choices.
        jupyter: Where `run_code` and `code_agent` nodes run: a session or other `Executor` that all
            conversations share, or a function, sync or async, that opens one for each. By default each
            conversation gets a local kernel when it first needs one.

    Raises:
        UsageError: The config or the model cannot be right.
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

    def __repr__(self) -> str:
        return f"<Autogram of {len(self._program.steps)} nodes>"

    def _repr_html_(self) -> str | None:
        try:
            return as_frame(draw(self._program, "autogram"))
        except LangcodeError:  # Without the extra, or with an unfinished graph, the plain repr will do.
            return None

    @property
    def config(self) -> AutogramConfig:
        """The autogram's settings."""
        return self._program.config

    @property
    def nodes(self) -> Mapping[str, Node]:
        """The nodes by name, in order, with their fields as attributes. A function's first is `f()`."""
        return MappingProxyType({key: step.node for key, step in self._program.steps.items()})

    @_takes_fields_of(Node)
    def add_node(self, **fields: Any) -> None:
        """Add a node with these fields of `Node`. The nodes that it leads to may be added later.

        Raises:
            AutogramError: A field is unknown or wrong, or the name is taken.
        """
        self._program.add(make_node(fields, sys._getframe(1).f_lineno))

    def update(self, include_inst: bool = False, finalize: bool = True) -> None:
        """Check that the graph is whole. Anything that runs or draws it does so first.

        Args:
            include_inst: Accepted for AutoGRAMS programs. Pictures always show the instructions.
            finalize: False says that more nodes are coming, and puts the check off.

        Raises:
            AutogramError: A transition or a call leads nowhere, or breaks another rule.
        """
        if finalize:
            self._program.link()

    def reply(
        self,
        user_reply: str | None = "",
        memory_object: MemoryObject | None = None,
        *,
        set_state: str | None = None,
    ) -> Reply:
        """Take one turn: run up to the next chat node. If the turn fails, the memory is as it was.

        Args:
            user_reply: What the user said. None and "" both mean nothing.
            memory_object: The conversation to go on with. None begins one.
            set_state: The name of a node to go on from.

        Returns:
            The agent's text, which is None once the program has ended, and the memory.

        Raises:
            AutogramError: The program raised an exception that it did not catch, or passed a limit.
            ModelError: The model gave no reply, or none that was whole.
            UsageError: Another turn of this conversation is under way.
        """
        return self._reply(user_reply, memory_object, set_state).run()

    async def areply(
        self,
        user_reply: str | None = "",
        memory_object: MemoryObject | None = None,
        *,
        set_state: str | None = None,
    ) -> Reply:
        """The async form of `reply`."""
        return await self._reply(user_reply, memory_object, set_state).arun()

    def stream(
        self,
        user_reply: str | None = "",
        memory_object: MemoryObject | None = None,
        *,
        set_state: str | None = None,
    ) -> Stream[str, Reply]:
        """Take a turn as `reply` does, and give its text in pieces. Closing the stream early undoes the turn.

        Returns:
            A stream whose `result`, at its end, is what `reply` returns.
        """
        return Stream(self._reply(user_reply, memory_object, set_state).arun)

    def astream(
        self,
        user_reply: str | None = "",
        memory_object: MemoryObject | None = None,
        *,
        set_state: str | None = None,
    ) -> AsyncStream[str, Reply]:
        """The async form of `stream`, for use in `async with`."""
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
        """Call one of the autogram's functions, which may think but not chat, and return its value.

        Args:
            name: The function's name.
            args: Its positional arguments.
            memory_object: A conversation to call it in.
            kwargs: Its keyword arguments.
            function_type: "local", "function" or "global", in place of the scope that it was declared with.

        Raises:
            UsageError: There is no such function.
            AutogramError: It raised an exception, passed a limit or reached a chat node.
            ModelError: The model gave no reply, or none that was whole.
        """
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
        """The async form of `apply_fn`."""
        return await self._apply(name, args, memory_object, kwargs, function_type).arun()

    def simulate_user(
        self, memory_object: MemoryObject, max_turns: int = 40, *, rng: random.Random | None = None
    ) -> tuple[str, str, bool]:
        """Have the model answer as the user would, aiming at a transition that is picked at random.

        Args:
            memory_object: A conversation that is waiting for the user.
            max_turns: The turn from which an interjection that ends the conversation is always picked.
            rng: The source of the random choices.

        Returns:
            The user's text, the target that it aims at, and whether there is any text.

        Raises:
            UsageError: The conversation has not begun, or is over.
            ModelError: The model gave no reply, or none that was whole.
        """
        return self._simulate(memory_object, max_turns, rng).run()

    async def asimulate_user(
        self, memory_object: MemoryObject, max_turns: int = 40, *, rng: random.Random | None = None
    ) -> tuple[str, str, bool]:
        """The async form of `simulate_user`."""
        return await self._simulate(memory_object, max_turns, rng).arun()

    def _reply(self, said: str | None, memory: MemoryObject | None, node: str | None) -> Transaction[Reply]:
        if not isinstance(said, str | None):
            raise UsageTypeError(f"user_reply must be a string, not {type(said).__name__}.")
        return self._begin(memory, lambda interpreter, used: (interpreter.reply(said or "", node), used))

    def _apply(
        self,
        name: str,
        args: Sequence[Any],
        memory: MemoryObject | None,
        kwargs: Mapping[str, Any] | None,
        function_type: str | None,
    ) -> Transaction[Any]:
        name, functions = name.partition("(")[0].strip(), self._program.functions
        if name not in functions:
            raise UsageError(f"There is no autogram function {name!r}.{suggest(name, functions)}")
        if not isinstance(args, list | tuple):
            raise UsageTypeError(f"args is a list of the function's arguments, as in [{args!r}].")
        scope = f"{function_type}_function" if function_type in ("local", "global") else function_type
        if scope is not None and scope not in SCOPES:
            raise UsageError(f"function_type is 'local', 'global' or 'function', not {function_type!r}.")

        def apply(interpreter: NodeRunner, _: MemoryObject) -> Any:
            if memory is None and self._program.start and self._program.needs_top_level(name):
                interpreter.prepare()
            return interpreter.call(name, args, kwargs or {}, cast(Scope | None, scope))

        return self._begin(memory, apply)

    def _simulate(
        self, memory: MemoryObject, max_turns: int, rng: random.Random | None
    ) -> Transaction[tuple[str, str, bool]]:
        def simulate(interpreter: NodeRunner, _: MemoryObject) -> tuple[str, str, bool]:
            interjections = open_interjections(interpreter.state)
            return interpreter.actions.simulate_user(interjections, max_turns, rng or random.Random())

        return self._begin(memory, simulate)

    def _begin(
        self, given: MemoryObject | None, work: Callable[[NodeRunner, MemoryObject], T]
    ) -> Transaction[T]:
        if not isinstance(given, MemoryObject | None):
            raise UsageTypeError(
                f"memory_object must be a MemoryObject, not {type(given).__name__}. "
                "To load a saved one, use MemoryObject.from_json(text, autogram)."
            )
        self.update()
        memory = given or MemoryObject(ConversationState(self._program))
        memory._conversation.kernels = self._jupyter
        return Transaction(
            memory._conversation,
            self._program,
            lambda: self._model,
            {"self": self, "memory_object": memory},
            lambda interpreter: work(interpreter, memory),
            is_new=given is None,
        )

    @cached_property
    def _model(self) -> Model:
        return as_model(self._model_like)
