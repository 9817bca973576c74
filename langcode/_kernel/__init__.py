"""All the code that runs on the kernel's side: in a kernel, or in the processes that start kernels.

It runs in the user's interpreter (Python 3.9 or later), where langcode may be absent. So it imports only the
standard library, ipykernel with its dependencies, and its own modules, by relative name.

It gets there in one of two ways. `launch.py` starts a module as a program. `loader.py` receives modules as source
in a kernel that is already running, when the host calls a function (`_support/kernel_calls.py`).
"""
