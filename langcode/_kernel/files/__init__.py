"""Undoes what cells did to files. The host's side is `jupyter/_checkpoints/journaled/`.

**The words**

- The *journal* (`journal.py`) is the record on disk of the paths that a session's cells have changed.
- A *mark* is a numbered moment in the journal. Each checkpoint that covers files has one. For every path that cells
  have changed since, a mark has an *entry*: the mode, owner and content that the path had then (`versions.py`).
- A mark is *provisional* if its files should go back even when the host is killed, as a preview's should.
- A *stamp* is a path's mode, size, time of modification and inode. A different stamp shows that the path has changed.
- A *tracker* (`tracker.py`) owns one journal. It finds out what cells write, and answers the host's requests.
- A *scan* lists the working folder and compares each stamp with the one from the previous scan.

**One undo, step by step**

Suppose that a checkpoint is taken, a cell overwrites `notes.txt`, and the checkpoint is restored.

1. The host calls `Tracker.mark(0)`. The journal now has mark 0, with no entries.
2. The cell runs, and the tracker learns of the write in one of two ways.
   - On Linux, a `WatchTracker` in the supervisor has the cell's `open` call paused, and copies `notes.txt` before
     it lets the call go on. `files/watching/` describes this.
   - Elsewhere, a `ScanTracker` (`scanning.py`) copied the whole folder at the first mark, and scans it before and
     after the cell. A scan shows what changed but not who changed it. So an audit hook in the kernel
     (`audit_hook.py`) reports the paths that Python opens, and `scan_evidence.py` passes them to the tracker.
3. Either way, mark 0 gets an entry with the old `notes.txt`, and the journal gets the stamp that the cell left.
4. The host calls `Tracker.restore(0)`. A `RestorePlan` (`planning.py`) looks at each path of the mark. If
   `notes.txt` still has the cell's stamp, it can go back. Otherwise someone else has changed it, and it is *left*
   as it is. If the tracker cannot tell, the path is *doubtful*: it goes back, but a copy of its present version is
   *kept* for the user.
5. A `FileRestore` (`undoing.py`) carries out the plan. Its own writes go in the journal too, so a checkpoint that
   was taken after the cell can still be restored.
6. When the checkpoint is closed, the host calls `Tracker.drop(0)`, and the copy of `notes.txt` is deleted.

If the session is killed before step 6, its journal stays on disk (`places.py`). The next session in that folder
restores the oldest provisional mark (`abandoned.py`).

**The other modules**

- `scan_requests.py` delivers the host's requests to a `ScanTracker`.
- `describing.py` words the changes since a mark, without undoing them.
- `excluding.py` decides which paths are not tracked, such as caches.
- `notebooks.py` has the rules for a notebook's kernel, such as that no notebook is ever written.
- `tree.py` reaches a path without following links. Paths here are absolute, free of links, and as the cells see them.
- `descriptors.py` and `reopening.py` deal with the files that a kernel has open.
- `uncovered.py` serves checkpoints that do not cover files. It notices writes, so that their reports can name them.
"""
