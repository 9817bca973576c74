import itertools

import pytest

from langcode.coa import CoAAgent
from langcode.models import ModelReply, ScriptedModel
from tests.coa.kit import TOOLS, last_prompt, run


def test_the_model_sees_its_plan_the_error_and_what_worked():
    first = '[FUNC add(1, 2) = y1] [FUNC fail("rate limit") = y2]'
    model = ScriptedModel([first, "[FUNC add(1, 2) = y1] [FUNC add(y1, 1) = y2]", "Four."])
    reply = CoAAgent(model, TOOLS).run("q")
    _, plan, complaint = model.requests[1].messages
    assert plan == {"role": "assistant", "content": first}
    assert "RuntimeError: rate limit" in complaint["content"]
    assert "[FUNC add(1, 2) = y1] gave 3" in complaint["content"]
    assert (reply.success, reply.answer, [repair.plan for repair in reply.repairs]) == (
        True,
        "Four.",
        [first],
    )
    assert [call.reused for call in reply.calls] == [True, False]


@pytest.mark.parametrize(
    "again",
    [
        "[FUNC echo([3]) = y1] [FUNC send(y1, 'Ann') = y2]",
        '[FUNC send(to="Ann", items=[3], urgent=False) = y5]',
        "[FUNC send([1 + 2], 'Ann') = y1]",
    ],
)
def test_a_call_that_succeeded_does_not_run_again_however_it_is_rewritten(again):
    sent = []

    def send(items, to, urgent=False):
        sent.append(to)

    reply = run(
        "[FUNC echo([3]) = y1] [FUNC send(y1, 'Ann') = y2] [FUNC fail() = y3]", again, tools=[*TOOLS, send]
    )
    assert (reply.success, sent) == (True, ["Ann"])


def test_a_changed_input_runs_its_dependents_again():
    plan = "[FUNC add(y1, 1) = y2] [FUNC echo({}) = y1]"
    assert run(plan.format(1) + "[FUNC fail() = y3]", plan.format(5)).answer == "6 5"


def test_equal_calls_in_one_plan_each_run_and_each_is_reused_once():
    rolls = itertools.count(1)

    async def roll():
        return next(rolls)

    two = "[FUNC roll() = y1] [FUNC roll() = y2] "
    reply = run(two + "[FUNC fail() = y3]", two + "[FUNC roll() = y3]", tools=[*TOOLS, roll])
    assert sorted(call.result for call in reply.calls) == [1, 2, 3]


def test_results_are_not_kept_from_one_question_to_the_next():
    agent = CoAAgent(lambda _: "[FUNC __next__() = y1]", [itertools.count(1).__next__], refine=False)
    assert [agent.run("q").answer, agent.run("q").answer] == ["1", "2"]


def test_a_plan_that_only_patches_keeps_the_earlier_results():
    first = "[FUNC add(1, 2) = y1] [FUNC echo('kept') = y2] [FUNC ad(y1, 1) = y3]"
    model = ScriptedModel([first, "[FUNC add(y1, 1) = y3]", "Done."])
    reply = CoAAgent(model, TOOLS).run("q")
    assert [call.result for call in reply.calls] == [3, "kept", 4]
    assert '"kept"' in last_prompt(model)


def test_repairs_are_bounded_and_the_reply_says_that_they_failed():
    model = ScriptedModel(["The total is [FUNC fail() = y1]."] * 9)
    reply = CoAAgent(model, TOOLS, max_repairs=2).run("q")
    assert (reply.success, len(model.requests), len(reply.repairs)) == (False, 3, 2)
    assert reply.answer.startswith("I could not answer")
    assert "no luck" in reply.answer


def test_a_guess_in_place_of_a_failed_tool_is_no_answer():
    reply = run("[FUNC fail() = y1]", "It is probably 42.")
    assert not reply.success
    assert "42" not in reply.answer
    assert "no luck" in reply.answer


def test_a_model_may_find_that_it_needed_no_tool():
    assert run("[FUNC capital('France') = y1]", "Paris.").answer == "Paris."
    assert not run("[FUNC capital('France') = y1]", "It is y1.").success


def test_a_plan_that_was_cut_off_is_repaired():
    reply = run(ModelReply("[FUNC add(1, 2) = y1] and then", finish="length"), "[FUNC add(1, 2) = y1]")
    assert "cut off" in reply.repairs[0].problems[0]
    assert reply.answer == "3"


def test_a_refusal_is_not_argued_with():
    reply = run(ModelReply("No.", finish="refusal"), "unused")
    assert (reply.problems, reply.repairs) == (["The model refused, or its reply was filtered. No."], [])


def test_a_complaint_stays_short():
    model = ScriptedModel(["".join(f"[FUNC fail('{'x' * 9000}') = y{n}]" for n in range(50)), "?"])
    CoAAgent(model, TOOLS).run("q")
    assert "And 40 more" in last_prompt(model)
    assert len(last_prompt(model)) < 25_000
