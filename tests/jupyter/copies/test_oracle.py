"""Seeded random programs, in which a copy must always give what an exact fork gives."""

import random

import pytest

from langcode.jupyter import Jupyter
from tests.jupyter.workspace.conftest import run
from tests.support.processes import KERNEL_ENV

NAMES = [f"v{number}" for number in range(7)]

# It is a module, so that using it mentions no variable. `change` follows whatever leads on from a value.
TOOLS = '''
import threading, types
import numpy as np

kept = []

def change(value, n):
    for _ in range(20):
        if isinstance(value, np.ndarray):
            value[n % len(value)] = n
        elif isinstance(value, (types.FunctionType, types.MethodType)):
            value(n)
        elif isinstance(value, types.BuiltinFunctionType):
            value(n)
        elif isinstance(value, tuple):
            value = value[0]
            continue
        elif isinstance(value, list):
            if value and n % 3 and not isinstance(value[0], (int, types.FunctionType, types.MethodType)):
                value = value[0]
                continue
            value.append(n)
        elif isinstance(value, dict):
            value["n"] = n
        elif type(value).__name__ == "DataFrame":
            value.iloc[n % len(value), 0] = n
        else:
            value.n = n
        return

def in_thread(function, *arguments):
    go = threading.Event()
    thread = threading.Thread(target=lambda: (go.wait(), function(*arguments)))
    thread.start()
    kept.append(lambda: (go.set(), thread.join()))

def finish():
    while kept:
        kept.pop()()

def picture(namespace):
    """The variables' content, which objects are the same, and which arrays overlap."""
    seen, arrays = {}, []

    def draw(value):
        if isinstance(value, (int, str, types.NoneType)):
            return value
        if isinstance(value, tuple):
            return [draw(item) for item in value]
        if isinstance(value, (types.MethodType, types.BuiltinFunctionType)):
            return [value.__name__, draw(value.__self__)]
        if id(value) in seen:
            return f"object {seen[id(value)]}"
        seen[id(value)] = len(seen)
        if isinstance(value, np.ndarray):
            arrays.append(value)
            return [int(value @ np.arange(1, len(value) + 1)), [bool(np.shares_memory(value, a)) for a in arrays]]
        if isinstance(value, list):
            return [draw(item) for item in value]
        if isinstance(value, dict):
            return {key: draw(item) for key, item in value.items()}
        if isinstance(value, types.FunctionType):
            cells = [draw(cell.cell_contents) for cell in value.__closure__ or ()]
            return [value.__code__.co_names, value.__globals__ is namespace, draw(value.__defaults__), cells]
        if type(value).__name__ == "DataFrame":
            return value.to_dict("list")
        return [type(value) is namespace["Box"], draw(dict(sorted(vars(value).items()))), draw(value.shared)]

    return {name: draw(namespace[name]) for name in sorted(namespace) if name[0] == "v"}
'''

START = """
import numpy as np, pandas as pd, oracle_tools as tools
class Box:
    shared = []
    def __init__(self, item): self.item = item
    def put(self, n): self.shared.append(n)
def closing_over(item): return lambda n: tools.change(item, n)
""" + "\n".join(f"{name} = []" for name in NAMES)

# Each inner list is cells with a copy between them. A function changes only `safe`, lest calls go in circles.
STEPS = [
    ["{a} = [{n}]"],
    ["{a} = np.arange({size})"],
    ["{a} = pd.DataFrame({{'x': [1, 2, 3], 'd': [4, 5, 6]}})"],
    ["{a} = {b}"],
    ["{a} = [{b}]"],
    ["{a} = ({b}, {n})"],
    ["{a} = dict(item={b})"],
    ["{a} = Box({b})"],
    ["{a} = Box({b}).put"],
    ["{a} = {b}[::-2] if isinstance({b}, (np.ndarray, pd.DataFrame)) else {b}"],
    ["{a} = {b}.append if isinstance({b}, list) else {b}"],
    ["{a} = closing_over({b})"],
    ["def {a}(n, item={b}): tools.change(item, n)"],
    ["def {a}(n): callable({b}) or isinstance({b}, (list, tuple)) or tools.change({b}, n)"],
    ["def {a}(n): isinstance({b}, list) and {b}.append(n)"],
    *[["tools.change({a}, {n})"]] * 8,
    ["{a}", "tools.change(_, {n})"],
    ["tools.change(globals()['v' + '{a}'[1:]], {n})"],
    ["tools.kept.append(lambda: tools.change({a}, {n}))", "{b} = {b}", "tools.finish()"],
    ["tools.kept.append(__import__('functools').partial(tools.change, {a}, {n}))", "tools.finish()"],
    ["tools.in_thread(tools.change, {a}, {n})", "0", "tools.finish()"],
    ["tools.in_thread(lambda: tools.change({a}, {n}))", "tools.finish()"],
    ["tools.change({a}, {n}); (lambda held: 1 / 0)({b})"],
]


def picture(jupyter):
    return jupyter.evaluate("tools.picture(globals())")


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    (folder / "oracle_tools.py").write_text(TOOLS)
    with Jupyter.local(KERNEL_ENV, 60_000, cwd=folder) as subject:
        run(subject, "import pandas, oracle_tools")
        with subject.fork() as other:
            yield subject, other


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))])
def test_a_copy_is_what_a_fork_is(sessions, copier, seed):
    """The subject itself is never looked into, since that would count as mentioning every variable."""
    subject, other = sessions
    draw, history, program = random.Random(seed), [], []
    run(subject, "%reset -f")
    run(subject, START)
    for number in range(1, 61):
        values = dict(zip("ab", draw.sample(NAMES, 2), strict=True), n=number, size=draw.choice([5, 20_000]))
        for cell in draw.choice(STEPS):
            program.append(cell.format(**values))
            subject.run_cell(program[-1])
            copy = copier.take(subject)
        if number % 4 == 0:
            with subject.fork() as fork:
                history.append((copy, picture(fork)))
            assert copier.restore(other, copy) == {}
            assert picture(other) == history[-1][1], "\n".join(program)
        if number % 15 == 0:
            copy, expected = draw.choice(history)
            program.append("# restored")
            assert copier.restore(subject, copy) == {}
            with subject.fork() as fork:
                assert picture(fork) == expected, "\n".join(program)
