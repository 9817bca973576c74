"""Trying a program's imports before it runs, and importing the working folder's modules again when they change.

A model often edits a module and then imports it. Python would give it the version that is already loaded.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from ..answering import alone_unless

_held_output: list[tuple[str, str]] = []
"""What the imports printed during their check: each stream's name, with the text."""
_sources: dict[str, tuple[int, bytes]] = {}
"""For each module from the working folder, its `id` and the source that it was imported from."""


def _are_loaded(imports: str, modules: list[str]) -> bool:
    """Whether the statements would only look up what is loaded. A module of the working folder may be out of date."""
    for statement in ast.parse(imports).body:
        if isinstance(statement, ast.ImportFrom):
            members = getattr(sys.modules.get(statement.module or ""), "__dict__", {})
            if statement.level or any(alias.name not in members for alias in statement.names):
                return False
    return all(sys.modules.get(name) is not None for name in modules) and not _own_modules()


@alone_unless(_are_loaded)
def check(imports: str, modules: list[str]) -> str | None:
    """Run the import statements without binding their names in the kernel. Return the error, if there is one.

    Args:
        imports: The source of the statements.
        modules: The modules that they import.
    """
    importlib.invalidate_caches()  # A package may have been installed a moment ago.
    forget_changed(modules)
    _held_output.clear()
    try:
        with _holding_output("stdout"), _holding_output("stderr"):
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
def _holding_output(name: str) -> Iterator[None]:
    """Hold back what is written to `sys.stdout` or `sys.stderr`.

    Only the stream's `write` is replaced. If the stream itself were, a module could keep the stand-in in a
    logger.
    """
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
    """Print what the imports printed during their check. The cell would not, since its modules are loaded by then."""
    for name, text in _held_output:
        getattr(sys, name).write(text)
    _held_output.clear()


def note_modules() -> dict[str, bytes]:
    """Remember the source of each newly imported module of the working folder. Return the current source of all."""
    present = {}
    for name, module in _own_modules().items():
        with contextlib.suppress(OSError), open(module.__file__, "rb") as file:
            present[name] = file.read()
            if _sources.get(name, (None,))[0] != id(module):
                _sources[name] = (id(module), present[name])
                # Python would reuse this bytecode after an edit in the same second that keeps the file's size.
                os.remove(getattr(module.__spec__, "cached", None) or "")
    return present


def forget_changed(wanted: Iterable[str]) -> None:
    """Before `wanted` are imported, unload the working folder's out-of-date modules if any of `wanted` is one.

    A module is out of date if its source has changed, or if it imports one that is out of date.
    """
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
        importlib.invalidate_caches()  # The cell may have written the module's file a moment ago.


def _own_modules() -> dict[str, Any]:
    try:
        folder = os.path.join(os.getcwd(), "")
    except OSError:  # A cell has removed the working folder.
        return {}
    last = None
    with contextlib.suppress(RuntimeError):  # Another thread is importing.
        last = next(reversed(sys.modules.values()))
    names = _own_names(folder, len(sys.modules), last if type(last) is type(sys) else id(last))
    return {name: sys.modules[name] for name in names if _is_own(name, sys.modules.get(name), folder)}


@functools.lru_cache(maxsize=1)
def _own_names(folder: str, count: int, last: object) -> list[str]:
    """Search all modules, but only after an import, which changes their `count` or the `last` of them.

    After a checkpoint the search takes milliseconds, since the system copies each page of memory that it touches.
    """
    return [name for name, module in list(sys.modules.items()) if _is_own(name, module, folder)]


def _is_own(name: str, module: object, folder: str) -> bool:
    # `getattr` would make a lazy module import its contents.
    path = str(vars(module).get("__file__")) if type(module) is type(sys) else ""
    return path.startswith(folder) and path.endswith(".py") and not _is_installed(name, path)


def _is_installed(name: str, path: str) -> bool:
    """Whether a module in the working folder is part of a virtual environment, of Python or of langcode."""
    is_python = "-packages" in path or path.startswith(os.path.dirname(os.__file__))
    return is_python or name.partition(".")[0] in ("__main__", "langcode")
