import json

import pytest

from langcode.agent import CodeAgent
from langcode.errors import ModelError
from langcode.models import OpenAIModel, Usage
from tests.agent.conftest import py
from tests.support.openai_server import Answer, OpenAIServer, Refuse

both_apis = pytest.mark.parametrize("api", ["chat", "responses"])


@both_apis
def test_a_forced_tool_call(jupyter, api):
    fields = {"prefix": "Root.", "imports": "import math", "code": "print(math.sqrt(9))"}
    with OpenAIServer(Answer(tool_arguments=json.dumps(fields))) as server:
        run = CodeAgent(OpenAIModel("m", base_url=server.url, api=api), jupyter, reply_format="tool").run(
            "Go"
        )
    assert (run.solution.model_dump(), run.result.text.strip(), run.usage) == (fields, "3.0", Usage(10, 5))
    assert "solution" in json.dumps(server.requests[0]["tool_choice"])


def test_auto_asks_other_servers_for_fenced_code_and_sends_nothing_more(jupyter):
    with OpenAIServer(Answer(py("1"), usage=None)) as server:
        run = CodeAgent(OpenAIModel("m", base_url=server.url), jupyter).run("Go")
    assert run.success and run.usage == Usage(None, None)
    assert server.requests[0].keys() == {"model", "messages"}


@both_apis
@pytest.mark.parametrize("to_tools", [Refuse(400, "tools are not supported"), py("1"), "I have no tools."])
def test_a_server_without_tools_gets_fenced_requests_from_then_on(jupyter, api, to_tools):
    with OpenAIServer(lambda body: to_tools if "tools" in body else py("1")) as server:
        agent = CodeAgent(OpenAIModel("m", base_url=server.url, api=api), jupyter, reply_format="tool")
        assert agent.run("Go").success and agent.run("Again").success
    assert ["tools" in body for body in server.requests[1:]] == [False] * (len(server.requests) - 1)
    assert "```python block" in json.dumps(server.requests[1])


def test_a_dropped_stream_runs_nothing_and_keeps_the_attempts(jupyter):
    answers = [py("1 / 0"), Answer("x = 1\nprint(x)", drop="abruptly")]
    with OpenAIServer(answers) as server, pytest.raises(ModelError) as caught:
        list(CodeAgent(OpenAIModel("m", base_url=server.url), jupyter).stream("Go"))
    assert len(caught.value.attempts) == 1 and jupyter.run_cell("x").error
