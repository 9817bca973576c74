"""The AI SDK's UI message stream, which `useChat` reads."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterable, AsyncIterator

from langcode.agent import AgentEvent
from langcode.frontends.web._chat.outputs import Record
from langcode.frontends.web._chat.translator import TOOL_NAME, CellCall, Translator, as_batches, token_counts


def ai_sdk_stream(events: AsyncIterable[AgentEvent], *, code: str = "") -> AsyncIterator[str]:
    """Translate an agent's or a cell's events into the UI message stream that the AI SDK's `useChat` reads.

    Args:
        events: An open stream from `astream_chat`, `astream` or `AsyncJupyter.stream_cell`. If it raises an
            exception, the page gets an error.
        code: For a cell's events, the code to show.

    Returns:
        The body of a response of the type `text/event-stream`, piece by piece.
    """
    return AiSdkTranslator(secrets.token_hex(8)).translate(as_batches(events, code))


class AiSdkTranslator(Translator):
    """An answer is one message. Each cell is a part of the type `tool-python`."""

    _is_in_step = False

    def begin(self) -> None:
        self.send({"type": "start", "messageId": self.id})

    def begin_step(self) -> None:
        self._end_step()
        self.send({"type": "start-step"})
        self._is_in_step = True

    def begin_text(self, text_id: str) -> None:
        self.send({"type": "text-start", "id": text_id})

    def add_text(self, text_id: str, text: str) -> None:
        self.send({"type": "text-delta", "id": text_id, "delta": text})

    def end_text(self, text_id: str) -> None:
        self.send({"type": "text-end", "id": text_id})

    def warn(self, warning_id: str, text: str) -> None:
        self.send({"type": "data-warning", "id": warning_id, "data": {"text": text}})

    def begin_call(self, call_id: str) -> None:
        # Without `providerExecuted`, the client would try to run the tool itself.
        self.send(
            {
                "type": "tool-input-start",
                "toolCallId": call_id,
                "toolName": TOOL_NAME,
                "providerExecuted": True,
            }
        )

    def add_input(self, call_id: str, piece: str) -> None:
        self.send({"type": "tool-input-delta", "toolCallId": call_id, "inputTextDelta": piece})

    def end_input(self, call: CellCall) -> None:
        tool = {"toolCallId": call.id, "toolName": TOOL_NAME, "providerExecuted": True}
        self.send({"type": "tool-input-available", **tool, "input": {"code": call.code}})

    def update_call(self, call: CellCall, output: Record) -> None:
        self.send(
            {"type": "tool-output-available", "toolCallId": call.id, "output": output, "preliminary": True}
        )

    def end_call(self, call: CellCall, output: Record) -> None:
        if call.needed_approval and output["status"] == "rejected":
            # A part that was denied cannot have an output, but the page must learn whether the cell was undone.
            self.send({"type": "tool-output-denied", "toolCallId": call.id})
            self.send({"type": "data-rejected", "id": call.id, "data": output})
        else:
            self.send({"type": "tool-output-available", "toolCallId": call.id, "output": output})

    def ask_approval(self, approval_id: str, call: CellCall, output: Record) -> None:
        self.end_input(call)  # This removes the preliminary output, which such a part cannot have either.
        approval = {"approvalId": approval_id, "approvalDescriptor": output}
        self.send({"type": "tool-approval-request", "toolCallId": call.id, **approval})
        self._end({}, {"type": "finish", "finishReason": "tool-calls"})

    def finish(self, outcome: Record) -> None:
        if outcome["stopReason"] == "stopped":
            self._end(outcome, {"type": "abort"})
        else:
            self._end(outcome, {"type": "finish", "finishReason": "stop" if outcome["success"] else "other"})

    def fail(self, error: str, message: str) -> None:
        self._end({"success": False}, {"type": "error", "errorText": message})

    def _end_step(self) -> None:
        if self._is_in_step:
            self.send({"type": "finish-step"})
        self._is_in_step = False

    def _end(self, metadata: Record, last: Record) -> None:
        self._end_step()
        self.send(
            {"type": "message-metadata", "messageMetadata": metadata | {"usage": token_counts(self.usage)}}
        )
        self.send(last)
        self.send("[DONE]")
