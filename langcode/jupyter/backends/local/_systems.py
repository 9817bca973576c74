"""The choice of a local backend."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from langcode.jupyter.backends.local._options import resolve_options


def local_backend(**arguments: Any) -> Any:
    """Return the backend for the arguments of `Jupyter.local`."""
    if find_spec("langcode.jupyter.backends.forked._backend") is None:
        return import_module(f"{__package__}._old_backend").OldBackend(**arguments)
    return import_module("langcode.jupyter.backends.forked._backend").LinuxBackend(
        resolve_options(**arguments)
    )


async def host_processes() -> Any:
    """Return the source of the host's processes."""
    if find_spec("langcode.jupyter.backends.forked._backend") is not None:
        return await import_module("langcode.jupyter.backends.forked._backend").host_processes()
    site = await import_module("langcode.jupyter.backends.forked._site").host_site()
    process = import_module("langcode.jupyter.backends.forked._supervisor").Process
    site.new_process = lambda: process(site.supervisor)
    return site
