"""The logic behind `Jupyter` and `AsyncJupyter`. All of it runs on the core loop, the thread that owns every
kernel.

The life of a cell:

1. `queue.py` makes it wait for its turn, since a session does one thing at a time.
2. `session.py` prepares: it makes sure that there is a kernel (`kernels.py`), and with `recover=True` a checkpoint.
3. `cell.py` sends the code, collects the output, and interrupts the cell on a timeout or a stop.
4. If the kernel died or ignored the interrupt, `kernels.py` drops it, and `recovery.py` restores what it can.
5. The result goes to the caller, and the cell is added to `transcript.py`, from which exports are written.

The life of a checkpoint is in `checkpoints.py`. A checkpoint has two parts:

- The variables: a paused fork of the kernel (`_kernel/forking/`), or else a pickled copy (`_kernel/copying/`).
- The files, if it covers them: a mark in the journal of the cells' writes (`_kernel/files/`).

A restore puts back both parts, and returns a `RestoreReport` of whatever it could not undo. `uncovered.py` finds
the files that cells wrote after a checkpoint without files, so that the report can name them. During a preview,
`trial.py` refuses the actions that no restore could undo.

`sharing.py` has what differs for a session that is attached to someone else's kernel.
"""
