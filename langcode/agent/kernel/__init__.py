"""The agent's code that runs in the kernel. `jupyter/_inject.py` says how it gets there and is called."""
