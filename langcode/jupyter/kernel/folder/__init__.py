"""Reading and restoring a tracked working folder. `checkpoints/folder/` decides what to do.

These functions keep no state, and take and return JSON data. The host calls them itself for a local kernel,
and in the kernel for a remote one. Paths are relative to the folder, with `/` between their parts.
"""
