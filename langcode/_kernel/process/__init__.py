"""The supervisor: a process that starts, signals and reaps kernels, and finds their descendants."""
