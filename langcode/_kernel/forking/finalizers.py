"""Objects that delete a file or folder when they are collected, as `tempfile.TemporaryDirectory` does.

After a fork there are two such objects for one folder, and either would delete it from under the other. So
both keep theirs for good, and the folder goes when the last related kernel runs its exit handlers.
"""

from __future__ import annotations

import os
import weakref
from pathlib import PurePath
from typing import Any

_kept: dict[Any, object] = {}


def keep_owners_of_paths() -> None:
    """Keep alive each object that has a finalizer with an existing path among its arguments."""
    registry = weakref.finalize._registry  # type: ignore[attr-defined]
    for finalizer in _kept.keys() - registry.keys():  # It has been called, or detached.
        del _kept[finalizer]
    for finalizer, call in list(registry.items()):
        if finalizer not in _kept:
            arguments = [*call.args, *(call.kwargs or {}).values(), getattr(call.func, "__self__", None)]
            if any(map(_is_existing_path, arguments)):
                _kept[finalizer] = call.weakref()


def _is_existing_path(value: Any) -> bool:
    return issubclass(type(value), (str, bytes, PurePath)) and os.path.lexists(value)
