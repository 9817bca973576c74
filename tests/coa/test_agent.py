import asyncio
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import langcode.coa
from langcode.coa import Call, CoAAgent, CoAEvent, Step
from langcode.errors import PlanError, UsageError
from langcode.models import ModelReply, ScriptedModel, Usage
from tests.coa.kit import TOOLS, add, agent_for, last_prompt, run

PLAN = "Sally has [FUNC add(3, 2) = y1] apples,\nthen [FUNC multiply(y1, 3) = y2]."
FILLED = "Sally has [FUNC add(3, 2) = 5] apples,\nthen [FUNC multiply(5, 3) = 15]."


def test_public_names():
    names = {"Call", "CoAAgent", "CoAEvent", "CoAReply", "Repair", "Step", "parse_plan", "python_tool"}
    assert set(langcode.coa.__all__) == names


def test_plan_fill_and_refine():
    model = ScriptedModel([ModelReply(PLAN, usage=Usage(10, 5)), ModelReply("15 apples.", usage=Usage(7, 1))])
    reply = CoAAgent(model, tools=TOOLS).run("How many {apples}?")
    assert (reply.answer, reply.plan, reply.filled_plan) == ("15 apples.", PLAN, FILLED)
    assert [(call.tool, call.args, call.result) for call in reply.calls] == [
        ("add", (3, 2), 5),
        ("multiply", (5, 3), 15),
    ]
    assert (str(reply), reply.usage) == ("15 apples.", Usage(17, 6))
    asked = model.requests[0].messages[0]["content"]
    assert 'def add(a: int, b: int) -> int:\n    """Add two numbers."""' in asked
    assert "How many {apples}?" in asked
    assert FILLED in last_prompt(model)


def test_without_refining_the_answer_is_the_plan_with_its_results():
    assert run(PLAN).answer == "Sally has 5 apples,\nthen 15."


def test_a_plan_without_calls_is_the_answer():
    reply = CoAAgent(ScriptedModel(["The slope is y2 - y1."]), TOOLS).run("q")
    assert (reply.success, reply.answer, reply.calls) == (True, "The slope is y2 - y1.", [])


def test_the_answer_is_not_parsed():
    reply = CoAAgent(ScriptedModel([PLAN, "y1 [FUNC fail() = y3]"]), TOOLS).run("q")
    assert (reply.success, reply.answer, len(reply.calls)) == (True, "y1 [FUNC fail() = y3]", 2)


def test_an_empty_or_unfinished_answer():
    assert CoAAgent(ScriptedModel([PLAN, ""]), TOOLS).run("q").answer == run(PLAN).answer
    reply = CoAAgent(ScriptedModel([PLAN, ModelReply("She has 1", finish="length")]), TOOLS).run("q")
    assert reply.problems == ["The model's reply was cut off at its token limit."]


def test_a_long_result_is_cut_for_the_model_and_whole_for_tools():
    def page():
        return "a" * 500_000 + "end"

    reply = run("[FUNC page() = y1] y1 y1 [FUNC len(y1) = y2]", tools=[page, len])
    assert reply.calls[1].result == 500_003
    assert len(reply.filled_plan) < 25_000
    assert "characters left out" in reply.filled_plan


def test_history_grows_by_two_messages_a_turn_and_moves_to_another_agent():
    model = ScriptedModel([PLAN, "15"] * 6)
    agent = CoAAgent(model, TOOLS)
    for turn in range(5):
        agent.chat(f"turn {turn}")
    assert [len(request.messages) for request in model.requests] == [1, 1, 3, 3, 5, 5, 7, 7, 9, 9]
    assert agent.history[-2:] == [
        {"role": "user", "content": "turn 4"},
        {"role": "assistant", "content": "15"},
    ]
    agent.run("alone")
    assert (len(model.requests[-1].messages), len(agent.history)) == (1, 10)

    other = ScriptedModel(["Hello."])
    CoAAgent(other, history=json.loads(json.dumps(agent.history))).chat("again")
    assert other.requests[0].messages[:-1] == agent.history
    agent.reset()
    assert agent.history == []


def test_sync_calls_work_inside_a_running_loop():
    async def main():
        return agent_for("Hi.").chat("q").answer

    assert asyncio.run(main()) == "Hi."


def test_events_come_in_order():
    agent = CoAAgent(ScriptedModel(["[FUNC ad() = y1]", PLAN, "15\napples"]), TOOLS)
    with agent.stream("q", chat=True) as stream:
        events = list(stream)
    assert [(event.type, event.call.status if event.call else event.text) for event in events[3:]] == [
        *(("plan_text", line) for line in PLAN.splitlines(keepends=True)),
        *[("call_started", "running"), ("call_finished", "ok")] * 2,
        ("filled_plan", FILLED),
        ("answer_text", "15\n"),
        ("answer_text", "apples"),
    ]
    assert [event.type for event in events[:3]] == ["plan_text", "call_finished", "repair"]
    assert stream.result.answer == agent.history[-1]["content"] == "15\napples"


@pytest.mark.anyio
async def test_async_forms():
    agent = agent_for(PLAN, "Hi.")
    async with agent.astream("q") as stream:
        answer = "".join([event.text async for event in stream if event.type == "answer_text"])
    assert answer == stream.result.answer == "Sally has 5 apples,\nthen 15."
    assert (await agent.achat("q")).answer == "Hi."
    assert len(agent.history) == 2


def test_event_json_matches_its_fixture():
    call = Call("y2", "add", "[FUNC add(y1, b=2) = y2]", ("y1",), (1,), {"b": 2}, "ok", 3)
    stored = (Path(__file__).parent / "fixtures" / "event-v1.json").read_text()
    event = CoAEvent("call_finished", call=call)
    assert json.loads(event.to_json()) == json.loads(stored) | {"time": event.time.isoformat()}


@pytest.mark.parametrize(
    "result",
    [object(), float("nan"), b"\xff", {(1, 2): {3}}, 10**5000, "\ud800"],
    ids=lambda it: type(it).__name__,
)
def test_any_result_has_strict_json(result):
    text = CoAEvent("call_finished", call=Call("y1", "f", "", result=result)).to_json()
    assert json.loads(text, parse_constant=pytest.fail)["call"]["result"]


def test_showing_a_result_does_not_use_it_up():
    result = iter([1, 2])
    CoAEvent("call_finished", call=Call("y1", "f", "", result=[result])).to_json()
    assert list(result) == [1, 2]


def test_verbose_prints_the_steps(capsys):
    run(PLAN)
    assert capsys.readouterr().out == ""
    run("[FUNC fail('\\x1b[2J') = y1]", PLAN, verbose=True)
    printed = capsys.readouterr().out
    for part in ("y1 failed: RuntimeError", "== Repair ==", "calling multiply(5, 3)", "y2 = 15", FILLED):
        assert part in printed
    assert printed.endswith("== Answer ==\nSally has 5 apples,\nthen 15.\n")
    assert "\x1b" not in printed


def test_the_drawing_has_each_call_below_its_inputs_and_text_stays_text():
    plan = "[FUNC echo(y2) = y1] [FUNC echo('<script>&') = y2] [FUNC echo(y3) = y3] <b>"
    page = ElementTree.fromstring(run(plan)._repr_html_())
    first, second, cyclic = (float(box.get("y")) for box in page.findall(".//{*}rect"))
    assert second < first < cyclic
    assert page.find(".//{*}script") is None
    assert '= "<script>&"' in "".join(page.itertext())


def test_both_prompts_can_be_replaced():
    model = ScriptedModel([PLAN, "15"])
    prompts = {
        "plan_prompt": "{{P}} {question} {functions}",
        "refine_prompt": "R {question} {prev_reasoning}",
    }
    CoAAgent(model, TOOLS, **prompts).run("q")
    assert model.requests[0].messages[0]["content"].startswith("{P} q def add(")
    assert last_prompt(model) == f"R q {FILLED}"


def test_the_parser_can_be_replaced():
    def parser(plan):
        if "<<" not in plan:
            raise PlanError("Use <<y1 = f(x)>>.")
        for match in re.finditer(r"<<(\w+) = (\w+)\((.*?)\)>>", plan):
            yield Step(match[2], match[3], match[1], *match.span())

    reply = run("[FUNC fail() = y1]", "<<y1 = add(1, 2)>> and <<y2 = add(y1, 1)>>", parser=parser)
    assert (reply.repairs[0].problems, reply.answer) == (["Use <<y1 = f(x)>>."], "3 and 4")
    with pytest.raises(UsageError, match="Step objects"):
        run("plan", parser=str.split)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [add, add]}, "Two tools are called add"),
        ({"tools": add}, "list of functions"),
        ({"max_repairs": -1}, "max_repairs must be"),
        ({"max_concurrency": 0}, "max_concurrency must be"),
        ({"timeout": 0}, "greater than zero"),
        ({"plan_prompt": "{functions}"}, "lacks {question}"),
        ({"plan_prompt": '{question} {"a": 1}'}, "unknown slot"),
        ({"refine_prompt": "{prev_reasoning} }"}, "cannot be read"),
        ({"parser": "json"}, "parser must be a function"),
        ({"history": ["hello"]}, "history must be"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        CoAAgent(ScriptedModel([]), **options)


@pytest.mark.parametrize("question", ["", " \n", None])
def test_a_question_is_needed(question):
    with pytest.raises(UsageError, match="question"):
        agent_for("plan").run(question)
