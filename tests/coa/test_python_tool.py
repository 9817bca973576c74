import pytest

from langcode.coa import python_tool
from tests.coa.kit import TOOLS, agent_for, run


def test_code_runs_in_the_kernel_and_values_keep_their_types(jupyter):
    plan = """
    [FUNC add(-5, 2) = y1]
    [FUNC python("import math\\n[y1 ** 2, math.factorial(n)]", n=5) = y2]
    [FUNC add(y2[0], y2[1]) = y3]
    [FUNC python("print('total', y3)") = y4]
    [FUNC python("range") = y5]
    """
    reply = run(plan, tools=[*TOOLS, python_tool(jupyter)])
    assert [call.result for call in reply.calls] == [-3, [9, 120], 129, "total 129", "range"]
    assert jupyter.run_cell("math.floor(n)").text.strip() == "5"


def test_code_that_assigns_to_underscore_does_not_hide_later_values(jupyter):
    plan = '[FUNC python("for _ in range(3): pass\\n41 + 1") = y1] [FUNC python("y1 + 7") = y2]'
    assert [call.result for call in run(plan, tools=[python_tool(jupyter)]).calls] == [42, 49]


def test_a_tools_output_reaches_the_code_as_data(jupyter):
    def page():
        return "1 / 0"

    tools = [page, python_tool(jupyter, name="calculate")]
    plan = '[FUNC page() = y1] [FUNC calculate("y1") = y2] [FUNC calculate("len(y1)") = y3]'
    assert [call.result for call in run(plan, tools=tools).calls] == ["1 / 0", "1 / 0", 5]


@pytest.mark.anyio
async def test_parallel_calls_do_not_see_each_others_arguments(jupyter):
    plan = " ".join(f'[FUNC python("n * 2", n={n}) = y{n}]' for n in range(6))
    assert (await agent_for(plan, tools=[python_tool(jupyter)]).arun("q")).answer == "0 2 4 6 8 10"


def test_errors_go_back_to_the_model_and_a_timeout_stops_the_cell(jupyter):
    tools = [python_tool(jupyter)]
    assert "ZeroDivisionError" in run('[FUNC python("1 / 0") = y1]', tools=tools).problems[0]
    assert "did not finish" in run('[FUNC python("while True: pass") = y1]', tools=tools, timeout=300).answer
    assert run('[FUNC python("6 * 7") = y1]', tools=tools).answer == "42"


@pytest.mark.parametrize("is_async", [False, True])
def test_any_object_with_run_cell(jupyter, is_async):
    class Sync:
        def run_cell(self, code, timeout=None):
            return jupyter.run_cell(code, timeout)

    class Async:
        async def run_cell(self, code, timeout=None):
            return await jupyter.as_async().run_cell(code, timeout)

    tools = [*TOOLS, python_tool(Async() if is_async else Sync())]
    plan = """[FUNC echo("'") = y1] [FUNC python("[y1, n]", n=2) = y2] [FUNC python("range") = y3]"""
    assert [call.result for call in run(plan, tools=tools).calls] == ["'", ["'", 2], "range"]
    assert "not JSON data" in run('[FUNC python("n", n=b"") = y1]', tools=tools).problems[0]
