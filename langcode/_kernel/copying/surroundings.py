"""What a copy keeps beside the variables: the working folder, the import path, submodules and random state."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import types
from importlib import import_module
from typing import Any

from .variables import get_shell, is_a, portable_path, user_variables

_GENERATORS = {"numpy.random": ("get_state", "set_state"), "torch": ("get_rng_state", "set_rng_state")}


def capture(root: str) -> dict[str, Any]:
    """`root` is the session's folder."""
    folder = "."
    with contextlib.suppress(OSError):
        folder = portable_path(os.getcwd(), root)
    values = user_variables(get_shell().user_ns).values()
    packages = tuple(f"{vars(each).get('__name__')}." for each in values if is_a(each, types.ModuleType))
    installed = (sys.prefix, sys.base_prefix)
    added = [each for each in sys.path if isinstance(each, str) and each and not each.startswith(installed)]
    return {
        "folder": folder,
        "path": [portable_path(each, root) for each in added],
        # `import xml.dom` binds only `xml`.
        "modules": [name for name in list(sys.modules) if name.startswith(packages) and "._" not in name],
        "random": random.getstate(),
    }


def capture_generators() -> dict[str, Any]:
    """The random state of the libraries that are loaded. Unpickling it imports them."""
    states = {}
    for module, (getter, _) in _GENERATORS.items():
        with contextlib.suppress(Exception):
            states[module] = getattr(sys.modules[module], getter)()
    return states


def prepare(state: dict[str, Any], root: str) -> None:
    """Do what the variables' imports may need. A folder or a module that is not here is passed over."""
    with contextlib.suppress(OSError):
        os.chdir(os.path.join(root, state["folder"]))
    for entry in reversed(state["path"]):
        path = os.path.normpath(os.path.join(root, entry))
        if entry not in sys.path and path not in sys.path and os.path.exists(path):
            sys.path.insert(0, path)
    for name in state["modules"]:
        if name not in sys.modules:
            with contextlib.suppress(Exception):
                import_module(name)


def is_in_folder(state: dict[str, Any], root: str) -> bool:
    """Whether `prepare` could change to the working folder."""
    try:
        return os.path.samefile(os.curdir, os.path.join(root, state["folder"]))
    except OSError:
        return False


def set_generators(state: dict[str, Any], generators: dict[str, Any]) -> None:
    """This comes last, since imports and unpickling may draw numbers."""
    random.setstate(state["random"])
    for module, value in generators.items():
        getattr(import_module(module), _GENERATORS[module][1])(value)
