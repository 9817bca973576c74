"""Reads and restores the settings of the kernel's process, which are in no variable.

- `read` and `write` handle the environment variables, `sys.path`, and the options of common libraries. Each
  library's settings are read as a flat dictionary, and only the entries that differ are written. `pack` and
  `unpack` take them to another kernel. Only checkpoints have these, since the environment may hold secrets.
- `capture_basics` and `capture_generators` handle the working folder, imports and random state. Saved states have
  these too, so the keys are a stored format.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import random
import re
import sys
import types
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..introspection import get_shell, is_a, portable_path, user_variables

Values = dict[Any, Any]
Settings = dict[str, Values]
"""Each library's settings, by the name of its module."""

_KERNEL_VARIABLES = re.compile(r"(JPY|IPY|KERNEL|LANGCODE)_.*")
"""Environment variables that identify a kernel or its child processes. They are never taken from another kernel."""
_MATPLOTLIB_BACKEND = ("backend", "backend_fallback", "interactive")
"""Settings that are left alone, because matplotlib sets them itself when it draws its first figure."""
_DECIMAL_SETTINGS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_LIST_SETTINGS = ("path", "filters")
_ABSENT = object()
_GENERATORS = {"numpy.random": ("get_state", "set_state"), "torch": ("get_rng_state", "set_rng_state")}


def _read_pandas(pandas: Any) -> Values:
    """Read pandas' options directly, since `get_option` would warn about the deprecated ones."""
    values, pending = {}, [("", pandas.options.d)]
    while pending:
        prefix, options = pending.pop()
        for name, value in options.items():
            if isinstance(value, dict):
                pending.append((f"{prefix}{name}.", value))
            else:
                values[prefix + name] = value
    return values


def _read_matplotlib(matplotlib: Any) -> Values:
    return {name: value for name, value in dict.items(matplotlib.rcParams) if name not in _MATPLOTLIB_BACKEND}


def _read_numpy(numpy: Any) -> Values:
    printing = {name: value for name, value in numpy.get_printoptions().items() if name != "override_repr"}
    return {"printing": printing, "errors": numpy.geterr()}


def _write_numpy(numpy: Any, name: str, value: Any) -> None:
    (numpy.set_printoptions if name == "printing" else numpy.seterr)(**value)


def _read_decimal(decimal: Any) -> Values:
    context = decimal.getcontext()
    return {"traps": dict(context.traps), **{name: getattr(context, name) for name in _DECIMAL_SETTINGS}}


def _write_environ(module: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        del os.environ[name]
    else:
        os.environ[name] = value


def _write_path(module: Any, name: str, entries: list[str]) -> None:
    sys.path[:] = entries


def _write_filters(warnings: Any, name: str, filters: list[Any]) -> None:
    warnings.resetwarnings()  # This also makes modules forget which warnings they have shown.
    warnings.filters[:] = filters


def _read_logging(logging: Any) -> Values:
    loggers = {**logging.root.manager.loggerDict, "": logging.root}
    return {
        name: (logger.level, list(logger.handlers))
        for name, logger in loggers.items()
        if getattr(logger, "level", 0) or getattr(logger, "handlers", ())
    }


def _write_logging(logging: Any, name: str, value: Any) -> None:
    logger = logging.getLogger(name)
    level, logger.handlers[:] = (logging.NOTSET, []) if value is _ABSENT else value
    logger.setLevel(level)


_READERS_AND_WRITERS: dict[str, tuple[Callable[[Any], Values], Callable[[Any, Any, Any], object]]] = {
    "os": (lambda _: dict(os.environ), _write_environ),
    "sys": (lambda _: {"path": list(sys.path)}, _write_path),
    "warnings": (lambda module: {"filters": list(module.filters)}, _write_filters),
    "logging": (_read_logging, _write_logging),
    "decimal": (_read_decimal, lambda module, name, value: setattr(module.getcontext(), name, value)),
    "numpy": (_read_numpy, _write_numpy),
    "pandas": (_read_pandas, lambda module, name, value: module.set_option(name, value)),
    "matplotlib": (_read_matplotlib, lambda module, name, value: module.rcParams.update({name: value})),
    "sklearn": (lambda module: module.get_config(), lambda module, name, to: module.set_config(**{name: to})),
    "polars": (lambda module: {"Config": module.Config.save()}, lambda module, _, to: module.Config.load(to)),
}
_HAS_REMOVABLE_ENTRIES = ("os", "logging")
_NOT_PORTABLE = ("sys", "logging")
"""Not sent to another kernel, which has its own installation on `sys.path` and its own streams for logging."""


def read(known: Settings | None = None) -> Settings:
    """Return the settings of the libraries that have been imported, apart from the libraries in `known`."""
    settings = {}
    for library, (read_values, _) in _READERS_AND_WRITERS.items():
        if library in sys.modules and library not in (known or {}):
            # The library is still being imported, or is of a version that we cannot read.
            with contextlib.suppress(Exception):
                settings[library] = read_values(sys.modules[library])
    return settings


def write(settings: Settings) -> list[str]:
    """Apply settings to the libraries that have been imported. Returns the names of any that could not be set."""
    failed = []
    for library, present in read().items():
        for name, value in _differences(present, settings.get(library, present)).items():
            if value is not _ABSENT or library in _HAS_REMOVABLE_ENTRIES:
                try:
                    _READERS_AND_WRITERS[library][1](sys.modules[library], name, value)
                except Exception:
                    failed.append(f"{name} of {library}")
    return failed


def carry_over(before: Settings, after: Settings, targets: list[Settings]) -> None:
    """Apply the changes between `before` and `after` to each of the `targets` too."""
    for library in before.keys() & after.keys():
        for name, value in _differences(before[library], after[library]).items():
            for values in (target[library] for target in targets if library in target):
                if value is _ABSENT:
                    values.pop(name, None)
                elif name in _LIST_SETTINGS and isinstance(value, list):
                    added = [each for each in value if each not in (*before[library][name], *values[name])]
                    values[name] = added + values[name]
                else:
                    values[name] = value


def pack(settings: Settings) -> dict[str, dict[str, bytes]]:
    """Pickle settings for another kernel. Each value is pickled alone, since unpickling it may import its library."""
    packed: dict[str, dict[str, bytes]] = {}
    for library in (each for each in settings if each not in _NOT_PORTABLE):
        packed[library] = {}
        for name, value in settings[library].items():
            try:
                packed[library][name] = pickle.dumps(value)
            except Exception:  # A lambda, for example. `unpack` then reports the setting as lost.
                packed[library][name] = b""
    return packed


def unpack(packed: dict[str, dict[str, bytes]]) -> list[str]:
    """Apply the settings that another kernel packed. Returns the names of any that could not be set."""
    settings: Settings = {library: {} for library in packed if library in sys.modules}
    failed = []
    for library, values in settings.items():
        for name, pickled in packed[library].items():
            try:
                values[name] = pickle.loads(pickled)
            except Exception:
                failed.append(f"{name} of {library}")
    theirs = {name: value for name, value in settings["os"].items() if not _KERNEL_VARIABLES.fullmatch(name)}
    ours = {name: value for name, value in os.environ.items() if _KERNEL_VARIABLES.fullmatch(name)}
    return failed + write({**settings, "os": {**theirs, **ours}})


def _differences(old: Values, new: Values) -> Values:
    names = dict.fromkeys([*new, *old])
    pairs = {name: (old.get(name, _ABSENT), new.get(name, _ABSENT)) for name in names}
    return {name: value for name, (was, value) in pairs.items() if not _is_same(was, value)}


def _is_same(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other)
    except Exception:  # Comparing arrays gives no single truth value.
        return False


def capture_basics(root: str) -> dict[str, Any]:
    """Return the working folder, the additions to `sys.path`, the imported submodules and the state of `random`.

    Paths inside `root`, the session's folder, are made relative to it.
    """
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
        # `import xml.dom` binds only `xml`, so restoring that variable would not import the submodule.
        "modules": [name for name in list(sys.modules) if name.startswith(packages) and "._" not in name],
        "random": random.getstate(),
    }


def capture_generators() -> dict[str, Any]:
    """Return the random state of NumPy and PyTorch, if they are imported. Unpickling the result imports them."""
    states = {}
    for module, (getter, _) in _GENERATORS.items():
        with contextlib.suppress(Exception):
            states[module] = getattr(sys.modules[module], getter)()
    return states


def prepare_for_imports(state: dict[str, Any], root: str) -> None:
    """Restore the working folder, `sys.path` and submodules, which unpickling the variables may need.

    A folder or a module that this kernel lacks is skipped.
    """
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
    """Whether the working folder is the one that `capture_basics` recorded."""
    try:
        return os.path.samefile(os.curdir, os.path.join(root, state["folder"]))
    except OSError:
        return False


def set_generators(state: dict[str, Any], generators: dict[str, Any]) -> None:
    """Restore the random state. Call this last, since imports and unpickling may draw random numbers."""
    random.setstate(state["random"])
    for module, value in generators.items():
        getattr(import_module(module), _GENERATORS[module][1])(value)
