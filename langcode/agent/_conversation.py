"""What an agent keeps from one question to the next: its options, and the history of messages.

The history is kept and saved whole. Only its latest part is sent to the model.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from langcode._support.records import read_record
from langcode.agent._checks.checklist import Check
from langcode.agent._kernel_record import KernelRecord
from langcode.agent._prompts.prompts import Prompts
from langcode.agent._records import Attempt, Solution
from langcode.agent._tools import AgentTools
from langcode.errors import DataError
from langcode.models import Message, Model

if TYPE_CHECKING:
    from langcode.context import Docs

VERSION = 1
HISTORY_CHARS = 24_000
IMAGES_SENT = 4

Approve = Callable[[Solution], bool | Awaitable[bool]]
"""A sync or async function that says whether a solution may run."""
Review = Callable[[Attempt], bool | Awaitable[bool]]
"""A sync or async function that says whether an attempt that has passed may stay in the kernel."""


@dataclass
class Conversation:
    """An agent's validated options, which `CodeAgent` documents, and what it remembers of earlier questions.

    Attributes:
        seconds: The `timeout` option, in seconds.
        kernel: What is known of the cells whose effects are in the kernel.
        value_name: The variable that an earlier question's value went into. The next value may overwrite it.
    """

    model: Model
    prompts: Prompts
    checks: list[Check]
    docs: str | Docs | None
    tools: AgentTools
    approve: Approve | None
    review: Review | None
    seconds: float
    max_attempts: int
    max_cells: int
    candidates: int
    token_budget: int | None
    write_tests: bool
    show_images: bool
    reply_format: Literal["tool", "fenced"]
    history: History
    kernel: KernelRecord = field(default_factory=KernelRecord)
    value_name: str = ""


@dataclass(frozen=True)
class Origin:
    """Where the output in a message came from.

    Attributes:
        source: The `KernelRecord.source` of the kernel.
        entry_id: The cell, or the last entry before it if the cell was rolled back. Once that entry has been
            undone, the output is of a state that is gone.
        code: The cell's source if it stayed in the kernel, and otherwise "".
        warnings: The warnings about lost data that bear on the output.
    """

    source: str
    entry_id: str
    code: str
    warnings: tuple[str, ...]


class _OutputMessage(dict[str, Any]):
    """A message with its `origin`, which is not one of its keys, so that it is neither saved nor sent."""

    origin: Origin


def with_origin(message: Message, origin: Origin | None) -> Message:
    if origin is None:
        return message
    marked = _OutputMessage(message)
    marked.origin = origin
    return cast(Message, marked)


def origin_of(message: object) -> Origin | None:
    return message.origin if isinstance(message, _OutputMessage) else None


class History(list[Message]):
    """The messages of a conversation so far, as a list. The kernel's variables are not part of it."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        super().__init__(_checked(message, number) for number, message in enumerate(messages, 1))

    def to_json(self) -> str:
        """Return the conversation as JSON, which `CodeAgent(history=...)` takes."""
        return json.dumps({"type": "history", "version": VERSION, "messages": self})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote. Raises `DataError` for anything else."""
        try:
            return cls(read_record(text, "history", VERSION)["messages"])
        except KeyError as error:
            raise DataError(f"This is not the JSON of a history: it has no {error}.") from error
        except (TypeError, ValueError, RecursionError) as error:
            raise DataError(f"This is not the JSON of a history: {error}.") from error


def _checked(message: Any, number: int) -> Message:
    match message:
        case {"role": "user" | "assistant" as role, "content": str(content)}:
            checked: Message = {"role": role, "content": content}
            if images := message.get("images"):
                checked["images"] = [str(image) for image in images]
            return with_origin(checked, origin_of(message))
    raise DataError(
        f"Message {number} of the history needs the role 'user' or 'assistant', and text content."
    )


def recent(messages: Sequence[Message], first_role: str = "user") -> list[Message]:
    """Return the latest messages that fit in `HISTORY_CHARS`, beginning with a message of the role `first_role`.

    The last such message and those after it are always included, however long they are.
    """
    start, size = len(messages), 0
    for at in reversed(range(len(messages))):
        size += len(messages[at]["content"])
        if size > HISTORY_CHARS and start < len(messages):
            break
        if messages[at]["role"] == first_role:
            start = at
    return list(messages[start:])


def for_request(messages: Sequence[Message]) -> list[Message]:
    """Join neighbouring messages of the same role, as many chat templates demand, and keep only the latest images."""
    joined: list[Message] = []
    room = IMAGES_SENT
    for message in reversed(messages):
        if joined and joined[-1]["role"] == message["role"]:
            joined[-1]["content"] = f"{message['content']}\n\n{joined[-1]['content']}"
        else:
            joined.append({"role": message["role"], "content": message["content"]})
        if room and (images := message.get("images", [])[-room:]):
            joined[-1]["images"] = images + joined[-1].get("images", [])
            room -= len(images)
    return joined[::-1]
