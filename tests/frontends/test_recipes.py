"""docs/recipes.md against the real packages, with a model that calls the tool."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.frontends.serving import PIXEL, SHOW_PIXEL
from tests.support.openai_server import OpenAIServer, Raw

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
ARGUMENTS = json.dumps({"code": f"print(1234 * 2); {SHOW_PIXEL}"})
# With an id of its own: LangGraph would replace it with the next answer, if that had the same.
CALL = Raw(
    json.dumps(
        {
            "id": "resp_call",
            "object": "response",
            "model": "m",
            "status": "completed",
            "created_at": 0,
            "output": [
                {"type": "function_call", "call_id": "call_1", "name": "run_code", "arguments": ARGUMENTS}
            ],
        }
    )
)


def follow(title, answers, folder, edit=lambda source: source):
    start, *sections = PAGE.split("\n## ")
    (section,) = (each for each in sections if each.startswith(title))
    source = "\n".join(re.findall(r"```python\n(.*?)```", start + section, re.S))
    (script := folder / "recipe.py").write_text(edit(source))
    with OpenAIServer(answers) as server:
        environ = os.environ | {
            "OPENAI_BASE_URL": server.url,
            "OPENAI_API_KEY": "none",
            "HF_HUB_OFFLINE": "1",
        }
        environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
        done = subprocess.run(
            [sys.executable, script], cwd=folder, env=environ, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1], server.requests


@pytest.mark.parametrize("title", ["OpenAI", "LangGraph", "pydantic-ai"])
def test_the_model_gets_the_cells_text_and_image(title, tmp_path):
    answer, requests = follow(title, [CALL, "Done."], tmp_path)
    assert answer == "Done."
    (output,) = (
        item["output"] for item in requests[1]["input"] if item.get("type") == "function_call_output"
    )
    parts = {part["type"]: part for part in output}
    assert "2468" in parts["input_text"]["text"]
    assert parts["input_image"]["image_url"].endswith(PIXEL)


def test_smolagents_runs_its_code_and_calls_its_tools_from_the_kernel(tmp_path):
    tool = '''
import smolagents
@smolagents.tool
def double(number: int) -> int:
    """Double a number.

    Args:
        number: The number.
    """
    return 2 * number
'''

    def with_a_tool(source):
        source = source.replace("CodeAgent([]", "CodeAgent([double]")
        return tool + source.replace("run(QUESTION)", "run(QUESTION, additional_args={'given': 1234})")

    steps = ["x = double(number=given); print(x)", "final_answer([x, get_ipython() is not None])"]
    answer, requests = follow("smolagents", [f"<code>{step}</code>" for step in steps], tmp_path, with_a_tool)
    assert "2468" in json.dumps(requests[1]["messages"][-1])
    assert answer == "[2468, True]"
