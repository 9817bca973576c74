"""Thinking, and replies that are not whole."""

import pytest
from anyio import Event

from langcode.coa import CoAAgent, Step
from langcode.models import ModelReply, OpenAIModel, ScriptedModel
from tests.coa.kit import run
from tests.support.openai_server import OpenAIServer

DOUBT, PLAN = "[FUNC pay(900) = y1] is too much.</think>", "[FUNC pay(9) = y1] [FUNC pay(y1 + 1) = y2]"


@pytest.fixture
def pay():
    def pay(amount: int) -> int:
        pay.amounts.append(amount)
        return amount

    pay.amounts = []
    return pay


def test_a_call_in_thinking_is_never_made(pay):
    with OpenAIServer([f"<think>{DOUBT}{PLAN}", DOUBT + PLAN]) as server:
        models = [OpenAIModel("m", base_url=server.url, thinks_first=first) for first in (False, True)]
        for model in [*models, lambda _: DOUBT + PLAN, ScriptedModel([f"<think>{DOUBT}{PLAN}"])]:
            assert CoAAgent(model, [pay], refine=False).run("Pay.").answer == "9 10"
    assert pay.amounts == [9, 10] * 4


def test_thinking_that_streams_with_no_opening_tag_is_reported_and_then_held():
    amounts = []

    class Model:
        async def generate(self, request, on_text):
            self.paid = Event()
            await on_text(DOUBT[:25])
            if not amounts:
                await self.paid.wait()
            await on_text(DOUBT[25:] + PLAN)
            return ModelReply(DOUBT + PLAN)

    async def pay(amount: int):
        amounts.append(amount)
        model.paid.set()
        return amount

    agent = CoAAgent(model := Model(), [pay], refine=False, max_repairs=0)
    first, second = agent.run("Pay."), agent.run("Pay.")
    assert (first.answer, second.answer, amounts) == ("9 10", "9 10", [900, 9, 10, 9, 10])
    assert [call.args for call in first.repairs[0].calls] == [(900,)] and second.repairs == []


def test_a_plan_that_the_server_gave_up_on_is_no_answer():
    reply = run(ModelReply("It is", finish="error"))
    assert not reply.success and "gave up" in reply.answer


def test_a_limit_spent_on_thinking_is_named_and_not_repaired():
    reply = run(ModelReply("<think>Hmm", finish="length"), "Unused")
    assert "whole token limit thinking" in reply.problems[0] and reply.repairs == []


def test_a_users_parser_is_not_given_half_a_plan(pay):
    def parser(plan):
        return [Step("pay", plan.split()[1], "y1", 0, len(plan))]

    assert not run(ModelReply("pay 9", finish="length"), tools=[pay], parser=parser).success
    assert pay.amounts == []
