"""Follows the events of a question or a cell, and works out what a chat page should show.

Events are read as the dicts of their JSON, since that is how a session's log has them.
"""

from __future__ import annotations

import dataclasses
import json
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import Any

import anyio.to_thread

from langcode.agent import AgentEvent, RunFinished, Solution, headline
from langcode.errors import CellTimeoutError
from langcode.frontends.web._chat.outputs import CellOutputs, Record, display_of
from langcode.frontends.web._events import CellFinished, CellStarted, Failed
from langcode.jupyter import ExecutionEvent, ExecutionResult
from langcode.models import Usage

TOOL_NAME = "python"

_STATUS_BY_CHECK = {"review": "rejected", "approve": "not_run", "stopped": "not_run", "reply": "not_run"}
_CUT_SHORT = "The server no longer has the rest of this answer."
_DOUBTED = "No code computed that answer, so the model was asked again."


@dataclasses.dataclass(eq=False)
class CellCall:
    """A cell, as a page sees it.

    Attributes:
        code: The code so far.
        is_written: Whether the code is complete.
        needed_approval: Whether the page was asked to approve it.
        failure: The verdict that it failed, if any.
        result: What the page was last told of how it ended.
    """

    id: str
    code: str = ""
    outputs: CellOutputs = dataclasses.field(default_factory=CellOutputs)
    is_written: bool = False
    needed_approval: bool = False
    failure: Record | None = None
    result: Record | None = None

    def describe(self, status: str, event: Record | None = None, problem: str | None = None) -> Record:
        """Return the tool's output. `event` is the one that has the cell's changes, if there is one."""
        event = event or {}
        outputs, is_truncated = (
            self.outputs.update() if status == "running" else (self.outputs.whole(), False)
        )
        return {
            "status": status,
            "outputs": outputs,
            "truncated": is_truncated or self.outputs.is_truncated,
            "problem": problem,
            "changes": event.get("changes"),
            "undone": event.get("rolled_back", False),
            "remains": event.get("rollback_error"),
            "warnings": event.get("warnings", []),
        }


class Translator(ABC):
    """Turns the events of one answer into Server-Sent Events. A subclass words them in its protocol.

    Attributes:
        id: The id of the answer. The id of each of its parts starts with it.
        usage: The tokens that the answer has used, as far as its events have said.
        is_over: Whether the response is complete: the answer has ended, or waits for an approval.
        awaits_approval: Whether it is the latter.
    """

    def __init__(self, answer_id: str) -> None:
        self.id = answer_id
        self.usage: Record | None = None
        self.is_over = self.awaits_approval = False
        self._frames: list[str] = []
        self._parts = 0
        self._text_id: str | None = None
        self._prose: list[str] = []
        """What has been shown of the current reply's prose."""
        self._call: CellCall | None = None
        self._calls: dict[tuple[int, int], CellCall] = {}
        """By the numbers of the attempt and the candidate."""
        self._attempt = (1, 1)
        self._has_new_output = False

    async def translate(
        self, batches: AsyncIterable[Iterable[Record]], after_approval: str | None = None
    ) -> AsyncIterator[str]:
        """Yield the frames for each batch of events. A page that answers an approval has had those up to it."""
        self.begin()
        yield self._take_frames()
        async for batch in batches:
            for event in batch:
                if event["type"] == "execution_event":
                    await self._add_output(event)
                else:
                    self._send_output()
                    self._follow(event)
                if after_approval is not None and event.get("approval") == after_approval:
                    after_approval, self.is_over, self.awaits_approval = None, False, False
                    self._frames.clear()
                if self.is_over:
                    yield self._take_frames()
                    return
            self._send_output()
            if (frames := self._take_frames()) and after_approval is None:
                yield frames
        self._follow({"type": "failed", "error": "CutShort", "message": _CUT_SHORT})
        yield self._take_frames()

    def send(self, frame: Record | str) -> None:
        # JSON escapes line breaks, so no text can end a frame early.
        self._frames.append(f"data: {frame if isinstance(frame, str) else json.dumps(frame)}\n\n")

    def _take_frames(self) -> str:
        frames, self._frames = self._frames, []
        return "".join(frames)

    def _follow(self, event: Record) -> None:
        self.usage = event.get("usage") or self.usage
        match event["type"]:
            case "question_started":
                self._warn((event.get("message") or {}).get("warnings", ()))
            case "attempt_started":
                self._start_attempt(event)
            case "model_text":
                self._say(event.get("prose", ""))
                self._write_code(event.get("code", ""))
            case "solution_written" if self._call is None or not self._call.is_written:
                self._say_rest(event["solution"]["prefix"])
                self._finish_code(Solution(**event["solution"]).source)
            case "cell_started":
                self._start_attempt({"attempt": 1, "candidate": 1})
                self._finish_code(event["code"])
            case "gap" if self._call is not None and self._call.is_written:
                self._call.outputs.write("stderr", "[output left out]\n")
            case "check_finished" if not event["verdict"]["passed"]:
                self._note_failure(event["verdict"])
            case "approval_requested":
                self._ask_approval(event)
            case "attempt_finished":
                self._finish_attempt(event)
            case "cell_finished":
                self._finish_cell(event)
            case "run_finished":
                self._finish_run(RunFinished.model_validate(event))
            case "failed":
                self._close_parts("failed")
                self.is_over = True
                self.fail(event["error"], event["message"])

    # Prose and warnings

    def _new_id(self) -> str:
        self._parts += 1
        return f"{self.id}-{self._parts}"

    def _say(self, text: str) -> None:
        if self._text_id is None and (text := text.lstrip()):
            self._text_id = self._new_id()
            self.begin_text(self._text_id)
        if self._text_id is not None and text:
            self._prose.append(text)
            self.add_text(self._text_id, text)

    def _say_rest(self, whole: str) -> None:
        """Show what has not been shown of a reply's prose."""
        if (rest := _rest_of(whole, "".join(self._prose))) is None:
            self._end_text()
        self._say(whole if rest is None else rest)

    def _end_text(self) -> None:
        if self._text_id is not None:
            self.end_text(self._text_id)
            self._text_id = None

    def _warn(self, warnings: Iterable[str]) -> None:
        for text in warnings:
            self.warn(self._new_id(), text)

    # Cells

    def _start_attempt(self, event: Record) -> None:
        self._end_text()
        self._attempt, self._prose = (event["attempt"], event["candidate"]), []
        self._call = self._calls.get(self._attempt)
        self.begin_step()

    def _write_code(self, code: str) -> None:
        if code:
            call = self._call or self._begin_call()
            call.code += code
            self.add_input(call.id, json.dumps(code)[1:-1])

    def _begin_call(self) -> CellCall:
        self._end_text()
        self._call = self._calls[self._attempt] = call = CellCall(self._new_id())
        self.begin_call(call.id)
        self.add_input(call.id, '{"code": "')
        return call

    def _finish_code(self, code: str) -> CellCall:
        """Complete the code. If the program is not the block that was streamed, it gets a call of its own."""
        if (rest := _rest_of(code, self._call.code if self._call else "")) is None:
            self._close_parts("not_run")
        call = self._call or self._begin_call()
        self._write_code(rest if call.code and rest is not None else code)
        call.code = code
        self._end_input(call)
        return call

    def _end_input(self, call: CellCall) -> None:
        self._end_text()
        self.add_input(call.id, '"}')
        call.is_written = True
        self.end_input(call)

    async def _add_output(self, event: Record) -> None:
        if self._call is None or not self._call.is_written:
            if event["metadata"].get("note"):  # The server's own remark, such as that the disk is full.
                self._warn([event["content"].strip("[]\n")])
            return
        outputs, self._has_new_output = self._call.outputs, True
        match event["msg_type"]:
            case "stream":
                outputs.write(event["stream"] or "stdout", event["content"])
            case "error":
                details = event["metadata"]
                names = {"name": details.get("ename", "Error"), "message": details.get("evalue", "")}
                outputs.show({"type": "error", **names, "text": event["content"]})
            case "clear_output":
                outputs.clear(wait=bool(event["metadata"].get("wait")))
                self._has_new_output = not event["metadata"].get("wait")
            case kind:
                fields = {each.name: event[each.name] for each in dataclasses.fields(ExecutionEvent)}
                display = await anyio.to_thread.run_sync(display_of, ExecutionEvent(**fields))
                outputs.show(display, event["display_id"], is_update=kind == "update_display_data")

    def _send_output(self) -> None:
        if self._has_new_output and self._call is not None:
            self.update_call(self._call, self._call.describe("running"))
        self._has_new_output = False

    def _note_failure(self, verdict: Record) -> None:
        if self._call is not None:
            self._call.failure = self._call.failure or verdict
        elif verdict["check"] == "computed":
            self._end_text()
            self._warn([_DOUBTED])

    def _ask_approval(self, event: Record) -> None:
        # The events of candidates come only after they have all ended.
        if (call := self._calls.get((event["attempt"], event["candidate"]))) is None:
            self._start_attempt(event)
            call = self._finish_code(Solution(**event["solution"]).source)
        call.needed_approval = self.is_over = self.awaits_approval = True
        self.ask_approval(event["approval"], call, call.describe("in_review", event))

    def _finish_attempt(self, event: Record) -> None:
        if (call := self._call) is None:
            return
        status, problem = "passed" if event["passed"] else "stopped", None
        if call.failure is not None:
            status, problem = _STATUS_BY_CHECK.get(call.failure["check"], "failed"), call.failure["feedback"]
            has_traceback = any(each["type"] == "error" for each in call.outputs.whole()[-1:])
            if call.failure["check"] == "execution" and has_traceback:
                problem = problem.strip().rpartition("\n")[2]
        if event["passed"] and not event["rolled_back"]:
            status = "passed"
        self._end_call(call, call.describe(status if call.is_written else "not_run", event, problem))

    def _finish_cell(self, event: Record) -> None:
        if self._call is not None:
            status = {"ok": "passed", "stopped": "stopped"}.get(event["status"], "failed")
            problem = (
                None if event["status"] in ("ok", "stopped") else event["text"].strip().rpartition("\n")[2]
            )
            self._end_call(self._call, self._call.describe(status, event, problem))
        self.is_over = True
        self.finish({"success": event["status"] == "ok", "stopReason": event["status"]})

    def _end_call(self, call: CellCall, result: Record) -> None:
        if not call.is_written:
            self._end_input(call)
        call.result, self._call = result, None
        self.end_call(call, result)

    def _close_parts(self, status: str) -> None:
        """End whatever is open. Nothing has said whether such a cell was undone, so that is left unknown."""
        self._end_text()
        for call in self._calls.values():
            if call.result is None:
                unknown = call.describe(status) | {"undone": None}
                self._end_call(call, unknown if call.is_written else call.describe("not_run"))

    def _finish_run(self, event: RunFinished) -> None:
        if any(call.result is None for call in self._calls.values()):
            self._close_parts("stopped")
        if (call := self._calls.get(event.brought_back or (0, 0))) and call.result:
            self._end_call(call, call.result | {"status": "passed", "undone": False, "remains": None})
        if event.answer:
            self._say_rest(event.prose)
        self._end_text()
        if event.stop_reason not in ("passed", "stopped", "rejected"):
            self._warn([headline(event.stop_reason, len(self._calls), Usage())])
        if event.unsupported:
            self._warn(
                [f"No code computed these numbers, so they may be guesses: {', '.join(event.unsupported)}."]
            )
        self._warn(event.warnings)
        self.is_over = True
        self.finish({"success": event.success, "stopReason": event.stop_reason, "value": event.value})

    # What a protocol must word

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def begin_step(self) -> None:
        """The model is asked for another reply."""

    @abstractmethod
    def begin_text(self, text_id: str) -> None: ...

    @abstractmethod
    def add_text(self, text_id: str, text: str) -> None: ...

    @abstractmethod
    def end_text(self, text_id: str) -> None: ...

    @abstractmethod
    def warn(self, warning_id: str, text: str) -> None: ...

    @abstractmethod
    def begin_call(self, call_id: str) -> None: ...

    @abstractmethod
    def add_input(self, call_id: str, piece: str) -> None:
        """`piece` continues the JSON of the tool's input."""

    @abstractmethod
    def end_input(self, call: CellCall) -> None: ...

    @abstractmethod
    def update_call(self, call: CellCall, output: Record) -> None:
        """The cell is running, and has new output."""

    @abstractmethod
    def end_call(self, call: CellCall, output: Record) -> None: ...

    @abstractmethod
    def ask_approval(self, approval_id: str, call: CellCall, output: Record) -> None:
        """This ends the response, as `finish` and `fail` do."""

    @abstractmethod
    def finish(self, outcome: Record) -> None: ...

    @abstractmethod
    def fail(self, error: str, message: str) -> None: ...


def token_counts(usage: Record | None) -> dict[str, int]:
    """Return the counts that are known, under the names that both protocols use."""
    known = Usage(**usage or {})
    counts = {
        "inputTokens": known.input_tokens,
        "outputTokens": known.output_tokens,
        "totalTokens": known.total_tokens,
        "cachedInputTokens": known.cached_tokens,
        "reasoningTokens": known.reasoning_tokens,
    }
    return {name: count for name, count in counts.items() if count is not None}


async def as_batches(events: AsyncIterable[AgentEvent], code: str) -> AsyncIterator[list[Record]]:
    """Yield an agent's or a cell's events as `Translator.translate` takes them. An exception becomes an event."""
    is_cell: bool | None = None
    try:
        try:
            async for event in events:
                if is_cell is None and (is_cell := isinstance(event, ExecutionEvent)):
                    yield _batch(CellStarted(code=code))
                yield _batch(event)
        except CellTimeoutError as error:
            result: Any = error.result
        else:
            result = getattr(events, "result", ExecutionResult())
        if is_cell is None:
            yield _batch(CellStarted(code=code))
        if isinstance(result, ExecutionResult):
            yield _batch(CellFinished.of(result, None))
    except Exception as error:
        yield _batch(Failed.of(error))


def _batch(event: AgentEvent | CellStarted | CellFinished | Failed) -> list[Record]:
    return [json.loads(event.to_json())]


def _rest_of(whole: str, start: str) -> str | None:
    """Return what follows `start` in `whole`, or None if `whole` starts otherwise. White space may differ."""
    characters, end = re.finditer(r"\S", whole), 0
    for character in "".join(start.split()):
        if (found := next(characters, None)) is None or found[0] != character:
            return None
        end = found.end()
    return whole[end:]
