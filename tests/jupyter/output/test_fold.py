import itertools
import sys
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langcode._support.terminal import only_styles
from langcode.jupyter import Limits
from langcode.jupyter._output.fold import Fold

CODES = [
    "\n",
    "\r",
    "\r\n",
    "\b",
    "\x1b[K",
    "\x1b[1K",
    "\x1b[2K",
    "\x1b[A",
    "\x1b[3F",
    "\x1b[B",
    "\x1b[4G",
    "\x1b[J",
]
NOISE = ["\x1b[31m", "\x1b]0;title\x07", "\x1b]8;;link\x1b\\", "\x1b", "\x1b[", "\x00", "\x1b(B"]
BULK = ["line\n" * 250, "x" * 70_000]
PIECES = [*CODES, *NOISE, *BULK, "a", "word ", "  ", "é😀"]
# By index, since Hypothesis warns when it has to describe a strategy that holds the bulk.
outputs = st.lists(st.sampled_from(range(len(PIECES))), max_size=30).map(
    lambda places: "".join(PIECES[at] for at in places)
)


def stream(text):
    return "stream", {"name": "stdout", "text": text}


def display(text, kind="display_data", display_id=None, **data):
    return kind, {"data": {"text/plain": text, **data}, "transient": {"display_id": display_id}}


def fold(messages, **limits):
    folding = Fold("cell", Limits(**limits), lambda event, size: None)
    for message in messages:
        folding.feed(*message)
    return folding.result(None, timedelta(0), state_lost=False)


@settings(max_examples=300)
@given(outputs, st.lists(st.floats(0, 1), max_size=12), st.sampled_from([100, 1000, 10**6]))
def test_any_chunking_gives_the_same_text(text, cuts, text_chars):
    edges = [0, *sorted(int(cut * len(text)) for cut in cuts), len(text)]
    chunks = [text[start:end] for start, end in itertools.pairwise(edges)] if len(text) > 300 else list(text)
    whole, chunked = (fold(map(stream, parts), text_chars=text_chars) for parts in ([text], chunks))
    assert (chunked.text, chunked.truncated, chunked.stdout) == (whole.text, whole.truncated, text)
    assert not {"\x1b", "\r", "\x00"} & set(whole.text)


messages = st.one_of(
    outputs.map(stream),
    st.builds(
        display,
        outputs,
        st.sampled_from(["display_data", "update_display_data"]),
        st.sampled_from([None, "a"]),
    ),
    st.integers(1, 3000).map(lambda size: display("plot", **{"image/png": "A" * size})),
    st.booleans().map(lambda wait: ("clear_output", {"wait": wait})),
    outputs.map(lambda text: ("error", {"ename": "E", "evalue": "", "traceback": [text]})),
)


@given(st.lists(messages, max_size=15), st.integers(100, 2000), st.integers(4096, 100_000))
def test_limits_always_hold_and_cuts_are_marked(messages, text_chars, output_bytes):
    result = fold(messages, text_chars=text_chars, output_bytes=output_bytes)
    unlimited = fold(messages, text_chars=10**9, output_bytes=10**9)
    assert len(result.text) <= text_chars
    assert sum(sys.getsizeof(event.content) for event in result.events) <= output_bytes
    assert sum(len(image.content) for image in result.images) <= output_bytes
    assert result.text == unlimited.text or (result.truncated and "left out" in result.text)
    if "".join(e.content for e in result.events) != "".join(e.content for e in unlimited.events):
        assert result.truncated
        assert any("left out" in event.content for event in result.events)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("10%\r100%\n", "100%"),
        ("abcdef\rXY", "XYcdef"),
        ("bar 50%\r       \rok\n", "ok"),
        ("a \r\nb", "a \nb"),
        ("ab\b\bc", "cb"),
        ("one\ntwo\n\x1b[1A\x1b[2K\x1b[1A\x1b[2Kuno\n", "uno"),
        ("\x1b[?25l\x1b[1;32mgreen\x1b[0m\x1b[?25h", "green"),
    ],
)
def test_text_is_what_a_terminal_would_show(written, shown):
    assert fold([stream(written)]).text == shown


def test_a_cut_says_exactly_how_much_is_left_out():
    lines = "".join(f"{number}\n" for number in range(10_000))
    head, gap, tail = fold([stream(lines)], text_chars=200).text.partition("[... ")
    count, _, tail = tail.partition(" characters left out ...]\n")
    assert gap and lines.startswith(head[:-1]) and lines.endswith(tail + "\n")
    assert len(head) - 1 + int(count.replace(",", "")) + len(tail) == len(lines) - 1


def test_output_cannot_command_the_hosts_terminal():
    assert only_styles("\x1b[31mred\x1b[0m\r\x1b]52;c;x\x07\x1b[6n") == "\x1b[31mred\x1b[0m\r]52;c;x\x07[6n"
