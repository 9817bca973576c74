"""The agent's code that runs in the kernel. `_support/kernel_calls.py` says how it gets there and is called."""
