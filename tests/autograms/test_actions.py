"""What each action sends to the model, keeps in the history and gives back."""

import sys

import pytest

from langcode.errors import AutogramError, ModelError
from tests.autograms.support import built, compiled, final_variables, say, sent, talk

PLAIN = {"default_prompt": "PROMPT", "instruction_template": "<last_response>|<instruction>"}


def test_history_alternates_and_keeps_an_instruction_only_where_the_user_said_nothing():
    source = """
        exec_node(action="chat", instruction="greet")
        exec_node(action="chat", instruction="ask")
        exec_node(action="thought", instruction="ponder")
        exec_node(action="chat", instruction="close")
    """
    autogram, model = compiled(source, ["Hello", "How old?", "Young", "Bye"], **PLAIN)
    assert talk(autogram, "hi", "nine", "bye")[0] == ["Hello", "How old?", "Bye", None]
    assert sent(model, 1)[-1] == "User: hi|ask\n\nAgent's reply:"
    assert sent(model) == [
        "PROMPT\n\n|greet",
        "Hello",
        "hi",
        "How old?",
        "User: nine|ponder",
        "Young",
        "|close\n\nAgent's reply:",
    ]
    assert [message["role"] for message in model.requests[-1].messages] == ["user", "assistant"] * 3 + [
        "user"
    ]


def test_outputs():
    source = """
        a = exec_node(action="thought", instruction="Why?")
        b = exec_node(action="thought_qa", instruction="How?")
        c = exec_node(action="thought_exact", instruction="Just so.")
        d = exec_node(action="transition", name="here")
        where, last = _last_state, _last_variable_output
        e = exec_node(action="set_prompt", instruction="x")
    """
    assert final_variables(source, ["Because.", "Slowly."]) == {
        "a": "Because.",
        "b": "How?\n\nSlowly.",
        "c": "Just so.",
        "d": "Just so.",
        "where": "here",
        "last": "Just so.",
        "e": "",
    }


def test_a_chat_node_stores_its_own_text_when_the_user_answers():
    autogram, _ = compiled(f"mine = {say('Name?')}\ntheirs = _last_user_reply")
    _, memory = autogram.reply()
    assert memory.get_variable_dict() == {}
    autogram.reply("Ada", memory)
    assert memory.get_variable_dict() == {"mine": "Name?", "theirs": "Ada"}


def test_a_thought_before_the_end_is_not_shown_and_the_end_is_final():
    autogram, _ = compiled("exec_node(action='thought', instruction='x')", ["secret"])
    texts, memory = talk(autogram, "anyone?")
    assert (texts, memory.finished) == ([None, None], True)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("We meet at 10:30 tomorrow.", "We meet at 10:30 tomorrow."),
        ("Note: bring a pen", "Note: bring a pen"),
        (" Agent: Hello: there ", "Hello: there"),
        ("Agent's reply:\nHello", "Hello"),
    ],
)
def test_only_the_speakers_own_label_is_removed(written, shown):
    source = "exec_node(action='chat', instruction='x')"
    assert compiled(source, [written])[0].reply()[0] == shown
    assert compiled(source, [written], post_process_response=False)[0].reply()[0] == written.strip()


SUFFIX = "Would you like to hear about the salary, the hours or the team?"


@pytest.mark.parametrize(
    ("written", "shown"),
    [(f"Good. {SUFFIX[:30]} wage?", f"Good. {SUFFIX}"), ("Good. Would you go on?", SUFFIX)],
)
def test_chat_suffix(written, shown):
    autogram, model = built([("a", "chat_suffix", SUFFIX, "quit")], [written])
    assert autogram.reply()[0] == shown
    assert SUFFIX in sent(model)[0]


def test_prompts_are_replaced_and_appended():
    source = """
        exec_node(action="set_prompt", instruction="one")
        exec_node(action="append_prompt", instruction="two")
        exec_node(action="set_user_prompt", instruction="three")
        exec_node(action="append_user_prompt", instruction="four")
        exec_node(action="chat", instruction="x")
    """
    autogram, model = compiled(source, ["a", "b"])
    autogram.simulate_user(autogram.reply()[1])
    assert sent(model, 0)[0].startswith("one\ntwo\n\n")
    assert sent(model, 1)[0].startswith("three\nfour\n\n")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("suffix", ["P\n\nDo x\n\nBo says"]), ("prefix", ["P\n\nDo x", "Bo says"]), ("none", ["P\n\nDo x"])],
)
def test_a_node_overrides_the_layout_and_the_cue(kind, expected):
    fields = {"instruction_template": "Do <instruction>", "reply_start": "<agent_name> says"}
    autogram, model = built(
        [("a", "chat", "x", "quit", fields)],
        ["Bo says hi"],
        default_prompt="P",
        agent_name="Bo",
        reply_start_type=kind,
    )
    assert (autogram.reply()[0], sent(model)) == ("hi", expected)


def test_a_users_text_is_not_a_template():
    autogram, model = built([("a", "chat", "secret", "quit")], ["ok"], **PLAIN)
    autogram.reply("<instruction> $x ?{")
    assert "User: <instruction> $x ?{|secret" in sent(model)[0]


def test_conv_scope_shows_only_its_category():
    nodes = [
        ("a", "thought_exact", "about cats", "b", {"state_category": "cats"}),
        ("b", "thought_exact", "about dogs", "c"),
        ("c", "chat", "x", "quit", {"conv_scope": "cats"}),
    ]
    autogram, model = built(nodes, ["ok"])
    autogram.reply()
    assert sent(model)[1::2] == ["about cats"]


def test_a_long_history_loses_its_oldest_turns_and_keeps_the_prompt():
    autogram, model = built([("a", "chat", "x", "a")], ["ok"] * 5, max_history_chars=25, **PLAIN)
    talk(autogram, *(letter * 10 for letter in "abcd"))
    assert sent(model)[:-1] == ["PROMPT\n\n" + "b" * 10, "ok", "c" * 10, "ok"]


def test_banned_phrases():
    def reply(answers, **config):
        return built([("a", "chat", "x", "quit")], answers, banned_phrases=["as an AI"], **config)[0].reply()[
            0
        ]

    assert reply(["As an AI, no", "Sure"]) == "Sure"
    assert reply(["as an AI"] * 3, error_response="Sorry.") == "Sorry."
    with pytest.raises(ModelError, match="banned phrase"):
        reply(["as an AI"] * 3)


def test_modules_and_imports_come_from_the_config():
    config = {"python_imports": ["from statistics import mean"], "python_modules": {"prices": [1, 3]}}
    assert final_variables("a = mean(prices) + math.floor(1.5)", **config) == {"a": 3}


def test_the_list_of_built_ins_is_kept_to():
    source = "items = 1\nfor values in [1]: n = len('ab')\nclass A: pass"
    assert final_variables(source, python_built_ins=["len"])["n"] == 2
    with pytest.raises(AutogramError, match="name 'open' is not defined"):
        final_variables("open('x')", python_built_ins=["len"])


def test_debug_checkpoint_has_the_variables_and_the_memory(monkeypatch):
    seen = []

    def debugger():
        frame = sys._getframe(1)
        seen.append(eval("n, memory_object.get_last_state()", frame.f_globals, frame.f_locals))
        exec("n = 5", frame.f_globals, frame.f_locals)

    monkeypatch.setattr(sys, "breakpointhook", debugger)
    assert final_variables("def f(n):\n debug_checkpoint()\n return n\na = f(2)") == {"a": 5}
    assert seen == [(2, "f()")]


def test_a_self_referential_autogram_adds_a_node_and_goes_to_it():
    source = """
        kind = type(memory_object).__name__
        self.add_node(name="new", action="chat_exact", instruction=kind, transitions=["quit"])
        target = "new"
        exec_node(action="transition", transitions=["$target"])
    """
    assert (
        compiled(source, self_referential=True, reference_memory_object=True)[0].reply()[0] == "MemoryObject"
    )
    with pytest.raises(AutogramError, match="name 'memory_object' is not defined"):
        compiled(source)[0].reply()
