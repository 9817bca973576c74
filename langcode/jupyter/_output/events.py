"""What a cell gives back: events while it runs, and a result when it ends.

In a notebook, both display themselves as the cell's output. `Outputs` and `show_events` do that layout.
"""

from __future__ import annotations

import base64
import inspect
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

from langcode._support.records import JSON_VERSION, Event, read_record, to_record
from langcode.errors import DataError
from langcode.jupyter._output.charts import Chart, Table, charts_in, read_chart, read_table, table_in
from langcode.jupyter._output.inert import inert

T = TypeVar("T")

MsgType = Literal["stream", "error", "display_data", "execute_result", "update_display_data", "clear_output"]
ContentType = Literal["console", "image", "code"]
ContentFormat = Literal["output", "base64.png", "base64.jpeg", "html", "javascript"]
Status = Literal["ok", "error", "stopped", "timeout", "died", "unknown"]

_JSON_TYPE = re.compile(r"application/(.*\+)?json")


@dataclass
class ImageString:
    """A PNG or JPEG image, in base64.

    Attributes:
        content_format: Which of the two formats the image has.
        content: The bytes of the image's file, in base64.
    """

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
    """The exception that ended a cell.

    Attributes:
        name: The name of the exception's class, such as "KeyError".
        message: The exception's message.
        traceback: The traceback as plain text, without colour codes.
    """

    name: str
    message: str
    traceback: str


@dataclass
class ExecutionEvent(Event):
    """One piece of a cell's output, such as some printed text, a picture or an error.

    Attributes:
        msg_type: The type of the Jupyter message that the event came from.
        content_type: Whether `content` is console text, an image, or code for a browser.
        content_format: The format of `content`. "output" means plain text.
        content: The output. For a display with several forms, this is the first that it has of PNG, JPEG,
            HTML, JavaScript and plain text.
        stream: For printed text, the stream that it was printed to.
        data: For a display, all its forms, by MIME type.
        display_id: The name of a display that later events may update.
        cell_id: An id that all events of one cell share.
        metadata: For a display, its metadata. For an error, `ename`, `evalue` and `traceback`. For
            `clear_output`, `wait`.
        time: When the host received the output. None in an event that was stored without a time.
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
        """The data of the plots in this display. Empty for any other event."""
        return charts_in(self.data, self.metadata)

    @property
    def table(self) -> Table | None:
        """The first rows of the DataFrame in this display. None for any other event."""
        return table_in(self.metadata)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read an event that `to_json` wrote. Raises `DataError` for any other text."""
        with _reading(text, "execution_event") as record:
            return _build(cls, record)

    def _ipython_display_(self) -> None:
        show_events([self])


@dataclass
class ExecutionResult:
    """How a cell ended, with all its output.

    If you write an executor, fill in only the fields that you know, as in `ExecutionResult(text="42")` or
    `ExecutionResult(stdout=printed, exception=CellException(name, message, traceback))`.

    Attributes:
        events: The output, piece by piece.
        error: Whether the cell failed. If left out, it follows from `status` or `exception`.
        text: All output as one text, written for a model. If left out, it is made from `stdout`, `stderr`
            and `exception`.
        images: The pictures that the cell showed.
        status: How the cell ended. If left out, it follows from `error`.
        exception: The exception that ended the cell, if one did.
        stdout: What the cell printed to standard output.
        stderr: What the cell printed to standard error.
        duration: How long the cell ran.
        truncated: Whether some output was dropped to stay within the limits.
        state_lost: Whether the kernel's variables were lost since the last result.
        exit_code: The argument of `sys.exit`, or the exit status of a kernel that died.
        missing: The variables that were lost in a recovery or a fork because they could not be copied. Each
            name maps to the reason.
        charts: The data of the cell's matplotlib, seaborn, Plotly and Altair plots.
        tables: The first rows of each DataFrame that the cell displayed.
        time: When the cell ended. None in a result that was stored or built without a time.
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
            failure_text = (failure.traceback or f"{failure.name}: {failure.message}") if failure else ""
            self.text = self.stdout + self.stderr + failure_text

    def to_json(self) -> str:
        """Return the result, with its events, as one line of JSON."""
        return to_record("execution_result", vars(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read a result that `to_json` wrote. Raises `DataError` for any other text."""
        with _reading(text, "execution_result") as record:
            record["events"] = [_build(ExecutionEvent, event) for event in record["events"]]
            record["images"] = [_build(ImageString, image) for image in record["images"]]
            record["exception"] = record["exception"] and _build(CellException, record["exception"])
            record["charts"] = [read_chart(chart) for chart in record.get("charts", ())]
            record["tables"] = [read_table(table) for table in record.get("tables", ())]
            record["duration"] = timedelta(milliseconds=record["duration"])
            return _build(cls, record)

    def _ipython_display_(self) -> None:
        if self.events:
            show_events(self.events)
        else:
            print(self.text or f"[{self.status}, no output]")


class Outputs:
    """Converts events to the `outputs` of cells in an .ipynb file.

    Use one instance for all the cells of a notebook, in order, because a cell can update a display that an
    earlier cell made.
    """

    def __init__(self) -> None:
        self._displays: dict[str, list[dict[str, Any]]] = {}

    def of_cell(self, events: Iterable[ExecutionEvent], count: int | None = None) -> list[dict[str, Any]]:
        """Return one cell's outputs, as a notebook would show them when the cell has ended.

        Consecutive pieces of printed text are joined, and `clear_output` is applied. An update to a display
        changes that display in place, even in a list that an earlier call returned. Scripts are not removed.

        Args:
            events: The cell's events, in order.
            count: The cell's execution count, which a notebook shows beside the value of the last expression.

        Returns:
            The outputs, in version 4 of the notebook format.
        """
        outputs: list[dict[str, Any]] = []
        clear_on_next_output = False
        for event in events:
            # A `TrustedBundle` must stay one.
            data = type(event.data)(_notebook_form(mime, value) for mime, value in event.data.items())
            shown = {"data": data or {"text/plain": event.content}, "metadata": event.metadata}
            for earlier in self._displays.get(event.display_id or "", ()):
                earlier.update(shown)
            if event.msg_type == "update_display_data":
                continue
            is_clear = event.msg_type == "clear_output"
            waits = is_clear and bool(event.metadata.get("wait"))
            if (is_clear or clear_on_next_output) and not waits:
                outputs.clear()
            clear_on_next_output = waits
            if event.msg_type == "stream":
                name = event.stream or "stdout"
                if not outputs or outputs[-1].get("name") != name:
                    outputs.append({"output_type": "stream", "name": name, "text": []})
                outputs[-1]["text"].append(event.content)
            elif event.msg_type == "error":
                blank = {"ename": "Error", "evalue": "", "traceback": [event.content]}
                outputs.append({"output_type": "error", **blank, **event.metadata})
            elif not is_clear:
                number = {"execution_count": count} if event.msg_type == "execute_result" else {}
                outputs.append({"output_type": event.msg_type, **shown, **number})
                if event.display_id is not None:
                    self._displays.setdefault(event.display_id, []).append(outputs[-1])
        for output in outputs:
            if "text" in output:
                output["text"] = "".join(output["text"])
        return outputs


def _notebook_form(mime: str, value: Any) -> tuple[str, Any]:
    """Return one form of a display as a notebook may hold it: as text, unless its type ends in `/json` or `+json`."""
    is_text = isinstance(value, str) or (
        isinstance(value, list) and all(isinstance(each, str) for each in value)
    )
    if is_text or _JSON_TYPE.fullmatch(mime):
        return mime, value
    if mime.startswith("application/") and mime.endswith(".json"):  # As in Altair 6's "...vegalite.v6.json".
        return f"{mime.removesuffix('.json')}+json", value
    return mime, json.dumps(value)


def show_events(events: Iterable[ExecutionEvent]) -> None:
    """Show events as output of the notebook cell that calls this function.

    Scripts are removed from displays, as by `inert`. A `clear_output` among the events clears only those before
    it, and leaves the calling cell's other output alone.

    Args:
        events: The events of one cell, in order.
    """
    from IPython.display import publish_display_data

    for output in Outputs().of_cell(events):
        if output["output_type"] == "stream":
            (sys.stderr if output["name"] == "stderr" else sys.stdout).write(output["text"])
        elif output["output_type"] == "error":
            print("\n".join(output["traceback"]), file=sys.stderr)
        else:
            publish_display_data(inert(output["data"]), output["metadata"])


def image_of(content_format: ContentFormat, content: str) -> ImageString | None:
    """Return the picture in an event, as in `image_of(event.content_format, event.content)`.

    Args:
        content_format: The event's `content_format`.
        content: The event's `content`.

    Returns:
        The image, or None if the content is not a PNG or a JPEG.
    """
    if content_format in ("base64.png", "base64.jpeg"):
        return ImageString(content_format, content)
    return None


def _build(cls: type[T], record: dict[str, Any]) -> T:
    """Build a dataclass from a JSON record. Unknown keys are ignored, as a later langcode may add fields."""
    if record.get("time") is not None:
        record["time"] = datetime.fromisoformat(record["time"])
    return cls(**{name: record[name] for name in inspect.signature(cls).parameters if name in record})


@contextmanager
def _reading(text: str | bytes, kind: str) -> Iterator[dict[str, Any]]:
    """Parse a JSON record of this kind. A missing or wrong field in the `with` block becomes a `DataError`."""
    try:
        yield read_record(text, kind, JSON_VERSION)
    except KeyError as error:
        raise DataError(f"This is not the JSON of an {kind}: it has no {error}.") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"This is not the JSON of an {kind}: {error}.") from error
