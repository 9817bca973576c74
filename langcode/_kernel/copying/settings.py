"""Settings of the whole process that cells commonly change: the environment, and libraries' options.

Each kind of setting is read as a flat dictionary, and is written one changed entry at a time.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any

Values = dict[Any, Any]
Settings = dict[str, Values]
"""By the module that they belong to."""

_OF_THE_KERNEL = re.compile(r"(JPY|IPY|KERNEL|LANGCODE)_.*")
"""Environment variables by which a kernel, or the processes that it starts, are told from another's."""
_OF_THE_BACKEND = ("backend", "backend_fallback", "interactive")
"""matplotlib sets these itself when it draws its first figure."""
_DECIMAL = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_LISTS = ("path", "filters")
_ABSENT = object()


def _read_pandas(pandas: Any) -> Values:
    """Through `get_option`, a deprecated option would warn."""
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
    return {name: value for name, value in dict.items(matplotlib.rcParams) if name not in _OF_THE_BACKEND}


def _read_numpy(numpy: Any) -> Values:
    printing = {name: value for name, value in numpy.get_printoptions().items() if name != "override_repr"}
    return {"printing": printing, "errors": numpy.geterr()}


def _write_numpy(numpy: Any, name: str, value: Any) -> None:
    (numpy.set_printoptions if name == "printing" else numpy.seterr)(**value)


def _read_decimal(decimal: Any) -> Values:
    context = decimal.getcontext()
    return {"traps": dict(context.traps), **{name: getattr(context, name) for name in _DECIMAL}}


def _write_environ(module: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        del os.environ[name]
    else:
        os.environ[name] = value


def _write_path(module: Any, name: str, entries: list[str]) -> None:
    sys.path[:] = entries


def _write_filters(warnings: Any, name: str, filters: list[Any]) -> None:
    warnings.resetwarnings()  # It also makes modules forget which warnings they have shown.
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


_KINDS: dict[str, tuple[Callable[[Any], Values], Callable[[Any, Any, Any], object]]] = {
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
"""Another kernel has its own installation on its path, and its own streams behind its handlers."""


def read(known: Settings | None = None) -> Settings:
    """The settings of the libraries that are loaded, leaving out the libraries in `known`."""
    settings = {}
    for library, (read_values, _) in _KINDS.items():
        if library in sys.modules and library not in (known or {}):
            with contextlib.suppress(Exception):  # Another version of it, or one that is still loading.
                settings[library] = read_values(sys.modules[library])
    return settings


def write(settings: Settings) -> list[str]:
    """Make the settings of the loaded libraries these. Returns the names of any that could not be set."""
    failed = []
    for library, present in read().items():
        for name, value in _differences(present, settings.get(library, present)).items():
            if value is not _ABSENT or library in _HAS_REMOVABLE_ENTRIES:
                try:
                    _KINDS[library][1](sys.modules[library], name, value)
                except Exception:
                    failed.append(f"{name} of {library}")
    return failed


def carry_over(before: Settings, after: Settings, targets: list[Settings]) -> None:
    """Make the changes that lead from `before` to `after` in each of the targets too."""
    for library in before.keys() & after.keys():
        for name, value in _differences(before[library], after[library]).items():
            for values in (target[library] for target in targets if library in target):
                if value is _ABSENT:
                    values.pop(name, None)
                elif name in _LISTS and isinstance(value, list):
                    added = [each for each in value if each not in (*before[library][name], *values[name])]
                    values[name] = added + values[name]
                else:
                    values[name] = value


def pack(settings: Settings) -> dict[str, dict[str, bytes]]:
    """For another kernel. Each value is pickled apart, since unpickling one may import its library."""
    packed: dict[str, dict[str, bytes]] = {}
    for library in (each for each in settings if each not in _NOT_PORTABLE):
        packed[library] = {}
        for name, value in settings[library].items():
            try:
                packed[library][name] = pickle.dumps(value)
            except Exception:  # Such as a lambda. `unpack` then names the setting.
                packed[library][name] = b""
    return packed


def unpack(packed: dict[str, dict[str, bytes]]) -> list[str]:
    """Take over another kernel's settings. Returns the names of any that could not be set."""
    settings: Settings = {library: {} for library in packed if library in sys.modules}
    failed = []
    for library, values in settings.items():
        for name, pickled in packed[library].items():
            try:
                values[name] = pickle.loads(pickled)
            except Exception:
                failed.append(f"{name} of {library}")
    theirs = {name: value for name, value in settings["os"].items() if not _OF_THE_KERNEL.fullmatch(name)}
    ours = {name: value for name, value in os.environ.items() if _OF_THE_KERNEL.fullmatch(name)}
    return failed + write({**settings, "os": {**theirs, **ours}})


def _differences(old: Values, new: Values) -> Values:
    names = dict.fromkeys([*new, *old])
    pairs = {name: (old.get(name, _ABSENT), new.get(name, _ABSENT)) for name in names}
    return {name: value for name, (was, value) in pairs.items() if not _is_same(was, value)}


def _is_same(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other)
    except Exception:  # An array.
        return False
