"""Learning of each write by a cell or its children before it happens. This is for Linux, and runs in the supervisor.

The kernel loads a seccomp filter (`filtering.py`), which pauses the system calls that change files. A thread of the
supervisor (`keeper.py`) reads each paused call (`calls.py`), works out what it will change (`writes.py`), has the
originals kept, and lets it go on. inotify then shows any change to the same paths that no such call accounts for,
which is someone else's (`accounts.py`).
"""
