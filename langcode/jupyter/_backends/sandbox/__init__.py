"""Sandboxes for local kernels on Linux. `_kernel/confinement/` is the code that runs inside them.

A session and its forks share one sandbox (`session_sandbox.py`). `running.py` starts and ends a sandbox. It gets the
command line, and so the files that the sandbox sees, from `bubblewrap.py`, and its limits from `resources.py`.
If bubblewrap fails, `advice.py` says what to change.

A sandbox with a list of allowed hosts reaches them through a proxy in the host (`proxy.py`), which asks `hosts.py`
about each connection. `installer.py` downloads packages for a sandbox, which may have no network itself.
`activation.py` runs a conda environment's scripts in a sandbox.
"""
