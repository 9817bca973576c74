import json
import signal
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from langcode.jupyter import ExecutionEvent, ExecutionResult

COMMAND = [sys.executable, "-m", "langcode", "run"]


@pytest.fixture
def run(tmp_path):
    def run(*arguments, stdin=""):
        return subprocess.run(
            [*COMMAND, *arguments], input=stdin, capture_output=True, text=True, cwd=tmp_path
        )

    return run


def test_a_script_as_windows_saves_it_runs_like_a_script(run, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/helper.py").write_text("word = 'é'")
    source = (
        "import helper, sys\r\nprint(helper.word, 'é', __file__[-11:])\r\nprint('err', file=sys.stderr)\r\n"
    )
    (tmp_path / "src/main.py").write_bytes(source.encode("utf-8-sig"))
    done = run("src/main.py")
    assert (done.returncode, done.stdout, done.stderr) == (0, "é é src/main.py\n", "err\n")


def test_images_are_saved_beside_earlier_ones(run, tmp_path):
    (tmp_path / "langcode-images").mkdir()
    (tmp_path / "langcode-images/image-1.png").write_text("earlier")
    done = run("-", stdin="display({'image/png': 'cG5n'}, raw=True)")
    assert done.stdout == "[image saved to langcode-images/image-2.png]\n"
    assert [path.read_text() for path in sorted(tmp_path.glob("*/*.png"))] == ["earlier", "png"]


def test_json_gives_events_and_then_the_result(run):
    done = run("--json", "-c", "print('a'); 1 / 0")
    *events, result = done.stdout.splitlines()
    assert [ExecutionEvent.from_json(line).msg_type for line in events] == ["stream", "error"]
    assert (done.returncode, ExecutionResult.from_json(result).status) == (1, "error")


def test_a_timeout_exits_with_124(run):
    done = run("--timeout", "300ms", "-c", "import time; print('a'); time.sleep(600)")
    assert (done.returncode, done.stdout) == (124, "a\n")
    assert "timed out after 300 ms" in done.stderr


def test_ctrl_c_exits_with_130_and_keeps_the_output_so_far(tmp_path):
    arguments = ["-o", "out.ipynb", "-c", "import time; print('begun'); time.sleep(600)"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, cwd=tmp_path) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert nbformat.read(tmp_path / "out.ipynb", 4).cells[0].outputs[0].text == "begun\n"


def comparable(notebook):
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        for output in cell.get("outputs", ()):
            output.pop("traceback", None)
    return notebook.cells


def test_the_executed_notebook_has_the_outputs_that_nbclient_gives(run, tmp_path):
    cells = [
        new_markdown_cell("# Title"),
        new_code_cell("from IPython.display import *\nprint('a')\nprint('b')\n1 + 1"),
        new_code_cell("handle = display(HTML('<b>old</b>'), display_id=True, metadata={'isolated': True})"),
        new_code_cell(""),
        new_code_cell(
            "print('gone'); clear_output(); display(JSON({'a': 1})); handle.update(Markdown('new'))"
        ),
        new_code_cell(
            "import sys; print('err', file=sys.stderr); {}['k']", metadata={"tags": ["raises-exception"]}
        ),
        new_code_cell("1 / 0", metadata={"tags": ["skip-execution"]}),
        new_code_cell(
            "display('gone'); clear_output(wait=True); display('kept'); clear_output(wait=True); _"
        ),
    ]
    notebook = new_notebook(cells=cells)
    nbformat.write(notebook, tmp_path / "in.ipynb")
    assert run("in.ipynb", "--output", "out.ipynb").returncode == 0
    ours = nbformat.read(tmp_path / "out.ipynb", 4)
    nbformat.validate(ours)
    theirs = NotebookClient(notebook, kernel_name="python3", coalesce_streams=True).execute()
    assert comparable(ours) == comparable(theirs)


def test_a_notebook_stops_at_its_first_error_and_is_still_written(run, tmp_path):
    nbformat.write(
        new_notebook(cells=[new_code_cell("1 / 0"), new_code_cell("print(2)")]), tmp_path / "a.ipynb"
    )
    done = run("a.ipynb", "-o", "a.ipynb")
    first, second = nbformat.read(tmp_path / "a.ipynb", 4).cells
    assert (done.returncode, done.stdout, first.outputs[0].ename, second.outputs) == (
        1,
        "",
        "ZeroDivisionError",
        [],
    )


BROKEN = {
    "cut.ipynb": '{"cells": [',
    "list.ipynb": "[]",
    "bare.ipynb": json.dumps(
        {"nbformat": 4, "nbformat_minor": 2, "metadata": {}, "cells": [{"cell_type": "code"}]}
    ),
    "wide.py": "print(1)".encode("utf-16").decode("latin-1"),
}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(([name], "not a valid notebook") for name in BROKEN if name.endswith(".ipynb")),
        (["wide.py"], "Save it as UTF-8"),
        (["absent.py"], "No such file"),
        ([], "Give a FILE"),
        (["-c", "1", "-o", "out.txt"], "ends in .ipynb"),
        (["-c", "1", "--env", "/no/python"], "does not exist"),
        (["-c", "1", "--timeout", "-5"], "not a duration"),
        (["-c", "1", "--sandbox", "--url", "http://127.0.0.1:1"], "cannot go with --url"),
    ],
)
def test_bad_input_is_one_clear_error(run, tmp_path, arguments, message):
    for name, content in BROKEN.items():
        (tmp_path / name).write_text(content, "latin-1")
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
