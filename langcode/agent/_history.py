"""A conversation: saved whole, and sent to the model within bounds."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any, Self

from langcode._support.formats import read_record
from langcode.errors import DataError
from langcode.models import Message

VERSION = 1
HISTORY_CHARS = 24_000
IMAGES_SENT = 4


class History(list[Message]):
    """The messages of a conversation so far. It holds nothing of the kernel's state."""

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
            return checked
    raise DataError(
        f"Message {number} of the history needs the role 'user' or 'assistant', and text content."
    )


def recent(messages: Sequence[Message], first_role: str = "user") -> list[Message]:
    """The latest messages that fit in a request, starting with one of `first_role`."""
    start, size = len(messages), 0
    for at in reversed(range(len(messages))):
        size += len(messages[at]["content"])
        if size > HISTORY_CHARS and start < len(messages):
            break
        if messages[at]["role"] == first_role:
            start = at
    return list(messages[start:])


def for_request(messages: Sequence[Message]) -> list[Message]:
    """With roles that alternate, as many chat templates demand, and only the latest images."""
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
