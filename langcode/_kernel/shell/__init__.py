"""Runs cells in IPython, and gets their output to the host.

There are two kinds of kernel:

- langcode's own, on Linux, has a single thread so that it can be forked. `forkable.py` builds it. Its output
  goes through a pipe (`output.py`). It opens Jupyter's ZeroMQ sockets only when a cell may call an exposed
  function (`sockets.py`). `shortcuts.py` spares it some of IPython's work.
- A *stock* kernel is an ordinary ipykernel, as used on other systems and on Jupyter servers. `standby.py`
  starts a local one. `stock.py` patches it once it is running, and `relay.py` then keeps its output in order.
  `windows.py` makes its interrupts work on Windows.

Both kinds install `additions.py`, which makes cells behave like unattended scripts, and both use `stdio.py` for
standard output and pipes. Inside the langcode kernel, either kind is *interactive* instead (`interactive.py`), and
`front_requests.py` answers a notebook's requests in the first kind.

The host calls `seeding.py` to give a forked session its own random numbers, and `widgets.py` to save ipywidgets
in a notebook file. `import_hooks.py` lets kernel-side code adjust a library when a cell imports it.
"""
