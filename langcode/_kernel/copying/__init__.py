"""The kernel's side of checkpoints that are copies, and of saved states.

A checkpoint is normally a fork of the kernel's process. Where the kernel cannot be forked (on Windows, on a
Jupyter server, or once Polars has started its threads), the checkpoint is a *copy*: the kernel pickles its
variables and the host stores the bytes. `save` and `load` use the same code, with a file as the store.
`jupyter/_checkpoints/copied/` is the host's side.

Words that are used throughout:

- A *group* is a set of variables that share objects. After `a = []; b = {"x": a}`, `a` and `b` are one group.
  They go in one pickle, so that `b["x"] is a` is still true after a restore.
- A *record* is one pickle with its large buffers, such as the memory of NumPy arrays.
- A *piece* is up to 1 MiB of a record. The host stores each piece once, under its digest.
- The *manifest* is the JSON that lists a copy's records.
- An *uncopied* variable is one whose value cannot be pickled, such as a lock or a generator.

Taking a copy (`taking.py`):

1. `groups.py` sorts the variables into groups. `activity.py` has recorded the names in all code that has run
   since the last copy. A group that none of those names leads to cannot have changed, so its last record is
   reused.
2. The state of the process goes in the first two records: the working folder, environment variables, libraries'
   options and random state (`settings.py`), and what cells have assigned in modules (`patches.py`).
3. Each group that may have changed is pickled (`pickling.py`, `reducers.py`, `lazy_types.py`). An open file is
   pickled as its path and position (`open_files.py`), and a database connection as instructions for making
   another (`connections.py`).
4. Each open database is dumped into a record of its own, unless it is unchanged (`connections.py`).
5. The host is sent the pieces that it lacks, and then the manifest.
6. The kernel keeps a `HeldCheckpoint` (`holding.py`) with what cannot be sent: the uncopied values, the live
   connections, and a list of the running threads and processes (`background.py`).

Restoring a copy:

1. The host calls `preparing.py`. The kernel refuses if another client has run a cell since the copy
   (`activity.py`). Otherwise it kills the processes and closes the files and databases that are newer than the
   copy.
2. The host restores the files, if the checkpoint covers them. That is not this package's job.
3. The host sends the manifest to `restoring.py`. Groups that still match their records are left as they are, and
   the kernel asks for the bytes of the others.
4. The kernel unpickles those records (`rebuilding.py`). If a record fails, `salvaging.py` rescues those of its
   variables that are intact.
5. The kernel binds the variables, deletes newer ones, and restores the settings, modules and databases.
6. The kernel reports which variables are missing, and what else it could not undo.

A new kernel, as after a crash, has no `HeldCheckpoint`. A restore there lacks the uncopied variables, and opens
files and connections anew. Loading a saved state is steps 3 to 6, except that it deletes and undoes nothing.
"""
