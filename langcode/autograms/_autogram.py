"""The public API: `Autogram`, the `MemoryObject` of one conversation with it, and `visualize_autogram`."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast

from langcode._support.loops import callers
from langcode._support.streams import AsyncStream, Stream
from langcode.autograms._config import AutogramConfig
from langcode.autograms._conversation import LiveConversation, Transaction
from langcode.autograms._graph_page import as_frame, draw
from langcode.autograms._memory.json_format import load, save
from langcode.autograms._program.linking import Program
from langcode.autograms._program.nodes import SCOPES, Node, Scope, make_node, suggest
from langcode.autograms._runtime.conversation_state import ConversationState, available_interjections
from langcode.autograms._runtime.node_runner import NodeRunner
from langcode.errors import CheckpointError, LangcodeError, UsageError, UsageTypeError
from langcode.models import Model, ModelLike, as_model

if TYPE_CHECKING:
    from langcode.autograms._conversation import Kernels

P = ParamSpec("P")
T = TypeVar("T")


class MemoryObject:
    """The state of one conversation. `Autogram.reply` creates one, and updates it in place at each turn."""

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
        """Return the variables of the function that the program is in, or those of the top level."""
        variables = self._conversation.state.frames[-1].variables
        return {name: value for name, value in variables.items() if not name.startswith("__")}

    def to_json(self) -> str:
        """Return the conversation as JSON. Use `save_kernel` to save the kernel's variables too.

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
            autogram: The program that the conversation was saved from. Its wording may have changed since.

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
            The variables that could not be saved, each with the reason.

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
            The variables that could not be loaded, each with the reason.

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
        """Close the conversation's own kernel, if it has one.

        This also happens when the conversation finishes, and when the memory is garbage collected.
        """
        self._conversation.close()


Reply = tuple[str | None, MemoryObject]


def _takes_fields_of(node: Callable[P, Node]) -> Callable[[Any], Callable[Concatenate[Autogram, P], None]]:
    """A decorator that makes editors and type checkers see `Node`'s fields as the method's keywords."""
    return lambda method: method


class Autogram:
    """A conversational agent as a graph of nodes. It holds no conversation, so it can serve many at once.

    Args:
        autogram_config: Its prompts, limits and other settings.
        model: The model that writes its replies and thoughts, and chooses between transitions.
        jupyter: Where `run_code` and `code_agent` nodes run: a session or other `Executor` that all
            conversations share, or a function, sync or async, that opens one for each. By default each
            conversation gets a local kernel when it first needs one.

    Raises:
        UsageError: The config or the model is invalid.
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
        # A model's name is resolved at first use, so that a program with no model calls needs no API key.
        self._model_like = model if isinstance(model, str | None) else as_model(model)
        self._jupyter = jupyter

    def __repr__(self) -> str:
        return f"<Autogram of {len(self._program.linked_nodes)} nodes>"

    def _repr_html_(self) -> str | None:
        try:
            return as_frame(draw(self._program, "autogram"))
        # Without the `graph` extra, or with an unfinished graph, the notebook shows the plain repr.
        except LangcodeError:
            return None

    @property
    def config(self) -> AutogramConfig:
        """The autogram's settings."""
        return self._program.config

    @property
    def nodes(self) -> Mapping[str, Node]:
        """The nodes by name, in order. The first node of a function `f` is listed as `f()`."""
        return MappingProxyType({key: linked.node for key, linked in self._program.linked_nodes.items()})

    @_takes_fields_of(Node)
    def add_node(self, **fields: Any) -> None:
        """Add a node with these fields of `Node`. The nodes that it leads to may be added later.

        Raises:
            AutogramError: A field is unknown or wrong, or the name is taken.
        """
        self._program.add(make_node(fields, sys._getframe(1).f_lineno))

    def update(self, include_inst: bool = False, finalize: bool = True) -> None:
        """Check the graph's transitions and calls. Running or drawing the autogram does this for you.

        Args:
            include_inst: Ignored. It is accepted so that programs for the original AutoGRAMS library run.
            finalize: Pass False to skip the check, when more nodes are still to be added.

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
        """Take one turn: run up to the next chat node. If the turn fails, the memory is unchanged.

        Args:
            user_reply: What the user said. None and "" both mean nothing.
            memory_object: The conversation to continue. None starts a new one.
            set_state: The name of a node to jump to, instead of continuing where the conversation stopped.

        Returns:
            The agent's text, which is None once the program has ended, and the memory.

        Raises:
            AutogramError: The program raised an exception that it did not catch, or passed a limit.
            ModelError: The model gave no reply, or an incomplete one.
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
        """Take a turn as `reply` does, and stream its text. Closing the stream early undoes the turn.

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
        """Call one of the autogram's functions and return its value. It may use any node but a chat node.

        Args:
            name: The function's name.
            args: Its positional arguments.
            memory_object: A conversation to call it in.
            kwargs: Its keyword arguments.
            function_type: "local", "function" or "global", in place of the scope that it was declared with.

        Raises:
            UsageError: There is no such function.
            AutogramError: It raised an exception, passed a limit or reached a chat node.
            ModelError: The model gave no reply, or an incomplete one.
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
        """Have the model play the user, with a reply that should lead to a randomly picked transition.

        Args:
            memory_object: A conversation that is waiting for the user.
            max_turns: From this turn on, the user picks the interjection that ends the conversation, if any.
            rng: The source of the random choices.

        Returns:
            The user's text, the transition that it should lead to, and whether the text is not empty.

        Raises:
            UsageError: The conversation has not begun, or is over.
            ModelError: The model gave no reply, or an incomplete one.
        """
        return self._simulate(memory_object, max_turns, rng).run()

    async def asimulate_user(
        self, memory_object: MemoryObject, max_turns: int = 40, *, rng: random.Random | None = None
    ) -> tuple[str, str, bool]:
        """The async form of `simulate_user`."""
        return await self._simulate(memory_object, max_turns, rng).arun()

    def _reply(
        self, user_reply: str | None, memory: MemoryObject | None, node: str | None
    ) -> Transaction[Reply]:
        if not isinstance(user_reply, str | None):
            raise UsageTypeError(f"user_reply must be a string, not {type(user_reply).__name__}.")
        return self._begin(memory, lambda runner, used: (runner.reply(user_reply or "", node), used))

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

        def apply(runner: NodeRunner, _: MemoryObject) -> Any:
            if memory is None and self._program.start and self._program.needs_top_level(name):
                runner.prepare()
            return runner.call(name, args, kwargs or {}, cast(Scope | None, scope))

        return self._begin(memory, apply)

    def _simulate(
        self, memory: MemoryObject, max_turns: int, rng: random.Random | None
    ) -> Transaction[tuple[str, str, bool]]:
        def simulate(runner: NodeRunner, _: MemoryObject) -> tuple[str, str, bool]:
            interjections = available_interjections(runner.state)
            return runner.actions.simulate_user(interjections, max_turns, rng or random.Random())

        return self._begin(memory, simulate)

    def _begin(
        self, given: MemoryObject | None, work: Callable[[NodeRunner, MemoryObject], T]
    ) -> Transaction[T]:
        """Prepare a transaction that does `work` on the given conversation, or on a new one."""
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
            lambda runner: work(runner, memory),
            is_new=given is None,
        )

    @cached_property
    def _model(self) -> Model:
        return as_model(self._model_like)


class _PagePath(type(Path())):  # type: ignore[misc]
    """The path of an HTML page. A notebook shows the page itself in place of the path."""

    def _repr_html_(self) -> str | None:
        is_page = self.suffix == ".html" and self.is_file()
        return as_frame(self.read_text(encoding="utf-8")) if is_page else None

    def __repr__(self) -> str:
        return repr(Path(self))


def visualize_autogram(
    autogram: Autogram, root_path: str | os.PathLike[str] = "autogram", filter_category: str | None = None
) -> Path:
    """Write an autogram's graph as a web page that needs no network.

    Args:
        autogram: The autogram to draw.
        root_path: The page's path, to which `.html` is added.
        filter_category: Draw only the nodes with this `state_category`.

    Returns:
        The page's path. A notebook shows it as the page itself.

    Raises:
        MissingExtraError: The `graph` extra is not installed.
        UsageError: No node has that category, or there are too many to draw.
    """
    path: Path = _PagePath(f"{os.fspath(root_path).removesuffix('.html')}.html")
    page = draw(autogram._program, path.stem, filter_category)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8", errors="backslashreplace")
    return path
