import json

import pytest

from langcode.errors import CellTimeoutError, UsageError
from langcode.jupyter import ExecutionResult, Limits

DISPLAY = "from IPython.display import *\n"


def test_a_paused_consumer_loses_nothing(jupyter):
    stream = jupyter.stream_cell("for n in range(30_000): print(n, flush=True)\nprint('END')")
    first = next(stream)
    jupyter.run_cell("pass")  # The consumer is away until the cell is over.
    text = first.content + "".join(event.content for event in stream)
    assert text.split() == [*map(str, range(30_000)), "END"]
    assert stream.result.stdout == text


def test_floods_keep_their_head_and_tail(connect):
    with connect(limits=Limits(output_bytes=1 << 20)) as jupyter:
        with pytest.raises(CellTimeoutError) as caught:
            jupyter.run_cell("print('first')\nwhile True: print('#' * 4096)", 1000)
        endless = caught.value.result
        huge = jupyter.run_cell("print('first' + 'y' * 20_000_000 + 'last')")
    assert not endless.state_lost
    assert huge.text.endswith("ylast")
    assert huge.stdout.endswith("ylast\n")
    for result in (endless, huge):
        assert result.truncated
        assert result.text.startswith("first")
        assert "characters left out" in result.text
        assert len(result.text) <= 40_000
        assert sum(len(event.content) for event in result.events) <= 1 << 20
        assert any("output_bytes" in event.content for event in result.events)


def test_oversized_code_is_refused(jupyter):
    with pytest.raises(UsageError, match="code_bytes"):
        jupyter.run_cell("#" + "é" * (5 << 20))


def test_prints_come_before_the_traceback(jupyter):
    result = jupyter.run_cell("def ratio(n):\n    return 1 / n\nprint('one'); print('two')\nratio(0)")
    assert (result.exception.name, result.exception.message) == ("ZeroDivisionError", "division by zero")
    assert result.text == "one\ntwo\n" + result.exception.traceback
    assert "return 1 / n" in result.text
    assert [word for word in ("\x1b", "IPython", "langcode") if word in result.text] == []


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
def test_errors_have_their_real_name(jupyter, code, name):
    if name == "ExceptionGroup" and jupyter.run_cell("sys.version_info < (3, 11)").text == "True":
        pytest.skip("the kernel's Python has no exception groups")
    result = jupyter.run_cell(code)
    assert (result.status, result.exception.name) == ("error", name)
    assert name in result.text


def test_progress_bars_leave_their_last_frame(jupyter):
    bar = "from tqdm.auto import tqdm\nfor _ in tqdm(range(5), mininterval=0): pass"
    (line,) = jupyter.run_cell(bar).text.splitlines()
    assert line.startswith("100%")
    split = "for part in ['a long frame', '\\r\\x1b', '[2', 'K\\x1b[3', '2mdone']: print(part, end='', flush=True); time.sleep(0.03)"  # noqa: E501
    assert jupyter.run_cell(split).text == "done"


@pytest.mark.parametrize(
    ("code", "text", "mime", "content_format"),
    [
        ("import pandas; pandas.DataFrame({'a': [7]})", "   a\n0  7", "text/html", "html"),
        ("Markdown('**hi**')", "**hi**", "text/markdown", "output"),
        ("Latex('$x^2$')", "$x^2$", "text/latex", "output"),
        ("JSON({'a': [1]})", '{"a": [1]}', "application/json", "output"),
        ("SVG('<svg><text>label</text></svg>')", "[SVG image: label]", "image/svg+xml", "output"),
        ("HTML('<style>b{}</style><p>a &amp; <b>b</b></p><p>c')", "a & b\nc", "text/html", "html"),
        ("Javascript('go()')", "[JavaScript: go()]", "application/javascript", "javascript"),
        ("import PIL.Image; PIL.Image.new('RGB', (4, 4))", "[image]", "image/png", "base64.png"),
        ("Image(b'\\xff\\xd8\\xff\\xe0jpeg', format='jpeg')", "[image]", "image/jpeg", "base64.jpeg"),
    ],
)
def test_rich_output_is_readable(jupyter, code, text, mime, content_format):
    result = jupyter.run_cell(DISPLAY + code)
    (event,) = result.events
    assert (result.text, event.msg_type, event.content_format) == (text, "execute_result", content_format)
    assert {"text/plain", mime} <= set(event.data)
    assert [image.content for image in result.images] == [event.content] * content_format.startswith("base64")


def test_a_plot_is_an_image(jupyter):
    result = jupyter.run_cell("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()")
    (image,) = result.images
    assert image.to_bytes().startswith(b"\x89PNG")
    assert result.text.endswith("[image: Figure size 640x480 with 1 Axes]")


def test_the_stream_has_every_step_and_the_result_the_last(jupyter):
    code = """
png = lambda n: Image(b'\\x89PNG\\r\\n\\x1a\\n' + bytes([n]))
print('gone'); display(png(0)); clear_output(wait=True)
word, picture = display('old', display_id=True), display(png(1), display_id=True)
word.update('new'); picture.update(png(2)); clear_output(wait=True)
"""
    stream = jupyter.stream_cell(DISPLAY + code)
    events = list(stream)
    kinds = [event.msg_type for event in events if event.msg_type != "stream"]
    assert kinds == [
        "display_data",
        "clear_output",
        *["display_data"] * 2,
        *["update_display_data"] * 2,
        "clear_output",
    ]
    assert events == stream.result.events
    assert stream.result.text == "'new'\n[image]"
    assert [image.to_bytes()[-1] for image in stream.result.images] == [2]


@pytest.mark.parametrize(
    "code",
    [
        "os.write(1, b'a\\xff\\xc3');",
        "sys.stdout.buffer.write(b'a\\xff');",
        "!printf 'a\\377'",
        "print('a\\ud800')",
        "display({'text/plain': 'a\\udcff'}, raw=True)",
        "raise ValueError('a\\ud800')",
    ],
)
def test_bytes_that_are_not_utf8_do_no_harm(jupyter, code):
    result = jupyter.run_cell(code, timeout=30_000)
    assert b"a" in result.text.encode()
    assert result.error == code.startswith("raise")
    assert (
        ExecutionResult.from_json(json.dumps(json.loads(result.to_json()), ensure_ascii=False).encode())
        == result
    )


def test_output_of_subprocesses_and_c_lands_in_its_own_cell(jupyter, capfd):
    for _ in range(10):
        result = jupyter.run_cell(
            "import ctypes; os.system('echo out; echo err >&2'); ctypes.CDLL(None).puts(b'c');"
        )
        assert (result.stdout, result.stderr) == ("out\nc\n", "err\n")
    assert capfd.readouterr() == ("", "")


@pytest.mark.needs("pipe")
def test_output_keeps_its_order_across_routes(jupyter):
    code = "for n in range(50): print(1); print(2, file=sys.stderr); os.write(1, b'3\\n'); display(4)"
    assert jupyter.run_cell(code).text.split() == ["1", "2", "3", "4"] * 50


@pytest.mark.needs("pipe")
def test_a_line_arrives_during_a_call_that_holds_the_gil(jupyter):
    with jupyter.stream_cell("import ctypes; print('line'); ctypes.PyDLL(None).sleep(600)") as stream:
        assert next(stream).content.startswith("line")


def test_a_shell_status_shows_and_a_warning_is_no_error(jupyter):
    assert "exit status 4" in jupyter.run_cell("!exit 4").text
    result = jupyter.run_cell("import warnings; warnings.warn('fyi')")
    assert not result.error
    assert "UserWarning: fyi" in result.stderr


def test_help_is_output(jupyter):
    assert "Return the number of items" in jupyter.run_cell("len?").text
