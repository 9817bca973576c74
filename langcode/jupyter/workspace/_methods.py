"""The workspace's methods on the two facades."""

from langcode.jupyter._handle import Handle


class Workspace(Handle):
    pass


class AsyncWorkspace(Handle):
    pass
