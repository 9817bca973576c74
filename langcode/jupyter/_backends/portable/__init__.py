"""Local kernels on Windows and macOS, and on a Linux that lacks the system calls that `forked/` needs.

Each kernel is a stock ipykernel, which takes a second or more to start. So the backend (`standby.py`) keeps the
next kernel ready. Threads of the host look after each kernel's process (`supervising.py`), through the system
calls in `posix.py` or `windows.py`. A separate small program (`watchdog.py`) cleans up if the host is killed.
"""
