"""One cell's kernel messages, folded into events and a result. Every backend goes through here."""

import re
import sys
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from langcode._support.events import now
from langcode._support.terminal import without_codes
from langcode.jupyter._limits import Limits
from langcode.jupyter._output import bundles
from langcode.jupyter._output.buffer import EVENT_BYTES, EventBuffer, size_of
from langcode.jupyter._output.charts import Chart, Table
from langcode.jupyter._output.drawings import charts_in, saved_name_in, specification_in, table_in
from langcode.jupyter._output.events import CellException, ExecutionEvent, ExecutionResult, MsgType, Status
from langcode.jupyter._output.page import Page

_PIECE_CHARS = 1 << 18
_PICTURES_COMPARED = 4
_INTERRUPTS = ("KeyboardInterrupt", "CancelledError")


class Fold:
    """`emit` gets each event with its size in bytes."""

    def __init__(self, cell_id: str, limits: Limits, emit: Callable[[ExecutionEvent, int], None]) -> None:
        self._cell_id = cell_id
        self._emit = emit
        self._page = Page(limits)
        self._retained = EventBuffer(limits.output_bytes)
        self._piece_chars = min(_PIECE_CHARS, limits.output_bytes // 16)
        self._clear_due = False
        self._pictures: deque[tuple[object, bool]] = deque(maxlen=_PICTURES_COMPARED)
        self._exception: CellException | None = None
        self._exit_code: int | None = None
        self._failed = False
        self.truncated = False
        self.interrupted = False
        """Set by the cell, so that the interrupt is not shown as an error of the code's own."""

    def feed(self, kind: str, content: dict[str, Any]) -> None:
        """Take an iopub message or the reply. Kinds that carry no output are passed over."""
        match kind:
            case "stream":
                self._stream("stderr" if content["name"] == "stderr" else "stdout", content["text"])
            case "display_data" | "execute_result" | "update_display_data":
                self._display(kind, content)
            case "clear_output":
                self._pictures.clear()
                self._clear_due = wait = bool(content.get("wait"))
                if not wait:
                    self._page.clear()
                self._add(ExecutionEvent(kind, "console", "output", "", metadata={"wait": wait}))
            case "error":
                self._error(content)
            case "execute_reply":
                self._reply(content)
            case "output_dropped":  # Not Jupyter's: a backend's word that something did not get through.
                self.truncated = True
                self.note(content["reason"])

    def has_shown(self, text: str) -> bool:
        """Whether the output so far holds this text."""
        return text in self._page.text()

    def note(self, text: str) -> None:
        """A remark of ours, in its place among the output."""
        self._page.show(f"[{text}]")
        self._add(
            ExecutionEvent("stream", "console", "output", f"[{text}]\n", "stderr", metadata={"note": True})
        )

    def _before_output(self) -> None:
        if self._clear_due:
            self._clear_due = False
            self._page.clear()

    def _add(self, event: ExecutionEvent) -> None:
        event.cell_id, event.time = self._cell_id, now()
        size = EVENT_BYTES + sys.getsizeof(event.content)
        if event.msg_type != "stream":
            size += size_of([event.metadata, [v for v in event.data.values() if v is not event.content]])
        self._retained.append(event, size)
        self._emit(event, size)

    def _stream(self, name: Any, text: str) -> None:
        self._before_output()
        for start in range(0, len(text), self._piece_chars):
            piece = _well_formed(text[start : start + self._piece_chars])
            self._page.write(piece)
            self._add(ExecutionEvent("stream", "console", "output", piece, name))

    def _display(self, kind: MsgType, content: dict[str, Any]) -> None:
        data = {mime: _well_formed(v) if isinstance(v, str) else v for mime, v in content["data"].items()}
        text = _well_formed(bundles.readable(data))
        content_type, content_format, richest = bundles.richest(data) or ("console", "output", text)
        image = bundles.image_of(content_format, richest)
        display_id = (content.get("transient") or {}).get("display_id")
        metadata = content.get("metadata") or {}
        saved_as, specification = saved_name_in(metadata), specification_in(data)
        is_saved = saved_as is not None
        if (is_saved and not data) or (
            display_id is None and self._is_repeat(specification or image, is_saved=is_saved)
        ):
            if is_saved:
                self.note(_well_formed(f"saved as {saved_as}"))
            return
        charts, table = charts_in(data, metadata), table_in(metadata)
        remarks = [*map(str, charts), *([] if saved_as is None else [f"saved as {saved_as}"])]
        lines = [text] * (specification is None or not charts) + [f"[{remark}]" for remark in remarks]
        text = _well_formed("\n".join(lines))
        if specification is not None and content_type == "console":
            richest = data["text/plain"] = text
        facts: list[Chart | Table] = [*charts, *([table] if table else [])]
        if kind == "update_display_data" and display_id is not None:
            self._page.update(text, image, display_id, facts)
        else:
            self._before_output()
            self._page.show(text, image, display_id, facts)
        self._add(
            ExecutionEvent(
                kind, content_type, content_format, richest, None, data, display_id, None, metadata
            )
        )

    def _is_repeat(self, picture: object, *, is_saved: bool) -> bool:
        """Whether code has both saved and shown this very picture. Showing one twice is its own choice."""
        if picture is None:
            return False
        if any((is_saved or was_saved) and picture == earlier for earlier, was_saved in self._pictures):
            return True
        self._pictures.append((picture, is_saved))
        return False

    def _error(self, content: dict[str, Any]) -> None:
        name, message = str(content.get("ename") or "Error"), _well_formed(str(content.get("evalue", "")))
        lines = [_well_formed(line) for line in content.get("traceback") or ()]
        traceback = without_codes("\n".join(lines)).strip("\n") or f"{name}: {message}"
        if name == "SystemExit":
            is_number = re.fullmatch(r"-?\d{1,18}", message)
            self._exit_code = int(message) if is_number else int(message not in ("", "None"))
            if self._exit_code == 0:
                return
        self._failed = True
        if not (self.interrupted and name in _INTERRUPTS):
            self._exception = CellException(name, message, traceback)
        self._before_output()
        self._page.show(traceback)
        details = {"ename": name, "evalue": message, "traceback": lines or [traceback]}
        self._add(ExecutionEvent("error", "console", "output", traceback, metadata=details))

    def _reply(self, content: dict[str, Any]) -> None:
        for payload in content.get("payload") or ():
            if payload.get("source") == "page":  # `name?` and `help`-like magics.
                self._display("display_data", payload)
        if content["status"] == "ok" or self._failed or self._exit_code is not None:
            return
        aborted = {"ename": "Aborted", "evalue": "the kernel did not run the cell"}
        self._error(content if content["status"] == "error" else aborted)

    def result(
        self, ending: Status | None, duration: timedelta, *, state_lost: bool, exit_code: int | None = None
    ) -> ExecutionResult:
        """`ending` is for a cell that did not end by itself."""
        status = ending or ("error" if self._failed else "ok")
        events = list(iter(self._retained.pop, None))
        printed = [event for event in events if event.stream and not event.metadata]
        text = self._page.text()
        return ExecutionResult(
            events=events,
            error=status != "ok",
            text=text,
            images=self._page.images,
            status=status,
            exception=self._exception,
            stdout="".join(event.content for event in printed if event.stream == "stdout"),
            stderr="".join(event.content for event in printed if event.stream == "stderr"),
            duration=duration,
            truncated=self.truncated or self._page.truncated or self._retained.truncated,
            state_lost=state_lost,
            exit_code=self._exit_code if exit_code is None else exit_code,
            charts=[each for each in self._page.data if isinstance(each, Chart)],
            tables=[each for each in self._page.data if isinstance(each, Table)],
            time=now(),
        )


def _well_formed(text: str) -> str:
    """JSON can carry lone surrogates, which nothing downstream could encode."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()
