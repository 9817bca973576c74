"""The inert HTML that the page and notebooks show."""

import pandas as pd
import pytest

from langcode.jupyter._output.inert import MARKDOWN_CHARS, inert, markdown_html


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("From $5 to $10, or $5-$6", "From $5 to $10, or $5-$6"),
        ("From 5$ to 6$", "From 5$ to 6$"),
        ("List<int>", "List&lt;int&gt;"),
        (r"So \(a^2\) and $b_1$", "<msup><mi>a</mi><mn>2</mn></msup>"),
        (r"\[ \frac{a}{b} \]", '<math display="block">'),
        (r"$\text{a<b} \alpha$", "a&lt;b</mtext><mi>\N{GREEK SMALL LETTER ALPHA}</mi>"),
        (r"$\frac{$", r"<code>\frac{</code>"),
        (r"$\def\a{\a\a} \a$", r"<code>\def"),
        ("|a|\n|-:|\n|1|", '<td style="text-align:right">1</td>'),
        pytest.param("<" * (MARKDOWN_CHARS + 1), "<pre>&lt;&lt;", id="long"),
    ],
)
def test_prose(text, shown):
    assert shown in markdown_html(text)


@pytest.mark.parametrize(
    "text",
    [
        "![a](http://127.0.0.1/secret)",
        "<img src=//127.0.0.1/secret srcset=secret onerror=secret()>",
        "<a href='javascript:secret()'>a</a><a href='data:text/html,secret'>b</a>",
        "<p style='background: url(secret)'>a</p><p style='background: \\75rl(secret)'>b</p>",
        "<p id=secret class=secret style='position: secret'>a</p><code class=secret>b</code>",
        "<style>p { background: url(secret) }</style><script>secret()</script>",
        '<style>#T_a { background: url(secret) }</style><p id="T_a">a</p>',
        r"$\href{secret}{a}$",
    ],
)
def test_nothing_runs_is_fetched_or_restyles_the_page(text):
    for mime in ("text/markdown", "text/html")[: 1 + text.startswith("<")]:
        assert "secret" not in inert({mime: text})["text/html"]


def test_a_styled_table_keeps_its_colours_and_latex_is_typeset():
    styled = pd.DataFrame({"a": [1, 2]}).style.highlight_max(color="yellow").to_html()
    assert '<td style="background-color:yellow">2</td>' in inert({"text/html": styled})["text/html"]
    assert "<msqrt>" in inert({"text/latex": r"$\displaystyle \sqrt{2} $"})["text/html"]
