"""The langcode kernel under the tools that people use: jupyter_kernel_test, nbclient and papermill."""

import asyncio
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jupyter_kernel_test
import nbformat
import psutil
import pytest
from nbclient import NotebookClient as Runner

from langcode.frontends._cli.kernel import kernelspec
from tests.support.notebook_client import SECONDS, NotebookClient

CELLS = [
    "import sys, warnings, numpy as np, pandas as pd, matplotlib.pyplot as plt\nprint(1)\nprint(2)",
    "np.set_printoptions(precision=2)\nframe = pd.DataFrame({'a': [1, 2]})\nframe",
    "np.array([1 / 3]), _.shape, In[2][:6], sorted(Out)",
    "frame.a;",
    "plt.plot([1, 2])\nplt.savefig('line.png')",
    "print('to stderr', file=sys.stderr)",
    "lines = !echo captured\n!echo shown\nlines",
    "%%capture held\nprint('hidden')",
    "held.show()\n%who DataFrame",
    "def fail():\n    raise ValueError('no')\nfail()",
    "def broken(:",
    "sys.exit(3)",
    "display('old', display_id='one');",
    "from IPython.display import clear_output, update_display\nprint('gone')\nclear_output()\n"
    "update_display('new', display_id='one')",
    "import ipywidgets\nout = ipywidgets.Output()\nwith out:\n    print('in the widget')",
    "import asyncio\nawait asyncio.sleep(0, 'awaited')",
    "class Odd:\n    def __repr__(self):\n        raise KeyError('repr')\nOdd()",
    "from tqdm.auto import tqdm\ntqdm.__mro__[1].__name__",
]


@pytest.fixture(scope="module", autouse=True)
def _own_profile(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        patch.chdir(tmp_path_factory.mktemp("work"))
        yield


class TestProtocol(jupyter_kernel_test.KernelTests):
    kernel_name, language_name, file_extension = "langcode", "python", ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples = ({"text": "%red", "matches": {"%redo"}},)
    complete_code_samples = ("1", "%undo")
    incomplete_code_samples = ("def f():",)
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError"
    code_execute_result = ({"code": "1+2+3", "result": "6"}, {"code": "[0] * 2", "result": "[0, 0]"})
    code_display_data = ({"code": "display({'text/html': '<b>x</b>'}, raw=True)", "mime": "text/html"},)
    code_history_pattern = "1?2*"
    supported_history_operations = ("tail", "range", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"


class TestWelcome(jupyter_kernel_test.IopubWelcomeTests):
    kernel_name, support_iopub_welcome = "langcode", True


def execute(codes, kernel_name, folder):
    """Run these cells with nbclient. It gets a thread, since in the main one it leaves signal handlers behind."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in codes])
    runner = Runner(notebook, kernel_name=kernel_name, allow_errors=True, coalesce_streams=True, timeout=30)
    with ThreadPoolExecutor() as threads:
        return threads.submit(asyncio.run, runner.async_execute(cwd=folder)).result()


def outputs_of(kernel_name, folder):
    notebook = execute(CELLS, kernel_name, folder)
    widgets = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"].values()
    shown = [[cell.execution_count, cell.outputs] for cell in notebook.cells]
    shown += [each["state"].get("outputs") for each in widgets]
    return json.loads(re.sub(r" at 0x\w+", "", json.dumps(shown)))


def test_an_unchanged_notebook_gives_the_same_outputs(tmp_path):
    assert outputs_of("langcode", tmp_path) == outputs_of("python3", tmp_path)


@pytest.mark.slow
def test_nbclient_misses_no_reply_while_it_answers_an_output_widget(tmp_path):
    """Each missed reply would cost 30 s, and so exceed the test's time limit."""
    codes = ["import ipywidgets", *["with ipywidgets.Output():\n    print('captured')"] * 100]
    assert execute(codes, "langcode", tmp_path).cells[-1].execution_count == len(codes)


@pytest.mark.slow
def test_papermill_passes_parameters_and_stops_at_a_crash(tmp_path):
    import papermill

    codes = ["rate = 1", "total = rate * 2", "total = 0", "%undo\nprint(total)", "import os; os.abort()", "1"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in codes])
    notebook.cells[0].metadata.tags = ["parameters"]
    notebook.metadata.kernelspec = {"name": "langcode", "display_name": "langcode", "language": "python"}
    nbformat.write(notebook, tmp_path / "in.ipynb")
    with pytest.raises(papermill.PapermillExecutionError, match="SIGABRT"):
        papermill.execute_notebook(tmp_path / "in.ipynb", tmp_path / "out.ipynb", {"rate": 21}, cwd=tmp_path)
    cells = {cell.source: cell for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells}
    assert cells[codes[3]].outputs[-1].text == "42\n" and cells["1"].outputs == []


def test_the_installed_kernelspec_is_the_one_that_the_command_writes():
    shipped = json.loads((Path(__file__).parents[3] / "kernelspec" / "kernel.json").read_text())
    assert shipped == kernelspec("python", shipped["display_name"], [])


def install(*flags):
    command = [sys.executable, "-m", "langcode", "kernel", "install", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True)


def test_install_does_not_replace_another_kind_of_kernel(tmp_path):
    refused = install("--name", "python3", "--prefix", tmp_path)
    assert refused.returncode == 2 and "another kind of kernel" in refused.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="A sandbox needs Linux.")
def test_a_sandboxed_kernel_has_no_secrets_and_no_scripts(tmp_path, monkeypatch):
    assert install("--name", "Safe", "--sandbox", "--memory", "300MB", "--prefix", tmp_path).returncode == 0
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "share" / "jupyter"))
    (tmp_path / "work").mkdir()
    with NotebookClient(tmp_path / "work", kernel_name="safe", TOKEN="mine") as kernel:
        seen = kernel.value("import os; open('made', 'w').close(); os.getenv('TOKEN'), os.listdir('..')")
        assert seen == "(None, ['work'])" and (tmp_path / "work" / "made").exists()
        page = "{'text/html': '<b>bold</b><script>run()</script>', 'application/javascript': 'run()'}"
        ran = kernel.run(f"import ipywidgets; display({page}, raw=True); ipywidgets.HTML('<script>')")
        assert ran.of("display_data")[0]["data"]["text/html"] == "<b>bold</b>"
        assert "run()" not in str(ran.of("display_data")) and not ran.of("comm_open")
        shown = kernel.run(
            "from IPython.display import HTML", user_expressions={"a": f"HTML({page}['text/html'])"}
        )
        assert shown.reply["user_expressions"]["a"]["data"]["text/html"] == "<b>bold</b>"
        # The front cannot make this reply safe. It must still answer, and go on.
        assert not kernel.run("get_ipython().payload_manager.write_payload({'source': '', 'data': 1})").ok
        assert "memory limit" in kernel.run("import time; big = b'x' * 10**9; time.sleep(60)").text
        assert kernel.value("'os' in dir(), 'big' in dir()") == "(True, False)"


@pytest.mark.parametrize("ending", ["shutdown", "exit()", "kill"])
def test_no_process_outlives_the_kernel(notebook, ending):
    notebook.run("import atexit; log = open('log.txt', 'a'); log.write('saved'); atexit.register(log.close)")
    front = psutil.Process(notebook.manager.provisioner.pid)
    processes = front.children(recursive=True)
    if ending == "shutdown":
        notebook.client.shutdown()
    elif ending == "kill":
        front.kill()
    else:
        notebook.run(ending)
    front.wait(SECONDS)
    alive = psutil.wait_procs(processes, SECONDS)[1]
    assert processes and [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert (notebook.folder / "log.txt").exists()
    assert ending == "kill" or (notebook.folder / "log.txt").read_text() == "saved"
