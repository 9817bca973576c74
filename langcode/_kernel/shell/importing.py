"""Acting on a module as soon as it has been imported, without importing it."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


class _Finder:
    def __init__(self) -> None:
        self.actions: dict[str, Callable[[Any], object]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if (action := self.actions.pop(name, None)) is None:
            return None
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.actions[name] = action
        # A loader that is a class serves other modules too.
        if spec is not None and spec.loader is not None and not isinstance(spec.loader, type):
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                if module.__name__ == name and self.actions.pop(name, None):
                    _act(action, module)

            spec.loader.exec_module = execute_and_act
        return spec


_finder = _Finder()


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the module, now if it is loaded. It takes the place of one that is still waiting."""
    if sys.modules.get(name) is not None:
        _act(action, sys.modules[name])
        return
    _finder.actions[name] = action
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _act(action: Callable[[Any], object], module: Any) -> None:
    with contextlib.suppress(Exception):  # Another version of the library must still be importable.
        action(module)
