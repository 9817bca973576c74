"""A quick reading of a kernel's state, by which the host compares the checkpoints around a notebook's cell.

`variables.py` lists only what became of the variables. A cell that changed an import, an option or the working folder
has changed something too, so an outline covers those. `jupyter/_served/step_changes.py` is the host's side.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from typing import Any, TypedDict

from ..copying import background, settings
from ..copying.holding import kernel_tracker
from ..copying.patches import PatchTracker
from ..introspection import get_shell, is_import, user_variables
from ..reachability import inert_arguments, statements_of
from ..time_limits import time_limits
from . import variables
from .differences import Entry
from .fingerprints import Fingerprint

_TITLES = {"os": "environment variables", "sys": "sys.path", "warnings": "warning filters"}


class Outline(TypedDict):
    """A kernel's state at one moment.

    Attributes:
        entries: For each variable that was asked for, a reading that samples large values.
        reached: The variables that the cell's code can reach. Only the outline of a copy has any.
        running: The threads and tasks that cells have left running, each as in "the thread 'poller'".
        imports: The name of each imported module, by its variable.
        settings: A checksum of each group of settings, by a title such as "options of pandas".
        patches: A checksum of each attribute of a module that cells may have changed, by a name such as "config.RATE".
    """

    entries: dict[str, Entry]
    reached: list[str]
    running: list[str]
    imports: dict[str, str]
    settings: dict[str, int]
    patches: dict[str, int]


@inert_arguments
def of_fork(namespace: dict[str, Any], code: str) -> Outline:
    """In a fork of an exact checkpoint from just before or after `code`, outline all the variables."""
    tracker, patches = PatchTracker(namespace), {}
    with time_limits.enforced():
        for statement in statements_of(code):
            patches.update(tracker.named_by(statement))
        outline = _outline(namespace, variables.sample(namespace, None), patches)
    # Only an exact checkpoint takes these back.
    outline["settings"]["IPython's extensions"] = _checksum(sorted(get_shell().extension_manager.loaded))
    outline["settings"]["IPython's configuration"] = _checksum(_configuration(get_shell().config))
    return outline


@inert_arguments
def of_copy(namespace: dict[str, Any], code: str, names: list[str]) -> Outline:
    """In the kernel that has just been copied after running `code`, outline the variables with these names."""
    patches = {name: patch.value for name, patch in kernel_tracker().patches.changed().items()}
    with time_limits.enforced():
        outline = _outline(namespace, variables.sample(namespace, set(names)), patches)
        outline["reached"] = sorted(variables.reached_by(namespace, code))
    return outline


def _outline(namespace: dict[str, Any], entries: dict[str, Entry], patches: dict[str, Any]) -> Outline:
    checksums = {
        _TITLES.get(library, f"options of {library}"): _checksum(values)
        for library, values in settings.read().items()
    }
    with contextlib.suppress(OSError):
        checksums["working folder"] = _checksum(os.getcwd())
    imports = {name: value for name, value in user_variables(namespace).items() if is_import(name, value)}
    return {
        "entries": entries,
        "reached": [],
        "running": background.running(),
        "imports": {name: _name_of_import(value, name) for name, value in imports.items()},
        "settings": checksums,
        "patches": {name: Fingerprint(value, exact=True).checksum for name, value in patches.items()},
    }


def _configuration(config: Any) -> list[tuple[str, str, int]]:
    """List what `%config` has set. Each value is given by its address, which is the same in a fork."""
    sections = ((name, section) for name, section in config.items() if isinstance(section, dict))
    return [(name, key, id(value)) for name, section in sections for key, value in section.items()]


def _name_of_import(value: Any, variable: str) -> str:
    """Return a module's name. This does not go through its attributes, which would load a lazy module."""
    with contextlib.suppress(AttributeError, KeyError):
        return str(object.__getattribute__(value, "__dict__")["__name__"])
    return variable


def _checksum(values: object) -> int:
    return zlib.crc32(ascii(values).encode())
