"""The folder in which a session is stored. It is in the state folder or, if there is none, a temporary folder.

STATE_DIR/SESSION_ID/
    session.json       the manifest, which has the format's version
    events.sse         the history, as `_event_log.py` writes it
    variables.state    as `Jupyter.save` writes it
    conversation.json  as `History.to_json` writes it
    files/             the working folder, or a copy of it if the kernel's is not on this machine
    lock               held by the worker that runs the session
"""

from __future__ import annotations

import re
import secrets
import shutil
import tempfile
import weakref
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import filelock
from starlette.exceptions import HTTPException

from langcode._support.files import replacing
from langcode._support.records import read_record, to_record
from langcode.errors import DataError

VERSION = 1


@dataclass
class SessionManifest:
    """The contents of session.json: what the server needs to know to resume a session.

    Attributes:
        options: The `SessionOptions` that its client asked for.
        read_token: A secret that allows reading the session's events, and nothing else.
        parked_at: The id of its `parked` event, or None while the session runs. Finding None when resuming
            means that the server was killed.
        checkpoints_made: How many checkpoints it has ever had, so that no number is used twice.
        uploads: The paths of the latest files that clients have uploaded.
        left_out: The variables that the last save could not copy, with the reasons.
        problems: A sentence for each other thing that went wrong in the last save.
    """

    options: dict[str, Any]
    read_token: str = field(default_factory=lambda: secrets.token_urlsafe(24))
    parked_at: int | None = None
    checkpoints_made: int = 0
    uploads: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


class SessionFolder:
    """One session's folder. It has the paths of the files, reads and writes the manifest, and holds the lock."""

    def __init__(self, path: Path, session_id: str) -> None:
        self.id, self.path = session_id, path
        self.events, self.variables = path / "events.sse", path / "variables.state"
        self.conversation, self.files = path / "conversation.json", path / "files"
        self._manifest = path / "session.json"
        self._lock: filelock.BaseFileLock | None = None

    @classmethod
    def create(cls, state_dir: Path | None) -> Self:
        """Make the folder of a new session, and lock it."""
        session_id = secrets.token_hex(16)
        if state_dir is None:
            folder = cls(Path(tempfile.mkdtemp(prefix="langcode-web-")), session_id)
            weakref.finalize(folder, shutil.rmtree, folder.path, ignore_errors=True)
        else:
            folder = cls(state_dir / session_id, session_id)
            folder.path.mkdir(0o700)
            folder.lock()
        return folder

    @classmethod
    def find(cls, state_dir: Path | None, session_id: str) -> Self | None:
        """Return the folder of the session with this id, or None. An id that could be a path is never looked up."""
        if state_dir is None or not re.fullmatch(r"[0-9a-f]{32}", session_id):
            return None
        folder = cls(state_dir / session_id, session_id)
        return folder if folder._manifest.exists() else None

    def lock(self) -> None:
        """Claim the session for this worker, or answer 423. The operating system frees the lock if the worker dies."""
        self._lock = filelock.FileLock(self.path / "lock", blocking=False, thread_local=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            detail = (
                "Another worker is running this session. Send the request there, or retry once it is parked."
            )
            raise HTTPException(423, detail, {"Retry-After": "1"}) from None

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def read_manifest(self) -> SessionManifest:
        try:
            record = read_record(self._manifest.read_bytes(), "web_session", VERSION)
            return SessionManifest(**{each.name: record[each.name] for each in fields(SessionManifest)})
        except FileNotFoundError:
            raise HTTPException(404, "This session has just been closed.") from None
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"The session.json of session {self.id} is damaged: {error!r}.") from error

    def write_manifest(self, manifest: SessionManifest) -> None:
        with replacing(self._manifest) as file:
            file.write(to_record("web_session", vars(manifest) | {"version": VERSION}).encode())

    def remove(self) -> None:
        """Delete the folder. The manifest goes first, so that no worker resumes a half-deleted session."""
        self._manifest.unlink(missing_ok=True)
        self.unlock()
        shutil.rmtree(self.path, ignore_errors=True)
