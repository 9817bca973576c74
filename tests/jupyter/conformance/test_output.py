import os

import pytest

from langcode.errors import CellTimeoutError, UsageError
from langcode.jupyter import Limits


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
            jupyter.run_cell(
                "print('first')\nwhile True: print('#' * 65536)", 5000 if os.name == "nt" else 1000
            )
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


def test_progress_bars_leave_their_last_frame(jupyter):
    bar = "from tqdm.auto import tqdm\nfor _ in tqdm(range(5), mininterval=0): pass"
    (line,) = jupyter.run_cell(bar).text.splitlines()
    assert line.startswith("100%")


def test_a_frame_is_text_and_html(jupyter):
    result = jupyter.run_cell("import pandas; pandas.DataFrame({'a': [7]})")
    assert (result.text, result.events[0].content_format) == ("   a\n0  7", "html")


def test_a_plot_is_an_image(jupyter):
    result = jupyter.run_cell("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()")
    (image,) = result.images
    assert image.to_bytes().startswith(b"\x89PNG")
    assert "[image: Figure size 640x480 with 1 Axes]" in result.text


@pytest.mark.needs("pipe")
def test_output_keeps_its_order_across_routes(jupyter):
    code = "for n in range(50): print(1); print(2, file=sys.stderr); os.write(1, b'3\\n'); display(4)"
    assert jupyter.run_cell(code).text.split() == ["1", "2", "3", "4"] * 50


@pytest.mark.needs("pipe")
def test_a_line_arrives_during_a_call_that_holds_the_gil(jupyter):
    with jupyter.stream_cell("import ctypes; print('line'); ctypes.PyDLL(None).sleep(600)") as stream:
        assert next(stream).content.startswith("line")
