"""Running tests in the kernel. `steps.py` has the functions that the host calls."""
