"""Putting a solution through its checks in a kernel, and undoing it if it fails."""
