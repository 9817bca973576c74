"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from langcode import Jupyter
from tests.support.openai_server import OpenAIServer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^(<!-- not run: .+? -->\n+)?```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=name)
def test_examples_run(page, tmp_path):
    """A page's examples make one script. Its model is a mock that always answers with the same program."""
    examples = EXAMPLE.findall(page.read_text())
    for _, source in examples:
        compile(source, page.name, "exec")
    script = "\n".join(source for excuse, source in examples if not excuse)
    if "Sandbox(" in script and not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    (tmp_path / "page.py").write_text(script)
    with OpenAIServer("```python\nprint(6 * 7)\n```") as server:
        environment = os.environ | {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}
        done = subprocess.run(
            [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    for promised in re.findall(r"^ *print\(.*\)  # -> (.+)$", script, re.MULTILINE):
        assert promised in done.stdout.splitlines()


def test_the_notebook_guides_cells_run(tmp_path):
    """A session plays the notebook, and answers yes to `--review`."""
    cells = re.findall(r"(?ms)^```ipython\n(.*?)^```$", (ROOT / "docs/notebooks.md").read_text())
    with OpenAIServer("```python\nsales.to_csv('sales.csv')\n```") as server:
        environ = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}
        with Jupyter.local(cwd=tmp_path, environ=environ) as notebook:
            for cell in cells:
                result = notebook.run_cell(cell, stdin="yes\n")
                assert not result.error, result.text
            assert notebook.get("total") == 240
    assert (tmp_path / "sales.csv").exists()


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)$", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_sites_navigation_lists_every_page():
    listed = re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == [page.name for page in PAGES[1:]]
