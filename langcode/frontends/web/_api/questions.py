"""The route that asks a session's agent a question."""

from typing import Any, Literal

from fastapi import Request, Response
from pydantic import Field

from langcode.errors import UsageError
from langcode.frontends.web._access import guarded_router
from langcode.frontends.web._api.arguments import Body, Session
from langcode.frontends.web._api.streams import STREAM, LastEventId, begin_or_resume

router = guarded_router()


class QuestionRequest(Body):
    question: str
    mode: Literal["run", "chat"] = Field(
        default="run",
        description="With run, the answer is code that has been run and checked. With chat, it is text.",
    )
    tests: str | None = Field(
        default=None, description="The source of Python tests that the code must pass. Only for the mode run."
    )
    returns: dict[str, Any] | None = Field(
        default=None, description="A JSON Schema. The code must compute such a value, which run_finished has."
    )


@router.post("/sessions/{session_id}/questions", **STREAM)
async def ask_agent(
    request: Request, session: Session, asked: QuestionRequest, last_event_id: LastEventId = None
) -> Response:
    """Ask the session's agent a question, and stream its events.

    To reconnect, send the same request with Last-Event-ID. The question is not asked again.
    """
    if asked.tests is not None and asked.mode == "chat":
        raise UsageError(
            "tests can be given only with the mode 'run'. A chat answers in words, with no code to test."
        )
    return begin_or_resume(
        request,
        session,
        last_event_id,
        lambda: session.ask(asked.question, asked.mode, asked.tests, asked.returns),
    )
