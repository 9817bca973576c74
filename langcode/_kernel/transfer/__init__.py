"""Moves files, values and calls between a kernel and the host. `jupyter/_workspace/` is the host's side.

- `file_access.py` reads, writes and lists files.
- `namespace.py` sets and gets variables, and `summaries.py` describes them.
- `proxies.py` lets cells call the host's exposed functions.
- `packages.py` installs packages.

A value goes to the host in a format that holds only data (`codec.py`, with `arrays.py` for NumPy and pandas), because
the host must not run anything that a kernel sends. A value from the host may also be a pickle (`unpacking.py`).
`wire.py` has the limits and helpers that both sides share.
"""
