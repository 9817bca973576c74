"""What all kernels on this machine share, whatever the operating system.

`Jupyter.local` calls `systems.py`, which checks the arguments (`options.py`) and chooses the
backend of `forked/` or of `portable/`. Both backends build on the classes in `process_kernels.py`. A kernel there
has a `Process` (`process.py`), which each system implements in its own way, and ZeroMQ sockets (`channels.py`).
`spares.py` starts slow things before a session asks for them, and `conda.py` activates a conda environment.
"""
