"""Fills in `$name` and optional parts, `?{...}`, in a node's text or Python code.

An inserted value is never read as a template again, so a user's reply may safely contain `$` or `?{`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

Lookup = Callable[[str], object]
"""A function that returns a variable's value, or None if the variable is not set."""

_NAME = r"[^\W\d]\w*"
_PROSE = re.compile(rf"\\(\$|\?\{{|\}}|=)|\$({_NAME})|(\?\{{|\}}|\$(?= ))")
_DOLLAR = re.compile(rf"\\\$|\$({_NAME})")
_LITERAL_OR_COMMENT = re.compile(
    r"""(\#[^\n]*|(?:\b[rRbBuUfF]{1,2})?(?:"""
    r"""'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"|'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*"))""",
    re.DOTALL,
)
_FENCED = re.compile(r"^```[^\n]*\n(.*?)(?:^```|\Z)", re.DOTALL | re.MULTILINE)
# Replaces a variable's `$` while Python parses the string literal around it. It is an ASCII control
# character, so it is legal in a bytes literal too.
_MARK = "\x1a"
_MARKED_PROSE = re.compile(rf"\\(\?\{{)|{_MARK}({_NAME})|(\?\{{|\}})")


class TemplateError(ValueError):
    """A template has a mistake, such as a `?{` that is never closed."""


@dataclass(frozen=True)
class _DollarName:
    """A `$name` in a template."""

    name: str

    def render(self, lookup: Lookup) -> str:
        value = lookup(self.name)
        if value is None:
            raise NameError(
                f"${self.name} is not defined, or is None. Put ?{{...}} around text that may be left out, "
                "and write \\$ for a dollar sign"
            )
        return str(value)


class TextTemplate:
    """Text with `$name` variables. A part in `?{...}` is left out if a variable in it is unset or None."""

    def __init__(self, text: str = "", signs: re.Pattern[str] = _PROSE) -> None:
        self._parts: list[str | _DollarName | TextTemplate] = []
        open_parts = [self]
        end = 0
        for match in signs.finditer(text):
            parts = open_parts[-1]._parts
            parts.append(text[end : match.start()])
            end = match.end()
            escaped, name, sign = match.groups()
            if name:
                parts.append(_DollarName(name))
            elif sign == "$":
                raise TemplateError("a $ is followed by a space. Write \\$ for a dollar sign.")
            elif sign == "?{":
                open_parts.append(TextTemplate())
                parts.append(open_parts[-1])
            elif sign and len(open_parts) > 1:
                open_parts.pop()
            else:
                parts.append(escaped or sign)
        if len(open_parts) > 1:
            raise TemplateError("a ?{ is never closed. Add its }, or write \\?{ for the characters.")
        self._parts.append(text[end:])

    def render(self, lookup: Lookup) -> str:
        pieces = []
        for part in self._parts:
            if isinstance(part, str):
                pieces.append(part)
            elif isinstance(part, _DollarName) or part._is_complete(lookup):
                pieces.append(part.render(lookup))
        return "".join(pieces)

    def _is_complete(self, lookup: Lookup) -> bool:
        return all(lookup(part.name) is not None for part in self._parts if isinstance(part, _DollarName))


@dataclass(frozen=True)
class _Literal:
    """A Python string literal that has `$` variables.

    The literal is parsed, filled in and written again with `repr`, so a quote in a value cannot end it.
    """

    marked: str

    def render(self, lookup: Lookup) -> str:
        literal = ast.parse(self.marked, mode="eval").body
        pieces = []
        for part in literal.values if isinstance(literal, ast.JoinedStr) else [literal]:
            if not isinstance(part, ast.Constant):
                if ascii(_MARK)[1:-1] in ast.dump(part):
                    raise TemplateError("between an f-string's braces, write a variable without its $.")
                pieces.append(ast.unparse(ast.JoinedStr([part])))
            elif isinstance(part.value, bytes):
                text = _fill_marked(part.value.decode(errors="surrogateescape"), lookup)
                pieces.append(repr(text.encode(errors="surrogateescape")))
            else:
                pieces.append(repr(_fill_marked(str(part.value), lookup)))
        return " ".join(pieces)


def _fill_marked(marked: str, lookup: Lookup) -> str:
    return TextTemplate(marked, _MARKED_PROSE).render(lookup)


class CodeTemplate:
    """Python with `$` variables. Inside a string literal a value is text, and outside one it becomes code.

    Attributes:
        spliced: The variables that are outside any string literal.
        is_fixed: Whether the code has no variables at all.
    """

    def __init__(self, text: str) -> None:
        self._parts: list[str | _DollarName | _Literal] = []
        pieces = _LITERAL_OR_COMMENT.split(text)
        for index, piece in enumerate(pieces):
            if index % 2 == 0:
                if not piece and 0 < index < len(pieces) - 1:
                    piece = " "  # Two adjacent literals, such as '' and 'a', could form a triple quote.
                self._parts += _code_parts(piece)
            else:
                self._parts.append(piece if piece.startswith("#") else _literal_part(piece))
        self.spliced = [part.name for part in self._parts if isinstance(part, _DollarName)]
        self.is_fixed = all(isinstance(part, str) for part in self._parts)

    def render(self, lookup: Lookup) -> str:
        return "".join(
            part
            if isinstance(part, str)
            else (_unfenced(part.render(lookup)) if isinstance(part, _DollarName) else part.render(lookup))
            for part in self._parts
        )


def without_wording(code: str) -> str:
    """Blank the comments and strings in code. One lower-case word, such as "total", stays: it may be a key."""
    return _LITERAL_OR_COMMENT.sub(lambda it: it[0] if re.fullmatch(r"\W[a-z0-9_]+\W", it[0]) else "''", code)


def escape(code: str) -> str:
    """Escape each `$` in Python code, so that the code can be a node's instruction."""
    return code.replace("$", "\\$")


def _code_parts(code: str) -> Iterator[str | _DollarName]:
    for index, piece in enumerate(_DOLLAR.split(code)):
        yield piece if index % 2 == 0 else (_DollarName(piece) if piece else "$")


def _literal_part(literal: str) -> str | _Literal:
    """Return a string literal as a `_Literal` if it has variables, and otherwise as text."""
    is_raw = "r" in re.split("['\"]", literal)[0].lower()

    def mark(match: re.Match[str]) -> str:
        if match[1]:
            return _MARK + match[1]
        # In a raw string, `\$` with no name after it is taken to be part of a regular expression, and keeps
        # its backslash.
        is_pattern = is_raw and not re.match(_NAME, literal[match.end() :])
        return match[0] if is_pattern or match[0] == "\\\\" else "$"

    marked = re.sub(rf"\\\\|{_DOLLAR.pattern}", mark, literal)
    if _MARK not in marked:
        return marked
    try:
        _Literal(marked).render(lambda name: "")
    except SyntaxError as error:
        raise TemplateError(
            f"{literal} is not a valid string ({error.msg}). Between an f-string's braces, write a "
            "variable without its $."
        ) from None
    return _Literal(marked)


def _unfenced(code: str) -> str:
    """Return the code inside a Markdown fence, if there is one. Models add fences even when told not to."""
    match = _FENCED.search(code)
    return match[1].strip() if match else code
