import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

NOTEBOOKS = [
    pytest.param(path, marks=() if path.stem == "quickstart" else pytest.mark.slow)
    for path in sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
]


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.name)
def test_every_cell_runs(notebook, tmp_path):
    command = [sys.executable, "-m", "langcode", "run", notebook, "--output", tmp_path / "out.ipynb"]
    done = subprocess.run(
        [*command, "--images", tmp_path], cwd=notebook.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    cells = [cell for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
