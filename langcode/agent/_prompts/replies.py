"""Finding the program in a model's reply: in a tool call, in blocks of code, or as bare text."""

from __future__ import annotations

import ast
import json
import re
import textwrap
from typing import Any

from langcode.agent._prompts.blocks import find_blocks, is_output, program, too_many_blocks
from langcode.agent._records import Solution
from langcode.agent._source import parse_cell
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
_TOOL_CALL = re.compile(r"^[ \t]*(<\|?(tool_call|python_tag)\|?>|\[TOOL_CALLS\])", re.M)
_SENTENCE = re.compile(r"[A-Z][a-z']*,? [a-z`'\"]")
_OPENS_AS_CODE = re.compile(r"^(import [\w.]+( as \w+)?$|from [\w.]+ import|def \w+\(|class \w+[(:])", re.M)
_INTENDS_TO_RUN = re.compile(
    r"\b(let me|let's|let us|I('ll| will| need to| am going to)|we('ll| will| need to))\b", re.I
)
_OFFERS_EXAMPLE = re.compile(r"\b(for (example|instance)|an example|e\.g\.|usage\b)|\bexample:", re.I)
_OFFERS_CODE = re.compile(
    r"\b(you (can|could|might|may|would)|yourself|reproduce|I (used|ran)|was (computed|calculated|used)"
    r"|again|later|next time|in (the )?future|alternatively|for reference|like this|here('s| is) how)\b",
    re.I,
)
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


class BadReply(Exception):
    """The reply has no program that can be run. The message is for the model, and `check` goes on the verdict."""

    check = "reply"


class NoCode(BadReply):
    """The reply is complete, but is only prose. In a chat, that is the answer."""


class Uncomputed(BadReply):
    """The reply is a chat's answer that a check doubted, because no code computed what it says."""

    check = "computed"


def read_solution(reply: ModelReply, *, labelled_only: bool = False, until_output: bool = False) -> Solution:
    """Find the program in a reply, or raise `BadReply`.

    Args:
        reply: What the model wrote.
        labelled_only: Accept only blocks that are marked as Python. In a chat, other text is the answer.
        until_output: If the model made up a cell's output, ignore the code after that. The model wrote that code
            for the made-up output, and will be shown the real one.
    """
    if not reply.is_whole:
        is_too_long = reply.finish == "length" and not reply.ran_out_thinking
        raise BadReply(_CUT_OFF if is_too_long else reply.problem)
    if len(reply.text) + len(reply.tool_arguments or "") > MAX_REPLY_CHARS:
        raise BadReply(f"The reply is longer than the limit of {MAX_REPLY_CHARS:,} characters.")
    if reply.tool_arguments is None:
        solution = _from_text(reply, labelled_only, until_output)
    elif (fields := _find_fields(reply.tool_arguments)) is not None:
        solution = _from_fields(fields)
    else:
        raise BadReply("The tool call's arguments were not a JSON object with the field `code`.")
    if (tree := parse_cell(solution.source)) is not None and all(map(_does_nothing, tree.body)):
        raise BadReply("The reply's code was empty.")
    return solution


def solution_or_problem(reply: ModelReply, **options: bool) -> Solution | BadReply:
    """Like `read_solution`, but return the `BadReply` rather than raise it."""
    try:
        return read_solution(reply, **options)
    except BadReply as problem:
        return problem


def quotes_example(text: str, last_output: str) -> bool:
    """Whether a chat's reply is a final answer that shows some code, rather than a request to run that code.

    Only the prose before the code can tell: "For example:" introduces a quotation, and "Let me check:" a request.
    """
    text = text.replace("\r\n", "\n")
    first = next((block for block in find_blocks(text) if block.is_python), None)
    if first is None or _INTENDS_TO_RUN.search(before := text[: first.start]):
        return False
    if _OFFERS_EXAMPLE.search(first.last_line_of_lead):
        return True
    states_result = bool(set(_NUMBER.findall(before)) & set(_NUMBER.findall(last_output)))
    has_answered = states_result or bool(last_output and re.search(r"[.!]\s+\S", before))
    return has_answered and _OFFERS_CODE.search(first.last_line_of_lead) is not None


def _from_text(reply: ModelReply, labelled_only: bool, until_output: bool) -> Solution:
    text = reply.text.replace("\r\n", "\n")
    if not text.strip():
        raise BadReply("The reply was empty.")
    blocks = find_blocks(text)
    if problem := too_many_blocks(blocks):
        raise BadReply(problem)
    python = [block for block in blocks if block.is_python]
    if not python and (not labelled_only or _TOOL_CALL.search(text)):
        for candidate in [block.text for block in reversed(blocks)] + [text]:
            if (fields := _find_fields(candidate)) is not None:
                return _from_fields(fields)
    if not python and not labelled_only:
        python = [block for block in blocks if not block.language]
        if not python and (solution := _from_bare_text(text)) is not None:
            return solution
    if not python:
        raise NoCode("The reply had no Python code in a fenced block.")
    # Small models often omit the closing fence. That is accepted if the server says that the reply is complete.
    if not python[-1].is_closed and not reply.finish_is_known:
        raise BadReply(_CUT_OFF)
    if until_output:
        guesses = [block.start for block in blocks if block.start > python[0].start and is_output(block)]
        python = [block for block in python if block.start < min(guesses, default=len(text))]
    return Solution.from_source(program(python), text[: python[0].start].strip())


def _from_bare_text(text: str) -> Solution | None:
    """Find a program that has no fence. One with a syntax error counts too, so that the model is told of the error."""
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
    """Find the dict with a solution's fields in a tool call, which may be JSON text and may be nested.

    Models and servers differ: one gives `{"code": ...}`, and another `{"function": {"arguments": {"code":
    ...}}}`.
    """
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
    """Make a solution from a tool call's fields. Models fill `imports` loosely, as with "None" or "pandas as pd"."""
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
    """Remove the fence that a model may put around the code even inside a tool call."""
    if parse_cell(text) is None:
        blocks = [each for each in find_blocks(text) if not each.language or each.is_python]
        if blocks and not too_many_blocks(blocks):
            return program(blocks)
    return textwrap.dedent(text).strip()
