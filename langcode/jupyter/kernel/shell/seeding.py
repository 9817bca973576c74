"""Giving a fork random numbers of its own."""

from __future__ import annotations

import importlib.util
import random
import sys
from typing import Any

_SEEDERS = {"numpy.random": "seed", "torch": "manual_seed"}


def reseed(namespace: object, seed: int) -> None:
    """Seed `random`, and NumPy and PyTorch now or when they are imported."""
    random.seed(seed)
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _SeedOnImport)]
    pending = set(_SEEDERS) - set(sys.modules)
    for name in set(_SEEDERS) - pending:
        getattr(sys.modules[name], _SEEDERS[name])(seed)
    sys.meta_path.insert(0, _SeedOnImport(pending, seed))


class _SeedOnImport:
    def __init__(self, pending: set[str], seed: int) -> None:
        self._pending, self._seed = pending, seed

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self._pending:
            return None
        self._pending.remove(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._pending.add(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_seed(module: Any) -> None:
                execute(module)
                getattr(module, _SEEDERS[name])(self._seed)

            spec.loader.exec_module = execute_and_seed
        return spec
