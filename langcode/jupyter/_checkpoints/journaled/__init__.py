"""The host's side of undoing files. The work is done by `_kernel/files/`, whose docstring follows one undo in full.

A *journal* is the record on disk of what a session's cells wrote. A *mark* is a numbered moment in a journal, and is
the part of a checkpoint that covers files. A *tracker* is the object that owns a journal and finds out what cells
write. The session talks only to its `SessionFiles` (`session_files.py`):

1. For a checkpoint, it calls `mark`. The first mark opens a journal (`open_journal` in `journals.py`), of the best
   kind that the kernel allows:
   - A `WatchedJournal`, on Linux. Its tracker runs in the supervisor, and is told of each write before it happens.
   - A `ScannedJournal`, elsewhere. Its tracker *scans*: it compares the working folder before and after each cell.
     The tracker runs in the host, or in the kernel if the host cannot reach the folder.
2. It runs each cell inside `cells()`, so that the tracker knows which changes are the cells'. Uploads run inside
   `for_host()` instead, and are not undone.
3. To go back, it calls `restore` with the checkpoint's `MarkHandle`. The result says which files could not go back.
4. When the checkpoint is closed, it calls `drop`, and the tracker deletes the versions that it stored for the mark.
5. `close` deletes the journal. If the host is killed before that, files go back to the oldest *provisional* mark,
   such as a preview's. The supervisor does that, or else `recover_killed_sessions` in the next session.

Most of these calls happen inside `turn()`, which lets a session and its forks each have their own version of the
files in one working folder.
"""

from langcode.jupyter._checkpoints.journaled.journals import FileTracking, MarkHandle
from langcode.jupyter._checkpoints.journaled.session_files import FilesRestored, SessionFiles

__all__ = ["FileTracking", "FilesRestored", "MarkHandle", "SessionFiles"]
