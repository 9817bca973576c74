"""The blocks of code in a reply, and which of them make up its program."""

from __future__ import annotations

import ast
import difflib
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from langcode.agent._source import assigned, names, parse_cell

_PYTHON = re.compile(r"i?py(thon)?[\d.]*|tool_code")
_TAGS = "code|python|i?py|ipython|execute|execute_i?python|code_interpreter|tool_code|solution"
# What models were trained to put around code, apart from fences. Each has its own way to close.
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
_PYTHON_TEXT = "|".join(
    [
        r"#.*|\\.",
        *(rf"{quote * 3}(?:\\[\s\S]|[^\\])*?{quote * 3}" for quote in "\"'"),
        *(rf"{quote}(?:\\.|[^\\\n{quote}])*{quote}" for quote in "\"'"),
    ]
)
_ANNOUNCES_OUTPUT = re.compile(
    r"^\W*((the|an?|expected|example|sample|final|its|console) )*(outputs?|results?|observation)\W*$"
    r"|\b(output|result)s?\b.{0,60}\b(is|are|be|looks? like|as follows)\b[^.]{0,30}$"
    r"|\b(this|it|which|that|code)\b.{0,30}\b(prints?|outputs?|gives?|returns?|produces?|yields?|displays?)"
    r"( the following( output)?| something like( this)?)?\W*$",
    re.I,
)
_ANNOUNCES_REPLACEMENT = re.compile(
    r"\b(instead|better|corrected|revised|updated|fixed|improved|alternative(ly)?|actually|oops|wait|simpler)\b"
    r"|^\W*(or|final( (version|code|program|solution|answer))?)\b|\b(complete|full|whole|final) (code|program|script)",
    re.I,
)
_ANNOUNCES_STEP = re.compile(r"\b(then|next|now|step \d|finally|afterwards?)\b|^\W*\d+\.", re.I | re.M)
_MAX_BLOCKS = 50
_COMPARED_CHARS = 2_000


@dataclass
class Block:
    """A fenced or tagged part of a reply.

    Attributes:
        language: Its label, in lower case.
        text: What is inside it.
        lead: The prose between it and the block before.
        start: Where it opens in the reply.
        end: Where it has closed.
        is_closed: Whether the reply holds its end.
    """

    language: str
    text: str
    lead: str
    start: int
    end: int
    is_closed: bool

    @property
    def is_python(self) -> bool:
        return _PYTHON.fullmatch(self.language) is not None

    @property
    def last_line_of_lead(self) -> str:
        return self.lead.rpartition("\n")[2][-200:]


def find_blocks(text: str) -> list[Block]:
    """Every block of a reply whose lines end in a line feed."""
    blocks: list[Block] = []
    position = lead_start = 0
    unmatched = 0
    while mark := _OPENING.search(text, position):
        if fence := mark["fence"] or mark["inline"]:
            label = (
                "python" if mark["inline"] else re.split(r"[\s:]", mark["language"])[0].strip("{.}").lower()
            )
            end, position = _find_closer(text, mark.end(), fence, label)
        else:
            label, closing = "python", next(it for at, it in enumerate(_WRAPPERS.values()) if mark[f"w{at}"])
            # Bounded, since each search may run to the end of the reply.
            closer = re.compile(closing, re.M).search(text, mark.end()) if unmatched < _MAX_BLOCKS else None
            if closer is None or not _is_program(text[mark.end() : closer.start()]):
                # It is a name in prose, or has a fenced block inside.
                position, unmatched = mark.end(), unmatched + 1
                continue
            end, position = closer.span()
        code, lead = textwrap.dedent(text[mark.end() : end]).strip(), text[lead_start : mark.start()].strip()
        blocks.append(Block(label, code, lead, mark.start(), position, end < position or not fence))
        lead_start = position
    return blocks


def without_code(text: str) -> str:
    """A reply without its blocks of Python."""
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
    """Where a block's closing fence starts and ends. In Python, one inside a string does not count."""
    run = f"{fence}{fence[0]}*+"
    pattern = rf"(?P<closer>^[ \t]*{run}(?![\w{{])|(?<!{fence[0]}){run}[ \t]*$)"
    if not language or _PYTHON.fullmatch(language):
        pattern += "|" + _PYTHON_TEXT
    for match in re.compile(pattern, re.M).finditer(text, start):
        if match["closer"]:
            return match.span()
    return len(text), len(text)


def too_many(blocks: Sequence[Block]) -> str:
    """The reason to refuse these blocks, if there are more than can be compared with each other."""
    return f"The reply has more than {_MAX_BLOCKS} blocks. Give one." if len(blocks) > _MAX_BLOCKS else ""


def program(blocks: Sequence[Block]) -> str:
    """The steps among these blocks of code, in order: without drafts, quotations and made-up output."""
    steps: list[Block] = []
    for block in blocks:
        if steps and (is_output(block) or _is_quotation(block, steps)):
            continue
        needed = names(block.text)[1]
        kept: list[Block] = []
        for earlier in reversed(steps):
            if needed & assigned(earlier.text) or not _replaces(block, earlier, is_next=earlier is steps[-1]):
                kept.insert(0, earlier)
                bound, read = names(earlier.text)
                needed = (needed - bound) | read
        steps = [*kept, block]
    return "\n\n".join(step.text for step in steps)


def is_output(block: Block) -> bool:
    """Whether a block that follows code is the model's guess at what that code prints."""
    if not block.is_python and block.language:
        return block.language in ("output", "text", "plaintext", "console", "txt", "json")
    tree = parse_cell(block.text)
    if tree is not None and tree.body and all(map(_is_literal, tree.body)):
        return True
    acts = re.search(
        r"^\s*(print\(|display\(|import |from \S+ import |def |class |for |with )", block.text, re.M
    )
    return not acts and _ANNOUNCES_OUTPUT.search(block.last_line_of_lead) is not None


def _is_literal(statement: ast.stmt) -> bool:
    """A value as Python or NumPy prints it, or a line such as `Total: 15`."""
    if not isinstance(statement, ast.Expr | ast.AnnAssign) or getattr(statement, "value", None) is None:
        return isinstance(statement, ast.AnnAssign)
    printed = {"np", "array", "dtype", "nan", "NaN", "inf", "Timestamp", "Decimal", "Counter"}
    used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    calls = {node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute)}
    is_numpy_scalar = all(re.fullmatch(r"(u?int|float)\d+|True_|False_|str_|nan", name) for name in calls)
    return isinstance(statement, ast.Expr) and used <= printed and is_numpy_scalar


def _is_quotation(block: Block, earlier: Sequence[Block]) -> bool:
    """A few lines of the code above, shown again to explain them, or a session at Python's prompt."""
    lines = {line.strip() for line in block.text.splitlines()}
    seen = {line.strip() for each in earlier for line in each.text.splitlines()}
    is_step = re.search(r"\bagain\b", block.last_line_of_lead) or _only_shows(block.text)
    return block.text.startswith(">>>") or (
        lines <= seen and len(lines) <= 3 and not (is_step and earlier[1:])
    )


def _only_shows(source: str) -> bool:
    return all(line.startswith(("print(", "display(", "#")) for line in source.splitlines())


def _replaces(later: Block, earlier: Block, *, is_next: bool) -> bool:
    """Whether a block is a new version of an earlier one, given that it uses nothing that that one makes."""
    old, new = parse_cell(earlier.text), parse_cell(later.text)
    repeated = set(map(ast.dump, new.body)) if new else set()
    dropped = [each for each in old.body if ast.dump(each) not in repeated] if old else None
    is_contained = dropped == [] and (is_next or not _only_shows(earlier.text))
    if is_contained or (is_next and _ANNOUNCES_REPLACEMENT.search(later.last_line_of_lead)):
        return True
    if dropped is None:
        texts = (earlier.text[:_COMPARED_CHARS], later.text[:_COMPARED_CHARS])
        return difflib.SequenceMatcher(None, *texts).ratio() > 0.7
    if _ANNOUNCES_STEP.search(later.lead[-500:]) and not _ANNOUNCES_REPLACEMENT.search(
        later.last_line_of_lead
    ):
        return False
    # With no word either way, a draft is a block whose whole effect is names that the later one binds again.
    made = {name for each in dropped if not _is_import(each) for name in assigned(each)}
    acts = any(not (assigned(each) or _only_shows(ast.unparse(each))) for each in dropped)
    return bool(made) and made <= names(later.text)[0] and not acts


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)
