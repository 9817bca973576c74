"""Finding the program in a model's reply: in a tool call, in blocks of code, or as bare text."""

from __future__ import annotations

import ast
import json
import re
import textwrap
from typing import Any

from langcode.agent._prompts.blocks import Block, find_blocks, too_many_blocks, without_code
from langcode.agent._prompts.steps import UnclearBlocks, changes_something, is_output, program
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
_ONE_BLOCK = (
    "The reply has several blocks of code, and a later one may either replace an earlier one or follow it. "
    "So none of them was run. Put all the code that should run in one block."
)
_RUN_OR_ANSWER = (
    "That reply has both a result and code that changes something, so the code was not run. "
    "To run it, give only the block. To answer, give prose with no ```python block."
)
_TOOL_CALL = re.compile(r"^[ \t]*(<\|?(tool_call|python_tag)\|?>|\[TOOL_CALLS\])", re.M)
_SENTENCE = re.compile(r"[A-Z][a-z']*,? [a-z`'\"]")
_OPENS_AS_CODE = re.compile(r"^(import [\w.]+( as \w+)?$|from [\w.]+ import|def \w+\(|class \w+[(:])", re.M)
_OUTPUT_LABELS = ("output", "text", "plaintext", "console", "txt", "json")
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


def unclear_request(text: str, solution: Solution, last_output: str) -> BadReply | None:
    """Object to a chat's reply that may be an answer with an example, if running that example could do harm.

    Such a reply states a number from the last cell's output, and has code that changes something.
    """
    states_result = set(_NUMBER.findall(without_code(text))) & set(_NUMBER.findall(last_output))
    return BadReply(_RUN_OR_ANSWER) if states_result and changes_something(solution.source) else None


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
        guesses = [
            each.start for each in blocks if each.start > python[0].start and _is_guess(each, python[0])
        ]
        python = [block for block in python if block.start < min(guesses, default=len(text))]
    return Solution.from_source(_joined(python), text[: python[0].start].strip())


def _is_guess(block: Block, code: Block) -> bool:
    """Whether a block of any language is output that the model made up for this code."""
    if block.language and not block.is_python:
        return block.language in _OUTPUT_LABELS
    return is_output(block.text, code.text)


def _joined(blocks: list[Block]) -> str:
    try:
        return program([block.text for block in blocks])
    except UnclearBlocks:
        raise BadReply(_ONE_BLOCK) from None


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
            return _joined(blocks)
    return textwrap.dedent(text).strip()
