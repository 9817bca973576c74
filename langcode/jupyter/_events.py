"""What a cell gives back: events as it runs, and a result at its end."""

from __future__ import annotations

import base64
import inspect
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from langcode._stored import read_record
from langcode.errors import DataError

T = TypeVar("T")

JSON_VERSION = 1

MsgType = Literal["stream", "error", "display_data", "execute_result", "update_display_data", "clear_output"]
ContentType = Literal["console", "image", "code"]
ContentFormat = Literal["output", "base64.png", "base64.jpeg", "html", "javascript"]
Status = Literal["ok", "error", "stopped", "timeout", "died", "unknown"]


@dataclass
class ImageString:
    """A PNG or JPEG image, in base64."""

    content_format: Literal["base64.png", "base64.jpeg"]
    content: str

    def __repr__(self) -> str:
        shown = self.content if len(self.content) <= 24 else f"{self.content[:24]}..."
        return f"ImageString(content_format={self.content_format!r}, content={shown!r})"

    @property
    def mime_type(self) -> str:
        return self.content_format.replace("base64.", "image/")

    @property
    def data_url(self) -> str:
        return f"data:{self.mime_type};base64,{self.content}"

    def to_bytes(self) -> bytes:
        return base64.b64decode(self.content)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the image to a file, and return its path."""
        Path(path).write_bytes(self.to_bytes())
        return Path(path)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {self.mime_type: self.content}


@dataclass
class CellException:
    """The exception that ended a cell. The traceback is plain text."""

    name: str
    message: str
    traceback: str


@dataclass
class ExecutionEvent:
    """One piece of a cell's output. `content` is its richest form, and `data` has every form."""

    msg_type: MsgType
    content_type: ContentType
    content_format: ContentFormat
    content: str
    stream: Literal["stdout", "stderr"] | None = None
    data: dict[str, Any] = field(default_factory=dict, repr=False)
    display_id: str | None = None
    cell_id: str | None = field(default=None, repr=False)
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    """A display's metadata; an error's `ename`, `evalue` and `traceback`; `wait` for `clear_output`."""

    def to_json(self) -> str:
        return json.dumps({"type": "execution_event", "version": JSON_VERSION, **vars(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        with _reading(text, "execution_event") as record:
            return _build(cls, record)

    def _ipython_display_(self) -> None:
        from langcode.jupyter._display import show_events

        show_events([self])


@dataclass
class ExecutionResult:
    """How a cell ended, and what it put out. `text` is written for a model."""

    events: list[ExecutionEvent] = field(repr=False)
    error: bool
    text: str
    images: list[ImageString]
    status: Status = None  # type: ignore[assignment]  # Follows `error` when left out.
    exception: CellException | None = field(default=None, repr=False)
    stdout: str = field(default="", repr=False)
    stderr: str = field(default="", repr=False)
    duration: timedelta = timedelta(0)
    truncated: bool = False
    state_lost: bool = False
    exit_code: int | None = None

    def __post_init__(self) -> None:
        self.status = self.status or ("error" if self.error else "ok")

    def to_json(self) -> str:
        fields = vars(self) | {"duration": self.duration / timedelta(milliseconds=1)}
        return json.dumps({"type": "execution_result", "version": JSON_VERSION, **fields}, default=vars)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        with _reading(text, "execution_result") as record:
            record["events"] = [_build(ExecutionEvent, event) for event in record["events"]]
            record["images"] = [_build(ImageString, image) for image in record["images"]]
            record["exception"] = record["exception"] and _build(CellException, record["exception"])
            record["duration"] = timedelta(milliseconds=record["duration"])
            return _build(cls, record)

    def _ipython_display_(self) -> None:
        from langcode.jupyter._display import show_result

        show_result(self)


def _build(cls: type[T], record: dict[str, Any]) -> T:
    """Fields added by a later langcode, within the same version, are passed over."""
    return cls(**{name: record[name] for name in inspect.signature(cls).parameters if name in record})


@contextmanager
def _reading(text: str | bytes, kind: str) -> Iterator[dict[str, Any]]:
    try:
        yield read_record(text, kind, JSON_VERSION)
    except KeyError as error:
        raise DataError(f"This is not the JSON of an {kind}: it has no {error}.") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"This is not the JSON of an {kind}: {error}.") from error
