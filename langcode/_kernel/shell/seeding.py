"""Giving a fork random numbers of its own."""

from __future__ import annotations

import contextlib
import hashlib
import random
from typing import Any

from ..copying.variables import find_inside, is_a, library_class, user_variables
from .importing import when_imported


def reseed(namespace: dict[str, Any], seed: int) -> None:
    """Seed the generators that variables hold, `random`, and NumPy and PyTorch now or when they are imported."""
    legacy = library_class("numpy.random", "RandomState")
    kinds = (
        random.Random,
        legacy,
        library_class("numpy.random", "BitGenerator"),
        library_class("torch", "Generator"),
    )
    for generator in find_inside(user_variables(namespace).values(), kinds):
        with contextlib.suppress(Exception):  # A subclass can break anything.
            if is_a(generator, legacy):  # Its bit generator is found too, but it keeps one number ready.
                generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})
            else:
                _reseed_generator(generator, seed)
    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed))
    when_imported("torch", lambda module: module.manual_seed(seed))


def _reseed_generator(generator: Any, seed: int) -> None:
    """The new seed depends on the generator's own state, so two generators do not end up with one stream."""
    if is_a(generator, random.Random):
        generator.seed(_mix(seed, generator.getrandbits(128)))
    elif is_a(generator, library_class("torch", "Generator")):
        generator.manual_seed(_mix(seed, generator.get_state().tolist()))
    else:  # Setting its `state` would leave the children that `spawn` makes the same in every fork.
        generator.__init__(_mix(seed, generator.random_raw(4).tolist()))


def _mix(seed: int, state: object) -> int:
    return int.from_bytes(hashlib.sha256(repr((seed, state)).encode()).digest()[:8], "little")
