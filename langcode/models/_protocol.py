"""What langcode asks of a language model, and what it gets back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, Protocol, TypedDict, runtime_checkable

from langcode.errors import ModelError


class Message(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str
    images: NotRequired[list[str]]
    """Data URLs, on a user message."""


@dataclass(frozen=True)
class ForcedTool:
    """A function that the model must answer by calling."""

    name: str
    description: str
    parameters: dict[str, Any]


class ToolRefusedError(ModelError):
    """The server turned down a request that has a tool, and may accept it without."""


@dataclass(frozen=True)
class ModelRequest:
    messages: Sequence[Message]
    tool: ForcedTool | None = None


@dataclass(frozen=True)
class Usage:
    """Tokens used. `None` is unknown, and a sum with an unknown part is unknown."""

    input_tokens: int | None = None
    output_tokens: int | None = None

    @property
    def total_tokens(self) -> int | None:
        return _add(self.input_tokens, self.output_tokens)

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            _add(self.input_tokens, other.input_tokens), _add(self.output_tokens, other.output_tokens)
        )


def _add(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second


@dataclass(frozen=True)
class ModelReply:
    text: str = ""
    tool_arguments: str | None = None
    """The forced tool's arguments as the model wrote them, if it made the call."""
    finish: Literal["stop", "length", "refusal"] = "stop"
    usage: Usage = field(default_factory=Usage)
    finish_is_known: bool = True
    """False where the model cannot say whether it ran out of tokens, as a plain function cannot."""


OnText = Callable[[str], Awaitable[None]]


@runtime_checkable
class Model(Protocol):
    """A language model. `generate` may be awaited under asyncio or trio, and from several loops."""

    async def generate(self, request: ModelRequest, on_text: OnText | None = None) -> ModelReply:
        """Give one reply, passing its text to `on_text` as it is written. Raise `ModelError` on failure."""
        ...
