"""Runs cells in kernels on a Jupyter server, through its REST and WebSocket API.

- `address.py` turns the user's URL, token and headers into an `Address`.
- `api.py` makes the HTTP requests to that address, and turns each failure into a `RemoteError`.
- `starting.py` has the backend, which starts a kernel or attaches to one, and deletes the kernels that it
  started.
- `server_kernel.py` stands for one such kernel. It passes messages on, and works out what happened when they
  stop.
- `websocket.py` carries those messages, and reconnects after a break.
- `notebooks.py` finds the kernel of an open notebook.

If the server's kernel is a langcode kernel, the session sends it no cells. It *borrows* that kernel's local backend
instead, and so has exact checkpoints, watched files and the sandbox of the server's machine:

- `loan.py` gives the kernel orders, through `_backends/control_stream.py`.
- `borrowed.py` has the stand-ins for the kernels, checkpoints and journals that are lent.

An ipykernel that we started is patched before its first cell (`_kernel/shell/stock.py`). A kernel that we
attached to is not.
"""

from langcode._support.clear_errors import needs_extra

with needs_extra("remote", "A remote kernel"):
    from langcode.jupyter._backends.remote.starting import RemoteBackend

__all__ = ["RemoteBackend"]
