"""Managing processes on Linux.

`supervisor.py` is the program that starts, signals and reaps every local kernel. It finds a kernel's descendants
by their tag (`tags.py`). `link.py` is the connection over which the host talks to a supervisor, a template, a kernel
or a checkpoint. `libc.py` makes the system calls that Python lacks.
"""
