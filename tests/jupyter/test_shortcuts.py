"""The passes that langcode's own kernel skips give what IPython's would have given."""

import itertools
import sys
from types import SimpleNamespace

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from langcode._kernel.shell import shortcuts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems run a stock ipykernel")


def outcome(manager, cell):
    try:
        return manager.transform_cell(cell)
    except Exception as error:
        return type(error)


@pytest.mark.filterwarnings("ignore")
def test_a_cell_is_transformed_as_ipython_transforms_it():
    stock, ours = TransformerManager(), TransformerManager()
    hook = SimpleNamespace(quiet=None)
    shortcuts.install(
        SimpleNamespace(input_transformer_manager=ours, displayhook=hook, should_run_async=None)
    )
    starts = ["", "a", "a =", "a, b =", "a ==", "if a:\n", "a\n", "a\r", "a = (1,\n", "# a\n", "a\n\\\n"]
    gaps = ["", " ", "\t", "\f", "\v", "\xa0", " \\\n ", "\n"]
    ends = ["b", "%b c", "!b", "!!b", ",b c", ";b c", "/b c", "?b", "b?", "b % c", "b != c"]
    for cell in map("".join, itertools.product(starts, gaps, ends)):
        assert outcome(ours, cell) == outcome(stock, cell), cell


def test_awaiting_and_a_last_semicolon_are_noticed(jupyter):
    cells = {
        "1;": "",
        "1;  # Quiet": "",
        "0; 1": "1",
        "async def count():\n    yield 1": "",
        "[n async for n in count()]": "[1]",
        "await __import__('asyncio').sleep(0.001, 2)": "2",
    }
    assert {code: jupyter.run_cell(code).text for code in cells} == cells
