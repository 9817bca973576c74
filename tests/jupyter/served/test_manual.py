import re
from pathlib import Path


def test_the_guides_cells_run(notebook):
    page = (Path(__file__).parents[3] / "docs" / "kernel.md").read_text("utf-8")
    ran = [notebook.run(cell) for cell in re.findall(r"(?ms)^```ipython\n(.*?)^```$", page)]
    assert len(ran) >= 3 and [each.text for each in ran if not each.ok] == []
    assert not (notebook.folder / "sales.csv").exists()
