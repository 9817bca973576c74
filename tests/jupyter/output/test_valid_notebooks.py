"""Whatever a cell displays, its notebook is valid."""

import nbformat

from langcode.jupyter import ExecutionEvent
from langcode.jupyter.display import Notebook


def test_data_that_is_not_text_is_stored_as_the_format_allows():
    data = {
        "application/vnd.vegalite.v6.json": {"mark": "bar"},
        "application/json": [1],
        "text/x-own": {"a": 1},
        "text/plain": ["two\n", "lines"],
    }
    notebook = Notebook({"name": "python3", "display_name": "Python 3"})
    notebook.add_cell("chart", [ExecutionEvent("execute_result", "console", "output", "", data=data)])
    nbformat.validate(written := notebook.to_dict())
    assert written["cells"][0]["outputs"][0]["data"] == {
        "application/vnd.vegalite.v6+json": {"mark": "bar"},
        "application/json": [1],
        "text/x-own": '{"a": 1}',
        "text/plain": ["two\n", "lines"],
    }
