"""What is exported gives the live answer, when it is run in a fresh process."""

import contextlib
import json
import pickle
import random
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from typing_extensions import TypedDict

from langcode.errors import CellTimeoutError, UsageError
from langcode.jupyter import Jupyter
from tests.agent.conftest import WithoutCheckpoints, agents_on, py

GAPS = "This may not give the same answer"


def printed(result, folder):
    script = result.to_script(folder / "export.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=folder, timeout=120)
    assert done.returncode == 0, done.stderr + script.read_text()
    return done.stdout


def heading(result, folder):
    return result.to_script(folder / "export.py").read_text().partition("\n\n")[0]


def last_output(result, folder):
    notebook = nbformat.read(result.to_notebook(folder / "export.ipynb"), 4)
    nbformat.validate(notebook)
    NotebookClient(notebook).execute(cwd=folder)
    return notebook.cells[-1].outputs[-1].data["text/plain"]


def test_the_users_cells_are_part_of_the_answer_but_later_ones_are_not(agent_of, jupyter, tmp_path):
    agent, _ = agent_of(py("rows = [1, 2, -30]\nrows"), py("sum(rows)"), py("sum(rows)"), "It is 3.")
    agent.run("Load the rows, with encoding: nonsense")
    jupyter.run_cell("rows = [n for n in rows if n > 0]")
    run, reply = agent.run("Sum them, with encoding: nonsense"), agent.chat("And again?")
    jupyter.run_cell("print('later')")
    jupyter.close()
    for result in (run, pickle.loads(pickle.dumps(reply))):
        assert printed(result, tmp_path) == "3\n"
        assert GAPS not in heading(result, tmp_path)
    assert "Answer: It is 3." in heading(reply, tmp_path)


def test_what_only_a_kernel_accepts_runs_as_a_script(agent_of, jupyter, tmp_path):
    jupyter.set("log", ["set"])
    jupyter.evaluate("log.append('evaluated')")
    for code in [
        "text = '''a\n b'''\nlog.append(text) or 1 / 0\nlog.append('never')",
        "from __future__ import annotations\ndef f(x: Unknown): ...",
        "import asyncio\nlog.append(await asyncio.sleep(0, '''awaited'''))",
        "%env GREETING=hello",
        "%%capture\nimport os\nlog.append(os.environ['GREETING'])",
        "global log\nlog.append('global'); exit(); log.append('never')",
        "not Python !",
        "log.append('before')\nreturn",
        "pwd",
    ]:
        jupyter.run_cell(code)
    reply = agent_of(py("answer = log"))[0].chat("What is the log?", returns=list[str])
    assert reply.value == ["set", "evaluated", "a\n b", "awaited", "hello", "global", "before"]
    assert printed(reply, tmp_path).splitlines()[-1] == str(reply.value)


def test_what_cannot_be_reproduced_is_said_at_the_top(agent_of, jupyter, tmp_path):
    jupyter.save(tmp_path / "state")
    jupyter.load(tmp_path / "state")
    jupyter.set("big", list(range(10_000)))
    jupyter.set("api_key", "hunter22")
    jupyter.expose(lambda: 2, "price")
    jupyter.expose(lambda: 2, "unused")
    jupyter.run_cell("name = input()", stdin="Ada")
    jupyter.run_cell("1 + 1")
    jupyter.run_cell("two = _")
    with pytest.raises(CellTimeoutError):
        jupyter.run_cell("while True: pass", timeout=100)
    agent, _ = agent_of(py("def f(): return 1"), py("print(price())"))
    assert "Tests ran" not in heading(agent.run("Write f.", tests="assert f()"), tmp_path)
    run = agent.run("Go")
    top = heading(run, tmp_path)
    said = [
        GAPS,
        "saved state",
        "`big`",
        "`api_key`",
        "`price`",
        "standard input",
        "`_`",
        "interrupted",
        "Tests ran",
    ]
    assert [each for each in said if each not in top] == []
    assert "unused" not in top and "hunter22" not in (tmp_path / "export.py").read_text()
    assert "`price`" in nbformat.read(run.to_notebook(tmp_path / "export.ipynb"), 4).cells[0].source


def test_a_checks_cells_after_the_answer_are_left_out(agent_of, tmp_path):
    def check(solution, jupyter):
        return not jupyter.run_cell("print('checked'); n += 1").error

    agent, _ = agent_of(py("n = 1\nn"), py("low, high = n, n + 1"), checks=["execution", check])
    assert printed(agent.run("First"), tmp_path) == "1\n"

    run = agent.run("Second", returns=TypedDict("Range", {"low": int, "high": int}))
    assert printed(run, tmp_path) == f"checked\n{run.value}\n" == "checked\n{'low': 2, 'high': 3}\n"
    assert "A check ran cells" in heading(run, tmp_path)


def test_only_the_winner_of_a_vote_is_exported(agent_of, jupyter, tmp_path):
    jupyter.run_cell("n = 1")
    votes = [py(f"n += {step}\nanswer = n") for step in (5, 1, 1)]
    agent, _ = agent_of(*votes, *[py("answer = n * 10")] * 3, candidates=3)
    assert printed(agent.chat("Go", returns=int), tmp_path) == "2\n"
    assert printed(agent.run("Go on", returns=int), tmp_path) == "20\n"


def test_another_executor_exports_the_agents_own_cells(jupyter, tmp_path):
    replies = py("n = 100"), py("n = 1\n1 / 0"), py("n += 1"), py("n")
    agent, _ = agents_on(WithoutCheckpoints(jupyter))(*replies)
    agent.run("First")
    jupyter.restart()
    agent.run("Second")
    run = agent.run("Third")
    assert printed(run, tmp_path) == "2\n" and "100" not in (tmp_path / "export.py").read_text()
    assert "only this agent's cells" in heading(run, tmp_path)


def test_an_answer_without_code_has_nothing_to_export(agent_of, tmp_path):
    with pytest.raises(UsageError, match="nothing to export"):
        agent_of("Hello.")[0].chat("Hello").to_script(tmp_path / "export.py")


class RandomSession:
    """Does random things to a session. Each appends a number of its own to `log`, which may or may not stay."""

    START = "log = globals().get('log', [])"

    def __init__(self, jupyter, stack, seed):
        self.jupyter, self.stack, self.random = jupyter, stack, random.Random(seed)
        self.points = []

    def step(self, n, *, slow):
        actions = [self.cell, self.fail, self.set, self.attempts, self.chat, self.checkpoint, self.restore]
        actions += [self.preview, self.fork, self.evaluate, self.restore]
        self.random.choice(actions + [self.crash, self.time_out, self.restart] * slow)(n)

    def code(self, n):
        return f"{self.START}\nlog.append({n})"

    def cell(self, n):
        self.jupyter.run_cell(self.code(n))

    def fail(self, n):
        self.jupyter.run_cell(f"{self.code(n)}\n1 / 0\nlog.append(-{n})")

    def crash(self, n):
        self.jupyter.run_cell(f"{self.code(n)}\nimport os; os._exit(1)")

    def time_out(self, n):
        with contextlib.suppress(CellTimeoutError):
            self.jupyter.run_cell(f"{self.code(n)}\nimport time; time.sleep(600)\nlog.append(-{n})", 1_000)

    def set(self, n):
        self.jupyter.set("log", [*self.jupyter.evaluate("globals().get('log', [])"), n])

    def evaluate(self, n):
        self.jupyter.evaluate(f"globals().setdefault('log', []).append({n})")

    def attempts(self, n):
        agents_on(self.jupyter)(py(f"{self.code(-n)}\n1 / 0"), py(self.code(n)))[0].run("Go")

    def chat(self, n):
        agents_on(self.jupyter)(py(self.code(n)), py(f"{self.code(-n)}\nexit(1)"), "Done.")[0].chat("Go")

    def checkpoint(self, n):
        self.points.append(self.jupyter.checkpoint())

    def restore(self, n):
        if self.points:
            self.jupyter.restore(self.random.choice(self.points))

    def restart(self, n):
        self.jupyter.restart()

    def preview(self, n):
        with self.jupyter.preview(self.code(n)) as preview:
            if self.random.random() < 0.5:
                preview.commit()

    def fork(self, n):
        parent, self.jupyter = self.jupyter, self.stack.enter_context(self.jupyter.fork())
        parent.run_cell(self.code(-n))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_random_sessions(tmp_path, seed):
    with contextlib.ExitStack() as stack:
        jupyter = stack.enter_context(Jupyter.local(cwd=tmp_path, recover=bool(seed % 2)))
        session, replies = RandomSession(jupyter, stack, seed), []
        for n in range(1, 17):
            session.step(n, slow=seed > 1)
            if n % 4 == 0:
                agent, _ = agents_on(session.jupyter)(py(f"{session.code(0)}\nanswer = list(log)"))
                session.jupyter.run_cell("globals().pop('answer', None)")
                replies.append(agent.chat("What is the log?", returns=list[int]))
    for reply in replies:
        assert json.loads(printed(reply, tmp_path)) == reply.value
    if seed > 0:
        assert json.loads(last_output(replies[-1], tmp_path)) == replies[-1].value
