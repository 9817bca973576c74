"""Moves files, variables and function calls between the host and a kernel. `_kernel/transfer/` is the other side.

- `working_folder.py` is behind `jupyter.files`, and `values.py` is behind `set`, `get` and `variables`. Both send
  bytes in chunks, by the fastest route that the kernel allows (`transfer.py`). `records.py` has what they return.
- `exposed_functions.py` keeps the functions that `expose` has offered to cells, and defines a proxy for each in the
  kernel. `exposed_calls.py` answers when a cell calls a proxy.
- `packing.py` turns a value into bytes for the kernel.

The two directions differ in trust. The host may send a pickle, since a kernel runs the host's code anyway. A kernel
may be running anything, so it sends only data (`_kernel/transfer/codec.py`), and the host checks every answer.
"""

from langcode.jupyter._workspace.records import FileInfo, Variable

__all__ = ["FileInfo", "Variable"]
