"""Takes a person's message: goes back to where it belongs, saves its attachments, and starts the question.

A page sends its whole conversation, but the server's own is the truth. Of the earlier messages only the ids are read,
to learn which one the new message follows.
"""

from __future__ import annotations

import base64
import contextlib
import io
import itertools
import math
import mimetypes
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote_to_bytes

from starlette.exceptions import HTTPException

from langcode._support.arguments import to_seconds
from langcode.errors import CheckpointError, UsageError
from langcode.frontends.web._chat.attendance import Attendance
from langcode.frontends.web._chat.turns import ChatTurn
from langcode.frontends.web._events import ApprovalRequested, ChatMessage, MessagesDropped
from langcode.frontends.web._served_session import ServedSession

CHECKPOINTS = 10
"""How many of the latest messages can be gone back to. Each costs a checkpoint."""
MAX_ATTACHMENTS = 100

_SEND_AGAIN = "Nothing was run. Send the message again to have it answered from how things are now."
_FILES_STAY = "The variables went back to how they were before this message, but the files did not."


class NotGoneBack(Exception):
    """The kernel is not as it was before the message, so the same code might change its data twice."""


@dataclass
class Attachment:
    name: str
    content: bytes

    @classmethod
    def from_base64(cls, name: object, media_type: object, content: str) -> Attachment:
        try:
            return cls(_file_name(name, media_type), base64.b64decode(content, validate=True))
        except ValueError:
            raise UsageError(
                f"The attachment {_file_name(name, media_type)!r} is not valid base64."
            ) from None

    @classmethod
    def from_url(cls, name: object, media_type: object, url: str) -> Attachment:
        if (start := re.match(r"data:([^,]{0,300}),", url)) is None:
            raise UsageError(
                f"The attachment {_file_name(name, media_type)!r} is a link, and this server fetches none. "
                "Send the file's content, as a data: URL or in base64."
            )
        if start[1].endswith(";base64"):
            return cls.from_base64(name, media_type, url[start.end() :])
        return cls(
            _file_name(name, media_type), unquote_to_bytes(url[start.end() :].encode(errors="replace"))
        )


@dataclass
class NewMessage:
    """A person's message, as either protocol sends it.

    Attributes:
        earlier: The ids of the person's earlier messages, as the page has them.
        expects_history: Whether the page shows earlier answers. None if it may have left them out of its request.
        warnings: What the person is told before the answer.
    """

    id: str
    text: str
    attachments: list[Attachment]
    earlier: Sequence[str]
    expects_history: bool | None
    run_id: str | None = None
    returns: Mapping[str, Any] | None = None
    review: bool = False
    keep_running: bool = False
    warnings: list[str] = field(default_factory=list)


async def answer(session: ServedSession, message: NewMessage) -> ChatTurn:
    """Start to answer a message. Hold the lock of the session's turns for this.

    Raises:
        NotGoneBack: If the message replaces an earlier one, and the kernel could not be taken back to that.
    """
    _check(session, message)  # Before anything is undone.
    turns = session.turns
    if turns.all and turns.all[-1].is_running:
        await session.halt()
    session.refuse_busy()
    paths: list[str] = []
    try:
        # If the user's limits refuse the question, they must do so before anything is undone.
        with session.quota.working() if session.quota else contextlib.nullcontext():
            if (position := _position(session, message)) < len(turns.all):
                await _go_back(session, position, message)
            await _save_attachments(session, message.attachments, paths)
            checkpoint = await _take_checkpoint(session)
        turn = _start(session, message, paths, checkpoint)
    except Exception:
        for path in paths:
            await session.delete_attachment(path)
        raise
    turns.all.append(turn)
    turns.untold = []
    return turn


def _check(session: ServedSession, message: NewMessage) -> None:
    limits = session.limits
    if not message.text.strip() and not message.attachments:
        raise UsageError("The message is empty.")
    if len(message.text) > limits.request_bytes:
        raise HTTPException(413, f"The message is longer than {limits.request_bytes:,} characters.")
    if len(message.attachments) > MAX_ATTACHMENTS:
        raise HTTPException(413, f"The message has more than {MAX_ATTACHMENTS} attachments.")
    for each in message.attachments:
        if len(each.content) > limits.file_bytes:
            raise HTTPException(
                413, f"The attachment {each.name!r} is larger than {limits.file_bytes:,} bytes."
            )
    if message.returns is not None:
        session.agent.astream_chat("?", returns=message.returns)  # A stream runs nothing until it is opened.


def _position(session: ServedSession, message: NewMessage) -> int:
    """Return how many turns come before the message. Some pages give an edited message a new id."""
    turns = session.turns
    if (own := turns.position(message.id)) is not None:
        return own
    positions = {turn.message.id: at for at, turn in enumerate(turns.all)}
    if known := [positions[each] for each in message.earlier if each in positions]:
        return known[-1] + 1
    # This may be an edit of the first message, or a page that has lost its messages. Undoing could destroy work.
    if turns.all and message.expects_history is False:
        message.warnings.append(
            "This chat has earlier messages on the server. What they did has not been undone."
        )
    elif message.expects_history:
        message.warnings.append("The server does not have the earlier messages on this page.")
    return len(turns.all)


async def _go_back(session: ServedSession, position: int, message: NewMessage) -> None:
    """Drop the turns from this position on, and restore the checkpoint from before them."""
    dropped = session.turns.all[position:]
    number, problem = dropped[0].checkpoint, None
    try:
        if number is None or number not in session.checkpoints:
            raise CheckpointError("That point is no longer kept, so nothing was undone.")
        covers_files = session.checkpoints[number][0].covers_files
        attachments = [path for turn in dropped for path in turn.attachments] if covers_files else []
        report = await session.restore(number, attachments)
    except CheckpointError as error:
        problem = f"The kernel cannot go back to before this message. {error}"
    else:
        if not report.complete:
            problem = f"The kernel went back to before this message, but not fully. {report}"
        elif report.kept:
            message.warnings.append(str(report))
        if not covers_files:
            message.warnings.append(_FILES_STAY)
    del session.turns.all[position:]
    session.log.append(MessagesDropped(kept=position))
    for turn in dropped:
        if turn.checkpoint is not None and turn.checkpoint in session.checkpoints:
            session.delete_checkpoint(turn.checkpoint)
    if problem is not None:
        raise NotGoneBack(f"{problem} {_SEND_AGAIN}")


async def _take_checkpoint(session: ServedSession) -> int | None:
    """Take a checkpoint, in place of the oldest message's if need be. Without one, a later edit is told so."""
    own = [turn.checkpoint for turn in session.turns.all if turn.checkpoint in session.checkpoints]
    if own and (len(own) >= CHECKPOINTS or len(session.checkpoints) >= session.limits.checkpoints):
        assert own[0] is not None
        session.delete_checkpoint(own[0])
    if len(session.checkpoints) < session.limits.checkpoints:
        with contextlib.suppress(CheckpointError):
            return await session.checkpoint(exact=False, files=None)
    return None


async def _save_attachments(
    session: ServedSession, attachments: Sequence[Attachment], paths: list[str]
) -> None:
    """Write the attachments to the working folder, and add their paths to `paths`. No file there is replaced."""
    if not attachments:
        return
    receiving = session.quota.receiving() if session.quota else contextlib.nullcontext(lambda _: None)
    with session.occupied(), receiving as count:
        count(sum(len(each.content) for each in attachments))
        present = [file.path for file in await session.jupyter.files.list()]
        taken = {path.partition("/")[0].casefold() for path in (*present, *await _restorable_files(session))}
        for each in attachments:
            name = PurePosixPath(each.name)
            numbered = (f"{name.stem} ({number}){name.suffix}" for number in itertools.count(2))
            path = next(it for it in itertools.chain([each.name], numbered) if it.casefold() not in taken)
            await session.upload(path, io.BytesIO(each.content), len(each.content))
            taken.add(path.casefold())
            paths.append(path)


async def _restorable_files(session: ServedSession) -> list[str]:
    """Return the files that cells have deleted, and that going back to a checkpoint would bring back.

    A restore replaces no upload, so an attachment with one of those names would keep that file from coming back.
    """
    paths: list[str] = []
    for point, _ in list(session.checkpoints.values()):
        if point.covers_files:
            changes = await session.jupyter.changes_since(await session.jupyter.take_snapshot("pass", point))
            paths += [change.name for change in changes.files if change.kind == "removed"]
    return paths


def _start(session: ServedSession, message: NewMessage, paths: list[str], checkpoint: int | None) -> ChatTurn:
    def log_approval(event: ApprovalRequested) -> None:
        turn.approvals.add(event.approval)
        session.log.append(event)

    question = f"{message.text}\n\nAttached: {', '.join(paths)}".strip() if paths else message.text
    warnings = [*session.turns.untold, *message.warnings]
    stored = ChatMessage(
        id=message.id, run_id=message.run_id, answer_id=secrets.token_hex(8), warnings=warnings
    )
    attendance = Attendance(
        session.stop,
        log_approval,
        asks_approval=message.review,
        approval_seconds=min(to_seconds(session.limits.idle) or math.inf, 1e9),
        needs_reader=not message.keep_running,
    )
    # An agent with a `review` function undoes files even if the session was told not to.
    is_reviewed = message.review or session.jupyter.attempts_cover_files
    try:
        review = attendance.review if is_reviewed else None
        first = session.ask(question, "chat", None, message.returns, message=stored, review=review)
    except Exception:
        attendance.end()
        if checkpoint is not None:
            session.delete_checkpoint(checkpoint)
        raise
    session.call_after_work(attendance.end)
    turn = ChatTurn(stored, first, checkpoint=checkpoint, attachments=paths, attendance=attendance)
    return turn


def _file_name(name: object, media_type: object) -> str:
    """Return the last part of a name from a client, as a name that is neither hidden nor special."""
    last = re.split(r"[/\\]", name)[-1] if isinstance(name, str) else ""
    last = "".join(each if each.isprintable() and each not in '<>:"|?*' else "_" for each in last[-200:])
    last = last.encode()[-200:].decode(errors="ignore").strip(". ")
    return last or f"attachment{mimetypes.guess_extension(str(media_type)) or ''}"
