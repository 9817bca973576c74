"""The conformance cases, and the capabilities that decide which of them an executor runs."""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, TypeVar

import anyio
import pytest

from langcode._support.loops import call_user
from langcode.errors import EvaluationError
from langcode.jupyter._adapter import ExecutorAdapter, release
from langcode.jupyter._executor import Executor
from langcode.jupyter._output.events import ExecutionEvent, ExecutionResult

F = TypeVar("F", bound=Callable[..., Any])

CAPABILITIES: Mapping[str, str] = {
    "details": "Results have `stdout`, `stderr` and `exception`, beside `text`.",
    "ipython": "Cells may use magics and top-level `await`, and a last expression's value is shown.",
    "images": "A displayed PNG or JPEG is in `images`.",
    "events": "`events` has every output, with all its MIME types, and `text` is what a notebook would end up with.",
    "interrupt": "A timeout interrupts the cell, and keeps its output and the variables.",
    "kill": "A cell that ignores its timeout is killed, with `state_lost`, and the next cell runs.",
    "crash": 'A kernel that dies gives `status="died"` and `state_lost`, and the next cell runs.',
    "scripts": "Cells behave as unattended scripts do, and cannot break the cells after them.",
}
"""The names that `ExecutorSuite.capabilities` can hold, each with what it promises."""

METHODS = ("stream_cell", "stop_execution", "checkpoint", "variables", "expose")
"""Optional methods that a case can need. They are not declared: the suite checks whether the executor has them."""

_SLEEPER = '"{sys.executable}" -S -c "import time; time.sleep(600)"'
_READER = '"{sys.executable}" -S -c "import sys; sys.stdin.read()"'

_SCRIPT = """
import argparse
async def main():
    return await asyncio.sleep(0, 'ran')
if __name__ == '__main__':
    parser = argparse.ArgumentParser()
    parser.add_argument('--n', default=3)
    print(asyncio.run(main()), parser.parse_args().n)
"""

_DISPLAY = "from IPython.display import *\n"

_REDRAWING = """
png = lambda n: Image(b'\\x89PNG\\r\\n\\x1a\\n' + bytes([n]))
print('gone'); display(png(0)); clear_output(wait=True)
word, picture = display('old', display_id=True), display(png(1), display_id=True)
word.update('new'); picture.update(png(2)); clear_output(wait=True)
"""

_FROM_OUTSIDE_PYTHON = """
import ctypes
os.system('echo out&& >&2 echo err')
ctypes.CDLL('ucrtbase' if os.name == 'nt' else None).puts(b'c');
"""


def needs(*capabilities: str) -> Callable[[F], F]:
    """Mark a case, so that it is skipped for an executor that lacks any of these capabilities.

    Args:
        capabilities: Names from `CAPABILITIES`, or the names of optional methods, such as "checkpoint".

    Returns:
        A decorator for a method of an `ExecutorSuite`. It stores the names in the method's attribute `needs`.
    """

    def tag(case: F) -> F:
        vars(case)["needs"] = frozenset(capabilities)
        return case

    return tag


@pytest.mark.anyio
class ExecutorSuite:
    """pytest cases that check an executor. They call it in the same way as an agent does.

    To run them, write a subclass whose name starts with `Test`, and a fixture called `executor` in the same
    file. The fixture may be sync or async, and may have any scope, because the cases can share one executor.

    The kernel needs Python 3.9 or later. It needs no packages, except IPython for the capability "ipython".

    Attributes:
        capabilities: What the executor promises, as names from `CAPABILITIES`. Cases that need more are skipped.
    """

    capabilities: ClassVar[Collection[str]] = ()

    @pytest.fixture(scope="session")
    @staticmethod
    def anyio_backend() -> str:
        """Return the event loop that cases and async fixtures run on. Override this fixture for trio."""
        return "asyncio"

    @pytest.fixture(autouse=True)
    def skip_if_incapable(self, request: pytest.FixtureRequest) -> None:
        """Skip a case that needs an undeclared capability, and fail if a declared one is misspelt."""
        tagged = {name for member in dir(self) for name in getattr(getattr(self, member), "needs", ())}
        if unknown := sorted(set(self.capabilities) - tagged):
            pytest.fail(f"No case needs {unknown}. The capabilities are: {', '.join(CAPABILITIES)}.")
        for name in sorted(set(getattr(request.function, "needs", ())) - {*self.capabilities, *METHODS}):
            pytest.skip(f"needs the capability {name!r}")

    @pytest.fixture
    async def kernel(self, executor: Executor, request: pytest.FixtureRequest) -> ExecutorAdapter:
        """Return the executor in the wrapper that agents use, after importing the modules that the cases need."""
        kernel = ExecutorAdapter(executor)
        for name in getattr(request.function, "needs", ()):
            if name in METHODS and not kernel.has(name):
                pytest.skip(f"needs the method {name}()")
        result = await kernel.run_cell("import asyncio, os, subprocess, sys, time")
        assert not result.error, result.text
        return kernel

    # How a cell runs and ends. The adapter's timeouts are in seconds.

    async def test_cells_share_one_namespace(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell("factor = 2\ndef scaled(n):\n    return [factor * k for k in range(n)]")
        result = await kernel.run_cell("factor = 3\nprint(scaled(3))")
        assert (result.status, result.error, result.text.strip()) == ("ok", False, "[0, 3, 6]")

    async def test_an_exception_is_a_result_and_keeps_the_state(self, kernel: ExecutorAdapter) -> None:
        result = await kernel.run_cell("kept = 'yes'; print('be' + 'fore'); raise KeyError('no' + 'where')")
        assert (result.status, result.error) == ("error", True)
        assert [word for word in ("before", "KeyError", "nowhere") if word not in result.text] == []
        assert (await kernel.run_cell("print(kept)")).text.strip() == "yes"

    async def test_a_syntax_error_runs_nothing(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell("ran = False")
        result = await kernel.run_cell("ran = True\n1 +")
        assert (result.status, "SyntaxError" in result.text) == ("error", True)
        assert await kernel.evaluate("ran") is False

    async def test_a_long_cell_of_any_script_arrives_whole(self, kernel: ExecutorAdapter) -> None:
        text = "é漢🙂'\"\\\n" * 30_000
        assert (await kernel.run_cell(f"text = {text!r}; print(len(text))")).text.strip() == str(len(text))
        assert await kernel.evaluate("text[:7000]") == text[:7000]

    async def test_an_agents_own_questions_are_answered(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell("rows = [1, None]")
        assert await kernel.evaluate("{'rows': rows}") == {"rows": [1, None]}
        with pytest.raises(EvaluationError, match="IndexError"):
            await kernel.evaluate("rows[2]")

    async def test_a_timeout_ends_the_cell_and_the_next_one_runs(self, kernel: ExecutorAdapter) -> None:
        result = await kernel.run_cell("while True: time.sleep(0.01)", 0.3)
        assert (result.status, result.error) == ("timeout", True)
        assert (await kernel.run_cell("print('next')")).text.splitlines()[0] == "next"

    @needs("interrupt")
    async def test_a_timeout_keeps_the_output_and_the_state(self, kernel: ExecutorAdapter) -> None:
        result = await kernel.run_cell("keep = 7; print('begun', flush=True); time.sleep(600)", 0.7)
        assert (result.status, result.state_lost, result.text.split()[0]) == ("timeout", False, "begun")
        assert await kernel.evaluate("keep") == 7

    @needs("interrupt", "scripts", "ipython")
    @pytest.mark.parametrize(
        "wait",
        [
            "await asyncio.sleep(600)",
            "subprocess.run([sys.executable, '-S', '-c', 'import time; time.sleep(600)'])",
            "os.system('ping -n 600 127.0.0.1' if os.name == 'nt' else 'sleep 600'); time.sleep(600)",
            f"!{_SLEEPER}",
        ],
        ids=["await", "subprocess", "os.system", "shell"],
    )
    async def test_a_timeout_reaches_what_the_cell_waits_for(
        self, kernel: ExecutorAdapter, wait: str
    ) -> None:
        result = await kernel.run_cell(f"keep = {len(wait)}; print('begun')\n{wait}", 0.7)
        assert (result.status, result.state_lost, result.text.split()[0]) == ("timeout", False, "begun")
        assert await kernel.evaluate("keep") == len(wait)

    @needs("kill")
    @pytest.mark.parametrize(
        "code",
        [
            "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)",
            "import ctypes\nctypes.PyDLL('kernel32').Sleep(600_000) if os.name == 'nt' else sum(range(10**13))",
            "while True:\n    try: time.sleep(600)\n    except KeyboardInterrupt: pass",
        ],
        ids=["ignored", "in-c", "swallowed"],
    )
    async def test_a_cell_that_ignores_its_timeout_is_killed(
        self, kernel: ExecutorAdapter, code: str
    ) -> None:
        result = await kernel.run_cell(f"gone = 1\n{code}", 0.5)
        assert (result.status, result.state_lost) == ("timeout", True)
        after = await kernel.run_cell("print('gone' in dir())")
        assert (after.text.strip(), after.state_lost) == ("False", False)

    @needs("crash")
    async def test_a_crash_is_a_result_and_the_next_cell_runs(self, kernel: ExecutorAdapter) -> None:
        result = await kernel.run_cell("v = 1; print('before', flush=True); time.sleep(0.5); os._exit(1)")
        assert (result.status, result.error, result.state_lost) == ("died", True, True)
        assert result.text.startswith("before\n")
        assert (await kernel.run_cell("print('v' in dir())")).text.strip() == "False"

    @needs("scripts", "details", "ipython")
    @pytest.mark.parametrize(
        ("call", "status", "exit_code"),
        [
            ("exit()", "ok", 0),
            ("quit(0)", "ok", 0),
            ("sys.exit(0)", "ok", 0),
            ("exit(3)", "error", 3),
            ("sys.exit('0')", "error", 1),
            ("await asyncio.sleep(0); sys.exit(2)", "error", 2),
        ],
    )
    async def test_exit_ends_the_cell_and_keeps_the_state(
        self, kernel: ExecutorAdapter, call: str, status: str, exit_code: int
    ) -> None:
        result = await kernel.run_cell(f"v = {call!r}; {call}; print('after')")
        assert (result.status, result.exit_code, result.stdout, result.stderr) == (status, exit_code, "", "")
        assert await kernel.evaluate("v") == call

    @needs("scripts", "details", "ipython")
    @pytest.mark.parametrize(
        "code",
        [
            "import io; sys.stdout = sys.stderr = io.StringIO()",
            "sys.stdout.close(); sys.stderr.close()",
            "sys.stdout = None",
            "import tempfile; os.chdir(tempfile.mkdtemp()); os.name == 'nt' or os.rmdir(os.getcwd())",
            "asyncio.set_event_loop(None)",
        ],
    )
    async def test_later_cells_survive_a_cells_meddling(self, kernel: ExecutorAdapter, code: str) -> None:
        assert (await kernel.run_cell(code)).status == "ok"
        result = await kernel.run_cell(
            "print('out'); print('err', file=sys.stderr); os.getcwd(); await asyncio.sleep(0)"
        )
        assert (result.status, result.stdout, result.stderr) == ("ok", "out\n", "err\n")

    @needs("scripts")
    async def test_script_habits_work(self, kernel: ExecutorAdapter) -> None:
        assert (await kernel.run_cell(_SCRIPT)).text.strip() == "ran 3"

    @needs("scripts")
    @pytest.mark.parametrize("code", ["input('name? ')", "import getpass; getpass.getpass()", "breakpoint()"])
    async def test_waiting_for_a_keyboard_fails_at_once(self, kernel: ExecutorAdapter, code: str) -> None:
        assert (await kernel.run_cell(code, 30)).status == "error"

    @needs("scripts", "ipython")
    @pytest.mark.parametrize(
        "code",
        [f"subprocess.run(f'{_READER}', shell=True);", f"!{_READER}", "print(sys.stdin.read(), end='')"],
    )
    async def test_reading_absent_input_ends_at_once(self, kernel: ExecutorAdapter, code: str) -> None:
        result = await kernel.run_cell(code, 30)
        assert (result.status, result.text) == ("ok", "")

    @needs("ipython")
    async def test_background_tasks_run_between_cells(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell(
            "task = asyncio.create_task(asyncio.sleep(0.1, 'done')); await asyncio.sleep(0)"
        )
        with anyio.fail_after(30):
            while not await kernel.evaluate("task.done()"):
                await anyio.sleep(0.05)
        assert (await kernel.run_cell("await task")).text.strip() == "'done'"

    # A cell's output

    async def test_text_has_both_streams_of_this_cell_alone(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell("print('earlier')")
        result = await kernel.run_cell("print('é漢🙂'); print('warned', file=sys.stderr)")
        assert (result.status, sorted(result.text.split())) == ("ok", ["warned", "é漢🙂"])

    @needs("details")
    async def test_streams_and_the_exception_are_told_apart(self, kernel: ExecutorAdapter) -> None:
        result = await kernel.run_cell("print('out'); print('err', file=sys.stderr); raise ValueError('why')")
        assert result.exception is not None
        assert (result.stdout, result.stderr) == ("out\n", "err\n")
        assert (result.exception.name, result.exception.message) == ("ValueError", "why")

    @needs("details")
    async def test_a_warning_is_no_error(self, kernel: ExecutorAdapter) -> None:
        result = await kernel.run_cell("import warnings; warnings.warn('fyi')")
        assert (result.error, "UserWarning: fyi" in result.stderr) == (False, True)

    @needs("details", "scripts")
    async def test_a_plain_traceback_comes_after_the_prints(self, kernel: ExecutorAdapter) -> None:
        result = await kernel.run_cell(
            "def ratio(n):\n    return 1 / n\nprint('one'); print('two')\nratio(0)"
        )
        assert result.exception is not None
        assert result.text == "one\ntwo\n" + result.exception.traceback
        assert "return 1 / n" in result.text
        assert [word for word in ("\x1b", "IPython", "langcode") if word in result.text] == []

    @needs("details", "scripts", "ipython")
    @pytest.mark.parametrize(
        ("code", "name"),
        [
            ("1 +", "SyntaxError"),
            ("if 1:\n    a = 1\n  b = 2", "IndentationError"),
            ("%no_such_magic", "UsageError"),
            ("raise ExceptionGroup('both', [ValueError(1), KeyError(2)])", "ExceptionGroup"),
            ("def deep(): deep()\ndeep()", "RecursionError"),
            ("class Odd(Exception):\n    def __str__(self): 1 / 0\nraise Odd", "Odd"),
            ("class Shy:\n    def __repr__(self): raise KeyError('no')\nShy()", "KeyError"),
        ],
    )
    async def test_errors_have_their_real_name(self, kernel: ExecutorAdapter, code: str, name: str) -> None:
        if name == "ExceptionGroup" and await kernel.evaluate("sys.version_info < (3, 11)"):
            pytest.skip("the kernel's Python has no exception groups")
        result = await kernel.run_cell(code)
        assert (result.status, result.exception and result.exception.name) == ("error", name)
        assert name in result.text

    @needs("ipython")
    async def test_magics_run_and_the_last_value_is_shown(self, kernel: ExecutorAdapter) -> None:
        assert (await kernel.run_cell("here = %pwd\nos.path.samefile(here, '.')")).text.strip() == "True"

    @needs("images", "ipython")
    @pytest.mark.parametrize(
        ("data", "kind"), [(b"\x89PNG\r\n\x1a\n.", "png"), (b"\xff\xd8\xff\xe0.", "jpeg")]
    )
    async def test_a_displayed_picture_is_an_image(
        self, kernel: ExecutorAdapter, data: bytes, kind: str
    ) -> None:
        result = await kernel.run_cell(f"{_DISPLAY}display(Image({data!r}, format={kind!r}))")
        assert [(image.mime_type, image.to_bytes()) for image in result.images] == [(f"image/{kind}", data)]

    @needs("events", "ipython")
    @pytest.mark.parametrize(
        ("code", "text", "mime", "content_format"),
        [
            ("Markdown('**hi**')", "**hi**", "text/markdown", "output"),
            ("Latex('$x^2$')", "$x^2$", "text/latex", "output"),
            ("JSON({'a': [1]})", '{"a": [1]}', "application/json", "output"),
            ("SVG('<svg><text>label</text></svg>')", "[SVG image: label]", "image/svg+xml", "output"),
            ("HTML('<style>b{}</style><p>a &amp; <b>b</b></p><p>c')", "a & b\nc", "text/html", "html"),
            ("Javascript('go()')", "[JavaScript: go()]", "application/javascript", "javascript"),
            ("Image(b'\\x89PNG\\r\\n\\x1a\\n')", "[image]", "image/png", "base64.png"),
            ("Image(b'\\xff\\xd8\\xff\\xe0jpeg', format='jpeg')", "[image]", "image/jpeg", "base64.jpeg"),
        ],
    )
    async def test_rich_output_is_readable(
        self, kernel: ExecutorAdapter, code: str, text: str, mime: str, content_format: str
    ) -> None:
        result = await kernel.run_cell(_DISPLAY + code)
        (event,) = result.events
        assert (result.text, event.msg_type, event.content_format) == (text, "execute_result", content_format)
        assert {"text/plain", mime} <= set(event.data)

    @needs("events", "ipython", "images")
    async def test_events_have_every_step_and_the_text_the_last(self, kernel: ExecutorAdapter) -> None:
        events: list[ExecutionEvent] = []

        async def keep(event: ExecutionEvent) -> None:
            events.append(event)

        result = await kernel.run_cell(_DISPLAY + _REDRAWING, on_event=keep)
        kinds = [event.msg_type for event in events if event.msg_type != "stream"]
        shown, updated = ["display_data"], ["update_display_data"]
        assert kinds == [*shown, "clear_output", *shown * 2, *updated * 2, "clear_output"]
        assert events == result.events
        assert result.text == "'new'\n[image]"
        assert [image.to_bytes()[-1] for image in result.images] == [2]

    @needs("events")
    async def test_a_progress_bar_leaves_its_last_frame(self, kernel: ExecutorAdapter) -> None:
        parts = ["a long frame", "\r\x1b", "[2", "K\x1b[3", "2mdone"]
        result = await kernel.run_cell(
            f"for part in {parts}: print(part, end='', flush=True); time.sleep(0.03)"
        )
        assert result.text == "done"

    @needs("events", "ipython")
    async def test_help_is_output(self, kernel: ExecutorAdapter) -> None:
        assert "Return the number of items" in (await kernel.run_cell("len?")).text

    @needs("scripts", "ipython")
    @pytest.mark.parametrize(
        "code",
        [
            "os.write(1, b'a\\xff\\xc3');",
            "sys.stdout.buffer.write(b'a\\xff');",
            '!"{sys.executable}" -S -c "import os; os.write(1, bytes([97, 255]))"',
            "print('a\\ud800')",
            "display({'text/plain': 'a\\udcff'}, raw=True)",
            "raise ValueError('a\\ud800')",
        ],
    )
    async def test_bytes_that_are_not_utf8_do_no_harm(self, kernel: ExecutorAdapter, code: str) -> None:
        result = await kernel.run_cell(code, 30)
        assert b"a" in result.text.encode()
        assert result.error == code.startswith("raise")
        stored = json.dumps(json.loads(result.to_json()), ensure_ascii=False).encode()
        assert ExecutionResult.from_json(stored) == result

    @needs("scripts", "details")
    async def test_output_of_subprocesses_and_c_lands_in_its_own_cell(
        self, kernel: ExecutorAdapter, capfd: pytest.CaptureFixture[str]
    ) -> None:
        for _ in range(10):
            result = await kernel.run_cell(_FROM_OUTSIDE_PYTHON)
            assert (result.stdout, result.stderr) == ("out\nc\n", "err\n")
        assert capfd.readouterr() == ("", "")

    @needs("scripts", "ipython")
    async def test_a_shell_commands_failure_shows(self, kernel: ExecutorAdapter) -> None:
        assert "exit status 4" in (await kernel.run_cell("!exit 4")).text

    # An executor's optional methods

    @needs("stream_cell")
    async def test_output_is_streamed_while_the_cell_runs(self, kernel: ExecutorAdapter) -> None:
        arrivals: list[tuple[str, float]] = []

        async def keep(event: ExecutionEvent) -> None:
            arrivals.append((event.content, anyio.current_time()))

        result = await kernel.run_cell(
            "print('first', flush=True); time.sleep(0.6); print('last')", on_event=keep
        )
        assert "".join(text for text, _ in arrivals).split() == result.text.split() == ["first", "last"]
        assert arrivals[-1][1] - arrivals[0][1] > 0.1

    @needs("stop_execution")
    async def test_a_stop_ends_the_running_cell(self, kernel: ExecutorAdapter) -> None:
        results: list[ExecutionResult] = []

        async def run() -> None:
            results.append(await kernel.run_cell("time.sleep(600)", 60))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
            await anyio.sleep(1)
            while not results:  # A stop that comes before the cell has begun may do nothing.
                await call_user(kernel.executor.stop_execution)  # type: ignore[attr-defined]
                await anyio.sleep(0.3)
        assert (results[0].error, results[0].status != "timeout") == (True, True)
        assert (await kernel.run_cell("print('next')")).text.strip() == "next"

    @needs("checkpoint")
    async def test_a_checkpoint_can_be_restored_again_and_again(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell("rows = [1, 2]; alias = rows\ndef grow(): rows.append(3)")
        point = await kernel.checkpoint()
        for _ in range(2):
            await kernel.run_cell("grow(); del alias; added = 1")
            assert await kernel.evaluate("rows") == [1, 2, 3]
            await kernel.restore(point)
            assert await kernel.evaluate("[rows, alias is rows, 'added' in globals()]") == [
                [1, 2],
                True,
                False,
            ]
        await release(point)

    @needs("variables")
    async def test_variables_are_listed_with_their_types(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell("listed = [1, 2]; unlisted = 1; del unlisted")
        variables = await kernel.invoke("variables")
        assert (variables["listed"].type, "unlisted" in variables) == ("list", False)

    @needs("expose")
    async def test_a_cell_calls_an_exposed_function_on_the_host(self, kernel: ExecutorAdapter) -> None:
        asked: list[str] = []

        def price_of(item: str) -> int:
            """Look up a price."""
            asked.append(item)
            return 4

        await kernel.invoke("expose", price_of)
        assert (await kernel.run_cell("print(price_of(item='tea') + 1)")).text.strip() == "5"
        assert asked == ["tea"]
