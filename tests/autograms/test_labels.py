"""The graph's labels say what the author wrote, however the compiler splits it up."""

import html
import re
from pathlib import Path

import pytest

from langcode.autograms import visualize_autogram
from tests.autograms.support import compiled

FUNCTION = "def f(*args, **kwargs):\n    return exec_node(action='chat', instruction='Well?')\n"


def labels(source):
    autogram, _ = compiled(FUNCTION + source)
    return [node.shown_as for node in autogram.nodes.values() if node.shown_as and node.lineno > 2]


@pytest.mark.parametrize(
    ("source", "branches"),
    [
        ("if vip or f(): pass", ["if vip", "if vip or f()"]),
        ("if vip and f(): pass", ["if vip", "if vip and f()"]),
        ("if not vip or f(): pass", ["if not vip", "if not vip or f()"]),
        ("if not (vip or f()): pass", ["if vip", "if not (vip or f())"]),
        ("if a or f() or b: pass", ["if a", "if f()", "if a or f() or b"]),
        ("if (a or f()) and b: pass", ["if a", "if a or f()", "if (a or f()) and b"]),
        ("if a: pass\nelif b or f(): pass", ["if b", "if b or f()"]),
        ("while not (done or f()): pass", ["if done", "while not (done or f())"]),
        ("x = 1 if not (a and f()) else 2", ["if a", "if not (a and f())"]),
        ("if (a if f() else b) > 1: pass", ["if f()", "if (a if f() else b) > 1"]),
        ("if 1 < f() < n: pass", ["if 1 < f()", "if 1 < f() < n"]),
        ("x = [n for n in y if n or f(n)]", ["if n", "if n or f(n)"]),
        ("assert a or f()", ["if a", "assert a or f()"]),
        ("def wait_while():\n    if f(): pass", ["if f()"]),
        ("def g():\n    global n\n    while (n := f()): pass", ["while (n := f())"]),
        ("match f():\n    case 1 if vip: pass", ["case 1 if vip"]),
    ],
)
def test_branches(source, branches):
    assert [each for each in labels(source) if re.match("(if|while|assert|case) ", each)] == branches


@pytest.mark.parametrize(
    "statement",
    [
        "x = (a + b) * f()",
        "x = (a or f()).upper()",
        "x = -(a if f() else b)",
        "x = f(not (a or f()))",
        "print(*items, **options, end=f())",
        "x = {**options, 'a': f()}",
        "print(f'{price:.2f} and {f()}')",
        "x = '$5' + a + f()",
    ],
)
def test_a_statement_keeps_its_meaning(statement):
    assert labels(statement)[-1] == statement


def test_the_true_side_of_an_or_skips_the_call(tmp_path):
    autogram, _ = compiled(FUNCTION + "if vip or f(): print('in')")
    by_label = {node.shown_as: node for node in autogram.nodes.values()}
    assert by_label["if vip"].transitions == by_label["f()"].transitions
    assert by_label["else"].transitions == (by_label["f()"].name,)
    page = html.unescape(Path(visualize_autogram(autogram, tmp_path / "graph")).read_text("utf-8"))
    assert "written as: if vip or f()" in page and "not vip" not in page
