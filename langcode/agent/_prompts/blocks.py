"""Finding the blocks in a reply, which are between fences or tags. `steps.py` makes one program of them."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from langcode.agent._source import parse_cell

_PYTHON = re.compile(r"i?py(thon)?[\d.]*|tool_code")
_TAGS = "code|python|i?py|ipython|execute|execute_i?python|code_interpreter|tool_code|solution"
# The tags that various models put around code in place of a fence: each opening pattern, with its closing one.
_WRAPPERS = {
    rf"<(?:{_TAGS})(?: [^<>\n]*)?>(?:<code[^<>\n]*>)?": rf"(?:</code>)?</(?:{_TAGS})>(?=[ \t]*(?:</pre>)?[ \t]*$)",
    r"<pre><code[^<>\n]*>": r"</code></pre>",
    r"\[PYTHON\]": r"\[/PYTHON\]",
    r"<parameter(?:=| name=\")code\"?>": r"</parameter>",
    r"<\|python_tag\|>(?!\s*\{)": r"<\|eo[mt]_id\|>|\Z",
}
_OPENING = re.compile(
    r"^[ \t]*(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<language>[^`\n]*+)\n"
    r"|(?<!`)(?P<inline>```)(?=python[ \t]*\n)python[ \t]*\n"
    rf"|(?:^|(?<=[.:>]))[ \t]*+(?:{'|'.join(f'(?P<w{at}>{each})' for at, each in enumerate(_WRAPPERS))})",
    re.M,
)
_COMMENT_OR_STRING = "|".join(
    [
        r"#.*|\\.",
        *(rf"{quote * 3}(?:\\[\s\S]|[^\\])*?{quote * 3}" for quote in "\"'"),
        *(rf"{quote}(?:\\.|[^\\\n{quote}])*{quote}" for quote in "\"'"),
    ]
)
_MAX_BLOCKS = 50


@dataclass
class Block:
    """A part of a reply that is between fences or tags.

    Attributes:
        language: The label after the opening fence, in lower case. Tags count as "python".
        text: The contents.
        start: The position in the reply where the block opens.
        end: The position just after it closes.
        is_closed: False if the reply ends before the closing fence.
    """

    language: str
    text: str
    start: int
    end: int
    is_closed: bool

    @property
    def is_python(self) -> bool:
        return _PYTHON.fullmatch(self.language) is not None


def find_blocks(text: str) -> list[Block]:
    """Return every block in a reply. The caller must have replaced Windows line ends with line feeds."""
    blocks: list[Block] = []
    position = unmatched = 0
    while mark := _OPENING.search(text, position):
        if fence := mark["fence"] or mark["inline"]:
            label = (
                "python" if mark["inline"] else re.split(r"[\s:]", mark["language"])[0].strip("{.}").lower()
            )
            end, position = _find_closer(text, mark.end(), fence, label)
        else:
            label, closing = "python", next(it for at, it in enumerate(_WRAPPERS.values()) if mark[f"w{at}"])
            # Each failed search reads the rest of the reply, so only a limited number are made.
            closer = re.compile(closing, re.M).search(text, mark.end()) if unmatched < _MAX_BLOCKS else None
            if closer is None or not _is_program(text[mark.end() : closer.start()]):
                # The tags only mark a name in prose, as in <code>len</code>, or have a fenced block inside.
                position, unmatched = mark.end(), unmatched + 1
                continue
            end, position = closer.span()
        code = textwrap.dedent(text[mark.end() : end]).strip()
        blocks.append(Block(label, code, mark.start(), position, end < position or not fence))
    return blocks


def without_code(text: str) -> str:
    """Return the reply's text without its blocks of Python."""
    text = text.replace("\r\n", "\n")
    edges = [at for block in find_blocks(text) if block.is_python for at in (block.start, block.end)]
    return "".join(
        text[start:end] for start, end in zip([0, *edges[1::2]], [*edges[::2], None], strict=True)
    ).strip()


def _is_program(inside_tags: str) -> bool:
    if inside_tags.lstrip().startswith("```"):
        return False
    tree = parse_cell(textwrap.dedent(inside_tags).strip())
    if tree is None:
        return inside_tags.startswith("\n")
    return "\n" in inside_tags or any(isinstance(node, ast.Call | ast.Assign) for node in ast.walk(tree))


def _find_closer(text: str, start: int, fence: str, language: str) -> tuple[int, int]:
    """Return where a block's closing fence starts and ends. Backticks in a Python string or comment do not close it."""
    run = f"{fence}{fence[0]}*+"
    pattern = rf"(?P<closer>^[ \t]*{run}(?![\w{{])|(?<!{fence[0]}){run}[ \t]*$)"
    if not language or _PYTHON.fullmatch(language):
        pattern += "|" + _COMMENT_OR_STRING
    for match in re.compile(pattern, re.M).finditer(text, start):
        if match["closer"]:
            return match.span()
    return len(text), len(text)


def too_many_blocks(blocks: Sequence[Block]) -> str:
    """Return a message for the model if there are too many blocks to compare, or else an empty string."""
    return f"The reply has more than {_MAX_BLOCKS} blocks. Give one." if len(blocks) > _MAX_BLOCKS else ""
