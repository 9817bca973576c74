"""The langcode kernel: a Jupyter kernel for people's notebooks, which can undo a cell and outlives a crash.

Jupyter starts one process, the *front*. It keeps the five sockets for as long as the notebook is open, and runs none of
the user's code. That runs in the *inner* kernel of an ordinary local session, which an undo or a crash may replace.

The life of a cell:

1. `sockets.py` receives the request, and `kernel.py` takes it when its turn comes.
2. If the cell starts with a *command*, such as `%undo`, the front carries that out (`commands.py`,
   `step_commands.py`). A command gets a `NotebookRequest` (`request.py`).
3. Otherwise the cell is one step (`steps.py`), and goes to the inner kernel as it is (`relayed.py`).
4. `publishing.py` passes the inner kernel's output to the notebook, and `history.py` numbers the cell.

`lending.py` answers langcode's own clients, such as `Jupyter.remote`. All of this runs on the core loop. The inner
kernel's side is `_kernel/shell/interactive.py`.
"""

from langcode.jupyter._served.kernel import serve
from langcode.jupyter._served.request import Command, NotebookRequest

__all__ = ["Command", "NotebookRequest", "serve"]
