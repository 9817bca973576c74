"""The same source gives the same prints, values and exceptions as under CPython."""

import contextlib
import sys
import textwrap

import pytest

from langcode.autograms import Autogram, read_autogram
from langcode.errors import AutogramError
from tests.autograms.programs import PAUSE, Writer, as_autogram, through_json, under_cpython

# From Python 3.14, leaving a `finally` block early gives a warning, and still works.
pytestmark = pytest.mark.filterwarnings("ignore:.* in a 'finally' block:SyntaxWarning")


def seeds(first, count):
    """A third of them run in `make test`, and the rest in `make test-slow`."""
    return [pytest.param(first + n, marks=pytest.mark.slow if n % 3 else ()) for n in range(count)]


@pytest.mark.parametrize("seed", seeds(0, 60))
def test_generated_program(seed):
    source = Writer(seed).program()
    assert as_autogram(source) == under_cpython(source), source


@pytest.mark.parametrize("seed", seeds(1000, 30))
def test_generated_program_saved_and_loaded_at_every_pause(seed):
    source = Writer(seed, pauses=True).program()
    assert as_autogram(source, through_json) == under_cpython(source), source


@pytest.mark.parametrize("seed", seeds(2000, 30))
def test_generated_program_whose_every_turn_first_fails(seed):
    class Refused(list):
        """Fails the turn as it reaches its next pause, after it has done all its work."""

        def __str__(self):
            if self:
                raise SystemError
            return ""

    refused = Refused()

    def fail_once(memory, autogram):
        if not memory.finished:
            refused.append(True)
            # On a copy first, since the last turn reaches no pause and a handler may catch the failure.
            with contextlib.redirect_stdout(None):
                try:
                    autogram.reply("", through_json(memory, autogram))
                except AutogramError:
                    with pytest.raises(AutogramError):
                        autogram.reply("", memory)
            refused.clear()
        return memory

    source = Writer(seed, pauses=True).program().replace("'pause'", "'$refused'")
    source = source.replace("except Exception", "except (ArithmeticError, LookupError, TypeError, NameError)")
    assert as_autogram(source, fail_once, python_modules={"refused": refused}) == under_cpython(source), (
        source
    )


CASES = {
    "elif without else, and loops in a row": """
        for a in range(3):
            if a == 0: print("zero")
            elif a == 1: print("one")
        for b in "xy": print(b)
        else: print("done")
    """,
    "an else that opens with an if": """
        a = 2
        if a == 1: print(1)
        else:
            if a == 2: print(2)
            print("after")
    """,
    "sixty branches": "for a in (0, 24, 25, 26, 59, 60):\n if a == 0: print(0)\n"
    + "".join(f" elif a == {n}: print({n})\n" for n in range(1, 60)),
    "precedence in an augmented assignment": "a = 10\na -= 2 + 3\na *= 1 + 1\na **= 2\na <<= 1",
    "names of dict methods and built-ins": """
        items, values, keys, next, iter, isinstance = 1, 2, 3, 4, 5, 6
        for a in [items, values, keys, next, iter]: print(a)
    """,
    "dollars and backslashes": r"""
        price = 3
        print("$price", '\\$price', "?{$price}", f"${price}", r"\$\d", b"$price", "$ 5")  # $price
        def f(sign="$price"): return sign + "$price"
        if "$price" != "3": print(f())
    """,
    "comprehensions see variables and do not leak": """
        def f(n):
            k = 5
            return [k * n for _ in range(2)], [g(k) + n for k in range(2)], {g(j) for j in [1, 1]}, k
        def g(n): return n + 1
        print(f(2), [[g(j) * k for j in range(k)] for k in range(3)])
    """,
    "parameters of every kind": """
        def f(a, /, b: int = 2, *c, d, e=5, **g) -> tuple: return a, b, c, d, e, g
        print(f(1, d=4), f(1, 2, 3, d=4, a=7), f(*"ab", **{"d": 0}))
        f(1)
    """,
    "a default is evaluated once, at the def": """
        n = 1
        def f(x=n, seen=[]):
            seen.append(x)
            return seen
        n = 2
        f(); print(f())
    """,
    "a local is not the global of its name": """
        a = 1
        def f():
            print(a)
            return
            a = 2
        f()
    """,
    "closures": f"""
        def counter(step):
            count = 0
            def bump():
                nonlocal count
                count += step
                return count
            return bump
        def adder(n):
            def outer(m):
                def inner():
                    nonlocal m
                    m += n
                    return m
                return inner
            return outer(10)
        one, two, late = counter(1), adder(2), [lambda: k for k in range(3)]
        print(one(), two())
        {PAUSE}
        print(one(), two(), [each() for each in late])
    """,
    "classes": f"""
        from __future__ import annotations
        import enum
        from dataclasses import dataclass, field
        from typing import NamedTuple
        START = 1
        def double(n): return 2 * n
        class Colour(enum.Enum):
            RED = START
        class Point(NamedTuple):
            x: int
            y: Later = 0
        @dataclass
        class Shape:
            corners: list[Point] = field(default_factory=list)
            count = START
            def area(self): return double(len(self.corners))
        class Square(Shape):
            __slots__ = ("colour",)
            def area(self): return super().area() + START
        class Odd(ValueError): pass
        box = Square([Point(1)])
        box.colour, Shape.count, area, error = Colour.RED, 7, box.area, Odd("x")
        START = 100
        {PAUSE}
        print(box, area(), box.colour is Colour.RED, box.count, Colour.RED.value, isinstance(box, Shape))
        raise error
    """,
    "generators and decorators stay plain Python": f"""
        import functools
        def squares(n):
            yield from (k * k for k in range(n))
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        for a in squares(3): print(a)
        {PAUSE}
        print(fib(60))
    """,
    "imports": f"""
        import os.path, json as j
        from collections import Counter
        from string import *
        def f(text):
            from textwrap import shorten
            {PAUSE}
            return shorten(text, 9)
        try: import no_such_module
        except ImportError as error: print(error)
        print(os.path.join("a", f("b c d e f g")), j.dumps(Counter("aa")), capwords(digits))
    """,
    "a list that grows under its loop": f"""
        xs = [1]
        for a in xs:
            {PAUSE}
            if a < 4: xs.append(a + 1)
    """,
    "a handler is a real one": f"""
        import sys
        def f(): raise KeyError("first")
        try:
            try: f()
            except KeyError:
                {PAUSE}
                print(sys.exc_info()[0])
                raise ValueError("second")
        except ValueError as error: print(repr(error.__context__))
        print(error)
    """,
    "finally has the last word": """
        def f():
            for a in range(3):
                try:
                    try: return [a]
                    finally: print("inner")
                finally:
                    if a < 2: continue
        def g():
            try: 1 / 0
            finally: return "swallowed"
        print(f(), g())
    """,
    "functions as values": """
        def twice(f, n): return f(f(n))
        def inc(n): return n + 1
        def shadow(inc): return inc(1)
        print(twice(inc, 0), list(map(inc, [1])), shadow(str), inc.__name__, sum(inc(k) for k in [1, 2]))
    """,
    "calls in targets, in order": """
        def say(n):
            print(n)
            return n
        d = {}
        d[say(1)], *d[say(2)] = say(3), say(4)
        d[say(5)] = d[say(6)] = say(7)
        for d[say(0)] in "ab": print(d)
        del d[say(5)], d[say(6)]
        raise ValueError(say(8)) from KeyError(say(9))
    """,
    "a global set by a walrus": """
        def f():
            global a
            while (a := a + 1) < 3: print(g())
        def g(): return a
        a = 0
        f()
    """,
}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    source = textwrap.dedent(CASES[name])
    expected = under_cpython(source)
    assert expected[0] or expected[2] != under_cpython("")[2] or expected[1]
    assert as_autogram(source) == expected
    assert as_autogram(source, through_json) == expected


@pytest.mark.skipif(sys.version_info < (3, 15), reason="The syntax is new in Python 3.15.")
def test_unpacking_in_comprehensions():
    source = (
        "def pair(n):\n    return {n: 0, -n: 1}\n"
        "print([*pair(n) for n in (1, 2)], {*pair(n) for n in (1, 2)}, {**pair(n) for n in (1, 2)})"
    )
    assert as_autogram(source) == under_cpython(source)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="The syntax is new in Python 3.14.")
def test_template_strings_run_unless_they_would_have_to_be_rewritten():
    start = "def same(x):\n    return x\nn = 1\n"
    source = start + "print(same(t'${n + 1!r:>3}'))"
    assert as_autogram(source) == under_cpython(source)
    for rewritten in ("t'{n} {same(2)}'", "[same(t'{n}') for n in (2, 3)]"):
        with pytest.raises(AutogramError, match="line 4: a t-string cannot"):
            read_autogram(start + rewritten)


def test_compiled_nodes_are_the_whole_program():
    source = Writer(7, pauses=True).program()
    compiled, by_hand = read_autogram(source), Autogram()
    for node in compiled.nodes.values():
        by_hand.add_node(**node.given())
    assert by_hand.nodes == compiled.nodes
    assert by_hand.reply()[1].to_json() == compiled.reply()[1].to_json()
