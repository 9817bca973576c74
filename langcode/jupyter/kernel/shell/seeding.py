"""Giving a fork random numbers of its own."""

from __future__ import annotations

import random

from .importing import when_imported


def reseed(namespace: object, seed: int) -> None:
    """Seed `random`, and NumPy and PyTorch now or when they are imported."""
    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed))
    when_imported("torch", lambda module: module.manual_seed(seed))
