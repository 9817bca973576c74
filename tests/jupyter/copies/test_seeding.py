"""Each fork draws its own random numbers, also from the generators that variables hold."""

import ast
import random

import pytest

from langcode._kernel.introspection import find_inside
from tests.jupyter.workspace.conftest import run

GENERATORS = """
import random, types, numpy as np
rng, other, legacy = np.random.default_rng(), np.random.Generator(np.random.Philox(1)), np.random.RandomState(1)
legacy.normal()
box = types.SimpleNamespace(inside=[{'r': random.Random(1)}])
draw = (lambda hidden: lambda: hidden.random())(random.Random(2))
"""
DRAW = "[rng.random(), other.random(), legacy.normal(), box.inside[0]['r'].random(), draw(), rng.spawn(1)[0].random()]"


@pytest.mark.parametrize(
    "setup", ["", "import polars; polars.DataFrame({'a': [1]}).sum()"], ids=["fork", "copy"]
)
def test_generators_get_different_streams_that_a_seed_repeats(jupyter, setup):
    run(jupyter, GENERATORS + setup)
    first, again = ([each.text for each in jupyter.map([DRAW] * 2, seed=1)] for _ in range(2))
    assert first == again
    assert len({number for text in first for number in ast.literal_eval(text)}) == 12
    with jupyter.fork(exact=False, seed=5) as fork, fork.checkpoint(exact=False) as point:
        drawn = run(fork, DRAW)
        fork.restore(point)
        assert run(fork, DRAW) == drawn != run(jupyter, DRAW)


def test_a_generator_is_found_in_an_object_whose_class_cannot_be_hashed():
    class Comparable(type):
        def __eq__(cls, other):
            return cls is other

    class Box(metaclass=Comparable):
        pass

    box = Box()
    box.generator = random.Random()
    assert find_inside([box], random.Random) == [box.generator]
