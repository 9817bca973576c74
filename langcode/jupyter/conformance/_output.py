"""Cases for what a cell puts out."""

import json

import pytest

from langcode.jupyter._adapter import ExecutorAdapter
from langcode.jupyter._output.events import ExecutionEvent, ExecutionResult
from langcode.jupyter.conformance._capabilities import needs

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


class OutputCases:
    """A part of `ExecutorSuite`."""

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
