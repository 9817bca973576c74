"""The first step of a restore: ending and closing what has been started and opened since the copy.

It comes before the files go back, since a process or a file object could write to them afterwards.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import re
import sys
from typing import Any

from ..databases import duckdb
from ..files.descriptors import Descriptor, open_for_writing
from . import open_files
from .clients import Lineage
from .closing_databases import HAS_DESCRIPTORS, close_new, descriptors_of, detach_new
from .connections import handles_in
from .groups import held_by_last_error
from .variables import find_inside, get_shell, is_a, library_class, user_variables
from .watching import Held, kernel_watch


def let_go(copy: str, root: str | None, lineage: Lineage, is_attached: bool) -> dict[str, list[str]]:
    """Returns the real paths of the `plain` files and the `databases` that stay open for writing."""
    watch = kernel_watch()
    watch.listen(root)
    watch.clients.check(lineage, is_attached)
    held = watch.held.get(copy)
    descriptors = open_files.flush_all()
    if held is None:  # The copy is from another kernel, so none of the variables here will stay.
        if descriptors or not HAS_DESCRIPTORS:
            close_new(handles_in(list(user_variables(get_shell().user_ns).values())), None, descriptors)
        if open_files.writers(descriptors):
            _drop_variables({})
        return {"plain": [], "databases": []}
    others = [each for each in watch.held.values() if each is not held]
    for pid, name in held.background.end_new_processes(list(held.values.values())).items():
        for other in others:
            if pid in other.background.pids:
                other.ended.append(name)
    databases = detach_new(held.connections) if held.connections else []
    opened = descriptors - held.descriptors
    if opened or not HAS_DESCRIPTORS or (held.connections and held.connections.databases):
        _close_new_databases(held, others, opened)
    _close_new_files(held, others)
    files = [open_files.find(each, watch.root) for each in held.files]
    files += [handler.stream for handler in _log_handlers() if "a" in handler.mode]
    paths = {open_files.path_of(file) for file in files if file is not None and file.writable()}
    return {"plain": sorted(filter(None, paths)), "databases": databases}


def left_open(held: Held) -> list[str]:
    """The files that have been opened for writing since the copy, and that could not be closed."""
    numbers = sorted(number for number, _, _ in held.unclosed & open_for_writing())
    links = {number: f"/proc/self/fd/{number}" for number in numbers}
    return [
        os.path.realpath(link) if os.path.exists(link) else f"descriptor {n}" for n, link in links.items()
    ]


def _close_new_databases(held: Held, others: list[Held], opened: set[Descriptor]) -> None:
    shell, reached = get_shell(), held.reached()
    variables = user_variables(shell.user_ns).items()
    values = [value for name, value in variables if name in reached or held.ids.get(name) != id(value)]
    values += [list(other.connections.handles.values()) for other in others if other.connections]
    values += [list(shell.history_manager.output_hist.values()), held_by_last_error()]
    values += [list(vars(module).values()) for module in kernel_watch().own_modules().values()]
    if closed := close_new(handles_in([values, duckdb.default_connection()]), held.connections, opened):
        for other in others:
            other.values = {
                name: value
                for name, value in other.values.items()
                if closed.isdisjoint(map(id, handles_in(value))) and not _has_dead_relation(value)
            }


def _has_dead_relation(value: Any) -> bool:
    """A DuckDB relation does not tell which connection it is of."""
    try:
        for relation in find_inside([value], library_class("duckdb", "DuckDBPyRelation")):
            relation.limit(0)
    except Exception:
        return True
    return False


def _close_new_files(held: Held, others: list[Held]) -> None:
    """An object such as a `ZipFile` gets the chance to finish its file, before that is closed beneath it."""

    databases = (
        [path for each in held.connections.databases for path in each.paths] if held.connections else []
    )
    databases.append(str(get_shell().history_manager.hist_file))

    def new() -> set[Descriptor]:
        opened = open_for_writing() - held.descriptors
        return opened - descriptors_of(databases, opened)  # A database that stays opens journals as it needs.

    if writers := set(map(id, open_files.writers(new()))):
        for other in others:
            other.values = {
                name: value
                for name, value in other.values.items()
                if writers.isdisjoint(map(id, find_inside([value], io.IOBase.__base__)))
            }
        _drop_variables(held.ids)
        _close(open_files.writers(new()))
    if sys.platform != "win32" and new():  # Compiled code has it, and closes it when its object goes.
        _drop_variables(held.ids)
        _forget_results()
        kept = set(map(id, held.values.values()))
        for other in others if new() else ():
            other.values = {name: value for name, value in other.values.items() if id(value) in kept}
            gc.collect()
        held.unclosed |= new()


def _close(files: list[Any]) -> None:
    for handler in _log_handlers():
        if any(handler.stream is file for file in files):
            handler.stream, handler.mode = None, "a"  # It opens its file again if it is ever used.
    for file in files:
        with contextlib.suppress(Exception):
            file.close()


def _log_handlers() -> list[Any]:
    handlers = (each() for each in getattr(sys.modules.get("logging"), "_handlerList", ()))
    return [each for each in handlers if is_a(each, library_class("logging", "FileHandler"))]


def _drop_variables(kept: dict[str, int]) -> None:
    """Delete those that have been bound since the copy. The restore would replace them anyway."""
    namespace = get_shell().user_ns
    for name in [name for name, value in user_variables(namespace).items() if kept.get(name) != id(value)]:
        del namespace[name]


def _forget_results() -> None:
    """Drop `Out` and the last error's traceback."""
    shell = get_shell()
    with contextlib.suppress(Exception):
        shell.last_execution_result = None
        shell.displayhook.flush()
        for name in [name for name in shell.user_ns_hidden if re.fullmatch(r"_{1,3}|_\d+", name)]:
            shell.user_ns_hidden[name] = None
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    gc.collect()
