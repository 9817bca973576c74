"""Thinking, replies that are not whole, and calls as AutoGRAMS programs make them."""

import pytest

from langcode.autograms import Autogram, read_autogram
from langcode.errors import AutogramError, ModelError
from langcode.models import ModelReply
from tests.autograms.support import built, compiled, talk
from tests.autograms.test_concurrency import Pieces

CHOICE = {"transition_question": "Did they accept?", "transition_choices": ["yes", "no"]}
OFFER = [
    ("offer", "chat_exact", "Tea?", ["yes", "no"], CHOICE),
    ("yes", "chat_exact", "Here.", "quit"),
    ("no", "chat_exact", "Fine.", "quit"),
]


def test_a_choice_is_read_after_the_thinking():
    autogram, _ = built(OFFER, ["<think>Yes or no? They declined.</think> No"])
    assert talk(autogram, "No, thanks.")[0][-1] == "Fine."


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (ModelReply("Yes, although", finish="length"), "cut off"),
        (ModelReply("<think>Yes", finish="length"), "limit thinking"),
        (ModelReply(finish="refusal"), "filtered"),
        (ModelReply("Yes", finish="error"), "gave up"),
    ],
)
def test_a_choice_that_is_not_whole_is_asked_again_and_then_fails_the_turn(reply, cause):
    autogram, _ = built(OFFER, [reply, reply, reply, "No"])
    _, memory = autogram.reply()
    with pytest.raises(ModelError, match=cause):
        autogram.reply("No, thanks.", memory)
    assert autogram.reply("No, thanks.", memory)[0] == "Fine."


def test_half_a_thought_is_never_used():
    autogram, _ = compiled(
        "code = exec_node(action='thought')", [ModelReply("rm(", finish="length"), "whole"]
    )
    assert autogram.reply()[1].get_variable_dict() == {"code": "whole"}


def test_a_streamed_reply_that_is_cut_off_fails_without_being_repeated():
    autogram, _ = compiled("exec_node(action='chat')", [ModelReply("Well", finish="length"), "Unused"])
    pieces = []
    with pytest.raises(ModelError, match="cut off"):
        pieces += autogram.stream()
    assert pieces == ["Well"]


def test_the_answer_follows_whole_after_thinking_that_had_no_opening_tag():
    autogram = read_autogram("exec_node(action='chat')", Pieces(["Hmm.", "</think>", "Hello there"]))
    assert [list(autogram.stream()) for _ in range(2)] == [["Hmm.", "\n\nHello there"], ["Hello there"]]


def test_calls_as_the_original_takes_them():
    autogram = Autogram()
    autogram.add_node(name="a", action="chat_exact", instruction="Hi", transitions=["b"])
    autogram.update(finalize=False)
    with pytest.raises(AutogramError, match="no node 'b'"):
        autogram.update(finalize=True)
    autogram.add_node(name="b", action="chat_exact", instruction="Bye", transitions=["quit"])
    autogram.update(include_inst=True, finalize=True)
    first, memory = autogram.reply(None)
    assert (first, autogram.reply(None, memory)[0]) == ("Hi", "Bye")
