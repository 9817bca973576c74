"""The front ends' code that runs inside a kernel. `_support/kernel_calls.py` loads it."""
