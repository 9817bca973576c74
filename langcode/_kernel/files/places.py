"""Where journals are on disk, who is using one, and for how long things stay there.

HOME/journals/PLACE/ID/     a journal of a session whose working folder has the digest PLACE
HOME/journals/PLACE/*.txt   what the next session there is to be told
HOME/kept/DATE-ID/          the versions that one restore displaced
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import sys
import tempfile
import time

from . import descriptors

KEPT_DAYS = 14


def home() -> str:
    """The folder for journals and kept files. It is in the temporary folder for a user who has no home to write."""
    user = os.path.expanduser("~")
    usual = (
        os.environ.get("LOCALAPPDATA") if sys.platform == "win32" else os.path.join(user, ".local", "state")
    )
    base = existing = os.path.realpath(os.environ.get("XDG_STATE_HOME") or usual or user)
    while not os.path.exists(existing) and existing != os.path.dirname(existing):
        existing = os.path.dirname(existing)
    if sys.platform != "win32" and not os.access(existing, os.W_OK):
        return os.path.join(os.path.realpath(tempfile.gettempdir()), f"langcode-undo-{os.getuid()}")
    return os.path.join(base, "langcode", "undo")


def prepare(folder: str) -> str:
    """Make `home()`, or check that it is this user's alone: whoever can write a journal can have any file written."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if sys.platform != "win32":
        status = os.lstat(folder)
        if status.st_uid != os.getuid() or os.path.islink(folder):
            raise OSError(
                errno.EPERM, f"{folder} is not this user's own folder. Set XDG_STATE_HOME to one that is"
            )
        if status.st_mode & 0o077:
            os.chmod(folder, 0o700)
    return folder


def journals_of(folder: str, root: str) -> str:
    """Where, in `home()`, the journals of a working folder are."""
    return os.path.join(folder, "journals", hashlib.sha256(os.fsencode(root)).hexdigest()[:24])


def journal_file(journal: str) -> str:
    """Return the file of records in a journal's folder."""
    return os.path.join(journal, "journal.jsonl")


def home_of(journal: str) -> str:
    return os.path.dirname(os.path.dirname(os.path.dirname(journal)))


def kept_beside(journal: str) -> str:
    return os.path.join(home_of(journal), "kept")


def new_kept_folder(journal: str) -> str:
    parent = kept_beside(journal)
    os.makedirs(parent, mode=0o700, exist_ok=True)
    return tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M%S-"), dir=parent)


def remove_journal(journal: str) -> None:
    """The file goes first, so that a kill cannot leave a journal without its contents."""
    with contextlib.suppress(OSError):
        os.unlink(journal_file(journal))
    shutil.rmtree(journal, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(journal))


def is_expired(path: str) -> bool:
    return time.time() - os.lstat(path).st_mtime > KEPT_DAYS * 86_400


class JournalLock:
    """Shows that a journal is in use, for as long as this process lives."""

    def __init__(self, journal: str) -> None:
        self._path = os.path.join(journal, "lock")
        self._descriptor = -1

    def share(self) -> None:
        """Use the journal. This waits for anyone who is undoing it."""
        self._open()
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def take(self) -> bool:
        """Have the journal alone, if nobody else is using it."""
        try:
            if sys.platform == "win32":
                self.close()
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._path)  # Windows deletes no file that is open.
                self._open(os.O_EXCL)
            else:
                import fcntl

                self._open()
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def _open(self, flags: int = 0) -> None:
        if self._descriptor < 0:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | flags, 0o600)
            descriptors.of_journals.add(self._descriptor)

    def close(self) -> None:
        if self._descriptor >= 0:
            descriptors.of_journals.discard(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1
