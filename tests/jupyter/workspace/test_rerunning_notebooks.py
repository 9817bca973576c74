"""A session's notebook runs to its end in a stock kernel, and leaves the session's variables."""

import contextlib
import json

import nbformat
import pytest
from nbclient import NotebookClient

from langcode.errors import CellTimeoutError
from langcode.jupyter._output.failures import split_at_failure
from langcode.jupyter._session.literals import as_assignment
from langcode.jupyter._session.transcript import Spool, Transcript, TranscriptEntry
from tests.frontends.serving import Session, served

VARIABLES = "{k: v for k, v in globals().items() if k.startswith('v_')}"
CELLS = [
    "v_gone = 1; open('note.txt', 'w').write('7')",
    "import os; os._exit(1)",
    "v_a = int(open('note.txt').read())\n1 / 0\nv_a = 0",
    "this is not Python !",
    "v_b = 1\nexit()\nv_b = 2",
    "import sys; v_c = 1; sys.exit(3)",
    "import time; v_d = [v_a]; time.sleep(600); v_d = 0",
    "v_d.append(v_b + v_c)",
]
EXPECTED = {"v_a": 7, "v_b": 1, "v_c": 1, "v_d": [7, 2]}


def timeout_for(code):
    return 500 if "sleep" in code else 60_000


def rerun(notebook, folder):
    nbformat.validate(notebook)
    notebook.cells.append(nbformat.v4.new_code_cell(f"print(__import__('json').dumps({VARIABLES}))"))
    folder.mkdir()
    NotebookClient(notebook).execute(cwd=folder)
    return json.loads(notebook.cells[-1].outputs[0].text)


def test_a_sessions_notebook(jupyter, tmp_path):
    for code in CELLS:
        with contextlib.suppress(CellTimeoutError):
            jupyter.run_cell(code, timeout_for(code))
    notebook = nbformat.read(jupyter.to_notebook(tmp_path / "session.ipynb"), 4)
    assert rerun(notebook, tmp_path / "fresh") == jupyter.evaluate(VARIABLES) == EXPECTED


@pytest.mark.slow
@pytest.mark.parametrize("recover", [False, True])
def test_the_web_servers_notebook(tmp_path, recover):
    with served() as client:
        session = Session(client, recover=recover)
        for code in CELLS:
            session.run(code, timeout=timeout_for(code))
        notebook = nbformat.reads(client.get(f"{session.path}/notebook").text, 4)
    assert rerun(notebook, tmp_path / "fresh") == EXPECTED | ({"v_gone": 1} if recover else {})


@pytest.mark.parametrize(
    ("code", "position", "parts"),
    [
        ("a = 1\nb = f()\nc = 3", (2, 4), ("a = 1", "b = f()")),
        ("a = 'é'; f()", (1, 0), ("", "a = 'é'\nf()")),
        ("\n\na = 1\nfor b in c:\n    f()\nd = 1", (3, 0), ("a = 1", "for b in c:\n    f()")),
        ("%pwd\nf()", (2, 0), ("get_ipython().run_line_magic('pwd', '')", "f()")),
        ("a = 1\nreturn 2\nb = 1", None, ("", "a = 1")),
        ("a = 1\nb = (", None, ("", "")),
    ],
)
def test_how_far_a_cell_got(code, position, parts):
    assert split_at_failure(code, position) == parts


def test_only_small_plain_data_without_secrets_is_written_as_a_literal():
    assert (
        as_assignment("x", {"a": [1, 2.5, None], (1,): {b"b"}}) == "x = {'a': [1, 2.5, None], (1,): {b'b'}}"
    )
    refused = [[[0]] * 2, float("nan"), object(), "x" * 30_000, [0] * 5_000, 10**5_000, {"password": "x"}]
    assert [as_assignment("x", value) for value in [*refused, ["pg://me:pw@host"]]] == [""] * 8
    assert as_assignment("api_key", "abc") == ""


def test_only_new_entries_are_read(monkeypatch):
    transcript = Transcript(Spool())
    for code in "abc":
        transcript = transcript.with_entry(TranscriptEntry("cell", code))
    known = transcript.with_entry(TranscriptEntry("cell", "undone")).live_entries(())
    reads, read = [], transcript.spool.read
    monkeypatch.setattr(transcript.spool, "read", lambda *place: reads.append(place) or read(*place))
    entries = transcript.with_entry(TranscriptEntry("cell", "d")).live_entries(known)
    assert ([entry.code for entry in entries], len(reads)) == (["a", "b", "c", "d"], 2)
