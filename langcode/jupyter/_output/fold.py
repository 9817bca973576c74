"""Turns one cell's kernel messages into events and a result. Every backend's output goes through here."""

import re
import sys
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from langcode._support.records import now
from langcode._support.terminal import without_codes
from langcode.jupyter._limits import Limits
from langcode.jupyter._output.buffer import EVENT_BYTES, EventBuffer, size_of
from langcode.jupyter._output.bundles import readable
from langcode.jupyter._output.charts import Chart, Table, charts_in, saved_name_in, specification_in, table_in
from langcode.jupyter._output.events import (
    CellException,
    ContentFormat,
    ContentType,
    ExecutionEvent,
    ExecutionResult,
    MsgType,
    Status,
    image_of,
)
from langcode.jupyter._output.visible import VisibleOutput

_PIECE_CHARS = 1 << 18
"""Longer printed text is split into several events."""
_PICTURES_COMPARED = 4
"""How many of the latest pictures a new one is compared with, to find one that was both saved and shown."""
_INTERRUPTS = ("KeyboardInterrupt", "CancelledError")
_RICH_FORMS: dict[str, tuple[ContentType, ContentFormat]] = {
    "image/png": ("image", "base64.png"),
    "image/jpeg": ("image", "base64.jpeg"),
    "text/html": ("code", "html"),
    "application/javascript": ("code", "javascript"),
}
"""The MIME types that can become an event's `content`, best first."""


class Fold:
    """Collects one cell's output. Call `feed` for each message, and `result` once at the end.

    `emit` is called with each event as soon as it is made, and with the event's size in bytes.
    """

    def __init__(self, cell_id: str, limits: Limits, emit: Callable[[ExecutionEvent, int], None]) -> None:
        self._cell_id = cell_id
        self._emit = emit
        self._visible = VisibleOutput(limits)
        self._retained = EventBuffer(limits.output_bytes)
        self._piece_chars = min(_PIECE_CHARS, limits.output_bytes // 16)
        self._clear_due = False
        self._recent_pictures: deque[tuple[object, bool]] = deque(maxlen=_PICTURES_COMPARED)
        self._exception: CellException | None = None
        self._exit_code: int | None = None
        self._failed = False
        self.truncated = False
        self.interrupted = False
        """Set this when the host interrupts the cell. The `KeyboardInterrupt` is then not the result's exception."""

    def feed(self, kind: str, content: dict[str, Any]) -> None:
        """Take the type and content of one iopub message or reply. Messages without output are ignored."""
        match kind:
            case "stream":
                self._stream("stderr" if content["name"] == "stderr" else "stdout", content["text"])
            case "display_data" | "execute_result" | "update_display_data":
                self._display(kind, content)
            case "clear_output":
                self._recent_pictures.clear()
                self._clear_due = wait = bool(content.get("wait"))
                if not wait:
                    self._visible.clear()
                self._add(ExecutionEvent(kind, "console", "output", "", metadata={"wait": wait}))
            case "error":
                self._error(content)
            case "execute_reply":
                self._reply(content)
            case "output_dropped":  # langcode's own kind, for output that was lost on its way here.
                self.truncated = True
                self.note(content["reason"])

    def has_shown(self, text: str) -> bool:
        """Whether the cell's visible output so far contains this text."""
        return text in self._visible.text()

    def note(self, text: str) -> None:
        """Add a remark from langcode to the output, in square brackets."""
        self._visible.show(f"[{text}]")
        self._add(
            ExecutionEvent("stream", "console", "output", f"[{text}]\n", "stderr", metadata={"note": True})
        )

    def _clear_if_due(self) -> None:
        """Carry out a `clear_output(wait=True)`, which takes effect when the next output arrives."""
        if self._clear_due:
            self._clear_due = False
            self._visible.clear()

    def _add(self, event: ExecutionEvent) -> None:
        event.cell_id, event.time = self._cell_id, now()
        size = EVENT_BYTES + sys.getsizeof(event.content)
        if event.msg_type != "stream":
            size += size_of([event.metadata, [v for v in event.data.values() if v is not event.content]])
        self._retained.append(event, size)
        self._emit(event, size)

    def _stream(self, name: Any, text: str) -> None:
        self._clear_if_due()
        for start in range(0, len(text), self._piece_chars):
            piece = _escape_surrogates(text[start : start + self._piece_chars])
            self._visible.write(piece)
            self._add(ExecutionEvent("stream", "console", "output", piece, name))

    def _display(self, kind: MsgType, content: dict[str, Any]) -> None:
        data = {
            mime: _escape_surrogates(v) if isinstance(v, str) else v for mime, v in content["data"].items()
        }
        text = _escape_surrogates(readable(data))
        content_type, content_format, richest = _richest_form(data) or ("console", "output", text)
        image = image_of(content_format, richest)
        display_id = (content.get("transient") or {}).get("display_id")
        metadata = content.get("metadata") or {}
        saved_as, specification = saved_name_in(metadata), specification_in(data)
        is_saved = saved_as is not None
        if (is_saved and not data) or (
            display_id is None and self._is_repeat(specification or image, is_saved=is_saved)
        ):
            if is_saved:
                self.note(_escape_surrogates(f"saved as {saved_as}"))
            return
        charts, table = charts_in(data, metadata), table_in(metadata)
        remarks = [*map(str, charts), *([] if saved_as is None else [f"saved as {saved_as}"])]
        lines = [f"[{remark}]" for remark in remarks]
        # A Plotly or Altair chart's own text adds nothing to its data.
        if specification is None or not charts:
            lines.insert(0, text)
        text = _escape_surrogates("\n".join(lines))
        if specification is not None and content_type == "console":
            richest = data["text/plain"] = text
        charts_and_tables: list[Chart | Table] = [*charts, table] if table else [*charts]
        if kind == "update_display_data" and display_id is not None:
            self._visible.update(text, image, display_id, charts_and_tables)
        else:
            self._clear_if_due()
            self._visible.show(text, image, display_id, charts_and_tables)
        self._add(
            ExecutionEvent(
                kind, content_type, content_format, richest, None, data, display_id, None, metadata
            )
        )

    def _is_repeat(self, picture: object, *, is_saved: bool) -> bool:
        """Whether the cell has already shown this picture, and one of the two showings came from saving it.

        `plt.savefig(...)` followed by `plt.show()` should give one image. A picture that the cell displays
        twice on purpose is not a repeat.
        """
        if picture is None:
            return False
        if any(
            (is_saved or was_saved) and picture == earlier for earlier, was_saved in self._recent_pictures
        ):
            return True
        self._recent_pictures.append((picture, is_saved))
        return False

    def _error(self, content: dict[str, Any]) -> None:
        name, message = (
            str(content.get("ename") or "Error"),
            _escape_surrogates(str(content.get("evalue", ""))),
        )
        lines = [_escape_surrogates(line) for line in content.get("traceback") or ()]
        traceback = without_codes("\n".join(lines)).strip("\n") or f"{name}: {message}"
        if name == "SystemExit":
            is_number = re.fullmatch(r"-?\d{1,18}", message)
            self._exit_code = int(message) if is_number else int(message not in ("", "None"))
            if self._exit_code == 0:
                return
        self._failed = True
        if not (self.interrupted and name in _INTERRUPTS):
            self._exception = CellException(name, message, traceback)
        self._clear_if_due()
        self._visible.show(traceback)
        details = {"ename": name, "evalue": message, "traceback": lines or [traceback]}
        self._add(ExecutionEvent("error", "console", "output", traceback, metadata=details))

    def _reply(self, content: dict[str, Any]) -> None:
        for payload in content.get("payload") or ():
            if payload.get("source") == "page":  # Help for a pager, as from `len?`.
                self._display("display_data", payload)
        if content["status"] == "ok" or self._failed or self._exit_code is not None:
            return
        aborted = {"ename": "Aborted", "evalue": "the kernel did not run the cell"}
        self._error(content if content["status"] == "error" else aborted)

    def result(
        self, ending: Status | None, duration: timedelta, *, state_lost: bool, exit_code: int | None = None
    ) -> ExecutionResult:
        """Return the cell's result.

        Args:
            ending: The status, if the cell did not end by itself, such as "timeout". Otherwise None.
            duration: How long the cell ran.
            state_lost: Whether the kernel's variables were lost since the last result.
            exit_code: The exit status of the kernel, if it died.
        """
        status = ending or ("error" if self._failed else "ok")
        events = list(iter(self._retained.pop, None))
        printed = [event for event in events if event.stream and not event.metadata]
        text = self._visible.text()
        return ExecutionResult(
            events=events,
            error=status != "ok",
            text=text,
            images=self._visible.images,
            status=status,
            exception=self._exception,
            stdout="".join(event.content for event in printed if event.stream == "stdout"),
            stderr="".join(event.content for event in printed if event.stream == "stderr"),
            duration=duration,
            truncated=self.truncated or self._visible.truncated or self._retained.truncated,
            state_lost=state_lost,
            exit_code=self._exit_code if exit_code is None else exit_code,
            charts=[each for each in self._visible.data if isinstance(each, Chart)],
            tables=[each for each in self._visible.data if isinstance(each, Table)],
            time=now(),
        )


def _escape_surrogates(text: str) -> str:
    """Write lone surrogates as backslash escapes. JSON can carry them, but they cannot be encoded as UTF-8."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def _richest_form(data: dict[str, Any]) -> tuple[ContentType, ContentFormat, str] | None:
    """Return the type, format and content of a display's best form for a UI, or None if only text will do."""
    for mime, (content_type, content_format) in _RICH_FORMS.items():
        if isinstance(content := data.get(mime), str):
            if content_type == "image":
                content = "".join(content.split())  # The base64 may be broken into lines.
            return content_type, content_format, content
    return None
