import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from langcode.frontends._cli.flags import KernelFlags, parse_size
from langcode.jupyter import ExecutionEvent, ExecutionResult, Limits, Sandbox
from tests.jupyter.systems.without_linux import sitecustomize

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


def test_a_run_without_flags_imports_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "-c", "print(1)"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout == "1\n" and "asyncio" in imported
    assert imported.isdisjoint(["typer", "pydantic", "rich", "nbformat", "IPython", "openai"])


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


def test_a_notebook_with_an_odd_version_ends_at_sys_exit(run, tmp_path):
    cells = [new_code_cell("print(1); import sys; sys.exit(0)"), new_code_cell("print(2)")]
    notebook = {"nbformat": "4", "nbformat_minor": 0.0, "metadata": {}, "cells": cells}
    (tmp_path / "a.ipynb").write_text(json.dumps(notebook), "utf-8-sig")
    done = run("a.ipynb", "-o", "b.ipynb")
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")
    nbformat.validate(nbformat.read(tmp_path / "b.ipynb", 4))


def test_an_output_widget_keeps_its_output_and_errors_as_under_nbclient(run, tmp_path):
    sources = [
        "import ipywidgets; out = ipywidgets.Output(); out",
        "with out: print('gone')\nout.clear_output(wait=True)",
        "with out:\n    print('in'); display(5); 1 / 0\nprint('after')",
        "print('next')",
    ]
    notebook = new_notebook(cells=list(map(new_code_cell, sources)))
    nbformat.write(notebook, tmp_path / "in.ipynb")
    assert run("in.ipynb", "-o", "out.ipynb").returncode == 0

    # The values are nbclient's, which is not run here: with this widget, it sometimes waits forever for a stock kernel.
    saved = nbformat.read(tmp_path / "out.ipynb", 4)
    expected = notebook.cells[1:]
    for count, (cell, printed) in enumerate(zip(expected, [[], ["after\n"], ["next\n"]], strict=True), 2):
        cell.execution_count = count
        cell.outputs = [new_output("stream", name="stdout", text=text) for text in printed]
    assert comparable(saved)[1:] == expected
    (stored,) = saved.metadata.widgets.values()
    (view,) = (data for kind, data in saved.cells[0].outputs[0].data.items() if "widget" in kind)
    outputs = stored["state"][view["model_id"]]["state"]["outputs"]
    assert outputs[-1].pop("traceback")
    assert outputs == [
        {"output_type": "stream", "name": "stdout", "text": "in\n"},
        {"output_type": "display_data", "metadata": {}, "data": {"text/plain": "5"}},
        {"output_type": "error", "ename": "ZeroDivisionError", "evalue": "division by zero"},
    ]


def test_state_lasts_between_runs_that_succeed(run, tmp_path):
    first = run("--state", "s.state", "-c", "rows = [1]; numbers = (n for n in rows)")
    assert first.returncode == 0 and "s.state was saved without numbers" in first.stderr
    assert run("--state", "s.state", "-c", "rows.append(2); 1 / 0").returncode == 1
    assert run("--state", "s.state", "--dry-run", "-c", "rows.append(3)").returncode == 0
    assert run("--state", "s.state", "-c", "rows").stdout == "[1]\n"


@pytest.mark.parametrize(
    ("is_scanned", "images"), [(False, "plots"), (True, "langcode-images"), (True, "plots")]
)
def test_a_dry_run_lists_and_undoes_changes_but_not_its_own_output(tmp_path, is_scanned, images):
    (tmp_path / "data.csv").write_text("a\n1\n")
    code = f"""open('data.csv', 'w').write('a\\n'); n = 1; display({{'image/png': 'cG5n'}}, raw=True)
!echo ran
while not __import__('os').path.exists('{images}/image-1.png'): pass"""
    environ = os.environ | ({"PYTHONPATH": str(Path(sitecustomize.__file__).parent)} if is_scanned else {})
    arguments = [*COMMAND, "--dry-run", "--images", images, "-c", code]
    with open(tmp_path / "log[1].txt", "w") as log:
        subprocess.run(arguments, cwd=tmp_path, stdout=log, stderr=log, env=environ, check=True)
    said = (tmp_path / "log[1].txt").read_text()
    assert all(part in said for part in ("ran", "+ n", "~ data.csv", "-1")) and "log[1]" not in said
    assert ("other version is kept" in said) == is_scanned
    assert (tmp_path / "data.csv").read_text() == "a\n1\n"
    assert (tmp_path / images / "image-1.png").exists()


def test_with_track_files_a_failed_run_leaves_no_files(run, tmp_path):
    done = run("--track-files", "--json", "-c", "open('half.csv', 'w').close(); 1 / 0")
    changes = json.loads(done.stdout.splitlines()[-1])
    assert (done.returncode, changes["type"], changes["files"][0]["name"]) == (1, "changes", "half.csv")
    assert list(tmp_path.iterdir()) == []


def test_flags_become_a_sandbox_and_its_limits(tmp_path):
    flags = KernelFlags(
        sandbox=True, network=["127.0.0.1:5432"], read=[tmp_path], disk=parse_size("1.5 GiB"), cpus=1
    )
    options = flags.options()
    assert options["sandbox"] == Sandbox(network=["127.0.0.1:5432"], read=[tmp_path])
    assert options["limits"] == Limits(disk_bytes=3 << 29, cpus=1)
    assert KernelFlags(sandbox=True, network=["any"]).options()["sandbox"].network is True


BROKEN = {
    "nul.py": "print(1)\n\0",
    "version.ipynb": '{"nbformat": "four"}',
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
        (["nul.py"], "NUL byte on line 2"),
        (["-c", "1", "--state", "nul.py"], "nul.py"),
        (["-c", "1", "--disk", "1GB"], "Add --sandbox"),
        (["-c", "1", "--memory", "512"], "not a size"),
        (["-c", "1", "--force"], "--force is for --dry-run"),
        (["-c", "1", "--dry-run", "--no-track-files"], "cannot go with --no-track-files"),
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
