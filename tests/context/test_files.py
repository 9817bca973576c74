import json
import os
import sys
import textwrap

import nbformat
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from langcode.context import Docs, Source
from langcode.errors import DocsError, UsageError, UsageTypeError

CODE = "def area(r):\n\n    # a * b_c\n    return 3 * r**2 if r < 9 else None"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def test_a_folder_gives_its_documents_in_the_order_of_their_names(folder):
    skipped = ["x.py", ".git/a.md", "node_modules/a.md", "env/pyvenv.cfg", "env/a.txt", "_sources/a.txt"]
    write(folder / "d", dict.fromkeys(["b.RST", "a.md", "sub/c.txt", "sub/deep/d.html", *skipped], "text"))
    assert list(Docs.load("d").pages) == ["d/a.md", "d/b.RST", "d/sub/c.txt", "d/sub/deep/d.html"]
    assert list(Docs.load(Source("d", depth=0), "d/x.py").pages) == ["d/a.md", "d/b.RST", "d/x.py"]


def test_a_file_from_windows_reads_like_any_other(folder):
    write(folder, {"a.md": "\ufeff# Title\r\n\r\nGrüße\r\n"})
    assert Docs.load("a.md").pages == {"a.md": "# Title\n\nGrüße"}


@pytest.mark.parametrize(
    "markup",
    [
        "<pre><code>{}</code></pre>",
        "<div class=highlight><button>Copy</button><pre><span>{}</span></pre></div>",
        "<table><tr><td class=linenos><pre>1\n2\n3\n4</pre></td><td><pre>{}</pre></td></tr></table>",
    ],
)
def test_html_keeps_its_code_and_loses_its_furniture(folder, markup):
    body = markup.format(CODE.replace("<", "&lt;"))
    write(folder, {"a.html": f"<nav>Menu</nav><h1>Area</h1>{body}<script>x()</script><footer>Legal</footer>"})
    assert Docs.load("a.html").pages["a.html"] == f"# Area\n\n```\n{CODE}\n```"


def test_a_notebook_gives_its_prose_code_and_text_output(folder):
    output = nbformat.v4.new_output("display_data", {"text/plain": "12", "image/png": "AAAA"})
    cells = [nbformat.v4.new_markdown_cell("# Area"), nbformat.v4.new_code_cell(CODE, outputs=[output])]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "a.ipynb")
    assert Docs.load("a.ipynb").pages["a.ipynb"] == f"# Area\n\n```python\n{CODE}\n```\n\n```output\n12\n```"


def test_a_pdf_is_searched_by_page(folder):
    with PdfPages(folder / "report.pdf") as pdf:
        for text in ("Staff numbers rose", "Revenue was 31 million"):
            figure = Figure()
            figure.text(0.1, 0.5, text)
            pdf.savefig(figure)
    (best,) = Docs.load("report.pdf").search("revenue")
    assert (best.heading, best.text) == ("Page 2", "Revenue was 31 million")


def test_files_that_fail_are_listed(folder):
    write(folder, {"good.md": "text", "latin.txt": b"Gr\xfc\xdfe", "bad.ipynb": "{", "bad.pdf": "no"})
    os.mkfifo(folder / "pipe.md")
    docs = Docs.load(".")
    assert list(docs.pages) == ["good.md"]
    assert list(docs.failures) == ["bad.ipynb", "bad.pdf", "latin.txt", "pipe.md"]
    assert docs.failures["latin.txt"] == "The page is not UTF-8 text."


@pytest.fixture
def package(folder, monkeypatch):
    core = '''
        from os.path import join

        class Tank:
            """Holds water."""
            def __init__(self, litres: "int", marker=object()): """Starts full."""
            async def drain(self, *, rate=1): """Lets water out."""
            @classmethod
            def empty(cls): ...
            @property
            def level(self): """How full it is."""
            def _leak(self): ...
    '''
    files = {
        "__init__.py": '"""Plumbing."""\nfrom .core import Tank',
        "core.py": textwrap.dedent(core),
        "broken.py": "raise SystemExit('no display')",
        "__main__.py": "raise AssertionError",
    }
    write(folder / "src" / "waterworks", files)
    monkeypatch.syspath_prepend(folder / "src")
    yield "waterworks"
    for name in [name for name in sys.modules if name.startswith("waterworks")]:
        del sys.modules[name]


def test_a_module_gives_its_public_signatures_and_docstrings(package):
    docs = Docs.load(package)
    for part in (
        "class Tank(litres: int, marker=<object object>)",
        "Holds water.\n\nStarts full.",
        "async def drain(self, *, rate=1)",
        "@classmethod\ndef empty()",
        "How full it is.",
    ):
        assert docs.text.count(part) == 1
    assert "_leak" not in docs.text
    assert "join" not in docs.text
    assert docs.failures == {"waterworks.broken": "SystemExit: no display"}


def test_a_module_object_is_a_source():
    docs = Docs.load(json, depth=0)
    assert list(docs.pages) == ["json"]
    assert "def loads(s, *, cls=None" in docs.text


@pytest.mark.parametrize(
    ("sources", "options", "error", "message"),
    [
        ([], {}, UsageError, "needs a source"),
        (["no/such.md"], {}, DocsError, "no file or folder 'no/such.md'"),
        ([""], {}, DocsError, "no file or folder ''"),
        (["no_such_module"], {}, DocsError, "not a file or a folder, and importing it failed"),
        (["."], {}, DocsError, "has no file that ends in .md"),
        ([["a", "b"]], {}, UsageTypeError, "separate arguments"),
        (["json"], {"depth": -1}, UsageError, "depth must be"),
        (["json"], {"top_k": 0}, UsageError, "top_k must be"),
        (["json"], {"extractor": 3}, UsageTypeError, "CSS selector or a function"),
    ],
)
def test_a_bad_source_or_option_is_named(sources, options, error, message):
    with pytest.raises(error, match=message):
        Docs.load(*sources, **options)
