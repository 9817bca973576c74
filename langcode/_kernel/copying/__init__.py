"""Copying a kernel's variables out, and putting them back. `checkpoints/copied/` is the host's side.

Variables that share objects form a group (`sharing.py`), and each group is one pickle (`pickling.py`). A group
is pickled again only if code could have reached it since (`mentions.py`, `groups.py`). The host calls
`taking.py` for a copy, and `letting_go.py` and then `restoring.py` to go back to it.

A checkpoint also has what is not a plain value. `watching.py` keeps that in the kernel: databases
(`connections.py`), `open_files.py`, `settings.py`, changes to modules (`patches.py`), threads and processes
(`background.py`), and who has run cells since (`clients.py`).
"""
