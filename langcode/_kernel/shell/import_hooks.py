"""Runs a function on a module as soon as a cell imports it, so that we never import a heavy library ourselves."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


class _HookFinder:
    """An entry for `sys.meta_path` that makes a module's own loader call an action after running the module."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[Any], object]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if (action := self.actions.pop(name, None)) is None:
            return None
        try:  # While the action is removed, this search passes over us and finds the real loader.
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.actions[name] = action
        # A loader that is a class, as for built-in modules, is shared with other modules and must not be patched.
        if spec is not None and spec.loader is not None and not isinstance(spec.loader, type):
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                if module.__name__ == name and self.actions.pop(name, None):
                    _run_action(action, module)

            spec.loader.exec_module = execute_and_act
        return spec


_finder = _HookFinder()


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the named module once it is imported, or now if it already is.

    A module has at most one waiting action, so this replaces an earlier one. Errors in the action are ignored.
    """
    if sys.modules.get(name) is not None:
        _run_action(action, sys.modules[name])
        return
    _finder.actions[name] = action
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _run_action(action: Callable[[Any], object], module: Any) -> None:
    # The import must succeed even if the action does not suit this version.
    with contextlib.suppress(Exception):
        action(module)
