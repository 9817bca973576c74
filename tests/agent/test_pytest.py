import os
import shutil
import threading

import pytest

from langcode.agent import grade
from langcode.jupyter import Jupyter, JupyterServer, Sandbox

DOUBLE = "LIMIT = 3\ndef double(x):\n    return 7 if x == LIMIT else 2 * x"


class Bare:
    """An executor with nothing but `run_cell`."""

    def __init__(self, jupyter):
        self.run_cell = jupyter.run_cell


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """`grade` rolls it back, so tests can share it, and import pytest only once."""
    with Jupyter.local(cwd=tmp_path_factory.mktemp("kernel")) as session:
        session.run_cell("__import__('pytest');")
        yield session


@pytest.fixture(scope="module")
def without_pytest():
    with Jupyter.local() as session:
        session.run_cell("__import__('sys').modules['pytest'] = None")
        yield session


@pytest.fixture(params=["kernel", "without_pytest"])
def either(request):
    return request.getfixturevalue(request.param)


def statuses(graded):
    return {test.name: test.status if test.ran else f"{test.status}, not run" for test in graded.tests}


def test_inherited_and_redefined_tests_run(either):
    tests = """
        import unittest
        class Shared:
            def test_three(self): self.assertEqual(double(3), 6)
        class TestF(Shared, unittest.TestCase):
            def test_one(self): self.assertEqual(double(1), 2)
            def test_each(self):
                for x in 3, 4:
                    with self.subTest(x): self.assertEqual(double(x), 2 * x)
            @unittest.skip("later")
            def test_later(self): pass
            @unittest.expectedFailure
            def test_known(self): assert double(3) == 6
            @unittest.expectedFailure
            def test_mended(self): pass
            async def test_unawaited(self): assert False
        class TestAsync(unittest.IsolatedAsyncioTestCase):
            async def test_it(self): assert double(3) == 6
        class Old(unittest.TestCase):
            def runTest(self): assert double(3) == 6
        class TestBuilt:
            limit = LIMIT
            def __init__(self): self.x = self.limit
            def test_it(self): assert double(self.x) == 6
        class OtherTests:
            def test_it(self): pass
        def test_twice(): assert double(3) == 6
        def test_twice(): test_helper(1)
        def test_helper(x): assert double(x) == 2 * x
    """
    found = statuses(grade(DOUBLE, tests, either))
    assert found.pop("TestF.test_unawaited").startswith("error")
    assert found == {
        "TestF.test_three": "failed",
        "TestF.test_one": "passed",
        "TestF.test_each": "failed",
        "TestF.test_later": "passed, not run",
        "TestF.test_known": "passed",
        "TestF.test_mended": "failed",
        "TestAsync.test_it": "failed",
        "Old.runTest": "failed",
        "TestBuilt.test_it": "failed",
        "OtherTests.test_it": "passed, not run",
        "test_twice_on_line_27": "failed",
        "test_twice": "passed",
    }


def test_fixtures_and_marks_mean_what_they_do_in_pytest(kernel):
    tests = """
        import pytest
        made = []
        @pytest.fixture(scope="module")
        def test_data():
            made.append(1)
            yield 2
        @pytest.fixture
        def spoils():
            yield
            raise OSError("in teardown")
        @pytest.mark.parametrize("x", [1, 3, pytest.param(3, marks=pytest.mark.xfail, id="known")])
        def test_each(x, test_data): assert double(x) == test_data * x
        def test_builtins(test_data, tmp_path, capsys, monkeypatch):
            print(tmp_path.is_dir())
            assert (capsys.readouterr().out, made) == ("True\\n", [1])
        @pytest.mark.skipif("LIMIT > 5")
        def test_not_skipped(): assert double(3) == 6
        @pytest.mark.skipif("LIMIT < 5")
        def test_skipped(): assert False
        @pytest.mark.xfail(strict=True)
        def test_strict(): pass
        def test_raises():
            with pytest.raises(ValueError): double(1)
        def test_teardown(spoils): pass
        @pytest.mark.parametrize("y", [1])
        def test_miswritten(x): pass
        def test_exits(): pytest.exit("enough", 0)
        def test_last(test_data): assert made == [1]
    """
    graded = grade(DOUBLE, tests, kernel)
    assert statuses(graded) == {
        "test_each[1]": "passed",
        "test_each[3]": "failed",
        "test_each[known]": "passed",
        "test_builtins": "passed",
        "test_not_skipped": "failed",
        "test_skipped": "passed, not run",
        "test_strict": "failed",
        "test_raises": "failed",
        "test_teardown": "error",
        "test_exits": "error",
        "test_last": "passed",
        "test_miswritten": "error, not run",
    }
    assert (graded.tests[1].actual, graded.tests[1].expected) == ("7", "6")


def test_plugins_and_conftest_load_only_for_tests_that_need_them(jupyter, tmp_path):
    (tmp_path / "conftest.py").write_text("import pytest\n@pytest.fixture\ndef three(): return 3")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -k nothing")
    plain = "import sys\ndef test_a(): assert 'pytest_timeout' not in sys.modules"
    assert grade(DOUBLE, plain, jupyter, roll_back=False).passed
    tests = """
        import pytest, time
        def test_three(three): assert double(three) == 6
        @pytest.mark.timeout(0.01)
        def test_slow(): time.sleep(60)
        @pytest.mark.anyio
        async def test_async(anyio_backend_name): assert anyio_backend_name == "trio"
        def test_unknown(absent): pass
    """
    graded = grade(DOUBLE, tests, jupyter)
    assert statuses(graded) == {
        "test_three": "failed",
        "test_slow": "failed",
        "test_async[asyncio]": "failed",
        "test_async[trio]": "passed",
        "test_unknown": "error, not run",
    }
    assert "'absent' is not defined" in graded.tests[-1].message


def test_bare_asserts_do_not_import_pytest(jupyter):
    assert grade(DOUBLE, "assert double(1) == 2", jupyter, roll_back=False).passed
    assert not jupyter.evaluate("'pytest' in __import__('sys').modules")


@pytest.mark.parametrize(
    ("tests", "expected"),
    [
        ("def test_a(tmp_path): pass", "test_a\nIt needs the fixture 'tmp_path', which only pytest can give"),
        ("import pytest\ndef test_a(): pass", "The tests import pytest, which is not installed"),
    ],
)
def test_a_kernel_without_pytest_names_what_it_cannot_run(without_pytest, tests, expected):
    graded = grade(DOUBLE, tests, without_pytest)
    assert expected in graded.failure.feedback
    assert not graded.tests[-1].ran
    assert graded.tests[-1].name == "test_a"


@pytest.mark.parametrize(
    "tests",
    [
        "def test_a(tmp_path): pass\ndef test_b(): pass",
        "class TestIt:\n    def test_a(self, capsys): pass",
        "import pytest\nassert double(1) == 2\nassert double(2) == 4",
        "assert double(1) == 2\nfrom pytest import approx",
        "def test_a():\n    import pytest",
        "pytest_plugins = ['strict']\ndef test_a(): pass",
        "import unittest\nclass TestIt(unittest.TestCase):\n"
        "    @unittest.expectedFailure\n    def test_a(self):\n        import pytest",
    ],
)
def test_tests_that_need_pytest_fail_without_it_and_say_how_to_install_it(without_pytest, tests):
    graded = grade(DOUBLE, tests, without_pytest)
    assert not graded.passed
    assert 'jupyter.install("pytest>=7")' in graded.failure.feedback


def test_a_pytest_that_is_too_old_does_not_let_tests_pass_without_their_fixtures(kernel):
    tests = "import pytest\n@pytest.fixture(autouse=True)\ndef broken(): 1 / 0\ndef test_a(): pass"
    with kernel.fork() as branch:
        branch.run_cell("del __import__('pytest').version_tuple")  # Version 7 added it.
        graded = grade(DOUBLE, tests, branch)
    assert statuses(graded) == {"test_a": "error, not run"} and "pytest 7 or later" in graded.failure.feedback


def test_tests_that_can_do_without_pytest_still_run(without_pytest):
    tests = "# Run with pytest.\ntry:\n    import pytest\nexcept ImportError:\n    pass\ndef test_a(): pass"
    assert statuses(grade(DOUBLE, tests, without_pytest)) == {"test_a": "passed"}


@pytest.mark.parametrize(
    ("tests", "feedback"),
    [
        ("import pytest\n@pytest.mark.skip\ndef test_a(): pass", "No test ran."),
        ("import pytest\npytest.importorskip('absent')\nassert 1\ndef test_a(): pass", "No test ran."),
        ("import pytest\n@pytest.mark.parametrize('x', [])\ndef test_a(x): pass", "No test ran."),
        ("class TestNothing: pass", "No test ran."),
        (
            "assert 1\nclass TestIt:\n    assert double(3) == 6\n    def test_a(self): pass",
            "got 7, expected 6",
        ),
        ("def test_a(): pass\nclass TestIt:\n    x = 1 / 0", "ZeroDivisionError"),
        ("def test_a(): pass\ndouble(None)", "TypeError"),
    ],
)
def test_a_suite_that_did_not_run_is_not_a_pass(kernel, tests, feedback):
    graded = grade(DOUBLE, tests, kernel)
    assert feedback in graded.failure.feedback
    assert all(not test.passed for test in graded.tests if "test_a" in test.name)


def test_a_pass_names_the_tests_that_did_not_run(kernel):
    tests = "import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('no GPU')"
    verdict = grade(DOUBLE, tests, kernel).verdicts[-1]
    assert (verdict.passed, verdict.feedback) == (
        True,
        "1 of 2 tests did not run.\n\ntest_b\nNot run: no GPU",
    )


def test_a_solution_can_neither_skip_tests_nor_add_its_own(either):
    code = "import unittest\ndef f(): raise unittest.SkipTest\ndef test_mine(): pass"
    tests = "import unittest\nclass TestIt(unittest.TestCase):\n    def test_a(self): f()"
    assert statuses(grade(code, tests, either)) == {"TestIt.test_a": "error"}


def test_long_values_show_where_they_differ(kernel):
    graded = grade(
        "xs = [*range(500), -1, *range(500)]", "assert xs == [*range(500), 1, *range(500)]", kernel
    )
    assert "499, -1, 0" in graded.failure.feedback


def test_after_a_timeout_fixtures_are_torn_down_and_the_other_tests_run(kernel):
    tests = """
        import pytest
        opened = []
        @pytest.fixture
        def resource():
            opened.append(1)
            yield
            opened.pop()
        def test_loops(resource):
            while True: pass
        def test_next(): assert opened == []
        def test_dies(): __import__("os")._exit(0)
        def test_last(): pass
    """
    graded = grade("", tests, kernel, timeout=1500)
    assert [test.status for test in graded.tests] == ["timeout", "passed", "error", "skipped"]


@pytest.mark.parametrize("wrap", [lambda jupyter: jupyter, Bare], ids=["ours", "bare"])
def test_stop_execution_stops_the_tests(kernel, wrap, tmp_path):
    os.mkfifo(pipe := str(tmp_path / "pipe"))
    with kernel.fork() as branch:

        def stop():
            with open(pipe):  # It opens once the first test has begun.
                branch.stop_execution()

        stopper = threading.Thread(target=stop)
        stopper.start()
        tests = f"def test_a():\n    open({pipe!r}, 'w')\n    while True: pass\ndef test_b(): pass"
        graded = grade("x = 1", tests, wrap(branch), roll_back=False)
        stopper.join()
        assert [test.status for test in graded.tests] == ["error", "skipped"]
        assert (graded.state_lost, branch.evaluate("x")) == (False, 1)


def test_tests_leave_nothing_in_the_kernel(kernel):
    tests = """
        import socket
        log = open("log", "w")
        assert log.closed
        class TestIt:
            connection = socket.socketpair()
            def test_a(self, tmp_path):
                file = open(tmp_path / "a", "w")
                assert file.closed
    """
    state = "(lambda sys, os: [sorted(globals()), list(map(str, sys.meta_path)), dict(os.environ)])"
    state += "(*map(__import__, ['sys', 'os']))"
    with kernel.fork() as branch:
        grade("", "assert 1", branch, checks=[], roll_back=False)
        before = branch.evaluate(state)
        graded = grade("", tests, branch, checks=[], roll_back=False)
        assert [test.status for test in graded.tests] == ["failed", "failed"]
        assert branch.evaluate(state) == before
        branch.checkpoint().close()


ANYWHERE = """
import asyncio, pytest
assert double(1) == 2
@pytest.fixture
def three(tmp_path): return 3
async def test_a(three):
    print("noise" * 1_000_000)
    await asyncio.sleep(0)
    assert double(three) == 6
"""


def check_anywhere(executor):
    assert [(test.status, test.actual) for test in grade(DOUBLE, ANYWHERE, executor).tests] == [
        ("passed", None),
        ("failed", "7"),
    ]


def test_on_a_bare_executor(kernel):
    with kernel.fork() as branch:
        check_anywhere(Bare(branch))


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_in_a_sandbox():
    with Jupyter.local(sandbox=Sandbox()) as jupyter:
        check_anywhere(jupyter)


@pytest.mark.slow
def test_on_a_jupyter_server():
    with JupyterServer.launch() as server, Jupyter.remote(server.url, token=server.token) as jupyter:
        check_anywhere(jupyter)
