"""Where journals and kept files are on disk, how long they stay, and the lock that shows a journal to be in use.

HOME is `home()`, and PLACE is a digest of a working folder's path:

    HOME/journals/PLACE/ID/       the journal of one session in that working folder
    HOME/journals/PLACE/ID.txt    a notice for the next session there, of what was undone after a kill
    HOME/kept/DATE-ID/            the versions of files that one restore kept for the user

A parameter called `journal` is a journal's folder.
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
    """Return the folder for journals and kept files. It is in the temporary folder if the user's home is read-only."""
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
    """Create `home()`, and make sure that only this user can open it.

    Whoever can write a journal can make a restore write any of the user's files. Raises `OSError` if the folder is a
    link or belongs to someone else.
    """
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
    """Return the folder that holds the journals of the working folder `root`. `folder` is `home()`."""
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
    """Delete a journal's folder. The records go first, so that a kill cannot leave records without their contents."""
    with contextlib.suppress(OSError):
        os.unlink(journal_file(journal))
    shutil.rmtree(journal, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(journal))


def is_expired(path: str) -> bool:
    return time.time() - os.lstat(path).st_mtime > KEPT_DAYS * 86_400


class JournalLock:
    """A file lock that shows that a journal is in use. The system releases it when the process dies."""

    def __init__(self, journal: str) -> None:
        self._path = os.path.join(journal, "lock")
        self._descriptor = -1

    def share(self) -> None:
        """Take the lock in shared mode, as a live session does. This waits for anyone who has it exclusively."""
        self._open()
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def take(self) -> bool:
        """Try to take the lock exclusively. Returns False if another process is using the journal."""
        try:
            if sys.platform == "win32":
                self.close()
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._path)  # On Windows this fails while another process has the file open.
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
