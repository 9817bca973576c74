"""A loopback server that speaks OpenAI's Responses and chat completions, whole or streamed.

    with OpenAIServer(["first answer", Refuse(429), Answer(tool_arguments="{}")]) as server:
        model = OpenAIModel("m", base_url=server.url)
        server.requests  # the JSON bodies so far

Give it a list to replay, one answer for every request, or a function from a request's body to an answer.
"""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Answer:
    text: str | None = None
    tool_arguments: str | None = None
    finish: str = "stop"  # Or "length", "refusal", or on chat completions any other finish_reason.
    usage: tuple[int, int] | None = (10, 5)
    drop: str | None = None  # End a stream after its first text: "cleanly" or "abruptly".
    hold: bool = False  # Stall after the first text, until the server closes.


@dataclass
class Refuse:
    status: int
    message: str = "Refused."
    param: str | None = None
    code: str | None = None


@dataclass
class Raw:
    body: str
    content_type: str = "application/json"


def stream_of(*records):
    """A stream of exactly these JSON events."""
    return Raw("".join(f"data: {json.dumps(record)}\n\n" for record in records), "text/event-stream")


@dataclass
class OpenAIServer:
    answers: object
    requests: list = field(default_factory=list)
    paths: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    asked: threading.Event = field(default_factory=threading.Event)
    closing: threading.Event = field(default_factory=threading.Event)

    def __enter__(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self._script = iter(self.answers) if isinstance(self.answers, list) else None
        self._thread = threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()
        self._thread.join()

    def answer(self, body):
        if self._script is not None:
            answer = next(self._script, Refuse(410, "The mock has no answer left."))
        else:
            answer = self.answers(body) if callable(self.answers) else self.answers
        return Answer(answer) if isinstance(answer, str) else answer


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        owner = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        owner.requests.append(body)
        owner.paths.append(self.path)
        owner.headers.append(self.headers)
        owner.asked.set()
        try:
            self._reply(owner, body)
        except ConnectionError:
            self.close_connection = True

    def _reply(self, owner, body):
        api = {"/v1/responses": _responses, "/v1/chat/completions": _chat}.get(self.path.partition("?")[0])
        if any(item.get("role") == "assistant" and "type" not in item for item in body.get("input", ())):
            return self._send(
                400, Raw('{"error": {"message": "An item has no type."}}')
            )  # As llama.cpp does.
        answer = owner.answer(body) if api else Refuse(404, "Not Found")
        if isinstance(answer, Refuse):
            error = {"error": {"message": answer.message, "param": answer.param, "code": answer.code}}
            return self._send(answer.status, Raw(json.dumps(error)))
        if isinstance(answer, Raw):
            return self._send(200, answer)
        whole, events = api(answer, body)
        if not body.get("stream"):
            if answer.hold:
                owner.closing.wait()
            return self._send(200, Raw(json.dumps(whole)))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        if answer.drop == "abruptly":
            self.send_header("Content-Length", "1000000")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
            if answer.drop:
                return None
            if answer.hold:
                owner.closing.wait()
        if api is _chat:
            self.wfile.write(b"data: [DONE]\n\n")
        return None

    def _send(self, status, raw):
        data = raw.body.encode()
        self.send_response(status)
        self.send_header("Content-Type", raw.content_type)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(data)


def _pieces(text):
    return [text[start : start + 8] for start in range(0, len(text or ""), 8)]


def _tool_name(body):
    tool = (body.get("tools") or [{}])[0]
    return tool.get("function", tool).get("name", "tool")


def _chat(answer, body):
    key = "refusal" if answer.finish == "refusal" else "content"
    message = {"role": "assistant", "content": None, key: answer.text}
    deltas = [{key: piece} for piece in _pieces(answer.text)]
    finish = "stop" if answer.finish == "refusal" else answer.finish
    if answer.tool_arguments is not None:
        call = {"id": "call_1", "type": "function", "function": {"name": _tool_name(body), "arguments": ""}}
        deltas.append({"tool_calls": [{"index": 0, **call}]})
        for piece in _pieces(answer.tool_arguments):
            deltas.append({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
        message["tool_calls"] = [call | {"function": call["function"] | {"arguments": answer.tool_arguments}}]
    head = {"id": "chat_1", "created": 0, "model": body["model"], "object": "chat.completion.chunk"}
    events = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    choice = {"index": 0, "message": message, "finish_reason": finish}
    whole = head | {"object": "chat.completion", "choices": [choice]}
    if answer.usage:
        counts = (*answer.usage, sum(answer.usage))
        whole["usage"] = dict(
            zip(["prompt_tokens", "completion_tokens", "total_tokens"], counts, strict=True)
        )
        if body.get("stream_options", {}).get("include_usage"):
            events.append(head | {"choices": [], "usage": whole["usage"]})
    return whole, events


def _responses(answer, body):
    kind, key = ("refusal", "refusal") if answer.finish == "refusal" else ("output_text", "text")
    output = []
    if answer.text is not None:
        part = {"type": kind, key: answer.text, "annotations": []}
        output.append({"type": "message", "id": "msg_1", "role": "assistant", "content": [part]})
    if answer.tool_arguments is not None:
        call = {"call_id": "call_1", "name": _tool_name(body), "arguments": answer.tool_arguments}
        output.append({"type": "function_call", **call})
    whole = {"id": "resp_1", "object": "response", "model": body["model"], "status": "completed"}
    whole["output"] = output
    if answer.finish == "length":
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    if answer.usage:
        counts = (*answer.usage, sum(answer.usage))
        whole["usage"] = dict(zip(["input_tokens", "output_tokens", "total_tokens"], counts, strict=True))
    events = [{"type": f"response.{kind}.delta", "delta": piece} for piece in _pieces(answer.text)]
    events += [
        {"type": "response.function_call_arguments.delta", "delta": piece}
        for piece in _pieces(answer.tool_arguments)
    ]
    return whole, [*events, {"type": f"response.{whole['status']}", "response": whole}]
