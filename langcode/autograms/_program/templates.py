"""`$name` and `?{...}`, in prose and in Python. What is inserted is never read as a template again."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

Lookup = Callable[[str], object]
"""A variable's value, or `None` if it has none."""

_NAME = r"[^\W\d]\w*"
_PROSE = re.compile(rf"\\(\$|\?\{{|\}}|=)|\$({_NAME})|(\?\{{|\}}|\$(?= ))")
_DOLLAR = re.compile(rf"\\\$|\$({_NAME})")
_LITERAL_OR_COMMENT = re.compile(
    r"""(\#[^\n]*|(?:\b[rRbBuUfF]{1,2})?(?:"""
    r"""'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"|'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*"))""",
    re.DOTALL,
)
_FENCED = re.compile(r"^```[^\n]*\n(.*?)(?:^```|\Z)", re.DOTALL | re.MULTILINE)
# Stands for a variable's `$` while Python parses the literal around it, and is legal in bytes too.
_MARK = "\x1a"
_MARKED_PROSE = re.compile(rf"\\(\?\{{)|{_MARK}({_NAME})|(\?\{{|\}})")


class TemplateError(ValueError):
    """A template that is written wrongly."""


@dataclass(frozen=True)
class _Slot:
    name: str

    def render(self, lookup: Lookup) -> str:
        value = lookup(self.name)
        if value is None:
            raise NameError(
                f"${self.name} is not defined, or is None. Put ?{{...}} around text that may be left out, "
                "and write \\$ for a dollar sign"
            )
        return str(value)


class Prose:
    """Text with variables and optional parts."""

    def __init__(self, text: str = "", signs: re.Pattern[str] = _PROSE) -> None:
        self._parts: list[str | _Slot | Prose] = []
        nest = [self]
        end = 0
        for match in signs.finditer(text):
            parts = nest[-1]._parts
            parts.append(text[end : match.start()])
            end = match.end()
            escaped, name, sign = match.groups()
            if name:
                parts.append(_Slot(name))
            elif sign == "$":
                raise TemplateError("a $ is followed by a space. Write \\$ for a dollar sign.")
            elif sign == "?{":
                nest.append(Prose())
                parts.append(nest[-1])
            elif sign and len(nest) > 1:
                nest.pop()
            else:
                parts.append(escaped or sign)
        if len(nest) > 1:
            raise TemplateError("a ?{ is never closed. Add its }, or write \\?{ for the characters.")
        self._parts.append(text[end:])

    def render(self, lookup: Lookup) -> str:
        pieces = []
        for part in self._parts:
            if isinstance(part, str):
                pieces.append(part)
            elif isinstance(part, _Slot) or part._is_complete(lookup):
                pieces.append(part.render(lookup))
        return "".join(pieces)

    def _is_complete(self, lookup: Lookup) -> bool:
        return all(lookup(part.name) is not None for part in self._parts if isinstance(part, _Slot))


@dataclass(frozen=True)
class _Literal:
    """A string literal with variables. It is rebuilt from its value, so no value can end it early."""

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
                text = _filled(part.value.decode(errors="surrogateescape"), lookup)
                pieces.append(repr(text.encode(errors="surrogateescape")))
            else:
                pieces.append(repr(_filled(str(part.value), lookup)))
        return " ".join(pieces)


def _filled(marked: str, lookup: Lookup) -> str:
    return Prose(marked, _MARKED_PROSE).render(lookup)


class CodeTemplate:
    """Python with variables: inserted as text inside string literals, and spliced as code outside them."""

    def __init__(self, text: str) -> None:
        self._parts: list[str | _Slot | _Literal] = []
        pieces = _LITERAL_OR_COMMENT.split(text)
        for index, piece in enumerate(pieces):
            if index % 2 == 0:
                # Rebuilt literals that touch could run together into a triple quote.
                self._parts += _code_parts(piece or " " * (0 < index < len(pieces) - 1))
            else:
                self._parts.append(piece if piece.startswith("#") else _literal_part(piece))
        self.spliced = [part.name for part in self._parts if isinstance(part, _Slot)]
        self.is_fixed = all(isinstance(part, str) for part in self._parts)

    def render(self, lookup: Lookup) -> str:
        return "".join(
            part
            if isinstance(part, str)
            else (_unfenced(part.render(lookup)) if isinstance(part, _Slot) else part.render(lookup))
            for part in self._parts
        )


def without_wording(code: str) -> str:
    """Python with its comments and strings blanked, but for strings like `"total"`, which may be keys."""
    return _LITERAL_OR_COMMENT.sub(lambda it: it[0] if re.fullmatch(r"\W[a-z0-9_]+\W", it[0]) else "''", code)


def escape(code: str) -> str:
    """Write Python as an instruction, so that no `$` in it is read as a variable."""
    return code.replace("$", "\\$")


def _code_parts(code: str) -> Iterator[str | _Slot]:
    for index, piece in enumerate(_DOLLAR.split(code)):
        yield piece if index % 2 == 0 else (_Slot(piece) if piece else "$")


def _literal_part(literal: str) -> str | _Literal:
    is_raw = "r" in re.split("['\"]", literal)[0].lower()

    def mark(match: re.Match[str]) -> str:
        if match[1]:
            return _MARK + match[1]
        # In a raw string, a backslash that has no variable to escape belongs to a regular expression.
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
    """Models put code in Markdown fences, whatever they are told."""
    match = _FENCED.search(code)
    return match[1].strip() if match else code
