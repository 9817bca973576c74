"""Backends: where a session's kernels come from, and how messages reach them.

`interface.py` defines `Backend` and `Kernel`, which are all that a session sees. The folders implement them:

- `local/` has what all kernels on this machine share, and chooses between the next two folders.
- `forked/` is for Linux, where a new kernel is a fork of a process that has already done its imports.
- `portable/` is for Windows and macOS, where each kernel is an ordinary ipykernel.
- `sandbox/` confines the kernels of `forked/` with bubblewrap.
- `remote/` uses the kernels of a Jupyter server.

A backend may be constructed in any thread. Everything else here runs on the core loop (`_support/loops.py`).
"""
