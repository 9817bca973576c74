"""Showing a kernel's output and a model's prose as inert HTML, which runs no script and fetches nothing."""

import base64
import functools
import re
import sys
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import tostring

import nh3

from langcode.jupyter._output.bundles import readable
from langcode.jupyter._output.events import ExecutionEvent, ExecutionResult
from langcode.jupyter._output.notebook import Outputs

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

MARKDOWN_CHARS = 200_000
"""Longer Markdown is shown as its source."""

_MATH_TAGS = {
    *(
        "math",
        "menclose",
        "mfrac",
        "mi",
        "mn",
        "mo",
        "mover",
        "mpadded",
        "mphantom",
        "mroot",
        "mrow",
        "mspace",
    ),
    *("msqrt", "mstyle", "msub", "msubsup", "msup", "mtable", "mtd", "mtext", "mtr", "munder", "munderover"),
}
_MATH_ATTRIBUTES = {
    *("accent", "columnalign", "display", "displaystyle", "fence", "form", "linethickness", "lspace"),
    *("mathvariant", "maxsize", "minsize", "movablelimits", "rspace", "scriptlevel", "stretchy", "width"),
}
_ATTRIBUTES = {
    **nh3.ALLOWED_ATTRIBUTES,
    **dict.fromkeys(_MATH_TAGS, _MATH_ATTRIBUTES),
    "*": {"style"},
    "code": {"class"},
    "table": {"class", "border"},
}
_STYLES = {"background", "background-color", "color", "font-style", "font-weight", "text-align"}
_COLOUR_FUNCTION = re.compile(r"\b(?:rgba?|hsla?|linear-gradient)\(")
_MACRO = re.compile(r"\\(?:def|newcommand|newenvironment|DeclareMathOperator)")


class TrustedBundle(dict[str, Any]):
    """A MIME bundle from code that has the notebook's own rights anyway. `inert` leaves it whole."""


def inert(data: dict[str, Any]) -> dict[str, Any]:
    """A MIME bundle without scripts. A notebook trusts its cells' output, which could then run code in it."""
    if isinstance(data, TrustedBundle):
        return data
    forms = {mime: value for mime, value in data.items() if isinstance(value, str)}
    kept: dict[str, str] = {mime: forms[mime] for mime in ("image/png", "image/jpeg") if mime in forms}
    if "image/svg+xml" in forms:  # As an image, its scripts do not run.
        source = base64.b64encode(forms["image/svg+xml"].encode()).decode()
        kept["text/html"] = f'<img src="data:image/svg+xml;base64,{source}">'
    elif "text/html" in forms:
        kept["text/html"] = _clean(_with_styles_inline(forms["text/html"])).replace("<img>", "")
    elif (source := forms.get("text/markdown") or forms.get("text/latex", "")) and not kept:
        kept["text/html"] = markdown_html(source, allow_html=True)
    return {"text/plain": readable(data), **kept}


def markdown_html(text: str, *, allow_html: bool = False) -> str:
    """Render Markdown, with its tables and LaTeX, as inert HTML.

    Args:
        text: The Markdown.
        allow_html: Keep harmless tags, as a notebook does. Otherwise they are text, as `List<int>` in prose is.
    """
    if len(text) > MARKDOWN_CHARS:
        return f"<pre>{escape(text)}</pre>"
    return _clean(_parser(allow_html).render(text.encode(errors="backslashreplace").decode()))


@functools.cache
def _parser(allow_html: bool) -> "MarkdownIt":
    from markdown_it import MarkdownIt
    from mdit_py_plugins.amsmath import amsmath_plugin
    from mdit_py_plugins.dollarmath import dollarmath_plugin
    from mdit_py_plugins.texmath import texmath_plugin

    parser = MarkdownIt("js-default", {"html": allow_html, "breaks": not allow_html})
    parser.use(texmath_plugin, delimiters="brackets").use(amsmath_plugin)
    # In prose, a dollar sign beside a digit or a space is money.
    parser.use(
        dollarmath_plugin, allow_labels=False, allow_digits=False, allow_space=allow_html, double_inline=True
    )
    for kind in ("math_inline", "math_inline_double", "math_block", "math_block_eqno", "amsmath"):
        parser.add_render_rule(kind, _render_formula)
    return parser


def _render_formula(_: object, tokens: Any, at: int, *__: object) -> str:
    from latex2mathml.converter import convert_to_element

    source, display = tokens[at].content, "inline" if tokens[at].type == "math_inline" else "block"
    try:
        if not _MACRO.search(source):  # A few lines of macros can expand to gigabytes.
            formula = convert_to_element(source.replace("{aligned}", "{align*}"), display=display)
            # Not `convert`, which leaves the "<" in a \text{} unescaped.
            return tostring(formula, encoding="unicode").replace("&amp;#x", "&#x")
    except Exception:  # The converter's errors have no common class.
        pass
    return f"<code>{escape(source)}</code>"


def _with_styles_inline(html: str) -> str:
    """pandas colours a styled table's cells from a style sheet, and `_clean` keeps no sheets."""
    styles: dict[str, str] = {}
    for rule in html.partition("</style>")[0].split("}"):
        selectors, _, declarations = rule.partition("{")
        for name in re.findall(r"#(T_\w+)\s*(?:,|$)", selectors):
            styles[name] = styles.get(name, "") + declarations[:500]
    return re.sub(r' id="(T_\w+)"', lambda found: f' style="{escape(styles.get(found[1], "")[:1000])}"', html)


def _clean(html: str) -> str:
    return nh3.clean(
        html,
        tags=nh3.ALLOWED_TAGS | _MATH_TAGS,
        attributes=_ATTRIBUTES,
        attribute_filter=_without_addresses,
        filter_style_properties=_STYLES,
        url_schemes={"data", "http", "https", "mailto"},
    )


def _without_addresses(tag: str, name: str, value: str) -> str | None:
    """A browser would fetch an image's address, or one in a style, for a kernel that has no network."""
    if name == "src":
        return value if value.startswith("data:image/") else None
    if name == "href":
        return value if value.startswith(("http://", "https://", "mailto:")) else None
    if name == "style":
        return None if not value or re.search(r"[(\\]", _COLOUR_FUNCTION.sub("", value)) else value
    if name == "class" and tag == "code":
        return value if re.fullmatch(r"language-\w+", value) else None
    return value


def show_events(events: Iterable[ExecutionEvent]) -> None:
    """Show the final state. `clear_output` and updates apply to these events alone, not to the host's cell."""
    from IPython.display import publish_display_data

    for output in Outputs().of_cell(events):
        if output["output_type"] == "stream":
            (sys.stderr if output["name"] == "stderr" else sys.stdout).write(output["text"])
        elif output["output_type"] == "error":
            print("\n".join(output["traceback"]), file=sys.stderr)
        else:
            publish_display_data(inert(output["data"]), output["metadata"])


def show_result(result: ExecutionResult) -> None:
    """Show a result's output in the host's notebook."""
    if result.events:
        show_events(result.events)
    else:
        print(result.text or f"[{result.status}, no output]")
