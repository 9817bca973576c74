"""What `langcode.jupyter.display` and the conformance suite do when their optional packages are missing."""

import subprocess
import sys
from html import escape
from importlib import import_module

import pytest

from langcode.errors import MissingExtraError
from langcode.jupyter._output.inert import MARKDOWN_CHARS, _parser
from langcode.jupyter.display import inert, markdown_html


@pytest.fixture
def without_formulas(monkeypatch, request):
    monkeypatch.setitem(sys.modules, getattr(request, "param", "mdit_py_plugins.amsmath"), None)
    _parser.cache_clear()
    yield
    _parser.cache_clear()


@pytest.mark.parametrize(
    "without_formulas", ["latex2mathml.converter", "mdit_py_plugins.amsmath"], indirect=True
)
@pytest.mark.parametrize(
    "formula",
    [
        r"$a*b*c \{x\}$",
        r"\(a*b*c\)",
        r"\[a \\[2pt] [b](c)\]",
        r"$$\text{<script>go()</script>} &amp; \$$$",
        "$$\na\n=\nb\n- c \\\\\n\n# d\n$$",
        "\\[\na\n+ b\n\\]",
        "\\begin{align*}\na &= *b* \\\\\n- c\n\\end{align*}",
    ],
)
def test_a_formula_is_shown_as_its_source(without_formulas, formula):
    html = markdown_html(f"**So**\n{formula}\n*then*")
    assert f"<code>{escape(formula)}" in html
    assert ("<strong>So</strong>" in html, "<em>then</em>" in html) == (True, True)


@pytest.mark.parametrize("text", ["From $5 to *about* $10", "From 5$ to *about* 6$", "$ a *about* b $"])
def test_money_is_not_a_formula(without_formulas, text):
    assert markdown_html(text) == f"<p>{text.replace('*about*', '<em>about</em>')}</p>\n"


def test_a_cells_latex_is_shown_as_its_source(without_formulas):
    assert r"<code>$ a \\ b $</code>" in inert({"text/latex": r"$ a \\ b $"})["text/html"]


@pytest.mark.parametrize("opening", ["\\[\n", r"\( ", "\\begin{align}\n"])
def test_many_unclosed_formulas_do_not_hang(without_formulas, opening):
    assert "<code>" not in markdown_html(opening * (MARKDOWN_CHARS // 4 // len(opening)))


def test_importing_display_loads_no_library_for_html_or_notebooks():
    heavy = {"nh3", "markdown_it", "latex2mathml", "nbformat", "IPython"}
    code = f"import sys, langcode.jupyter.display; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_conformance_suite_names_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "langcode.jupyter.conformance", raising=False)
    with monkeypatch.context() as patch, pytest.raises(MissingExtraError, match=r"pip install .*\[testing\]"):
        patch.setitem(sys.modules, "pytest", None)
        import_module("langcode.jupyter.conformance")
