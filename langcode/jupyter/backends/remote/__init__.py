"""Kernels on a Jupyter server, reached through its REST and WebSocket API."""

from langcode._extras import needs_extra

with needs_extra("remote", "A remote kernel"):
    from langcode.jupyter.backends.remote._backend import RemoteBackend

__all__ = ["RemoteBackend"]
