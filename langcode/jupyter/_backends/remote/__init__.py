"""Kernels on a Jupyter server, reached through its REST and WebSocket API."""

from langcode._support.extras import needs_extra

with needs_extra("remote", "A remote kernel"):
    from langcode.jupyter._backends.remote.backend import RemoteBackend

__all__ = ["RemoteBackend"]
