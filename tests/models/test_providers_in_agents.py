"""A provider's name, and a pydantic-ai model object, in each agent and front end."""

import gc
import json
import logging
import os
import subprocess
import sys

import pytest

from langcode import CodeAgent
from langcode.agent import ModelText
from langcode.autograms import read_autogram
from langcode.coa import CoAAgent
from langcode.evals import evaluate
from langcode.frontends._cli.doctor import examine_model
from langcode.models import Usage
from tests.coa.kit import add
from tests.models.test_openai import KEY
from tests.models.test_providers import both_providers, native, temperatures
from tests.support.provider_server import ProviderServer, Rich

QUESTION = {"question": "Set x.", "hidden_tests": "assert x == 42"}
ANSWER = "```python\nx = 42\nprint(x)\n```"


def environment(prefix, server):
    url = {"anthropic": "ANTHROPIC_BASE_URL", "google": "GOOGLE_GEMINI_BASE_URL"}[prefix]
    return {url: server.url, "LANGCODE_MODEL": f"{prefix}:m"}


def test_the_environments_model_repairs_its_code_and_plans_and_talks(jupyter, monkeypatch):
    answers = [
        "```python\n1 / 0\n```",
        Rich(ANSWER, cached=8),
        "[FUNC add(1, 2) = y1]",
        "Three.",
        "Good day.",
    ]
    with ProviderServer(answers) as server:
        for name, value in environment("anthropic", server).items():
            monkeypatch.setenv(name, value)
        with CodeAgent(None, jupyter).stream("Set x.") as stream:
            streamed = "".join(event.text for event in stream if isinstance(event, ModelText))
        assert (stream.result.success, stream.result.usage) == (True, Usage(20, 10, 8))
        assert streamed.endswith(ANSWER)
        assert CoAAgent(None, [add]).run("One and two?").answer == "Three."
        assert "".join(read_autogram("exec_node(action='chat')").stream()) == "Good day."
    assert "ZeroDivisionError" in json.dumps(server.requests[1])


def test_doctor_says_whether_the_model_is_set_up(monkeypatch):
    monkeypatch.setenv("LANGCODE_MODEL", "anthropic:m")
    [lacking] = examine_model()
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    [ready] = examine_model()
    assert (lacking.works, "Set ANTHROPIC_API_KEY" in lacking.detail) == (False, True)
    assert (ready.works, ready.detail) == (True, "anthropic:m is set up. No request was made to it.")


@pytest.mark.slow
@both_providers
def test_the_command_line_passes_its_settings(prefix, tmp_path):
    (tmp_path / "set.jsonl").write_text(json.dumps(QUESTION))
    with ProviderServer(ANSWER) as server:
        for command in ["ask Hello", "eval set.jsonl --strategy single --temperature 0.25"]:
            done = subprocess.run(
                [sys.executable, "-m", "langcode", *command.split(), "--max-tokens", "99"],
                cwd=tmp_path,
                env=os.environ | environment(prefix, server),
                capture_output=True,
                text=True,
            )
            assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    assert temperatures(server) == [None, 0.25]
    assert [
        body.get("max_tokens") or body["generationConfig"]["maxOutputTokens"] for body in server.requests
    ] == [99, 99]


# distributed leaves sockets to the garbage collector.
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_a_model_object_goes_to_dasks_workers(tmp_path):
    from distributed import LocalCluster

    out = tmp_path / "out.jsonl"
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with (
        ProviderServer(ANSWER) as server,
        LocalCluster(n_workers=1, local_directory=tmp_path, **options) as cluster,
    ):
        model = native("anthropic", server, {"max_tokens": 99, "extra_headers": {"x-token": KEY}})
        evaluate([QUESTION], model, strategies=["single"], scheduler=cluster.scheduler_address, out=out)
    gc.collect()
    head, trial = map(json.loads, out.read_text().splitlines())
    assert trial["scores"]["hidden_tests"]
    assert '"model": "anthropic:m", "model_settings": {"max_tokens": 99}' in json.dumps(head)
    assert server.headers[0]["x-token"] == KEY
    assert KEY not in out.read_text()
