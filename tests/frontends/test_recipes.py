"""docs/recipes.md against the real SDK, with a model that calls the tool."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.frontends.serving import PIXEL, SHOW_PIXEL
from tests.support.openai_server import OpenAIServer, Raw

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
ARGUMENTS = json.dumps({"code": f"print(1234 * 2); {SHOW_PIXEL}"})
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


def test_the_model_gets_the_cells_text_and_image(tmp_path):
    (script := tmp_path / "recipe.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)))
    with OpenAIServer([CALL, "Done."]) as server:
        environ = os.environ | {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}
        done = subprocess.run(
            [sys.executable, script], cwd=tmp_path, env=environ, capture_output=True, text=True
        )
    assert done.stdout == "Done.\n", done.stderr
    (output,) = (
        item["output"] for item in server.requests[1]["input"] if item.get("type") == "function_call_output"
    )
    parts = {part["type"]: part for part in output}
    assert "2468" in parts["input_text"]["text"]
    assert parts["input_image"]["image_url"].endswith(PIXEL)
