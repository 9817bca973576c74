import pytest

from langcode.agent import Prompts
from langcode.models import ModelReply
from tests.agent.conftest import WithoutCheckpoints, agents_on, py, told

SQUARES = "\n".join(f"assert f({n}) == {n * n}" for n in range(5))
PADDING = "pass\n" * 20


def requests_with_code(model):
    """For each retry, whether the model was shown its last program."""
    return ["assistant" in [each["role"] for each in request.messages] for request in model.requests[1:]]


def test_a_short_wrong_program_is_asked_for_afresh_with_the_values(agent_of):
    agent, model = agent_of(*(py(f"f = lambda x: {n}") for n in range(11, 16)), max_attempts=5)
    agent.run("Square", tests="assert f(2) == 4")
    assert requests_with_code(model) == [False] * 4
    assert [each.variation for each in model.requests] == [0] * 5  # Each failure is a new one.
    assert "got 11, expected 4" in told(model, 1) and "lambda" not in told(model, 1)
    assert "different approach" in told(model, 1)


@pytest.mark.parametrize("method", ["run", "chat"])
@pytest.mark.parametrize(
    ("first", "second", "is_repeat"),
    [
        ("rows = {}\nrows['net']", "rows = {}  # Again.\nrows[ 'net' ]", True),
        ("rows = {}\nrows['net']", "table = dict()\nprint(table['net'])", True),
        ("raise ValueError(object())", "kept = [object(), object()]\nraise ValueError(kept[1])", True),
        ("rows = {}\nrows['net']", "rows = {}\nrows['gross']", False),
    ],
    ids=["same code", "same error", "another address", "another error"],
)
def test_a_repeat_gets_a_fresh_start_with_other_sampling(agent_of, method, first, second, is_repeat):
    agent, model = agent_of(py(first), py(second), py("answer = 6 * 7"))
    result = getattr(agent, method)("How many?", returns=int)
    assert result.value == 42 and [each.repeated for each in result.attempts] == [False, is_repeat, False]
    assert [each.variation for each in model.requests] == [0, 0, 2 * is_repeat]
    assert requests_with_code(model) == [True, not is_repeat]
    assert second.splitlines()[-1] in told(model)


def test_a_chat_that_starts_afresh_still_sees_the_cells_that_stayed(agent_of):
    agent, model = agent_of(py("print('looked')"), py("1 / 0"), py("2 / 0"), "I cannot tell.")
    agent.chat("How many?")
    assert [each["role"] for each in model.requests[-1].messages] == ["system", "user", "assistant", "user"]
    assert "Output:\nlooked" in told(model) and "Start afresh" in told(model)


def test_the_same_wrong_values_are_a_repeat_but_do_not_end_the_run(agent_of):
    wrong = ["f = lambda x: x + x", "def f(n): return 2 * n", "f = lambda x: sum([x, x])", "f = (2).__mul__"]
    agent, _ = agent_of(*map(py, wrong), py("f = lambda x: x * x"), max_attempts=5)
    run = agent.run("Square", tests=SQUARES)
    assert run.success and [each.repeated for each in run.attempts] == [False, True, True, True, False]


def test_a_reply_that_is_cut_off_twice_is_sampled_anew(agent_of):
    cut = ModelReply("```python\nx = [0, 0, 0,", finish="length")
    agent, model = agent_of(cut, cut, py("x = []"))
    assert agent.run("Go").success and [each.variation for each in model.requests] == [0, 0, 2]


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (PADDING + "f = lambda x: -1", {}),
        ("f = lambda x: min(x * x, 9)", {}),
        ("f = lambda x: 1 / x", {}),
        ("f = lambda x: -1", {"prompts": Prompts(rewrite_lines=0)}),
    ],
    ids=["long", "near miss", "raises", "turned off"],
)
def test_code_worth_keeping_is_repaired_until_that_gains_nothing(agent_of, source, options):
    agent, model = agent_of(py(source), py(f"{source}\npass"), py("f = lambda x: x * x"), **options)
    assert agent.run("Square", tests=SQUARES).success
    assert requests_with_code(model) == [True, False]


@pytest.mark.parametrize(
    ("source", "docs", "is_shown"),
    [
        ("from json import read", "Use json.loads.", False),
        ("import json\njson.read('1')", "Use json.loads.", False),
        ("import json\njson.loads('?')", "Use json.loads.", True),
        ("import json\njson.read('1')", None, True),
    ],
)
def test_a_made_up_interface_sends_the_model_back_to_its_docs(agent_of, source, docs, is_shown):
    agent, model = agent_of(py(source), py("1"), docs=docs)
    agent.run("Parse")
    assert requests_with_code(model) == [is_shown]
    assert source.splitlines()[-1] in told(model)
    assert ("only what the documentation shows" in told(model)) != is_shown


def test_the_rules_for_rewriting_can_be_overridden(agent_of):
    class AlwaysRepair(Prompts):
        def should_rewrite(self, brief, attempts):
            return False

    class OtherWords(Prompts):
        def fresh_start(self, brief, last):
            return "From the top, please."

    for prompts, is_shown in [(AlwaysRepair(), True), (OtherWords(), False)]:
        agent, model = agent_of(*(py(f"f = lambda x: {n}") for n in range(11, 14)), prompts=prompts)
        agent.run("Square", tests="assert f(2) == 4")
        assert requests_with_code(model) == [is_shown] * 2
        assert told(model).endswith("From the top, please.") != is_shown


def test_the_prompts_decide_whether_a_request_for_a_function_lists_files(agent_of, tmp_path):
    class AlwaysList(Prompts):
        def asks_for_definition(self, question, tests):
            return False

    (tmp_path / "notes.txt").touch()
    for prompts, is_listed in [(Prompts(), False), (AlwaysList(), True)]:
        agent, model = agent_of(py("def f(): pass"), prompts=prompts)
        agent.run("Write a function f.")
        assert ("notes.txt" in told(model)) == is_listed


def test_a_fresh_start_still_says_that_the_kernel_was_not_rolled_back(jupyter):
    agent, model = agents_on(WithoutCheckpoints(jupyter))(py("f = lambda x: 1"), py("f = lambda x: 4"))
    agent.run("Square", tests="assert f(2) == 4")
    assert requests_with_code(model) == [False] and "not rolled back" in told(model)
