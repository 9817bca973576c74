import os
import subprocess
import sys

import pytest

from langcode.errors import DataError
from langcode.frontends._cli.autogram import _read_config
from tests.support.openai_server import OpenAIServer

SHOP = """
from prices import TEA
exec_node(action="chat", instruction="Ask how many cups.")
total = int(_last_user_reply) * TEA
exec_node(action="chat_exact", instruction="That is $total.")
"""


@pytest.fixture
def langcode(tmp_path):
    (tmp_path / "bots").mkdir()
    (tmp_path / "bots" / "shop.py").write_text(SHOP)
    (tmp_path / "bots" / "prices.py").write_text("TEA = 3")

    with OpenAIServer("How many\x1b[2J cups?") as server:

        def run(*arguments, typed=""):
            environ = os.environ | {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}
            command = [sys.executable, "-m", "langcode", "autogram", *arguments]
            return subprocess.run(
                command, input=typed, cwd=tmp_path, env=environ, capture_output=True, text=True
            )

        yield run


def test_a_chat_is_saved_survives_a_failed_turn_and_resumes(langcode):
    chat = "chat", "bots/shop.py", "--memory", "saved.json"
    failed = langcode(*chat, typed="two\n")
    assert (failed.returncode, failed.stdout) == (1, "Agent: How many[2J cups?\n")
    assert "shop.py, line 4" in failed.stderr
    assert "Traceback" not in failed.stderr
    resumed = langcode(*chat, typed="2\nthanks\nnever read\n")
    assert (resumed.returncode, resumed.stdout) == (0, "Agent: That is 6.\n")
    assert "is over" in langcode(*chat).stderr


def test_the_kernel_flags_reach_run_code(langcode, tmp_path):
    (tmp_path / "run.py").write_text("exec_node(action='run_code', instruction='1')")
    done = langcode("chat", "run.py", "--env", "no-such-python")
    assert (done.returncode, "no-such-python" in done.stderr) == (2, True)


def test_graph(langcode, tmp_path):
    done = langcode("graph", "bots/shop.py")
    assert (done.returncode, done.stdout, done.stderr) == (0, "shop.html\n", "")
    assert "Ask how many cups." in (tmp_path / "shop.html").read_text(encoding="utf-8")


def test_a_compile_error_is_one_line(langcode, tmp_path):
    (tmp_path / "bad.py").write_text("\nexec_node(action='caht')")
    done = langcode("graph", "bad.py")
    assert done.returncode == 2
    assert done.stderr == "langcode: bad.py, line 2: there is no action 'caht'. Did you mean 'chat'?\n"


def test_a_settings_file(langcode, tmp_path):
    (tmp_path / "a.json").write_text('{"agent_name": "Clerk", "code_timeout": 500}', encoding="utf-8-sig")
    assert langcode("chat", "bots/shop.py", "--config", "a.json").stdout.startswith("Clerk: How many")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.TOML", 'agent_nme = "Clerk"', "no setting 'agent_nme'. Did you mean 'agent_name'"),
        ("a.json", '{"agent_name": 3}', "agent_name: Input should be a valid string"),
        ("a.json", '{"max_steps": 0}', "max_steps must be a whole number"),
        ("a.json", "agent_name: Clerk", "cannot be read.*JSON, or TOML"),
        ("a.json", "[]", "settings by name"),
    ],
)
def test_a_wrong_settings_file_is_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(DataError, match=message):
        _read_config(tmp_path / name)


def test_a_chat_resumes_with_its_kernels_variables(langcode, tmp_path):
    (tmp_path / "sum.py").write_text(
        "exec_node(action='run_code', instruction='six = 6')\n"
        "exec_node(action='chat_exact', instruction='Times what?')\n"
        "out = exec_node(action='run_code', instruction='six * $_last_user_reply')\n"
        "exec_node(action='chat_exact', instruction='$out')"
    )
    chat = "chat", "sum.py", "--memory", "saved.json", "--state", "saved.state"
    assert langcode(*chat).stdout == "Agent: Times what?\n"
    assert langcode(*chat, typed="7\n").stdout == "Agent: 42\n"
