"""The folder in which a session is stored. It is in the state folder or, if there is none, a temporary folder.

STATE_DIR/SESSION_ID/             a session of the operator's
STATE_DIR/users/KEY/SESSION_ID/   a session of a user's. KEY is a hash of the user's id, and SESSION_ID starts with it.
    session.json       the manifest, which has the format's version
    events.sse         the history, as `_event_log.py` writes it
    variables.state    as `Jupyter.save` writes it
    conversation.json  as `History.to_json` writes it
    files/             the working folder, or a copy of it if the kernel's is not on this machine
    lock               held by the worker that runs the session
    worker.json        that worker's private address (`_forwarding.py`)
    updated            an empty file, whose time overrides the manifest's `updated` until the manifest is next written
    size               for a user's session, the bytes that it takes (`_quota.py`)

So a session's id alone says whose it is and where it is, and listing a user's sessions reads nobody else's.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
import sys
import tempfile
import time
import weakref
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import filelock
from starlette.exceptions import HTTPException

from langcode._kernel.files import places
from langcode._support.files import replacing
from langcode._support.records import now, read_record, to_record
from langcode._support.telemetry import log
from langcode.agent import History
from langcode.errors import DataError

VERSION = 1
_SESSION_ID = re.compile(r"([0-9a-f]{32}){1,2}")
_TITLE_CHARACTERS = 80
_DELETABLE_DEPTH = 8
"""This many names of 255 bytes still fit in a path."""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _key(user: str | None) -> str:
    return "" if user is None else _digest(user)


def _folder_for_key(state_dir: Path, key: str) -> Path:
    return state_dir / "users" / key if key else state_dir


def user_folder(state_dir: Path, user: str | None) -> Path:
    """Return the folder that has this user's sessions. It may not exist yet. None stands for the operator."""
    return _folder_for_key(state_dir, _key(user))


def new_session_id(user: str | None, name: str | None = None) -> str:
    """Return an id for a session of this user's. It is random, or the same on every worker for the same `name`."""
    return _key(user) + (secrets.token_hex(16) if name is None else _digest(name))


def belongs_to(session_id: str, user: str | None) -> bool:
    return session_id[:-32] == _key(user)


def no_such_session() -> HTTPException:
    """The one answer for a session that does not exist and for another user's, so that nobody can tell them apart."""
    return HTTPException(404, "There is no such session. It may have been deleted.")


@dataclass
class SessionManifest:
    """The contents of session.json: what the server needs to know to list a session and to resume it.

    Attributes:
        options: The `SessionOptions` that its client asked for.
        user: The id of the user whose session it is, or None for the operator.
        name: The name that its client chose, such as a chat's id.
        updated: When it last ran something or got a file.
        read_token: A secret that allows reading the session's events, and nothing else.
        parked_at: The id of its `parked` event, or None while the session runs. Finding None when resuming
            means that the server was killed.
        saved_at: The id of the last event before its variables were last saved, or 0 if they never were. It is
            None in a manifest from before this field.
        checkpoints_made: How many checkpoints it has ever had, so that no number is used twice.
        uploads: The paths of the latest files that clients have uploaded.
        left_out: The variables that the last save could not copy, with the reasons.
        problems: A sentence for each other thing that went wrong in the last save.
    """

    options: dict[str, Any]
    user: str | None = None
    name: str | None = None
    title: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    created: datetime = field(default_factory=now)
    updated: datetime = field(default_factory=now)
    read_token: str = field(default_factory=lambda: secrets.token_urlsafe(24))
    parked_at: int | None = None
    saved_at: int | None = 0
    checkpoints_made: int = 0
    uploads: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def title_from(text: str) -> str | None:
    """Make a title from the first line of a question or a cell. Return None if the text is blank."""
    title = text.strip().partition("\n")[0].strip().encode(errors="replace").decode()
    return (title if len(title) <= _TITLE_CHARACTERS else f"{title[: _TITLE_CHARACTERS - 1]}…") or None


class HeldElsewhere(HTTPException):
    """Another worker holds a session's lock. A client sees this only if its request cannot be passed on."""

    def __init__(self, folder: SessionFolder) -> None:
        detail = (
            "The worker that has this session cannot be reached, so nothing was done. Try again shortly. "
            "Workers on different machines each need a worker_host."
        )
        super().__init__(503, detail, {"Retry-After": "1"})
        self.folder = folder


class SessionFolder:
    """One session's folder. It has the paths of the files, reads and writes the manifest, and holds the lock."""

    def __init__(self, path: Path, session_id: str) -> None:
        self.id, self.path = session_id, path
        self.events, self.variables = path / "events.sse", path / "variables.state"
        self.conversation, self.files = path / "conversation.json", path / "files"
        self._manifest, self.worker = path / "session.json", path / "worker.json"
        self._lock: filelock.BaseFileLock | None = None
        self._written: str | None = None
        """The manifest as it was last written, apart from `updated`."""

    @classmethod
    def create(cls, state_dir: Path | None, session_id: str) -> Self:
        """Make the folder of a session unless it is there already, and lock it."""
        if state_dir is None:
            folder = cls(Path(tempfile.mkdtemp(prefix="langcode-web-")), session_id)
            weakref.finalize(folder, shutil.rmtree, folder.path, ignore_errors=True)
            return folder
        folder = cls(_folder_for_key(state_dir, session_id[:-32]) / session_id, session_id)
        for path in (folder.path.parent.parent, folder.path.parent, folder.path):
            if path.is_relative_to(state_dir):
                path.mkdir(0o700, exist_ok=True)
        folder.lock()
        if not folder.has_session:
            folder._empty()  # A kill may have cut short the deletion of an earlier chat with this id.
        return folder

    @classmethod
    def find(cls, state_dir: Path | None, session_id: str) -> Self | None:
        """Return the folder of the session with this id, or None. An id that could be a path is never looked up."""
        if state_dir is None or not _SESSION_ID.fullmatch(session_id):
            return None
        folder = cls(_folder_for_key(state_dir, session_id[:-32]) / session_id, session_id)
        return folder if folder.has_session else None

    @property
    def has_session(self) -> bool:
        return self._manifest.exists()

    @property
    def journals(self) -> Path:
        """The folder, outside this one, that has the earlier versions of its files for undoing."""
        return Path(places.journals_of(places.home(), os.path.realpath(self.files)))

    @property
    def is_held(self) -> bool:
        """Whether any worker has the lock. To find out, this takes the lock for a moment."""
        try:
            self.lock()
        except HeldElsewhere:
            return True
        self.unlock()
        return False

    @property
    def unused_seconds(self) -> float:
        """How long ago the manifest was written, as it is at each change and whenever the session starts or ends."""
        paths = (self._manifest, self.path / "updated")
        return time.time() - max(
            path.stat().st_mtime for path in paths if path is self._manifest or path.exists()
        )

    def lock(self) -> None:
        """Claim the session for this worker, or raise `HeldElsewhere`. The system frees the lock if the worker dies."""
        self._lock = filelock.FileLock(self.path / "lock", blocking=False, thread_local=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise HeldElsewhere(self) from None

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def read_manifest(self) -> SessionManifest:
        try:
            record = read_record(self._manifest.read_bytes(), "web_session", VERSION)
            if "created" not in record:
                record |= self._labels_from_history() | {"saved_at": None}
            record |= {name: datetime.fromisoformat(record[name]) for name in ("created", "updated")}
            with contextlib.suppress(FileNotFoundError):
                record["updated"] = datetime.fromtimestamp((self.path / "updated").stat().st_mtime, UTC)
            names = record.keys() & {each.name for each in fields(SessionManifest)}
            return SessionManifest(**{name: record[name] for name in names})
        except FileNotFoundError:
            raise no_such_session() from None
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"The session.json of session {self.id} is damaged: {error!r}.") from error

    def _labels_from_history(self) -> dict[str, Any]:
        """Work out the title and the times for a manifest that was written before it had those fields."""
        saved = datetime.fromtimestamp(self._manifest.stat().st_mtime, UTC).isoformat()
        created = title = None
        # A kill may have cut the last line short.
        with contextlib.suppress(FileNotFoundError, ValueError), self.events.open("rb") as lines:
            for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: ")):
                created = created or event.get("time")
                if title := title_from(event.get("question") or event.get("code") or ""):
                    break
        return {"title": title, "created": created or saved, "updated": saved}

    def write_manifest(self, manifest: SessionManifest) -> None:
        with replacing(self._manifest) as file:
            file.write(to_record("web_session", vars(manifest) | {"version": VERSION}).encode())
        self._written = _without_time(manifest)
        (self.path / "updated").unlink(missing_ok=True)

    def write_conversation(self, history: History) -> None:
        with replacing(self.conversation) as file:
            file.write(history.to_json().encode())

    def record(self, manifest: SessionManifest, history: History | None = None) -> None:
        """Note that the session has changed, and write what a kill would otherwise lose.

        Give `history` if the conversation has changed. A failure is only logged, since parking writes both again.
        """
        manifest.updated = now()
        if self._lock is None or not self._lock.is_locked:  # It is a temporary folder, or has been given up.
            return
        try:
            if history is not None:
                self.write_conversation(history)
            if _without_time(manifest) != self._written:
                self.write_manifest(manifest)
            else:  # This follows every cell. Replacing a file waits for the disk, and holds up all other sessions.
                (self.path / "updated").touch()
                os.utime(self.path / "updated", (manifest.updated.timestamp(),) * 2)
        except OSError as error:
            log.warning("Web session %s could not be recorded: %s.", self.id, error.strerror)

    def remove(self) -> None:
        """Delete the folder. The manifest goes first, so that no worker resumes a half-deleted session."""
        self._manifest.unlink(missing_ok=True)
        self._empty()  # A chat can create a session with the same id again, so the lock goes last.
        if sys.platform == "win32":  # There, a file cannot be deleted while it is open.
            self.unlock()
        shutil.rmtree(self.path, ignore_errors=True)
        self.unlock()

    def _empty(self) -> None:
        """Delete all but the lock. That includes the journals, which a killed worker leaves behind."""
        shutil.rmtree(self.journals, ignore_errors=True)
        _make_deletable(self.path)
        for path in list(self.path.glob("*")):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != "lock":
                path.unlink(missing_ok=True)


def _make_deletable(top: Path) -> None:
    """Cells can make folders that `rmtree` fails on. Unlock the read-only ones, and move the deep ones up to `top`."""
    pending = [(top, 0)]
    while pending:
        folder, depth = pending.pop()
        with contextlib.suppress(OSError):
            folder.chmod(0o700)
            if depth > _DELETABLE_DEPTH:
                folder, depth = folder.rename(top / secrets.token_hex(8)), 1
            with os.scandir(folder) as entries:
                pending += [(Path(each), depth + 1) for each in entries if each.is_dir(follow_symlinks=False)]


def _without_time(manifest: SessionManifest) -> str:
    return to_record("web_session", vars(manifest) | {"updated": None})


def folders_in(parent: Path) -> list[SessionFolder]:
    return [SessionFolder(path, path.name) for path in parent.glob("*") if _SESSION_ID.fullmatch(path.name)]


def read_sessions(state_dir: Path, user: str | None) -> dict[str, tuple[SessionManifest, bool]]:
    """Return, by id, the manifest of each of a user's sessions and whether a worker runs it. This blocks."""
    found = {}
    for folder in folders_in(user_folder(state_dir, user)):
        try:
            manifest = folder.read_manifest()
            # The manifest of a session whose worker was killed still says that it runs.
            found[folder.id] = manifest, manifest.parked_at is None and folder.is_held
        except HTTPException:
            pass  # It is being created or deleted.
        except (DataError, OSError) as error:
            log.warning("Web session %s cannot be listed: %s", folder.id, error)
    return found


def remove_unused(state_dir: Path, seconds: float) -> None:
    """Delete the sessions that no worker is running, and that nobody has used for this long. This blocks."""
    for parent in (state_dir, *state_dir.glob("users/*")):
        for folder in folders_in(parent):
            with contextlib.suppress(HTTPException, OSError), contextlib.ExitStack() as stack:
                if folder.unused_seconds > seconds:
                    folder.lock()
                    stack.callback(folder.unlock)
                    if folder.unused_seconds > seconds:  # It may have been used before the lock was taken.
                        folder.remove()
                        log.info("Web session %s was past the retention time, and was deleted.", folder.id)
