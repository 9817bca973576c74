"""Copying a kernel's variables out, and putting them back. `checkpoints/copied/` is the host's side.

Variables that share objects form a group (`sharing.py`), and each group is one pickle (`pickling.py`). A group
is pickled again only if code could have reached it since (`mentions.py`, `groups.py`). The host calls
`taking.py` and `restoring.py`.
"""
