"""Writing a file so that a failure leaves the old one whole."""

import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    import psutil
else:
    import fcntl

_DRAFT = re.compile(r"\.langcode-(?P<pid>\d{1,9})-[0-9a-f]{32}\.part")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file (a draft) beside `path`. It replaces `path` if the block ends without an error.

    Drafts that killed processes have left in the same folder are removed first.
    """
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(target.parent)
    with _new_draft(target.parent) as draft:
        with draft.open("r+b") as file:
            yield file
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


@contextmanager
def _new_draft(folder: Path) -> Iterator[Path]:
    """Create an empty draft and lock it. The lock shows that its writer is alive: the system drops it at any kill."""
    with ExitStack() as stack:
        while True:
            draft = folder / f".langcode-{os.getpid()}-{uuid.uuid4().hex}.part"
            lock = stack.enter_context(draft.open("xb"))
            stack.callback(draft.unlink, missing_ok=True)
            if sys.platform == "win32":
                lock.close()  # An open file cannot be renamed there.
            else:
                with suppress(OSError):  # On a file system without locks, drafts are never removed.
                    fcntl.flock(lock, fcntl.LOCK_EX)
            if draft.exists():  # Before the lock, another process may have removed the draft as abandoned.
                break
        yield draft


def _remove_abandoned_drafts(folder: Path) -> None:
    with suppress(OSError):
        for match in filter(None, map(_DRAFT.fullmatch, os.listdir(folder))):
            with suppress(OSError):
                _remove_if_abandoned(folder / match[0], int(match["pid"]))


def _remove_if_abandoned(draft: Path, writer: int) -> None:
    """Remove a draft whose writer has died, or raise `OSError` if it is locked.

    The lock is used where there is one, since a process id means nothing if the writer is in another container.
    """
    if sys.platform == "win32":
        if not psutil.pid_exists(writer):
            draft.unlink()
    else:
        descriptor = os.open(draft, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()
        finally:
            os.close(descriptor)
