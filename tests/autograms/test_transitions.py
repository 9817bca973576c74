import random
from collections import Counter

import pytest

from langcode.errors import AutogramError, ModelError, UsageError
from tests.autograms.support import built, compiled, say, sent, talk

BACKGROUND = """
    exec_node(action="chat_exact", instruction="background?", transitions=["next", "ask_challenge"],
              transition_question="Did the user give detail?", transition_choices=["no", "yes"])
    exec_node(action="chat_exact", instruction="more?")
    exec_node(name="ask_challenge", action="chat_exact", instruction="challenge?")
"""


@pytest.mark.parametrize(
    ("answer", "rest"), [("No.", ["more?", "challenge?"]), ("Yes", ["challenge?", None])]
)
def test_next_is_the_following_statement(answer, rest):
    autogram, model = compiled(BACKGROUND, [answer])
    assert talk(autogram, "I cook.", "x")[0] == ["background?", *rest]
    assert len(model.requests) == 1
    assert "Agent: background?\nUser: I cook.\n\nDid the user give detail?" in sent(model)[0]


def choosing(choices, answers, **fields):
    fields |= {"transition_question": "Which, $who?", "transition_choices": choices}
    targets = [f"t{n}" for n in range(len(choices))]
    nodes = [
        ("who", "python_function", "who = 'Ada'", "persona"),
        ("persona", "set_prompt", "PERSONA", "first"),
        ("first", "chat_exact", "earlier", "ask"),
        ("ask", "chat_exact", "latest", targets, fields),
    ]
    return built(nodes + [(target, "chat_exact", target, "quit") for target in targets], answers)


@pytest.mark.parametrize(
    ("choices", "answer", "chosen"),
    [
        (["maybe", "yes", "no"], "C", 2),
        (["maybe", "yes", "no"], "yes", 1),
        (["yes", "no"], "No, they did not.", 1),
        (["No", "Yes"], " yes", 1),
        (["yes", "no"], "Nothing tells me", 0),
        (list("123456"), "**F.** 6", 5),
        (list("123456"), "The answer is (e)", 4),
        (["tea", "a cake"], "A cake", 1),
        (["tea", "tea and cake"], "Tea and cake.", 1),
        (["tea", "cake"], "B is right", 1),
        (["tea", "cake"], "Because", 0),
        (["tea", "cake"], "Z", 0),
        (["tea", "cake"], "", 0),
        ([f"choice {n}" for n in range(26)], "Z", 25),
    ],
)
def test_the_model_chooses(choices, answer, chosen):
    assert talk(choosing(choices, [answer])[0], "one", "two")[0][-1] == f"t{chosen}"


def test_the_classifier_sees_recent_exchanges_and_not_the_prompt():
    autogram, model = choosing(["tea", "$who"], ["A"])
    talk(autogram, "one", "two")
    assert "\n\nAgent: latest\nUser: two\n\nWhich, Ada?\nA. tea\nB. $who\n" in sent(model)[0]
    assert "PERSONA" not in sent(model)[0]
    autogram, model = choosing(["tea", "cake"], ["A"], transition_context=2, question_prompt="Look.")
    talk(autogram, "one", "two")
    assert sent(model)[0].startswith("Look.\n\nAgent: earlier\nUser: one\nAgent: latest\nUser: two\n")


@pytest.mark.parametrize(("n", "text"), [(9, "big"), (3, "some"), (0, "none")])
def test_the_first_true_condition_wins(n, text):
    nodes = [
        ("set", "python_function", f"n = {n}", "x.*"),
        ("x.a", "chat_exact", "big", "quit", {"boolean_condition": "n > 5"}),
        ("x.b", "chat_exact", "some", "quit", {"boolean_condition": "n > 0"}),
        ("x.c", "chat_exact", "none", "quit"),
    ]
    assert built(nodes)[0].reply()[0] == text


def test_scored_wildcards():
    nodes = [
        ("hub", "transition", "", "x.*"),
        ("x.a", "chat_exact", "a", "hub", {"prerequisite_states": ["x.c"], "down_weight_states": ["x.a"]}),
        ("x.b", "chat_exact", "b", "hub", {"blocking_states": ["x.b"]}),
        ("x.c", "chat_exact", "c", "hub"),
        ("x.d", "chat_exact", "d", "hub", {"up_weight_states": ["x.a"]}),
    ]
    assert talk(built(nodes)[0], *"1234")[0] == list("bcadd")


def test_numbered_targets_go_in_turn_and_stay_on_the_last():
    nodes = [("hub", "transition", "", "x.n")] + [(f"x.{n}", "chat_exact", str(n), "hub") for n in (1, 2, 3)]
    assert talk(built(nodes)[0], *"abc")[0] == list("1233")


def by_variable(target):
    source = f"""
        target = {target!r}
        exec_node(action="transition", transitions=["$target"])
        for i in [1]:
            exec_node(action="transition", name="inside")
        exec_node(action="chat_exact", name="returning_customer", instruction="here")
    """
    return compiled(source)[0]


def test_a_variable_names_the_target():
    assert by_variable("returning_customer").reply()[0] == "here"
    assert by_variable("quit").reply()[0] is None


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("nowhere", "no node 'nowhere'"),
        ("inside", "into a loop"),
        (3, "found 3"),
        ("return print(1)", "needs a node's name"),
    ],
)
def test_a_variable_that_names_no_fit_target(target, message):
    with pytest.raises(AutogramError, match=f"line 3, .*{message}"):
        by_variable(target).reply()


def test_jumps_into_a_branch_out_of_a_loop_and_back_before_it():
    source = f"""
        exec_node(action="transition", transitions=["branch"])
        if False:
            exec_node(action="chat_exact", name="branch", instruction="in the branch")
        exec_node(action="transition", name="before")
        for i in range(5):
            {say("$i")}
            if i == 1:
                exec_node(action="transition", transitions=["before"])
    """
    assert talk(compiled(source)[0], *"abcd")[0] == ["in the branch", "0", "1", "0", "1"]


def test_the_start_is_start_state_or_start1_or_the_first_and_set_state_overrides_it():
    nodes = [(name, "chat_exact", name, "quit") for name in ("first", "start1", "third")]
    assert built(nodes[::2])[0].reply()[0] == "first"
    assert built(nodes)[0].reply()[0] == "start1"
    assert built(nodes, start_state="third")[0].reply()[0] == "third"
    autogram = built(nodes)[0]
    text, memory = autogram.reply(set_state="third")
    assert (text, autogram.reply("", memory, set_state="first")[0]) == ("third", "first")
    with pytest.raises(UsageError, match="Did you mean 'third'"):
        autogram.reply(set_state="thirds")


def interjecting(answers, count=2):
    others = [
        (f"i{n}", "chat_exact", f"i{n}", "quit", {"condition_interjection": f"case {n}"})
        for n in range(count)
    ]
    others[0][-1]["example_interjection"] = "Stop it"
    return built([("main", "chat_exact", "main", "main"), *others], answers)


@pytest.mark.parametrize(
    ("count", "answer", "text"), [(2, "B", "i1"), (2, "C", "main"), (2, "Eh?", "main"), (25, "Y", "i24")]
)
def test_interjections(count, answer, text):
    autogram, model = interjecting([answer], count)
    assert talk(autogram, "hi")[0] == ["main", text]
    assert "A. case 0 (For example: Stop it)\nB. case 1\n" in sent(model)[0]


def test_a_classifier_that_fails_triggers_nothing():
    with pytest.raises(ModelError, match="down"):
        talk(interjecting([ModelError("down")])[0], "hi")


def test_an_interjection_leaves_the_functions_that_it_is_not_in():
    source = f"""
        def quiz():
            for n in range(9):
                {say("question")}
            exec_node(action="chat_exact", instruction="hint for $n", condition_interjection="stuck")
        name = "Ada"
        {say("hello")}
        quiz()
        exec_node(action="chat_exact", instruction="Bye $name", condition_interjection="leaving")
    """
    autogram, model = compiled(source, ["B", "B", "A"])
    assert talk(autogram, "a", "b", "c")[0] == ["hello", "question", "hint for 0", "Bye Ada"]
    assert ["stuck" in sent(model, n)[0] for n in range(3)] == [False, True, True]


def simulating(model_answers, **fields):
    fields |= {"transition_question": "Well?", "transition_choices": ["yes", "no"]}
    ending = {"condition_interjection": "done", "user_interjection": "<end>", "probability_interjection": 1}
    nodes = [
        ("think", "thought_exact", "private", "ask"),
        ("ask", "chat_exact", "Tea?", ["ask", "think"], fields),
        ("bye", "chat_exact", "Bye", "quit", ending),
    ]
    return built(nodes, model_answers, default_user_prompt="PERSONA")


def test_the_simulated_user_has_its_persona_its_instruction_and_the_other_side_of_the_history():
    fields = {"user_instruction_transitions": ["agree", "refuse"], "transition_probs": [0, 1]}
    autogram, model = simulating(["User: No.", "B", "No", "Still no."], **fields)
    _, memory = autogram.reply()
    saved = memory.to_json()
    assert autogram.simulate_user(memory) == ("No.", "think", True)
    assert memory.to_json() == saved
    assert sent(model) == ["PERSONA\n\nAgent: Tea?\n\n[Instruction for User: refuse]\n\nUser's reply:"]
    autogram.reply("No.", memory)
    autogram.simulate_user(memory)
    assert sent(model)[:2] == ["PERSONA\n\nTea?", "No."]
    assert "private" not in str(sent(model))


def test_the_simulated_user_prefers_the_first_transition():
    autogram, _ = simulating(["x"] * 400)
    memory, rng = autogram.reply()[1], random.Random(0)
    targets = Counter(autogram.simulate_user(memory, rng=rng)[1] for _ in range(400))
    assert targets["ask"] / 400 == pytest.approx(0.65, abs=0.06)
    assert targets["bye"] == 0


def test_the_simulated_user_ends_from_the_third_turn_or_at_max_turns():
    autogram, _ = simulating(["B", "Yes"] * 2)
    assert autogram.simulate_user(autogram.reply()[1], max_turns=1) == ("<end>", "bye", True)
    assert autogram.simulate_user(talk(autogram, "a", "b")[1]) == ("<end>", "bye", True)
