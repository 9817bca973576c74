"""Cases for how a cell runs and ends."""

import anyio
import pytest

from langcode.errors import EvaluationError
from langcode.jupyter._adapter import ExecutorAdapter
from langcode.jupyter.conformance._capabilities import needs

_SLEEPER = '"{sys.executable}" -S -c "import time; time.sleep(600)"'
_READER = '"{sys.executable}" -S -c "import sys; sys.stdin.read()"'

_SCRIPT = """
import argparse
async def main():
    return await asyncio.sleep(0, 'ran')
if __name__ == '__main__':
    parser = argparse.ArgumentParser()
    parser.add_argument('--n', default=3)
    print(asyncio.run(main()), parser.parse_args().n)
"""


class CellCases:
    """A part of `ExecutorSuite`. The adapter's timeouts are in seconds."""

    async def test_cells_share_one_namespace(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell("factor = 2\ndef scaled(n):\n    return [factor * k for k in range(n)]")
        result = await kernel.run_cell("factor = 3\nprint(scaled(3))")
        assert (result.status, result.error, result.text.strip()) == ("ok", False, "[0, 3, 6]")

    async def test_an_exception_is_a_result_and_keeps_the_state(self, kernel: ExecutorAdapter) -> None:
        result = await kernel.run_cell("kept = 'yes'; print('be' + 'fore'); raise KeyError('no' + 'where')")
        assert (result.status, result.error) == ("error", True)
        assert [word for word in ("before", "KeyError", "nowhere") if word not in result.text] == []
        assert (await kernel.run_cell("print(kept)")).text.strip() == "yes"

    async def test_a_syntax_error_runs_nothing(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell("ran = False")
        result = await kernel.run_cell("ran = True\n1 +")
        assert (result.status, "SyntaxError" in result.text) == ("error", True)
        assert await kernel.evaluate("ran") is False

    async def test_a_long_cell_of_any_script_arrives_whole(self, kernel: ExecutorAdapter) -> None:
        text = "é漢🙂'\"\\\n" * 30_000
        assert (await kernel.run_cell(f"text = {text!r}; print(len(text))")).text.strip() == str(len(text))
        assert await kernel.evaluate("text[:7000]") == text[:7000]

    async def test_an_agents_own_questions_are_answered(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell("rows = [1, None]")
        assert await kernel.evaluate("{'rows': rows}") == {"rows": [1, None]}
        with pytest.raises(EvaluationError, match="IndexError"):
            await kernel.evaluate("rows[2]")

    async def test_a_timeout_ends_the_cell_and_the_next_one_runs(self, kernel: ExecutorAdapter) -> None:
        result = await kernel.run_cell("while True: time.sleep(0.01)", 0.3)
        assert (result.status, result.error) == ("timeout", True)
        assert (await kernel.run_cell("print('next')")).text.splitlines()[0] == "next"

    @needs("interrupt")
    async def test_a_timeout_keeps_the_output_and_the_state(self, kernel: ExecutorAdapter) -> None:
        result = await kernel.run_cell("keep = 7; print('begun', flush=True); time.sleep(600)", 0.7)
        assert (result.status, result.state_lost, result.text.split()[0]) == ("timeout", False, "begun")
        assert await kernel.evaluate("keep") == 7

    @needs("interrupt", "scripts", "ipython")
    @pytest.mark.parametrize(
        "wait",
        [
            "await asyncio.sleep(600)",
            "subprocess.run([sys.executable, '-S', '-c', 'import time; time.sleep(600)'])",
            "os.system('ping -n 600 127.0.0.1' if os.name == 'nt' else 'sleep 600'); time.sleep(600)",
            f"!{_SLEEPER}",
        ],
        ids=["await", "subprocess", "os.system", "shell"],
    )
    async def test_a_timeout_reaches_what_the_cell_waits_for(
        self, kernel: ExecutorAdapter, wait: str
    ) -> None:
        result = await kernel.run_cell(f"keep = {len(wait)}; print('begun')\n{wait}", 0.7)
        assert (result.status, result.state_lost, result.text.split()[0]) == ("timeout", False, "begun")
        assert await kernel.evaluate("keep") == len(wait)

    @needs("kill")
    @pytest.mark.parametrize(
        "code",
        [
            "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)",
            "import ctypes\nctypes.PyDLL('kernel32').Sleep(600_000) if os.name == 'nt' else sum(range(10**13))",
            "while True:\n    try: time.sleep(600)\n    except KeyboardInterrupt: pass",
        ],
        ids=["ignored", "in-c", "swallowed"],
    )
    async def test_a_cell_that_ignores_its_timeout_is_killed(
        self, kernel: ExecutorAdapter, code: str
    ) -> None:
        result = await kernel.run_cell(f"gone = 1\n{code}", 0.5)
        assert (result.status, result.state_lost) == ("timeout", True)
        after = await kernel.run_cell("print('gone' in dir())")
        assert (after.text.strip(), after.state_lost) == ("False", False)

    @needs("crash")
    async def test_a_crash_is_a_result_and_the_next_cell_runs(self, kernel: ExecutorAdapter) -> None:
        result = await kernel.run_cell("v = 1; print('before', flush=True); time.sleep(0.5); os._exit(1)")
        assert (result.status, result.error, result.state_lost) == ("died", True, True)
        assert result.text.startswith("before\n")
        assert (await kernel.run_cell("print('v' in dir())")).text.strip() == "False"

    @needs("scripts", "details", "ipython")
    @pytest.mark.parametrize(
        ("call", "status", "exit_code"),
        [
            ("exit()", "ok", 0),
            ("quit(0)", "ok", 0),
            ("sys.exit(0)", "ok", 0),
            ("exit(3)", "error", 3),
            ("sys.exit('0')", "error", 1),
            ("await asyncio.sleep(0); sys.exit(2)", "error", 2),
        ],
    )
    async def test_exit_ends_the_cell_and_keeps_the_state(
        self, kernel: ExecutorAdapter, call: str, status: str, exit_code: int
    ) -> None:
        result = await kernel.run_cell(f"v = {call!r}; {call}; print('after')")
        assert (result.status, result.exit_code, result.stdout, result.stderr) == (status, exit_code, "", "")
        assert await kernel.evaluate("v") == call

    @needs("scripts", "details", "ipython")
    @pytest.mark.parametrize(
        "code",
        [
            "import io; sys.stdout = sys.stderr = io.StringIO()",
            "sys.stdout.close(); sys.stderr.close()",
            "sys.stdout = None",
            "import tempfile; os.chdir(tempfile.mkdtemp()); os.name == 'nt' or os.rmdir(os.getcwd())",
            "asyncio.set_event_loop(None)",
        ],
    )
    async def test_later_cells_survive_a_cells_meddling(self, kernel: ExecutorAdapter, code: str) -> None:
        assert (await kernel.run_cell(code)).status == "ok"
        result = await kernel.run_cell(
            "print('out'); print('err', file=sys.stderr); os.getcwd(); await asyncio.sleep(0)"
        )
        assert (result.status, result.stdout, result.stderr) == ("ok", "out\n", "err\n")

    @needs("scripts")
    async def test_script_habits_work(self, kernel: ExecutorAdapter) -> None:
        assert (await kernel.run_cell(_SCRIPT)).text.strip() == "ran 3"

    @needs("scripts")
    @pytest.mark.parametrize("code", ["input('name? ')", "import getpass; getpass.getpass()", "breakpoint()"])
    async def test_waiting_for_a_keyboard_fails_at_once(self, kernel: ExecutorAdapter, code: str) -> None:
        assert (await kernel.run_cell(code, 30)).status == "error"

    @needs("scripts", "ipython")
    @pytest.mark.parametrize(
        "code",
        [f"subprocess.run(f'{_READER}', shell=True);", f"!{_READER}", "print(sys.stdin.read(), end='')"],
    )
    async def test_reading_absent_input_ends_at_once(self, kernel: ExecutorAdapter, code: str) -> None:
        result = await kernel.run_cell(code, 30)
        assert (result.status, result.text) == ("ok", "")

    @needs("ipython")
    async def test_background_tasks_run_between_cells(self, kernel: ExecutorAdapter) -> None:
        await kernel.run_cell(
            "task = asyncio.create_task(asyncio.sleep(0.1, 'done')); await asyncio.sleep(0)"
        )
        with anyio.fail_after(30):
            while not await kernel.evaluate("task.done()"):
                await anyio.sleep(0.05)
        assert (await kernel.run_cell("await task")).text.strip() == "'done'"
