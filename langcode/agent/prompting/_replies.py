"""Finding the solution in a model's reply, however the model chose to wrap it."""

from __future__ import annotations

import ast
import json
import re
import textwrap
from dataclasses import dataclass
from typing import Any

from langcode.agent._records import Solution
from langcode.agent._source import names, parse_cell
from langcode.models import ForcedTool, ModelReply

SOLUTION_TOOL = ForcedTool(
    "solution",
    "Submit the Python program.",
    {
        "type": "object",
        "properties": {
            name: {"type": "string", "description": field.description}
            for name, field in Solution.model_fields.items()
        },
        "required": list(Solution.model_fields),
        "additionalProperties": False,
    },
)

MAX_REPLY_CHARS = 1_000_000

_CUT_OFF = "The reply was cut off before its end, so none of it was run. Write a shorter one."
_PYTHON = re.compile(r"i?py(thon)?[\d.]*|tool_code")
_OPENING = re.compile(
    r"(?<!`)<(?P<closing>/?)(?P<thought>think|thinking|reasoning)>"
    r"|^[ \t]*(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<language>[^`\n]*+)\n"
    r"|(?<!`)(?P<inline>```)(?=python[ \t]*\n)python[ \t]*\n",
    re.M,
)
_SENTENCE = re.compile(r"[A-Z][a-z']*,? [a-z`'\"]")
_OPENS_AS_CODE = re.compile(r"^(import [\w.]+( as \w+)?$|from [\w.]+ import|def \w+\(|class \w+[(:])", re.M)
_PYTHON_TEXT = "|".join(
    [
        r"#.*|\\.",
        *(rf"{quote * 3}(?:\\[\s\S]|[^\\])*?{quote * 3}" for quote in "\"'"),
        *(rf"{quote}(?:\\.|[^\\\n{quote}])*{quote}" for quote in "\"'"),
    ]
)


class BadReply(Exception):
    """The reply has nothing that may be run. The message is for the model."""


class NoCode(BadReply):
    """The reply is whole, and is prose."""


@dataclass
class _Block:
    language: str
    text: str
    start: int
    closed: bool


def read_solution(reply: ModelReply, *, labelled_only: bool = False) -> Solution:
    """With `labelled_only`, as in a chat, only a block marked as Python is code."""
    if reply.finish == "refusal":
        raise BadReply(f"The model refused. {reply.text[:500]}".strip())
    if reply.finish == "length":
        raise BadReply(_CUT_OFF)
    if len(reply.text) + len(reply.tool_arguments or "") > MAX_REPLY_CHARS:
        raise BadReply(f"The reply is longer than the limit of {MAX_REPLY_CHARS:,} characters.")
    if reply.tool_arguments is None:
        solution = _from_text(reply, labelled_only)
    elif (fields := _find_fields(reply.tool_arguments)) is not None:
        solution = _from_fields(fields)
    else:
        raise BadReply("The tool call's arguments were not a JSON object with the field `code`.")
    if (tree := parse_cell(solution.source)) is not None and all(map(_does_nothing, tree.body)):
        raise BadReply("The reply's code was empty.")
    return solution


def without_thoughts(text: str) -> str:
    return _scan(text)[0].strip()


def _from_text(reply: ModelReply, labelled_only: bool) -> Solution:
    text, blocks = _scan(reply.text)
    if not text.strip():
        raise BadReply("The reply was empty.")
    python = [block for block in blocks if _PYTHON.fullmatch(block.language)]
    if not python and not labelled_only:
        for candidate in [block.text for block in reversed(blocks)] + [text]:
            if (fields := _find_fields(candidate)) is not None:
                return _from_fields(fields)
        python = [block for block in blocks if not block.language]
        if not python and (solution := _from_bare_text(text)) is not None:
            return solution
    if not python:
        raise NoCode("The reply had no Python code in a fenced block.")
    # Small models often end a whole reply without closing its fence.
    if not python[-1].closed and not reply.finish_is_known:
        raise BadReply(_CUT_OFF)
    return Solution.from_source(
        _final_program([each.text for each in python]), text[: python[0].start].strip()
    )


def _scan(text: str) -> tuple[str, list[_Block]]:
    """The text without the model's thinking, and its fenced blocks."""
    text = text.replace("\r\n", "\n")
    kept: list[str] = []
    blocks: list[_Block] = []
    position = length = 0
    while mark := _OPENING.search(text, position):
        if mark["closing"]:  # Some chat templates put the opening tag in the prompt.
            kept, blocks, length, position = [], [], 0, mark.end()
            continue
        kept.append(text[position : mark.start()])
        length += len(kept[-1])
        if mark["thought"]:
            end = text.find(tag := f"</{mark['thought']}>", mark.end())
            position = len(text) if end < 0 else end + len(tag)
            continue
        language = (
            "python" if mark["inline"] else re.split(r"[\s:]", mark["language"])[0].strip("{.}").lower()
        )
        end, position = _find_closer(text, mark.end(), mark["fence"] or mark["inline"], language)
        blocks.append(
            _Block(language, textwrap.dedent(text[mark.end() : end]).strip(), length, end < position)
        )
        kept.append(text[mark.start() : position])
        length += len(kept[-1])
    return "".join([*kept, text[position:]]), blocks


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


def _final_program(blocks: list[str]) -> str:
    """The last block, with as many of those before it as it needs to be whole.

    So a draft is dropped, but a function that is followed by an example of its use is kept.
    """
    programs: list[str] = []
    seen: set[str] = set()
    for block in blocks:
        lines = {line.strip() for line in block.splitlines()}
        is_quotation = lines <= seen and len(lines) <= 3
        if not programs or not (is_quotation or block.startswith(">>>")):
            programs.append(block)
            seen |= lines
    scopes = [names(program) for program in programs]
    first_bound = {name: at for at, (bound, _) in reversed(list(enumerate(scopes))) for name in bound}
    needed: set[str] = set()
    for start in reversed(range(len(programs))):
        needed = (needed - scopes[start][0]) | scopes[start][1]
        needed = {name for name in needed if first_bound.get(name, start) < start}
        if not needed:
            break
    return "\n\n".join(programs[start:])


def _from_bare_text(text: str) -> Solution | None:
    """A program with no fence. One with a syntax error counts too, so that the model is told of that."""
    parts = textwrap.dedent(text).strip().split("\n\n")
    code = [at for at, part in enumerate(parts) if not _SENTENCE.match(part) or parse_cell(part) is not None]
    if not code:
        return None
    source = "\n\n".join(parts[code[0] : code[-1] + 1])
    if (tree := parse_cell(source)) is None:
        is_program = _OPENS_AS_CODE.search(source) is not None
    else:  # Prose such as "Sorry" or "Answer: 4" is valid Python too.
        signs = (ast.Call, ast.Assign, ast.Assert, ast.alias, ast.arguments, ast.ClassDef)
        is_program = any(isinstance(node, signs) for node in ast.walk(tree))
    return Solution.from_source(source, "\n\n".join(parts[: code[0]])) if is_program else None


def _does_nothing(statement: ast.stmt) -> bool:
    value = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(statement, ast.Pass) or (isinstance(value, ast.Constant) and value.value is ...)


def _find_fields(call: Any, depth: int = 0) -> dict[str, Any] | None:
    """A solution's fields, in any of the envelopes in which models and servers write a tool call."""
    if isinstance(call, str):
        if not (opening := re.search(r"^[ \t]*+(?:<[\w|=]+>|\[\w+\])?[ \t]*+\[?(?=\{)", call, re.M)):
            return None
        try:
            call = json.JSONDecoder(strict=False).raw_decode(call, opening.end())[0]
        except (ValueError, RecursionError):
            return None
    if not isinstance(call, dict) or depth > 3:
        return None
    if "code" in call:
        return call
    keys = ("function", "arguments", "parameters", "solution")
    return next(filter(None, (_find_fields(call.get(key), depth + 1) for key in keys)), None)


def _from_fields(fields: dict[str, Any]) -> Solution:
    prefix, imports, code = (_as_text(fields.get(name)) for name in Solution.model_fields)
    if not (code := _unfenced(code)):
        raise BadReply("The reply's code was empty.")
    lines = [line for line in _unfenced(imports).splitlines() if line.strip().lower() not in ("none", "n/a")]
    if all(re.fullmatch(r"[\w.]+( as \w+)?|(import|from) .*", line) for line in lines):
        lines = [line if line.startswith(("import ", "from ")) else f"import {line}" for line in lines]
    if not lines:
        return Solution.from_source(code, prefix.strip())
    return Solution(prefix=prefix.strip(), imports="\n".join(lines), code=code)


def _as_text(value: object) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value or "")


def _unfenced(text: str) -> str:
    if parse_cell(text) is None:
        blocks = [
            each.text for each in _scan(text)[1] if not each.language or _PYTHON.fullmatch(each.language)
        ]
        if blocks:
            return _final_program(blocks)
    return textwrap.dedent(text).strip()
