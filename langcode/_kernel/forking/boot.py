"""The start of a template: check the interpreter, build the kernel, and import what is to be preloaded."""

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
from .imports import noting_variables


def main(profile_folder: str, module_folder: str, *preload: str) -> None:
    """Become a template, or tell the host why not. The link is standard input."""
    gc.disable()  # Importing makes many objects and little garbage.
    link = Link(os.dup(0))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    packages.activate()
    with noting_variables() as names:
        outcome = _build_interpreter(profile_folder, module_folder, preload)
    if isinstance(outcome, dict):
        link.send({**outcome, "variables_read": sorted(names)})
        return
    from .lifecycle import Lifecycle

    gc.enable()
    Lifecycle(outcome, link).run(pid=os.getpid(), variables_read=sorted(names))


def _build_interpreter(profile_folder: str, module_folder: str, preload: Sequence[str]) -> Any:
    """Return the `ForkableKernel`, or a message for the host that says why there is none."""
    try:
        ipykernel, ipython = import_module("ipykernel"), import_module("IPython")
    except ModuleNotFoundError as error:
        return {"missing": error.name}
    if not _is_tested(ipykernel.version_info, ipython.version_info):
        return {"untested": f"ipykernel {ipykernel.__version__} with IPython {ipython.__version__}"}

    from ..shell.ipython import ForkableKernel

    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    interpreter = ForkableKernel(profile_folder)
    if module_folder:
        interpreter.enter_folder(module_folder)
    for name in preload:
        try:
            import_module(name)
        except BaseException as error:
            reason = "".join(traceback.format_exception_only(type(error), error)).strip()
            return {"error": f"preload could not import {name!r} in {sys.executable}: {reason}"}
    interpreter.rehearse()
    return interpreter


def _is_tested(ipykernel: tuple[object, ...], ipython: tuple[object, ...]) -> bool:
    """Whether the private parts that the kernel relies on are known. If not, the host starts a stock one."""
    return ((6, 29) <= ipykernel[:2] < (7, 0) or (7, 1) <= ipykernel[:2] < (8, 0)) and ipython[0] in (8, 9)
