"""Finding the blocks of code in a reply, and choosing those that make up its program.

A reply may hold several blocks: steps that belong together, a draft followed by its correction, lines that are
quoted to explain them, or the output that the model imagines. Running them all could do a thing twice. They are
told apart by the names that they bind and read, and by the words that introduce them.
"""

from __future__ import annotations

import ast
import difflib
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from langcode.agent._source import assigned, bound_and_needed_names, needed_names, parse_cell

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
    """A part of a reply that is between fences or tags.

    Attributes:
        language: The label after the opening fence, in lower case. Tags count as "python".
        text: The contents.
        lead: The prose between the previous block and this one.
        start: The position in the reply where the block opens.
        end: The position just after it closes.
        is_closed: False if the reply ends before the closing fence.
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
    """Return every block in a reply. The caller must have replaced Windows line ends with line feeds."""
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
            # Each failed search reads the rest of the reply, so only a limited number are made.
            closer = re.compile(closing, re.M).search(text, mark.end()) if unmatched < _MAX_BLOCKS else None
            if closer is None or not _is_program(text[mark.end() : closer.start()]):
                # The tags only mark a name in prose, as in <code>len</code>, or have a fenced block inside.
                position, unmatched = mark.end(), unmatched + 1
                continue
            end, position = closer.span()
        code, lead = textwrap.dedent(text[mark.end() : end]).strip(), text[lead_start : mark.start()].strip()
        blocks.append(Block(label, code, lead, mark.start(), position, end < position or not fence))
        lead_start = position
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


def program(blocks: Sequence[Block]) -> str:
    """Join the blocks that are steps of one program, leaving out drafts, quotations and made-up output."""
    steps: list[Block] = []
    for block in blocks:
        if steps and (is_output(block) or _is_quotation(block, steps)):
            continue
        needed = needed_names(block.text)
        kept: list[Block] = []
        for earlier in reversed(steps):
            if needed & assigned(earlier.text) or not _replaces(block, earlier, is_next=earlier is steps[-1]):
                kept.insert(0, earlier)
                bound, read = bound_and_needed_names(earlier.text)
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
    """Whether a statement is really printed output, such as `[1, 2]`, `np.float64(3.5)` or `Total: 15`."""
    if not isinstance(statement, ast.Expr | ast.AnnAssign) or getattr(statement, "value", None) is None:
        return isinstance(statement, ast.AnnAssign)
    printed = {"np", "array", "dtype", "nan", "NaN", "inf", "Timestamp", "Decimal", "Counter"}
    used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    calls = {node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute)}
    is_numpy_scalar = all(re.fullmatch(r"(u?int|float)\d+|True_|False_|str_|nan", name) for name in calls)
    return isinstance(statement, ast.Expr) and used <= printed and is_numpy_scalar


def _is_quotation(block: Block, earlier: Sequence[Block]) -> bool:
    """Whether a block only repeats a few earlier lines to explain them, or shows a session at the `>>>` prompt."""
    lines = {line.strip() for line in block.text.splitlines()}
    seen = {line.strip() for each in earlier for line in each.text.splitlines()}
    is_step = re.search(r"\bagain\b", block.last_line_of_lead) or _only_prints(block.text)
    return block.text.startswith(">>>") or (
        lines <= seen and len(lines) <= 3 and not (is_step and earlier[1:])
    )


def _only_prints(source: str) -> bool:
    return all(line.startswith(("print(", "display(", "#")) for line in source.splitlines())


def _replaces(later: Block, earlier: Block, *, is_next: bool) -> bool:
    """Whether `later` is a new version of `earlier`, so that `earlier` should not run.

    The caller has checked that `later` uses none of the variables that `earlier` sets. `is_next` says that no
    other step lies between the two.
    """
    old, new = parse_cell(earlier.text), parse_cell(later.text)
    repeated = set(map(ast.dump, new.body)) if new else set()
    dropped = [each for each in old.body if ast.dump(each) not in repeated] if old else None
    is_contained = dropped == [] and (is_next or not _only_prints(earlier.text))
    if is_contained or (is_next and _ANNOUNCES_REPLACEMENT.search(later.last_line_of_lead)):
        return True
    if dropped is None:
        texts = (earlier.text[:_COMPARED_CHARS], later.text[:_COMPARED_CHARS])
        return difflib.SequenceMatcher(None, *texts).ratio() > 0.7
    if _ANNOUNCES_STEP.search(later.lead[-500:]) and not _ANNOUNCES_REPLACEMENT.search(
        later.last_line_of_lead
    ):
        return False
    # The prose gives no clue. The earlier block is a draft if all it does is bind names that the later one binds too.
    made = {name for each in dropped if not _is_import(each) for name in assigned(each)}
    acts = any(not (assigned(each) or _only_prints(ast.unparse(each))) for each in dropped)
    return bool(made) and made <= bound_and_needed_names(later.text)[0] and not acts


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)
