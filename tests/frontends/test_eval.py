import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.openai_server import Answer, OpenAIServer, Refuse

RIGHT = "```python\nx = 1\n```"


@pytest.fixture
def start(tmp_path):
    (tmp_path / "set.csv").write_text(
        "Question;Hidden Tests\n" + "".join(f"q{n};assert x\n" for n in range(3))
    )

    def start(server, *arguments, **environ):
        return subprocess.Popen(
            [sys.executable, "-m", "langcode", "eval", "set.csv", *arguments],
            cwd=tmp_path,
            env=os.environ | {"OPENAI_BASE_URL": server.url, **environ},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start


@pytest.fixture
def run(start):
    def run(server, *arguments, **environ):
        with start(server, *arguments, **environ) as process:
            output = process.communicate()[0]
        return process.returncode, output

    return run


def test_an_evaluation_prints_its_table_and_writes_its_files(run, tmp_path):
    (tmp_path / "guide.md").write_text("Always set x.")
    (tmp_path / "mine.py").write_text(
        "import math\ndef zero(task): return f'x = {math.floor(0.5)}'\n"
        "def short(q, s, r, j): return len(s.code) < 9"
    )
    flags = (
        "--strategy single --strategy mine.py:zero --scorer mine.py:short --limit 2 --model tiny "
        "--max-tokens 50 --docs guide.md --report out/report.html --chart out/chart.svg"
    )
    with OpenAIServer(RIGHT) as server:
        code, output = run(server, *flags.split())
    rows = [line.split()[:3] for line in output.splitlines()]
    assert code == 0, output
    for row in "hidden_tests single 2/2", "hidden_tests zero 0/2", "short zero 2/2":
        assert row.split() in rows
    assert [(body["model"], body["max_tokens"]) for body in server.requests] == [("tiny", 50)] * 2
    assert "Always set x." in server.requests[0]["messages"][0]["content"]
    assert "Evaluation of tiny" in (tmp_path / "out/report.html").read_text()
    assert "<svg" in (tmp_path / "out/chart.svg").read_text()


@pytest.mark.slow
def test_a_killed_run_resumes_with_nothing_lost_or_repeated(start, run, tmp_path):
    flags = "--strategy", "single", "--strategy", "full", "--concurrency", "1"

    def answer(body):
        if "q1" in body["messages"][-1]["content"]:
            process.kill()
        return RIGHT

    with OpenAIServer(answer) as server, start(server, *flags) as process:
        process.communicate()
    before = (tmp_path / "set.results.jsonl").read_text()
    assert len(before.splitlines()) == 3
    with OpenAIServer(RIGHT) as server:
        assert run(server, *flags)[0] == 0
    after = (tmp_path / "set.results.jsonl").read_text()
    assert after.startswith(before)
    assert [body["messages"][-1]["content"] for body in server.requests] == ["q1", "q2"]
    assert [json.loads(line)["question"] for line in after.splitlines()[1:]] == sorted(["q0", "q1", "q2"] * 2)


def test_questions_with_files_and_values_are_answered_by_chat_on_any_executor(run, tmp_path):
    (tmp_path / "set.csv").write_text("Question,Input Files,Expected Value\nHow long is it?,word.txt,5\n")
    (tmp_path / "word.txt").write_text("hello")
    (tmp_path / "kernel").mkdir()
    (tmp_path / "mine.py").write_text(
        "from langcode import Jupyter\ndef make(): return Jupyter.local(cwd='kernel')"
    )
    with OpenAIServer("```python\nanswer = len(open('word.txt').read())\n```") as server:
        code, output = run(server, "--executor", "mine.py:make")
    assert code == 0, output
    assert ["right_value", "chat", "1/1"] in [line.split()[:3] for line in output.splitlines()]
    assert (tmp_path / "kernel" / "word.txt").exists()


@pytest.mark.slow
def test_trials_that_fail_to_run_give_exit_code_1(run):
    with OpenAIServer([Answer(RIGHT), Refuse(400, "No more.")]) as server:
        code, output = run(server, "--strategy", "single", "--limit", "2")
    assert code == 1
    assert "1 of 2 trials failed to run" in output
    assert "No more." in output


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_in_a_sandbox_an_answer_cannot_read_the_hidden_tests(run, tmp_path):
    peek = f"```python\nx = open({str(tmp_path / 'set.csv')!r}).read()\n```"
    flags = "--strategy", "single", "--limit", "1"
    with OpenAIServer(peek) as server:
        assert "hidden_tests  single      1/1" in run(server, *flags, "--out", "open.jsonl")[1]
        code, output = run(server, *flags, "--sandbox")
    assert code == 0, output
    assert "hidden_tests  single      0/1" in output


@pytest.mark.slow
def test_kernels_may_be_on_a_jupyter_server(run):
    from langcode.jupyter import JupyterServer

    with JupyterServer.launch() as jupyter, OpenAIServer(RIGHT) as server:
        flags = "--strategy", "single", "--limit", "1", "--concurrency", "1", "--url", jupyter.url
        code, output = run(server, *flags, JUPYTER_TOKEN=jupyter.token)
    assert code == 0, output
    assert "hidden_tests  single      1/1" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--report set.csv", "must be different files"),
        ("--chart chart.txt", "ends in .png"),
        ("--scorer absent.py:f", "FILE.py:FUNCTION"),
        ("--env /no-such-python", "no-such-python"),
    ],
)
def test_a_bad_flag_is_refused_before_any_model_call(run, flags, message):
    with OpenAIServer(RIGHT) as server:
        code, output = run(server, *flags.split())
    assert (code, server.requests) == (2, [])
    assert message in output
