"""Trying a solution's imports before it runs, and keeping the working folder's own modules up to date."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

_held_output: list[tuple[str, str]] = []
_sources: dict[str, tuple[int, bytes]] = {}
"""For each module from the working folder, its `id` and the source that it was imported from."""


def check(imports: str, modules: list[str]) -> str | None:
    """Run the import statements, binding none of their names. Return the error, if there is one."""
    importlib.invalidate_caches()  # A package may have been installed a moment ago.
    forget_changed(modules)
    _held_output.clear()
    try:
        with _holding("stdout"), _holding("stderr"):
            exec(compile(imports, "<imports>", "exec", dont_inherit=True), {"__name__": "__main__"})
    except (Exception, SystemExit) as error:
        sys.last_value = error
        printed = [text for _, text in _held_output]
        _held_output.clear()
        frames = traceback.extract_tb(error.__traceback__)
        lines = [imports.split("\n")[(f.lineno or 1) - 1] + "\n" for f in frames if f.filename == "<imports>"]
        return "".join([*printed, *lines, *traceback.format_exception_only(type(error), error)]).strip()
    finally:
        note_modules()
    return None


@contextlib.contextmanager
def _holding(name: str) -> Iterator[None]:
    """Keep back what is written to a stream. The stream itself stays, since a module may store it in a logger."""
    stream = getattr(sys, name)

    def write(text: str) -> int:
        _held_output.append((name, text))
        return len(text)

    attributes = getattr(stream, "__dict__", {})
    earlier = {key: attributes[key] for key in attributes.keys() & {"write"}}
    attributes["write"] = write
    try:
        yield
    finally:
        del attributes["write"]
        attributes.update(earlier)


def print_held_output() -> None:
    """Print what the imports printed during their check. Importing them again prints nothing."""
    for name, text in _held_output:
        getattr(sys, name).write(text)
    _held_output.clear()


def note_modules() -> dict[str, bytes]:
    """Remember the source of the working folder's newly imported modules. Return the present source of all."""
    present = {}
    for name, module in _own_modules():
        with contextlib.suppress(OSError), open(module.__file__, "rb") as file:
            present[name] = file.read()
            if _sources.get(name, (None,))[0] != id(module):
                _sources[name] = (id(module), present[name])
                # Python takes bytecode for current if its source has the same size and second of change.
                os.remove(getattr(module, "__cached__", None) or "")
    return present


def forget_changed(wanted: Iterable[str]) -> None:
    """Before `wanted` are imported, unload those whose source has changed, or that use one whose source has."""
    present = note_modules()
    stale = {name for name, source in present.items() if _sources[name][1] != source}
    pending = list(stale)
    while pending:
        changed = pending.pop()
        mention = re.compile(rb"^\s*(from|import)\b.*\b%s\b" % changed.rpartition(".")[2].encode(), re.M)
        users = {name for name, source in present.items() if mention.search(source)}
        # A package and its modules refer to each other, so they are imported again together.
        users |= {name for name in present if name.partition(".")[0] == changed.partition(".")[0]}
        pending += users - stale
        stale |= users
    packages = {name.partition(".")[0] for name in wanted}
    if any(name.partition(".")[0] in packages for name in stale):
        for name in stale:
            del _sources[name], sys.modules[name]
            parent, _, child = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
    if packages - sys.modules.keys():
        importlib.invalidate_caches()  # The cell may have written the file a moment ago.


def _own_modules() -> Iterator[tuple[str, Any]]:
    try:
        folder = os.path.join(os.getcwd(), "")
    except OSError:  # A cell has removed it.
        return
    for name, module in list(sys.modules.items()):
        # Not `getattr`, which would set a lazy module to work.
        path = str(vars(module).get("__file__")) if type(module) is type(sys) else ""
        if path.startswith(folder) and path.endswith(".py") and not _is_installed(name, path):
            yield name, module


def _is_installed(name: str, path: str) -> bool:
    """The working folder may also hold a virtual environment, Python itself, or langcode."""
    is_python = "-packages" in path or path.startswith(os.path.dirname(os.__file__))
    return is_python or name.partition(".")[0] in ("__main__", "langcode")
