"""Small clients of the two chat protocols, and a model that plays a script, for the tests of chat pages."""

import base64
import contextlib
import json
import uuid

from ag_ui.core import Event
from pydantic import TypeAdapter

from langcode.errors import ModelError
from langcode.models import ModelReply, Usage

AG_UI_EVENT = TypeAdapter(Event)


class Director:
    """A model that gives the replies that were set for each question, three characters at a time.

    Each reply costs 10 tokens in and 1 out. A reply of None is an error.
    """

    def __init__(self):
        self.requests = []
        self._replies = {}

    def ask(self, *replies):
        """Return a question, to which the model will give these replies."""
        question = f"Question {uuid.uuid4().hex[:12].translate(str.maketrans('0123456789', 'ghijklmnop'))}?"
        self._replies[question] = list(replies)
        return question

    async def generate(self, request, on_text=None):
        self.requests.append(said := "\n".join(each["content"] for each in request.messages))
        replies = self._replies[max(self._replies, key=said.rfind)]
        replies.append(reply := replies.pop(0))  # A question that is asked again starts over.
        if reply is None:
            raise ModelError("The model is away.")
        for start in range(0, len(reply) if on_text else 0, 3):
            await on_text(reply[start : start + 3])
        return ModelReply(reply, usage=Usage(10, 1))


def frames_in(lines):
    for line in lines:
        if line.startswith("data: {"):
            frame = json.loads(line[6:])
            if frame["type"].isupper():
                assert not AG_UI_EVENT.validate_python(frame).model_extra
            yield frame


def frames_of(response):
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"].startswith("text/event-stream")
    return frames_in(response.iter_lines())


class Shown:
    """What a page would show of a response in either protocol."""

    def __init__(self, frames):
        self.frames = list(frames)
        self.text, self.code, self.cells, self.updates, self.warnings = "", {}, [], [], []
        self.approval = self.error = self.usage = self.outcome = None
        for frame in self.frames:
            self._add(frame)
        self.code = [json.loads(each)["code"] for each in self.code.values()]

    def _add(self, frame):
        match frame:
            case {"type": "text-delta" | "TEXT_MESSAGE_CONTENT", "delta": text}:
                self.text += text
            case {"type": "text-end" | "TEXT_MESSAGE_END"}:
                self.text += "|"
            case {"inputTextDelta": piece} | {"type": "TOOL_CALL_ARGS", "delta": piece}:
                self.code[frame["toolCallId"]] = self.code.get(frame["toolCallId"], "") + piece
            case {"preliminary": True, "output": cell} | {"content": {"status": "running"} as cell}:
                self.updates.append(cell)
            case {"output": cell} | {"type": "data-rejected", "data": cell}:
                self.cells.append(cell)
            case {"type": "TOOL_CALL_RESULT", "content": cell}:
                self.cells.append(json.loads(cell))
            case {"type": "data-warning", "data": warning} | {"activityType": "warning", "content": warning}:
                self.warnings.append(warning["text"])
            case {"approvalId": approval} | {"outcome": {"interrupts": [{"id": approval}]}}:
                self.approval = approval
            case {"errorText": error} | {"type": "RUN_ERROR", "message": error}:
                self.error = error
            case {"messageMetadata": outcome} | {"result": outcome}:
                self.outcome = outcome
            case {"outcome": {"type": "cancelled"}}:
                self.outcome = {"stopReason": "stopped"}
        match frame:
            case {"messageMetadata": {"usage": usage}} | {"usage": [usage]}:
                self.usage = usage

    @property
    def printed(self):
        return "".join(output["text"] for cell in self.cells for output in cell["outputs"])

    @property
    def ends(self):
        return [(cell["status"], cell["undone"]) for cell in self.cells]


class Page:
    """A chat in one of the protocols. `path` is "/ai-sdk" or "/ag-ui"."""

    def __init__(self, client, path, name=None):
        self.client, self.path, self.name = client, path, name or uuid.uuid4().hex
        self.messages = []
        self._last_request = None

    def say(self, text, **more):
        with self.saying(text, **more) as frames:
            return Shown(frames)

    @contextlib.contextmanager
    def saying(self, text, **more):
        with self.client.stream("POST", self.path, json=self.request(text, **more)) as response:
            yield frames_of(response)

    def request(self, text, *, at=None, same_id=True, files=(), **options):
        """Return the request for a new message, or for one in place of the message at the position `at`."""
        name = self.messages[at]["id"] if at is not None and same_id else uuid.uuid4().hex
        del self.messages[len(self.messages) if at is None else at :]
        parts = [{"type": "text", "text": text}, *(self._file(*each) for each in dict(files).items())]
        if self.path == "/ai-sdk":
            self.messages.append({"id": name, "role": "user", "parts": parts})
            body = {"id": self.name, "trigger": "submit-message", **options}
            body |= {} if at is None or not same_id else {"messageId": name}
        else:
            self.messages.append({"id": name, "role": "user", "content": parts if files else text})
            body = {"threadId": self.name, "runId": uuid.uuid4().hex, "forwardedProps": options}
        self._last_request = body | {"messages": list(self.messages)}
        return self._last_request

    def _file(self, name, content):
        """`content` is bytes, or a URL."""
        is_link = isinstance(content, str)
        value = content if is_link else base64.b64encode(content).decode()
        if self.path == "/ai-sdk":
            url = value if is_link else f"data:text/csv;base64,{value}"
            return {"type": "file", "filename": name, "mediaType": "text/csv", "url": url}
        source = {"type": "url" if is_link else "data", "value": value, "mimeType": "text/csv"}
        return {"type": "document", "source": source, "metadata": {"filename": name}}

    def decision(self, approval, *, approved):
        if self.path == "/ai-sdk":
            part = {"state": "approval-responded", "approval": {"id": approval, "approved": approved}}
            return {"id": self.name, "messages": [{"id": "answer", "role": "assistant", "parts": [part]}]}
        entry = {"interruptId": approval, "status": "resolved", "payload": {"approved": approved}}
        return {"threadId": self.name, "runId": "next", "messages": self.messages, "resume": [entry]}

    def decide(self, approval, *, approved):
        return Shown(frames_of(self.client.post(self.path, json=self.decision(approval, approved=approved))))

    @contextlib.contextmanager
    def reconnecting(self):
        if self.path == "/ai-sdk":
            opening = self.client.stream("GET", f"/ai-sdk/{self.name}/stream")
        else:
            opening = self.client.stream("POST", self.path, json=self._last_request)
        with opening as response:
            yield frames_of(response)

    def reconnect(self):
        with self.reconnecting() as frames:
            return Shown(frames)

    @property
    def session(self):
        """The path of the chat's session."""
        listed = self.client.get("/sessions").json()
        return next(f"/sessions/{each['id']}" for each in listed if each["name"] == self.name)

    def files(self):
        paths = [each["path"] for each in self.client.get(f"{self.session}/files").json()]
        return {path: self.client.get(f"{self.session}/files/{path}").content for path in paths}


def until_output(frames):
    """Read frames up to a cell's first live output."""
    return next(frame for frame in frames if '"running"' in json.dumps(frame))
