"""Undoing what cells did to files. `checkpoints/files/` is the host's side.

A journal (`journal.py`) says what was at each path that cells have changed since each checkpoint, and a store
(`store.py`) has those contents. Both are on disk, and `abandoned.py` finishes the work of a process that was killed.
A tracker (`tracker.py`) feeds the journal and answers the host. There are two kinds:

- On Linux, `watching/` runs in the supervisor, and is told of each write before it happens.
- Elsewhere, `scanning.py` compares the working folder before and after cells. It runs in the host, or in the
  kernel if only that can reach the folder. `hearing.py` tells it which writes are surely the cells'.

Either way `restoring.py` puts files back. Paths are absolute and free of links, as the cells see them.
"""
