"""What a cell gives back: events as it runs, and a result at its end."""

from __future__ import annotations

import base64
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

from langcode._support.events import JSON_VERSION, Event, to_record
from langcode._support.formats import read_record
from langcode.errors import DataError
from langcode.jupyter._output.charts import Chart, Table, read_chart, read_table
from langcode.jupyter._output.drawings import charts_in, table_in

T = TypeVar("T")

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
        """`image/png` or `image/jpeg`."""
        return self.content_format.replace("base64.", "image/")

    @property
    def data_url(self) -> str:
        """The image as a `data:` URL, for a page or for a model."""
        return f"data:{self.mime_type};base64,{self.content}"

    def to_bytes(self) -> bytes:
        """Return the content of the image's file."""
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
class ExecutionEvent(Event):
    """One piece of a cell's output.

    Attributes:
        msg_type: The kind of Jupyter message that it came from.
        content_type: Whether `content` is console text, an image, or code for a browser.
        content_format: How `content` is written.
        content: The output's richest form.
        stream: For printed text, which stream it was printed to.
        data: For a display, every form of it, by MIME type.
        display_id: Names a display that later events may update.
        cell_id: The same for all events of one cell.
        metadata: A display's metadata; an error's `ename`, `evalue` and `traceback`; `wait` for `clear_output`.
        time: When the host received it. None in an event that was stored without one.
    """

    type: ClassVar[Literal["execution_event"]] = "execution_event"
    msg_type: MsgType
    content_type: ContentType
    content_format: ContentFormat
    content: str
    stream: Literal["stdout", "stderr"] | None = None
    data: dict[str, Any] = field(default_factory=dict, repr=False)
    display_id: str | None = None
    cell_id: str | None = field(default=None, repr=False)
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    time: datetime | None = field(default=None, repr=False, compare=False)

    @property
    def charts(self) -> list[Chart]:
        """What a display's plots show, as data."""
        return charts_in(self.data, self.metadata)

    @property
    def table(self) -> Table | None:
        """The first rows of the DataFrame that this displays, if it is one."""
        return table_in(self.metadata)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote. Raises `DataError` for anything else."""
        with _reading(text, "execution_event") as record:
            return _build(cls, record)

    def _ipython_display_(self) -> None:
        from langcode.jupyter._output.display import show_events

        show_events([self])


@dataclass
class ExecutionResult:
    """How a cell ended, and what it put out.

    An executor of your own can give just what it knows, as in `ExecutionResult(text="42")` or
    `ExecutionResult(stdout=printed, exception=CellException(name, message, traceback))`.

    Attributes:
        events: The output, piece by piece.
        error: Whether the cell failed. If left out, it follows from `status` or `exception`.
        text: All output as one text, written for a model. If left out, it is made from `stdout`, `stderr`
            and `exception`.
        images: The pictures that the cell showed.
        status: How the cell ended. If left out, it follows from `error`.
        exception: The exception that ended the cell, if one did.
        stdout: What the cell printed.
        stderr: What it printed to standard error.
        duration: How long it ran.
        truncated: Whether some output was dropped to stay within the limits.
        state_lost: Whether the kernel's variables were lost since the last result.
        exit_code: The argument of `sys.exit`, or the exit status of a kernel that died.
        missing: Variables that could not be copied, and were lost in a recovery or a fork, each with the reason.
        charts: What its plots show, as data, from matplotlib, seaborn, Plotly and Altair.
        tables: The first rows of each DataFrame that it displayed.
        time: When the cell ended. None in a result that was stored or built without one.
    """

    events: list[ExecutionEvent] = field(default_factory=list, repr=False)
    error: bool = None  # type: ignore[assignment]
    text: str = None  # type: ignore[assignment]
    images: list[ImageString] = field(default_factory=list)
    status: Status = None  # type: ignore[assignment]
    exception: CellException | None = field(default=None, repr=False)
    stdout: str = field(default="", repr=False)
    stderr: str = field(default="", repr=False)
    duration: timedelta = timedelta(0)
    truncated: bool = False
    state_lost: bool = False
    exit_code: int | None = None
    missing: dict[str, str] = field(default_factory=dict, repr=False)
    charts: list[Chart] = field(default_factory=list, repr=False)
    tables: list[Table] = field(default_factory=list, repr=False)
    time: datetime | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.error is None:
            self.error = self.status != "ok" if self.status else self.exception is not None
        self.status = self.status or ("error" if self.error else "ok")
        if self.text is None:
            failure = self.exception
            told = (failure.traceback or f"{failure.name}: {failure.message}") if failure else ""
            self.text = self.stdout + self.stderr + told

    def to_json(self) -> str:
        """Return the result, with its events, as one line of JSON."""
        return to_record("execution_result", vars(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote. Raises `DataError` for anything else."""
        with _reading(text, "execution_result") as record:
            record["events"] = [_build(ExecutionEvent, event) for event in record["events"]]
            record["images"] = [_build(ImageString, image) for image in record["images"]]
            record["exception"] = record["exception"] and _build(CellException, record["exception"])
            record["charts"] = [read_chart(chart) for chart in record.get("charts", ())]
            record["tables"] = [read_table(table) for table in record.get("tables", ())]
            record["duration"] = timedelta(milliseconds=record["duration"])
            return _build(cls, record)

    def _ipython_display_(self) -> None:
        from langcode.jupyter._output.display import show_result

        show_result(self)


def _build(cls: type[T], record: dict[str, Any]) -> T:
    """Fields added by a later langcode, within the same version, are passed over."""
    if record.get("time") is not None:
        record["time"] = datetime.fromisoformat(record["time"])
    return cls(**{name: record[name] for name in inspect.signature(cls).parameters if name in record})


@contextmanager
def _reading(text: str | bytes, kind: str) -> Iterator[dict[str, Any]]:
    try:
        yield read_record(text, kind, JSON_VERSION)
    except KeyError as error:
        raise DataError(f"This is not the JSON of an {kind}: it has no {error}.") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"This is not the JSON of an {kind}: {error}.") from error
