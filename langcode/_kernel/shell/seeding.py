"""Gives a forked session random numbers that differ from those of the session that it was forked from."""

from __future__ import annotations

import contextlib
import hashlib
import random
from typing import Any

from ..introspection import find_inside, is_a, library_class, user_variables
from .import_hooks import when_imported


def reseed(namespace: dict[str, Any], seed: int) -> None:
    """Seed `random`, NumPy, PyTorch, and each random generator that is found in the variables.

    A library that is not imported yet is seeded when it is.
    """
    legacy = library_class("numpy.random", "RandomState")
    kinds = (
        random.Random,
        legacy,
        library_class("numpy.random", "BitGenerator"),
        library_class("torch", "Generator"),
    )
    for generator in find_inside(user_variables(namespace).values(), kinds):
        with contextlib.suppress(Exception):  # A user's subclass may raise anything.
            if is_a(generator, legacy):
                # The search also finds the bit generator inside a RandomState, and that gets the new seed.
                # Here we only drop the normal variate that the RandomState has cached.
                generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})
            else:
                _reseed_generator(generator, seed)
    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed))
    when_imported("torch", lambda module: module.manual_seed(seed))


def _reseed_generator(generator: Any, seed: int) -> None:
    """Seed a generator from `seed` and its own state, so that two generators do not give the same numbers."""
    if is_a(generator, random.Random):
        generator.seed(_mix(seed, generator.getrandbits(128)))
    elif is_a(generator, library_class("torch", "Generator")):
        generator.manual_seed(_mix(seed, generator.get_state().tolist()))
    else:
        # A NumPy bit generator. If we only set its `state`, `spawn` would give the same children in every fork.
        generator.__init__(_mix(seed, generator.random_raw(4).tolist()))


def _mix(seed: int, state: object) -> int:
    return int.from_bytes(hashlib.sha256(repr((seed, state)).encode()).digest()[:8], "little")
