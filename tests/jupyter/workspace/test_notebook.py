import nbformat
import pytest

from langcode.errors import CellTimeoutError
from langcode.jupyter._session import transcript


def written(jupyter, folder):
    notebook = nbformat.read(jupyter.to_notebook(folder / "new/run.ipynb"), nbformat.NO_CONVERT)
    nbformat.validate(notebook)
    return notebook


def sources(jupyter, folder):
    return [cell.source for cell in written(jupyter, folder).cells]


def test_outputs_of_every_kind(anywhere, tmp_path):
    anywhere.run_cell("print('out'); print('err', file=sys.stderr); 6 * 7")
    anywhere.run_cell("shown = display({'text/html': '<b>old</b>'}, raw=True, display_id=True)")
    anywhere.run_cell("shown.update({'image/png': 'AAAA'}, raw=True)")
    anywhere.run_cell("1 / 0")
    notebook = written(anywhere, tmp_path)
    printing, showing, updating, failing = notebook.cells[-4:]
    assert [(each.name, each.text) for each in printing.outputs[:2]] == [
        ("stdout", "out\n"),
        ("stderr", "err\n"),
    ]
    assert printing.outputs[2].data == {"text/plain": "42"}
    assert (showing.outputs[0].data, updating.outputs) == ({"image/png": "AAAA"}, [])
    assert (failing.outputs[0].ename, failing.outputs[0].evalue) == ("ZeroDivisionError", "division by zero")
    assert notebook.metadata.kernelspec.language == "python"


def test_only_cells_are_in_it(jupyter, tmp_path):
    jupyter.set("x", 1)
    jupyter.expose(len, "size")
    jupyter.files.list()
    assert sources(jupyter, tmp_path) == []


def test_cells_that_were_rolled_back_are_left_out(jupyter, tmp_path):
    jupyter.run_cell("a = 1")
    with jupyter.checkpoint() as point:
        jupyter.run_cell("undone = 2")
        jupyter.restore(point)
    with jupyter.fork() as branch:
        branch.run_cell("b = 2")
        jupyter.run_cell("c = 3")
        assert sources(branch, tmp_path) == ["a = 1", "b = 2"]
    assert sources(jupyter, tmp_path) == ["a = 1", "c = 3"]


def test_a_timeout_a_restart_and_a_death(jupyter, tmp_path):
    with pytest.raises(CellTimeoutError):
        jupyter.run_cell("while True: pass", timeout=500)
    jupyter.restart()
    jupyter.run_cell("import os")
    jupyter.run_cell("os._exit(1)")
    assert sources(jupyter, tmp_path) == [
        "while True: pass",
        "The kernel was restarted here.",
        "import os",
        "The kernel's state was lost here.",
        "%reset -f",
    ]


def test_a_full_transcript_says_so(jupyter, tmp_path, monkeypatch):
    monkeypatch.setattr(transcript, "MAX_BYTES", 10)
    monkeypatch.setattr(transcript, "_IN_MEMORY_BYTES", 0)
    for code in "123":
        jupyter.run_cell(code)
    assert sources(jupyter, tmp_path) == [
        "1",
        "2 cells are missing here: there was no room in the session's transcript.",
    ]
