"""The start of a template: check the interpreter, build the kernel, and import what is to be preloaded."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from importlib import import_module

from ..process.link import Link


def main(profile_folder: str, module_folder: str, *preload: str) -> None:
    gc.disable()  # Importing makes many objects and little garbage.
    link = Link(os.dup(0))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    try:
        ipykernel, ipython = import_module("ipykernel"), import_module("IPython")
    except ModuleNotFoundError as error:
        link.send({"missing": error.name})
        return
    if not _is_tested(ipykernel.version_info, ipython.version_info):
        link.send({"untested": f"ipykernel {ipykernel.__version__} with IPython {ipython.__version__}"})
        return

    from ..shell.ipython import Interpreter
    from .lifecycle import Lifecycle

    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    interpreter = Interpreter(profile_folder)
    if module_folder:
        interpreter.enter_folder(module_folder)
    for name in preload:
        try:
            import_module(name)
        except BaseException as error:
            reason = "".join(traceback.format_exception_only(type(error), error)).strip()
            link.send({"error": f"preload could not import {name!r} in {sys.executable}: {reason}"})
            return
    interpreter.warm_up()
    gc.enable()
    Lifecycle(interpreter, link).run()


def _is_tested(ipykernel: tuple[object, ...], ipython: tuple[object, ...]) -> bool:
    """Whether the private parts that the kernel relies on are known. If not, the host starts a stock one."""
    return ((6, 29) <= ipykernel[:2] < (7, 0) or (7, 1) <= ipykernel[:2] < (8, 0)) and ipython[0] in (8, 9)
