"""Turns a kernel's output and a model's Markdown into inert HTML, which runs no script and fetches nothing.

The libraries that do the work are imported on first use, because most programs never show HTML.
"""

import base64
import functools
import re
from html import escape
from typing import TYPE_CHECKING, Any

from langcode.jupyter._output.bundles import readable

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.rules_inline import StateInline

MARKDOWN_CHARS = 200_000
"""Markdown that is longer than this is not rendered, and is shown as its source."""

_MATH_TAGS = {
    *("math", "menclose", "mfrac", "mi", "mn", "mo", "mover", "mpadded", "mphantom", "mroot", "mrow"),
    *("mspace", "msqrt", "mstyle", "msub", "msubsup", "msup", "mtable", "mtd", "mtext", "mtr", "munder"),
    "munderover",
}
_MATH_ATTRIBUTES = {
    *("accent", "columnalign", "display", "displaystyle", "fence", "form", "linethickness", "lspace"),
    *("mathvariant", "maxsize", "minsize", "movablelimits", "rspace", "scriptlevel", "stretchy", "width"),
}
_STYLES = {"background", "background-color", "color", "font-style", "font-weight", "text-align"}
_COLOUR_FUNCTION = re.compile(r"\b(?:rgba?|hsla?|linear-gradient)\(")
_MACRO = re.compile(r"\\(?:def|newcommand|newenvironment|DeclareMathOperator)")

# No formula here can contain its own opening delimiter, so many unclosed ones do not take quadratic time.
_TEX = r"""
    \$\$ (?: [^$\\] | \\. )++ \$\$
  | \\\[ (?: [^\\] | \\[^][] )++ \\\]
  | \\\( (?: [^\\] | \\[^()] )++ \\\)
  | \\begin\{ ( (?: align(?:at)? | eqnarray | equation | flalign | gather | multline | [pbBvV]?matrix ) \*? ) \}
    (?: (?! \\begin\{\1\} ) . )*? \\end\{\1\}
  | (?<!\d) \$ (?P<inline> (?: [^$\\] | \\. )++ ) \$ (?!\d)
"""
"""Matches a formula with its delimiters. It is used only when the `formulas` extra is missing."""


class TrustedBundle(dict[str, Any]):
    """A MIME bundle that `inert` returns unchanged, with any scripts in it.

    Wrap a display's data in this class, as in `TrustedBundle(event.data)`, only if the code that made it
    already has the same rights as the notebook that will show it.
    """


def inert(data: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a display that is safe to show in a page or a notebook.

    A notebook trusts the output of its own cells. So a script in the output of a sandboxed kernel could run
    code in the notebook's kernel, outside the sandbox. Here scripts, style sheets and the addresses of remote
    images are removed. Tables, colours, links and embedded pictures stay. SVG, Markdown and LaTeX become HTML.

    Args:
        data: The display's forms by MIME type, such as `ExecutionEvent.data`.

    Returns:
        A bundle with `text/plain`, and with `text/html`, `image/png` and `image/jpeg` if the display has such
        content. A `TrustedBundle` is returned as it is.
    """
    if isinstance(data, TrustedBundle):
        return data
    forms = {mime: value for mime, value in data.items() if isinstance(value, str)}
    kept: dict[str, str] = {mime: forms[mime] for mime in ("image/png", "image/jpeg") if mime in forms}
    if "image/svg+xml" in forms:  # A browser does not run the scripts of an SVG in an <img>.
        source = base64.b64encode(forms["image/svg+xml"].encode()).decode()
        kept["text/html"] = f'<img src="data:image/svg+xml;base64,{source}">'
    elif "text/html" in forms:
        kept["text/html"] = _sanitise(_with_styles_inline(forms["text/html"])).replace("<img>", "")
    elif (source := forms.get("text/markdown") or forms.get("text/latex", "")) and not kept:
        kept["text/html"] = markdown_html(source, allow_html=True)
    return {"text/plain": readable(data), **kept}


def markdown_html(text: str, *, allow_html: bool = False) -> str:
    """Render Markdown as HTML that runs no script and fetches nothing.

    Tables are supported. LaTeX formulas are typeset as MathML if the `formulas` extra is installed, and are
    otherwise shown as their source.

    Args:
        text: The Markdown, such as a model's answer. Past 200,000 characters, it is shown as its source.
        allow_html: Keep harmless HTML tags, as a notebook does. By default tags are shown as text, so that
            `List<int>` in a sentence stays visible.

    Returns:
        A fragment of HTML.
    """
    if len(text) > MARKDOWN_CHARS:
        return f"<pre>{escape(text)}</pre>"
    return _sanitise(_parser(allow_html).render(text.encode(errors="backslashreplace").decode()))


@functools.cache
def _parser(allow_html: bool) -> "MarkdownIt":
    from markdown_it import MarkdownIt

    parser = MarkdownIt("js-default", {"html": allow_html, "breaks": not allow_html})
    # In prose, as in "from $ 5 to $ 6", a dollar sign beside a space is money. In a cell's output it is TeX.
    try:
        _typeset_formulas(parser, allow_space=allow_html)
    except ModuleNotFoundError:
        _show_formulas_as_source(parser, allow_space=allow_html)
    return parser


def _typeset_formulas(parser: "MarkdownIt", *, allow_space: bool) -> None:
    """Make the parser turn LaTeX into MathML. Raises `ModuleNotFoundError` without the `formulas` extra."""
    from xml.etree.ElementTree import tostring

    from latex2mathml.converter import convert_to_element
    from mdit_py_plugins.amsmath import amsmath_plugin
    from mdit_py_plugins.dollarmath import dollarmath_plugin
    from mdit_py_plugins.texmath import texmath_plugin

    def render(_: object, tokens: Any, at: int, *__: object) -> str:
        source, display = tokens[at].content, "inline" if tokens[at].type == "math_inline" else "block"
        try:
            if not _MACRO.search(source):  # A few lines of macros can expand to gigabytes.
                formula = convert_to_element(source.replace("{aligned}", "{align*}"), display=display)
                # latex2mathml's `convert` would leave a "<" inside \text{} unescaped.
                return tostring(formula, encoding="unicode").replace("&amp;#x", "&#x")
        except Exception:  # The converter's errors have no common class.
            pass
        return f"<code>{escape(source)}</code>"

    parser.use(texmath_plugin, delimiters="brackets").use(amsmath_plugin)
    parser.use(
        dollarmath_plugin, allow_labels=False, allow_digits=False, allow_space=allow_space, double_inline=True
    )
    for kind in ("math_inline", "math_inline_double", "math_block", "math_block_eqno", "amsmath"):
        parser.add_render_rule(kind, render)


def _show_formulas_as_source(parser: "MarkdownIt", *, allow_space: bool) -> None:
    """Make the parser show each formula as code, exactly as it was written.

    Plain Markdown would damage it: `a*b*c` would turn italic, and backslashes would vanish.
    """
    pattern = re.compile(_TEX, re.VERBOSE | re.DOTALL)

    def formula_in_text(state: "StateInline", silent: bool) -> bool:
        found = pattern.match(state.src, state.pos, state.posMax)
        if found is None:
            return False
        if found["inline"] and found["inline"] != found["inline"].strip() and not allow_space:
            return False
        if not silent:
            state.push("code_inline", "code", 0).content = found[0]
        state.pos = found.end()
        return True

    # Without this rule, a formula's line that starts with "- " would begin a list.
    def formula_on_own_lines(state: "StateBlock", line: int, end_line: int, silent: bool) -> bool:
        found = pattern.match(state.src, state.bMarks[line] + state.tShift[line], state.eMarks[end_line - 1])
        if found is None or found["inline"] or "\n" not in found[0]:
            return False
        last_line = line + found[0].count("\n")
        if state.src[found.end() : state.eMarks[last_line]].strip():
            return False
        if not silent:
            source = state.getLines(line, last_line + 1, state.blkIndent, True)
            state.push("code_block", "code", 0).content = source
            state.line = last_line + 1
        return True

    parser.inline.ruler.before("escape", "formula", formula_in_text)
    parser.block.ruler.before("fence", "formula", formula_on_own_lines, {"alt": ["paragraph"]})


def _with_styles_inline(html: str) -> str:
    """Copy the colours of a styled pandas table from its style sheet to its cells, as `_sanitise` drops sheets."""
    styles: dict[str, str] = {}
    for rule in html.partition("</style>")[0].split("}"):
        selectors, _, declarations = rule.partition("{")
        for name in re.findall(r"#(T_\w+)\s*(?:,|$)", selectors):
            styles[name] = styles.get(name, "") + declarations[:500]
    return re.sub(r' id="(T_\w+)"', lambda found: f' style="{escape(styles.get(found[1], "")[:1000])}"', html)


def _sanitise(html: str) -> str:
    import nh3

    return nh3.clean(
        html,
        tags=nh3.ALLOWED_TAGS | _MATH_TAGS,
        attributes={
            **nh3.ALLOWED_ATTRIBUTES,
            **dict.fromkeys(_MATH_TAGS, _MATH_ATTRIBUTES),
            "*": {"style"},
            "code": {"class"},
            "table": {"class", "border"},
        },
        attribute_filter=_filter_attribute,
        filter_style_properties=_STYLES,
        url_schemes={"data", "http", "https", "mailto"},
    )


def _filter_attribute(tag: str, name: str, value: str) -> str | None:
    """Return an HTML attribute's value to keep the attribute, or None to remove it.

    A browser fetches the address of an image, or one inside a style, by itself. That would let a kernel without
    network access send data out.
    """
    if name == "src":
        return value if value.startswith("data:image/") else None
    if name == "href":
        return value if value.startswith(("http://", "https://", "mailto:")) else None
    if name == "style":
        return None if not value or re.search(r"[(\\]", _COLOUR_FUNCTION.sub("", value)) else value
    if name == "class" and tag == "code":
        return value if re.fullmatch(r"language-\w+", value) else None
    return value
