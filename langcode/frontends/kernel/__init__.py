"""The front ends' code that runs inside a kernel. `jupyter/_inject.py` loads it."""
