"""Starts a template: checks the versions of ipykernel and IPython, builds the kernel, and preloads modules."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from ..confinement import packages
from ..process.link import Link
from .staleness import recording_environment_reads


def main(profile_folder: str, module_folder: str, *preload: str) -> None:
    """Become a template, or tell the host why that failed. Standard input is the link to the host.

    Args:
        profile_folder: Where IPython may keep its own files.
        module_folder: The folder to work in while importing, so that its modules can be preloaded. May be "".
        preload: The names of the modules to import.
    """
    gc.disable()  # Imports make many objects and little garbage, so collecting would only slow the start.
    link = Link(os.dup(0))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    packages.activate()
    with recording_environment_reads() as names:
        outcome = _build_kernel(profile_folder, module_folder, preload)
    if isinstance(outcome, dict):
        link.send({**outcome, "variables_read": sorted(names)})
        return
    from .lifecycle import Lifecycle

    gc.enable()
    Lifecycle(outcome, link).run(pid=os.getpid(), variables_read=sorted(names))


def _build_kernel(profile_folder: str, module_folder: str, preload: Sequence[str]) -> Any:
    """Return a `ForkableKernel`, or a message for the host that says why none could be built."""
    try:
        ipykernel, ipython = import_module("ipykernel"), import_module("IPython")
    except ModuleNotFoundError as error:
        return {"missing": error.name}
    if not _is_tested(ipykernel.version_info, ipython.version_info):
        return {"untested": f"ipykernel {ipykernel.__version__} with IPython {ipython.__version__}"}

    from ..shell.forkable import ForkableKernel

    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    # Importing pandas starts this thread, and a second thread doubles the cost of a checkpoint (`fork_calls.py`).
    # Arrow's jemalloc turns it off in every fork anyway.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    kernel = ForkableKernel(profile_folder)
    if module_folder:
        kernel.enter_folder(module_folder)
    for name in preload:
        try:
            import_module(name)
        except BaseException as error:
            reason = "".join(traceback.format_exception_only(type(error), error)).strip()
            return {"error": f"preload could not import {name!r} in {sys.executable}: {reason}"}
    kernel.rehearse()
    return kernel


def _is_tested(ipykernel: tuple[object, ...], ipython: tuple[object, ...]) -> bool:
    """Whether our kernel, which uses private parts of both libraries, is known to work with these versions.

    If it is not, the host starts a stock ipykernel instead.
    """
    return ((6, 29) <= ipykernel[:2] < (7, 0) or (7, 1) <= ipykernel[:2] < (8, 0)) and ipython[0] in (8, 9)
