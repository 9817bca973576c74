"""`checks=` is the agent's whole policy: each doubt can be left out, reordered, or written by the caller."""

import json

import pytest

from langcode.agent import DEFAULT_CHECKS, CheckFinished, CodeAgent, Verdict, grade
from langcode.errors import UsageError
from langcode.jupyter import Jupyter
from langcode.models import ScriptedModel
from langcode.tools import as_tool
from tests.agent.conftest import agents_on, py, told

BARE = ["imports", "execution"]
DOUBTFUL = {
    "lost_data": ("answer = len(orders.dropna())", "lost data: 9 → 1 row"),
    "typed_table": (
        "orders = pd.DataFrame({'net': [1]})\nanswer = len(orders)",
        "replaced the table `orders`",
    ),
    "nan_comparison": ("p = float('nan')\nanswer = float(p < 1)", "`p` is NaN"),
    "typed_value": ("answer = 41", "was typed in"),
    "nan_value": ("answer = 1 + float('nan')", "holds NaN"),
}


def all_but(name):
    return [each for each in DEFAULT_CHECKS if each != name]


def few_rows(solution, jupyter):
    return Verdict(True, warnings=("There are few rows.",) if "few" in solution.code else ())


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with Jupyter.local(cwd=tmp_path_factory.mktemp("checks")) as jupyter:
        jupyter.run_cell("import pandas as pd")
        yield jupyter


@pytest.fixture
def agent_with_orders(session):
    """Like `agent_of`, but each agent starts with a fresh table `orders`, which is mostly gaps."""

    def make(*replies, **options):
        session.run_cell(
            "globals().pop('answer', None); orders = pd.DataFrame({'id': 1, 'net': [1] + [None] * 8})"
        )
        return agents_on(session)(*replies, **options)

    return make


@pytest.mark.parametrize("method", ["run", "chat"])
@pytest.mark.parametrize("name", DOUBTFUL)
def test_each_doubt_is_raised_by_its_own_check_and_by_no_other(agent_with_orders, name, method):
    code, warning = DOUBTFUL[name]
    for checks, is_doubted in [(None, True), ([*BARE, name], True), (all_but(name), False), (BARE, False)]:
        agent, model = agent_with_orders(py(code), py(code), checks=checks)
        result = getattr(agent, method)("Go", returns=float)
        assert result.success and len(model.requests) == (2 if is_doubted else 1)
        assert [warning in each for each in result.warnings] == ([True] if is_doubted else [])


def test_checks_that_warn_give_no_verdict_and_no_event(agent_with_orders):
    stream = agent_with_orders(py("orders.dropna()"))[0].stream("Go", "assert True")
    events = [json.loads(event.to_json()) for event in stream if event.type == "check_finished"]
    assert [event["verdict"]["check"] for event in events] == [*BARE, "tests"]
    assert list(events[0]["verdict"]) == ["passed", "feedback", "hints", "check", "tests"]
    assert len(stream.result.best.verdicts) == 3 and len(stream.result.warnings) == 1


def test_calls_are_not_watched_without_the_check_for_lost_data(agent_with_orders, session):
    code = py("def load(): return orders.dropna()")
    for checks, is_rewritten in [(None, True), (all_but("lost_data"), False)]:
        agent_with_orders(code, checks=checks)[0].run("Go")
        assert session.evaluate("load.__code__.co_names != ('orders', 'dropna')") == is_rewritten


def test_warnings_come_in_the_order_of_the_list(agent_with_orders):
    code = py("few = orders.dropna()\np = float('nan')\np < 1")
    checks = ["lost_data", "execution", few_rows, "nan_comparison"]
    forwards = agent_with_orders(code, checks=checks)[0].run("Go").warnings
    assert ["lost data" in forwards[0], "few rows" in forwards[1], "NaN" in forwards[2]] == [True] * 3
    assert agent_with_orders(code, checks=checks[::-1])[0].run("Go").warnings == forwards[::-1]


def test_an_own_warning_reaches_the_model_the_events_and_the_caller(agent_of):
    agent, model = agent_of(py("few = 1"), "Done.", checks=[*DEFAULT_CHECKS, few_rows])
    stream = agent.stream_chat("Go")
    events = list(stream)
    *_, checked = [event for event in events if event.type == "check_finished"]
    assert stream.result.warnings == ["There are few rows."] and "Warning: There are few rows." in told(model)
    assert events[-1].warnings == checked.verdict.warnings == ("There are few rows.",)
    assert CheckFinished.model_validate_json(checked.to_json()) == checked


@pytest.mark.parametrize("method", ["run", "chat"])
def test_an_own_warning_gives_a_value_one_more_chance(agent_of, method):
    agent, model = agent_of(py("answer = len('few')"), py("answer = len('many')"), checks=[*BARE, few_rows])
    result = getattr(agent, method)("Go", returns=int)
    assert (result.value, result.warnings, result.attempts[0].failure.check) == (4, [], "doubts")
    assert "There are few rows." in told(model)


def test_an_attempt_that_fails_has_no_warnings(agent_of):
    run = agent_of(py("few = 1 / 0"), checks=[few_rows, *DEFAULT_CHECKS], max_attempts=1)[0].run("Go")
    assert (run.success, run.best.warnings, run.warnings) == (False, [], [])


def test_warnings_must_be_several_strings(agent_of):
    agent, _ = agent_of(py("1"), checks=[lambda solution, jupyter: Verdict(True, warnings="Few rows.")])
    with pytest.raises(UsageError, match="tuple of strings"):
        agent.run("Go")


@pytest.mark.parametrize(
    ("checks", "objection", "warnings", "unsupported"),
    [
        (None, "You have run no code", 1, ["41"]),
        (["unsupported_numbers", "unread_file"], "No output shows 41", 1, ["41"]),
        (all_but("unread_file"), "No output shows 41", 0, ["41"]),
        (all_but("unsupported_numbers"), "You have run no code", 1, []),
        (BARE, None, 0, []),
    ],
)
def test_the_checks_of_a_chats_answer(agent_of, tmp_path, checks, objection, warnings, unsupported):
    (tmp_path / "a.csv").write_text("region\nnorth")
    agent, model = agent_of("It is 41.", "It is 41.", checks=checks)
    reply = agent.chat("How many rows has a.csv?")
    assert (reply.success, len(reply.warnings), reply.unsupported) == (True, warnings, unsupported)
    assert objection in told(model, 1) if objection else len(model.requests) == 1


def test_a_typed_in_value_is_not_unsupported_without_that_check(agent_of):
    assert agent_of(py("answer = 41"), checks=BARE)[0].chat("Go", returns=int).unsupported == []


def test_a_program_that_only_searches_for_tools_passes_without_that_check(agent_of):
    tools = [as_tool(lambda: 1, name=f"tool_{n}") for n in range(40)]
    for checks, failure in [(None, "search"), (all_but("search"), None)]:
        agent, _ = agent_of(py("print(search_tools('tool'))"), tools=tools, checks=checks, max_attempts=1)
        assert getattr(agent.run("Go").best.failure, "check", None) == failure


@pytest.mark.parametrize("roll_back", [True, False])
def test_grade_warns_only_if_it_is_asked_to(session, roll_back):
    def graded(**options):
        session.run_cell("orders = pd.DataFrame({'net': range(9)})")
        code = "orders = few = orders[orders.net > 7]"
        return grade(code, "assert len(few) == 1", session, roll_back=roll_back, **options)

    plain, doubted = graded(), graded(checks=[*DEFAULT_CHECKS, few_rows])
    assert (plain.passed, plain.warnings, plain.changes) == (True, [], None)
    assert doubted.passed and "9 → 1 row" in doubted.warnings[0]
    assert doubted.warnings[1:] == ["There are few rows."]


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match=r"'lost-data' is not a check.*lost_data, typed_table"):
        CodeAgent(ScriptedModel([]), checks=["lost-data"])
