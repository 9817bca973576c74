"""Fast starts and exact checkpoints, both of which come from `os.fork`. Linux only.

A process here has one of three roles:

- A *template* has imported IPython and the preloaded modules, and has run no cell. It waits.
- A *kernel* runs cells.
- A *checkpoint* is a fork of a kernel. It waits, so its memory stays as the kernel's was at that moment.

A template and a checkpoint do the same thing: each forks a new kernel whenever the host orders one. The host
sends its orders over a link, which is a private socket that carries JSON and file descriptors. `boot.py` starts
a template, and `staleness.py` notices when that template is out of date. `lifecycle.py` follows the orders in all
three roles.

To follow an exact checkpoint, start at `Lifecycle._checkpoint`:

1. The kernel calls `ForkPreparation.prepare` (`preparation.py`). A fork copies memory, but it has only one
   thread, has no child processes, and shares its open files with the original. So `hazards.py` looks for files,
   connections and child processes that would break, and `threads.py` looks for threads. `workers.py` pauses the
   worker threads of libraries that it knows how to start again.
2. If a hazard is found, and the host did not pass `force`, the kernel sends the list instead of forking.
3. Otherwise the kernel forks (`fork_calls.py`). It starts its workers again (`resume_original`), and goes on running
   cells.
4. The new process is the checkpoint. It closes the kernel's output pipes and sockets, reopens each file so that
   it has its own offset (`set_up_checkpoint`, `descriptors.py`), and waits.
5. For a restore, the checkpoint forks again. The new process connects to new output pipes, gets its files,
   workers and random state back (`set_up_kernel`), and runs cells. The checkpoint still waits, so it can be
   restored any number of times.

`memory.py` reads the process's memory map for several of these steps. The host's side is
`jupyter/_backends/forked/`.
"""
