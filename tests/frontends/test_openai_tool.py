import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionFunctionToolParam
from openai.types.responses import FunctionToolParam
from pydantic import TypeAdapter

from langcode.errors import UsageError
from langcode.frontends.openai import arun_calls, run_calls, tool_definition, tool_messages
from langcode.jupyter import AsyncJupyter, ExecutionResult, ImageString
from tests.frontends.serving import PIXEL, SHOW_PIXEL
from tests.support.openai_server import Answer, OpenAIServer

URL = f"data:image/png;base64,{PIXEL}"


def completion(*calls):
    calls = [
        {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    choice = {
        "index": 0,
        "finish_reason": "tool_calls",
        "message": {"role": "assistant", "tool_calls": calls},
    }
    return ChatCompletion(id="1", created=0, model="m", object="chat.completion", choices=[choice])


def cell(code):
    return "run_code", json.dumps({"code": code})


@pytest.mark.parametrize(
    ("api", "kind"), [("responses", FunctionToolParam), ("chat", ChatCompletionFunctionToolParam)]
)
def test_the_definition_is_what_the_sdk_describes(api, kind):
    assert TypeAdapter(kind).validate_python(tool_definition(api)) == tool_definition(api)


def test_a_loop_over_responses(jupyter):
    answers = [Answer(tool_arguments=cell(f"print(6 * 7); {SHOW_PIXEL}")[1]), "It is 42."]
    with OpenAIServer(answers) as server, openai.OpenAI(base_url=server.url, api_key="none") as client:
        items = [{"role": "user", "content": "Multiply."}]
        while True:
            response = client.responses.create(model="m", input=items, tools=[tool_definition()])
            if not (outputs := run_calls(jupyter, response)):
                break
            items += [*response.output, *outputs]
    assert server.requests[1]["input"][-1] == {
        "type": "function_call_output",
        "call_id": "call_1",
        "output": [
            {"type": "input_text", "text": "42\n[image]"},
            {"type": "input_image", "image_url": URL, "detail": "auto"},
        ],
    }


def test_in_chat_images_follow_all_of_a_turns_tool_messages(jupyter):
    messages = run_calls(jupyter, completion(cell(f"x = 1; {SHOW_PIXEL}"), ("weather", "{}"), cell("x + 1")))
    assert [(each["role"], each.get("tool_call_id")) for each in messages] == [
        ("tool", "call_0"),
        ("tool", "call_2"),
        ("user", None),
    ]
    assert messages[1]["content"] == "2"
    assert messages[2]["content"][1] == {"type": "image_url", "image_url": {"url": URL}}


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_bad_arguments_and_timeouts_go_back_to_the_model():
    bad = [("run_code", arguments) for arguments in ['{"code": "1', "[]", '{"code": 1}', "{}", ""]]
    async with AsyncJupyter.local(timeout=500) as jupyter:
        *refused, slow = await arun_calls(
            jupyter, completion(*bad, ("run_code", '{"code": "while 1:\n pass"}'))
        )
    assert [message["content"][:12] for message in refused] == ["Nothing ran."] * 5
    assert "timed out after 500 ms" in slow["content"]


def test_images_that_a_provider_would_refuse_are_left_out_and_counted():
    images = [ImageString("base64.png", content) for content in [*"0123456789", "A" * 6_000_000]]
    (message,) = tool_messages({"call": ExecutionResult([], False, "", images)})
    text, *sent = message["output"]
    assert "".join(part["image_url"][-1] for part in sent) == "3456789"
    assert "3 of 11 images left out" in text["text"]
    assert "image 8 was left out, since it is too large and cannot be read" in text["text"]


def test_misuse_is_explained(jupyter):
    with pytest.raises(UsageError, match="'responses' or 'chat'"):
        tool_definition("completions")
    with pytest.raises(UsageError, match="call_id"):
        tool_messages(jupyter.run_cell("1"))
    with pytest.raises(UsageError, match="whole"):
        run_calls(jupyter, completion().choices[0].message)
