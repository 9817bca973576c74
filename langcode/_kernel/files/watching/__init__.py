"""Learns of each write by a cell or its child processes before it happens. This is for Linux, in the supervisor.

`files/__init__.py` defines journal, mark and tracker. At a session's first mark, the kernel loads a seccomp filter
(`filtering.py`). From then on, Linux pauses every system call of the kernel and its children that could change a
file, until the supervisor answers. Suppose that a cell runs `open("notes.txt", "w")`:

1. Linux pauses the call, and wakes a thread of the supervisor (`journal_thread.py`).
2. The thread finds the session's `WatchTracker` (`watcher.py`) by the *tag* of the calling process. A tag is a
   number that a kernel and all its children carry (`process/tags.py`).
3. It reads the call's arguments from the process's memory, and works out the real path (`syscalls.py`).
4. `WriteRecorder` (`writes.py`) decides which paths the call would change. That is just `notes.txt` here, but
   renaming a folder changes every path inside it.
5. `WriteAttribution` (`attribution.py`) stores the present `notes.txt` in the journal. If it cannot, as on a full
   disk, the call fails with ENOSPC and the file is unharmed.
6. The thread lets the call go on. The cell's `write` calls on the open file are not paused.

The filter sees only the cells. To notice other writers, such as an editor, the folder of each changed path is also
watched with inotify (`inotify.py`). `WriteAttribution` knows which events the cells' calls will cause. Any other
event is someone else's write, and a restore then leaves that path alone.

A file that is already open when a mark is taken can be written without any paused call. `holders.py` finds such
files in /proc, and they are stored at the mark.
"""
