"""The routes for chat pages, which speak the AI SDK's protocol and AG-UI. A chat's id names its session."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from starlette.types import Receive, Scope, Send

from langcode.errors import UsageError
from langcode.frontends.web._access import caller, guarded_router, registry
from langcode.frontends.web._api.streams import EventStream, refuse_more_streams
from langcode.frontends.web._chat import messages
from langcode.frontends.web._chat.ag_ui import AgUiTranslator
from langcode.frontends.web._chat.ai_sdk import AiSdkTranslator
from langcode.frontends.web._chat.messages import Attachment, NewMessage, NotGoneBack
from langcode.frontends.web._chat.outputs import Record
from langcode.frontends.web._chat.translator import Translator
from langcode.frontends.web._chat.turns import ChatTurn, events_in
from langcode.frontends.web._served_session import ServedSession

router = guarded_router()

BODY_BYTES = 64 << 20
"""The largest request to these routes. Clients send their whole conversation, with its images and attachments."""

_STREAM: dict[str, Any] = {
    "response_class": Response,
    "responses": {
        200: {"description": "A stream of Server-Sent Events.", "content": {"text/event-stream": {}}}
    },
}
_AI_SDK_HEADERS = {"X-Vercel-AI-UI-Message-Stream": "v1"}


class ProtocolBody(BaseModel):
    """JSON that a protocol defines. Its clients send more fields than the server reads."""

    model_config = ConfigDict(alias_generator=to_camel, extra="allow")


class ChatOptions(ProtocolBody):
    review: bool = Field(default=False, description="Ask the page whether to keep each cell that passes.")
    keep_running: bool = Field(
        default=False,
        description="Go on if the connection closes. Then only the stop route stops the answer.",
    )
    returns: dict[str, Any] | None = Field(
        default=None, description="A JSON Schema. The code must compute such a value, which is the answer."
    )

    def of_message(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ChatOptions.model_fields}


# The AI SDK


class UiMessage(ProtocolBody):
    id: str = Field(max_length=1000)
    role: str
    parts: list[dict[str, Any]]


class AiSdkRequest(ChatOptions):
    id: str = Field(description="The chat's id, which names the session.")
    messages: list[UiMessage] = Field(min_length=1, description="The last one is enough.")
    trigger: str | None = None
    message_id: str | None = None


@router.post("/ai-sdk", **_STREAM)
async def answer_ai_sdk(request: Request, body: AiSdkRequest) -> Response:
    """Take what the AI SDK's useChat sends, and answer with its UI message stream."""
    *earlier, last = body.messages
    if last.role != "user":
        approval_id, is_approved = _approval_in(last)
        async with _chat(request, body.id, create=False) as session:
            return _continue(session, approval_id, is_approved, AiSdkTranslator)
    texts, attachments = [], []
    for part in last.parts:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "file", "url": str(url)}:
                attachments.append(Attachment.from_url(part.get("filename"), part.get("mediaType"), url))
    asked = [each.id for each in earlier if each.role == "user"]
    expects_history = any(each.role == "assistant" for each in earlier) or None
    message = NewMessage(
        last.id, "\n\n".join(texts), attachments, asked, expects_history, **body.of_message()
    )
    async with _chat(request, body.id, create=True) as session:
        assert session is not None
        position = session.turns.position(last.id)
        if position is not None and body.trigger == "submit-message" and body.message_id is None:
            # The request has come twice, as from a proxy that tried again. Its code must not run twice.
            return _AnswerStream(session, session.turns.all[position], AiSdkTranslator)
        return await _answer(request, session, message, AiSdkTranslator)


@router.get("/ai-sdk/{chat_id:path}/stream", **_STREAM)
async def resume_ai_sdk(request: Request, chat_id: str) -> Response:
    """Stream the chat's last answer again from its start, if no page has had its end. Otherwise answer 204."""
    async with _chat(request, chat_id, create=False) as session:
        if session is None or not session.turns.all or session.turns.all[-1].is_delivered:
            return Response(status_code=204)
        return _AnswerStream(session, session.turns.all[-1], AiSdkTranslator)


def _approval_in(message: UiMessage) -> tuple[str, bool]:
    for part in reversed(message.parts):
        match part:
            case {
                "state": "approval-responded",
                "approval": {"id": str(name), "approved": bool(is_approved)},
            }:
                return name, is_approved
    raise UsageError("The last message must be the user's, or else hold the answer to an approval.")


# AG-UI


class AgUiMessage(ProtocolBody):
    id: str = Field(max_length=1000)
    role: str
    content: Any = None


class InterruptAnswer(ProtocolBody):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None

    @property
    def is_approved(self) -> bool:
        says_yes = isinstance(self.payload, dict) and self.payload.get("approved") is True
        return says_yes and self.status == "resolved"


class AgUiRequest(ProtocolBody):
    thread_id: str = Field(description="The chat's id, which names the session.")
    run_id: str = Field(max_length=1000)
    messages: list[AgUiMessage]
    forwarded_props: ChatOptions | None = None
    resume: list[InterruptAnswer] | None = None


@router.post("/ag-ui", **_STREAM)
async def answer_ag_ui(request: Request, body: AgUiRequest) -> Response:
    """Take AG-UI's RunAgentInput, and answer with its events.

    To reconnect, send the same runId again, or the messages with what has come of the answer. The answer is then
    streamed again from its start, and no code runs twice.
    """
    asked = [at for at, each in enumerate(body.messages) if each.role == "user"]
    reset_to: list[Record] | None = None

    def translator(answer_id: str) -> Translator:
        return AgUiTranslator(answer_id, body.thread_id, body.run_id, reset_to)

    if not asked and not body.resume:
        raise UsageError("The run has no message from the user.")
    async with _chat(request, body.thread_id, create=not body.resume) as session:
        position = session.turns.position(body.messages[asked[-1]].id) if session and asked else None
        if body.resume and (session is None or position is not None or not asked):
            return _continue(session, body.resume[-1].interrupt_id, body.resume[-1].is_approved, translator)
        assert session is not None
        if body.resume and body.resume[-1].is_approved:
            raise UsageError(
                "A run cannot both approve a cell and bring a new message. Send the approval first."
            )
        if position is not None:
            turn, has_some = session.turns.all[position], asked[-1] + 1 < len(body.messages)
            if has_some:
                kept = body.messages[: asked[-1] + 1]
                reset_to = [each.model_dump(by_alias=True, exclude_unset=True) for each in kept]
            if has_some or turn.message.run_id == body.run_id:
                return _AnswerStream(session, turn, translator)
        return await _answer(request, session, _new_message(body, asked), translator)


def _new_message(body: AgUiRequest, asked: list[int]) -> NewMessage:
    last = body.messages[asked[-1]]
    texts, attachments = [], []
    for part in last.content if isinstance(last.content, list) else [{"type": "text", "text": last.content}]:
        name = (part.get("metadata") or part) if isinstance(part, dict) else None
        name = name.get("filename") if isinstance(name, dict) else None
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"source": {"type": "data", "value": str(content)} as source}:
                attachments.append(Attachment.from_base64(name, source.get("mimeType"), content))
            case {"source": {"value": str(url)} as source}:
                attachments.append(Attachment.from_url(name, source.get("mimeType"), url))
            case _:
                raise UsageError("A part of the message is neither text nor a file with a source.")
    return NewMessage(
        last.id,
        "\n\n".join(texts),
        attachments,
        [body.messages[at].id for at in asked[:-1]],
        any(each.role == "assistant" for each in body.messages[: asked[-1]]),
        body.run_id,
        **(body.forwarded_props or ChatOptions()).of_message(),
    )


# Both protocols


@router.post("/ai-sdk/{chat_id:path}/stop", status_code=204, name="stop_ai_sdk")
@router.post("/ag-ui/{chat_id:path}/stop", status_code=204, name="stop_ag_ui")
async def stop_chat(request: Request, chat_id: str) -> None:
    """Stop the chat's running answer, if there is one. Its stream then says whether the running cell was undone."""
    async with _chat(request, chat_id, create=False) as session:
        if session is not None and session.turns.all and session.turns.all[-1].is_running:
            await session.halt()


@contextlib.asynccontextmanager
async def _chat(request: Request, chat_id: str, *, create: bool) -> AsyncIterator[ServedSession | None]:
    """Yield the chat's session, with its turns locked. Without `create`, yield None if there is no such session."""
    sessions, user = registry(request), caller(request)
    if not create and sessions.manifest(sessions.id_for(user, chat_id)) is None:
        yield None
        return
    session = await sessions.named(user, chat_id)
    with session.in_use():
        async with session.turns.lock:
            await session.turns.load()
            yield session


async def _answer(
    request: Request, session: ServedSession, message: NewMessage, translator: Callable[[str], Translator]
) -> Response:
    registry(request).refuse_draining()
    refuse_more_streams(session)
    try:
        return _AnswerStream(session, await messages.answer(session, message), translator)
    except NotGoneBack as error:
        # Clients show an error in the stream as it is, and the body of an HTTP error as raw JSON.
        failed = {"type": "failed", "error": type(error).__name__, "message": str(error)}

    async def events() -> AsyncIterator[list[Record]]:
        yield [failed]

    writer = translator(f"{message.id}-refused")
    return StreamingResponse(writer.translate(events()), 200, _headers(writer), "text/event-stream")


def _continue(
    session: ServedSession | None,
    approval_id: str,
    is_approved: bool,
    translator: Callable[[str], Translator],
) -> Response:
    """Give the answer to an approval, and stream what follows. If it is late, the stream shows what happened."""
    turns = [turn for turn in session.turns.all if approval_id in turn.approvals] if session else []
    if session is None or not turns:
        raise HTTPException(404, "This chat has not asked for that approval.")
    response = _AnswerStream(session, turns[0], translator, approval_id)
    if turns[0].attendance is not None:
        turns[0].attendance.decide(approval_id, is_approved=is_approved)
    return response


def _headers(translator: Translator) -> dict[str, str]:
    return _AI_SDK_HEADERS if isinstance(translator, AiSdkTranslator) else {}


class _AnswerStream(EventStream):
    """A response that streams a turn's answer, from its start or else from just after an approval."""

    def __init__(
        self,
        session: ServedSession,
        turn: ChatTurn,
        translator: Callable[[str], Translator],
        after_approval: str | None = None,
    ) -> None:
        refuse_more_streams(session)
        super().__init__(session, turn.first_event - 1, turn.first_event, full=True)
        self._turn, self._after_approval = turn, after_approval
        writer = translator(turn.message.answer_id)
        self.headers.update(_headers(writer))
        self.body_iterator = self._translated(
            writer, session.log.read(turn.first_event - 1, turn.first_event, full=True)
        )

    async def _translated(self, translator: Translator, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        batches = (filter(self._is_for_page, events_in(chunk)) async for chunk in chunks)
        async for frames in translator.translate(batches, self._after_approval):
            yield frames.encode()
        self._turn.is_delivered = not translator.awaits_approval

    def _is_for_page(self, event: Record) -> bool:
        """False for an approval that has been answered, or has lapsed."""
        if event["type"] != "approval_requested":
            return True
        attendance = self._turn.attendance
        return event["approval"] in (self._after_approval, attendance and attendance.approval_id)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        attendance = self._turn.attendance
        with contextlib.nullcontext() if attendance is None else attendance.reading():
            await super().__call__(scope, receive, send)
