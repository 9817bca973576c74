"""What many routes take as arguments: a JSON body, and the session that the path names."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict

from langcode.frontends.web._access import registry
from langcode.frontends.web._served_session import ServedSession


class Body(BaseModel):
    """The JSON of a request. An unknown field is refused, since it is probably misspelt."""

    model_config = ConfigDict(extra="forbid")


async def _use_session(request: Request, session_id: str) -> AsyncIterator[ServedSession]:
    session = await registry(request).get(session_id)
    with session.in_use():
        yield session


Session = Annotated[ServedSession, Depends(_use_session, scope="function")]
"""The session that the request's path names. It is resumed if need be, and is not parked while the route runs."""


async def _session_for_work(request: Request, session: Session) -> ServedSession:
    registry(request).refuse_draining()
    return session


SessionForWork = Annotated[ServedSession, Depends(_session_for_work)]
"""Like `Session`, but the request is refused if the server is shutting down."""
