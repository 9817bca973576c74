import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.agent.conftest import py
from tests.agent.test_rollback import DOUBLE, FAIL
from tests.support.openai_server import OpenAIServer, Refuse

COMMAND = [sys.executable, "-m", "langcode", "ask"]
PLOT = "from IPython.display import display\ndisplay({'image/png': 'QUJD'}, raw=True)"


@pytest.fixture
def ask(tmp_path):
    def run(answers, *arguments, **options):
        with OpenAIServer(answers) as server:
            environ = os.environ | {"OPENAI_BASE_URL": server.url}
            done = subprocess.run(
                [*COMMAND, *arguments], cwd=tmp_path, env=environ, capture_output=True, text=True, **options
            )
        done.requests = server.requests
        return done

    return run


def test_each_attempt_is_shown_and_the_results_are_saved(ask, tmp_path):
    (tmp_path / "notes.md").write_text("# Notes\n\nThe frobnicator doubles.")
    (tmp_path / "tests.py").write_bytes("assert double(2) == 4  # é\r\n".encode("utf-8-sig"))
    answers = [
        "\x1b]0;title\x07" + py("import colections"),
        py(f"double = lambda x: 2 * x\nprint(42)\n{PLOT}"),
    ]
    flags = "--tests tests.py --docs notes.md --output out.py --images plots --model tiny --max-tokens 99"
    done = ask(answers, "-", *flags.split(), input="Write double")
    assert (done.returncode, done.stdout) == (0, "42\n[image saved to plots/image-1.png]\n")
    for part in ("Attempt 1", "No module named", "collections", "rolled back", "Attempt 2", "1 of 1 tests"):
        assert part in done.stderr
    assert "\x1b" not in done.stderr
    assert "lambda x: 2 * x" in (tmp_path / "out.py").read_text()
    assert (tmp_path / "plots/image-1.png").read_bytes() == b"ABC"
    first = done.requests[0]
    assert (first["model"], first["max_tokens"]) == ("tiny", 99)
    assert "frobnicator" in json.dumps(first) and "Write double" in json.dumps(first)


def test_json_is_one_event_a_line_and_a_failure_exits_with_1(ask):
    done = ask(py("print('hi')\nwhile True: pass"), "Go", "--json", "--max-attempts", "1", "--timeout", "1s")
    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, done.stderr) == (1, "")
    assert "execution_event" in {event["type"] for event in events}
    assert (events[-1]["type"], events[-1]["stop_reason"]) == ("run_finished", "max_attempts")


@pytest.mark.skipif(shutil.which("bwrap") is None, reason="The sandbox needs bubblewrap.")
def test_a_sandbox_sees_only_the_files_that_it_is_given(ask, tmp_path):
    for name in ("given.csv", "private.csv"):
        (tmp_path / name).write_text("a,b")
    code = f"import os\nprint(open('given.csv').read(), os.path.exists('{tmp_path}/private.csv'))"
    assert ask(py(code), "Go", "--sandbox", "--file", "given.csv").stdout == "a,b False\n"


@pytest.mark.parametrize(("answer", "is_kept"), [("y\n", True), ("", False)])
def test_review_shows_the_changes_and_only_a_yes_keeps_them(ask, tmp_path, answer, is_kept):
    code = py("total = 3\nopen('out.txt', 'w').write('new')\nprint(total)")
    done = ask(code, "Go", "--review", "--state", "s.state", input=answer)
    assert "+ out.txt" in done.stderr and "+ total" in done.stderr and "Keep these changes?" in done.stderr
    assert done.returncode == (not is_kept)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.txt", "s.state"] * is_kept


def test_with_no_model_the_error_says_how_to_set_one():
    done = subprocess.run([*COMMAND, "Go"], capture_output=True, text=True)
    openai, local, others = done.stderr.splitlines()
    assert done.returncode == 2 and "OPENAI_API_KEY" in openai and "OPENAI_BASE_URL" in local
    assert "anthropic:" in others


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["Go"], "refused the API key"), ([" "], "empty"), (["Go", "--env", "nowhere"], "nowhere")],
)
def test_set_up_errors_take_one_line(ask, arguments, cause):
    done = ask(Refuse(401), *arguments)
    assert done.returncode == 2 and cause in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


@pytest.mark.slow
def test_ctrl_c_ends_the_kernel_too(tmp_path):
    import psutil

    with OpenAIServer(py("import os\nprint(os.getpid())\nwhile True: pass")) as server:
        environ = os.environ | {"OPENAI_BASE_URL": server.url}
        with subprocess.Popen([*COMMAND, "Go"], cwd=tmp_path, env=environ, stdout=subprocess.PIPE) as process:
            kernel = psutil.Process(int(process.stdout.readline()))
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
    kernel.wait(10)


@pytest.mark.parametrize(("flags", "price"), [((), "200"), (("--no-track-files",), "400")])
def test_a_failed_attempts_files_go_back_unless_that_is_turned_off(ask, tmp_path, flags, price):
    (tmp_path / "price").write_text("100")
    done = ask([py(DOUBLE + FAIL), py(DOUBLE)], "Double it.", *flags)
    assert (done.returncode, (tmp_path / "price").read_text()) == (0, price)
    assert ("was rolled back" in done.stderr, "not fully undone" in done.stderr) == (not flags, bool(flags))
