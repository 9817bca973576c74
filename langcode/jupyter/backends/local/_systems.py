"""The one place that asks which system this is. Each system's code is imported only there."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from langcode.jupyter.backends._interface import Backend
from langcode.jupyter.backends.local._options import resolve_options
from langcode.jupyter.backends.local._process import Processes

_LINUX = "langcode.jupyter.backends.forked._backend"


def has_linux_calls() -> bool:
    """Whether the system has the calls that forked kernels and their supervisor are built on."""
    return sys.platform == "linux" and hasattr(import_module("resource"), "prlimit")


def local_backend(**arguments: Any) -> Backend:
    """Return this system's backend. The arguments are those of `resolve_options`."""
    options = resolve_options(**arguments)
    if has_linux_calls():
        if find_spec(_LINUX) is None:
            return import_module(f"{__package__}._old_backend").OldBackend(**arguments)  # type: ignore[no-any-return]
        return import_module(_LINUX).LinuxBackend(options)  # type: ignore[no-any-return]
    from langcode.jupyter.backends.portable._backend import PortableBackend

    return PortableBackend(options)


async def host_processes() -> Processes:
    """Return this system's source of processes."""
    if has_linux_calls():
        if find_spec(_LINUX) is not None:
            return await import_module(_LINUX).host_processes()  # type: ignore[no-any-return]
        site = await import_module("langcode.jupyter.backends.forked._site").host_site()
        process = import_module("langcode.jupyter.backends.forked._supervisor").Process
        site.new_process = lambda: process(site.supervisor)
        return site  # type: ignore[no-any-return]
    from langcode.jupyter.backends.portable import _process

    return _process.host_processes()
