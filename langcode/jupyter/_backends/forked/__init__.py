"""Local kernels on Linux, which start in milliseconds because each is a fork of a process that is already running.

To start a kernel, the backend (`linux.py`) takes these steps:

1. It gets the *supervisor* (`supervisor.py`), a small process that owns all the other processes, and kills them
   when the host ends.
2. It borrows a *template* (`templates.py`), a process that has imported IPython and the preloaded modules.
3. It orders the template to fork, and the fork becomes the kernel (`forks.py`). An exact checkpoint is in turn a
   fork of the kernel, and a restored kernel is a fork of the checkpoint.

The host talks to each of these processes over a *link* (`link.py`), and reads a kernel's output from two pipes
(`output_pipes.py`). If files are to be undone, `watched_writes.py` has the supervisor record each write first.
`seccomp.py` compiles the system-call filters for that, and for sandboxes.
"""
