"""The events of AG-UI 1.0."""

from __future__ import annotations

import json
import secrets
from collections.abc import AsyncIterable, AsyncIterator

from langcode.agent import AgentEvent
from langcode.frontends.web._chat.outputs import Record
from langcode.frontends.web._chat.translator import TOOL_NAME, CellCall, Translator, as_batches, token_counts

_APPROVAL = {"type": "object", "properties": {"approved": {"type": "boolean"}}, "required": ["approved"]}


def ag_ui_stream(
    events: AsyncIterable[AgentEvent], thread_id: str, run_id: str, *, code: str = ""
) -> AsyncIterator[str]:
    """Translate an agent's or a cell's events into those of one AG-UI run.

    Args:
        events: An open stream from `astream_chat`, `astream` or `AsyncJupyter.stream_cell`. If it raises an
            exception, the run ends with `RUN_ERROR`.
        thread_id: The request's `threadId`.
        run_id: The request's `runId`.
        code: For a cell's events, the code to show.

    Returns:
        The body of a response of the type `text/event-stream`, piece by piece.
    """
    return AgUiTranslator(secrets.token_hex(8), thread_id, run_id).translate(as_batches(events, code))


class AgUiTranslator(Translator):
    """Each reply of the model is a message. A tool's result comes only once, so an activity has the live output.

    Args:
        reset_to: The messages that the client should go back to first, if it has a part of this answer already.
    """

    def __init__(
        self, answer_id: str, thread_id: str, run_id: str, reset_to: list[Record] | None = None
    ) -> None:
        super().__init__(answer_id)
        self._run = {"threadId": thread_id, "runId": run_id}
        self._reset_to = reset_to
        self._message_id: str | None = None
        self._reported: dict[str, int] = {}
        """The tokens that earlier runs of this answer have reported."""

    def begin(self) -> None:
        self.send({"type": "RUN_STARTED", **self._run, "protocolVersion": "1.0"})
        if self._reset_to is not None:
            self.send({"type": "MESSAGES_SNAPSHOT", "messages": self._reset_to})

    def begin_step(self) -> None:
        self._message_id = None

    def begin_text(self, text_id: str) -> None:
        self._message_id = text_id
        self.send({"type": "TEXT_MESSAGE_START", "messageId": text_id, "role": "assistant"})

    def add_text(self, text_id: str, text: str) -> None:
        self.send({"type": "TEXT_MESSAGE_CONTENT", "messageId": text_id, "delta": text})

    def end_text(self, text_id: str) -> None:
        self.send({"type": "TEXT_MESSAGE_END", "messageId": text_id})

    def warn(self, warning_id: str, text: str) -> None:
        self._show_activity(warning_id, "warning", {"text": text})

    def begin_call(self, call_id: str) -> None:
        parent, self._message_id = self._message_id or f"{call_id}-message", None
        self.send(
            {
                "type": "TOOL_CALL_START",
                "toolCallId": call_id,
                "toolCallName": TOOL_NAME,
                "parentMessageId": parent,
            }
        )

    def add_input(self, call_id: str, piece: str) -> None:
        self.send({"type": "TOOL_CALL_ARGS", "toolCallId": call_id, "delta": piece})

    def end_input(self, call: CellCall) -> None:
        self.send({"type": "TOOL_CALL_END", "toolCallId": call.id})

    def update_call(self, call: CellCall, output: Record) -> None:
        self._show_activity(f"{call.id}-cell", "cell", {"toolCallId": call.id, **output})

    def end_call(self, call: CellCall, output: Record) -> None:
        self.update_call(call, output)
        ids = {"messageId": f"{call.id}-result", "toolCallId": call.id}
        self.send({"type": "TOOL_CALL_RESULT", **ids, "content": json.dumps(output), "role": "tool"})

    def ask_approval(self, approval_id: str, call: CellCall, output: Record) -> None:
        self.update_call(call, output)
        interrupt = {
            "id": approval_id,
            "reason": "tool_call",
            "message": "Keep what this cell did?",
            "toolCallId": call.id,
            "responseSchema": _APPROVAL,
        }
        outcome = {"type": "interrupt", "interrupts": [interrupt]}
        self._end({"type": "RUN_FINISHED", **self._run, "outcome": outcome})

    def finish(self, outcome: Record) -> None:
        if outcome["stopReason"] == "stopped":
            self._end({"type": "RUN_FINISHED", **self._run, "outcome": {"type": "cancelled"}})
        else:
            self._end(
                {"type": "RUN_FINISHED", **self._run, "outcome": {"type": "success"}, "result": outcome}
            )

    def fail(self, error: str, message: str) -> None:
        self._end({"type": "RUN_ERROR", "code": error, "message": message})

    def _show_activity(self, message_id: str, kind: str, content: Record) -> None:
        self.send(
            {"type": "ACTIVITY_SNAPSHOT", "messageId": message_id, "activityType": kind, "content": content}
        )

    def _end(self, last: Record) -> None:
        earlier, self._reported = self._reported, token_counts(self.usage)
        own = {name: count - earlier.get(name, 0) for name, count in self._reported.items()}
        self.send(last | {"usage": [own]} if own else last)
