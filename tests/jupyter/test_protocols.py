"""The session's members for those who write their own agent or front end, and agents' use of them on any executor."""

import pytest

from langcode import CodeAgent, Jupyter
from langcode.models import ScriptedModel

WRITES = "total = 1; open('out.txt', 'w').write('x')"


def test_changes_since_a_snapshot_include_files_with_a_checkpoint(tmp_path):
    with Jupyter.local(cwd=tmp_path) as jupyter, jupyter.checkpoint(files=True) as point:
        with_files, without = jupyter.take_snapshot(WRITES, point), jupyter.take_snapshot(WRITES)
        jupyter.run_cell(WRITES)
        changes = jupyter.changes_since(with_files)
        assert [each.name for each in (*changes.variables, *changes.files)] == ["total", "out.txt"]
        changes = jupyter.changes_since(without)
        assert changes.files == () and "Files are not tracked" in changes.unknown[0]


def test_a_trial_refuses_a_tool_that_may_write_until_it_is_undone(tmp_path):
    sent = []
    with Jupyter.local(cwd=tmp_path) as jupyter:
        jupyter.expose(sent.append, "send")
        with jupyter.begin_trial("send(1)") as point:
            jupyter.run_cell(WRITES)
            assert jupyter.run_cell("send(1)").error
            assert jupyter.restore(point).complete and point.refused
        jupyter.run_cell("send(2)")
    assert sent == [2] and not (tmp_path / "out.txt").exists()


def test_a_lent_hold_takes_calls_through_the_original():
    with Jupyter.local() as jupyter, jupyter.hold() as held, held.lend():
        assert jupyter.evaluate("6 * 7") == 42
        assert jupyter.as_async().as_sync().id == jupyter.id


class Wrapper:
    def __init__(self, jupyter):
        self.jupyter, self.cells = jupyter, []

    def run_cell(self, code, timeout=None):
        self.cells.append(code)
        return self.jupyter.run_cell(code, timeout)

    def __getattr__(self, name):
        if name in ("hold", "stream_cell"):
            raise AttributeError(name)
        return getattr(self.jupyter, name)


@pytest.mark.parametrize("wrap", [Wrapper, lambda jupyter: jupyter], ids=["wrapped", "plain"])
def test_an_agent_treats_another_executor_as_it_treats_a_session(tmp_path, wrap):
    with Jupyter.local(cwd=tmp_path) as jupyter:
        executor = wrap(jupyter)
        run = CodeAgent(ScriptedModel([f"{WRITES}; 1 / 0", "total = 2"]), executor).run("Set total.")
    failed = run.attempts[0]
    assert run.success and failed.rolled_back and not (tmp_path / "out.txt").exists()
    assert [each.name for each in failed.changes.files] == ["out.txt"]
    assert executor is jupyter or len(executor.cells) == 2
