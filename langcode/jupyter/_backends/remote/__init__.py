"""Runs cells in kernels on a Jupyter server, through its REST and WebSocket API.

- `address.py` turns the user's URL, token and headers into an `Address`.
- `api.py` makes the HTTP requests to that address, and turns each failure into a `RemoteError`.
- `starting.py` has the backend, which starts a kernel or attaches to one, and deletes the kernels that it
  started.
- `server_kernel.py` stands for one such kernel. It passes messages on, and works out what happened when they
  stop.
- `websocket.py` carries those messages, and reconnects after a break.

An ipykernel that we started is patched before its first cell (`_kernel/shell/stock.py`). A kernel that we
attached to is not.
"""

from langcode._support.clear_errors import needs_extra

with needs_extra("remote", "A remote kernel"):
    from langcode.jupyter._backends.remote.starting import RemoteBackend

__all__ = ["RemoteBackend"]
