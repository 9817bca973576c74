import pytest

from langcode.coa import CoAAgent
from langcode.models import ScriptedModel
from langcode.tools import as_tool
from tests.coa.kit import add, echo, last_prompt, run

SEARCH = '[FUNC search_tools("add numbers") = y1]'


@pytest.fixture(scope="module")
def tools():
    return [add, *(as_tool(echo, f"filler_{n}", "Does nothing of use.") for n in range(200))]


def test_the_model_searches_and_plans_again_without_spending_a_repair(tools):
    model = ScriptedModel([SEARCH, "[FUNC add(1, 2) = y1]"])
    reply = CoAAgent(model, tools, refine=False, max_repairs=0).run("What is 1 + 2?")
    first = model.requests[0].messages[0]["content"]
    assert "def search_tools" in first and "def add" not in first and first.count("filler_") <= 10
    assert "def add(a: int, b: int)" in last_prompt(model)
    assert (reply.answer, reply.repairs, [call.tool for call in reply.calls]) == ("3", [], ["add"])


def test_searching_for_ever_is_no_answer(tools):
    reply = run(*[SEARCH] * 4, tools=tools, max_repairs=0)
    assert not reply.success and "No more searches" in reply.answer


def test_a_frameworks_tool():
    langchain = pytest.importorskip("langchain_core.tools")
    assert run("[FUNC add(1, b=2) = y1]", tools=[langchain.tool(add)]).answer == "3"
