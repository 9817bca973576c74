import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langcode.errors import ModelError
from langcode.models import ModelReply, OpenAIModel, ScriptedModel, as_model
from tests.models.test_openai import ask
from tests.support.openai_server import OpenAIServer


class Own:
    name = "own"

    def __init__(self, text, size=1, finish="stop"):
        self.text, self.size, self.finish = text, size, finish

    async def generate(self, request, on_text=None):
        for start in range(0, len(self.text), self.size) if on_text else ():
            await on_text(self.text[start : start + self.size])
        return ModelReply(self.text, finish=self.finish)


def hear(model):
    heard = []
    reply = ask(as_model(model), streamed=True, heard=heard)
    return reply, "".join(heard)


def test_every_kind_of_model_keeps_its_thinking_apart():
    text = "<think>Yes or no? They declined.</think> No"
    with OpenAIServer(text) as server:
        served = [OpenAIModel("m", base_url=server.url, api=api) for api in ("chat", "responses")]
        for model in [*served, Own(text), lambda _: text, ScriptedModel([text])]:
            reply, heard = hear(model)
            assert (reply.text, heard, reply.thinking) == ("No", "No", "Yes or no? They declined.")
            assert reply.is_whole


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\n<think>\n```python\ndraft()\n</think>\n\n```python\nx = 1\n```", "```python\nx = 1\n```"),
        ("```python\nx = 1\n```\n<thinking>x = 2</thinking>", "```python\nx = 1\n```\n"),
        ("```python\nx = 1\n```<think>x = 2</think>", "```python\nx = 1\n```"),
        ("It's so. <think>Is it?</think>Yes.<think>More</think>", "It's so. Yes."),
        ("[THINK]Hmm[/THINK][FUNC f() = y1]", "[FUNC f() = y1]"),
        ("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>4", "4"),
        ("<think></think>\n\nHi", "Hi"),
    ],
)
def test_thinking_is_removed(text, answer):
    reply, heard = hear(Own(text))
    assert (reply.text, heard, reply.is_whole) == (answer, answer, True)


@pytest.mark.parametrize(
    "text",
    [
        "I strip `<think>` and `</think>` tags.",
        "Cut at `</think>`.\n```python\ntag = '</think>'\n```",
        'Here: ```python\ns = """\n```\n<think>\nx\n</think>\n```\n"""\n```',
        "re.sub('<think>.*</think>', '', text)",
        '{"code": "print(1) # <think>a</think>"}',
        "The <think> tag opens a thought.",
        "  a < b, [1] and <thin",
    ],
)
def test_text_about_tags_is_kept(text):
    assert hear(Own(text)) == (ModelReply(text), text)


@pytest.mark.parametrize("model", [Own("<think>pay(900)"), lambda _: "<think>pay(900)"])
def test_a_reply_that_ends_in_thought_is_not_whole(model):
    reply, heard = hear(model)
    assert (reply.text, heard, reply.is_whole, reply.ran_out_thinking) == ("", "", False, True)


def test_thinking_whose_opening_tag_was_in_the_prompt():
    own = Own('Hmm\n```python\npay(900)\n```\nThey said "no"</think>\nNo')
    model = as_model(own)
    assert hear(model)[0].text == "No"
    assert hear(model)[1] == hear(lambda _: own.text)[1] == hear(ScriptedModel([own.text]))[1] == "No"
    own.text = "No thinking this time."
    assert hear(model)[1] == own.text
    own.text, own.finish = "Perhaps pay(900)", "length"
    reply, heard = hear(model)
    assert (heard, reply.ran_out_thinking) == ("", True)
    with OpenAIServer("Perhaps pay(900)</think>No") as server:
        assert hear(OpenAIModel("m", base_url=server.url, thinks_first=True))[1] == "No"


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["<think>", "</think>", "```", "python", "\n", " ", "a", '"', "`", "<"]), max_size=12
    ),
    st.integers(1, 9),
)
def test_streamed_text_is_the_replys_text_however_it_is_cut(parts, size):
    own = Own("".join(parts), size)
    own.thinks_first = True
    reply, heard = hear(own)
    assert heard == reply.text


def test_a_wrapped_model_shows_its_attributes_and_pickles():
    model = pickle.loads(pickle.dumps(as_model(Own("Hi"))))
    assert (model.name, ask(model).text) == ("own", "Hi") and as_model(model) is model


def test_a_model_that_returns_text_is_told_what_to_return():
    class Plain:
        async def generate(self, request, on_text=None):
            return "Hi"

    with pytest.raises(ModelError, match="must return a ModelReply, not str"):
        hear(Plain())
