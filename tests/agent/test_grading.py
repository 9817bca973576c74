import pytest

from langcode.agent import grade
from langcode.jupyter import Jupyter

DOUBLE = "def helper(x):\n    return x\n\ndef double(x):\n    return 7 if x == 3 else 2 * helper(x)"
TABLE = "import pandas as pd\ndf = pd.DataFrame({'net ': [1, 2], 'city': ['Oslo', 'Rome']}, [7, 8])\n"
CHECK = "def check(candidate):\n    n = 1\n    assert candidate(n) == 2\n    assert candidate(3) == 6\n"


@pytest.fixture(scope="module")
def with_pytest():
    """`grade` rolls it back, so tests can share it, and import pytest only once."""
    with Jupyter.local() as session:
        session.run_cell("__import__('pytest');")
        yield session


@pytest.mark.parametrize(
    "tests",
    [
        "assert double(1) == 2\nassert double(3) == 6, 'three'",
        "assert 2 == double(1)\nresult = double(3)\nassert 6 == result",
        "for x in (1, 2):\n    assert double(x) == 2 * x\nfor x in (2, 3):\n    assert double(x) == 2 * x",
        "def test_a():\n    assert double(1) == 2\ndef test_b():\n    assert double(3) == 6",
        "def test_a():\n    assert double(1) == 2\ndef test_b():\n    assert double(3) == 6\n"
        "test_a()\ntest_b()",
        "async def test_a():\n    assert double(1) == 2\nasync def test_b():\n    assert double(3) == 6",
        "class TestIt:\n    def test_a(self): assert double(1) == 2\n"
        "    def test_b(self): assert double(3) == 6",
        "def same(a, b):\n    assert a == b\nsame(double(1), 2)\nsame(double(3), 6)",
        "\n    assert double(1) == 2\n    assert double(3) == 6\n    ",
        CHECK,
        f"METADATA = {{}}\n{CHECK}\ncheck(double)",
        f"{CHECK}\nif __name__ == '__main__':\n    check(double)",
        "import pytest\nwith pytest.raises(TypeError):\n    double(None)\n"
        "@pytest.mark.parametrize('x, y', [(3, 6)])\ndef test_b(x, y):\n    assert double(x) == y",
    ],
)
def test_every_style_gives_a_result_for_each_test(with_pytest, tests):
    graded = grade(DOUBLE, tests, with_pytest)
    assert [test.status for test in graded.tests] == ["passed", "failed"]
    assert (graded.passed, graded.tests[1].actual, graded.tests[1].expected) == (False, "7", "6")


def test_unittest_files(jupyter):
    tests = """
import unittest
class Doubling(unittest.TestCase):
    def setUp(self): self.two = 2
    def test_a(self): self.assertEqual(double(1), self.two)
    def test_b(self): self.assertEqual(double(3), 6)
if __name__ == "__main__":
    unittest.main()
"""
    first, second = grade(DOUBLE, tests, jupyter).tests
    assert (first.name, first.passed, second.message) == ("Doubling.test_a", True, "AssertionError: 7 != 6")


def test_other_asserts_show_the_values_in_them(jupyter):
    assert "double(3) is 7" in grade(DOUBLE, "assert abs(double(3) - 6) < 1e-9", jupyter).tests[0].message


def test_nothing_is_computed_twice_and_the_tests_leave_no_names(jupyter):
    code = "calls = 0\nx = 'mine'\ndef bump():\n    global calls\n    calls += 1\n    return calls"
    graded = grade(code, "x = 0\nassert bump() == 5\nassert calls == 1", jupyter, roll_back=False)
    assert [test.passed for test in graded.tests] == [False, True]
    assert jupyter.run_cell("print(x)").text.strip() == "mine"


@pytest.mark.parametrize(
    ("body", "statuses"),
    [
        ("raise ValueError", ["error", "passed"]),
        ("exit(0)", ["error", "passed"]),
        ("raise KeyboardInterrupt", ["error", "passed"]),
        ("while True: pass", ["timeout", "passed"]),
        ("import os; os._exit(0)", ["error", "skipped"]),
    ],
)
def test_no_way_of_not_returning_passes(jupyter, body, statuses):
    code = f"def f(x):\n    if x:\n        {body}\n    return 0"
    graded = grade(code, "assert f(1) == 0\nassert f(0) == 0", jupyter, timeout=1500)
    assert [test.status for test in graded.tests] == statuses


def test_grading_leaves_a_given_kernel_as_it_was(jupyter):
    assert grade("x = 1", "assert x == 1", jupyter).passed
    assert jupyter.run_cell("x").error


def test_grading_in_a_kernel_of_its_own():
    assert grade("print(6 * 7)").result.text.strip() == "42"


@pytest.mark.parametrize(
    ("code", "hint"),
    [
        ("import colections", "similar names: collections"),
        ("import xml.etre", "etree"),
        ("from itertools import groupBy", "groupby"),
        ("import xml.dom.minidom\nfrom xml import CDATASection", "from xml.dom.minidom import CDATASection"),
        ("import xml.dom.minidom\nxml.CDATASection()", "from xml.dom.minidom import CDATASection"),
        ("import json\nloads('1')", "Add: from json import loads"),
        ("import os.path\ntimedelta(1)", "Add: from datetime import timedelta"),
        ("import pathlib\npathlib.read_text('a')", "It is a method of Path"),
        ("import fractions\nfractions.Fraction(text='1')", "class methods from_decimal, from_float"),
        ("import statistics\nstatistics.meen([1])", "The signature is mean(data)"),
        ("class A:\n    def area(self): ...\nA().aera()", "It has: area"),
        ("d = {'a': {'Total': 1}}\nd['a']['total']", "d['a'] has no 'total'. The closest is 'Total'"),
        ("import textwrap\ntextwrap.indent('a', by=' ')", "textwrap.indent(text, prefix, predicate=None)"),
        ("import pathlib\npathlib.Path('.').mkdir(exists=True)", "exist_ok=False"),
        ("import pandas as pd\ndf = pd.DataFrame({'n': [2]})\ndf + 'a'", "the columns 'n' (int64)"),
        ("d = {'Sales 2023': 1, 'sales_2024': 2}\nd['Sales 2024']", "The closest is 'sales_2024'"),
        ("import datetime\ndatetime(2024, 1, 1)", "a module. Call one of its members: datetime.datetime,"),
        (f"{TABLE}df['net']", "'net ' (this name ends with a space).\nAfter loading df, add: df.columns = "),
        (f"{TABLE}df.loc['7', 'city']", "The row labels of df are 7, 8 (int64).\nWrite 7, not '7'."),
        (f"{TABLE}df['net '].groupby('city').sum()", "df has 'city', so the code looked in something else"),
        (f"{TABLE}df.corr()", "The column 'city' is text"),
        ("total = 1\nprint(totl)", "similar names: total"),
        ("Names = List[str]", "from typing import List"),
        ("open('sales.csv', 'w').close()\nopen('Sale.csv')", "It has: sales.csv"),
        ("open('sales 2016.csv', 'w').close()\nopen('sales_2016.csv')", "write exactly 'sales 2016.csv'"),
        ("def f(xs, i):\n    return xs[i]\nf([1, 2], 2)", "i was 2"),
        (
            "import pandas as pd\ndf = pd.DataFrame({'Region': [1], 'n': [2]})\ndf.groupby('region').sum()",
            "df is a DataFrame with the columns 'Region', 'n'",
        ),
    ],
)
def test_the_kernel_says_what_is_really_there(jupyter, code, hint):
    assert hint in grade(code, jupyter=jupyter, roll_back=False).failure.hints


def test_a_key_with_another_number_is_not_offered_as_a_spelling(jupyter):
    hints = grade("d = {'Sales 2023': 1}\nd['Sales 2024']", jupyter=jupyter).failure.hints
    assert hints == "d is a dict with the keys 'Sales 2023'."


def test_names_that_would_fail_later_are_told_with_the_first(jupyter):
    code = (
        "from json import lods, dumps, wobble, decoder, JSONDecoder\nprint(math.pi, Counter('a'), dumps(1))"
    )
    hints = grade(code, jupyter=jupyter).failure.hints.splitlines()
    assert hints[0].startswith("json has no 'lods'. It has: loads")
    assert hints[2:] == ["json has no 'wobble'.", "Add: from collections import Counter", "Add: import math"]


def test_no_import_is_advised_for_a_name_that_is_bound(jupyter):
    jupyter.run_cell("time = 1")
    code = "import re\ntry:\n    code = time\nexcept OSError as error:\n    print(error, code)\n1 / 0"
    assert grade(code, jupyter=jupyter).failure.hints == ""


def test_an_error_in_a_test_gets_its_place_and_values(jupyter):
    failure = grade("def last(xs):\n    return xs[len(xs)]", "assert last([1, 2]) == 2", jupyter).failure
    assert "In last: return xs[len(xs)]\nIndexError" in failure.feedback
    assert "xs was [1, 2]" in failure.hints


def test_an_endless_loop_gets_its_values(jupyter):
    assert "i was 0" in grade("i = 0\nwhile i < 5: i += 0", jupyter=jupyter, timeout=500).failure.hints


def test_tests_that_skip_pass_and_tests_that_cannot_run_do_not(jupyter):
    tests = """
        import unittest
        def test_skips(): raise unittest.SkipTest
        def test_solution_skips(): f()
        def test_yields(): yield
    """
    graded = grade("import unittest\ndef f(): raise unittest.SkipTest", tests, jupyter)
    assert [test.status for test in graded.tests] == ["passed", "error", "error"]
